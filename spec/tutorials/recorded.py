"""What the tutorials' own code returned. The note at the top of recorded.json says how it was run."""

import json
from pathlib import Path

import torch

from ..support.strategies import fresh

_RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text(encoding="utf-8"))
DECODER, PEEK = _RECORDED["decoder"], _RECORDED["peek"]


def with_recorded_weights(config, record, device):
    model = fresh(config, device).eval()
    model.load_state_dict({name: torch.tensor(weight) for name, weight in record["weights"].items()})
    return model
