"""The commands and their options."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..errors import InputError
from ..recipes import RECIPES

SIZES = ("width", "hidden", "layers", "heads", "context")


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def count(typed: str) -> int:
    if not 1 <= int(typed) <= 10**9:
        raise ArgumentTypeError(f"must be from 1 to a billion, not {typed}")
    return int(typed)


def seed(typed: str) -> int:
    if not 0 <= int(typed) < 2**63:
        raise ArgumentTypeError(f"must be from 0 to 2^63 - 1, not {typed}")
    return int(typed)


def rate(typed: str) -> float:
    if not 0 < float(typed) < math.inf:
        raise ArgumentTypeError(f"must be more than 0, not {typed}")
    return float(typed)


def text(typed: str) -> str:
    """Under an ASCII locale, Python hands over an argument's UTF-8 bytes undecoded."""
    return typed.encode(errors="surrogateescape").decode()


def separator(typed: str) -> str:
    if not typed:
        raise ArgumentTypeError("must not be empty")
    return "\t" if typed in ("tab", r"\t") else text(typed)


def columns(typed: str) -> tuple[int, int]:
    numbers = [int(number) for number in typed.split(",")]
    if len(numbers) != 2 or min(numbers) < 1 or numbers[0] == numbers[1]:
        raise ArgumentTypeError(f"must be two different column numbers, such as 1,2, not {typed}")
    return numbers[0] - 1, numbers[1] - 1


SHARED: dict[str, dict[str, Any]] = {
    "checkpoint": {"type": Path, "metavar": "CKPT"},
    "--val": {"type": Path, "metavar": "FILE", "help": "validation data (default: a share held out of FILE)"},
    "--separator": {"type": separator, "help": "between question and answer (default: what the file shows)"},
    "--columns": {"type": columns, "metavar": "Q,A", "help": "the question's and the answer's, if there are more"},
    "--steps": {"type": count, "metavar": "N", "help": "train for exactly this many steps"},
    "--seed": {"type": seed, "metavar": "N", "help": "default: 0"},
    "--device": {"metavar": "D", "help": "such as cpu, cuda:1 or mps (default: cuda if it works)"},
    "--plot": {"type": Path, "metavar": "PNG", "help": "also draw a picture"},
    "--json": {"action": "store_true", "help": "print the result as JSON"},
}


def parse(argv: Sequence[str]) -> Namespace:
    main, commands = parsers()
    if argv and argv[0] == "spec":  # its options are pytest's
        return Namespace(command="spec", options=list(argv[1:]))
    if argv and argv[0] == "check":  # what follows -- is the script's
        end = argv.index("--") if "--" in argv[2:] else len(argv)
        return commands["check"].parse_args(argv[1:end], Namespace(command="check", arguments=list(argv[end + 1 :])))
    if argv and argv[0] in commands:  # only a command's own parser lets options stand between its arguments
        return commands[argv[0]].parse_intermixed_args(argv[1:], Namespace(command=argv[0]))
    return main.parse_args(argv)


def parsers() -> tuple[Parser, dict[str, Parser]]:
    main = Parser(prog="minillm", description="An executable specification of small language models.")
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *shared: str) -> ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        for option in shared:
            sub.add_argument(option, **SHARED[option])
        return sub

    command("spec", "run the specification; takes pytest's options")
    exercises = command("exercises", "write sixteen empty pieces, for `spec --mine=FILE.py` to judge")
    exercises.add_argument("file", type=Path, metavar="FILE.py")
    command("demo", "trace the language model, train the adder, ask it sums", "--device")

    training = ("--val", "--separator", "--columns", "--steps", "--seed", "--device", "--plot", "--json")
    train = command("train", "train a model and save it", *training)
    train.add_argument("kind", choices=["lm", "seq2seq"])
    train.add_argument("file", nargs="?", type=Path, metavar="FILE", help="text, or question=answer lines")
    train.add_argument("--out", type=Path, metavar="CKPT", help="default: lm.pt or seq2seq.pt")
    train.add_argument("--recipe", choices=RECIPES, help="default: fast")
    train.add_argument("--arch", choices=["peek", "plain", "transformer"], help="of a seq2seq (default: peek)")
    train.add_argument("--resume", action="store_true", help="carry on the run saved in CKPT")
    train.add_argument("--overwrite", action="store_true", help="replace CKPT, once a new run has finished")
    changes = train.add_argument_group("changes to the recipe")
    for size in (*SIZES, "batch"):
        changes.add_argument(f"--{size}", type=count, metavar="N")
    changes.add_argument("--rate", type=rate, help="Adam's learning rate; Muon's changes in proportion")
    changes.add_argument("--float32", action="store_true", help="never multiply in bfloat16")

    generate = command("generate", "continue texts or answer questions", "checkpoint", "--seed", "--device")
    generate.add_argument("prompts", nargs="*", type=text, metavar="PROMPT", help="default: the lines of stdin")
    sampling = generate.add_argument_group("for a language model")
    sampling.add_argument("--max-new-tokens", type=count, metavar="N", help="default: 200")
    sampling.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: 0.8)")
    sampling.add_argument("--top-k", type=count, metavar="K")
    sampling.add_argument("--top-p", type=float, metavar="P")

    evaluate = command(
        "eval", "score a model on a file", "checkpoint", "--separator", "--columns", "--device", "--json"
    )
    evaluate.add_argument("file", type=Path, metavar="FILE")

    trace = command("trace", "show a model's tensors with named axes", "--plot")
    trace.add_argument("target", metavar="{lm,seq2seq,CKPT,FILE.py:NAME}")
    trace.add_argument("--prompt", type=text, help="the text to run a checkpoint on")
    trace.add_argument("--values", nargs="*", metavar="NAME", help="print these tensors' values; all, if none is named")

    check = command("check", "test a training script, or any causal language model, against the laws", "--json")
    check.add_argument(
        "target", metavar="FILE[:NAME]", help="a .py or .ipynb file, which is run; its arguments go after --"
    )
    check.add_argument("--time-limit", type=rate, default=60, metavar="SECONDS", help="to reach training (default: 60)")

    ablate = command("ablate", "compare the plain, reversed and peek adders, and a transformer", *training[:-1])
    ablate.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: generated sums")
    ablate.add_argument("--recipe", choices=RECIPES, help="default: both; with --digits, fast")
    ablate.add_argument(
        "--digits", type=count, nargs="+", metavar="N", help="add the transformer, on sums of up to so many digits"
    )
    return main, commands.choices
