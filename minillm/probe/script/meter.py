"""Decides when the user's loops end, so that a script gets from its first steps to what follows its training."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import length_hint
from threading import current_thread, main_thread
from typing import Any

from .books import Books
from .unset import marking

SPARE_ROUNDS = 2  # of a loop that does not train: it may run over the training and the validation set


@dataclass
class Meter:
    """A loop is over once `work` has grown by more than `allowance` since its `start`. rewriting.py makes it ask."""

    work: int = 0
    allowance: float = float("inf")
    trained_at: int = 0  # the work at the latest backward pass
    is_resting: Callable[[], bool] = bool  # whether the trained model's dropout is off
    rested_after: int = 0  # no branch is forced until a later pass than this: it might switch dropout back on
    skipped: int = 0  # items of the comprehension that has just been ended
    always_teaches: bool = False
    toss: str | None = None  # the place of one for teacher forcing, since the latest backward pass
    granted: Counter = field(default_factory=Counter)
    files: dict[str, None] = field(default_factory=dict)  # the user's, and their notebook's cells, in order
    books: Books = field(default_factory=Books)  # those of the training that is being watched
    scopes: dict[str, dict[str, Any]] = field(default_factory=dict)  # the variables of each call that made a batch
    marking = staticmethod(marking)  # the user's code reaches only the meter

    @property
    def ends_loops(self) -> bool:
        return self.allowance < float("inf")

    def ends(self, start: int, loop: str, branches: tuple[str, ...]) -> bool:
        """A loop that trains goes round again for its periodic branches, and to show if dropout comes back on."""
        if start >= self.trained_at:
            return not self._grant((loop, start), SPARE_ROUNDS)
        if self.is_resting() and self._grant((loop, "resting")):
            self.rested_after = self.trained_at
            return False
        return all(map(self.granted.get, branches)) or not self._grant(loop)

    def until_it_ends(self, items: Iterable, loop: str) -> Iterable:
        """For a list comprehension, which `filled_up` then gives its full length."""

        def shortened(start: int, rest: Iterator) -> Iterator:
            for item in rest:
                if self.work - start > self.allowance and self.ends(start, loop, ()):
                    self.skipped = 1 + length_hint(rest)
                    return
                yield item

        return shortened(self.work, iter(items)) if self.ends_loops else items

    def filled_up(self, results: list) -> list:
        skipped, self.skipped = self.skipped, 0
        return results + results[-1:] * skipped if skipped else results

    def is_due(self, start: int, branch: str) -> bool:
        """What a training loop does every so many steps, it does once before it is ended."""
        return self.ends_loops and start < self.trained_at != self.rested_after and self._grant(branch)

    def _grant(self, wish: object, times: int = 1) -> bool:
        self.granted[wish] += 1
        return self.granted[wish] <= times

    def tosses(self, chance: Any, place: str) -> Any:
        """The checker, in its own thread, calls the model too."""
        if isinstance(chance, float) and 0 < chance < 1 and current_thread() is main_thread():
            self.toss = place
        return chance

    def returns(self, batch: Any, function: str, split: Any, variables: dict[str, Any]) -> Any:
        call = f"{function}({split!r})" if isinstance(split, str) else function
        self.scopes[call] = variables | {call: batch}
        return batch


METER = Meter()
