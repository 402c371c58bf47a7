"""`minillm generate`: a result for each prompt, and nothing else on stdout."""

import sys
from argparse import Namespace

import torch

from ..data.files import decode_text, numbered_lines
from ..errors import InputError
from ..jobs.checkpoint import Checkpoint, read
from .guards import choose_device

SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p")
END_OF_INPUT = "Ctrl-Z, then Enter," if sys.platform == "win32" else "Ctrl-D"


def run(args: Namespace) -> None:
    device, saved = choose_device(args.device), read(args.checkpoint)
    saved.model.to(device)
    if args.prompts:
        _respond(saved, {f"prompt {n}": prompt for n, prompt in enumerate(args.prompts, start=1)}, args)
    elif sys.stdin.isatty():
        print(f"Type one prompt a line; {END_OF_INPUT} ends.", file=sys.stderr)
        for line in filter(str.strip, sys.stdin):
            _respond(saved, {"prompt": line.rstrip("\n")}, args)
    else:
        lines = numbered_lines(decode_text(sys.stdin.buffer, "stdin"))
        _respond(saved, {f"stdin, line {number}": line for number, line in lines}, args)


def _respond(saved: Checkpoint, prompts: dict[str, str], args: Namespace) -> None:
    if not prompts:
        raise InputError("no prompt: give some as arguments, or one a line on stdin")
    sampling = {option: getattr(args, option) for option in SAMPLING if getattr(args, option) is not None}
    torch.manual_seed(args.seed or 0)
    for response in saved.kind.responses(saved.model, saved.tokenizer, prompts, sampling):
        print(response, flush=True)
