"""The decoder-only language model, from its parts to the whole.

Axes: B batch, T length, E width, H heads, D = E / H, V vocabulary, L layers, P positions.
`w(E, E)` is a weight of that shape: support/planting.py puts the same into a module, however that is written.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from hypothesis import example
from hypothesis import strategies as st

from minillm import LMConfig
from minillm.model.backends import attention_backend
from minillm.model.lm import Block

from . import parts
from .support.drawing import given
from .support.expect import assert_close, assert_differs, assert_equal, assert_weight_count
from .support.ledger import claim
from .support.oracles import torch_block
from .support.planting import WITH_NORMS, Planted, assert_computes, assert_learns_like
from .support.strategies import (
    fresh,
    head_counts,
    head_sizes,
    lengths,
    lm_configs,
    lm_sizes,
    random_floats,
    random_ids,
    scrambled,
    sizes,
)  # fmt: skip
from .test_04_attention import self_attention_by_formula


def feed_forward_by_formula(w, x, activation=torch.relu):
    hidden = activation(x @ w(4 * w.E, w.E).T + w(4 * w.E))
    return hidden @ w(w.E, 4 * w.E).T + w(w.E)


def norm_by_formula(w, x, epsilon=1e-5):
    centred, gain, shift = x - x.mean(dim=-1, keepdim=True), w(w.E) + w.gain_offset, w(w.E)
    return gain * centred / (centred.square().mean(dim=-1, keepdim=True) + epsilon).sqrt() + shift


def block_by_formula(w, x, dropout=(1, 1), norm=norm_by_formula):
    """`dropout` holds the factors for the two sublayers' outputs."""
    x = norm(w, x + dropout[0] * self_attention_by_formula(w, x))
    return norm(w, x + dropout[1] * feed_forward_by_formula(w, x))


def logits_by_formula(w, ids):
    tokens, positions = w(w.V, w.E), w(w.P, w.E)
    x = tokens[ids] + positions[: ids.size(1)]
    for _ in range(w.L):
        x = block_by_formula(w, x)
    return x @ tokens.T + w(w.V)


@claim("ffn.four-times")
@given(E=st.integers(2, 9))
@example(E=16).via("the decoder tutorial: [64, 16] and [16, 64]")
def test_the_feed_forward_network_is_four_times_wider_inside_and_has_biases(E):
    """It holds two thirds of a block's weights."""
    assert_weight_count(parts.FeedForward(E), (E * 4 * E + 4 * E) + (4 * E * E + E))


@claim("ffn.chosen-width")
@given(config=lm_configs(), hidden=sizes)
def test_a_config_may_choose_another_width_for_it(config, hidden):
    """torch stores each matrix as (out, in)."""
    network = Block(replace(config, hidden=hidden)).feed_forward

    assert (network.expand.weight.shape, network.output.weight.shape) == (
        (hidden, config.width),
        (config.width, hidden),
    )


@claim("ffn.linear-relu-linear")
@given(E=head_sizes, B=sizes, T=sizes)
def test_the_feed_forward_network_is_linear_relu_linear_at_each_position_alone(E, B, T, device):
    """Attention moves information between positions; this works on it in place. Without ReLU it would be one matrix."""
    w, x = Planted(E), 3 * random_floats(B, T, E, device=device)

    assert_computes(parts.FeedForward(E).to(device).eval(), feed_forward_by_formula, w, x)


@claim("ffn.learns")
def test_both_of_its_layers_are_used_and_learn(device):
    """A layer that is made inside `forward`, or kept in a plain list, runs but is never trained."""
    w, x = Planted(E=5), random_floats(2, 3, 5, device=device)

    assert_learns_like(parts.FeedForward(5).to(device), feed_forward_by_formula, w, x)


@claim("block.weights")
@given(H=head_counts, D=head_sizes)
@example(H=4, D=4).via("the decoder tutorial: 3,216 parameters")
def test_a_block_holds_attention_a_feed_forward_network_and_two_norms(H, D):
    """Each norm has a gain and a shift of its own."""
    E = H * D

    assert_weight_count(parts.Block(E, H, 0.1), 4 * E * E + (8 * E * E + 5 * E) + 2 * 2 * E)


@claim("block.two-residual-sublayers")
@given(H=head_counts, D=head_sizes, B=sizes, T=sizes)
def test_a_block_is_attention_then_feed_forward_each_with_a_residual_sum_and_a_norm(H, D, B, T, device):
    """Each sublayer adds a correction to what is already there, so gradients have a short way back to the input."""
    w, x = Planted(H * D, H), random_floats(B, T, H * D, device=device)

    assert_computes(parts.Block(H * D, H, 0.0).to(device).eval(), block_by_formula, w, x, within=WITH_NORMS)


@claim("block.learns")
def test_every_part_of_a_block_is_used_and_learns(device):
    """With one norm applied twice, the other never learns, and the loss still falls."""
    w, x = Planted(E=10, H=2), random_floats(2, 3, 10, device=device)

    assert_learns_like(parts.Block(10, 2, 0.0).to(device), block_by_formula, w, x)


@claim("norm.epsilon")
def test_a_norm_adds_its_epsilon_to_the_variance_under_the_root(device):
    """That shows only when a token's features are nearly equal. Without it, equal ones give NaN."""
    w, x = Planted(E=5), torch.tensor([1, 1e-3, 1e-5, 0]).view(4, 1, 1) * torch.randn(1, 1, 5)
    block = parts.Block(5, 1, 0.0).to(device).eval()
    w = assert_computes(block, block_by_formula, w, x[:1].to(device), within=WITH_NORMS)

    saw = block(x.to(device))

    usual = [block_by_formula(w, x.double(), norm=partial(norm_by_formula, epsilon=0.1**n)) for n in range(5, 13)]
    assert_close(saw, min(usual, key=lambda y: (y - saw.cpu()).abs().sum()), within=WITH_NORMS)


@claim("norm.formula")
@given(size=st.floats(1e-3, 1e3), dtype=st.sampled_from([torch.float32, torch.float16]))
@example(size=1.0, dtype=torch.float32).via("dividing by n - 1 would give 0.707")
@example(size=1e-3, dtype=torch.float32).via("epsilon outside the root would give 0.990, not 0.302")
@example(size=300.0, dtype=torch.float16).via("300 squared is too large for float16")
def test_layer_norm_divides_by_the_root_of_the_variance_plus_epsilon(size, dtype, device):
    """Hand-written versions go wrong in ways that wide layers and ordinary values hide."""
    norm = Block(LMConfig(width=2, heads=1)).to(device, dtype).attention_norm
    scaled = size / math.sqrt(size**2 + 1e-5)

    assert_close(norm(torch.tensor([size, -size], dtype=dtype, device=device)), [scaled, -scaled], within=2e-3)


@claim("block.dropout")
def test_only_in_training_dropout_zeroes_features_of_what_each_sublayer_adds(device):
    """What is kept grows by 1 / (1 - p), so the average stays, and evaluation needs no dropout at all."""
    p, w, x = 0.3, Planted(E=5), random_floats(1, 1, 5, device=device)
    block = parts.Block(5, 1, p).to(device)
    w = assert_computes(block.eval(), block_by_formula, w, x.repeat(50, 1, 1), within=WITH_NORMS)
    dropped = torch.tensor(list(product([0.0, 1.0], repeat=10)))  # every choice among 5 + 5 features
    factors = ((1 - dropped) / (1 - p)).view(-1, 2, 1, 5).unbind(dim=1)
    possible = block_by_formula(w, x.cpu().double(), factors)[:, 0]

    saw = block.train()(x.repeat(4000, 1, 1))[:, 0].cpu()

    choices = torch.cdist(saw.double(), possible).argmin(dim=1)
    assert_close(saw, possible[choices], within=0.01, of="training, next to the nearest that dropout can give")
    dropped = dropped[choices]
    assert_close(dropped.view(-1, 2, 5).mean(dim=(0, 2)), [p, p], within=0.02, of="the share that each sublayer drops")
    assert_close(dropped.T.corrcoef(), torch.eye(10), within=0.1, of="the correlation between dropped features")


@claim("block.either-norm")
@given(config=lm_configs(positions="learned"), B=sizes, T=lengths)
@example(config=LMConfig(), B=9, T=22).via("the decoder tutorial's sizes")
@example(config=LMConfig(norm="pre"), B=2, T=3)
def test_post_norm_normalises_each_sum_and_pre_norm_each_sublayers_input(config, B, T, device):
    """Pre-norm leaves the way back to the input clear of norms too. torch's own layer agrees on both."""
    block, E = scrambled(config, device).blocks[0], config.width
    x = random_floats(B, T, E, device=device)

    if config.norm == "post":
        middle = block.attention_norm(x + block.attention(x))
        should_be = block.feed_forward_norm(middle + block.feed_forward(middle))
    else:
        middle = x + block.attention(block.attention_norm(x))
        should_be = middle + block.feed_forward(block.feed_forward_norm(middle))

    assert_close(block(x), should_be)
    assert_close(block(x), torch_block(block, x, config.heads, config.norm))


@claim("block.dropout-either-norm")
@given(config=lm_configs(dropout=0.5), silent=st.sampled_from(["attention", "feed_forward"]))
@example(config=LMConfig(), silent="attention").via("the decoder tutorial's rate of 0.1")
@example(config=LMConfig(), silent="feed_forward")
def test_with_either_norm_dropout_acts_on_each_sublayer_and_only_in_training(config, silent, device):
    """With one sublayer silenced, any noise comes from the other. Nothing is reseeded between the calls."""
    block = scrambled(config, device).blocks[0]
    for weight in getattr(block, silent).parameters():
        weight.detach().zero_()
    x = random_floats(2, 8, config.width, device=device)

    assert_equal(block.eval()(x), block(x))
    assert_differs(block.train()(x), block(x))
    assert block.dropout.p == config.dropout


@claim("embed.tables")
@given(dimensions=lm_sizes)
@example(dimensions=(1000, 16, 4, 3, 50)).via("the decoder tutorial: 27,448 parameters")
def test_the_model_holds_two_tables_its_blocks_and_the_output_layers_bias(dimensions):
    """Tokens and positions each have a learned vector. One block used twice, or blocks in a plain list, count less."""
    V, E, H, L, P = dimensions

    assert_weight_count(parts.DecoderLM(V, E, H, L, P, 0.1), V * E + P * E + L * (12 * E * E + 9 * E) + V)


@claim("embed.position-ids", "embed.sum", "stack.extra-arguments")
@given(dimensions=lm_sizes, B=sizes, T=st.integers(1, 8))
def test_the_sum_of_a_token_and_its_position_goes_through_each_block_in_turn(dimensions, B, T, device):
    """Attention treats its keys as a bag. Adding a learned vector for 0, 1, 2, ... is how it gets to know the order."""
    V, E, H, L, P = dimensions
    w, ids = Planted(E, H, V, P, L), torch.randint(V, (B, T)).to(device)

    assert_computes(parts.DecoderLM(V, E, H, L, P, 0.0).to(device).eval(), logits_by_formula, w, ids, within=WITH_NORMS)


@claim("model.learns")
def test_every_block_learns_and_the_token_table_learns_from_both_ends(device):
    """A tie through `.data` or `detach` gives the right logits, and half the gradient."""
    w, ids = Planted(E=10, H=2, V=11, P=3, L=2), (torch.randperm(12) % 11).view(4, 3).to(device)

    assert_learns_like(parts.DecoderLM(11, 10, 2, 2, 3, 0.0).to(device), logits_by_formula, w, ids)


@claim("model.dropout")
def test_the_rate_of_dropout_reaches_the_blocks_and_acts_only_in_training(device):
    """A rate that is not passed on leaves the blocks with a default."""
    w, ids = Planted(E=5, H=1, V=11, P=3, L=1), torch.randint(11, (4, 3)).to(device)
    model = parts.DecoderLM(11, 5, 1, 1, 3, 0.5).to(device)

    assert_computes(model.eval(), logits_by_formula, w, ids, within=WITH_NORMS)
    assert_differs(model.train()(ids), model(ids))


@claim("stack.torch-layers")
@given(config=lm_configs(positions="learned"), B=sizes, T=lengths)
@example(config=LMConfig(), B=9, T=22).via("the decoder tutorial's three blocks")
@example(config=LMConfig(norm="pre"), B=2, T=3)
def test_with_either_norm_the_model_equals_a_stack_of_torchs_own_layers(config, B, T, device):
    """nn.Sequential passes one argument only, so the tutorial subclasses it. A plain loop does the same."""
    model = scrambled(config, device)
    ids = random_ids(model, B, T)

    x = model.token_embedding.weight[ids] + model.position_embedding.weight[:T]
    for block in model.blocks:
        x = torch_block(block, x, config.heads, config.norm)
    if config.norm == "pre":  # nothing has normalised the last residual sum yet
        x = F.layer_norm(x, [config.width], *model.final_norm.parameters())

    assert_close(model(ids), x @ model.token_embedding.weight.T + model.head.bias)


@claim("model.every-weight-learns")
@given(config=lm_configs(layers=2))
def test_every_layer_has_its_own_weights_and_each_gets_a_gradient(config, device):
    """One block used twice, or blocks kept in a plain list, still run, and the loss still falls."""
    model = scrambled(config, device)

    first, second = ({id(weight) for weight in block.parameters()} for block in model.blocks)
    assert first.isdisjoint(second), "saw weights shared between layers, should be none"
    assert first | second <= set(map(id, model.parameters())), "saw weights that an optimizer would never get"

    model(random_ids(model, 2, 8)).square().sum().backward()

    assert [name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()] == []


@claim("model.causal")
@given(config=lm_configs(), T=lengths)
@example(config=LMConfig(), T=22).via("the decoder tutorial's sizes")
@example(config=LMConfig(heads=1), T=22).via("too little work for our own kernel")
def test_the_logits_of_a_prefix_are_a_prefix_of_the_logits(config, T, device):
    """That is why one pass trains all positions at once: each is predicted as if the rest were not yet written."""
    model = scrambled(config, device)
    ids = random_ids(model, 2, T)

    logits = model(ids)

    for t in range(1, T):
        assert_close(model(ids[:, :t]), logits[:, :t])


@claim("model.rows-independent")
@given(config=lm_configs(), T=lengths)
def test_a_row_gives_the_same_logits_alone_as_in_a_batch(config, T, device):
    """A batch exists only for speed."""
    model = scrambled(config, device)
    ids = random_ids(model, 3, T)

    assert_close(torch.cat([model(row[None]) for row in ids]), model(ids))


@claim("init.small-tables")
@given(E=st.sampled_from([16, 32, 64]))
def test_both_tables_start_with_a_spread_of_one_over_twice_the_width(E, device):
    """The token table must be small because of the tie, and a larger position table would drown it."""
    model = fresh(LMConfig(width=E, layers=1), device)

    for table in (model.token_embedding, model.position_embedding):
        assert_close(table.weight.std() * 2 * E, 1, within=0.05)


@claim("model.follows-its-input")
@given(config=lm_configs())
@example(config=LMConfig(positions="learned"))
@example(config=LMConfig(positions="rotary"))
def test_masks_and_positions_are_made_on_the_device_of_the_input(config, device):
    """Made on the default device, they work until the first run on a GPU. Here the default holds no data."""
    model = scrambled(config, device)
    ids = random_ids(model, 2, 4)

    for backend in ("formula", "torch"):
        with torch.device("meta"), attention_backend(backend):
            cache = model.new_cache()
            pieces = [model(half, cache) for half in ids.chunk(2, dim=1)]

        assert_close(torch.cat(pieces, dim=1), model(ids))
