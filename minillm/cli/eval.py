"""`minillm eval`: a saved model's score on a file."""

import json
from argparse import Namespace

from ..errors import InputError
from ..jobs.checkpoint import read
from ..jobs.kind import Reading
from ..model.backends import attention_backend
from ..recipes import RECIPES
from ..training import evaluate
from .guards import choose_device, memory_limited
from .tables import print_table

SHORT_JOB = 10_000  # examples; below it, loading the tiled kernel takes longer than it saves


def run(args: Namespace) -> None:
    device, saved = choose_device(args.device), read(args.checkpoint)
    if saved.tokenizer is None:
        raise InputError(f"{args.checkpoint}: has no vocabulary to read a file with")
    kind, training = saved.kind, saved.training
    recipe = training.recipe if training else RECIPES["fast"][kind.name]  # so that the loss is the run's own
    readings = Reading(args.separator, args.columns), training.reading if training else Reading()
    examples, unscored = kind.scorable(args.file, *readings, saved.tokenizer, saved.model.config, recipe)
    with memory_limited(device), attention_backend("torch" if len(examples) < SHORT_JOB else "auto"):
        score = kind.counting(evaluate(saved.model.to(device), examples), unscored)

    if args.json:
        print(json.dumps(kind.measures(score) | {"unscored": unscored}))
        return
    print(kind.headline(score))
    print(f"{kind.unscored_note.format(unscored)}\n" if unscored else "")
    rows = [("token accuracy", f"{score.token_accuracy:.2%}", score.correct_tokens, score.tokens)]
    if "sequence_accuracy" in kind.accuracies:
        rows.append(("sequence accuracy", f"{score.sequence_accuracy:.2%}", score.correct_sequences, score.sequences))
    print_table(["measure", "share", "right", "of"], rows)
