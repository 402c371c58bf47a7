"""Which axes are the same axis, and what to call them.

Equal sizes prove nothing: 4 heads of 4 are two axes. Two axes are one only when an operation lines them up.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations, count

Atoms = tuple["Axis", ...]


class Axis:
    _ages = count()

    def __init__(self, size: int) -> None:
        self.size, self.age = size, next(self._ages)
        self.parts: Atoms = ()  # the axis that it turned out to be, or the two that a reshape cut it into


def atoms(axes: Iterable[Axis]) -> Atoms:
    """The axes as a product of uncut ones. An axis of size 1 cannot be followed through a reshape, so it drops out."""
    found: list[Axis] = []
    for axis in axes:
        if axis.size > 1:
            found += atoms(axis.parts) or [axis]
    return tuple(found)


def unify(left: Iterable[Axis], right: Iterable[Axis]) -> None:
    """Learn that two lists of axes count through the same elements: (B, T, 16) and (B, T, 4, 4) cut the 16 in two."""
    left, right = atoms(left), atoms(right)
    while left and right:
        small, large = sorted([left[0], right[0]], key=lambda axis: (axis.size, axis.age))
        if large.size % small.size:
            return
        if large is not small:
            large.parts = (small, Axis(large.size // small.size))
        left, right = atoms(left)[1:], atoms(right)[1:]


class Names:
    """The letters given to axes, once all is known about them. An axis keeps the first letter that it is given."""

    def __init__(self) -> None:
        self.letters: dict[Atoms, str] = {}
        self.legend: dict[str, tuple[str, int]] = {}  # letter -> meaning and size

    def give(self, axes: Sequence[Axis], letter: str, meaning: str) -> str:
        """A letter has one meaning and one size, so a second sort of H becomes H2."""
        key = atoms(axes) or tuple(axes)
        if key not in self.letters:
            sense = meaning, math.prod(axis.size for axis in axes)
            numbered = (f"{letter}{n if n > 1 else ''}" for n in count(1))
            self.letters[key] = next(each for each in numbered if self.legend.setdefault(each, sense) == sense)
        return self.letters[key]

    def give_sum(self, axis: Axis, terms: Sequence[Axis]) -> None:
        spelled = ["*".join(self.factors(term)) for term in terms]
        if all(spelled) and len(terms) <= 3 and not self.factors(axis):
            self.letters[atoms([axis])] = "+".join(spelled)

    def factors(self, axis: Axis) -> list[str]:
        """The letters whose product is the axis; none unless every part of it has one."""
        found, rest = [], atoms([axis]) or (axis,)
        while rest:
            run = next((rest[:end] for end in range(len(rest), 0, -1) if rest[:end] in self.letters), None)
            if run is None:
                return []
            found.append(self.letters[run])
            rest = rest[len(run) :]
        return found

    def spell(self, axis: Axis, varied: dict[str, int], other_size: int | None) -> str:
        """The axis's name, or else its size. In a second run, with the `varied` sizes, it had `other_size`."""
        factors = self.factors(axis)
        if other_size is not None:
            factors = self._confirm(axis.size, factors, varied, other_size)
        return "*".join(f"({f})" if "+" in f and len(factors) > 1 else f for f in factors) or str(axis.size)

    def _confirm(self, size: int, followed: list[str], varied: dict[str, int], other_size: int) -> list[str]:
        """The name that fits both runs. This finds what following misses: a batch of 1, a stack of T steps."""
        first = {letter: self.legend[letter][1] for letter in varied}
        for base, base_size in ((followed, size), ([], 1)) if followed else (([], 1),):
            for extra in (more for n in range(len(varied) + 1) for more in combinations(sorted(varied), n)):
                factors = sorted([*extra, *base], key=lambda letter: letter != "B") if extra else base
                before, after = (math.prod(sizes.get(f, 1) for f in factors) for sizes in (first, varied))
                if base_size * math.prod(first[f] for f in extra) == size and size * after == other_size * before:
                    return factors
        return []
