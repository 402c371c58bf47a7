"""The sixteen pieces that the lessons judge. These are ours; `--mine` puts the reader's in their place."""

import minillm
from minillm import LMConfig, Seq2SeqConfig, Tokenizer, data
from minillm.metrics import score_predictions
from minillm.model import attention as layers
from minillm.model import decoding, lm
from minillm.training import backpropagate

causal_mask = layers.causal_mask
next_token_labels = data.next_token_labels
split_heads = layers.split_heads
merge_heads = layers.merge_heads
attention = minillm.causal_attention
SelfAttention = layers.SelfAttention


def FeedForward(width):
    return lm.FeedForward(width, LMConfig(width=width, heads=1).hidden_width)


def Block(width, heads, dropout):
    return lm.Block(LMConfig(width=width, heads=heads, dropout=dropout))


def DecoderLM(vocab_size, width, heads, layers, context, dropout):
    return minillm.DecoderLM(LMConfig(vocab_size, width, heads, layers, context, dropout=dropout))


next_token_probabilities = decoding.next_token_probabilities


def generate(model, ids, max_new_tokens, context):
    return minillm.generate(model, ids, max_new_tokens)  # our model knows its own context


def train_step(model, optimizer, ids, labels):
    loss = backpropagate(model, (ids, labels))
    optimizer.step()
    return loss


def encode_question(text, length):
    return data.encode_questions([text], Tokenizer(), Seq2SeqConfig(source_length=length))[0].tolist()


teacher_inputs = data.teacher_inputs


def Seq2Seq(vocab_size, width, hidden):
    return minillm.Seq2Seq(Seq2SeqConfig(vocab_size, width, hidden))


def accuracy(predicted, labels, pad_id):
    score = score_predictions(predicted, labels, pad_id)
    return score.token_accuracy, score.sequence_accuracy
