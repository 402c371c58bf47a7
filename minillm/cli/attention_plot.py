"""Draws the mask and each head's attention weights, for the first row of a batch."""

import math
from pathlib import Path

from torch import Tensor

from ..errors import InputError
from ..tracer.trace import Attention
lazy from .plots import figure  # matplotlib is an extra

MAX_PANELS = 160  # GPT-2 small has 156
MAX_LABELS = 48  # with more tokens than this, the ticks are positions


def plot_attention(path: Path, layers: list[Attention], tokens: list[str] | None = None) -> None:
    if not layers:
        raise InputError("--plot draws attention weights, and this model computes none")
    panels: list[tuple[str, Tensor, Tensor]] = []  # a title, the shades, and where they are masked
    for layer in layers:
        weights, mask = layer.weights[0].float().cpu(), layer.mask[0].cpu()
        panels.append((f"{layer.module}\nmask", weights.new_zeros(mask.shape[1:]), mask.all(dim=0)))
        panels += [(f"head {head}", weights[head], mask[head]) for head in range(len(weights))]
    per_layer = 1 + layers[0].weights.size(1)
    columns = min(per_layer if per_layer > 2 else 6, len(panels), 17)
    drawn = panels[: MAX_PANELS // columns * columns]
    rows = math.ceil(len(drawn) / columns)

    labels = [_visible(token) for token in tokens] if tokens and len(tokens) <= MAX_LABELS else []
    side = max(2.2, 0.13 * len(labels) + 0.6)
    title = "Each row is a query, each column a key. Grey is masked."
    if len(drawn) < len(panels):
        title += f" The first {len(drawn)} of {len(panels)} pictures."
    text = "".join([*labels, *(name for name, _, _ in drawn)]).replace("\n", "")
    with figure(path, rows, columns, size=(side * columns + 1, (side + 0.3) * rows + 0.4), text=text) as grid:
        for axes in grid.flat[len(drawn) :]:
            axes.set_axis_off()
        for axes, (name, values, masked) in zip(grid.flat, drawn, strict=False):
            shades = values.masked_fill(masked, math.nan)
            image = axes.imshow(shades.tolist(), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
            axes.set_facecolor("0.7")  # shows through the NaNs
            axes.set_title(name, fontsize=9)
            axes.tick_params(labelsize=7, length=2)
            axes.locator_params(integer=True, nbins=5, min_n_ticks=1)
            if labels:
                axes.set_xticks(range(len(labels)), labels)
                for label in axes.get_xticklabels():
                    label.set_rotation(90 if len(label.get_text()) > 2 else 0)
                axes.set_yticks(range(len(labels)), labels)
        image.figure.suptitle(title)
        image.figure.colorbar(image, ax=grid, label="weight", shrink=min(1, 1.5 / rows))


def _visible(token: str) -> str:
    return "␣" if token == " " else token if token.isprintable() else repr(token)[1:-1]
