"""Making a model write: continuations from the language model, answers from the seq2seq."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .data import as_question, encode_questions, grouped, padded_length
from .devices import device_of
from .kernel.shortcuts import shortcut
from .limits import MAX_LENGTH, InputError, require_ids
from .lm import DecoderLM
from .seq2seq import Seq2Seq, Seq2SeqConfig
from .tokenizer import Tokenizer


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside; afterwards every module is in the mode that it was in."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def next_token_probabilities(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> Tensor:
    """(B, V): the k likeliest tokens, then the fewest of those that hold a share p of their probability."""
    ranked, order = logits.cpu().double().sort(dim=-1, descending=True, stable=True)  # some GPUs lack float64
    ranked = (ranked - ranked[:, :1]) / temperature  # subtracting first keeps a tiny temperature finite
    if top_k is not None:
        ranked[:, top_k:] = -math.inf
    if top_p is not None:
        probabilities = ranked.softmax(dim=-1)
        ranked[probabilities.cumsum(dim=-1) - probabilities >= top_p] = -math.inf
    return torch.empty_like(ranked).scatter(-1, order, ranked.softmax(dim=-1))


def generate(
    model: DecoderLM,
    ids: Tensor,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """(B, T) prompts -> (B, T + max_new_tokens). Temperature 0 is greedy; otherwise torch's generator samples."""
    if not hasattr(model, "new_cache"):
        raise InputError("generate continues a language model's text; use answer for a seq2seq")
    require_ids(ids, model.config.vocab_size)
    if not 0 <= max_new_tokens <= MAX_LENGTH:
        raise InputError(f"max_new_tokens must be from 0 to {MAX_LENGTH:,}, not {max_new_tokens}")
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature must be 0 or more, not {temperature}")
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k must be 1 or more, not {top_k}")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top_p must be more than 0 and at most 1, not {top_p}")

    text = torch.cat([ids, ids.new_zeros(len(ids), max_new_tokens)], dim=1).to(device_of(model))
    context, cache = model.config.context, model.new_cache()
    with evaluating(model), torch.inference_mode():
        model = shortcut(model)  # the same code, with less overhead
        for end in range(ids.size(1), text.size(1)):
            if end <= context:
                logits = model(text[:, cache[0].length : end], cache)[:, -1]
            else:  # sliding the window moves every position, so nothing cached still holds
                logits = model(text[:, end - context : end])[:, -1]
            if temperature == 0:
                text[:, end] = logits.argmax(dim=-1)
            else:
                text[:, end] = next_token_probabilities(logits, temperature, top_k, top_p).multinomial(1)[:, 0]
    return text


def free_run(model: Seq2Seq, source: Tensor, steps: int | None = None) -> Tensor:
    """(B, S) -> (B, G) ids. Each step is fed the best token of the step before; after a row's first PAD, all is PAD."""
    config, steps = model.config, steps or model.config.target_length
    tokens = [torch.full_like(source[:, :1], config.bos_id)]
    with evaluating(model):
        encoded, state = model.encoder(source)
        while len(tokens) <= steps and not (tokens[-1] == config.pad_id).all():
            logits, state = model.decoder(tokens[-1], state, encoded)
            tokens.append(logits.argmax(dim=-1).masked_fill(tokens[-1] == config.pad_id, config.pad_id))
    return F.pad(torch.cat(tokens[1:], dim=1), (0, steps + 1 - len(tokens)), value=config.pad_id)


def answer(model: Seq2Seq, tokenizer: Tokenizer, questions: str | Sequence[str]) -> list[str]:
    """One answer a question. A single string is a batch of one."""
    if not isinstance(getattr(model, "config", None), Seq2SeqConfig):
        raise InputError("answer takes a seq2seq; use generate for a language model")
    if not isinstance(tokenizer, Tokenizer) or len(tokenizer) != model.config.vocab_size:
        raise InputError(f"answer needs the model's own tokenizer, of {model.config.vocab_size} tokens")
    typed = [questions] if isinstance(questions, str) else questions
    questions = [as_question(question, tokenizer, model.config) for question in typed]
    written: dict[int, str] = {}
    for places in grouped(padded_length(question, model.config) for question in questions):
        source = encode_questions([questions[place] for place in places], tokenizer, model.config)
        rows = (row for batch in source.to(device_of(model)).split(256) for row in free_run(model, batch).tolist())
        written |= dict(zip(places, map(tokenizer.decode, rows), strict=True))
    return [written[place][:: -1 if model.config.reverse_target else 1] for place in range(len(questions))]
