"""The decoder-only language model, from its parts to the whole.

Axes: B batch, T length, E width, V vocabulary, P positions.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from hypothesis import example
from hypothesis import strategies as st

from minillm import LMConfig
from minillm.model.backends import attention_backend
from minillm.model.lm import Block

from .support.drawing import given
from .support.expect import assert_close, assert_differs, assert_equal
from .support.ledger import claim
from .support.observe import count_parameters, inputs_of
from .support.oracles import torch_block
from .support.strategies import fresh, lengths, lm_configs, random_floats, random_ids, scrambled, sizes


@claim("embed.tables", "embed.position-ids", "embed.sum")
@given(config=lm_configs(positions="learned"), B=sizes, T=lengths)
@example(config=LMConfig(), B=9, T=22).via("the decoder tutorial: tables of [1000, 16] and [50, 16]")
def test_the_first_block_reads_the_tokens_row_plus_the_positions_row(config, B, T, device):
    """Attention treats its keys as a bag. Adding a learned vector for 0, 1, 2, ... is how it gets to know the order."""
    model = scrambled(config, device)
    tokens, positions = model.token_embedding.weight, model.position_embedding.weight
    ids, seen = random_ids(model, B, T), inputs_of(model.blocks[0])

    model(ids)

    assert tokens.shape == (config.vocab_size, config.width)
    assert positions.shape == (config.context, config.width)
    for t in range(T):
        assert_close(seen[0][:, t], tokens[ids[:, t]] + positions[t])


@claim("ffn.four-times")
@given(config=lm_configs(), hidden=sizes)
@example(config=LMConfig(), hidden=1).via("the decoder tutorial: [64, 16] and [16, 64]")
def test_the_feed_forward_network_widens_four_times_unless_told_otherwise(config, hidden):
    """It holds two thirds of a block's weights. torch stores each matrix as (out, in)."""
    E = config.width

    usual, chosen = Block(config).feed_forward, Block(replace(config, hidden=hidden)).feed_forward

    assert (usual.expand.weight.shape, usual.output.weight.shape) == ((4 * E, E), (E, 4 * E))
    assert (chosen.expand.weight.shape, chosen.output.weight.shape) == ((hidden, E), (E, hidden))
    assert count_parameters(usual) == 8 * E * E + 5 * E


@claim("ffn.linear-relu-linear")
@given(config=lm_configs(), T=lengths)
@example(config=LMConfig(), T=22).via("the decoder tutorial's printout")
def test_the_feed_forward_network_is_linear_relu_linear_at_each_position_alone(config, T, device):
    """Attention moves information between positions; this works on it in place. Without ReLU it would be one matrix."""
    network = scrambled(config, device).blocks[0].feed_forward
    x = random_floats(1, T, config.width, device=device)

    saw = network(x)

    for t in range(T):
        hidden = (network.expand.weight @ x[0, t] + network.expand.bias).clamp(min=0)
        assert_close(saw[0, t], network.output.weight @ hidden + network.output.bias)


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


@claim("block.two-residual-sublayers")
@given(config=lm_configs(positions="learned"), B=sizes, T=lengths)
@example(config=LMConfig(), B=9, T=22).via("the decoder tutorial: 3,216 parameters")
@example(config=LMConfig(norm="pre"), B=2, T=3)
def test_a_block_is_attention_then_feed_forward_each_with_a_residual_sum_and_a_norm(config, B, T, device):
    """Each sublayer adds a correction to what is already there, so gradients have a short way back to the input."""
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
    assert count_parameters(block) == 12 * E * E + 9 * E


@claim("block.dropout")
@given(config=lm_configs(dropout=0.5), silent=st.sampled_from(["attention", "feed_forward"]))
@example(config=LMConfig(), silent="attention").via("the decoder tutorial's rate of 0.1")
@example(config=LMConfig(), silent="feed_forward")
def test_dropout_acts_on_each_sublayer_and_only_in_training(config, silent, device):
    """With one sublayer silenced, any noise comes from the other. Nothing is reseeded between the calls."""
    block = scrambled(config, device).blocks[0]
    for weight in getattr(block, silent).parameters():
        weight.detach().zero_()
    x = random_floats(2, 8, config.width, device=device)

    assert_equal(block.eval()(x), block(x))
    assert_differs(block.train()(x), block(x))
    assert block.dropout.p == config.dropout


@claim("stack.extra-arguments")
@given(config=lm_configs(positions="learned"), B=sizes, T=lengths)
@example(config=LMConfig(), B=9, T=22).via("the decoder tutorial's three blocks")
@example(config=LMConfig(norm="pre"), B=2, T=3)
def test_the_model_is_a_loop_over_its_blocks_and_then_the_output_layer(config, B, T, device):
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
