"""Generation's fast step is replayed from `forward`: it gives that one's logits, or stands aside."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import minillm
from minillm import LMConfig
from minillm.fast.generation import replayed
from minillm.model import decoding, lm
from minillm.model.backends import attention_backend

from ..support.drawing import given
from ..support.strategies import lm_configs, scrambled

pytest.importorskip("numba")
WIDE = LMConfig(vocab_size=203, width=76, heads=2, layers=2, context=70, hidden=131, positions="rotary")


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr("minillm.fast.generation.suits_processor", lambda: True)


def stand_in(model, *sizes):
    quick = replayed(model, *sizes)
    assert quick is not model
    return quick


@given(config=lm_configs(), B=st.sampled_from([1, 2, 3, 33]), share=st.floats(0, 1))
@example(config=WIDE, B=1, share=0)
@example(config=WIDE, B=3, share=0.5)
@example(config=WIDE, B=33, share=0.9)
@example(config=LMConfig(vocab_size=1, width=1, heads=1, context=2), B=1, share=0)
@example(config=LMConfig(width=320, layers=1, context=34, norm="pre"), B=5, share=0.5)
def test_a_prompt_and_each_later_step_give_the_logits_of_forward(config, B, share):
    model, ids = scrambled(config, "cpu").eval(), torch.randint(config.vocab_size, (B, config.context))
    prompt = max(1, round(share * config.context))
    with torch.no_grad():
        quick = stand_in(model, B, prompt, config.context)
        cache, chunks = quick.new_cache(), ids.split([prompt] + [1] * (config.context - prompt), dim=1)

        by_steps = torch.cat([quick(chunk, cache).clone() for chunk in chunks], dim=1)
        at_once = stand_in(model, B, config.context)(ids)

        should_be = model.double()(ids).float()
    assert_close(by_steps, should_be[:, prompt - 1 :], atol=1e-3, rtol=1e-3)
    assert_close(at_once, should_be, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_k": 9, "top_p": 0.9}])
@pytest.mark.parametrize("prompt, new", [(1, 0), (1, 1), (3, 90), (70, 2), (75, 3)])
def test_it_writes_the_textbooks_tokens_also_past_the_context(prompt, new, options):
    model, ids, texts = scrambled(WIDE, "cpu"), torch.randint(203, (prompt, 2), dtype=torch.int32).T, []
    for generate in (minillm.generate, decoding.generate):
        torch.manual_seed(0)
        texts.append(generate(model, ids, new, **options))

    assert_close(*texts)


def test_forward_runs_once_however_many_tokens_are_written(monkeypatch):
    calls, forward = [], lm.Block.forward
    monkeypatch.setattr(lm.Block, "forward", lambda *args: calls.append(1) or forward(*args))

    minillm.generate(minillm.DecoderLM(LMConfig(layers=1)), torch.tensor([[1]]), 60)

    assert len(calls) == 1


LATER = {
    "new values": lambda model: [weight.data.normal_() for weight in model.parameters()],
    "new memory": lambda model: setattr(model.head.weight, "data", torch.randn(50, 16)),
    "another layer": lambda model: setattr(model.blocks[0].attention, "query", nn.Linear(16, 16)),
    "another setting": lambda model: setattr(model.blocks[0].attention, "heads", 1),
    "a block fewer": lambda model: model.blocks.pop(0),
    "a hook": lambda model: model.head.register_forward_hook(lambda _, __, logits: -logits),
}


@pytest.mark.parametrize("change", LATER)
def test_a_change_between_two_calls_is_seen(change):
    torch.manual_seed(0)
    model, ids = scrambled(LMConfig(vocab_size=50, layers=2), "cpu"), torch.randint(50, (9, 3))
    before = minillm.generate(model, ids, 20)

    LATER[change](model)

    assert not before.equal(should_be := decoding.generate(model, ids, 20))
    assert_close(minillm.generate(model, ids, 20), should_be)


FORWARDS = {
    "another order": (True, lambda self, x: self.output(self.expand(x.relu()).relu()) + x),
    "an unknown function": (False, lambda self, x: self.output(self.expand(x).tanh())),
    "a change in place": (False, lambda self, x: self.output(self.expand(x).relu_())),
    "a weight that is worked out": (False, lambda self, x: x + self.output.bias.exp().expand_as(x).contiguous()),
    "a number": (False, lambda self, x: self.output(self.expand(x)) * 2),
    "a copy": (False, lambda self, x: self.output(self.expand(x.to(torch.half).to(torch.float)))),
    "a look at the values": (False, lambda self, x: x if x.sum() > 0 else -x),
    "another argument": (False, lambda self, x: torch.add(x, other=x, alpha=2)),
}


@pytest.mark.parametrize("change", FORWARDS)
def test_a_changed_forward_is_followed_or_else_run_as_usual(change, monkeypatch):
    is_followed, forward = FORWARDS[change]
    monkeypatch.setattr(lm.FeedForward, "forward", forward)
    model, ids = scrambled(WIDE, "cpu").eval(), torch.randint(203, (2, 9))

    with torch.no_grad():
        quick = replayed(model, 2, 9)

        assert (quick is not model) == is_followed
        assert_close(quick(ids), model(ids), atol=1e-3, rtol=1e-3)


CHANGES = {
    "float64": lambda model: model.double(),
    "a transposed weight": lambda model: setattr(model.head, "weight", nn.Parameter(torch.randn(76, 203).T)),
    "more logits than rows in the table": lambda model: setattr(model, "head", nn.Linear(76, 204)),
    "a norm without a bias": lambda model: setattr(model, "final_norm", nn.LayerNorm(76, bias=False)),
    "a table that renormalises": lambda model: setattr(model.token_embedding, "max_norm", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_and_layers_that_it_cannot_read_run_as_usual(change):
    model = minillm.DecoderLM(WIDE).eval()
    CHANGES[change](model)

    with torch.no_grad():
        assert replayed(model, 1, 5) is model


def test_a_chosen_back_end_is_respected():
    model = minillm.DecoderLM(WIDE).eval()

    with attention_backend("formula"), torch.no_grad():
        assert replayed(model, 1, 5) is model


def test_generation_still_calls_hooks_and_the_readers_own_layers():
    calls = []

    class Spy(nn.Linear):
        def forward(self, x):
            calls.append("layer")
            return super().forward(x)

    with_a_layer, with_a_hook = minillm.DecoderLM(LMConfig()), minillm.DecoderLM(LMConfig())
    with_a_layer.blocks[0].attention.query = Spy(16, 16)
    with_a_hook.blocks[1].feed_forward.expand.register_forward_hook(lambda *_: calls.append("hook"))

    for model in (with_a_layer, with_a_hook):
        minillm.generate(model, torch.tensor([[1]]), 2)

    assert calls == ["layer", "layer", "hook", "hook"]


def test_a_nan_reaches_the_rows_that_read_it_and_no_other():
    model, ids = minillm.DecoderLM(WIDE).eval(), torch.tensor([[1, 2, 3], [1, 0, 3]])
    model.head = nn.Linear(76, 203)
    with torch.no_grad():
        model.token_embedding.weight[0, 5] = math.nan
        quick = stand_in(model, 2, 2, 3)
        cache = quick.new_cache()

        quick(ids[:, :2], cache)

        assert quick(ids[:, 2:], cache).isnan().sum(dim=(1, 2)).tolist() == [0, 203]


def test_neither_the_number_of_threads_nor_other_callers_change_a_bit():
    model, ids, threads = scrambled(WIDE, "cpu").eval(), torch.randint(203, (5, 70)), torch.get_num_threads()

    def logits(count):
        torch.set_num_threads(count)
        with torch.no_grad():
            return stand_in(model, 5, 70)(ids)

    try:
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(logits, [1, 2, 7]))
    finally:
        torch.set_num_threads(threads)

    assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)
