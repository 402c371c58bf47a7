"""Which weights a model has, which it shares, and which a gradient reaches."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import redispatch_function

from . import guesses
from .crash import their_code
from .operations import Operation, line_of, names_in_forward, tensors_in
from .state import is_weight, members


def nodes_behind(outputs: Iterable[Tensor]) -> set[Any]:
    """The steps of a backward pass from these outputs."""
    found, stack = set(), [output.grad_fn for output in outputs if output.grad_fn]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [parent for parent, _ in node.next_functions if parent]
    return found


def leaves(outputs: Iterable[Tensor]) -> set[Tensor]:
    """The tensors in which a backward pass from these outputs would leave a gradient."""
    return leaves_among(nodes_behind(outputs))


def leaves_among(nodes: set[Any]) -> set[Tensor]:
    return {node.variable for node in nodes if hasattr(node, "variable")}


def leaves_used(operation: Operation) -> set[Tensor]:
    inputs = operation.inputs
    return leaves(inputs) | set(filter(is_weight, inputs))


def gradients(outputs: list[Tensor], weights: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """The gradient of a random mixture of the outputs, for each weight that gets one. No `.grad` is changed."""
    outputs = [output for output in outputs if output.requires_grad]
    before = {weight: weight.grad for weight in leaves(outputs).union(weights)}
    mixture = [torch.randn_like(output) / output.numel() for output in outputs]
    try:
        with ExitStack() as stack, their_code():
            for weight in before:
                weight.grad = None
                if hooks := weight._post_accumulate_grad_hooks:  # one may step an optimizer
                    stack.enter_context(patch.dict(hooks, clear=True))
            # Activation checkpointing may refuse autograd.grad, and must run a layer again under the same modes.
            # The graph is kept, as the model may own part of it.
            redispatch_function(torch.autograd.backward, (), (outputs, mixture), {"retain_graph": True})
        return {weight: weight.grad for weight in before if weight.grad is not None}
    finally:
        for weight, gradient in before.items():
            weight.grad = gradient


def path_of(model: nn.Module, tensor: Tensor) -> str | None:
    return next((path for path, value in chain(model.named_parameters(), members(model)) if value is tensor), None)


def defined_at(model: nn.Module, path: str) -> str | None:
    """The innermost line of the user's code that names a part of this path."""
    owners, names = dict(members(model)), path.split(".")
    for depth in reversed(range(len(names))):
        owner, name = owners.get(".".join(names[:depth])), re.escape(names[depth])
        if isinstance(owner, nn.Module) and (
            line := line_of(owner, rf"\.{name}\b[^=(]*=(?!=)|\({name}=|[\"']{name}[\"'],")
        ):
            return line
    return None


def gradient_cut(operations: list[Operation], weight: Tensor) -> Operation | None:
    """The first operation after a weight whose result carries no gradient, and leads to the output."""
    downstream: set[Operation] = set()
    useful = set(operations[-1].ancestors(lambda _: True))
    for operation in operations:
        if operation.uses(weight) or downstream.intersection(operation.parents):
            downstream.add(operation)
            if operation in useful and not any(output.requires_grad for output in operation.outputs):
                return operation
    return None


def aliases(model: nn.Module) -> dict[Tensor, list[str]]:
    """The names of each parameter that has more than one."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return {parameter: group for parameter, group in names.items() if len(group) > 1}


def mistyped_tie(model: nn.Module, table: Tensor) -> str | None:
    """A name of the table such as `head_weight` or `head.weights`, beside a layer that it would fit."""
    names = aliases(model).get(table, [])
    odd = [name for name in names if name.rpartition(".")[2] != "weight"]
    fits = any(type(layer) is nn.Linear and layer.weight.shape == table.shape for layer in model.modules())
    return odd[0] if fits and 0 < len(odd) < len(names) else None


def is_a_single_recurrent_layer(module: nn.Module) -> bool:
    """Its `dropout` does nothing, as that stands only between layers."""
    return isinstance(module, nn.RNNBase) and module.num_layers == 1


def copies_of(model: nn.Module, table: Tensor, operations: list[Operation]) -> Iterator[str]:
    """The paths of other tensors in use that hold the same numbers as the table, perhaps transposed."""
    if table.min() == table.max():
        return
    used = {id(x) for operation in operations for x in operation.inputs} - {id(table)}
    for path, value in members(model):
        # A tensor with a grad_fn is computed from the table, and trains it.
        if id(value) in used and value.dim() == 2 and value.layout == torch.strided and not value.grad_fn:
            views = (view for view in (value, value.t()) if view.shape == table.shape)
            if any(view.to(table).equal(table) for view in views):
                yield path


def second_use(operations: list[Operation], table: Tensor) -> Operation | None:
    """The last operation on the way to the output that takes the whole table, rather than looking rows up."""
    way = operations[-1].ancestors(lambda op: not op.reads_no_numbers)
    uses = (op for op in reversed(way) if op.uses(table) and op.name != "embedding")
    return next((op for op in uses if len(table) in op.outputs[0].shape), None)


def tied_at(model: nn.Module) -> str | None:
    """The line that assigns one weight from another."""
    return next(filter(None, (line_of(module, guesses.TYING_LINE) for module in model.modules())), None)


def asks_for_a_tie(model: nn.Module) -> str | None:
    """The name of a setting, such as tie_weights, that is True."""
    settings = vars(model) | getattr(getattr(model, "config", None), "__dict__", {})
    return next(
        (name for name, value in settings.items() if value is True and guesses.TIE_SETTING.fullmatch(name)),
        None,
    )


def optional(model: nn.Module, reached: list[set[Tensor]], operations: list[Operation]) -> set[Tensor]:
    """The weights of experts and skippable layers: siblings that vary from run to run, or that a token picks from."""
    picks = (op for op in operations if op.reads_input and op.name in ("topk", "argmax", "max", "sort", "multinomial"))
    choices = {scores.size(-1) for op in picks for scores in tensors_in(op.args[:1]) if scores.dim()}
    excused: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
            weights = [set(child.parameters()) for child in module.children()]
            used = {tuple(bool(child & run) for child in weights) for run in reached}
            if any(map(any, used)) and (len(used) > 1 or len(weights) in choices):
                excused.update(*(child for child in weights if not any(child & run for run in reached)))
    return excused


def may_be_called(model: nn.Module, path: str) -> bool:
    """Whether this module stands in a list, or its name in the `forward` of one that holds it."""
    *steps, name = path.split(".")
    holders = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps) + 1)]
    has_no_forward = type(holders[-1]).forward is nn.Module.forward or isinstance(holders[-1], nn.Sequential)
    return has_no_forward or any(name in names_in_forward(holder) for holder in holders)


def idle_by_design(model: nn.Module, run: Callable[[], list[Operation]], missing: set[Tensor]) -> set[Tensor]:
    """Those of the weights without a gradient that the code seems to know about. `run` records one call.

    They are in a branch that was not taken, under no_grad, or behind a further output of a module that does learn.
    """
    returned: dict[nn.Module, list[Tensor]] = defaultdict(list)
    with ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(lambda m, _, out: returned[m].extend(tensors_in(out))))
        operations = run()
    used = {tensor: op for op in operations for tensor in op.inputs if tensor in missing}
    idle = {weight for weight, operation in used.items() if not operation.records_gradients}
    for module, outputs in returned.items():
        if any(weight.requires_grad and weight not in missing for weight in module.parameters()):
            idle |= leaves(outputs)
        parts = defaultdict(set)
        for path, weight in module.named_parameters():
            parts[path.partition(".")[0]].add(weight)
        for name in parts.keys() & names_in_forward(module):
            if parts[name] <= missing and parts[name].isdisjoint(used):
                idle |= parts[name]
    return idle & missing
