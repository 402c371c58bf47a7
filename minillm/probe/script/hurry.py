"""Gets a script to its training and its report sooner, and on a machine without a GPU."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..guesses import SMALL_MODEL
from ..operations import tensors_in
from .doze import DOZE
from .meter import METER

SLOW, VERY_SLOW = 0.02, 0.5  # seconds; only the second is shortened after the watch, when a sampler may be at work


@contextmanager
def evaluations_shortened() -> Iterator[None]:
    """Many scripts score hundreds of batches at step 0. After two slow ones of a shape, the last result is reused."""
    call, thread = nn.Module.__call__, threading.get_ident()
    results: dict[tuple, list] = {}
    is_inside = False

    def shortened(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside or torch.is_grad_enabled() or threading.get_ident() != thread:
            return call(module, *args, **kwargs)
        known = results.setdefault((module, module.training, *(x.shape for x in tensors_in((args, kwargs)))), [])
        if len(known) == 2 and (not METER.ends_loops or min(seconds for seconds, _ in known) > VERY_SLOW):
            METER.work += 1
            return known[-1][1]
        is_inside, start = True, time.perf_counter()
        try:
            result = call(module, *args, **kwargs)
        finally:
            is_inside = False
        if (seconds := time.perf_counter() - start) > SLOW and len(known) < 2:
            known.append((seconds, result))
        return result

    with patch.object(nn.Module, "__call__", shortened):
        yield


@contextmanager
def threads_for(model: nn.Module) -> Iterator[None]:
    """The checker's pool of threads is a second one beside the script's, so OpenMP lets both sleep between operations.

    For a small model, waking them takes longer than the work.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(1 if sum(weight.numel() for weight in model.parameters()) < SMALL_MODEL else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class WithoutGpu(TorchFunctionMode):
    """Reads "cuda" as "cpu"."""

    IDLE = ("synchronize", "set_device", "reset_peak_memory_stats", "get_device_name")  # of torch.cuda's functions
    # Any other function takes a device only as a keyword.
    MOVING = frozenset([Tensor.cuda, Tensor.pin_memory, Tensor.to, torch._C._nn._parse_to, torch.device])

    has_acted = False

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not kwargs and func not in self.MOVING:
            return func(*args)
        if func in (Tensor.cuda, Tensor.pin_memory):
            self._note_act()
            return args[0]
        keywords = {name: self._on_cpu(value) for name, value in (kwargs or {}).items()}
        if keywords.pop("pin_memory", False):
            self._note_act()
        return func(*map(self._on_cpu, args), **keywords)

    def _on_cpu(self, value: Any) -> Any:
        if isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps")):
            self._note_act()
            return "cpu"
        return value

    def _note_act(self) -> None:
        self.has_acted = True
        DOZE.start_afresh()

    def if_needed(self) -> AbstractContextManager:
        """For the checker's thousand calls, each of which a mode makes slower."""
        return self if self.has_acted else nullcontext()

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not torch.accelerator.is_available():
                for name in self.IDLE:
                    stack.enter_context(patch.object(torch.cuda, name, lambda *_, **__: None))
                stack.enter_context(self)
            yield
