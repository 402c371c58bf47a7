"""Errata of the decoder tutorial: what it says that is false, and what its code does that is a trap.

Each test shows the counterexample, then the right behaviour. `DECODER` holds outputs of the tutorial's own code.
"""

import math
from dataclasses import replace

import torch
from hypothesis import example
from hypothesis import strategies as st

from minillm import LMConfig, generate
from minillm.data import Rows, next_token_labels, random_tokens
from minillm.model.attention import SelfAttention, causal_mask
from minillm.recipes import Recipe
from minillm.training import backpropagate, evaluate, train

from ..support.drawing import given
from ..support.expect import assert_close, assert_differs, refused
from ..support.ledger import claim
from ..support.observe import whole
from ..support.oracles import torch_block
from ..support.strategies import fresh, lm_configs, random_floats, random_ids, scrambled
from ..test_08_scores import losses_by_hand
from .recorded import DECODER, with_recorded_weights

SMALL = LMConfig(vocab_size=20, layers=1, context=8, dropout=0)


@claim("config.heads-divide-width", "config.divisibility-unchecked")
@given(E=st.integers(1, 16), H=st.integers(1, 5))
@example(E=16, H=4).via("the decoder tutorial")
@example(E=10, H=4).via("which the tutorial builds, and then cannot run")
def test_a_width_that_the_heads_do_not_divide_is_refused_at_once(E, H, device):
    """Rounding E / H down loses features, which shows only at the first reshape."""
    assert DECODER["raised"]["forward, with 4 heads of a width of 10"] == "RuntimeError"

    if E % H:
        with refused(f"width {E} cannot be divided among {H} heads"):
            LMConfig(width=E, heads=H)
    else:
        model = fresh(replace(SMALL, width=E, heads=H), device)
        assert model(random_ids(model, 1, 2)).shape == (1, 2, 20)


@claim("label.shift-direction")
def test_the_labels_window_moves_right_so_its_tokens_move_left():
    """Were the tokens moved right, each label would be the previous token, which the model can simply copy."""
    ids, printed_labels = torch.tensor([[622, 653, 952, 627]]), [653, 952, 627]

    assert next_token_labels(ids)[0, :3].tolist() == printed_labels


@claim("label.zero-is-trained-on", "generate.all-zeros")
def test_a_filler_label_of_0_is_learned_like_any_other_and_comes_out_in_generation(device):
    """In random data it is the only pattern there is. That is where the tutorial's 45 generated zeros come from."""
    corpus = random_tokens(512, 4, 20, seed=0)

    def belief_in_0_at_the_last_position(examples):
        model = fresh(SMALL, device)
        train(model, examples, examples, Recipe(batch=32, rate=0.01, epochs=3))
        return model(corpus.to(device))[:, -1].softmax(dim=-1)[:, 0].mean()

    assert belief_in_0_at_the_last_position(Rows(corpus, filler=0)) > 0.8
    assert belief_in_0_at_the_last_position(Rows(corpus)) < 0.1


@claim("attn.shared-qkv")
def test_query_key_and_value_share_weights_across_positions_but_not_with_each_other():
    """With one matrix for queries and keys, i would score j just as j scores i."""
    attention, x = SelfAttention(16, 1), torch.randn(5, 16)
    q, k = attention.query(x), attention.key(x)

    assert_close(attention.query(x.flip(0)), q.flip(0))
    assert_differs(q @ k.T, (q @ k.T).T)
    assert_differs(attention.value(x), q)
    assert_differs(attention.value(x), k)


@claim("mask.docstring-shape")
def test_the_mask_has_two_axes_not_three():
    """Broadcasting supplies the batch and the heads, which all share it."""
    mask = causal_mask(5, 5)

    assert list(mask.shape) == DECODER["mask shape"] == [5, 5]


@claim("block.pre-ln")
def test_the_block_that_is_called_pre_norm_is_post_norm(device):
    """Post-norm rescales the residual stream itself. Pre-norm leaves it alone, which lets deep stacks train."""
    tutorials = with_recorded_weights(LMConfig(**DECODER["config"]), DECODER, device).blocks[0]
    x = random_floats(2, 5, 6, device=device)
    assert_close(tutorials(x), torch_block(tutorials, x, heads=2, norm="post"))
    assert_differs(tutorials(x), torch_block(tutorials, x, heads=2, norm="pre"))

    post, pre = (fresh(replace(SMALL, norm=norm), device).blocks[0] for norm in ("post", "pre"))
    loud = 100 * random_floats(2, 5, 16, device=device)
    assert_close(post(loud).std(), 1, within=0.01)
    assert_close(pre(loud).std(), loud.std(), within=0.01)


@claim("embed.untrained-positions")
def test_positions_past_the_training_length_are_never_trained(device):
    """The tutorial trains 22 positions and generates with 50. Train on windows as long as the context."""
    model = scrambled(LMConfig(), device)

    def positions_trained_by(length):
        backpropagate(model, whole(Rows(random_ids(model, 2, length), filler=0)))
        return model.position_embedding.weight.grad.any(dim=1).tolist()

    assert positions_trained_by(22) == [True] * 22 + [False] * 28
    assert positions_trained_by(50) == [True] * 50


@claim("tie.initial-loss")
@given(E=st.sampled_from([16, 64, 256]), norm=st.sampled_from(["post", "pre"]))
@example(E=16, norm="post").via("the decoder tutorial, which starts near 14")
def test_tying_to_a_unit_variance_table_starts_far_worse_than_a_blind_guess(E, norm, device):
    """Each logit is then a sum of E products of size 1: confident, and wrong. A small table starts at ln V."""
    config, noise = LMConfig(width=E, layers=1, norm=norm), Rows(random_tokens(9, 22, 1000, seed=0))

    assert evaluate(fresh(replace(config, init="tutorial"), device), noise).loss > 1.5 * math.log(1000)
    assert_close(evaluate(fresh(config, device), noise).loss, math.log(1000), within=0.01)


@claim("train.mean-of-means")
def test_the_mean_of_batch_losses_overweights_a_short_last_batch(device):
    """The tutorial's last batch is one row, and counts as much as nine. A loss to report is pooled over the labels."""
    model = scrambled(SMALL, device)
    examples = Rows(random_ids(model, 10, 2))
    ids, labels = whole(examples)
    losses = losses_by_hand(model(ids), labels)

    assert_differs((losses[:9].mean() + losses[9:].mean()) / 2, losses.mean())
    assert_close(evaluate(model, examples, batch=9).loss, losses.mean())


@claim("model.input-limits")
@given(config=lm_configs())
@example(config=LMConfig()).via("the decoder tutorial: 50 positions and 1,000 ids")
def test_an_input_beyond_either_table_is_refused_with_the_reason(config, device):
    """Left to the lookup, too long a row and too large an id give the same error, which names neither."""
    model, P, V = fresh(config, device), config.context, config.vocab_size
    assert DECODER["raised"]["51 tokens"] == DECODER["raised"]["the id 1000"] == "IndexError"

    assert model(torch.full((1, P), V - 1, device=device)).shape == (1, P, V)
    with refused(f"{P + 1} tokens do not fit a context of {P}"):
        model(random_ids(model, 1, P + 1))
    for id in (-1, V):
        with refused(f"id {id} is outside a vocabulary of {V}"):
            model(torch.tensor([[0, id]], device=device))


@claim("generate.forces-train-mode")
@given(training=st.booleans())
def test_generation_leaves_the_model_in_the_mode_that_it_found(training, device):
    """The tutorial ends with `train()`, so after generating, a model under evaluation has dropout switched on."""
    model = scrambled(replace(SMALL, dropout=0.1), device)
    prompt = random_ids(model, 1, 4)
    assert_differs(model.train()(prompt), model(prompt))

    generate(model.train(training), prompt, 1)

    assert {module.training for module in model.modules()} == {training}


@claim("generate.long-prompt")
def test_a_limit_on_the_total_length_does_not_hold_for_a_longer_prompt(device):
    """The tutorial's safety check sits in a loop that then never runs. Counting new tokens has no such corner."""
    assert [len(row) for row in DECODER["generated with a limit of 3"]] == [5, 5, 5]

    model, prompt = scrambled(SMALL, device), torch.tensor(DECODER["ids"])
    assert generate(model, prompt, max_new_tokens=3).shape == (3, 5 + 3)


@claim("generate.past-position-table")
def test_generation_can_outrun_the_position_table_only_by_sliding_a_window(device):
    """Feeding the whole text back, as the tutorial does, fails as soon as it is longer than the table."""
    model = scrambled(LMConfig(), device)

    text = generate(model, random_ids(model, 1, 49), 3)

    assert text.shape == (1, 52)
    with refused("51 tokens do not fit a context of 50"):
        model(text[:, :-1])


@claim("generate.bad-prompt")
def test_a_prompt_is_a_batch_of_whole_numbers_with_at_least_one_token(device):
    """With no token there is no last position to read a prediction from, and indexing says so badly."""
    model, empty = scrambled(SMALL, device), torch.zeros(1, 0, dtype=torch.long)
    assert DECODER["raised"]["an empty prompt"] == DECODER["raised"]["an unbatched prompt"] == "IndexError"

    for prompt in (empty, torch.tensor([1, 2]), torch.tensor([[1.0]])):
        with refused("ids must be integers of shape (batch, length), not empty"):
            generate(model, prompt, 1)
    assert generate(model, torch.tensor([[1]]), 1).shape == (1, 2)
