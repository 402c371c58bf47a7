"""`trace` on models that make naming hard, and the `trace` command."""

import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from rich.cells import cell_len
from torch import nn

import minillm
from minillm import DecoderLM, InputError, LMConfig, Seq2Seq, Seq2SeqConfig, Tokenizer
from minillm.cli import trace as command

from .zoo.built_wrong import SoftmaxByHand


def ones(*shape, device="cpu"):
    return torch.ones(shape, dtype=torch.long, device=device)


class Fused(nn.Module):
    """Every size is 4 or 16, and torch's fused kernel hides the mask and the weights."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 16)
        self.qkv = nn.Linear(16, 48)
        self.mix = nn.Linear(16, 16)
        self.head = nn.Linear(16, 16)

    def forward(self, ids):
        B, T = ids.shape
        x = self.table(ids)
        q, k, v = self.qkv(x).view(B, T, 3, 4, 4).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        shifted = x[:, 1:]  # noqa: F841
        return self.head(x + self.mix(y.reshape(B, T, 16)))


class Recurrent(nn.Module):
    """Sequence-first, with a hand-written loop over time after torch's own."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 3)
        self.lstm = nn.LSTM(3, 3, num_layers=3)

    def forward(self, ids):
        outputs, (state, _) = self.lstm(self.table(ids))
        return torch.stack([step.tanh() for step in outputs]), state


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 4, max_norm=0.1)  # rescales its own rows
        self.dropout = nn.Dropout().eval()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, fail=False):
        self.calls += 1
        self.remembered = torch.rand(1)
        x = self.table(ids)
        x.zero_()
        ids.zero_()
        if fail:
            raise KeyboardInterrupt
        return x


@pytest.mark.parametrize(("B", "T"), [(4, 4), (2, 16), (16, 2), (1, 4), (1, 1)])
def test_axes_keep_their_names_when_sizes_are_equal(B, T, device):
    model = DecoderLM(LMConfig(vocab_size=16, width=16, heads=4, layers=1, context=16, hidden=16)).to(device)

    traced = minillm.trace(model, ones(B, T, device=device), loss_labels=ones(B, T, device=device))

    assert traced.axes("blocks.0.attention.q") == ("B", "H", "T", "D")
    assert traced.axes("blocks.0.attention.mask") == ("T", "T")
    assert traced.axes("blocks.0.feed_forward.expand") == ("B", "T", "16")
    assert traced.axes("flat_logits") == ("B*T", "V")
    assert traced.axes("token_embedding.weight") == ("V", "E")
    assert traced.axes("position_embedding.weight") == ("16", "E")


@pytest.mark.parametrize("size", [1, 2])
def test_a_seq2seq_tells_source_from_target_and_embedding_from_hidden(size, device):
    model = Seq2Seq(Seq2SeqConfig(vocab_size=5, width=5, hidden=5, layers=size)).to(device)

    traced = minillm.trace(model, ones(size, size, device=device), ones(size, size, device=device))

    assert traced.axes("encoder.outputs") == ("B", "S", "H")
    assert traced.axes("encoder.state") == ("L", "B", "H")
    assert traced.axes("decoder.gru_input") == ("B", "T", "E+H")
    assert traced.axes("logits") == ("B", "T", "V")


def test_an_unmodified_model_is_named_beside_its_source(device):
    traced = minillm.trace(Fused().to(device), ones(4, 5, device=device))

    assert traced.axes("y") == ("B", "T", "H", "D")
    assert traced.axes("return") == ("B", "T", "V")
    assert traced.axes("shifted") == ("B", "4", "E")  # T - 1, which merely equals B, H and D
    assert any("B=4 T=5 E=16" in line and "x = self.table(ids)" in line for line in str(traced).splitlines())


def test_the_mask_and_weights_are_found_inside_a_fused_kernel(device):
    traced = minillm.trace(Fused().to(device), torch.arange(10, device=device).view(2, 5))

    (attention,) = traced.attention

    future = torch.arange(5, device=device) > torch.arange(5, device=device)[:, None]
    scores = traced["q"] @ traced["k"].mT / 2
    assert torch.equal(attention.mask, future.expand(2, 4, 5, 5))
    torch.testing.assert_close(attention.weights, scores.masked_fill(future, -torch.inf).softmax(-1))


def test_a_sequence_first_lstm_is_recognised_and_counted(device):
    traced = minillm.trace(Recurrent().to(device), ones(3, 3, device=device))

    assert traced.axes("ids") == ("T", "B")
    assert traced.axes("table") == ("T", "B", "E")
    assert traced.axes("return[0]") == ("T", "B", "H")
    assert traced.axes("state") == ("L", "B", "H")
    assert traced.flops == 3 * 9 * 2 * (4 * 3 * (3 + 3))  # layers, tokens, a multiply-add, four gates' weights


def test_a_model_that_takes_one_length_only_is_still_named():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Conv1d(4, 4, 1), nn.Flatten())

    traced = minillm.trace(model, ones(4, 4))

    assert [traced.axes(name) for name in "012"] == [("B", "T", "E"), ("B", "4", "E"), ("B", "16")]
    assert traced.flops == 2 * 4**4


def test_a_tensor_keeps_the_values_that_it_had_when_it_was_named():
    traced = minillm.trace(Restless(), ones(2, 3))

    assert traced["x"].all() and traced["ids"].all()


@pytest.mark.parametrize("fail", [False, True])
def test_all_is_left_as_it_was_even_after_an_interruption(fail):
    model, ids = Restless(), ones(2, 3)
    weights, seed, tracer = model.table.weight.clone(), torch.get_rng_state(), sys.gettrace()

    if fail:
        pytest.raises(KeyboardInterrupt, minillm.trace, model, ids, fail=True)
    else:
        minillm.trace(model, ids)

    assert model.training and not model.dropout.training
    assert model.calls == 0 and not hasattr(model, "remembered") and ids.all()
    assert torch.equal(model.table.weight, weights) and torch.equal(torch.get_rng_state(), seed)
    assert sys.gettrace() is tracer and torch.is_grad_enabled()
    assert torch.backends.mkldnn.enabled and torch.backends.cuda.flash_sdp_enabled()


def test_a_cache_that_is_passed_in_is_filled_once():
    model = DecoderLM(LMConfig(layers=1))
    cache = model.new_cache()

    minillm.trace(model, ones(1, 4), cache)

    assert cache[0].length == 4


def test_repeated_layers_are_folded_but_can_be_looked_up():
    traced = command.tutorial_trace("lm")

    assert "blocks.1 to blocks.2" in str(traced) and "blocks.2.attention" not in str(traced)
    assert traced["blocks.2.attention.q"].shape == (9, 4, 22, 4)
    assert traced.show("mask").count("attention.mask  T=22 T=22") == 3


def test_the_tracer_keeps_its_own_variables_out_of_the_trace():
    names = list(minillm.trace(nn.Embedding(4, 4), ones(2, 3), loss_labels=ones(2, 3)))

    assert names == ["input", "labels", "weight", "return", "flat_logits", "flat_labels", "loss"]


def test_long_and_wide_names_fit_80_columns():
    model = nn.Sequential(nn.Embedding(4, 4))
    model.add_module("很长的名字" * 9, nn.TransformerEncoderLayer(4, 2, 4, batch_first=True))

    assert max(map(cell_len, repr(minillm.trace(model, ones(2, 3))).splitlines())) <= 80


def run(target, prompt=None, values=None, plot=None):
    command.run(Namespace(target=str(target), prompt=prompt, values=values, plot=plot))


@pytest.fixture
def checkpoint(tmp_path):
    model = DecoderLM(LMConfig(vocab_size=5, heads=2, layers=1, context=6))
    minillm.save(tmp_path / "lm.pt", model, Tokenizer("12$ \n", specials=False))
    return tmp_path / "lm.pt"


def test_the_command_traces_a_prompt(checkpoint, capsys):
    run(checkpoint, prompt="２$1", values=["ids"])

    assert capsys.readouterr().out.endswith("ids  B=1 T=3\ntensor([[1, 2, 0]])\n")


def test_the_command_traces_a_file(capsys):
    run(f"{__file__}:Fused")

    assert "forward in test_trace.py" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"values": ["logit"]}, "closest: logits"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "1" * 7}, "context of 6"),
        ({"target": "lm", "prompt": "1"}, "needs a checkpoint"),
        ({"target": "lmm"}, "no such file"),
        ({"target": "seq2seq", "plot": Path("never.png")}, "computes none"),
    ],
)
def test_the_command_refuses_before_it_prints(arguments, cause, checkpoint, capsys):
    if "plot" in arguments:
        pytest.importorskip("matplotlib")
    with pytest.raises(InputError, match=cause):
        run(**{"target": checkpoint} | arguments)

    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_the_plot_is_a_png_whatever_the_prompt(checkpoint, tmp_path):
    pytest.importorskip("matplotlib")

    run(checkpoint, prompt="$1 \n$", plot=tmp_path / "heads.png")

    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")


def test_axes_are_followed_through_rotary_positions():
    model = minillm.DecoderLM(minillm.LMConfig(positions="rotary"))
    traced = minillm.trace(model, torch.ones(4, 4, dtype=torch.long))
    assert traced.axes("blocks.0.attention.q") == ("B", "H", "T", "D")


def test_the_key_and_value_heads_of_grouped_attention_have_a_name():
    class Grouped(nn.Module):
        def forward(self, x):
            q, k = (x[..., :width].unflatten(-1, (-1, 4)).transpose(1, 2) for width in (24, 8))
            return F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    traced = minillm.trace(Grouped(), torch.randn(3, 7, 24))

    assert [traced.shape("q"), traced.shape("k")] == ["B=3 H=6 T=7 D=4", "B=3 K=2 T=7 D=4"]


def test_a_softmax_that_is_written_by_hand_is_attention_too():
    [attention] = minillm.trace(SoftmaxByHand(), ones(2, 5)).attention

    assert attention.weights.shape == (2, 3, 5, 5)
    assert attention.mask[0, 0].equal(torch.ones(5, 5).triu(1).bool())


def test_a_mask_is_shown_so_that_its_triangle_is_seen():
    shown = minillm.trace(DecoderLM(LMConfig(layers=1)), ones(1, 3)).show("mask")

    assert shown.splitlines()[1:] == ["# is -inf, . is 0", ". # #", ". . #", ". . ."]
