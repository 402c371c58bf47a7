"""Holds a model still, so that two calls differ only by their input, and hands it back unchanged."""

import io
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from minillm.limits import InputError

from .state import Snapshot, is_weight, overwrite, random_state_kept, seed_everything, tensors

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.alpha_dropout, torch.dropout}
_WITH_DROPOUT = {F.scaled_dot_product_attention, F.multi_head_attention_forward, torch.lstm, torch.gru}


class Rig:
    """Use it inside `with rig.holding():`."""

    def __init__(self, model: nn.Module) -> None:
        if any(nn.parameter.is_lazy(weight) or weight.is_meta for weight in model.parameters()):
            raise InputError("the model has weights with no values yet (lazy, or on the meta device)")
        self.model = model
        self.device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))

    @contextmanager
    def holding(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.enter_context(random_state_kept(self.device))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            if "torch._dynamo" in sys.modules:  # or a compiled model would be compiled again for every length
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            self.original, self.default_dtype = Snapshot(self.model, weights=True), torch.get_default_dtype()
            try:
                self.set()
                yield
            finally:
                try:
                    self._restore()
                except KeyboardInterrupt:
                    self._restore()
                    raise

    def _restore(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        self.original.restore()

    def set(self, training: bool = False, shaken: bool = False, gain: float = 1, float64: bool = False) -> None:
        """Start again from the model as it came. `gain` multiplies every weight matrix but the embeddings."""
        self._restore()
        self.model.train(training)
        tables = {id(module.weight) for module in self.model.modules() if isinstance(module, nn.Embedding)}
        noise = torch.Generator().manual_seed(0)
        for tensor in tensors(self.model):
            if is_weight(tensor):
                tensor.grad = None
                if shaken and tensor.is_floating_point() and tensor.numel():
                    overwrite(tensor, _shaken(tensor, noise))
                if gain != 1 and tensor.dim() > 1 and tensor.is_floating_point() and id(tensor) not in tables:
                    overwrite(tensor, tensor * gain)
            if float64 and (tensor.is_floating_point() or tensor.is_complex()):
                tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, torch.float64))
        if float64:
            torch.set_default_dtype(torch.float64)
        self.memory = Snapshot(self.model, weights=False)

    @contextmanager
    def call(self, seed: int = 0, dropout: bool = False, forget: bool = True) -> Iterator[None]:
        """Around one call: the model remembers nothing, draws the same random numbers and prints nothing."""
        if forget:
            self.memory.restore()
        seed_everything(seed, self.device)
        with redirect_stdout(io.StringIO()), nullcontext() if dropout else _Tame():
            yield


def _shaken(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Weights that training could have reached. At their initial zeros, a layer with no mask leaks exactly nothing."""
    low, high = weight.aminmax()
    is_matrix = weight.squeeze().dim() > 1
    if not (weight.requires_grad or low == high == 0) or (low != high and not is_matrix):
        return weight  # a frozen table, or rates of decay, which noise would make unstable
    pool = torch.randn(min(weight.numel(), 100_003), generator=generator, device="cpu").to(weight)
    noise = pool.repeat(-(-weight.numel() // len(pool)))[: weight.numel()].view(weight.shape)
    if is_matrix:
        return noise.mul_(0.5 / math.sqrt(weight.squeeze()[0].numel())).add_(weight)
    return weight + 0.2 * noise if high.abs() < 0.1 else weight * (1 - 0.1 * noise.abs())


class _Tame(TorchFunctionMode):
    """Turns dropout off, which a seed cannot do: in a mixture of experts, later tokens shift the earlier draws.

    It also refuses an id beyond its table, which a GPU would not survive.
    """

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS and args and not _holds_a_mask(args[0]):
            return args[0]
        if func in _WITH_DROPOUT:  # the rate is their only positional float
            args = tuple(0.0 if isinstance(argument, float) else argument for argument in args)
            kwargs = {name: 0.0 if name == "dropout_p" else value for name, value in kwargs.items()}
        if func is F.embedding and (args[0] >= len(args[1])).any():
            raise IndexError(f"index {int(args[0].max())} is beyond a table of {len(args[1])} rows")
        return func(*args, **kwargs)


def _holds_a_mask(scores: Tensor) -> bool:
    """Dropout before the softmax knocks holes in the mask. That is a leak, so it is left on."""
    return scores.dim() > 1 and scores.size(-1) == scores.size(-2) > 1 and bool((scores[..., 0, -1] < -100).all())
