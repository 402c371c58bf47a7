"""Notes a recurrent layer that reads a text at once, and then again from the state in which it ended."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..graph import is_carried, state_given
from ..operations import tensors_in

FEWEST_TOKENS = 3


@dataclass
class Rereading:
    text: Tensor = field(default_factory=lambda: torch.empty(0))  # (T, E): what a layer read, starting from zeros
    matched: int = 0  # of its tokens, that have been read again since
    ends: list[Tensor] = field(default_factory=list)

    def is_complete_after(self, args: tuple, result: Any) -> bool:
        """Given each call of a recurrent operation."""
        steps, state = torch.atleast_2d(args[0].detach()).flatten(0, -2).cpu(), state_given(args)
        if not state.any():
            self.text, self.matched = steps, 0
        elif self.text[self.matched :][: len(steps)].equal(steps) and is_carried(state, self.ends):
            self.matched += len(steps)
        else:
            self.text = steps[:0]
        self.ends = list(tensors_in(result))[1:]
        is_one_text = state.dim() == 3 and state.size(1) == 1
        return is_one_text and self.matched == len(self.text) >= FEWEST_TOKENS and not (self.text == self.text[0]).all()
