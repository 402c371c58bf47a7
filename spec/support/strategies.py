"""What the properties are tried on.

Sizes are drawn one by one. Unequal sizes expose swapped axes, which the tutorials' 4 heads of 4 and 128 beside 128
would hide; equal sizes expose silent broadcasting.
"""

import torch
from hypothesis import strategies as st

from minillm import DecoderLM, LMConfig, Seq2Seq, Seq2SeqConfig

sizes = st.integers(1, 5)
lengths = st.integers(2, 8)  # fit the context of any drawn model
seeds = st.integers(0, 1000)

# For planted weights, each size must tell its axis from the others: a head has 5 or 7 features, and no count does.
head_counts, head_sizes = st.integers(1, 3), st.sampled_from([5, 7])
lm_sizes = st.builds(
    lambda V, H, D, L, P: (V, H * D, H, L, P),
    V=st.sampled_from([11, 13]), H=head_counts, D=head_sizes, L=st.integers(1, 3), P=st.sampled_from([8, 9]),
)  # fmt: skip
gru_widths = st.sampled_from([5, 10, 15])

texts = st.text("0123456789+=", max_size=7)
operands = st.integers(0, 9) | st.integers(0, 999)
sum_lists = st.lists(st.builds(lambda a, b: (f"{a}+{b}", str(a + b)), operands, operands), min_size=1, max_size=8)


@st.composite
def lm_configs(draw, **fixed):
    heads = draw(st.integers(1, 4))
    drawn = {
        "vocab_size": draw(st.integers(5, 20)),
        "width": heads * draw(st.sampled_from([4, 6])),
        "heads": heads,
        "layers": draw(st.integers(1, 3)),
        "context": draw(st.integers(8, 12)),
        "norm": draw(st.sampled_from(["post", "pre"])),
        "positions": draw(st.sampled_from(["learned", "rotary"])),
    }
    return LMConfig(**drawn | fixed)


@st.composite
def seq2seq_configs(draw, **fixed):
    drawn = {
        "vocab_size": draw(st.integers(5, 9)),
        "width": draw(st.integers(2, 8)),
        "hidden": draw(st.integers(2, 8)),
        "layers": draw(st.integers(1, 3)),
        "peek": draw(st.booleans()),
        "target_length": draw(st.integers(2, 6)),
    }
    return Seq2SeqConfig(**drawn | fixed)


def fresh(config, device):
    """The model as it is born."""
    return (DecoderLM if isinstance(config, LMConfig) else Seq2Seq)(config).to(device)


@torch.no_grad()
def scrambled(config, device):
    """The model in evaluation mode, with every weight random. Small or zero initial weights would hide bugs."""
    model = fresh(config, "cpu")
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.normal_(std=1.3 * weight.size(1) ** -0.5)
        else:
            weight += 0.2 * torch.randn_like(weight)
    return model.to(device).eval()


def random_ids(model, B, T):
    return torch.randint(model.config.vocab_size, (B, T)).to(next(model.parameters()).device)


def random_inputs(model, B, T):
    """Arguments for either model: the ids, or the source and the previous tokens."""
    return [random_ids(model, B, T) for _ in range(1 if isinstance(model, DecoderLM) else 2)]


def random_floats(*shape, device):
    return torch.randn(shape).to(device)


def has_float64(device):
    """Apple's GPU has none."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True
