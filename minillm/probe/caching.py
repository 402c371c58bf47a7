"""Guesses how a model is given a cache."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import guesses
from .calls import Call, outputs_of
from .signatures import signature_of

Cached = Callable[[Tensor, Any], tuple[Any, Any]]


class NoCache(Exception):
    """The model gave back nothing to carry on from."""


def ways_to_cache(call: Call) -> Iterator[Cached]:
    """With the positions left to the model, and then with any argument for them filled in."""
    names = call.signature.parameters
    name = next(filter(guesses.CACHE.fullmatch, names), None)
    if call.function is call.model and not call.source and (name or guesses.USES_CACHE in names):
        for counts in (False, True) if any(map(guesses.FIRST_POSITION.fullmatch, names)) else (False,):
            yield partial(_step, call, name, counts)


def _step(call: Call, name: str | None, counts: bool, ids: Tensor, state: Any) -> tuple[Any, Any]:
    """The state is the cache, and how many tokens it has seen."""
    own = _new_cache(call.model)
    cache, start = state or (own and own(), 0)
    given: dict[str, Any] = {name: cache} if name else {}
    for other in call.signature.parameters:
        if other == guesses.USES_CACHE:
            given[other] = True
        elif counts and guesses.FIRST_POSITION.fullmatch(other):
            places = torch.arange(start, start + ids.size(1), device=ids.device)
            given[other] = (
                start if guesses.COUNTER.fullmatch(other) else places.expand_as(ids) if "ids" in other else places
            )
    output = call.given(**given)(ids)
    if name and (cache := _cache_in(output, name, cache)) is None:
        raise NoCache
    return output, (cache, start + ids.size(1))


def _new_cache(model: Any) -> Callable | None:
    for method in filter(callable, (getattr(model, name, None) for name in guesses.CACHE_METHODS)):
        if all(each.default is not each.empty for each in signature_of(method).parameters.values()):
            return method
    return None


def _cache_in(output: Any, name: str, given: Any) -> Any:
    """One that is not returned has been filled in place."""
    if isinstance(output, Mapping) or hasattr(output, name):
        return (output.get(name) if isinstance(output, Mapping) else getattr(output, name)) or given
    others = output[1:] if isinstance(output, tuple) else ()
    holders = (each for each in others if each is not None and not (isinstance(each, Tensor) and each.dim() == 0))
    return next((each for each in holders if outputs_of(each) or hasattr(each, "__dict__")), given)
