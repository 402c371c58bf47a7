"""Runs a model's own `forward` methods without nn.Module's bookkeeping, which is half of a small generation step."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from ..model.attention import KVCache, SelfAttention
from ..model.lm import Block, DecoderLM, FeedForward
from .loading import kernel, plain, suits_processor, unobserved


class RoomyCache(KVCache):
    """Keeps spare room, so that a step copies nothing old. It writes in place, which autograd would not allow."""

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        start, end = self.length, self.length + k.size(2)
        if start == 0:
            self.k, self.v = k[:, :, :0], v[:, :, :0]
        if end > self.k.size(2):
            self.k, self.v = (F.pad(x[:, :, :start], (0, 0, 0, 2 * end - start)) for x in (self.k, self.v))
        self.k[:, :, start:end], self.v[:, :, start:end] = k, v
        self.length = end
        return self.k[:, :, :end], self.v[:, :, :end]


class Shortcut(partial):
    """A plain function in a module's place. Its attributes are still the module's."""

    module: nn.Module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def shortcut(module: Any) -> Any:
    """A stand-in for a module without gradients, for as long as nobody changes the module.

    Modules that have hooks, or that are of other classes than those below, stand for themselves.
    """
    kind = type(module)
    hooks = module._forward_hooks or module._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks
    if hooks or "forward" in vars(module):
        return module
    if kind is nn.ModuleList:
        return [shortcut(child) for child in module]
    if kind is nn.Linear:
        function = Shortcut(linear, module.weight, module.bias, kernel_batches(module.weight, module.bias))
    elif kind is nn.LayerNorm:
        shape, weight, bias, eps = module.normalized_shape, module.weight, module.bias, module.eps
        function = Shortcut(lambda x: torch.layer_norm(x, shape, weight, bias, eps))
    elif kind is nn.Identity or (kind is nn.Dropout and not module.training):
        function = Shortcut(lambda x: x)
    elif kind in (DecoderLM, Block, SelfAttention, FeedForward):
        twin = copy.copy(module)
        vars(twin).update({name: shortcut(child) for name, child in module.named_children()})
        function = Shortcut(twin.forward)
        if kind is DecoderLM:
            vars(function)["new_cache"] = lambda: [RoomyCache() for _ in module.blocks]
    else:
        return module
    function.module = module
    return function


def kernel_batches(weight: Tensor, bias: Tensor | None) -> range:
    """The batch sizes at which few_rows.py is quicker than torch; none if the layer is better left alone."""
    tensors = (weight,) if bias is None else (weight, bias)
    regular = all(x.is_contiguous() and x.shape[:1] == weight.shape[:1] for x in tensors)
    if min(weight.shape) < 32 or not regular or not unobserved(*tensors) or torch.is_autocast_enabled("cpu"):
        return range(0)
    return range(1 if weight.numel() > 100_000 else 4, 33)


def linear(weight: Tensor, bias: Tensor | None, batches: range, x: Tensor) -> Tensor:
    B = x.shape[0]
    if B in batches and x.shape == (B, 1, weight.shape[1]) and suits_processor() and kernel():
        return kernel().linear(x, weight, bias)
    if batches and x.numel() * weight.shape[0] > 20_000_000 and plain(x) and torch.backends.mkldnn.is_available():
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()  # for long inputs: on AMD, twice as fast as the default
    return F.linear(x, weight, bias)
