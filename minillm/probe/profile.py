"""What a few calls reveal of a model: its vocabulary, its context, its precision and its cost."""

import re
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from . import guesses
from .convention import Convention, token_table
from .crash import Crash, their_code
from .leak import difference
from .lengths import Cost, declared_lengths, longest_taken
from .operations import Operation, Recording
from .rig import Rig


class Profile:
    def __init__(self, rig: Rig, convention: Convention, vocabulary: int | None, context: int | None) -> None:
        self.rig, self.convention = rig, convention
        self.example = torch.ones(convention.rows, convention.length, dtype=torch.long, device=rig.device)
        self.example[:, -1] = 0
        recording = self._record(self.example)
        self.operations = recording.operations
        self.table = token_table(recording)
        accepted = convention.classes if self.table is None else len(self.table)
        self.vocabulary = vocabulary or min(convention.classes, accepted)
        self.tolerance = self.coarsest(self.operations)
        self.is_quantized = any(re.search("_dynamic$|^quantized_", operation.name) for operation in self.operations)
        self.sizes = {size for operation in self.operations for output in operation.outputs for size in output.shape}
        self.weights = sum(weight.numel() for weight in rig.model.parameters())
        self.is_large = self.weights > guesses.LARGE_MODEL
        self.differentiable = not any(weight.is_inference() for weight in rig.model.parameters())
        self.random_in_eval = bool(difference(self._with_dropout(0), self._with_dropout(1), self.tolerance))
        self.states = self._last_states() if convention.last_only else None
        self._measure_context(context)

    @staticmethod
    def coarsest(operations: list[Operation]) -> float:
        """The tolerance of the least precise step, since a model may cast as it goes."""
        outputs = [output for operation in operations if operation.reads_input for output in operation.outputs]
        dtypes = {output.dtype for output in outputs if output.is_floating_point()} or {torch.float32}
        return max(map(guesses.tolerance_of, dtypes))

    @cached_property
    def special_ids(self) -> list[int]:
        """Ids that may be padding: 0, and any that the model singles out, as in `ids != pad`."""
        compared = [
            op.args[-1]
            for op in self.operations
            if op.name in ("eq", "ne", "gt") and op.reads_input and op.args[0].numel() == self.example.numel()
        ]
        padding = [module.padding_idx for module in self.rig.model.modules() if isinstance(module, nn.Embedding)]
        return sorted({id for id in (0, *compared, *padding) if type(id) is int and 0 <= id < self.vocabulary})

    @cached_property
    def plain_ids(self) -> Tensor:
        plain = [id for id in range(self.vocabulary) if id not in self.special_ids]
        return torch.tensor(plain if len(plain) > 1 else range(self.vocabulary), device="cpu")

    def predictions(self, ids: Tensor, states: bool) -> Tensor:
        """The logits or, if asked and there are none for earlier positions, the last hidden states that have those."""
        if not (states and self.states):
            return self.convention.logits(ids)
        from_the_end, order = self.states
        with Recording(ids, values=False) as recording:
            self.convention.logits(ids)
        with their_code():  # at this length it may run other operations
            found = recording.operations[from_the_end].outputs[0].permute(order)
            if found.shape[:2] != ids.shape:
                raise ValueError("the model crops its input")
        return found

    def _last_states(self) -> tuple[int, list[int]] | None:
        B, T = self.example.shape
        for operation in reversed(self.operations[-1].ancestors(lambda _: True)):
            shape = list(operation.outputs[0].shape)
            if len(shape) == 3 and {B, T} <= set(shape) and operation.outputs[0].is_floating_point():
                axes = [shape.index(B), shape.index(T)]
                return operation.index - len(self.operations), [*axes, 3 - sum(axes)]
        return None

    def _record(self, ids: Tensor) -> Recording:
        with self.rig.call(), Recording(ids, values=False) as recording:
            self.convention.logits(ids)
        return recording

    def _with_dropout(self, seed: int) -> Tensor:
        with self.rig.call(seed, dropout=True):
            return self.convention.logits(self.example)

    def _takes(self, length: int) -> bool:
        with suppress(Crash), self.rig.call():
            self.predictions(self.example.new_ones(self.fewest_rows, length), states=True)
            return True
        return False

    def _measure_context(self, given: int | None) -> None:
        T = self.convention.length
        self.fewest_rows = 1
        if not self._takes(T):  # squeeze() loses a batch of one
            self.fewest_rows = self.convention.rows
        once = twice = self._record(self.example[: self.fewest_rows]).operations
        if T <= 8 and self._takes(2 * T):
            twice = self._record(self.example[: self.fewest_rows].repeat(1, 2)).operations
        self.cost = Cost.of(self.weights, T, once, twice)

        self.declared = [given] if given else declared_lengths(self.rig.model)
        limit = given or max(T, self._worth_trying())
        self.context = longest_taken(self._takes, T, self.declared, limit)
        self.context_is_a_limit = self.context < limit - T or self.context in self.declared

    def _worth_trying(self) -> int:
        """The longest affordable length that the model hints at, by a setting or by the size of a table or mask."""
        embeddings = [module.weight for module in self.rig.model.modules() if isinstance(module, nn.Embedding)]
        tables = [max(t.shape, default=0) for t in (*embeddings, *self.rig.model.buffers()) if t is not self.table]
        seconds = min(10, 0.3 + 1e-7 * self.weights)
        hints = [
            size for size in (*self.declared, *tables) if self.cost(size) < (seconds + 1 if size <= 4096 else seconds)
        ]
        guess = next((size for size in (1040, 520, 260, 130, 65) if self.cost(size) < seconds / 2), 32)
        return max([guess, *(size for size in hints if size <= guesses.LONGEST_INPUT)])

    def __str__(self) -> str:
        context = "a context of" if self.context_is_a_limit else "lengths tried up to"
        caveat = " It is sequence-first: if you feed it (B, T), a layer lacks batch_first=True."
        summary = f"{self.convention}; {self.vocabulary:,} tokens; {context} {self.context:,}."
        return summary + caveat if self.convention.call.sequence_first else summary
