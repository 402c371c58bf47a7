"""Compares what `generate` writes with what the logits call for."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from ...probe import guesses
from ...probe.crash import Crash
from ..law import Broken, Doubtful, NotChecked, Verdict
from ..subject import Subject
from ..twins import shown
from ..writer import Change, Writer
from .sampling import NEVER, Draws

SHARPNESS = 1000  # under logits this many times larger, sampling is greedy


def writer_of(model: Subject) -> Writer:
    """How it is called is only a guess, so a crash on the simplest call is not its fault."""
    writer = Writer(model)
    ids, fixed = writer.prompts(1), Draws(writer).fixed
    try:
        asked = ids.size(1) + 2 if not writer.promises_new else 2
        if ids.size(1) + asked > model.profile.context and not writer.promises_new:
            raise NotChecked("the context is too short to tell how `generate` counts")
        written = writer(ids, asked, fixed).size(1)
    except Crash as crash:
        raise NotChecked(f"`generate` raised {crash}", crash.location) from crash
    writer.counts_the_prompt = written == asked - ids.size(1) and not writer.promises_new
    if written != asked and not writer.counts_the_prompt:
        message = f"{writer.names['max_new_tokens']}={asked} gave {written} new tokens after a prompt of {ids.size(1)}"
        raise Broken(message, writer.location) if writer.promises_new else NotChecked(message)
    return writer


def _sharp(logits: Tensor) -> Tensor:
    return SHARPNESS * logits if logits.dtype != torch.float16 else 100 * logits


def _sensitive(logits: Tensor) -> Tensor:
    """An untrained model's best token hardly depends on the earlier text. After this change, it does."""
    return SHARPNESS * (100 * logits).sin().nan_to_num(-1)


@dataclass(frozen=True)
class Mistake:
    text: Tensor  # of all rows, up to and with the wrong token
    row: int
    best: int
    gap: float  # by which the best token's logit leads


def _mistakes(writer: Writer, prompts: Tensor, count: int, change: Change, **options: Any) -> Iterator[Mistake]:
    model, context = writer.model, writer.model.profile.context
    count = count if prompts.size(1) >= context - 1 else min(count, context - prompts.size(1))
    text = torch.cat([prompts, writer(prompts, count, change, **options)[:, -count:]], dim=1)
    ends = guesses.ending_ids(model.module)
    for end in range(prompts.size(1), text.size(1)):
        logits = writer.logits(text[:, max(0, end - context) : end], change)
        for row, (best, chosen) in enumerate(zip(logits.argmax(dim=-1).tolist(), text[:, end].tolist(), strict=True)):
            gap = logits[row, best] - logits[row, chosen]
            may_be_barred = best in (*model.profile.special_ids, *ends) or ends & set(text[row, :end].tolist())
            if gap > 25 + 10 * model.tolerance * logits[row].abs().max() and not may_be_barred:
                yield Mistake(text[:, : end + 1], row, best, float(gap))


def require_best_tokens(writer: Writer, prompts: Tensor, count: int, **options: Any) -> None:
    for mistake in _mistakes(writer, prompts, count, _sharp, **options):
        raise _wrong_token(writer, mistake, options)


def require_the_whole_text_to_count(writer: Writer) -> None:
    """Rounding is magnified too, and a GPU's float32 may be coarser. One wrong token may be one that is barred."""
    prompts, profile = writer.prompts(writer.rows), writer.model.profile
    is_precise = prompts.is_cpu and profile.tolerance < guesses.CLEARLY
    if writer.is_configured or not is_precise or prompts.size(1) >= profile.context - 1:
        return
    with suppress(Crash):
        found = (each for each in _mistakes(writer, prompts, 7, _sensitive) if each.gap > SHARPNESS / 5)
        if len({each.best for each in found if each.best not in each.text[each.row]}) > 2:
            cause = "the cache or the state is not passed on from one new token to the next."
            raise Doubtful("`generate` gets other logits than its text gives in one pass", writer.location, cause=cause)


def require_greedy_options(writer: Writer) -> None:
    """They take a branch of their own. A temperature of 0 is tried only if the code asks for it."""
    if writer.is_configured:
        return
    options: list[dict[str, Any]] = [{"do_sample": False}] if writer.names["do_sample"] else []
    with suppress(OSError, TypeError):  # it has no source
        source = inspect.getsource(writer.function)  # type: ignore[arg-type]
        if writer.names["temperature"] and re.search(guesses.ZERO_TEMPERATURE, source):
            options.append({"temperature": 0.0})
    for option in options:
        with suppress(Crash):
            require_best_tokens(writer, writer.prompts(writer.rows), 2, **option)


def _wrong_token(writer: Writer, mistake: Mistake, options: dict[str, Any]) -> Verdict:
    text, row, best = mistake.text, mistake.row, mistake.best
    before, chosen, context = text[row, None, :-1], int(text[row, -1]), writer.model.profile.context
    message = f"`generate` wrote token {chosen}, where the model is sure of {best}"
    if options:
        message = f"with {writer.spelled(options)}, {message}"
    suspects = {
        "it reads the first position's logits, not the last's.": before[:, :1],
        "it shows the model only the last token, without a cache.": before[:, -1:],
        "it keeps the oldest tokens, not the latest.": before[:, :context],
        "every row gets the first row's token.": text[:1, :-1][:, -context:],
    }
    causes = (
        cause
        for cause, ids in suspects.items()
        if writer.model.takes(ids) and writer.logits(ids, _sharp).argmax() == chosen
    )
    cause = next(causes, None)
    # A penalty or a config may bar a token, and past the context a cache or a shorter window gives other logits.
    may_be_meant = cause is None and (best in before or before.size(1) > context or writer.is_configured)
    return (Doubtful if may_be_meant else Broken)(message, writer.location, counterexample=shown(before), cause=cause)


def prompt_that_fills_the_context(writer: Writer) -> int | None:
    """transformers leaves the limit to the caller."""
    profile = writer.model.profile
    is_affordable = profile.cost(profile.context) < guesses.CHEAP
    return profile.context - 1 if profile.context_is_a_limit and is_affordable and not writer.is_configured else None


def returns_only_its_window(writer: Writer) -> bool:
    """Whether it gives back a short text whole, but one that outgrows the context without its beginning."""
    length = writer.model.profile.context - 1  # even if longer ones are taken, it may crop
    if writer.is_configured or writer.model.profile.cost(length) > guesses.CHEAP:
        return False
    with suppress(Crash):
        writer(writer.prompts(1), 2, _sharp)
        if writer.repeated_the_prompt:
            return writer(writer.prompts(1, length), 4, _sharp).size(1) > 4 and not writer.repeated_the_prompt
    return False


def require_separate_ends(writer: Writer) -> None:
    ids, (end, other) = writer.prompts(2), Draws(writer).tokens[:2]

    def written(first_rows: Iterator[int]) -> Tensor:
        """When the first row is sure of these tokens in turn, and the second always of the other."""

        def change(logits: Tensor) -> Tensor:
            logits = torch.full_like(logits, NEVER)
            logits[1:, ..., other] = logits[0, ..., next(first_rows)] = 0
            return logits

        return writer(ids, 3, change, eos_token_id=end)

    try:
        is_cut_short = written(repeat(end))[1].tolist() != [other] * 3
        first_row = written(chain([end], repeat(other)))[0].tolist()
    except Crash as crash:
        if "ambiguous" in str(crash) or "converted to Scalar" in str(crash):  # a whole batch is asked if it has ended
            raise Doubtful(f"with an end token, two rows raised {crash}", crash.location) from crash
        return
    if is_cut_short:
        raise Broken("one row's end token cuts the other rows short", writer.location)
    if first_row == [end, other, other]:
        cause = "nothing fills the rows that have ended. That is harmless if the caller cuts each text."
        raise Doubtful("a row goes on writing after its end token", writer.location, cause=cause)
