"""Finds the operation at which two runs part that should have agreed."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from .operations import REARRANGING, Operation

Select = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]


def difference(a: Tensor, b: Tensor, tolerance: float) -> float:
    """The largest difference, or 0 if all are within a relative tolerance. NaN and infinity are not compared."""
    if torch.equal(a, b):
        return 0.0
    dtype = torch.promote_types(a.dtype, torch.float32)
    gap, size = (a.to(dtype) - b.to(dtype)).abs().nan_to_num(0, 0), a.to(dtype).abs().nan_to_num(0, 0)
    sample = size.flatten()[:: 1 + size.numel() // 10_007]
    sample = sample[(sample > 0) & (sample < 1e4)]  # a banned token's -1e9 says nothing of the others' scale
    typical = sample.mean() if len(sample) else 0
    return float(gap.max()) if (gap > tolerance * (size + typical)).any() else 0.0


def along(size: int, keep: slice, other_size: int | None = None) -> Select:
    """Selects `keep` on every axis that has `size` entries in one run and `other_size` in the other.

    Attention scores have two such axes, and only where both are kept must the runs agree.
    """

    def select(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
        sizes = zip(a.shape, b.shape, strict=False)
        index = tuple(keep if pair == (size, other_size or size) else slice(None) for pair in sizes)
        return (a[index], b[index]) if keep in index and a[index].shape == b[index].shape else None

    return select


def where_runs_part(
    first: list[Operation], second: list[Operation], select: Select | None, tolerance: float
) -> Operation:
    """Follow the difference back from the output of `second`, to the first operation that shows it.

    A tensor in which `select` finds no axis, such as a mean over time, may carry the difference without showing it.
    With no `select`, the inputs were the same, and nothing at all may differ.
    """
    twins = dict(_numbered(first))
    twin = {operation: twins.get(key) for key, operation in _numbered(second)}

    @cache
    def differs(operation: Operation) -> bool | None:  # None is "perhaps"
        if not (other := twin[operation]):
            return None
        pairs = list(zip(other.values, operation.values, strict=False))
        if parts := [part for a, b in pairs if select and (part := select(a, b))]:
            return any(difference(a, b, tolerance) for a, b in parts)
        return None if any(a.shape != b.shape or difference(a, b, tolerance) for a, b in pairs) else False

    suspects = second[-1].ancestors(lambda operation: differs(operation) is not False)
    shown = next(filter(differs, suspects), suspects[-1])
    carriers = shown.ancestors(lambda op: differs(op) is None and (op.reads_input or not select))
    harmless = REARRANGING if select else REARRANGING - {"dropout"}  # between equal inputs, chance is the suspect
    return next((op for op in carriers if twin[op] and op.name not in harmless), shown)


def _numbered(operations: list[Operation]) -> Iterator[tuple[tuple, Operation]]:
    """Keys that pair two runs' operations even when a branch, or an expert, ran in only one."""
    seen: Counter[tuple] = Counter()
    for operation in operations:
        key = operation.location, operation.name
        seen[key] += 1
        yield (*key, seen[key]), operation


def where_it_starts(last: Operation, shows: Callable[[Tensor], object]) -> Operation:
    """The first of the unbroken chain of operations, ending in `last`, whose outputs all show something."""
    return last.ancestors(lambda operation: any(map(shows, operation.values)))[0]
