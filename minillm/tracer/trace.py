"""`trace(model, *inputs)`: every tensor of one call, by name, with named axes, and what each module costs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..metrics import count_labels, summed_loss
from ..probe.calls import outputs_of
from ..probe.rig import Rig
from ..probe.signatures import signature_of
from .axes import Names
from .flow import is_dense
from .frames import Shape, Watcher
from .names import counterparts, name_axes, other_sizes, resized
from .table import table, values_of


@dataclass(frozen=True)
class ModuleSummary:
    kind: str
    parameters: int
    flops: int  # of its own products and convolutions, and of all the modules inside it
    inputs: list[Shape]  # in its first call
    outputs: list[Shape]


@dataclass(frozen=True)
class Attention:
    module: str
    weights: Tensor  # (B, H, T, S)
    mask: Tensor  # the same shape; True where a query may not see a key


def trace(model: nn.Module, /, *inputs: Any, loss_labels: Tensor | None = None, **keywords: Any) -> Trace:
    """Calls `model(*inputs, **keywords)` in evaluation mode and leaves the model as it was.

    With `loss_labels` of shape (B, T), the trace goes on to the cross-entropy of the model's logits.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"trace takes a torch.nn.Module, not a {type(model).__name__}")
    positional = dict(zip(_argument_names(model, len(inputs)), inputs, strict=True))
    scored = "loss_labels" if "labels" in positional | keywords else "labels"
    arguments = positional | keywords | {scored: loss_labels}
    others = {name: value for name, value in arguments.items() if not is_dense(value)}
    rig = Rig(model)

    def watch(tensors: dict[str, Tensor], others: dict[str, Any]) -> Watcher:
        run, given = Watcher(model, tensors), tensors | others
        with rig.call(dropout=True), run.watching():
            result = model(*(given[name] for name in positional), **{name: given[name] for name in keywords})
            if scored in tensors:
                _mean_loss(result, tensors[scored])
        return run

    with rig.holding():
        run = watch({name: value.clone() for name, value in arguments.items() if is_dense(value)}, others)
        names = name_axes(run)
        # On copies, or a cache that was passed in would be filled twice.
        varied, shapes = _second_run(run, names, lambda tensors: watch(tensors, deepcopy(others)))
        return Trace(model, run, names, varied, shapes)


def _second_run(run: Watcher, names: Names, watch: Callable) -> tuple[dict[str, int], dict[str, Shape]]:
    """Other sizes of batch and length, and each tensor's shape at those. Some calls allow only one to vary."""
    for letters in ("BST", "B", "ST"):
        sizes = other_sizes(names, letters)
        with suppress(Exception):
            return sizes, counterparts(run.entries, watch(resized(run, names, sizes)).entries)
    return {}, {}


def _argument_names(model: nn.Module, count: int) -> list[str]:
    names = []
    with suppress(ValueError):  # TorchScript has no signature
        parameters = signature_of(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names[:count] + [f"input{index}" for index in range(len(names), count)]


def _mean_loss(result: Any, labels: Tensor) -> Tensor:
    fitting = list(filter(lambda output: output.dim() == 3 and output.shape[:2] == labels.shape, outputs_of(result)))
    if not fitting:
        raise InputError(f"the model returned no (B, T, V) logits for loss_labels of shape {list(labels.shape)}")
    loss = summed_loss(fitting[0], labels) / count_labels(labels)
    return loss


class Trace(Mapping[str, Tensor]):
    """Maps names to tensors, and prints as a table."""

    def __init__(
        self, model: nn.Module, run: Watcher, names: Names, varied: dict[str, int], shapes: dict[str, Shape]
    ) -> None:
        self.entries = {entry.name: entry for entry in run.entries}
        self.legend = names.legend
        self._axes = {}
        for name, entry in self.entries.items():
            others = shapes.get(name) or [None] * len(entry.axes)
            self._axes[name] = tuple(names.spell(a, varied, size) for a, size in zip(entry.axes, others, strict=True))

        flops = Counter[str]()
        for path, own in run.flow.flops.items():
            parts = path.split(".")
            flops.update({".".join(parts[:depth]): own for depth in range(len(parts) + 1)})
        self.modules = {
            path: ModuleSummary(
                type(module).__name__,
                sum(weight.numel() for weight in module.parameters()),
                flops[path],
                *run.calls.get(path, ([], [])),
            )
            for path, module in model.named_modules()
        }
        self.parameters, self.flops = self.modules[""].parameters, flops[""]
        self.trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.bytes = sum(weight.nbytes for weight in model.parameters())

        batch = self.legend.get("B", ("", 1))[1]
        self.attention = [
            Attention(each.module, *(_by_head(tensor, batch) for tensor in (each.weights, each.mask)))
            for each in run.flow.attention
        ]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.entries:
            close = get_close_matches(str(name), self.entries)
            raise KeyError(f"no tensor is named {name!r}" + (f"; the closest: {', '.join(close)}" if close else ""))
        return self.entries[name].tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return table(self)

    def axes(self, name: str) -> tuple[str, ...]:
        """Such as ("B", "H", "T", "D"). An axis whose name is not known is given as its size."""
        return self._axes[name]

    def shape(self, name: str) -> str:
        """Such as "B=9 T=22 64"."""
        pairs = zip(self.axes(name), self[name].shape, strict=True)
        return " ".join(axis if axis.isdigit() else f"{axis}={size}" for axis, size in pairs)

    def show(self, *names: str) -> str:
        """The values as text; with no names, all. A name's last parts are enough: "mask" shows every layer's."""
        chosen = []
        for name in names:
            try:
                endings = [] if name in self.entries else [each for each in self if each.endswith(f".{name}")]
                chosen += [(each, self[each]) for each in endings or [name]]
            except KeyError as error:
                raise InputError(error.args[0]) from None
        return "\n\n".join(f"{name}  {self.shape(name)}\n{values_of(value)}" for name, value in chosen or self.items())


def _by_head(tensor: Tensor, batch: int) -> Tensor:
    rows = batch if tensor.shape[:-2].numel() % batch == 0 else 1
    return tensor.reshape(rows, -1, *tensor.shape[-2:])
