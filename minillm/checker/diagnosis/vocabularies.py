"""Finds the dicts that turn a script's tokens into ids, and back."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from string import ascii_lowercase
from typing import Any

from torch import Tensor

from ...probe import guesses
from ...probe.operations import Operation
from ...probe.script.run import Run
from ...probe.script.texts import nodes
from ...probe.script.variables import lines_matching

FEWEST_TOKENS, SPECIALS = 8, 5  # in a vocabulary; by which its size may differ from the model's
LONG_TEXT, FEWEST_LINES = 10_000, 20  # characters; to judge a text by


@dataclass(frozen=True)
class Vocabulary:
    name: str
    ids: dict[str, int]
    room: int  # the size of the table that it is meant for

    @property
    def highest(self) -> int:
        return max(self.ids.values())

    def collision(self) -> tuple[str, str] | None:
        """Two special tokens, or two spellings, may share an id on purpose."""
        owners: dict[int, str] = {}
        for token, id in self.ids.items():
            first = owners.setdefault(id, token)
            if first.lower() != token.lower() and not all(map(guesses.SPECIAL_TOKEN.fullmatch, (first, token))):
                return first, token
        return None

    @property
    def unknown(self) -> str | None:
        return next(filter(guesses.UNKNOWN_TOKEN.fullmatch, self.ids), None)

    def idle_capitals(self, text: Counter[int]) -> float:
        """The share of its words that have a capital, if the text holds none of them."""
        words = (token for token in self.ids if token.isalpha() and not guesses.SPECIAL_TOKEN.fullmatch(token))
        capitals = [self.ids[word] for word in words if word != word.lower()]
        return 0 if any(map(text.get, capitals)) else len(capitals) / len(self.ids)

    def has_the_order_of_a_set(self) -> bool:
        """A set lists its items by the last bits of their hashes, but for a few that collide."""
        if self.name.rpartition(".")[2] in _filled_from_sets():
            return True
        hashes = [hash(token) for token in sorted(self.ids, key=self.ids.__getitem__)]
        sizes = (2 ** (len(hashes).bit_length() + extra) for extra in range(4))
        rises = max(sum(a % size <= b % size for a, b in pairwise(hashes)) for size in sizes)
        return rises > 0.55 * len(hashes) + 1.2 * len(hashes) ** 0.5  # chance gives a half, give or take 0.3 roots


def _filled_from_sets() -> Iterator[str]:
    """As in `for word in set(sentence): ids[word] = len(ids)`, where each set is too small to show its order."""
    for _, node in nodes():
        match node:
            case ast.For(ast.Name(token), ast.Call(ast.Name("set"))):
                yield from re.findall(rf"(\w+)\[{token}\] = ", ast.unparse(node))


def _dicts(run: Run, keys: type, values: type) -> Iterator[tuple[str, dict]]:
    """Each under its shortest name."""
    seen = set[int]()
    for path, each in run.variables.items():
        if isinstance(each, dict) and len(each) >= FEWEST_TOKENS and id(each) not in seen:
            seen.add(id(each))
            if all(isinstance(key, keys) and isinstance(value, values) for key, value in list(each.items())):
                yield path, each


def _numberings(run: Run) -> Iterator[tuple[str, dict[str, int]]]:
    """Unlike counts of words."""
    for path, ids in _dicts(run, str, int):
        if max(ids.values()) < len(ids) + SPECIALS and len(set(ids.values())) > 0.8 * len(ids):
            yield path, ids


def in_use(run: Run) -> list[Vocabulary]:
    sizes = {len(lookup.args[1]) for batch in run.batches for lookup in batch.lookups}
    sizes |= {batch.scoring.classes for batch in run.batches if batch.scoring.heads}
    found: list[Vocabulary] = []
    for path, ids in _numberings(run):
        fitting = [size for size in sizes if abs(size - len(ids)) <= SPECIALS]
        if fitting and not guesses.OF_HELD_OUT.search(path) and not any(ids == each.ids for each in found):
            found.append(Vocabulary(path, ids, max(fitting)))
    return found


def taught_ids(run: Run, found: list[Vocabulary]) -> Counter[int]:
    """Of the batches, and of a whole text that holds them. With two vocabularies, either may be the labels'."""
    scorings = [batch.scoring for batch in run.batches if batch.scoring.labels]
    if len(found) > 1 or not scorings or scorings[0].classes != found[0].room:
        return Counter()
    ids = Counter(id for scoring in scorings for id in scoring.taught().tolist())
    lists = (each for each in run.variables.values() if isinstance(each, list) and len(each) > ids.total())
    texts = (Counter(each) for each in lists if all(type(id) is int for id in each))
    return next((text for text in texts if ids.keys() <= text.keys() and len(text) < text.total() / 2), ids)


def lost_letters(run: Run, found: list[Vocabulary]) -> list[str]:
    """Those that are common in the longest text, and in no token although most of the others are."""
    texts = (each for each in run.variables.values() if isinstance(each, str))
    text = max(texts, key=len, default="")[:LONG_TEXT].lower()
    common = [letter for letter in ascii_lowercase if text.count(letter) > LONG_TEXT / 100]
    words = (token for each in found for token in each.ids if not guesses.SPECIAL_TOKEN.fullmatch(token))
    lost = sorted(set(common) - set("".join(words).lower()))
    return lost if 4 * len(lost) <= len(common) else []


def _has_the_tokens_of(tokens: Any, vocabulary: Vocabulary, share: float) -> bool:
    return len(vocabulary.ids.keys() & tokens) >= share * max(len(tokens), len(vocabulary.ids))


def wrong_inverse(run: Run, found: list[Vocabulary]) -> str | None:
    """A source and a target may have the same tokens under other ids, so it need undo only one."""
    numberings = [ids for _, ids in _numberings(run)]
    for path, tokens in _dicts(run, int, str):
        undoes = (all(ids.get(token, id) == id for id, token in tokens.items()) for ids in numberings)
        if any(_has_the_tokens_of(set(tokens.values()), each, 0.8) for each in found) and not any(undoes):
            return path
    return None


def held_outs_own(run: Run, found: list[Vocabulary]) -> str | None:
    for path, ids in _numberings(run):
        agrees = (all(each.ids.get(token, id) == id for token, id in ids.items()) for each in found)
        is_alike = any(_has_the_tokens_of(ids, each, 0.1) for each in found)
        if guesses.OF_HELD_OUT.search(path) and is_alike and not any(agrees):
            return path
    return None


def only_weights_are_saved() -> bool:
    return bool(lines_matching(guesses.SAVES_WEIGHTS)) and not lines_matching(guesses.SAVES_MORE)


def frozen_token(run: Run) -> Operation | None:
    """A lookup whose padding id stands between other tokens, along either axis that could be time."""

    def is_inside(rows: Tensor, pad: int) -> bool:
        is_text = rows != pad
        return int((~is_text & (is_text.cumsum(1) > 0) & (is_text.flip(1).cumsum(1).flip(1) > 0)).sum()) > 2

    for lookup in (lookup for batch in run.batches for lookup in batch.lookups):
        ids, pad = lookup.args[0], lookup.kwargs.get("padding_idx")
        if pad is not None and ids.dim() == 2 and is_inside(ids, pad) and is_inside(ids.T, pad):
            return lookup
    return None


def leftovers(run: Run) -> Iterator[tuple[str, str]]:
    """Texts for training that still show the format of their file, and how."""
    for path, text in run.variables.items():
        lines = text[:LONG_TEXT].split("\n") if isinstance(text, str) else text[:500] if type(text) is list else []
        if "train" in path.lower() and len(lines) >= FEWEST_LINES and all(isinstance(line, str) for line in lines):
            if sum(line.endswith("\\") for line in lines) > len(lines) / 2:
                yield path, "ends its lines with a backslash, as a file in rich text does"
            elif len(garbled := guesses.GARBLED.findall("".join(lines))) > 2:
                yield path, f"holds {garbled[0]!r}, which is UTF-8 read in another encoding"


def idle_marker(run: Run) -> tuple[str, str] | None:
    """A vocabulary, and the mark for a word's edge that many of its tokens have, if no batch holds one of those."""
    scorings = [batch.scoring for batch in run.batches if batch.scoring.labels]
    taught = [id for scoring in scorings for id in scoring.taught().tolist()]
    inverses = ((path, {id: token for token, id in ids.items()}) for path, ids in _numberings(run))
    for path, tokens in [*inverses, *_dicts(run, int, str)] if len(taught) >= guesses.FEWEST_LABELS else ():
        for marker in guesses.WORD_EDGES if len(tokens) == scorings[0].classes else ():
            marked = {id for id, token in tokens.items() if marker in token}
            if len(marked) > max(SPECIALS, len(tokens) / 10) and marked.isdisjoint(taught):
                return path, marker
    return None
