"""Errata of the peek tutorial's model, metrics and reported figures.

Each test shows the counterexample, then the right behaviour. `PEEK` holds outputs of the tutorial's own code.
"""

import math
from dataclasses import replace

import torch
from hypothesis import example

from minillm import Seq2Seq, Seq2SeqConfig, Tokenizer, answer, load, save, trace
from minillm.data import Pairs, encode_questions, sums
from minillm.jobs import pairs_job
from minillm.metrics import IGNORE, Score, count_labels, score_predictions
from minillm.model.decoding import free_run
from minillm.recipes import Recipe
from minillm.training import backpropagate, evaluate, train

from ..support.drawing import given
from ..support.expect import assert_close, assert_differs, assert_equal, refused
from ..support.ledger import claim
from ..support.observe import inputs_of, whole
from ..support.strategies import fresh, random_ids, scrambled, seq2seq_configs, sizes
from .recorded import PEEK, with_recorded_weights

PAD, BOS, EOS = 12, 14, 15
SMALL = Seq2SeqConfig(width=16, hidden=24)
TOKENIZER = Tokenizer()


@claim("encoder.padding-is-read")
def test_the_encoder_reads_the_padding_so_its_width_is_part_of_the_model(device):
    """The tutorial makes masks and never uses them. We pad every question to the width in the model's config."""
    model = scrambled(SMALL, device)

    def summary(questions, config):
        return model.encoder(encode_questions(questions, TOKENIZER, config).to(device))[0][0, -1]

    assert_differs(summary(["1+1"], replace(SMALL, source_length=3)), summary(["1+1"], SMALL))
    assert_close(summary(["1+1", "999+999"], SMALL), summary(["1+1"], SMALL))


@claim("decoder.skips-last-step", "decoder.stack-then-transpose")
@given(config=seq2seq_configs(), B=sizes, G=sizes)
@example(config=Seq2SeqConfig(), B=3, G=4)
def test_the_decoder_leaves_out_no_step_and_its_output_is_batch_first_throughout(config, B, G, device):
    """What is left out is the last target, from the inputs. Stacking the steps on axis 1 needs no transpose."""
    model = scrambled(config, device)
    source, previous = random_ids(model, B, 7), random_ids(model, B, G)

    steps = [model(source, previous[:, : step + 1])[:, -1] for step in range(G)]

    assert_close(model(source, previous), torch.stack(steps, dim=1))


@claim("decoder.returns-distribution", "seq.returns-logits")
def test_the_decoder_returns_logits_and_the_tutorials_model_log_probabilities(device):
    """Its comments say a distribution and logits. All three rank tokens alike, so argmax never shows the mix-up."""
    model = with_recorded_weights(Seq2SeqConfig(**PEEK["config"]), PEEK, device)
    source, previous, _ = (part.to(device) for part in whole(Pairs(PEEK["pairs"], TOKENIZER, model.config)))

    logits = model(source, previous)

    assert logits.min() < 0 < logits.max()  # so neither probabilities nor their logarithms
    assert_close(torch.tensor(PEEK["output"]).exp(), logits.softmax(dim=-1))


@claim("decoder.forward-used-in-training")
def test_training_can_decode_all_steps_in_one_call_though_the_tutorial_never_does(device):
    """It trains step by step, as if running free. With teacher forcing every input is known beforehand."""
    model = fresh(SMALL, device)
    batch, calls = whole(Pairs(sums(5), TOKENIZER, SMALL)), inputs_of(model.decoder)

    free_run(model, batch[0].to(device))
    backpropagate(model, batch)

    assert [previous.shape for previous in calls] == [(5, 1)] * 4 + [(5, 4)]


@claim("seq.bos-comment")
def test_the_start_token_is_bos_with_id_14_not_a_space_with_id_12():
    """12 is PAD, which means "stop", and there is no space in the vocabulary."""
    _, previous, _ = whole(Pairs([("1+1", "2")], TOKENIZER, SMALL))

    assert (TOKENIZER.tokens[12], " " in TOKENIZER.tokens) == ("<|pad|>", False)
    assert (previous[0, 0], TOKENIZER.tokens[14]) == (14, "<|bos|>")


@claim("seq.target-length")
@given(G=sizes)
def test_teacher_forcing_takes_as_many_steps_as_the_target_has(G, device):
    """The tutorial always takes four, so a shorter target crashes and a longer one is cut."""
    model = fresh(SMALL, device)
    assert PEEK["raised"]["a target of three tokens"] == "IndexError"

    assert model(random_ids(model, 2, 7), random_ids(model, 2, G)).shape == (2, G, 16)
    with refused("'10000' has 5 characters, but at most 4 fit"):
        whole(Pairs([("9999+1", "10000")], TOKENIZER, SMALL))


@claim("seq.eos-unused", "loss.counts-padding")
def test_pad_is_the_real_end_token_so_the_first_pad_must_stay_in_the_loss():
    """EOS is never a label. Scoring all padding flatters the loss, and scoring none would never teach "stop"."""
    examples = Pairs([("1+1", "2"), ("999+999", "1998")], TOKENIZER, SMALL)

    tutorials, ours = whole(replace(examples, filler=PAD))[-1], whole(examples)[-1]

    assert EOS not in tutorials
    assert (tutorials[0].tolist(), count_labels(tutorials)) == ([2, PAD, PAD, PAD], 8)
    assert ours.tolist() == [[2, PAD, IGNORE, IGNORE], [1, 9, 9, 8]]


@claim("seq.generate-single-string")
def test_a_single_question_is_a_batch_of_one(device):
    """The tutorial's transform gives a bare string no batch axis, which its model then trips over."""
    model = scrambled(SMALL, device)
    assert PEEK["raised"]["generating from one string"] == "IndexError"

    assert answer(model, TOKENIZER, "1+1") == answer(model, TOKENIZER, ["1+1"])
    assert answer(model, TOKENIZER, []) == []


@claim("seq.checkpoint")
def test_weights_alone_cannot_rebuild_a_model_so_a_checkpoint_holds_its_settings_too(file_of, device):
    """The tutorial's holds no sizes. Worse, a guess about reversal or padding loads without any error."""
    config = replace(SMALL, source_length=9, reverse_source=False)
    model, path = scrambled(config, device), file_of("")
    assert not Seq2Seq(SMALL).load_state_dict(model.state_dict()).missing_keys

    save(path, model, TOKENIZER)

    assert load(path)[0].config == config


@claim("metric.whole-sequence-match")
def test_sequence_accuracy_accepts_2777_for_2_and_exact_match_does_not():
    """Ignoring padding also ignores whether the model stopped. The tutorial's 92.26% is an upper bound."""
    score = score_predictions(TOKENIZER.pad("2777", 4), TOKENIZER.pad("2", 4), PAD)

    assert (score.sequence_accuracy, score.exact_match) == (1, 0)


@claim("metric.empty-answer")
def test_sequence_accuracy_accepts_anything_for_an_empty_answer_and_exact_match_does_not():
    """No token is wrong when there are none. The tutorial's token accuracy is then 0 / 0; ours is 0."""
    score = score_predictions(TOKENIZER.pad("1234", 4), TOKENIZER.pad("", 4), PAD)

    assert (score.sequence_accuracy, score.exact_match, score.token_accuracy) == (1, 0, 0)


@claim("metric.train-is-teacher-forced")
def test_predictions_made_in_training_depend_on_the_answer_that_they_are_scored_against(device):
    """So the tutorial's training and validation accuracies do not compare. Running free sees no answer."""
    model = scrambled(SMALL, device)
    one_question = Pairs([("1+1", str(total)) for total in range(100, 1000, 100)], TOKENIZER, SMALL)
    source, previous, _ = (part.to(device) for part in whole(one_question))

    assert len(model(source, previous).argmax(dim=-1).unique(dim=0)) > 1
    assert len(free_run(model, source).unique(dim=0)) == 1


@claim("module.fallback-to-train")
def test_a_score_on_the_training_data_measures_memory(device):
    """Given no file of their own, the tutorial's validation and test sets are its training set. We hold some out."""
    recipe = Recipe(batch=30, rate=0.03, steps=60, model={"width": 16, "hidden": 24})
    job = pairs_job(sums(24), None, recipe, seed=0)

    train(job.model.to(device), job.data, job.held_out, recipe)

    assert evaluate(job.model, job.data).exact_match > 0.9
    assert evaluate(job.model, job.validation).exact_match < 0.5


@claim("summary.decoder-zero-flops")
def test_the_decoder_costs_38_8_million_operations_not_0(device):
    """A summary listens for calls of the module. The tutorial calls another of its methods, which goes unheard."""
    model = fresh(Seq2SeqConfig(), device)
    source, previous = random_ids(model, 32, 10), random_ids(model, 32, 4)

    assert trace(model, source, previous).modules["decoder"].flops == 37_748_736 + 1_048_576


@claim("summary.widened-shape")
def test_peeking_widens_the_inputs_to_32_1_256_not_32_128_256(device):
    """The middle axis counts steps. Only the features grow."""
    model = fresh(Seq2SeqConfig(), device)

    summary = trace(model, random_ids(model, 32, 10), random_ids(model, 32, 1))

    assert [summary.modules[path].inputs[0] for path in ("decoder.gru", "decoder.head")] == [(32, 1, 256)] * 2


@claim("result.before-percent", "result.after-percent")
def test_0_03_and_92_25_percent_are_impossible_out_of_5000():
    """Any such share is a multiple of 0.02%. The tutorial cut off a float32 that lay just below the truth."""
    for right, printed, truth in [(2, 0.03, "0.04%"), (4613, 92.25, "92.26%")]:
        assert math.floor(torch.tensor(right / 5000).item() * 10_000) / 100 == printed
        assert f"{Score(correct_sequences=right, sequences=5000).sequence_accuracy:.2%}" == truth


@claim("result.last-not-best")
def test_the_last_epoch_need_not_be_the_best(device):
    """The tutorial keeps 92.26% after seeing 93.66%, and calls it nearly 95%. Read the history, not its last row."""
    model = fresh(SMALL, device)
    seen, held_out = Pairs(sums(48), TOKENIZER, SMALL).split(0.5, seed=0)

    history = train(model, seen, held_out, Recipe(batch=8, rate=0.02, epochs=8))

    losses = [Score(**row["held_out"]).loss for row in history]
    assert losses[-1] > min(losses)
    assert_equal(losses[-1], evaluate(model, held_out).loss)
