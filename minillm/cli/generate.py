"""`minillm generate`: a result for each prompt, and nothing else on stdout."""

import sys
from argparse import Namespace
from typing import Any

import torch

from ..attention import attention_backend
from ..checkpoint import Model, load
from ..decoding import answer, generate
from ..files import decode_text, numbered_lines
from ..limits import InputError, blaming
from ..seq2seq import Seq2Seq
from ..tokenizer import Tokenizer
from .guards import choose_device
from .prompts import read_prompt

SAMPLING: dict[str, Any] = {"max_new_tokens": 200, "temperature": 0.8, "top_k": None, "top_p": None}
SHORT_JOB = 10_000  # tokens; below it, loading the tiled kernel takes longer than it saves


def run(args: Namespace) -> None:
    model, tokenizer = load(args.checkpoint, choose_device(args.device))
    if args.prompts:
        _respond(model, tokenizer, {f"prompt {n}": prompt for n, prompt in enumerate(args.prompts, start=1)}, args)
    elif sys.stdin.isatty():
        print(
            f"Type one prompt a line; {'Ctrl-Z, then Enter,' if sys.platform == 'win32' else 'Ctrl-D'} ends.",
            file=sys.stderr,
        )
        for line in filter(str.strip, sys.stdin):
            _respond(model, tokenizer, {"prompt": line.rstrip("\n")}, args)
    else:
        lines = numbered_lines(decode_text(sys.stdin.buffer, "stdin"))
        _respond(model, tokenizer, {f"stdin, line {number}": line for number, line in lines}, args)


def _respond(model: Model, tokenizer: Tokenizer | None, prompts: dict[str, str], args: Namespace) -> None:
    """`prompts` are keyed by where they came from. All are checked before anything is printed."""
    if not prompts:
        raise InputError("no prompt: give some as arguments, or one a line on stdin")
    chosen = {option: getattr(args, option) for option in SAMPLING if getattr(args, option) is not None}
    if isinstance(model, Seq2Seq) and chosen:
        raise InputError("a seq2seq gives its one best answer, so it takes no sampling options")
    rows = []
    for place, prompt in prompts.items():
        with blaming(place):
            rows.append(_ids(model, tokenizer, prompt))

    if isinstance(model, Seq2Seq):
        if tokenizer is None:
            raise InputError(f"{args.checkpoint}: has no vocabulary to read a question with")
        print(*answer(model, tokenizer, list(prompts.values())), sep="\n", flush=True)
        return
    sampling = SAMPLING | chosen
    with attention_backend("torch" if len(rows) * sampling["max_new_tokens"] < SHORT_JOB else "auto"):
        torch.manual_seed(args.seed or 0)
        for row in rows:
            ids = generate(model, torch.tensor([row]), **sampling)[0].tolist()
            print(tokenizer.decode(ids, keep_specials=True) if tokenizer else " ".join(map(str, ids)), flush=True)


def _ids(model: Model, tokenizer: Tokenizer | None, prompt: str) -> list[int]:
    if tokenizer is not None:
        return tokenizer.encode(read_prompt(prompt, model, tokenizer))
    words = prompt.replace(",", " ").split()  # the model was trained on the decoder tutorial's random tokens
    ids = [int(word) for word in words if word.isdecimal() and int(word) < model.config.vocab_size]
    if not ids or len(ids) < len(words):
        raise InputError(f"this model has no vocabulary, so it takes ids below {model.config.vocab_size}")
    return ids
