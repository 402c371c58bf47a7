"""`minillm trace`: chooses a model and an input for it, and prints the trace."""

import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint import load
from ..data import encode_questions, next_token_labels, random_tokens, teacher_inputs
from ..decoding import free_run
from ..limits import InputError
from ..lm import DecoderLM, LMConfig
from ..probe.adapter import Adapter
from ..probe.convention import example_inputs
from ..probe.crash import one_line
from ..probe.loading import load_target
from ..probe.trace import Trace, trace
from ..seq2seq import Seq2Seq, Seq2SeqConfig
from .attention_plot import plot_attention
from .guards import require_drawable
from .prompts import read_prompt


def run(args: Namespace) -> None:
    is_tutorial, is_source = args.target in ("lm", "seq2seq"), re.search(r"\.py(:|$)", args.target)
    if args.prompt is not None and (is_tutorial or is_source):
        raise InputError("a prompt needs a checkpoint, which has the vocabulary to read it")
    require_drawable(args.plot, Path(args.target))
    tokens = None
    if is_tutorial:
        traced = tutorial_trace(args.target)
    elif is_source:
        traced = _source_trace(args.target)
    else:
        traced, tokens = _checkpoint_trace(Path(args.target), args.prompt)
    # Whatever can be refused comes before any output.
    values = "" if args.values is None else f"\n\n{traced.show(*args.values)}"
    if args.plot:
        plot_attention(args.plot, traced.attention, tokens)
    print(f"{traced}{values}")


def tutorial_trace(kind: str) -> Trace:
    """A new "lm" or "seq2seq" of its tutorial's sizes, on random tokens of the shape that the tutorial prints."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = DecoderLM(LMConfig()) if kind == "lm" else Seq2Seq(Seq2SeqConfig())
    vocabulary = model.config.vocab_size
    if isinstance(model, DecoderLM):
        ids = random_tokens(9, 22, vocabulary, seed=0)
        return trace(model, ids, loss_labels=next_token_labels(ids))
    source, targets = random_tokens(32, 10, vocabulary, seed=0), random_tokens(32, 4, vocabulary, seed=1)
    return trace(model, source, teacher_inputs(targets, model.config.bos_id))


def _checkpoint_trace(path: Path, prompt: str | None) -> tuple[Trace, list[str] | None]:
    """The trace of one row, and a language model's tokens. A seq2seq is fed its own answer."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; trace takes lm, seq2seq, a checkpoint or FILE.py:NAME")
    model, tokenizer = load(path)
    if prompt is None:
        length = model.config.source_length if isinstance(model, Seq2Seq) else min(22, model.config.context)
        ids = random_tokens(1, length, model.config.vocab_size, seed=0)
    elif tokenizer is None:
        raise InputError(f"{path} has no vocabulary to read a prompt with")
    elif isinstance(model, Seq2Seq):
        ids = encode_questions([read_prompt(prompt, model, tokenizer)], tokenizer, model.config)
    else:
        ids = torch.tensor([tokenizer.encode(read_prompt(prompt, model, tokenizer))])

    if isinstance(model, Seq2Seq):
        return trace(model, ids, teacher_inputs(free_run(model, ids), model.config.bos_id)), None
    traced = trace(model, ids, loss_labels=next_token_labels(ids) if ids.size(1) > 1 else None)
    return traced, [tokenizer.tokens[id] for id in ids[0].tolist()] if tokenizer else None


class Adapted(nn.Module):
    """A model, called the way its `minillm.Adapter` says."""

    def __init__(self, model: nn.Module, call: Callable) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *ids: Tensor) -> Any:
        return self.call(*ids)


def _source_trace(target: str) -> Trace:
    found = load_target(target)
    adapter = found if isinstance(found, Adapter) else Adapter(found)
    call = adapter.seq2seq or adapter.logits
    model = Adapted(adapter.model, call) if call else adapter.model
    if adapter.seq2seq:
        source = torch.ones(7, dtype=torch.long) if adapter.source is None else adapter.source
        inputs = source.repeat(3, 1), source.new_ones(3, 4)
    else:
        inputs = example_inputs(model)
    try:
        return trace(model, *inputs)
    except (Exception, SystemExit) as error:
        raise InputError(f"{target}: the model raised {one_line(error)}") from error
