"""Loss and accuracy, kept as counts so that batches of any size add up."""

from dataclasses import astuple, dataclass

import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # a label that carries no loss


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, summed over the labels that are not ignored."""
    flat_logits = logits.flatten(0, 1)  # (B * T, V)
    flat_labels = labels.flatten()  # (B * T,)
    return F.cross_entropy(flat_logits, flat_labels, ignore_index=IGNORE, reduction="sum")


def count_labels(labels: Tensor) -> int:
    return int((labels != IGNORE).sum())


@dataclass(frozen=True)
class Score:
    loss_sum: float = 0.0
    labels: int = 0
    correct_tokens: int = 0
    tokens: int = 0
    correct_sequences: int = 0
    exact_sequences: int = 0
    sequences: int = 0

    def __add__(self, other: Score) -> Score:
        return Score(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def loss(self) -> float:
        return _share(self.loss_sum, self.labels)

    @property
    def token_accuracy(self) -> float:
        return _share(self.correct_tokens, self.tokens)

    @property
    def sequence_accuracy(self) -> float:
        """The peek tutorial's measure. It looks only where the answer has tokens, so it accepts 2777 for 2."""
        return _share(self.correct_sequences, self.sequences)

    @property
    def exact_match(self) -> float:
        """The answer is right and stops in the right place."""
        return _share(self.exact_sequences, self.sequences)


def score_predictions(predicted: Tensor, labels: Tensor, pad_id: int = IGNORE) -> Score:
    """Compares (B, T) predictions with labels. Accuracy skips padding; exact match skips only ignored labels."""
    right, ignored = predicted == labels, labels == IGNORE
    padding = ignored | (labels == pad_id)
    return Score(
        correct_tokens=int((right & ~padding).sum()),
        tokens=int((~padding).sum()),
        correct_sequences=int((right | padding).all(dim=1).sum()),
        exact_sequences=int((right | ignored).all(dim=1).sum()),
        sequences=len(labels),
    )


def _share(part: float, whole: int) -> float:
    return part / whole if whole else 0.0
