"""Compares what `generate` writes with what the logits call for."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...probe import guesses
from ...probe.crash import Crash
from ..law import Broken, Doubtful, NotChecked, Verdict
from ..subject import Subject
from ..twins import shown
from ..writer import Writer

SHARPNESS = 1000  # under logits this many times larger, sampling is greedy
LIKELY = [-1.6, -2.8, -1.0, -3.4, -2.2]  # the logits of five tokens
NEVER = -900.0  # and of the others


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


def require_best_tokens(writer: Writer, prompts: Tensor, count: int) -> None:
    model, context = writer.model, writer.model.profile.context
    count = count if prompts.size(1) >= context - 1 else min(count, context - prompts.size(1))
    text = torch.cat([prompts, writer(prompts, count, _sharp)[:, -count:]], dim=1)
    ends = guesses.ending_ids(model.module)
    for end in range(prompts.size(1), text.size(1)):
        logits = writer.logits(text[:, max(0, end - context) : end], _sharp)
        for row, (best, chosen) in enumerate(zip(logits.argmax(dim=-1).tolist(), text[:, end].tolist(), strict=True)):
            gap = logits[row, best] - logits[row, chosen]
            may_be_barred = best in (*model.profile.special_ids, *ends) or ends & set(text[row, :end].tolist())
            if gap > 25 + 10 * model.tolerance * logits[row].abs().max() and not may_be_barred:
                raise _wrong_token(writer, text[:, : end + 1], row, best)


def _wrong_token(writer: Writer, text: Tensor, row: int, best: int) -> Verdict:
    before, chosen, context = text[row, None, :-1], int(text[row, -1]), writer.model.profile.context
    message = f"`generate` wrote token {chosen}, where the model is sure of {best}"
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

    def first_row_ends(logits: Tensor) -> Tensor:
        logits = torch.full_like(logits, NEVER)
        logits[1:, ..., other] = logits[0, ..., end] = 0
        return logits

    try:
        written = writer(ids, 3, first_row_ends, eos_token_id=end)
    except Crash as crash:
        if "ambiguous" in str(crash) or "converted to Scalar" in str(crash):  # a whole batch is asked if it has ended
            raise Doubtful(f"with an end token, two rows raised {crash}", crash.location) from crash
        return
    if written[1].tolist() != [other] * 3:
        raise Broken("one row's end token cuts the other rows short", writer.location)


class Draws:
    def __init__(self, writer: Writer) -> None:
        self.writer, model = writer, writer.model
        barred = {*writer.prompts(1).flatten().tolist(), *guesses.ending_ids(model.module)}
        free = [id for id in model.profile.plain_ids[:5000].tolist() if id not in barred]
        if len(free) < len(LIKELY):
            raise NotChecked("the vocabulary is too small to fix the logits")
        self.tokens = free[(len(free) - len(LIKELY)) // 2 :][: len(LIKELY)]

    def fixed(self, logits: Tensor) -> Tensor:
        row = torch.full(logits.shape[-1:], NEVER)
        row[self.tokens] = torch.tensor(LIKELY)
        return row.to(logits).expand_as(logits).clone()

    def shares(self, **setting: Any) -> tuple[Tensor, int]:
        """Of each token, and in how many draws."""
        writer, profile = self.writer, self.writer.model.profile
        rows, calls = (100 if profile.is_large else 400, 1) if writer.rows > 1 else (1, 100)
        if calls * profile.cost(3) > 2 * guesses.AFFORDABLE:
            raise NotChecked("`generate` takes one row at a time, and so many calls would be slow")
        ids = writer.prompts(1).repeat(rows, 1)
        drawn = torch.cat([writer(ids, 1, self.fixed, seed, **setting)[:, -1] for seed in range(calls)])
        return drawn.cpu().bincount(minlength=writer.model.convention.classes) / len(drawn), len(drawn)

    def settings(self) -> list[dict[str, Any]]:
        options = [("temperature", 0.4), ("top_k", 1), ("top_k", 2), ("top_p", 0.6)]
        is_greedy = self.shares()[0].max() == 1 and not self.writer.names["temperature"]
        return [] if is_greedy else [{}, *({role: value} for role, value in options if self.writer.names[role])]

    def mismatch(self, **setting: Any) -> Verdict | None:
        writer = self.writer
        try:
            saw, count = self.shares(**setting)
        except Crash as crash:
            return Broken(f"with {self._spelled(setting)}, `generate` raised {crash}", crash.location)
        logits = writer.logits(writer.prompts(1), self.fixed)[0]
        should_be = _probabilities(logits, **setting)
        surprise = (saw - should_be).abs() / (should_be * (1 - should_be) / count + 1e-7).sqrt()
        if surprise.max() < 5:
            return None
        strays, token = float(saw[should_be < 1e-6].sum()), int(surprise.argmax())
        if strays:
            message = f"with {self._spelled(setting)}, {strays:.0%} of the draws are tokens that should never come"
            return Broken(message, writer.location, cause=self._cause(saw, should_be, setting))
        if not setting or saw.max() == 1 and "temperature" in setting:
            raise NotChecked("`generate` is greedy, or has a filter or a temperature of its own")
        message = (
            f"with {self._spelled(setting)}, a token with a chance of {should_be[token]:.0%} came {saw[token]:.0%}"
        )
        return Broken(f"{message} of the time", writer.location, cause=self._cause(saw, should_be, setting))

    def rewards_repeats(self) -> bool:
        """Whether the penalty lets the prompt's token, which is far behind, overtake the best."""
        writer, ids = self.writer, self.writer.prompts(1)

        def behind(logits: Tensor) -> Tensor:
            logits = torch.full_like(logits, NEVER)
            logits[..., self.tokens[0]], logits[..., int(ids[0, -1])] = -150, -200
            return logits

        with suppress(Crash):
            if writer.names["repetition_penalty"]:
                return bool(writer(ids, 1, behind, repetition_penalty=2.0)[0, -1] == ids[0, -1])
        return False

    def _spelled(self, setting: dict[str, Any]) -> str:
        return next((f"{self.writer.names[role]}={value}" for role, value in setting.items()), "no filter")

    def _cause(self, saw: Tensor, should_be: Tensor, setting: dict[str, Any]) -> str | None:
        if saw[self.tokens].sum() < 0.9:
            filled = "dropped tokens get a logit near 0, not minus infinity, or ranks are taken for ids."
            return filled if setting else "the softmax is applied twice, or along another axis."
        if "temperature" in setting:
            return "the logits are not divided by the temperature."
        if (saw > 0).sum() < (should_be > 1e-6).sum() and "top_p" in setting:
            return "the token that crosses p is dropped."
        return "the filter keeps one token too many or too few, or is not applied." if setting else None


def _probabilities(logits: Tensor, temperature: float = 1, top_k: int | None = None, top_p: float = 2) -> Tensor:
    ranked, order = (logits / temperature).softmax(dim=-1).sort(descending=True)
    ranked[top_k or len(ranked) :] = 0
    ranked[ranked.cumsum(dim=-1) - ranked >= top_p] = 0
    return ranked.scatter(-1, order, ranked / ranked.sum())
