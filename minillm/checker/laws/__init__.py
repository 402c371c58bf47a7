"""What every causal language model must do, whoever wrote it.

`model` hides the calling convention: `model.logits(ids)` always takes (B, T) and gives (B, T, V). `model.set` chooses
the mode, and can shake the weights with noise, because initial zeros hide most faults. A law returns what it saw hold,
or raises Broken, Doubtful (a warning) or NotChecked (it could not have failed).
"""

# isort: off
from . import flow, outputs, weights, structure, places, training, generation  # in the order of the report
from . import steps, teaching, feeding, data, decoding, records  # those of a script
from ..law import LAWS, STEP_LAWS

__all__ = [
    "LAWS", "STEP_LAWS", "flow", "outputs", "weights", "structure", "places", "training", "generation",
    "steps", "teaching", "feeding", "data", "decoding", "records",
]  # fmt: skip
