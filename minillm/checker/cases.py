"""The inputs on which the laws are tried, smallest first.

They are listed, not drawn by hypothesis: a large model affords only a few long inputs, so each must be aimed.
"""

import random
from collections.abc import Iterable, Iterator
from itertools import combinations, product

import torch
from torch import Tensor

from ..probe.attention import weak_fill
from ..probe.guesses import AFFORDABLE, CHEAP
from .subject import Subject
from .twins import Twins

Cut = tuple[int, int]  # a length, and the first position that is changed


def _hiding_places(model: Subject) -> Iterator[dict]:
    """The settings in which a leak may show. Training mode has its own code paths, and initial zeros hide leaks."""
    for shaken, training in product([False, True], repeat=2):
        yield {"shaken": shaken, "training": training}
        if shaken and weak_fill(model.record(ids := model.example()), ids.size(1)):
            yield from ({"shaken": True, "training": training, "gain": gain} for gain in (1000, 30, 10_000))


def _cuts(model: Subject) -> Iterator[Cut]:
    """One cut exposes every leak that crosses it. A small model gets every cut of many lengths."""
    context, known = model.profile.context, model.convention.length
    short = [(length, cut) for length in range(2, min(context, 8) + 1) for cut in range(1, length)]
    yield from dict.fromkeys([*_affordable(model, short, share=0.3), (known, known - 1), (known, 1)])
    if not model.setting["shaken"] or model.setting["gain"] != 1:
        return
    lengths = _edges_first(range(9, context))
    yield from _affordable(model, ((T, cut) for T in lengths for cut in (T - 1, random.Random(T).randrange(1, T))))
    for T in dict.fromkeys([min(context, 128), context]):
        yield from _affordable(
            model, ((T, cut) for cut in dict.fromkeys([T - 1, T // 2, 1, *_edges_first(range(1, T))]))
        )


def _edges_first(numbers: range) -> list[int]:
    """Blocks, chunks and windows have their edges at powers of two."""
    edges = [edge for power in range(1, 14) for edge in (2**power, 2**power + 1) if edge in numbers]
    rest = sorted(set(numbers) - set(edges), key=lambda number: number * random.Random(number).random())
    return [edge for edge in edges if edge < 200] + rest[:40] + [edge for edge in edges if edge >= 200] + rest[40:]


def _affordable(model: Subject, cuts: Iterable[Cut], share: float = 1) -> Iterator[Cut]:
    seconds = share * min(2, 0.35 + 1e-8 * model.profile.weights)
    for count, (length, cut) in enumerate(cuts):
        seconds -= model.profile.cost(length)
        if seconds < 0 and count >= (1 if model.profile.is_large else 2):
            return
        yield length, cut


def changed_futures(model: Subject) -> Iterator[Twins]:
    """Ids, and the same with one row's tokens changed from a cut onwards. The model is put in each setting in turn."""
    tried: dict[tuple, bool] = {}  # by the bits of some logits: whether they came in training mode
    for setting in _hiding_places(model):
        model.set(**setting)
        model.require(model.example())
        for twins in _futures(model):
            # Two modes that agree to the bit on random ids compute the same, unless a special token comes.
            may_repeat = twins.a.size(1) != model.convention.length and model.takes(twins.a, states=True)
            training = setting["training"]
            if not may_repeat or tried.setdefault(_bits(model.logits(twins.a, states=True)), training) == training:
                yield twins


def _bits(logits: Tensor) -> tuple:
    """A fingerprint. A sum of the numbers themselves would round a small difference away."""
    return logits.shape, int(logits.contiguous().view(torch.int16).sum())


def _futures(model: Subject) -> Iterator[Twins]:
    for length, cut in _cuts(model):
        rows = max(model.profile.fewest_rows, min(2 if length <= 8 else 1, model.convention.rows))
        ids, row = model.tokens(rows, length, seed=length), length % rows
        endings: list[Tensor | int] = [model.others(ids, seed=cut)[row, cut:]]
        if length == model.convention.length:  # padding and other tokens that the model treats apart
            endings += model.profile.special_ids
        for ending in endings:
            changed = ids.clone()
            changed[row, cut:] = ending
            yield Twins(model, ids, changed, row, upto=cut)


def changed_labels(model: Subject) -> Iterator[Twins]:
    """For a decoder that is handed its labels, each changed in turn: no step may see its own."""
    ids = model.example()
    for step in range(ids.size(1)) if model.shifts_its_target else ():
        changed = ids.clone()
        changed[0, step] = model.others(ids)[0, step]
        yield Twins(model, ids, changed, upto=step + 1)


def changed_neighbours(model: Subject) -> Iterator[Twins]:
    """A row beside other rows, and alone, in evaluation and then in training."""
    for training in (False, True):
        model.set(shaken=True, training=training)
        model.require(model.example())
        for ids in _some_batches(model):
            yield from (Twins(model, ids, model.with_other_rows(ids, row), row) for row in (0, -1))
            if not (training or model.profile.random_in_eval):  # a row's random draws depend on its place
                yield Twins(model, ids, ids[-1:], row=-1)


def some_lengths(model: Subject, longest: int = 64) -> list[int]:
    longest = min(longest, model.profile.context)
    return sorted({length for length in (1, 2, 3, 8, 17) if length < longest} | {model.convention.length, longest})


def circumstances(model: Subject) -> Iterator[dict]:
    yield from ({"seed": seed} for seed in range(1, 4 if model.profile.is_large else 13))
    for length in dict.fromkeys([model.convention.length, 1, 2, some_lengths(model, 33)[-1]]):
        if model.takes(earlier := model.tokens(model.convention.rows, length, seed=1)):
            yield {"after": earlier}


def _some_batches(model: Subject) -> Iterator[Tensor]:
    """Some with as many rows as positions, or as heads: then a wrong axis broadcasts without complaint."""
    shapes = [(2, 1), (2, 2), (3, 2), (4, 4), (8, 3), model.example().shape, (2, some_lengths(model, 33)[-1])]
    return (model.tokens(rows, length, seed=rows) for rows, length in shapes)


def prefixes(model: Subject) -> Iterator[tuple[Tensor, int]]:
    """Ids and where to cut them. They stay within a declared context, beyond which positions may be rescaled."""
    known = model.convention.length  # a model that works in chunks may take only multiples of this
    longest = 130 if model.profile.is_large else max(model.profile.declared, default=model.profile.context)
    for length in some_lengths(model, longest):
        ids = model.tokens(model.profile.fewest_rows, length)
        yield from ((ids, cut) for cut in sorted({1, known, length // 2, length - 1}) if 0 < cut < length)


def varied_inputs(model: Subject) -> Iterator[Tensor]:
    """Large batches reach most experts, and small ones reveal that there is a choice."""
    shapes: list[tuple[int, ...]] = [model.example().shape, (8, some_lengths(model)[-1]), (1, 1), (1, 2)]
    shapes *= 2 if model.profile.is_large else 6
    if model.profile.cost(model.profile.context) < CHEAP:
        shapes.append((1, model.profile.context))
    inputs = (model.tokens(B, T, seed) for seed, (B, T) in enumerate(shapes))
    return (ids if model.takes(ids) else model.example(seed) for seed, ids in enumerate(inputs))


def awkward_inputs(model: Subject) -> Iterator[tuple[Tensor, bool]]:
    """Inputs that the model takes, each with whether a backward pass on it is affordable."""
    rows = _awkward_rows(model)
    inputs = [rows] if model.takes(rows) else list(rows.split(1))
    longest = 64 if model.setting["training"] and model.profile.is_large else model.profile.context
    inputs += [model.tokens(model.profile.fewest_rows, length) for length in (1, some_lengths(model, longest)[-1])]
    return ((ids, model.profile.cost(ids.size(1)) < CHEAP) for ids in inputs if model.takes(ids))


def _awkward_rows(model: Subject) -> Tensor:
    """Rows of one token, and rows that start or end with it, for the tokens that might be padding."""
    plain = model.example()[0]
    rows = [plain]
    for token in sorted({model.profile.vocabulary - 1, *model.profile.special_ids}):
        same = torch.full_like(plain, token)
        rows += [torch.cat([same[:1], plain[1:]]), torch.cat([plain[:-1], same[:1]]), same]
    return torch.stack(rows)


def chunkings(model: Subject) -> Iterator[list[int]]:
    """Where each chunk ends: every way of cutting up to four tokens, then some ways of cutting more."""
    for length in range(1, min(4, model.profile.context) + 1):
        for count in range(length):
            yield from ([*ends, length] for ends in combinations(range(1, length), count))
    longest = model.profile.context
    if not model.profile.context_is_a_limit:  # beyond a declared context, positions may be rescaled
        longest = min(longest, max(model.profile.declared, default=longest))
    for length in (9, 33, 70, 300):
        if length < longest and model.profile.cost(length) < AFFORDABLE:
            yield from _two_chunkings(length)
    if longest > 4:  # only here does every window, and every limit of a cache, show
        yield from _two_chunkings(longest)[: 2 if model.profile.cost(longest) < AFFORDABLE else 1]


def _two_chunkings(length: int) -> list[list[int]]:
    return [[length - 2, length - 1, length], [*sorted(random.Random(length).sample(range(1, length), 3)), length]]
