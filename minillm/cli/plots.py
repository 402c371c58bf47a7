"""Pictures. Importing this file needs matplotlib."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..metrics import Score


@contextmanager
def figure(path: Path, rows: int, columns: int, size: tuple[float, float], text: str = "") -> Iterator[Any]:
    """A (rows, columns) array of axes, saved on leaving. `text` is the user's, and is drawn as typed."""
    with matplotlib.rc_context({"font.family": _fonts_for(text), "text.parse_math": False}):
        drawing = Figure(figsize=size, layout="constrained")
        yield drawing.subplots(rows, columns, squeeze=False)
        drawing.savefig(path, dpi=110)


def plot_history(path: Path, history: list[dict[str, Any]], kind: str, title: str) -> None:
    steps, scores = [row["step"] for row in history], [Score(**row["held_out"]) for row in history]
    title = title.encode(errors="surrogateescape").decode(errors="replace")  # a file's name, under any locale
    with figure(path, 1, 2, size=(10, 4), text=title) as ((losses, accuracies),):
        losses.plot(steps, [row["loss"] for row in history], ".-", label="training")
        losses.plot(steps, [score.loss for score in scores], ".-", label="held out")
        for name in ["token_accuracy", *(["sequence_accuracy", "exact_match"] if kind == "seq2seq" else [])]:
            accuracies.plot(steps, [getattr(score, name) for score in scores], ".-", label=name.replace("_", " "))
        losses.set(ylabel="loss (nats a token)")
        accuracies.set(ylabel="held-out accuracy", ylim=(0, 1.02))
        accuracies.yaxis.set_major_formatter(PercentFormatter(1))
        for axes in (losses, accuracies):
            axes.set(xlabel="step")
            axes.grid(alpha=0.3)
            axes.legend()
        losses.figure.suptitle(title)


def plot_ablation(path: Path, columns: dict[str, dict[str, float]]) -> None:
    with figure(path, 1, len(columns), size=(2.8 * len(columns), 3.6)) as (row,):
        for axes, (name, shares) in zip(row, columns.items(), strict=True):
            axes.bar_label(axes.bar(list(shares), list(shares.values())), fmt="{:.1%}")
            axes.set(title=name, ylim=(0, 1.1))
            axes.yaxis.set_major_formatter(PercentFormatter(1))


def _fonts_for(text: str) -> list[str]:
    """matplotlib's own font, and installed ones for the characters that it lacks."""
    families = ["DejaVu Sans"]
    missing = set(map(ord, text)) - font_manager.get_font(font_manager.findfont(families[0])).get_charmap().keys()
    for file in sorted(font_manager.findSystemFonts(), key=lambda file: "Regular" not in file) if missing else []:
        with suppress(OSError, RuntimeError):  # a font that cannot be scaled, such as colour emoji
            font = font_manager.get_font(file)
            if covered := missing & font.get_charmap().keys():
                font_manager.fontManager.addfont(file)
                families.append(font.family_name)
                missing -= covered
    return families
