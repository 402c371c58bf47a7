"""One training loop and one evaluation, for both models and any number of processes."""

from .evaluation import evaluate
from .loop import Progress, backpropagate, train, training_steps

__all__ = ["Progress", "backpropagate", "evaluate", "train", "training_steps"]
