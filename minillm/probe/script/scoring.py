"""Follows a training step's loss back to the output layer, to see which label each position is given."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..graph import PROJECTIONS, RECURRENT
from ..operations import REARRANGING, Operation, base_of

LOSSES = {"cross_entropy", "nll_loss"}
UNSCORED = -1
_CASTS = {"to", "float", "type_as", "dropout"}
_MOVING = (REARRANGING - _CASTS) | {"cat", "concat", "stack", "vstack", "setitem", "index_select"}
_MOVING |= {"swapaxes", "movedim"}


def reduction_in(options: dict) -> str:
    """Of a loss. Its older options overrule `reduction`."""
    if options.get("reduce") is None and options.get("size_average") is None:
        return options.get("reduction", "mean")
    return "none" if options.get("reduce") is False else "sum" if options.get("size_average") is False else "mean"


def _is_a_layer(operation: Operation) -> bool:
    return operation.name in PROJECTIONS | RECURRENT | {"embedding"}


def _learns(operation: Operation) -> bool:
    return any(output.requires_grad for output in operation.outputs)


@dataclass
class Scoring:
    """The output layer may run once, or once a step. Each run is a head."""

    total: Operation  # it made the tensor that `backward` is called on
    losses: list[Operation]  # none if the loss is written by hand
    heads: list[Operation]
    between: list[Operation]  # on the way from the heads to the losses
    labels: list[Tensor] = field(default_factory=list)  # for each head, in its own layout; UNSCORED where none counts
    ignored: list[Tensor] = field(default_factory=list)  # likewise: the labels that do not count
    misread: Operation | None = None  # a loss or softmax that takes another axis for the classes
    scores_constants: bool = False  # some labels count against logits that no head made

    @classmethod
    def of(cls, root: Operation) -> Scoring:
        after = root.ancestors(lambda operation: _learns(operation) and not _is_a_layer(operation))
        losses = [operation for operation in after if operation.name in LOSSES and operation.args]
        ways = (end.ancestors(lambda op: _learns(op) and not _is_a_layer(op)) for end in losses or [root])
        between = sorted({operation for way in ways for operation in way} - set(losses), key=lambda op: op.index)
        heads = {
            parent for op in [*between, *losses] for parent in op.parents if _is_a_layer(parent) and _learns(parent)
        }
        scoring = cls(root, losses, sorted(heads, key=lambda operation: operation.index), between)
        if len({(head.location, _classes_last(head).size(-1)) for head in heads}) in (1, 2):
            (scoring._trace if losses else scoring._read_off_the_gradient)(root.outputs[0])
        return scoring

    @property
    def classes(self) -> int:
        return _classes_last(self.heads[-1]).size(-1)

    @property
    def loss(self) -> Operation:
        """The first. Of one that is written by hand, the step that picks the labels' logits, or else its last."""
        picks = (operation for operation in self.between if operation.name == "gather")
        return self.losses[0] if self.losses else next(picks, self.total)

    def taught(self) -> Tensor:
        labels = torch.cat([each.flatten() for each in self.labels])
        return labels[labels != UNSCORED]

    def _read_off_the_gradient(self, total: Tensor) -> None:
        """However a cross-entropy is written, it pulls one logit up by as much as it pushes the others down."""
        found = []
        gradients = torch.autograd.grad(total.sum(), [head.outputs[0] for head in self.heads], retain_graph=True)
        for head, gradient in zip(self.heads, gradients, strict=True):
            gradient = (gradient.mT if _gives_columns(head) else gradient).float().cpu()
            (pull, labels), size = gradient.min(dim=-1), gradient.abs().sum(dim=-1)
            if gradient.size(-1) < 3 or (gradient.sum(dim=-1).abs() > 0.05 * size).any() or (-pull < 0.35 * size).any():
                return
            found.append(labels.masked_fill(size == 0, UNSCORED))
        self.labels, self.ignored = found, [torch.full_like(labels, UNSCORED) for labels in found]

    def _trace(self, total: Tensor) -> None:
        """Numbers every logit, and moves the numbers about as the script moved the logits."""
        V, numbers, start = self.classes, dict[int, Tensor](), 0
        for head in self.heads:
            logits = _classes_last(head)
            if logits.size(-1) != V:
                return
            own = torch.arange(start, start := start + logits.numel(), dtype=torch.int32).view(logits.shape)
            numbers[id(head.outputs[0])] = own.mT.contiguous() if _gives_columns(head) else own
        for operation in self.between:
            if not self._follow(operation, numbers):
                return
        labels, ignored = torch.full((2, start // V), UNSCORED)
        gradients = torch.autograd.grad(total.sum(), [loss.args[0] for loss in self.losses], retain_graph=True)
        for loss, gradient in zip(self.losses, gradients, strict=True):
            given, axis = numbers[id(loss.args[0])], min(1, loss.args[0].dim() - 1)
            if not self._are_classes(given, axis):
                self.misread = self.misread or loss
                return
            target = (loss.args[1] if len(loss.args) > 1 else loss.kwargs["target"]).cpu()
            target = target.argmax(axis) if target.is_floating_point() else target.long()
            cells, counts = (given.select(axis, 0) // V).long(), gradient.cpu().any(dim=axis)
            if not counts.all():
                counts |= _is_sure_and_scored(loss, total, target.view_as(cells), axis)
            self.scores_constants |= bool((counts & (cells < 0)).any())
            labels[cells[counts & (cells >= 0)]] = target.view_as(cells)[counts & (cells >= 0)]
            ignored[cells[~counts & (cells >= 0)]] = target.view_as(cells)[~counts & (cells >= 0)]
        shapes = [_classes_last(head).shape[:-1] for head in self.heads]
        for found, flat in ((self.labels, labels), (self.ignored, ignored)):
            found += map(Tensor.view, flat.split([shape.numel() for shape in shapes]), shapes, strict=True)

    def _follow(self, operation: Operation, numbers: dict[int, Tensor]) -> bool:
        def numbered(x: Tensor) -> Tensor:
            blank = torch.full(x.shape, -1, dtype=torch.int32) if x.is_floating_point() else x.cpu()
            return numbers.get(id(x), blank)

        output = operation.outputs[0]
        if operation.name == "setitem":
            numbers[id(output)] = numbered(output)
            operation.again(numbered)
        elif operation.name in _MOVING:
            moved = operation.again(numbered)
            numbers |= dict(
                zip(map(id, operation.outputs), [moved] if isinstance(moved, Tensor) else moved, strict=True)
            )
        else:
            given = [numbers[id(x)] for parent in operation.parents for x in parent.outputs if id(x) in numbers]
            if same_shape := [x for x in given if x.shape == output.shape]:
                numbers[id(output)] = same_shape[0]
            if "softmax" in operation.name and same_shape:
                axis = operation.args[1] if len(operation.args) > 1 else operation.kwargs.get("dim")
                axis = int(output.dim() not in (1, 3)) if axis is None else axis  # torch's choice, when it is not told
                self.misread = self.misread or (None if self._are_classes(same_shape[0], axis) else operation)
            return bool(same_shape) or not given or output.numel() < given[0].numel()
        return True

    def _are_classes(self, numbers: Tensor, axis: int) -> bool:
        """Whether the logits along this axis are those of one position."""
        cells = numbers // self.classes
        return bool((cells == cells.narrow(axis, 0, 1)).all()) and numbers.size(axis) > 1


def _is_sure_and_scored(loss: Operation, total: Tensor, target: Tensor, axis: int) -> Tensor:
    """A label that the model is entirely sure of has no gradient, although it counts."""
    logits = loss.args[0].detach()
    own = logits.gather(axis, target.clamp(0, logits.size(axis) - 1).to(logits.device).unsqueeze(axis))
    is_sure = (own.squeeze(axis) == logits.logsumexp(axis)).cpu() & (target != loss.kwargs.get("ignore_index", -100))
    if not is_sure.any():
        return is_sure
    return is_sure & (torch.autograd.grad(total.sum(), loss.outputs[0], retain_graph=True)[0].cpu() != 0)


def _gives_columns(head: Operation) -> bool:
    """`W @ h`, as textbooks write it, has a column for each position."""
    matrices = [x for x in head.inputs if x.dim() > 1][-2:]
    is_weight = [isinstance(base_of(x), nn.Parameter) for x in matrices]
    return head.name == "conv1d" or (head.name in ("matmul", "mm", "addmm") and is_weight == [True, False])


def _classes_last(head: Operation) -> Tensor:
    return head.outputs[0].mT if _gives_columns(head) else head.outputs[0]
