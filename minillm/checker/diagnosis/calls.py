"""Explains what goes wrong in single calls: chance, NaN, and a backward pass that fails."""

import math
from contextlib import suppress

import torch
from torch import Tensor

from ...probe import guesses, weights
from ...probe.attention import is_softmax
from ...probe.calls import outputs_of
from ...probe.crash import Crash
from ...probe.graph import FUSED_ATTENTION, PRODUCTS
from ...probe.leak import where_it_starts, where_runs_part
from ...probe.operations import REARRANGING, Operation, Recording
from ..law import Broken, Doubtful, NotChecked, Verdict
from ..subject import Subject
from ..twins import assignment, shown

_SAVE_THEIR_RESULT = {"exp", "softmax", "log_softmax", "sigmoid", "tanh", "relu", "sqrt", "rsqrt"}


def unsteady(model: Subject, ids: Tensor, size: float, seed: int = 0, after: Tensor | None = None) -> Verdict:
    """Explains why a call differs under another seed, or after another call."""
    model.as_is(ids, around=(first := Recording(ids)))
    model.as_is(ids, seed, after, around=(second := Recording(ids)))
    location = where_runs_part(first.operations, second.operations, None, model.tolerance / 10).location
    message = f"in evaluation mode, two calls on the same input differ by {size:.2g}"
    lines, again = ([], f"seed={seed}") if after is None else (assignment("b", after), "after=b")
    snippet = model.snippet(*assignment("a", ids), *lines, f"assert run.as_is(a).equal(run.as_is(a, {again}))")
    if after is None:
        cause = "dropout or noise ignores self.training. F.dropout and dropout_p= do, unless they are told."
        return Broken(message, location, cause=cause, snippet=snippet)
    methods = (name for module in model.module.modules() for name in dir(type(module)))
    if reset := next((m for m in methods if guesses.RESET_METHOD.fullmatch(m)), None):
        return Doubtful(f"the model remembers earlier calls, so {reset}() must come before each new text", location)
    cause = "a cache or hidden state is kept between calls. If that is meant, give the model a reset() method."
    return Broken(f"{message}, because an earlier call left something behind", location, cause=cause, snippet=snippet)


def training_outputs(model: Subject, ids: Tensor, seed: int = 0) -> list[Tensor]:
    """Everything that a gradient could start from: the logits, auxiliary outputs, and the loss if there is one."""
    if not model.profile.differentiable:
        raise NotChecked("the weights were made in inference mode")
    if model.profile.is_quantized:
        raise NotChecked("a quantized layer passes no gradient")
    versions = [weight._version for weight in model.module.parameters()]
    with model.rig.call(seed), torch.enable_grad():
        outputs = outputs_of(model.convention.call(ids))
    if versions == [weight._version for weight in model.module.parameters()]:  # or a second call would spoil the first
        with suppress(Crash), torch.enable_grad():  # the law on the loss has more to say about that
            outputs += model.losses(ids, model.others(ids))
    if any(output.is_inference() for output in outputs):
        raise NotChecked("the model runs in inference mode")
    return outputs


def backward(model: Subject, ids: Tensor, seed: int = 0) -> dict[Tensor, Tensor]:
    outputs = training_outputs(model, ids, seed)
    try:
        with model.rig.call(seed, forget=False):
            return weights.gradients(outputs, model.module.parameters())
    except Crash as crash:
        if "inplace operation" not in str(crash):
            raise
        changed = [op for op in with_gradients(model, ids) if any(op.uses(output) for output in op.outputs)]
        changed = [op for op in changed if op.outputs[0]._version and op.reads_input and op.name not in REARRANGING]
        # Most in-place operations are harmless. The one that is not overwrites a result that its maker has saved.
        saved = [op for op in changed if op.parents and op.parents[0].name in _SAVE_THEIR_RESULT]
        location = next((operation.location for operation in saved or changed), None)
        cause = "an in-place operation, such as +=, overwrites a tensor that the backward pass needs."
        snippet = model.snippet("run.gradients(run.example())")
        raise Broken(f"the backward pass raised {crash}", location, cause=cause, snippet=snippet) from crash


def backward_if_possible(model: Subject, ids: Tensor) -> dict[Tensor, Tensor]:
    """The law on gradients says why it is not."""
    with suppress(Verdict, Crash):
        return backward(model, ids)
    return {}


def with_gradients(model: Subject, ids: Tensor) -> list[Operation]:
    with torch.enable_grad():
        return model.record(ids)


def is_spoiled(tensor: Tensor) -> bool:
    """Minus infinity is left alone: that is how a mask, or a banned token, is written."""
    return tensor.is_floating_point() and tensor.numel() > 0 and not tensor.max() < math.inf


def spoiled_output(model: Subject, ids: Tensor) -> Verdict:
    ids = next((row for row in ids.split(1) if model.takes(row) and is_spoiled(model.logits(row))), ids)
    ids = next((part for T in (1, 2, 4) if model.takes(part := ids[:, :T]) and is_spoiled(model.logits(part))), ids)
    cause = "a query with every key masked (padding at the start, or a masked diagonal), 0 * -inf, or an overflow."
    failure, first = _spoiled(model, ids, cause), int(ids[0, 0])
    if model.seen.openings is not None and first in set(model.profile.special_ids) - model.seen.openings:
        return Doubtful(f"{failure}, if a row starts with {first}, as none of the script's did", failure.location)
    return failure


def _spoiled(model: Subject, ids: Tensor, cause: str) -> Broken:
    return Broken(
        f"the logits hold NaN or infinity{model.conditions()}",
        where_it_starts(model.record(ids)[-1], is_spoiled).location,
        counterexample=shown(ids),
        cause=cause,
        snippet=model.snippet(*assignment("a", ids), "assert run.logits(a).max() < float('inf')"),
    )


def overflow(model: Subject) -> Broken | None:
    """A softmax written by hand must subtract the largest score first, or it overflows once training sharpens it."""
    T = model.convention.length
    if any(op.name == "exp" and op.outputs[0].shape[-2:] == (T, T) for op in model.profile.operations):
        model.set(shaken=True, gain=30)
        if is_spoiled(model.logits(ids := model.example())):
            start = where_it_starts(model.record(ids)[-1], is_spoiled)
            if start.name == "exp" and any(op.name in PRODUCTS for op in start.ancestors(_is_square)):
                return _spoiled(model, ids, "exp() of a score above 88 overflows. Subtract the largest first.")
    return None


def _is_square(operation: Operation) -> bool:
    return operation.outputs[0].dim() > 1 and operation.outputs[0].size(-1) == operation.outputs[0].size(-2)


def spoiled_gradient(model: Subject, ids: Tensor, weight: Tensor) -> Broken:
    operations, culprits = with_gradients(model, ids), list[Operation]()
    for operation in operations:
        if node := operation.outputs[0].grad_fn:
            node.register_hook(lambda sent, _, op=operation: culprits.extend(op for g in sent if not is_finite(g)))
    with model.rig.call(forget=False):
        weights.gradients(operations[-1].outputs, model.module.parameters())
    return Broken(
        f"the gradient of {weights.path_of(model.module, weight)} holds NaN or infinity{model.conditions()}",
        culprits[0].location if culprits else None,
        counterexample=shown(ids),
        cause="a root, logarithm or division at zero, perhaps in the branch that torch.where discards.",
        snippet=model.snippet(
            *assignment("a", ids), "assert all(g.isfinite().all() for g in run.gradients(a).values())"
        ),
    )


def is_finite(gradient: Tensor | None) -> bool:
    return gradient is None or bool((gradient.to_dense() * 0).sum() == 0)


def last_computation(model: Subject) -> Operation:
    """The last step that does more than rearrange. Log-probabilities are as good as logits, so that is passed too."""
    step = model.record(model.example())[-1]
    while step.parents and (step.name in REARRANGING or step.name == "log_softmax"):
        step = step.parents[0]
    return step


def squeezed(model: Subject, step: Operation) -> Broken:
    return Broken(
        f"the outputs have already been squeezed between 0 and 1{model.conditions()}",
        step.location,
        cause="forward() ends in a softmax. Return the logits, and apply the softmax only to sample.",
        snippet=model.snippet("a = run.logits(run.example())", "assert (a.amax(-1) - a.amin(-1)).max() > 1"),
    )


def unexpected_shape(model: Subject, name: str, shape: tuple[int, int], crash: Crash) -> Verdict:
    """A window of fixed length may be a design, unless attention in a language model shows that any was meant."""
    (rows, length), message = shape, f"{name} raised {crash}"
    is_short = length < model.convention.length
    if (rows == 1 and not is_short) or length == 1:
        return Doubtful(message, crash.location, cause="squeeze() drops an axis that has the size 1 by chance.")
    attends = any(op.name in FUSED_ATTENTION or is_softmax(op) for op in model.profile.operations)
    cause = "a mask or a table of positions is not cut to the input's length." if is_short and attends else None
    may_be_meant = (not attends or model.convention.call.source) if is_short else model.seen.rows == 1
    if may_be_meant or model.seen.is_replayed:
        return Doubtful(message, crash.location, cause=cause)
    return Broken(message, crash.location, cause=cause, snippet=model.snippet(f"run.logits(run.tokens{shape})"))
