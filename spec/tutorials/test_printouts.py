"""The tutorials' settings, printouts and tables, reproduced figure by figure.

Axes: B batch, S source length, G decoding steps, E embedding width, H hidden width, L layers, V vocabulary.
"""

import torch
from hypothesis import example, settings

from minillm import LMConfig, Seq2SeqConfig, Tokenizer, answer, generate, trace
from minillm.data import Pairs, Rows, batches, sums
from minillm.metrics import Score, summed_loss
from minillm.recipes import RECIPES
from minillm.training import evaluate

from ..support.drawing import given
from ..support.expect import assert_close, assert_equal
from ..support.ledger import claim
from ..support.observe import count_parameters, whole
from ..support.strategies import fresh, random_ids, seq2seq_configs, sizes
from .recorded import DECODER, PEEK, with_recorded_weights

PAD = 12


@claim("config.defaults")
def test_the_default_language_model_and_its_tutorial_recipe_are_the_decoder_tutorials():
    """Small enough to print every tensor, and with every part that a large model has."""
    config, recipe = LMConfig(), RECIPES["tutorial"]["lm"]

    assert (config.vocab_size, config.width, config.heads, config.layers, config.context) == (1000, 16, 4, 3, 50)
    assert (config.dropout, config.norm) == (0.1, "post")
    assert (recipe.batch, recipe.rate, recipe.epochs, recipe.muon_rate) == (9, 0.001, 5, 0)


@claim("train.config")
def test_the_default_seq2seq_and_its_tutorial_recipe_are_the_peek_tutorials():
    """Plain Adam at a constant rate. Only the question is reversed."""
    config, recipe = Seq2SeqConfig(), RECIPES["tutorial"]["seq2seq"]

    assert (config.width, config.hidden, config.layers, config.peek) == (128, 128, 1, True)
    assert (config.source_length, config.target_length) == (7, 4)
    assert (config.reverse_source, config.reverse_target) == (True, False)
    assert (recipe.batch, recipe.rate, recipe.epochs, recipe.muon_rate) == (50, 0.001, 12, 0)


@claim("parity.decoder")
def test_on_the_same_weights_our_language_model_gives_the_decoder_tutorials_numbers(device):
    """So what this specification proves of our model is true of the tutorial's."""
    model = with_recorded_weights(LMConfig(**DECODER["config"]), DECODER, device)
    ids, labels = whole(Rows(torch.tensor(DECODER["ids"], device=device), filler=0))

    assert_equal(labels, DECODER["labels"])
    assert_close(model(ids), DECODER["logits"], within=1e-5)
    assert_close(summed_loss(model(ids), labels) / labels.numel(), DECODER["loss"], within=1e-5)
    assert_equal(generate(model, ids[:, :2], 6), DECODER["generated"])


@claim("parity.peek")
def test_on_the_same_weights_our_seq2seq_gives_the_peek_tutorials_numbers(device):
    """The tutorial decodes one step at a time and we in one call, so this also shows that the two are the same."""
    model, tokenizer = with_recorded_weights(Seq2SeqConfig(**PEEK["config"]), PEEK, device), Tokenizer()
    batch = whole(Pairs(PEEK["pairs"], tokenizer, model.config, filler=PAD))
    source, previous, labels = (part.to(device) for part in batch)

    assert (source.tolist(), labels.tolist()) == (PEEK["source"], PEEK["targets"])
    assert_close(model(source, previous).log_softmax(dim=-1), PEEK["output"], within=1e-5)
    assert_close(summed_loss(model(source, previous), labels) / labels.numel(), PEEK["loss"], within=1e-5)
    assert answer(model, tokenizer, [question for question, _ in PEEK["pairs"]]) == PEEK["answers"]


PRINTED_ONCE = {
    (1000, 16): ["token_embedding.weight", "head.weight"],
    (50, 16): ["position_embedding.weight"],
    (9, 22): ["ids", "position_ids"],
    (9, 22, 16): ["tokens", "positions", "x"],
    (9, 22, 1000): ["logits"],
    (198, 1000): ["flat_logits"],
    (198,): ["flat_labels"],
}
PRINTED_FOR_EACH_BLOCK = {
    (16, 16): [f".attention.{name}.weight" for name in ("query", "key", "value", "output")],
    (64, 16): [".feed_forward.expand.weight"],
    (16, 64): [".feed_forward.output.weight"],
    (9, 4, 22, 4): [".attention.q", ".attention.attended"],
    (22, 22): [".attention.mask"],
    (9, 22, 16): [".attention.concatenated", ".attention", ".feed_forward", ""],
}


@claim("trace.once")
def test_one_traced_pass_shows_every_shape_that_the_decoder_tutorial_prints_and_changes_nothing(device):
    """The tutorial passes the step number through every layer to know when to print. A trace watches from outside."""
    model = fresh(LMConfig(), device).eval()
    ids, labels = whole(Rows(random_ids(model, 9, 22)))

    seen = trace(model, ids, loss_labels=labels)

    tables = {"": PRINTED_ONCE} | {f"blocks.{layer}": PRINTED_FOR_EACH_BLOCK for layer in range(3)}
    printed = {path + name: shape for path, table in tables.items() for shape, names in table.items() for name in names}
    assert {name: seen[name].shape for name in printed} == printed
    assert_equal(seen["position_ids"], [list(range(22))] * 9)
    assert_close(seen["logits"], model(ids))


@claim("summary.encoder-params", "summary.decoder-params")
@given(config=seq2seq_configs(peek=True))
@example(config=Seq2SeqConfig()).via("the peek tutorial: 2,048 + 99,072 and 2,048 + 148,224 + 4,112")
def test_a_gru_layer_has_three_gates_each_with_two_matrices_and_two_biases(config, device):
    """One matrix reads the input and one the state. Above the first layer, the input is H wide too."""
    model = fresh(config, device)
    V, E, H, L = config.vocab_size, config.width, config.hidden, config.layers
    upper_layers = (L - 1) * 3 * H * (H + H + 2)

    assert count_parameters(model.encoder) == V * E + 3 * H * (E + H + 2) + upper_layers
    assert count_parameters(model.decoder) == V * E + 3 * H * (E + H + H + 2) + upper_layers + V * (H + H + 1)


@claim("summary.totals")
def test_the_adder_has_255_504_parameters_in_seven_modules_and_weighs_a_megabyte(device):
    """Four bytes each, and none is frozen."""
    model = fresh(Seq2SeqConfig(), device)

    summary = trace(model, random_ids(model, 32, 10), random_ids(model, 32, 4))

    assert (summary.parameters, summary.trainable, summary.bytes) == (255_504, 255_504, 1_022_016)
    assert [summary.modules[name].parameters for name in ("encoder", "decoder")] == [101_120, 154_384]
    assert len([path for path in summary.modules if path]) == 7


@claim("summary.flops")
@settings(max_examples=4)
@given(config=seq2seq_configs(peek=True, layers=1), B=sizes, S=sizes, G=sizes)
@example(config=Seq2SeqConfig(), B=32, S=10, G=4).via("the peek tutorial: 62.9 M + 37.7 M + 1.0 M")
def test_each_use_of_a_matrix_entry_costs_two_operations(config, B, S, G, device):
    """A multiplication and an addition, for every row and step. Looking up a table counts as free."""
    model = fresh(config, device)
    V, E, H = config.vocab_size, config.width, config.hidden

    summary = trace(model, random_ids(model, B, S), random_ids(model, B, G))

    costs = [summary.modules[path].flops for path in ("encoder.gru", "decoder.gru", "decoder.head")]
    assert costs == [2 * B * S * 3 * H * (E + H), 2 * B * G * 3 * H * (E + H + H), 2 * B * G * V * (H + H)]
    assert summary.flops == sum(costs)


@claim("result.before-counts", "result.after-counts")
def test_an_untrained_adder_gets_almost_nothing_right_and_says_so_the_same_way_twice(device):
    """The tutorial saw 2 of 5,000. Validation has no chance in it, so its last epoch and its final check agree."""
    model = fresh(Seq2SeqConfig(), device)
    examples = Pairs(sums(500), Tokenizer(), model.config)

    score = evaluate(model, examples)

    assert score.exact_match < 0.01
    assert score.token_accuracy < 0.2
    assert evaluate(model, examples) == score


@claim("result.epoch-table")
def test_each_accuracy_in_the_peek_tutorials_epoch_table_is_its_count_over_its_total():
    """A sum needs all its digits, so whole answers lag behind tokens: 7% against 51% after one epoch."""
    answers = [329, 829, 1988, 3237, 3983, 4228, 4411, 4525, 4591, 4646, 4683, 4613]
    tokens = [7973, 9381, 11063, 12960, 14221, 14601, 14905, 15076, 15191, 15262, 15297, 15235]
    printed_for_answers = [658, 1658, 3976, 6474, 7966, 8456, 8822, 9050, 9182, 9292, 9366, 9226]  # in 10,000
    printed_for_tokens = [5074, 5970, 7040, 8247, 9050, 9292, 9485, 9594, 9667, 9712, 9735, 9695]

    assert [round(1e4 * Score(correct_sequences=n, sequences=5000).sequence_accuracy) for n in answers] == (
        printed_for_answers
    )
    assert [round(1e4 * Score(correct_tokens=n, tokens=15_714).token_accuracy) for n in tokens] == printed_for_tokens


@claim("result.step-lines")
def test_an_unshuffled_batch_has_the_same_number_of_tokens_in_every_epoch():
    """So the token accuracies that the peek tutorial logs for one batch share a denominator, which gives it away."""
    batch_0, batch_50 = [0.0318, 0.5032, 0.5860, 0.6815, 0.9936], [0.0440, 0.4591, 0.6038, 0.6352, 0.9748]
    examples = Pairs(sums(100), Tokenizer(), Seq2SeqConfig())

    def denominators(shares):  # 50 answers have from 50 to 200 digits
        return [n for n in range(50, 201) if all(round(round(share * n) / n, 4) == share for share in shares)]

    assert (denominators(batch_0), denominators(batch_50)) == ([157], [159])
    for (*_, labels), (*_, again) in zip(batches(examples, 50), batches(examples, 50), strict=True):
        assert_equal(labels, again)
