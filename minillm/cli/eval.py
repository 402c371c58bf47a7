"""`minillm eval`: a saved model's score on a file."""

import json
from argparse import Namespace

from ..attention import attention_backend
from ..checkpoint import kind_of, load_run
from ..data import Examples
from ..files import read_scorable
from ..jobs import pair_examples, text_examples
from ..limits import InputError
from ..pair_file import PairFile
from ..recipes import RECIPES, Recipe
from ..seq2seq import Seq2Seq
from ..training import evaluate
from .guards import choose_device, memory_limited
from .sources import read_like_training, require_no_table_options
from .tables import headline, measures, print_table, unscored_note, with_unscored

SHORT_JOB = 10_000  # examples; below it, loading the tiled kernel takes longer than it saves


def run(args: Namespace) -> None:
    device = choose_device(args.device)
    model, tokenizer, training = load_run(args.checkpoint)
    if tokenizer is None:
        raise InputError(f"{args.checkpoint}: has no vocabulary to read a file with")
    kind = kind_of(model)
    recipe = Recipe(**training["recipe"]) if training else RECIPES["fast"][kind]  # so that the loss is the run's own
    examples: Examples
    if isinstance(model, Seq2Seq):
        if args.separator or args.columns or not training:
            pairs = PairFile(args.file, args.separator, args.columns)
        else:
            pairs = read_like_training(args.file, training.get("separator"), training.get("columns"))
        unscored = pairs.drop_unfit(tokenizer, model.config)
        examples = pair_examples(pairs, tokenizer, model.config, recipe)
    else:
        require_no_table_options(args)
        text, unscored = read_scorable(args.file, tokenizer)
        examples = text_examples(text, tokenizer, model.config, recipe)
    with memory_limited(device), attention_backend("torch" if len(examples) < SHORT_JOB else "auto"):
        score = with_unscored(evaluate(model.to(device), examples), unscored, kind)

    if args.json:
        print(json.dumps(measures(score, kind) | {"unscored": unscored}))
        return
    print(*filter(None, [headline(score, kind), unscored_note(unscored, kind)]), sep="\n", end="\n\n")
    rows = [("token accuracy", f"{score.token_accuracy:.2%}", score.correct_tokens, score.tokens)]
    if kind == "seq2seq":
        rows.append(("sequence accuracy", f"{score.sequence_accuracy:.2%}", score.correct_sequences, score.sequences))
    print_table(["measure", "share", "right", "of"], rows)
