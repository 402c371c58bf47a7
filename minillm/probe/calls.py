"""Fills in a model's arguments from their names, and finds the tensors in what it returns."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from . import guesses
from .crash import Crash, their_code
from .operations import tensors_in
from .signatures import signature_of


@dataclass(frozen=True)
class Call:
    """`call(ids)` takes (B, T) ids and returns whatever the model does."""

    model: nn.Module
    function: Callable  # the model, or an adapter's function
    sequence_first: bool = False
    needs_targets: bool = False  # only given targets does it return every position
    source: tuple[int, ...] | None = None  # for a decoder: what its encoder reads, while the ids are its targets
    skips_the_last: bool = False  # of its target's tokens, as that one is only a label
    further: tuple[tuple[str, Any], ...] = ()  # keyword arguments

    def given(self, **keywords: Any) -> Call:
        return dataclasses.replace(self, further=tuple(keywords.items()))

    @cached_property
    def signature(self) -> inspect.Signature:
        function = getattr(self.function, "_orig_mod", self.function)  # see through torch.compile
        try:
            return signature_of(function.forward if isinstance(function, nn.Module) else function)
        except ValueError:  # TorchScript
            return signature_of(lambda ids: ids)

    @cached_property
    def extras(self) -> list[inspect.Parameter]:
        """The named parameters after the ids."""
        parameters = list(self.signature.parameters.values())[1:]
        return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]

    @cached_property
    def targets(self) -> str | None:
        return next((each.name for each in self.extras if guesses.TARGETS.fullmatch(each.name.lower())), None)

    @cached_property
    def unknown(self) -> list[str]:
        """The required parameters that no guess fills in."""
        required = (each.name for each in self.extras if each.default is each.empty)
        return [name for name in required if not guesses.fills_in(name)]

    def __call__(self, ids: Tensor, targets: Tensor | None = None) -> Any:
        if self.source:
            return self.decode(self.sources(ids), ids)
        with their_code():
            return self.function(self._laid_out(ids), **self._keywords(ids, targets))

    def sources(self, ids: Tensor) -> Tensor:
        return torch.tensor(self.source, device=ids.device).repeat(len(ids), 1)

    def decode(self, sources: Tensor, ids: Tensor) -> Any:
        if self.skips_the_last:
            ids = torch.cat([ids, ids[:, -1:]], dim=1)
        with their_code():
            if self.needs_targets:
                return self.function(self._laid_out(sources), **self._keywords(sources, ids))
            if guesses.DECODER_INPUT in self.signature.parameters:
                return self.function(sources.clone(), **{guesses.DECODER_INPUT: ids.clone()}, **dict(self.further))
            keywords = self._keywords(sources, ids)
            keywords = {name: keywords[name] for name in keywords.keys() - {self.targets, guesses.ASKS_FOR_LOSS}}
            return self.function(self._laid_out(sources), self._laid_out(ids), **keywords)

    def loss(self, ids: Tensor, targets: Tensor) -> Any:
        """What the model returns when it is given targets: by `forward` or, if that takes none, by a loss method."""
        methods = (getattr(self.model, name, None) for name in guesses.LOSS_METHODS)
        method = next(filter(inspect.ismethod, methods), None)
        if self.targets or self.source or not method or self.function is not self.model:
            return dataclasses.replace(self, skips_the_last=False)(ids, targets)
        first, *rest = list(signature_of(method).parameters) or [""]
        given = outputs_of(self(ids))[0] if guesses.LOGITS.fullmatch(first) else self._laid_out(ids)
        if rest and guesses.TARGETS.fullmatch(rest[0]) and _accepts(method, 2):
            with their_code():
                return method(given, self._laid_out(targets))
        with suppress(Crash), their_code():  # what else it takes is only a guess, so a crash is not its fault
            return method(given)
        return None

    def positional(self, ids: Tensor) -> tuple:
        if self.source and not self.needs_targets:
            return self._laid_out(self.sources(ids)), self._laid_out(ids)
        ids, targets = (self.sources(ids), ids) if self.source else (ids, None)
        keywords = self._keywords(ids, targets)
        count = max((index + 1 for index, each in enumerate(self.extras) if each.name in keywords), default=0)
        return self._laid_out(ids), *(keywords.get(each.name, each.default) for each in self.extras[:count])

    def _laid_out(self, ids: Tensor) -> Tensor:
        """Always a copy, because a model may write into its input."""
        return (ids.t() if self.sequence_first else ids).clone(memory_format=torch.contiguous_format)

    def _keywords(self, ids: Tensor, targets: Tensor | None) -> dict[str, Any]:
        """A mask is never guessed: with a wrong one, a right model would leak."""
        B, T = ids.shape
        keywords: dict[str, Any] = {}
        lengths = iter([T, T if targets is None else targets.size(1)])  # the source's come first
        for name in (each.name for each in self.extras if each.default is each.empty):
            if guesses.COUNTER.fullmatch(name):
                keywords[name] = 0
            elif guesses.LENGTHS.fullmatch(name):
                keywords[name] = torch.full((B,), next(lengths, T))
            elif guesses.STATE.fullmatch(name) or name == self.targets:
                keywords[name] = None if name == self.targets else self._initial_state(ids)
        if self.targets and (targets is not None or self.needs_targets):
            ones = torch.ones(B, T, dtype=torch.long, device=ids.device)
            keywords[self.targets] = self._laid_out(ones if targets is None else targets)
        if targets is not None and guesses.ASKS_FOR_LOSS in self.signature.parameters:
            keywords[guesses.ASKS_FOR_LOSS] = True
        always_taught = {each.name: 1 for each in self.extras if guesses.TEACHER_FORCING.fullmatch(each.name)}
        return keywords | always_taught | dict(self.further)

    def _initial_state(self, ids: Tensor) -> Any:
        for name in guesses.STATE_METHODS:
            if method := getattr(self.model, name, None):
                parameters = signature_of(method).parameters
                return method(**{p: ids.device if p == "device" else len(ids) for p in parameters if _is_given(p)})
        return None

    def __str__(self) -> str:
        given = [each.name for each in self.extras if each.default is each.empty or self._is_passed(each.name)]
        ids = "ids of shape (T, B)" if self.sequence_first else "ids of shape (B, T)"
        arguments = ["a source", ids.replace("ids", "a target")] if self.source else [ids, *given]
        return f"{'model' if self.function is self.model else 'the adapter'}({', '.join(arguments)})"

    def _is_passed(self, name: str) -> bool:
        return self.needs_targets and name == self.targets


def _accepts(function: Callable, count: int) -> bool:
    with suppress(TypeError):
        return bool(signature_of(function).bind(*range(count)))
    return False


def _is_given(name: str) -> bool:
    return name == "device" or bool(guesses.BATCH_SIZE.fullmatch(name.lower()))


def outputs_of(output: Any) -> list[Tensor]:
    """The floating-point tensors in a tensor, tuple, mapping or object. Those named logits or loss come first."""
    if dataclasses.is_dataclass(output) or hasattr(output, "logits"):
        names = dir(output) if not dataclasses.is_dataclass(output) else [f.name for f in dataclasses.fields(output)]
        output = {name: getattr(output, name) for name in names if not name.startswith("_")}
    if isinstance(output, Mapping):
        output = [output[name] for name in sorted(output, key=lambda name: name not in guesses.MAIN_OUTPUTS)]
    return [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
