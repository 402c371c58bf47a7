"""Shrinks a disagreement to its smallest case, and explains it."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from ...probe import guesses
from ...probe.attention import weak_fill
from ...probe.graph import FUSED_ATTENTION, PRODUCTS, RECURRENT
from ...probe.leak import difference
from ...probe.operations import Operation
from ..law import Broken, Doubtful, Verdict
from ..subject import Subject
from ..twins import Twins, unmistakable_size

# By the name of the operation at which a later token first reaches an earlier position.
CAUSES = {
    r".*attention.*": "the attention has no causal mask, or a wrong one. In scaled_dot_product_attention True means "
    "attend, in nn.MultiheadAttention it means blocked, and a float mask is only added to the scores.",
    r"softmax|exp": "the causal mask is missing, off by one or applied too late, or the softmax is not over the keys.",
    r"log_softmax": "the softmax is over time instead of over the vocabulary.",
    r"view|reshape|unflatten": "a reshape where a transpose is needed. Split heads as (B, T, H, D) and then swap T and "
    "H; swap them back before merging.",
    r"conv.*|pad|unfold": "the convolution is centred. Pad kernel - 1 steps (times the dilation), on the left only.",
    r".*norm.*|mean|var.*|std.*": "a statistic is taken over time. Normalise over the features of one position.",
    r"gru|lstm|rnn.*|flip": "a recurrence runs backwards: bidirectional=True reads the future.",
    r".*pool.*|sum|a?max|a?min": "something is pooled over time. Use a running sum, or pad on the left only.",
    r"topk|sort|argsort": "tokens are ranked against each other, so a later one can take an earlier one's place.",
    r"fft.*": "a convolution by FFT wraps round unless it is padded to twice the length.",
    r"roll|getitem|cat|setitem": "a shift goes the wrong way, or wraps round from the end.",
    r"matmul|bmm|einsum": "later positions have weight here: a mask is missing, or dropout comes before the softmax.",
    r".*": "this line mixes positions, and nothing masks the later ones.",
}


def future_leak(twins: Twins) -> Verdict:
    model = twins.model
    if twins.is_plain_to_see():
        model.blunt()
    twins = _one_token(_shortest(twins)).with_plain_tokens()
    token = int((twins.a != twins.b).any(0).nonzero()[0])
    first, second = twins.parts()
    position = int((first - second).abs().nan_to_num(0, 0).amax(-1).argmax())
    what = "hidden state" if model.convention.last_only else "prediction"
    message = f"changing token {token} moved the {what} at position {position} by {twins.gap():.2g}{model.conditions()}"

    T = unmistakable_size(model)
    operation = twins.or_simpler(_cut(model, len(twins.a), T, cut) for cut in (T - 1, T // 2, 1, 2)).culprit()
    cause = next(text for pattern, text in CAUSES.items() if re.fullmatch(pattern, operation.name))
    if fill := weak_fill(model.record(ids := model.example()), ids.size(1)):
        if model.setting["gain"] != 1 or twins.gap() < guesses.CLEARLY:
            cause, operation = f"the mask is filled with {fill[0]:.0f}, which scores can overcome. Use -inf.", fill[1]
    elif mask := _mask_before(operation):
        cause += f" The mask is applied at line {mask}."
    elif masks := [each.name for each in model.convention.call.extras if guesses.CAUSAL_MASK.fullmatch(each.name)]:
        cause += f" If you pass a causal `{masks[0]}` yourself, check through a minillm.Adapter that does."

    details = {"counterexample": twins.counterexample(), "cause": cause, "snippet": twins.snippet()}
    if model.convention.last_only:
        return Doubtful(
            f"{message}; that is harmless only if training too uses just the last", operation.location, **details
        )
    return Broken(message, operation.location, **details)


def own_label(twins: Twins, step: int) -> Broken:
    """A decoder's step has seen the very token that it is to predict."""
    reads = (op for op in twins.model.record(twins.a) if op.reads_input and op.location)
    return Broken(
        f"changing label {step} moved the prediction of that same label by {twins.gap():.2g}",
        next((operation.location for operation in reads), None),
        counterexample=twins.counterexample(),
        cause="teacher forcing feeds step t the label t instead of t - 1. If the second argument starts with a start "
        "token and is not the labels, check Adapter(model, seq2seq=lambda source, previous: model(source, previous)).",
        snippet=twins.snippet(),
    )


def _cut(model: Subject, rows: int, length: int, cut: int) -> Twins:
    a = model.tokens(rows, length, seed=length)
    b = a.clone()
    b[0, cut:] = model.others(a, seed=cut)[0, cut:]
    return Twins(model, a, b, upto=cut)


def _shortest(twins: Twins) -> Twins:
    """One row if that is enough, and the least length that a few seconds of bisection find."""
    twins = twins.or_simpler([replace(twins, a=twins.a[[twins.row]], b=twins.b[[twins.row]], row=0)])
    clean, seconds = 1, 3.0
    while twins.a.size(1) - clean > 1 and seconds > 0:
        T = min(2 * clean, (clean + twins.a.size(1)) // 2)
        shorter = twins.or_simpler(
            _cut(twins.model, len(twins.a), T, cut) for cut in {T - 1, T // 2, min(twins.upto or T, T - 1)}
        )
        seconds -= 4 * twins.model.profile.cost(T)
        clean, twins = (T, twins) if shorter is twins else (clean, shorter)
    return twins


def _one_token(twins: Twins) -> Twins:
    """Halve the changed stretch. If its first half does not matter, its second half must."""
    while len(places := (twins.a != twins.b).any(0).nonzero()) > 1:
        middle = int(places[len(places) // 2])
        halfway = torch.cat([twins.b[:, :middle], twins.a[:, middle:]], dim=1)
        if (half := twins.or_simpler([replace(twins, b=halfway), replace(twins, a=halfway)])) is twins:
            break
        twins = half
    return twins


def _mask_before(operation: Operation) -> str | None:
    """The line number of a mask that went straight into the operation."""
    for parent in operation.parents:
        for each in (parent, *parent.parents):
            if each.name in ("masked_fill", "where", "tril", "triu") and each.location and operation.location:
                file, _, line = each.location.rpartition(":")
                return line if operation.location.startswith(file) and each.location != operation.location else None
    return None


def last_prediction_moves(model: Subject, a: Tensor, b: Tensor, states: bool = False) -> bool:
    def last() -> tuple[Tensor, Tensor]:
        return model.logits(a, states)[:, -1], model.logits(b, states)[:, -1]

    return bool(difference(*last(), 10 * model.tolerance) or model.gap(last, same_shape=True))


def could_have_shown(model: Subject) -> bool:
    """Whether the outputs that were compared respond to tokens at all or, for hidden states, to other tokens."""
    ids = model.example()
    changed = model.others(ids)
    if model.convention.last_only:
        changed[:, -1] = ids[:, -1]
        return bool(model.profile.states) and last_prediction_moves(model, ids, changed, states=True)
    return bool(difference(model.logits(ids)[:, :-1], model.logits(changed)[:, :-1], 0))


def no_past(model: Subject) -> Verdict:
    """A script may train a bigram model on purpose. Then nothing in it could carry the past."""
    mixers = FUSED_ATTENTION | RECURRENT | PRODUCTS | {"conv1d", "cat", "cumsum"}
    may_be_meant = model.seen.rows and not any(operation.name in mixers for operation in model.profile.operations)
    return (Doubtful if may_be_meant else Broken)(
        "changing every earlier token leaves the last prediction as it was: this is at most a bigram model",
        first_mixer(model),
        cause="the mask allows only the diagonal, a state is reset at each step, or the attention's result is dropped.",
        snippet=model.snippet(
            "a, b = run.example(0), run.example(1)",
            "b[:, -1] = a[:, -1]",
            "assert (run.logits(a) - run.logits(b))[:, -1].abs().max() > 1e-5",
        ),
    )


def perhaps_batch_first(model: Subject) -> Doubtful:
    cause = "a layer lacks batch_first=True. If (T, B) is meant, say Adapter(model, sequence_first=True)."
    return Doubtful("it reads ids as (T, B), but its source speaks of (B, T)", first_mixer(model), cause=cause)


def wrong_source(model: Subject, message: str, cause: str, should_hold: str) -> Broken:
    lines = "before, after = run.with_two_sources()", "moved = (before - after).abs().amax((1, 2)) > 1e-5"
    return Broken(message, cause=cause, snippet=model.snippet(*lines, f"assert {should_hold}"))


def first_mixer(model: Subject) -> str | None:
    """The line that looks meant to carry one position to another."""
    mixers = (op for op in model.profile.operations if re.search(r"softmax|attention|conv|gru|lstm|rnn", op.name))
    return next((operation.location for operation in mixers if operation.name != "log_softmax"), None)


def row_leak(twins: Twins) -> Broken:
    model, B = twins.model, unmistakable_size(twins.model)
    ids = model.tokens(B, model.convention.length)
    if len(twins.a) == len(twins.b):
        larger = replace(twins, a=ids, b=model.with_other_rows(ids, twins.row))
        what = f"changing the other rows moved row {twins.row % len(twins.a)}"
        cause = "a layer lacks batch_first=True, a statistic is taken over the batch, or a reshape mixes rows."
    else:
        larger = replace(twins, a=ids, b=ids[-1:])
        what = "taking the last row out of its batch moved it"
        cause = "something is indexed by the batch, as when a position table is cut to x.size(0)."
    culprit = twins.or_simpler([larger]).culprit()
    if "softmax" in culprit.name:
        cause = "the softmax runs along the batch."
    return _broken(twins.with_plain_tokens(), what, culprit.location, cause)


def length_leak(twins: Twins) -> Broken:
    ids = twins.model.tokens(len(twins.a), unmistakable_size(twins.model))
    location = twins.or_simpler([replace(twins, a=ids, b=ids[:, :-1], upto=ids.size(1) - 1)]).culprit().location
    what = f"cutting {twins.a.size(1)} tokens to {twins.upto} moved the predictions that remain"
    cause = "a scale or a position is computed from the length, or positions are counted from the end."
    return _broken(twins, what, location, cause)


def _broken(twins: Twins, what: str, location: str | None, cause: str) -> Broken:
    message = f"{what} by {twins.gap():.2g}{twins.model.conditions()}"
    return Broken(message, location, counterexample=twins.counterexample(), cause=cause, snippet=twins.snippet())
