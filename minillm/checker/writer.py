"""Calls a model's `generate`, whatever its arguments are named, and steers the logits that it reads."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..probe import guesses
from ..probe.crash import Crash, their_code
from ..probe.graph import PROJECTIONS, Graph
from ..probe.operations import first_line_of, tensors_in
from ..probe.signatures import signature_of
from .law import NotChecked
from .subject import Subject

Change = Callable[[Tensor], Tensor]


class Steered(TorchFunctionMode):
    """Changes what the output layer gives, however the model is called."""

    def __init__(self, head: Tensor, classes: int, change: Change) -> None:
        self.memory, self.classes, self.change = head.untyped_storage().data_ptr(), classes, change
        self.calls = 0

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_wide = getattr(func, "__name__", "").strip("_") in PROJECTIONS and result.size(-1) == self.classes
        if is_wide and any(x.untyped_storage().data_ptr() == self.memory for x in tensors_in((args, kwargs))):
            self.calls += 1
            return self.change(result)
        return result


def _method_that_writes(module: nn.Module) -> Callable | None:
    """`generate`, or else one of any name that takes a number of tokens and picks them in a loop."""
    if generate := getattr(module, "generate", None):
        return generate
    for name, method in inspect.getmembers(type(module), inspect.isfunction):
        uses, parameters = set(inspect.unwrap(method).__code__.co_names), list(signature_of(method).parameters)
        picks = "range" in uses and not uses.isdisjoint({"multinomial", "argmax"})
        if name != "forward" and picks and any(map(guesses.GENERATION["max_new_tokens"].fullmatch, parameters[2:])):
            return getattr(module, name)
    return None


class Writer:
    def __init__(self, model: Subject) -> None:
        self.model, self.function = model, model.adapter.generate or _method_that_writes(model.module)
        if not callable(self.function) or model.convention.call.source:
            raise NotChecked("needs a `generate` method, or an adapter with `generate`, that continues ids")
        self.location = first_line_of(self.function)
        parameters = list(signature_of(self.function).parameters.values())
        self.leading = [model.module] if parameters and guesses.MODEL.fullmatch(parameters[0].name) else []
        self.parameters = {p.name: p for p in parameters[len(self.leading) + 1 :] if not str(p).startswith("*")}
        self.is_configured = "generation_config" in self.parameters  # as in transformers, which takes any option
        self.names = {role: self._name_of(role, pattern) for role, pattern in guesses.GENERATION.items()}
        model.set(shaken=True)
        graph = Graph(model.record(model.example()))
        heads = [op for op in graph.operations if graph.is_projection(op)]
        if not heads or not self.names["max_new_tokens"]:
            raise NotChecked("the output layer, or the argument for the number of tokens, was not found")
        self.head = [x for x in tensors_in(heads[-1].args) if x.dim() > 1][-1]
        self.promises_new = self.is_configured or "new" in self.names["max_new_tokens"]
        self.counts_the_prompt = False  # as a `max_length` may
        self.repeated_the_prompt = False  # in the latest call

    def _name_of(self, role: str, pattern: Any) -> str:
        if self.is_configured:
            return role if role != "context" else ""
        return next(filter(pattern.fullmatch, self.parameters), "")

    def prompts(self, rows: int, length: int = 3) -> Tensor:
        ids = self.model.tokens(rows, min(length, self.model.profile.context))
        return ids if self.model.takes(ids[:1]) or length > 3 else self.model.tokens(rows, self.model.convention.length)

    @cached_property
    def rows(self) -> int:
        with suppress(Crash):
            return max(1, len(self(self.prompts(2), 1, lambda logits: logits)))
        return 1

    def steered(self, change: Change) -> Steered:
        return Steered(self.head, self.model.convention.classes, change)

    def __call__(self, ids: Tensor, new: int, change: Change, seed: int = 0, **options: Any) -> Tensor:
        """The new tokens. Options that are not given are neutral, and sampling is on."""
        neutral = {"temperature": 1.0, "top_k": self.model.convention.classes, "top_p": 1.0, "do_sample": True}
        neutral = {role: value for role, value in neutral.items() if self._default(role) is not None}
        settings = neutral | {"repetition_penalty": 1.0, "max_new_tokens": self._count(ids, new)} | options
        if self._default("context") is inspect.Parameter.empty:
            settings["context"] = self.model.profile.context
        given = {self.names[role]: value for role, value in settings.items() if self.names[role]}
        given |= {"device": ids.device} if "device" in self.parameters else {}
        given |= guesses.NO_FORCED_TOKENS | {"attention_mask": torch.ones_like(ids)} if self.is_configured else {}
        with self.model.rig.call(seed), self.steered(change) as steering, their_code():
            text = self.function(*self.leading, ids.clone(), **given)  # type: ignore[misc]
            text = torch.atleast_2d(torch.as_tensor(text[0] if isinstance(text, tuple) else text)).to(ids.device)
        if not steering.calls or text.dim() != 2 or text.is_floating_point():
            raise NotChecked("`generate` does not return ids that come from the output layer")
        self.repeated_the_prompt = len(text) == len(ids) and text[:, : ids.size(1)].equal(ids)
        return text[:, ids.size(1) :] if self.repeated_the_prompt else text

    def spelled(self, options: dict[str, Any]) -> str:
        """As its caller would pass them."""
        return ", ".join(f"{self.names[role]}={value}" for role, value in options.items())

    def _default(self, role: str) -> Any:
        name = self.names[role]
        return True if self.is_configured and name else self.parameters[name].default if name else None

    def _count(self, ids: Tensor, new: int) -> int:
        return new + ids.size(1) if self.counts_the_prompt else new

    def logits(self, ids: Tensor, change: Change) -> Tensor:
        """Of the last position, as `generate` would get them."""
        with self.model.rig.call(), self.steered(change):
            return self.model.convention.logits(ids)[:, -1].cpu().double()
