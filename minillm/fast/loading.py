"""When the compiled kernel may be used. numba is loaded only then."""

import ctypes
import sys
import warnings
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


class Unreadable(Exception):
    """The kernel cannot follow this, so torch must do the work."""


def plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.dtype is torch.float32 and x.is_cpu


def address(x: Tensor, shape: tuple[int, ...]) -> int:
    """The only way from a tensor to the kernel, which trusts it to find float32 numbers of this shape there."""
    try:
        start, is_whole = x.data_ptr(), x.shape == shape
    except RuntimeError:  # it has no memory of its own: sparse, or a batch of gradients
        raise Unreadable from None
    if not (is_whole and start and plain(x)) or x.is_neg():  # autograd's lazy zeros have the address 0
        raise Unreadable
    return start


def readable(*tensors: Tensor) -> bool:
    """The kernel reads memory behind torch's back, where no tracer, transform or tensor subclass could follow."""
    return all(map(plain, tensors)) and not (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()  # torch has no public way to ask these three
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    )


def unobserved(*tensors: Tensor) -> bool:
    """Nor is anything watching torch's functions."""
    return readable(*tensors) and not torch.overrides.has_torch_function(tensors)


@cache
def suits_processor() -> bool:
    """The kernel is correct anywhere, but is known to beat torch only on x86 with AVX2 or AVX-512."""
    try:
        from .vectors import FEATURES, config
    except Exception:  # no numba, or one that does not run here
        return False
    return "+avx2" in FEATURES and "+fma" in FEATURES and not config.DISABLE_JIT  # type: ignore[attr-defined]


@cache
def parallel_for() -> Any:
    """at::parallel_for(begin, end, grain, function, argument), in torch's stable C interface."""
    function = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
    return function


@cache
def kernel(name: str = "launch") -> Any:
    try:
        parallel_for()
        return import_module(f".{name}", __package__)
    except ModuleNotFoundError:
        return None
    except Exception as error:  # such as a damaged cache file, or a torch whose thread pool cannot be found
        warnings.warn(f"minillm's kernel did not load, so torch's is used: {error!r}", stacklevel=1)
        return None
