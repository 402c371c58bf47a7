"""Comparisons whose failures read "saw X, should be Y"."""

from collections import Counter
from contextlib import contextmanager

import torch

from minillm import InputError

from .observe import count_parameters

FEW = 16  # numbers; up to this many are shown whole


def assert_close(saw, should_be, within=1e-4, of=None):
    """Same shape, and each entry within a tolerance: absolute near zero, relative far from it. NaN is never close."""
    __tracebackhide__ = True
    saw, should_be = (torch.as_tensor(x, dtype=torch.float64, device="cpu").detach() for x in (saw, should_be))
    assert saw.shape == should_be.shape, f"saw the shape {list(saw.shape)}, should be {list(should_be.shape)}"
    for place in (~torch.isclose(saw, should_be, rtol=within, atol=within)).nonzero()[:1].tolist():
        start = f"in {of}, saw" if of else "saw"
        if saw.numel() <= FEW and written(saw) != written(should_be):
            raise AssertionError(f"{start} {written(saw)}, should be {written(should_be)}")
        raise AssertionError(f"{start} {saw[(*place,)]:.7g} at {place}, should be {should_be[(*place,)]:.7g}")


def written(tensor):
    return f"[{', '.join(map(written, tensor))}]" if tensor.dim() else f"{tensor.item() + 0:.3g}"


def assert_weight_count(module, should_be):
    __tracebackhide__ = True
    shapes = Counter(str(list(weight.shape)) for weight in module.parameters())
    saw, listed = count_parameters(module), ", ".join(f"{count} of {shape}" for shape, count in shapes.items())
    assert saw == should_be, f"saw {saw:,} numbers in parameters() ({listed or 'none'}), should be {should_be:,}"


def assert_equal(saw, should_be, of=None):
    __tracebackhide__ = True
    assert_close(saw, should_be, within=0, of=of)


def assert_differs(saw, other):
    __tracebackhide__ = True
    gap = (saw - other).abs().max().item()
    assert gap > 1e-5, f"saw a largest difference of {gap:.2g}, should be more than rounding"


@contextmanager
def refused(message):
    """The block raises an InputError whose message starts with `message`."""
    __tracebackhide__ = True
    try:
        yield
    except InputError as error:  # any other error is a crash, which no claim may count as its own failure
        assert str(error).startswith(message), f"saw {error!r}, should be InputError({message!r})"
    else:
        raise AssertionError(f"saw no error, should be InputError({message!r})")
