"""Adam, with Muon for the hidden matrices if the recipe asks for it.

torch.optim has both. But its classes import torch's compiler, a tenth of the adder's whole run, and its Muon is
always bfloat16, which is slow on processors without it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ..errors import InputError
from ..recipes import Recipe

Moments = dict[str, list[Tensor]]  # by parameter name


def orthogonalize(matrices: Tensor) -> Tensor:
    """Moves the singular values of each (N, rows, columns) matrix close to 1, by Newton-Schulz iteration."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalize(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The matrices that map features to features. A table's rows, and the output layer's, are separate tokens."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    output_layer = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    by_token = {weight for module in tables + output_layer for weight in module.parameters()}
    return {weight for weight in model.parameters() if weight.dim() == 2} - by_token


class Optimizer:
    """Keeps all that it remembers in `moments`, which a checkpoint can hold."""

    def __init__(self, model: nn.Module, recipe: Recipe, moments: Moments, dtype: torch.dtype = torch.float32) -> None:
        self.recipe, self.dtype = recipe, dtype
        self.by_adam: list[tuple[Any, ...]] = []
        self.by_muon: dict[torch.Size, list[tuple[Any, ...]]] = defaultdict(list)  # one shape goes in one batch
        hidden = hidden_matrices(model) if recipe.muon_rate else set()
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                zeros = [torch.zeros_like(weight) for _ in range(1 if weight in hidden else 2)]
                moments[name] = [moment.to(weight.device) for moment in moments.get(name, zeros)]
                (self.by_muon[weight.shape] if weight in hidden else self.by_adam).append((weight, *moments[name]))
        if not (self.by_adam or self.by_muon):
            raise InputError("every weight is frozen, so there is nothing to train")

    def step(self, steps_done: int, scale: float) -> None:
        """Moves the weights against their gradients, at `scale` times the recipe's rates."""
        with torch.no_grad():
            if self.by_adam:
                self._adam(steps_done, scale * self.recipe.rate)
            for group in self.by_muon.values():
                self._muon(group, scale * self.recipe.muon_rate)

    def _adam(self, steps_done: int, rate: float) -> None:
        weights, means, squares = map(list, zip(*self.by_adam, strict=True))
        counts = list(torch.full((len(weights),), float(steps_done), device=weights[0].device))
        adam(
            weights, [weight.grad for weight in weights], means, squares, [], counts, fused=True,
            lr=rate, beta1=self.recipe.betas[0], beta2=self.recipe.betas[1], eps=1e-8,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon(self, group: list[tuple[Any, ...]], rate: float) -> None:
        momentum, (rows, columns) = self.recipe.momentum, group[0][0].shape
        ahead = [weight.grad.lerp(mean.lerp_(weight.grad, 1 - momentum), momentum) for weight, mean in group]
        for (weight, _), update in zip(group, orthogonalize(torch.stack(ahead).to(self.dtype)), strict=True):
            weight.mul_(1 - rate * self.recipe.decay).add_(update, alpha=-rate * max(1, rows / columns) ** 0.5)
