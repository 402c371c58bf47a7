"""Marks memory that torch hands out unwritten, so that a weight that stays so is known, and acts alike in each run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..guesses import UNSET

CONSTRUCTORS = {torch.empty, torch.empty_like, Tensor.new_empty}
_HOLDING_THE_MARK = {torch.bfloat16, torch.float32, torch.float64}


def mark(x: Tensor) -> None:
    if x.layout == torch.strided and x.dtype in _HOLDING_THE_MARK:
        x.detach().fill_(UNSET)


def marking(constructor: Callable) -> Callable:
    """No mode sees the old `torch.Tensor(3, 4)`, which is `torch.empty(3, 4)` if it is given sizes."""

    def construct(*args: Any, **kwargs: Any) -> Any:
        result = constructor(*args, **kwargs)
        if isinstance(result, Tensor) and all(isinstance(each, int | torch.Size) for each in args):
            mark(result)
        return result

    return construct
