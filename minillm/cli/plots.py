"""Pictures. Importing this file needs matplotlib."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..jobs.ablation import Shares
from ..metrics import Score


@contextmanager
def figure(path: Path, rows: int, columns: int, size: tuple[float, float], text: str = "") -> Iterator[Any]:
    """A (rows, columns) array of axes, saved on leaving. `text` is the user's, and is drawn as typed."""
    with matplotlib.rc_context({"font.family": _fonts_for(text), "text.parse_math": False}):
        drawing = Figure(figsize=size, layout="constrained")
        yield drawing.subplots(rows, columns, squeeze=False)
        drawing.savefig(path, dpi=110)


def plot_history(path: Path, history: list[dict[str, Any]], accuracy_names: tuple[str, ...], title: str) -> None:
    steps, scores = [row["step"] for row in history], [Score(**row["held_out"]) for row in history]
    title = title.encode(errors="surrogateescape").decode(errors="replace")  # a file's name, under any locale
    with figure(path, 1, 2, size=(10, 4), text=title) as ((losses, accuracies),):
        losses.plot(steps, [row["loss"] for row in history], ".-", label="training")
        losses.plot(steps, [score.loss for score in scores], ".-", label="held out")
        for name in accuracy_names:
            accuracies.plot(steps, [getattr(score, name) for score in scores], ".-", label=name.replace("_", " "))
        losses.set(ylabel="loss (nats a token)")
        accuracies.set(ylabel="held-out accuracy", ylim=(0, 1.02))
        accuracies.yaxis.set_major_formatter(PercentFormatter(1))
        for axes in (losses, accuracies):
            axes.set(xlabel="step")
            axes.grid(alpha=0.3)
            axes.legend()
        losses.figure.suptitle(title)


def plot_ablation(path: Path, shares: dict[str, dict[str, float]], steps: dict[str, dict[str, int | None]]) -> None:
    panels = len(shares) + len(steps)
    with figure(path, 1, panels, size=(2.8 * panels, 3.6)) as (row,):
        for axes, (name, column) in zip(row, shares.items(), strict=False):
            axes.bar_label(axes.bar(list(column), list(column.values())), fmt="{:.1%}")
            axes.set(title=name, ylim=(0, 1.1))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        for axes, (name, counts) in zip(row[len(shares) :], steps.items(), strict=True):
            bars = axes.bar(list(counts), [count or 0 for count in counts.values()], color="C1")
            axes.bar_label(bars, [count or "not reached" for count in counts.values()])
            axes.set(title=name, ymargin=0.1, ylim=(0, None))


def plot_lengths(path: Path, results: dict[int, dict[str, Shares]], title: str) -> None:
    panels = {"unseen": "unseen sums", "longer": "an operand longer than any in training"}
    with figure(path, 1, 2, size=(9, 3.8)) as (row,):
        for axes, (share, name) in zip(row, panels.items(), strict=True):
            for variant, marker in zip(next(iter(results.values())), "v^so", strict=True):
                shares = [getattr(each[variant], share) for each in results.values()]
                axes.plot(list(results), shares, marker=marker, label=variant, clip_on=False)
            axes.set(title=name, xlabel="most digits in training", xticks=list(results), ylim=(0, 1))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.grid(alpha=0.3)
        axes.legend()
        axes.figure.suptitle(title)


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
