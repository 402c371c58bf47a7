"""Two inputs on which a model must partly agree, and what to say when it does not."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..probe.leak import along, difference, where_runs_part
from ..probe.operations import Operation
from .subject import Subject


@dataclass(frozen=True)
class Twins:
    """`a` and `b` must give the same logits in one row: at the positions before `upto`, or at all of them."""

    model: Subject
    a: Tensor
    b: Tensor
    row: int = 0
    upto: int | None = None

    def parts(self) -> tuple[Tensor, Tensor]:
        a, b = (self.model.logits(ids, states=self.upto is not None) for ids in (self.a, self.b))
        return a[self.row, : self.upto], b[self.row, : self.upto]

    def are_taken(self) -> bool:
        return all(self.model.takes(ids, states=self.upto is not None) for ids in (self.a, self.b))

    def gap(self) -> float:
        """How far they disagree, beyond rounding. Inputs that the model refuses give 0."""
        return self.model.gap(self.parts, same_shape=self.a.shape == self.b.shape) if self.are_taken() else 0.0

    def is_plain_to_see(self) -> bool:
        """Whether they disagree by far more than the rounding of the model's own precision."""
        return bool(difference(*self.parts(), 10 * self.model.profile.tolerance))

    def or_simpler(self, candidates: Iterable[Twins]) -> Twins:
        """The first candidate that still disagrees, or this twins."""
        return next((candidate for candidate in candidates if candidate.gap()), self)

    def with_plain_tokens(self) -> Twins:
        """Ones, and twos where the inputs differ, if that shows the fault as well."""
        one, two = self.model.profile.plain_ids[:2].tolist()
        a, b = torch.full_like(self.a, one), torch.full_like(self.b, one)
        return self.or_simpler(
            [replace(self, a=a, b=b.masked_fill(self.a != self.b, two) if a.shape == b.shape else b)]
        )

    def culprit(self) -> Operation:
        """The operation at which the disagreement starts."""
        axis, keep = (1, slice(self.upto)) if self.upto else (0, slice(self.row, self.row + 1 or None))
        first, second = (self.model.record(ids, states=self.upto is not None) for ids in (self.a, self.b))
        select = along(self.a.size(axis), keep, self.b.size(axis))
        tolerance = self.model.tolerance if self.a.shape == self.b.shape else max(self.model.tolerance, 1e-6)
        return where_runs_part(first, second, select, tolerance)

    def counterexample(self) -> str:
        return f"{shown(self.a)} against {shown(self.b)}"

    def snippet(self) -> str:
        states = ", states=True" if self.upto is not None and self.model.convention.last_only else ""
        where = f"[{self.row}, :{self.upto}]" if self.upto else f"[{self.row}]"
        return self.model.snippet(
            *assignment("a", self.a),
            *assignment("b", self.b),
            f"a, b = run.logits(a{states}), run.logits(b{states})",
            f"assert (a{where} - b{where}).abs().max() < {self.gap() / 10:.0e}",
            float64=not self.is_plain_to_see(),
        )


def unmistakable_size(model: Subject) -> int:
    """A size that no axis inside the model has, so that an axis of this size can only be the one that we set."""
    sizes = (size for size in (7, 11, 13, 17, 19, 23, 29, 31) if size not in model.profile.sizes)
    return next((size for size in sizes if size <= model.profile.context), model.convention.length)


def shown(ids: Tensor) -> str:
    rows = [_runs_of(row) if len(_runs_of(row)) < 60 else f"{len(row)} random tokens" for row in ids.tolist()]
    return rows[0] if len(rows) == 1 else f"[{', '.join(rows)}]"


def assignment(name: str, ids: Tensor) -> list[str]:
    """Lines of Python that rebuild the ids as nested lists."""
    words = f"{name} = [{', '.join(map(_runs_of, ids.tolist()))}]".split(" ")
    lines = [words[0]]
    for word in words[1:]:
        lines[-1:] = [f"{lines[-1]} {word}"] if len(lines[-1] + word) < 69 else [lines[-1], f"     {word}"]
    return lines


def _runs_of(row: list[int]) -> str:
    """A list as Python, with long repeats written [1] * 99."""
    values, counts = torch.tensor(row).unique_consecutive(return_counts=True)
    if len(row) <= 8 or len(values) > 3:
        return str(row)
    return " + ".join(
        f"[{v}] * {n}" if n > 1 else f"[{v}]" for v, n in zip(values.tolist(), counts.tolist(), strict=True)
    )
