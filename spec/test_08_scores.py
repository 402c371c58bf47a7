"""Loss and accuracy: what the numbers in a training log mean.

Axes: B batch, T length, V vocabulary.
"""

import math

import torch
from hypothesis import example
from hypothesis import strategies as st

from minillm import LMConfig, Seq2SeqConfig, Tokenizer
from minillm.data import Pairs, Rows
from minillm.metrics import IGNORE, Score, count_labels, score_predictions, summed_loss
from minillm.training import evaluate

from . import parts
from .support.drawing import given
from .support.expect import assert_close
from .support.ledger import claim
from .support.observe import whole
from .support.strategies import lm_configs, random_ids, scrambled, sizes, sum_lists
from .test_07_seq2seq import answers_by_loop

PAD = 12
answers = st.text("01", min_size=1, max_size=4)
attempts = st.lists(st.tuples(answers, answers), min_size=1, max_size=6)  # (written, right)


def score_of(attempts):
    written, right = (Tokenizer().pad(texts, 4) for texts in zip(*attempts, strict=True))
    return score_predictions(written, right, PAD)


def losses_by_hand(logits, labels):
    """Minus the log-probability of each label that is a token."""
    logits = logits.cpu().double()
    log_probabilities = logits - logits.logsumexp(-1, keepdim=True)
    places = [(b, t, label) for b, row in enumerate(labels.tolist()) for t, label in enumerate(row) if label >= 0]
    return -torch.stack([log_probabilities[place] for place in places])


@claim("loss.flatten")
@given(B=sizes, T=sizes, V=st.integers(2, 9))
@example(B=9, T=22, V=1000).via("the decoder tutorial: [198, 1000] against [198]")
def test_the_loss_is_minus_the_log_probability_of_the_label_averaged_over_all_positions(B, T, V):
    """Flattened, a batch is B * T separate classifications. The labels are shifted already, and not again here."""
    logits, labels = 3 * torch.randn(B, T, V), torch.randint(V, (B, T))

    assert_close(summed_loss(logits, labels) / count_labels(labels), losses_by_hand(logits, labels).mean())


@claim("loss.landmarks")
@given(V=st.integers(2, 1000))
def test_certainty_costs_nothing_and_a_blind_guess_costs_ln_V(V):
    """Read every loss against these two. If probabilities are passed for logits, it can never come near 0."""
    label = torch.tensor([[0]])
    blind, certain = torch.zeros(2, 1, 1, V)
    certain[0, 0, 0] = 100

    assert_close(summed_loss(certain, label), 0)
    assert_close(summed_loss(blind, label), math.log(V))


@claim("loss.double-log-softmax")
@given(B=sizes, T=sizes, V=st.integers(2, 16))
def test_log_probabilities_give_the_same_loss_as_logits(B, T, V):
    """The peek tutorial applies log-softmax and cross-entropy applies it again. The second subtracts log 1."""
    logits, labels = 3 * torch.randn(B, T, V), torch.randint(V, (B, T))

    assert_close(summed_loss(logits.log_softmax(dim=-1), labels), losses_by_hand(logits, labels).sum())


@claim("loss.ignored-labels")
@given(B=sizes, T=sizes)
def test_an_ignored_label_adds_nothing_to_the_loss_or_to_the_count(B, T):
    """Sums and counts are kept apart until the end, so a batch with no labels gives 0 where a mean would give NaN."""
    logits, labels = torch.randn(B, T, 7), torch.full((B, T), IGNORE)
    assert (summed_loss(logits, labels).item(), count_labels(labels), Score().loss) == (0, 0, 0)

    labels[0, 0] = 3
    assert_close(summed_loss(logits, labels), losses_by_hand(logits, labels).sum())
    assert count_labels(labels) == 1


@claim("metric.token-accuracy")
@given(B=sizes, T=sizes, pad=st.integers(0, 3))
@example(B=40, T=5, pad=2)
def test_token_accuracy_is_a_share_of_all_tokens_and_sequence_accuracy_of_all_rows(B, T, pad):
    """One wrong digit spoils a sum, so the second is the one that matters. A long answer counts more in the first."""
    labels = torch.randint(4, (B, T))
    labels[:, 0] = (pad + 1) % 4  # no answer is empty
    predicted = torch.where(torch.rand(B, T) < 0.4, torch.randint(4, (B, T)), labels)
    hits = [(guesses == row)[row != pad].tolist() for guesses, row in zip(predicted, labels, strict=True)]

    token, sequence = parts.accuracy(predicted, labels, pad)

    assert_close([token, sequence], [sum(map(sum, hits)) / sum(map(len, hits)), sum(map(all, hits)) / B], within=1e-6)


@claim("metric.pooled")
@given(first=attempts, second=attempts)
@example(first=[("0", "1")], second=[("111", "111")]).via("3 of 4, where the mean of the two batches is 1 of 2")
def test_token_accuracy_is_pooled_over_all_batches(first, second):
    """Counts add up. A mean of batch means would give the tokens of a small batch a larger vote."""
    hits = [written[t : t + 1] == right[t] for written, right in first + second for t in range(len(right))]

    score = score_of(first) + score_of(second)

    assert score.token_accuracy == sum(hits) / len(hits)
    assert score == score_of(first + second)


@claim("metric.exact-match")
@given(attempts=attempts)
@example(attempts=[("10", "1"), ("1", "10"), ("10", "10"), ("11", "10")]).via("too long, too short, right, half right")
def test_exact_match_is_the_share_of_answers_that_read_the_same_as_the_truth(attempts):
    """It is what a user would call right, so it is the figure that we report."""
    assert score_of(attempts).exact_match == sum(written == right for written, right in attempts) / len(attempts)


@claim("metric.ignored-labels")
def test_no_accuracy_looks_at_an_ignored_label():
    """No prediction can equal IGNORE, so counting it would make a perfect model look wrong."""
    score = score_predictions(torch.tensor([[3, 5]]), torch.tensor([[3, IGNORE]]))

    assert (score.token_accuracy, score.sequence_accuracy, score.exact_match) == (1, 1, 1)


@claim("val.whole-set")
@given(config=lm_configs(dropout=0.5), N=st.integers(1, 9), batch=sizes)
@example(config=LMConfig(vocab_size=5), N=7, batch=3)
def test_evaluation_scores_every_example_once_without_dropout_in_batches_of_any_size(config, N, batch, device):
    """The score belongs to the model and the data. How the work was divided must not show in it."""
    model = scrambled(config, device)
    examples = Rows(random_ids(model, N, 6))
    ids, labels = whole(examples)
    logits = model(ids)

    score = evaluate(model.train(), examples, batch)

    assert_close(score.loss, losses_by_hand(logits, labels).mean())
    assert (score.correct_tokens, score.tokens) == ((logits.argmax(dim=-1) == labels).sum(), N * 5)
    assert score.sequences == N


@claim("val.free-running")
@given(pairs=sum_lists)
@example(pairs=[(f"{a}+{a}", str(2 * a)) for a in range(0, 900, 9)])
def test_a_seq2seq_is_validated_on_what_it_writes_by_itself(pairs, device):
    """In use nobody supplies the true previous digit, so validation must not either."""
    model = scrambled(Seq2SeqConfig(width=5, hidden=6), device)
    examples = Pairs(pairs, Tokenizer(), model.config)
    source, previous, labels = (part.to(device) for part in whole(examples))
    digits = (labels != PAD) & (labels != IGNORE)
    written = answers_by_loop(model, source)[:, : labels.size(1)]

    score = evaluate(model, examples)

    assert (score.correct_tokens, score.tokens) == ((written == labels)[digits].sum(), digits.sum())
    assert_close(score.loss, losses_by_hand(model(source, previous), labels).mean())
