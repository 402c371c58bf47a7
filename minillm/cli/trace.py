"""`minillm trace`: chooses a model and an input for it, and prints the trace."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..jobs.checkpoint import read
from ..jobs.kinds import KINDS
from ..probe.adapter import Adapter
from ..probe.calls import Call
from ..probe.convention import Uncallable, infer, some_ids
from ..probe.crash import one_line
from ..probe.loading import load_target
from ..probe.rig import Rig
from ..tracer.trace import Trace, trace
from .attention_plot import plot_attention
from .guards import require_drawable


def run(args: Namespace) -> None:
    is_tutorial, is_source = args.target in ("lm", "seq2seq"), re.search(r"\.(py|ipynb)(:|$)", args.target)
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


def tutorial_trace(name: str) -> Trace:
    """A new "lm" or "seq2seq" of its tutorial's sizes, on random tokens of the shape that the tutorial prints."""
    kind = KINDS[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = kind.model_class(kind.config_class())
    inputs, labels = kind.tutorial_call(model)
    return trace(model, *inputs, loss_labels=labels)


def _checkpoint_trace(path: Path, prompt: str | None) -> tuple[Trace, list[str] | None]:
    """The trace of one row, and its tokens."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; trace takes lm, seq2seq, a checkpoint or FILE.py:NAME")
    saved = read(path)
    if prompt is not None and saved.tokenizer is None:
        raise InputError(f"{path} has no vocabulary to read a prompt with")
    inputs, labels = saved.kind.example_call(saved.model, saved.tokenizer, prompt)
    tokens = [saved.tokenizer.tokens[id] for id in inputs[0][0].tolist()] if saved.tokenizer else None
    return trace(saved.model, *inputs, loss_labels=labels), tokens


class Adapted(nn.Module):
    """A model, called the way its `minillm.Adapter` says."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model, self.call = call.model, call

    def forward(self, *ids: Tensor) -> Any:
        return self.call.function(*ids)


def _source_trace(target: str) -> Trace:
    found = load_target(target)
    adapter = found if isinstance(found, Adapter) else Adapter(found)
    try:
        convention = infer(rig := Rig(adapter.model), adapter)
    except Uncallable as error:
        raise InputError(f"{target}: {error}") from error
    call = convention.call
    if rig.moved:
        call.model.to(rig.device)
    inputs = call.positional(some_ids(convention.rows, convention.length, rig.device))
    try:
        return trace(call.model if call.function is call.model else Adapted(call), *inputs)
    except (Exception, SystemExit) as error:
        raise InputError(f"{target}: the model raised {one_line(error)}") from error
