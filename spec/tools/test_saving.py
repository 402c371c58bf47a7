"""`save` gives back the same model, or refuses."""

from pathlib import Path

import pytest
import torch
from torch import nn

from minillm import DecoderLM, InputError, LMConfig, load, save
from minillm.lm import Block

CONFIG = LMConfig(vocab_size=7, layers=2)


class Doubled(DecoderLM):
    def forward(self, ids):
        return 2 * super().forward(ids) if ids.size(1) > 9 else super().forward(ids)


CHANGES = {
    "a new output layer": lambda model: setattr(model, "head", nn.Linear(16, 7)),
    "an equal but untied one": lambda model: setattr(model.head, "weight", nn.Parameter(model.head.weight.clone())),
    "a block more": lambda model: model.blocks.append(Block(CONFIG)),
    "a block fewer": lambda model: model.blocks.pop(1),
    "one block twice": lambda model: model.blocks.__setitem__(1, model.blocks[0]),
    "another number of heads": lambda model: setattr(model.blocks[0].attention, "heads", 2),
    "another rate of dropout": lambda model: setattr(model.blocks[0].dropout, "p", 0.5),
    "another last norm": lambda model: setattr(model, "final_norm", nn.Tanh()),
    "a subclass's forward": lambda model: setattr(model, "__class__", Doubled),
    "a hook": lambda model: model.head.register_forward_hook(lambda _, __, logits: logits + 1),
    "mixed precisions": lambda model: model.blocks[1].double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_its_config_no_longer_describes_is_refused_and_the_old_file_stays(change, folder):
    model = DecoderLM(CONFIG)
    save("m.pt", model, None)
    before = Path("m.pt").read_bytes()
    CHANGES[change](model)

    with pytest.raises(InputError, match="would not load as it is"):
        save("m.pt", model, None)
    assert Path("m.pt").read_bytes() == before


def test_a_wrapper_that_does_something_is_refused(folder):
    with pytest.raises(InputError, match="not a Sequential"):
        save("m.pt", nn.Sequential(DecoderLM(CONFIG), nn.Softmax(-1)), None)


def test_changes_that_leave_it_the_same_model_are_no_obstacle(folder, device):
    class Named(DecoderLM):
        def name(self):
            return "mine"

    model, ids = Named(CONFIG).to(device).requires_grad_(False), torch.tensor([[1, 2, 3]], device=device)
    model.epoch = 3
    model.head.register_forward_hook(lambda *_: None)

    save("m.pt", model, None)

    assert model.training
    assert load("m.pt", device)[0](ids).equal(model.eval()(ids))
