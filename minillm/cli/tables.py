"""Results as tables and as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..metrics import Score


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=80, markup=False, emoji=False, highlight=False).print(table)


def print_history(history: list[dict[str, Any]], kind: str) -> None:
    """A row a round. For a seq2seq these are the peek tutorial's columns, and exact match beside them."""
    scores = [Score(**row["held_out"]) for row in history]
    columns: dict[str, list[object]] = {
        "epoch": [f"{row['epoch']:.1f}" for row in history],
        "step": [row["step"] for row in history],
        "training\nloss": [f"{row['loss']:.4f}" for row in history],
        "held-out\nloss": [f"{score.loss:.4f}" for score in scores],
        f"right tokens\nof {scores[0].tokens}": [f"{s.correct_tokens} {s.token_accuracy:7.2%}" for s in scores],
    }
    if kind == "seq2seq":
        right = [f"{score.correct_sequences} {score.sequence_accuracy:7.2%}" for score in scores]
        columns[f"right samples\nof {scores[0].sequences}"] = list(right)
        columns["exact\nmatch"] = [f"{score.exact_match:.2%}" for score in scores]
    print_table(list(columns), zip(*columns.values(), strict=True))


def headline(score: Score, kind: str) -> str:
    if kind == "lm":
        return f"loss {score.loss:.4f} over {score.tokens:,} tokens"
    return f"exact match {score.exact_match:.2%} ({score.exact_sequences:,} of {score.sequences:,})"


def with_unscored(score: Score, count: int, kind: str) -> Score:
    """A pair that the model cannot read or write is one that it gets wrong."""
    return score + Score(sequences=count) if kind == "seq2seq" else score


def unscored_note(count: int, kind: str) -> str | None:
    if kind == "seq2seq":
        return f"Counted as wrong: {count:,} pairs that are too long or hold an unknown character." if count else None
    return f"Not scored: {count:,} characters that are not in the vocabulary." if count else None


def measures(score: Score, kind: str) -> dict[str, float]:
    if kind == "lm":
        return {name: getattr(score, name) for name in ("loss", "token_accuracy", "correct_tokens", "tokens")}
    shares = {name: getattr(score, name) for name in ("exact_match", "sequence_accuracy", "token_accuracy", "loss")}
    return shares | asdict(score)
