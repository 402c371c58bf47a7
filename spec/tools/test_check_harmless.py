"""Whatever a model does and whatever goes wrong, `check` hands it back as it came, on a device that still works."""

import random
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import minillm

from .zoo import E, Tiny, V, odd, text


class Frozen(OrderedDict):
    """Like transformers' outputs, it refuses the usual ways of changing a dict."""

    def update(self, *_):
        raise RuntimeError("cannot update")

    clear = copy = update


@dataclass(slots=True)
class Tally:
    calls: int = 0


class Restless(Tiny):
    """Changes all that it can at each call, and is interrupted at the last one."""

    calls_left = 10**9

    def build(self):
        self.batch_norm, self.seen, self.generator = nn.BatchNorm1d(E), [], torch.Generator()
        self.output_so_far, self.lengths, self.log, self.tally = Frozen(first=1), set(), [0] * 20_000, Tally()

    def feed(self, x):
        type(self).calls_left -= 1
        if self.calls_left == 0:
            raise KeyboardInterrupt
        self.seen.append(random.random() + torch.rand(()) + torch.rand((), generator=self.generator))
        self.latest = self.output_so_far[len(self.seen)] = x
        self.lengths.add(self.tally.calls)
        self.log.append(1)
        self.tally.calls += 1
        self.head.bias.data += 1
        self.register_forward_hook(lambda *_: None)
        return self.batch_norm(self.layer(x).mT).mT


def everything_about(model):
    return {
        "tensors": {name: (value.dtype, value.tolist()) for name, value in model.state_dict().items()},
        "gradients": [None if weight.grad is None else weight.grad.tolist() for weight in model.parameters()],
        "storage": [(id(weight), weight.data_ptr()) for weight in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "attributes": (sorted(vars(model)), len(model.seen), id(model.latest), len(model._forward_hooks)),
        "collections": (list(model.output_so_far), set(model.lengths), len(model.log), model.tally.calls),
        "random": (random.getstate(), torch.get_rng_state().tolist(), model.generator.get_state().tolist()),
        "settings": (torch.get_default_dtype(), torch.is_grad_enabled()),
    }


@pytest.mark.parametrize("calls", [2, 60, 10**9], ids=["interrupted early", "interrupted later", "finished"])
def test_the_model_comes_back_as_it_was(calls, device, monkeypatch):
    model = Restless().to(device)
    model.norm.eval()
    ids = text().to(device)
    model(ids).sum().backward()
    model.head.bias.grad = None
    pending = model(ids).sum()
    before = everything_about(model)
    monkeypatch.setattr(Restless, "calls_left", calls)

    try:
        minillm.check(model)
    except KeyboardInterrupt:
        assert Restless.calls_left == 0
    else:
        assert calls == 10**9

    assert everything_about(model) == before
    pending.backward()  # autograd would refuse, had it seen a weight change


def test_numpy_arrays_come_back_too():
    numpy = pytest.importorskip("numpy")
    model = Tiny()
    model.counts, model.dice = numpy.zeros(20_000), numpy.random.default_rng(0)

    with minillm.examine(model):
        model.counts += model.dice.random()

    assert not model.counts.any()
    assert model.dice.random() == numpy.random.default_rng(0).random()


def test_the_original_weights_are_never_the_ones_that_change(device):
    model = Tiny().to(device)
    memory, values = model.head.weight.detach(), model.head.weight.detach().clone()

    with minillm.examine(model, shaken=True):
        assert not model.head.weight.equal(values)
        assert memory.equal(values)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_attribute_that_will_not_be_put_back_holds_up_nothing_else(error):
    class Stubborn(torch.Generator):
        armed = False

        def set_state(self, state):
            if self.armed:
                self.armed = False
                raise error

    model = Tiny()
    model.stubborn, model.later = Stubborn(), [[]]
    values = model.head.weight.detach().clone()

    try:
        with minillm.examine(model, shaken=True):
            model.stubborn.armed = True
            model.later[0].append(1)
    except KeyboardInterrupt:
        assert error is KeyboardInterrupt

    assert model.head.weight.equal(values) and model.later == [[]]


class IndexesItsPositions(Tiny):
    def embed(self, ids):
        return self.embedding(ids) + self.positions.weight[torch.arange(ids.size(1), device=ids.device)]


class LossByGather(odd.FixedLength):
    def forward(self, ids, targets=None):
        logits = self.logits(ids)
        return logits if targets is None else (logits, -logits.log_softmax(-1).gather(-1, targets[..., None]).mean())


class ShortAndLeaky(Tiny):
    context = 6

    def weigh(self, scores):
        return scores.softmax(-1)


@pytest.mark.parametrize("build", [IndexesItsPositions, LossByGather, ShortAndLeaky])
def test_probing_past_a_tables_end_leaves_the_device_working(build, device):
    model = build().to(device)

    assert minillm.check(model).ok == (build is not ShortAndLeaky)
    assert model.head.weight.isfinite().all()


BAD_INDICES = {
    "indexing": lambda x, bad: x[bad],
    "writing": lambda x, bad: x.index_put_((bad,), x[:1].clone()),
    "embedding": lambda x, bad: F.embedding(-bad, x),
    "scatter": lambda x, bad: x.scatter(0, bad[None], 1),
    "take": lambda x, bad: x.take(bad * V),
    "cross-entropy": lambda x, bad: F.cross_entropy(x[:1], bad),
    "sampling": lambda x, bad: (x * torch.nan).multinomial(1),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("operation", BAD_INDICES)
def test_a_bad_index_raises_before_it_reaches_the_device(operation, mode, device):
    with minillm.examine(Tiny().to(device)) as run, run.rig.call(), mode():
        x, bad = torch.ones(V, V, device=device), torch.tensor([V], device=device)
        with pytest.raises((IndexError, RuntimeError)) as error:
            BAD_INDICES[operation](x, bad)

    assert "device-side" not in str(error.value)
    assert x.sum() == V * V
