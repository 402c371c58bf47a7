"""Compares the tokens that `generate` draws with the chances that its options call for."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...probe import guesses
from ...probe.crash import Crash
from ..law import Broken, NotChecked, Verdict
from ..writer import Writer

LIKELY = [-1.6, -2.8, -1.0, -3.4, -2.2]  # the logits of five tokens
NEVER = -900.0  # and of the others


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
        return self.writer.spelled(setting) or "no filter"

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
