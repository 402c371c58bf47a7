"""When the compiled kernel may be used. numba is loaded only then."""

import warnings
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.dtype is torch.float32 and x.is_cpu


def readable(*tensors: Tensor) -> bool:
    """The kernel reads memory behind torch's back, where no tracer, transform or tensor subclass could follow."""
    return not (
        not all(map(plain, tensors))
        or torch.jit.is_tracing()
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
        from numba import config

        from .vectors import FEATURES
    except Exception:  # no numba, or one that does not run here
        return False
    return "+avx2" in FEATURES and "+fma" in FEATURES and not config.DISABLE_JIT  # type: ignore[attr-defined]


@cache
def kernel() -> Any:
    try:
        return import_module(".launch", __package__)
    except ModuleNotFoundError:
        return None
    except Exception as error:  # such as a damaged cache file, or a torch whose thread pool cannot be found
        warnings.warn(f"minillm's kernel did not load, so torch's is used: {error!r}", stacklevel=1)
        return None
