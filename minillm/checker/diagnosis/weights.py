"""Explains weights that do not learn, are not registered, or are not what they seem."""

import torch
from torch import Tensor, nn

from ...probe import guesses, weights
from ...probe.operations import Operation
from ..law import Broken, Doubtful, Verdict
from ..subject import Subject
from .calls import with_gradients


def unreached(model: Subject, missing: dict[Tensor, str]) -> Verdict:
    idle = weights.idle_by_design(model.module, lambda: with_gradients(model, model.example()), set(missing))
    if not (names := [name for weight, name in missing.items() if weight not in idle]):
        names = list(missing.values())
        cause = "a branch that was not taken, no_grad(), or an output that nothing uses. If that is meant, freeze it."
        return Doubtful(f"no gradient reaches {some(names)}", weights.defined_at(model.module, names[0]), cause=cause)
    operations = with_gradients(model, model.example())
    location: str | None
    for name in names:
        if cut := weights.gradient_cut(operations, model.module.get_parameter(name)):
            location, cause = cut.location, "detach(), .data, no_grad() or argmax cuts the graph here."
            break
    else:
        location, cause = (
            weights.defined_at(model.module, names[0]),
            "the layer is never called, or its result is dropped. If that is meant, freeze it.",
        )
    snippet = model.snippet(f"name = {names[0]!r}", "assert name in run.gradients(run.example())")
    return Broken(f"no gradient reaches {some(names)}", location, cause=cause, snippet=snippet)


class Silence:
    """Which rows of each matrix have had nothing but zeros for a gradient."""

    def __init__(self, model: Subject) -> None:
        self.tables = {module.weight for module in model.module.modules() if isinstance(module, nn.Embedding)}
        self.rows: dict[Tensor, Tensor] = {}

    def note(self, gradients: dict[Tensor, Tensor]) -> set[Tensor]:
        """Returns the weights that got some."""
        for weight, gradient in gradients.items():
            is_zero = ~gradient.to_dense().reshape(len(weight) if weight.dim() else 1, -1).any(dim=1)
            self.rows[weight] = self.rows.get(weight, is_zero) & is_zero
        return {weight for weight in gradients if not self.rows[weight].all()}

    def parts(self) -> list[tuple[Tensor, str]]:
        found = []
        for weight, rows in self.rows.items():
            if weight.squeeze().dim() > 1 and rows.all():
                found.append((weight, ""))
            is_fused = weight.dim() == 2 and len(weight) == 3 * weight.size(1) and weight not in self.tables
            if is_fused and rows.view(3, -1).all(dim=1).sum() == 1:
                found.append((weight, "a third of "))
        return found


def silent(model: Subject, weight: Tensor, part: str) -> Verdict:
    name = weights.path_of(model.module, weight) or "a weight"
    uses = [operation for operation in model.record(model.example()) if operation.uses(weight)]
    cause = "one of q, k and v is never used." if part else None
    if "weight_hh" in name:
        cause = "this recurrent layer is read after a single step, as a backward one is at the last position."
    return Broken(f"the gradient of {part}{name} is always exactly 0", uses[0].location if uses else None, cause=cause)


def unregistered(model: Subject, strays: set[Tensor]) -> Broken:
    paths = sorted(filter(None, (weights.path_of(model.module, stray) for stray in strays)))
    cause = "layers are kept in a plain list or dict. Use nn.ModuleList, nn.ModuleDict or nn.Parameter."
    location = weights.defined_at(model.module, paths[0]) if paths else None
    if not location:
        known = set(model.module.parameters())
        users = (op for op in with_gradients(model, model.example()) if weights.leaves_used(op) - known)
        location = next((op.location for op in users), None)
    if not paths:
        cause = "a layer is built inside forward(), or a Parameter is moved or scaled after it was made."
    return Broken(
        f"parameters() lacks {some(paths) if paths else 'a weight'}, so it is neither trained nor saved",
        location,
        cause=cause,
        snippet=model.snippet("assert None not in run.gradients(run.example())  # keyed by name"),
    )


def is_unset(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float16 and x.numel() > 0 and bool((x == guesses.UNSET).all())


def has_one_row_throughout(x: Tensor) -> bool:
    """All zeros or all ones may be meant, and so may rates of decay that rise along each row, as Mamba's do."""
    rows = x.squeeze()
    if rows.dim() != 2 or len(rows) <= 4 or not (rows[0].equal(rows[1]) and (rows == rows[0]).all()):
        return False
    return bool((rows[0].diff() < 0).any())


def some(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


def copied_tie(model: Subject, copy: str, name: str | None) -> Broken:
    return Broken(
        f"{copy} holds the same numbers as {name}, but is another tensor, so training treats them as two",
        weights.tied_at(model.module) or weights.defined_at(model.module, copy),
        cause="the tie goes through .data, clone() or nn.Parameter(). Write head.weight = embedding.weight.",
        snippet=model.snippet(f"a = run.member({copy!r})", f"assert a is run.member({name!r})"),
    )


def detached_tie(model: Subject, step: Operation, name: str | None) -> Broken:
    lines = f"gradient = run.gradients([[0] * {model.convention.length}])[{name!r}]", "assert gradient[1:].any()"
    return Broken(
        f"the output layer reads {name}, but sends it no gradient", step.location, snippet=model.snippet(*lines)
    )


def confident_start(model: Subject, loss: float, uniform: float) -> Doubtful:
    message = f"the loss on random labels is {loss:.1f}, where ln V is {uniform:.1f}; ignore this after training"
    table = model.profile.table
    if table is not None and weights.second_use(model.profile.operations, table) and table.std() > 0.1:
        cause = "the output layer is tied to an embedding of large variance. Initialise it with a std near 0.02."
        return Doubtful(message, weights.tied_at(model.module), cause=cause)
    return Doubtful(message, cause="the output layer starts with large weights, or its input is not normalised.")
