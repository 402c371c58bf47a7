"""Holds a model still, so that two calls differ only by their input, and hands it back unchanged."""

import io
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import InputError
from . import state
from .crash import their_code
from .modes import AllFloat64, CheckedIndices, NoDropout, Watched


class Rig:
    """Use it inside `with rig.holding():`. There the model runs on copies of its tensors."""

    def __init__(self, model: nn.Module) -> None:
        if any(nn.parameter.is_lazy(weight) or weight.is_meta for weight in model.parameters()):
            raise InputError("the model has weights with no values yet (lazy, or on the meta device)")
        self.model, self.moved = model, False
        self.device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))

    def move_to(self, device: torch.device) -> None:
        """From the next `holding` on, the copies of the weights and buffers are on this device."""
        self.device, self.moved = device, True

    @contextmanager
    def holding(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if torch.amp.is_autocast_available(self.device.type):
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.enter_context(state.random_state_kept(self.device))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            if "torch._dynamo" in sys.modules:  # or a compiled model would be compiled again for every length
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            self.copies = state.Copies(self.model)
            self.attributes = state.attribute_undos(self.model, thorough=True)
            self.attributes.append(partial(torch.set_default_dtype, torch.get_default_dtype()))
            try:
                self.set()
                yield
            finally:
                state.undo_all([*self.copies.undos(), *self.attributes])  # the weights come first
                self.copies.copies.clear()

    def set(self, training: bool = False, shaken: bool = False, gain: float = 1, float64: bool = False) -> None:
        """Start again from the model as it came. `gain` multiplies every weight matrix but the embeddings."""
        state.undo_all(self.attributes)
        self.copies.renew()
        with their_code():
            self.model.train(training)
        tables = {id(module.weight) for module in self.model.modules() if isinstance(module, nn.Embedding)}
        noise, buffers = torch.Generator().manual_seed(0), set(self.model.buffers())
        for tensor in self.copies.originals:
            if state.is_weight(tensor) and tensor.is_floating_point() and tensor.numel():
                if shaken:
                    state.overwrite(tensor, _shaken(tensor, noise))
                if gain != 1 and tensor.dim() > 1 and id(tensor) not in tables:
                    state.overwrite(tensor, tensor * gain)
        for tensor in self.copies.originals:
            if self.moved and (state.is_weight(tensor) or tensor in buffers):
                tensor.data = tensor.data.to(self.device)
            if float64 and (tensor.is_floating_point() or tensor.is_complex()):
                with their_code():  # its device may have no float64
                    tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, torch.float64))
        if float64:
            torch.set_default_dtype(torch.float64)
        self.float64 = float64
        self.memory = [*state.attribute_undos(self.model, thorough=False), *state.buffer_undos(self.model)]

    @contextmanager
    def call(self, seed: int = 0, dropout: bool = False, forget: bool = True) -> Iterator[None]:
        """Around one call: the model remembers nothing, draws the same random numbers and prints nothing."""
        if forget:
            state.undo_all(self.memory)
        state.seed_everything(seed, self.device)
        with redirect_stdout(io.StringIO()), ExitStack() as modes:
            if self.device.type != "cpu" or torch.accelerator.is_available():  # `forward` may move its input
                modes.enter_context(CheckedIndices())
            if self.float64:
                modes.enter_context(AllFloat64())
            modes.enter_context(Watched() if dropout else NoDropout())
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
