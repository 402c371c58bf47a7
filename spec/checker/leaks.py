"""Shrinks a disagreement to its smallest case, and explains it."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from minillm.probe.leak import difference
from minillm.probe.operations import Operation
from minillm.probe.scores import weak_fill

from .pairs import Pair, unmistakable_size
from .subject import Subject
from .verdicts import Broken, Doubtful, Verdict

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


def future_leak(pair: Pair) -> Verdict:
    model = pair.model
    if pair.is_plain_to_see():
        model.blunt()
    pair = _one_token(_shortest(pair)).with_plain_tokens()
    token = int((pair.a != pair.b).any(0).nonzero()[0])
    first, second = pair.parts()
    position = int((first - second).abs().nan_to_num(0, 0).amax(-1).argmax())
    what = "hidden state" if model.convention.last_only else "prediction"
    message = f"changing token {token} moved the {what} at position {position} by {pair.gap():.2g}{model.conditions()}"

    T = unmistakable_size(model)
    operation = pair.or_simpler(_cut(model, len(pair.a), T, cut) for cut in (T - 1, T // 2, 1, 2)).culprit()
    cause = next(text for pattern, text in CAUSES.items() if re.fullmatch(pattern, operation.name))
    if fill := weak_fill(model.record(ids := model.example()), ids.size(1)):
        if model.setting["gain"] != 1 or pair.gap() < 1e-3:
            cause, operation = f"the mask is filled with {fill[0]:.0f}, which scores can overcome. Use -inf.", fill[1]
    elif mask := _mask_before(operation):
        cause += f" The mask is applied at line {mask}."
    elif masks := [
        each.name for each in model.convention.call.extras if "mask" in each.name and "pad" not in each.name
    ]:
        cause += f" If you pass a causal `{masks[0]}` yourself, check through a minillm.Adapter that does."

    details = {"counterexample": pair.counterexample(), "cause": cause, "snippet": pair.snippet()}
    if model.convention.last_only:
        return Doubtful(
            f"{message}; that is harmless only if training too uses just the last", operation.location, **details
        )
    return Broken(message, operation.location, **details)


def own_label(pair: Pair) -> Broken:
    """A decoder's step has seen the very token that it is to predict."""
    reads = (op for op in pair.model.record(pair.a) if op.reads_input and op.location)
    step = pair.upto - 1
    return Broken(
        f"changing label {step} moved the prediction of that same label by {pair.gap():.2g}",
        next((operation.location for operation in reads), None),
        counterexample=pair.counterexample(),
        cause="teacher forcing feeds step t the label t instead of t - 1. If the second argument starts with a start "
        "token and is not the labels, check Adapter(model, seq2seq=lambda source, previous: model(source, previous)).",
        snippet=pair.snippet(),
    )


def _cut(model: Subject, rows: int, length: int, cut: int) -> Pair:
    a = model.tokens(rows, length, seed=length)
    b = a.clone()
    b[0, cut:] = model.others(a, seed=cut)[0, cut:]
    return Pair(model, a, b, upto=cut)


def _shortest(pair: Pair) -> Pair:
    """One row if that is enough, and the least length that a few seconds of bisection find."""
    pair = pair.or_simpler([replace(pair, a=pair.a[[pair.row]], b=pair.b[[pair.row]], row=0)])
    clean, seconds = 1, 3.0
    while pair.a.size(1) - clean > 1 and seconds > 0:
        T = min(2 * clean, (clean + pair.a.size(1)) // 2)
        shorter = pair.or_simpler(
            _cut(pair.model, len(pair.a), T, cut) for cut in {T - 1, T // 2, min(pair.upto, T - 1)}
        )
        seconds -= 4 * pair.model.profile.cost(T)
        clean, pair = (T, pair) if shorter is pair else (clean, shorter)
    return pair


def _one_token(pair: Pair) -> Pair:
    """Halve the changed stretch. If its first half does not matter, its second half must."""
    while len(places := (pair.a != pair.b).any(0).nonzero()) > 1:
        middle = int(places[len(places) // 2])
        halfway = torch.cat([pair.b[:, :middle], pair.a[:, middle:]], dim=1)
        if (half := pair.or_simpler([replace(pair, b=halfway), replace(pair, a=halfway)])) is pair:
            break
        pair = half
    return pair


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


def first_mixer(model: Subject) -> str | None:
    """The line that looks meant to carry one position to another."""
    mixers = (op for op in model.profile.operations if re.search(r"softmax|attention|conv|gru|lstm|rnn", op.name))
    return next((operation.location for operation in mixers if operation.name != "log_softmax"), None)


def row_leak(pair: Pair) -> Broken:
    model, B = pair.model, unmistakable_size(pair.model)
    ids = model.tokens(B, model.convention.length)
    if len(pair.a) == len(pair.b):
        larger = replace(pair, a=ids, b=other_rows_changed(model, ids, pair.row))
        what = f"changing the other rows moved row {pair.row % len(pair.a)}"
        cause = "a layer lacks batch_first=True, a statistic is taken over the batch, or a reshape mixes rows."
    else:
        larger = replace(pair, a=ids, b=ids[-1:])
        what = "taking the last row out of its batch moved it"
        cause = "something is indexed by the batch, as when a position table is cut to x.size(0)."
    location = pair.or_simpler([larger]).culprit().location
    return _broken(pair.with_plain_tokens(), what, location, cause)


def other_rows_changed(model: Subject, ids: Tensor, row: int) -> Tensor:
    changed = model.others(ids)
    changed[row] = ids[row]
    return changed


def length_leak(pair: Pair) -> Broken:
    ids = pair.model.tokens(len(pair.a), unmistakable_size(pair.model))
    location = pair.or_simpler([replace(pair, a=ids, b=ids[:, :-1], upto=ids.size(1) - 1)]).culprit().location
    what = f"cutting {pair.a.size(1)} tokens to {pair.upto} moved the predictions that remain"
    cause = "a scale or a position is computed from the length, or positions are counted from the end."
    return _broken(pair, what, location, cause)


def _broken(pair: Pair, what: str, location: str | None, cause: str) -> Broken:
    message = f"{what} by {pair.gap():.2g}{pair.model.conditions()}"
    return Broken(message, location, counterexample=pair.counterexample(), cause=cause, snippet=pair.snippet())
