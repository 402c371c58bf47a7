"""What a single call must give."""

import math

from ...probe import attention, guesses
from ...probe.leak import difference
from .. import cases
from ..diagnosis import calls, weights
from ..law import Doubtful, NotChecked, law
from ..subject import Subject


@law("deterministic", follows_from=("registered",))
def evaluation_gives_the_same_answer_twice(model: Subject) -> str:
    """Dropout that stays on makes every validation loss too high, and a state that lingers makes it depend on order."""
    model.set(shaken=True)
    ids = model.example()
    first = model.as_is(ids)
    for change in cases.circumstances(model):  # another seed, or another call beforehand
        if size := difference(first, model.as_is(ids, **change), model.tolerance / 10):
            if model.seen.passes_a_chance and "seed" in change:
                raise NotChecked("the script's call asks for random choices")
            raise calls.unsteady(model, ids, size, **change)
    return "neither the seed nor an earlier call matters"


@law("finite")
def outputs_and_gradients_are_finite(model: Subject) -> str:
    """One NaN in one gradient spoils every weight at the next step, even if it comes from a row of padding."""
    for training in (False, True):
        model.set(training=training)
        model.require(model.example())
        for ids, affordable in cases.awkward_inputs(model):
            if calls.is_spoiled(model.logits(ids)):
                raise calls.spoiled_output(model, ids)
            for weight, gradient in calls.backward_if_possible(model, ids).items() if training and affordable else ():
                if not calls.is_finite(gradient):
                    raise calls.spoiled_gradient(model, ids, weight)
    if failure := calls.overflow(model):
        raise failure
    return "on short, long, constant and padded inputs"


@law("shapes", follows_from=("causal", "rows"))
def any_number_of_rows_and_any_short_prompt_will_do(model: Subject) -> str:
    """Training uses one shape. The crash comes with the last batch, or with the first prompt."""
    rows, length = model.convention.rows, model.convention.length
    shapes = {"two rows": (2, length), "one row": (1, length)}
    if not (model.adapter.context or model.shifts_its_target):  # these may take just one length
        shapes |= {f"a prompt of {T} token{'s' * (T > 1)}": (rows, T) for T in (3, 2, 1) if length > T}
    for name, shape in shapes.items():
        if (crash := model.crash_on(model.tokens(*shape))) and not crash.is_a_refusal:
            raise calls.unexpected_shape(model, name, shape, crash)
    return "one row, two rows and short prompts are taken, or refused by name"


@law("logits")
def outputs_are_not_already_probabilities(model: Subject) -> str:
    """Cross-entropy applies its own softmax. After another, no prediction can be confident, and the loss stalls."""
    if model.seen.takes_the_log:
        return "the script takes their logarithm"
    for training in (False, True):
        model.set(training=training)
        step = calls.last_computation(model)
        sums_to_one = step.values[0].min() >= 0 and (step.values[0].sum(-1) - 1).abs().max() < guesses.CLEARLY
        if sums_to_one or step.name in ("softmax", "sigmoid"):
            raise calls.squeezed(model, step)
    return "they are logits or log-probabilities"


@law("scale")
def attention_scores_are_divided_by_the_root_of_the_head_width(model: Subject) -> str:
    """Otherwise wide heads start with a saturated softmax. Only a warning: T5 and muP differ on purpose."""
    ids = model.example()
    if not (scales := list(attention.scales(model.record(ids), ids.size(1)))):
        raise NotChecked("no dot-product attention was found")
    for scale in scales:
        if not math.isclose(scale.value, usual := scale.head_width**-0.5, rel_tol=guesses.SCALE_WITHIN):
            message = f"scores are multiplied by {scale.value:.3g}, where 1/sqrt({scale.head_width}) is {usual:.3g}"
            cause = "the scale is missing, or uses the model's width where it should use one head's."
            raise Doubtful(message, scale.location, cause=cause)
    return f"1/sqrt({scales[0].head_width})"


@law("first loss", follows_from=("finite",))
def the_first_loss_is_near_ln_V(model: Subject) -> str:
    """A fresh model should know that it knows nothing. One that starts confident spends its first steps unlearning."""
    logits = model.logits(model.example()).float().log_softmax(-1)
    loss, uniform = -float(logits[~(logits < guesses.BANNED)].mean()), math.log(logits.size(-1))
    if not math.isfinite(loss):
        raise Doubtful(f"the loss on random labels is {loss}")
    if loss > guesses.highest_first_loss(uniform):
        raise weights.confident_start(model, loss, uniform)
    return f"{loss:.2f} on random labels; ln V is {uniform:.2f}"
