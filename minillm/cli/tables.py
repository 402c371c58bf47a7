"""Results as tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..jobs.kind import Kind
from ..metrics import Score


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=80, markup=False, emoji=False, highlight=False).print(table)


def print_history(history: list[dict[str, Any]], kind: Kind) -> None:
    """A row a round. For a seq2seq these are the peek tutorial's columns, and exact match beside them."""
    scores = [Score(**row["held_out"]) for row in history]
    columns: dict[str, list[object]] = {
        "epoch": [f"{row['epoch']:.1f}" for row in history],
        "step": [row["step"] for row in history],
        "training\nloss": [f"{row['loss']:.4f}" for row in history],
        "held-out\nloss": [f"{score.loss:.4f}" for score in scores],
        f"right tokens\nof {scores[0].tokens}": [f"{s.correct_tokens} {s.token_accuracy:7.2%}" for s in scores],
    }
    if "exact_match" in kind.accuracies:
        right = [f"{score.correct_sequences} {score.sequence_accuracy:7.2%}" for score in scores]
        columns[f"right samples\nof {scores[0].sequences}"] = list(right)
        columns["exact\nmatch"] = [f"{score.exact_match:.2%}" for score in scores]
    print_table(list(columns), zip(*columns.values(), strict=True))
