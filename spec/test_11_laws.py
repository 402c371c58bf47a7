"""What every causal language model must do, whoever wrote it.

This chapter imports no model. It runs on ours, and on yours in any of three ways:

    pytest spec --model=FILE.py:NAME        minillm check FILE.py:NAME        minillm.check(model)

`model` hides the calling convention: `model.logits(ids)` always takes (B, T) and gives (B, T, V). `model.set` chooses
the mode, and can shake the weights with noise, because initial zeros hide most faults. A law returns what it saw hold,
or raises Broken, Doubtful (a warning) or NotChecked (it could not have failed).
"""

import math
import re
from itertools import combinations

import torch

from minillm.probe import scores, weights
from minillm.probe.convention import is_written_batch_first
from minillm.probe.leak import difference
from minillm.probe.operations import REARRANGING

from .checker import caches, cases, leaks, losses, runs
from .checker.pairs import Pair
from .checker.verdicts import Broken, Doubtful, NotChecked, law


@law("causal")
def test_no_position_sees_the_future(model):
    """A model that sees the next token learns to copy it. Its loss falls beautifully, and it writes nonsense."""
    tried = []
    for setting in cases.hiding_places(model):
        model.set(**setting)
        model.require(model.example())
        for ids, other_future, row, cut in cases.futures(model):
            pair = Pair(model, ids, other_future, row, upto=cut)
            if pair.gap():
                raise leaks.future_leak(pair)
            tried += [ids.size(1)] * pair.runs()

    model.set(shaken=True)
    if model.shifts_its_target:  # then a step must not see its own label either
        for labels, changed, step in cases.changed_labels(model):
            if (pair := Pair(model, labels, changed, upto=step + 1)).gap():
                raise leaks.own_label(pair)
    if not leaks.could_have_shown(model):
        raise NotChecked("there is no earlier prediction that a later token could have moved")
    if model.doubt > 1e-4:
        raise NotChecked(f"later tokens move earlier logits by {model.doubt:.2g}: a leak or rounding, without float64")
    return f"{len(tried)} changed futures, up to length {max(tried):,}, moved no earlier position in either mode"


@law("deterministic", follows_from=("registered",))
def test_evaluation_gives_the_same_answer_twice(model):
    """Dropout that stays on makes every validation loss too high, and a state that lingers makes it depend on order."""
    model.set(shaken=True)
    ids = model.example()
    first = model.as_is(ids)
    for change in cases.circumstances(model):  # another seed, or another call beforehand
        if size := difference(first, model.as_is(ids, **change), model.tolerance / 10):
            raise runs.unsteady(model, ids, size, **change)
    return "neither the seed nor an earlier call matters"


@law("rows", follows_from=("causal",))
def test_the_rows_of_a_batch_are_independent(model):
    """Which texts share a batch is an accident. If they affect each other, one text alone behaves like none seen."""
    if model.convention.rows == 1:
        raise NotChecked("the model takes one row at a time")
    for training in (False, True):
        model.set(shaken=True, training=training)
        model.require(model.example())
        for ids in cases.some_batches(model):
            pairs = [Pair(model, ids, leaks.other_rows_changed(model, ids, row), row) for row in (0, -1)]
            if not (training or model.profile.random_in_eval):  # a row's random draws depend on its place
                pairs.append(Pair(model, ids, ids[-1:], row=-1))
            for pair in filter(Pair.gap, pairs):
                raise leaks.row_leak(pair)
    if (
        model.convention.call.sequence_first
        and not model.adapter.sequence_first
        and is_written_batch_first(model.module)
    ):
        cause = "a layer lacks batch_first=True. If (T, B) is meant, say Adapter(model, sequence_first=True)."
        raise Doubtful("it reads ids as (T, B), but its source speaks of (B, T)", leaks.first_mixer(model), cause=cause)
    return "a row is the same alone and beside any others"


@law("past", follows_from=("causal", "rows", "finite"))
def test_the_past_matters(model):
    """A model that ignores everything is perfectly causal."""
    model.set(shaken=True)
    for length in (model.convention.length, *cases.some_lengths(model)):
        ids = model.tokens(model.convention.rows, length)
        other_past = torch.cat([model.others(ids)[:, :-1], ids[:, -1:]], dim=1)
        if model.takes(ids) and leaks.last_prediction_moves(model, ids, other_past):
            return "earlier tokens move the last prediction"
    raise Broken(
        "changing every earlier token leaves the last prediction as it was: this is at most a bigram model",
        leaks.first_mixer(model),
        cause="the mask allows only the diagonal, a state is reset at each step, or the attention's result is dropped.",
        snippet=model.snippet(
            "a, b = run.example(0), run.example(1)",
            "b[:, -1] = a[:, -1]",
            "assert (run.logits(a) - run.logits(b))[:, -1].abs().max() > 1e-5",
        ),
    )


@law("prefix", follows_from=("causal", "deterministic", "rows"))
def test_a_prefix_gives_the_same_logits_as_the_full_run(model):
    """Training sees whole texts and generation sees their beginnings. Even the length of the future must not matter."""
    model.set(shaken=True)
    tried = 0
    for ids, cut in cases.prefixes(model):
        pair = Pair(model, ids, ids[:, :cut], upto=cut)
        if pair.gap():
            raise leaks.length_leak(pair)
        tried += pair.runs()
    if not tried or (model.convention.last_only and not model.profile.states):
        raise NotChecked("the model gives no two lengths to compare")
    return f"{tried} prefixes agree with their full runs"


@law("finite")
def test_outputs_and_gradients_are_finite(model):
    """One NaN in one gradient spoils every weight at the next step, even if it comes from a row of padding."""
    for training in (False, True):
        model.set(training=training)
        model.require(model.example())
        for ids, affordable in cases.awkward_inputs(model):
            if runs.is_spoiled(model.logits(ids)):
                raise runs.spoiled_output(model, ids)
            if training and affordable:
                for weight, gradient in runs.backward_if_possible(model, ids).items():
                    if not runs.is_finite(gradient):
                        raise runs.spoiled_gradient(model, ids, weight)
    if failure := runs.overflow(model):
        raise failure
    return "on short, long, constant and padded inputs"


@law("logits")
def test_outputs_are_not_already_probabilities(model):
    """Cross-entropy applies its own softmax. After another, no prediction can be confident, and the loss stalls."""
    for training in (False, True):
        model.set(training=training)
        step = model.record(model.example())[-1]
        while step.parents and (step.name in REARRANGING or step.name == "log_softmax"):  # log-probabilities are fine
            step = step.parents[0]
        totals = step.values[0].sum(-1)
        if step.name in ("softmax", "sigmoid") or (step.values[0].min() >= 0 and (totals - 1).abs().max() < 1e-3):
            raise Broken(
                f"the outputs have already been squeezed between 0 and 1{model.conditions()}",
                step.location,
                cause="forward() ends in a softmax. Return the logits, and apply the softmax only to sample.",
                snippet=model.snippet("a = run.logits(run.example())", "assert (a.amax(-1) - a.amin(-1)).max() > 1"),
            )
    return "they are logits or log-probabilities"


@law("registered")
def test_every_weight_is_registered(model):
    """A layer in a plain list runs, and even gets gradients, but the optimiser and the checkpoint never hear of it."""
    model.set(training=True)
    known = set(model.module.parameters())
    first, second = (weights.leaves(runs.training_outputs(model, model.example(seed), seed)) for seed in (0, 1))
    if not first:
        raise NotChecked("no weight asks for a gradient")
    # A tensor that is made afresh for each call, such as an initial state, is no weight.
    used = {leaf for leaf in first | second if isinstance(leaf, torch.nn.Parameter)} | (first & second)
    if used - known:
        raise runs.unregistered(model, used - known)
    return f"all {len(used)} weights in use are in parameters()"


@law("gradients", follows_from=("registered",))
def test_every_weight_gets_a_gradient(model):
    """A weight that gets none stays random for ever. A gradient of zero is no fault: a key's bias always has one."""
    model.set(shaken=True, training=True)
    missing = {weight: name for name, weight in model.module.named_parameters() if weight.requires_grad}
    if not missing:
        raise NotChecked("every weight is frozen")
    reached = []
    for seed, ids in enumerate(
        cases.varied_inputs(model)
    ):  # experts, and layers that are skipped at random, need several
        reached.append(set(runs.backward(model, ids, seed)))
        missing = {weight: name for weight, name in missing.items() if weight not in reached[-1]}
        if not missing:
            return "every trainable weight gets one"
    optional = weights.optional(model.module, reached, model.profile.operations)
    if unexplained := {weight: name for weight, name in missing.items() if weight not in optional}:
        raise runs.unreached(model, unexplained)
    return f"every trainable weight gets one, but for {len(missing)} in experts that no token chose"


@law("ties")
def test_a_tie_is_one_parameter_and_not_a_copy(model):
    """A copy of the embedding looks tied until the first step of training."""
    table = model.profile.table
    if table is None or not table.requires_grad:
        raise NotChecked("the model has no trainable embedding table")
    name = weights.path_of(model.module, table)
    if copy := next(weights.copies_of(model.module, table, model.profile.operations), None):
        raise Broken(
            f"{copy} holds the same numbers as {name}, but is another tensor, so training treats them as two",
            weights.tied_at(model.module) or weights.defined_at(model.module, copy),
            cause="the tie goes through .data, clone() or nn.Parameter(). Write head.weight = embedding.weight.",
            snippet=model.snippet(f"a = run.member({copy!r})", f"assert a is run.member({name!r})"),
        )
    if step := weights.second_use(model.profile.operations, table):
        if step.name in ("detach", "data"):
            snippet = model.snippet(
                f"gradient = run.gradients([[0] * {model.convention.length}])[{name!r}]", "assert gradient[1:].any()"
            )
            raise Broken(f"the output layer reads {name}, but sends it no gradient", step.location, snippet=snippet)
        return f"the output layer uses {name} itself"
    if setting := weights.asks_for_a_tie(model.module):
        raise Doubtful(f"{setting} is set, but the output layer does not use {name}", weights.tied_at(model.module))
    raise NotChecked("nothing is tied")


@law("loss", follows_from=("logits", "finite"))
def test_a_built_in_loss_is_the_cross_entropy_of_the_logits(model):
    """A wrong loss still falls. So vary the labels, and see whether it follows the cross-entropy computed here."""
    loss = losses.Loss(model)
    fit = loss.as_cross_entropy()
    if not fit:
        raise loss.wrong()
    if not loss.reads_labels and fit.shift == 0 and not model.shifts_its_target:
        raise loss.wrong("each token is scored against itself: the labels are not shifted.", shift=1)
    if fit.scale_is(fit.count, len(loss.ids), fit.count / len(loss.ids), 1 / math.log(2)):
        raise Doubtful(f"the loss is {fit.scale:.3g} times the mean cross-entropy: a sum, or in bits", loss.location)
    if not (fit.scale_is(1) or loss.is_smoothed(fit)):
        raise loss.wrong(f"it is scaled by {fit.scale:.3g}: divided by the wrong count, perhaps.", fit.shift)
    if loss.lacks_the_softmax(fit):
        raise loss.wrong("nll_loss is given logits, but needs log-probabilities.", fit.shift)
    if labels := loss.counts_ignored_labels(fit):
        raise loss.wrong("ignored labels are left out of the sum, but counted in the mean.", fit.shift, *labels)
    if surprise := loss.defies_custom(fit):
        raise Doubtful(
            surprise, loss.location, cause="none, if your batches agree. An adapter with `batches` settles it."
        )
    return loss.describe(fit)


@law("labels")
def test_each_label_is_the_next_input(model):
    """The shift must happen exactly once, in the batches or in the loss. With none the model learns to copy."""
    if model.adapter.batches is None:
        raise NotChecked("needs an adapter with `batches`")
    shift = 0 if losses.loss_shifts(model) else 1
    rows = list(losses.labelled_rows(model))
    scored = [(row, t) for row, (inputs, labels) in enumerate(rows) for t in losses.scored(inputs, labels, shift)]
    if not scored:
        raise NotChecked("the batches hold no label that can be compared with an input")
    for row, t in scored:
        inputs, labels = rows[row]
        if labels[t] != inputs[t + shift]:
            raise losses.mislabelled(rows, row, t, shift)
    if shift and len({inputs[0] for inputs, _ in rows}) > 2 and all(y[-1] == x[0] for x, y in rows):
        raise Broken("each row's last label is its own first token", cause="roll() wraps round. Ignore the last label.")
    return f"{len(scored):,} labels are shifted once, by the {'batches' if shift else 'loss'}"


@law("cache", follows_from=("causal", "rows", "prefix"))
def test_a_cache_changes_nothing_however_the_text_is_cut(model):
    """One token at a time needs no mask, so it hides a wrong one. Several tokens after a cache do not."""
    if model.adapter.cached is None:
        raise NotChecked("needs an adapter with `cached`")
    model.set(shaken=True)
    tried = []
    for ends in cases.chunkings(model):
        ids = model.tokens(min(2, model.convention.rows), ends[-1])
        gap = caches.gap(model, ids, ends)
        if gap:
            raise caches.stale(model, ids, ends, gap)
        if gap is not None and len(ends) > 1:
            tried.append(ends[-1])
    if not tried:
        raise NotChecked("the model refused every second chunk")
    return f"{len(tried)} ways of cutting a text, up to length {max(tried):,}, agree with one pass"


@law("source", follows_from=("finite",))
def test_a_decoder_uses_its_source(model):
    """A decoder that ignores its encoder still learns what answers look like, so its loss falls a long way."""
    if not model.convention.call.source:
        raise NotChecked("the model reads no source")
    model.set(shaken=True)
    before, after = model.with_two_sources()  # only the last row's source differs
    lines = "before, after = run.with_two_sources()", "moved = (before - after).abs().amax((1, 2)) > 1e-5"
    if difference(before[:-1], after[:-1], model.tolerance):
        cause, snippet = "the encoder lacks batch_first=True.", model.snippet(*lines, "assert not moved[:-1].any()")
        raise Broken("changing one row's source moved another row's logits", cause=cause, snippet=snippet)
    if not difference(before[-1], after[-1], model.tolerance / 10):
        cause, snippet = "the encoder's result never reaches the decoder.", model.snippet(*lines, "assert moved[-1]")
        raise Broken("changing the source moved no logit", cause=cause, snippet=snippet)
    return "each row's logits follow its own source"


@law("scale")
def test_attention_scores_are_divided_by_the_root_of_the_head_width(model):
    """Otherwise wide heads start with a saturated softmax. Only a warning: T5 and muP differ on purpose."""
    ids = model.example()
    found = list(scores.scales(model.record(ids), ids.size(1)))
    if not found:
        raise NotChecked("no dot-product attention was found")
    for scale in found:
        if not math.isclose(scale.value, usual := scale.head_width**-0.5, rel_tol=0.01):
            raise Doubtful(
                f"scores are multiplied by {scale.value:.3g}, where 1/sqrt({scale.head_width}) is {usual:.3g}",
                scale.location,
                cause="the scale is missing, or uses the model's width where it should use one head's.",
            )
    return f"1/sqrt({found[0].head_width})"


@law("first loss", follows_from=("finite",))
def test_the_first_loss_is_near_ln_v(model):
    """A fresh model should know that it knows nothing. One that starts confident spends its first steps unlearning."""
    logits = model.logits(model.example()).float().log_softmax(-1)
    loss = -float(logits[~(logits < -1e3)].mean())  # over every label that is not banned
    uniform = math.log(logits.size(-1))
    if not math.isfinite(loss):
        raise Doubtful(f"the loss on random labels is {loss}")
    if loss > 1.5 * uniform + 1:
        message = f"the loss on random labels is {loss:.1f}, where ln V is {uniform:.1f}; ignore this after training"
        table = model.profile.table
        if table is not None and weights.second_use(model.profile.operations, table) and table.std() > 0.1:
            cause = "the output layer is tied to an embedding of large variance. Initialise it with a std near 0.02."
            raise Doubtful(message, weights.tied_at(model.module), cause=cause)
        raise Doubtful(message, cause="the output layer starts with large weights, or its input is not normalised.")
    return f"{loss:.2f} on random labels; ln V is {uniform:.2f}"


@law("sharing")
def test_each_layer_has_its_own_weights(model):
    """[block] * 6 is one block, six times. Only a warning: ALBERT shares its layers on purpose."""
    for names in weights.aliases(model.module):
        for first, second in combinations(names, 2):
            if re.sub(r"\d+", "", first) == re.sub(r"\d+", "", second):  # as in blocks.0.norm and blocks.1.norm
                raise Doubtful(
                    f"{first} and {second} are the same weight",
                    weights.defined_at(model.module, re.split(r"\.\d", second)[0]),
                    cause="one module is put in every layer. Build a new one for each.",
                )
    return "no weight belongs to two layers"
