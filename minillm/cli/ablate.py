"""`minillm ablate`: the plain, reversed and peek adders, beside the peek tutorial's figures."""

from argparse import Namespace

from ..ablation import ablation
from ..recipes import RECIPES
from .guards import choose_device, require_drawable
from .progress import note, train_visibly
from .sources import pairs_source, read_pairs
from .tables import print_table

PRINTED = {"plain": 0.1573, "reversed": 0.2703, "peek": 0.9226}  # the peek tutorial's sequence accuracies


def run(args: Namespace) -> None:
    require_drawable(args.plot, args.file, args.val)
    device, seed = choose_device(args.device), args.seed or 0
    pairs, validation = read_pairs(args)
    pairs_source(pairs, validation, RECIPES["tutorial"]["seq2seq"], seed, args.file)  # refuses what `train` would
    columns = {"peek tutorial,\nas printed": PRINTED}
    for name in [args.recipe] if args.recipe else RECIPES:
        note(f"The {name} recipe: {', then '.join(PRINTED)}")
        scores = dict(ablation(name, pairs, validation, seed, args.steps, device, train_visibly))
        if name == "tutorial":
            columns["tutorial recipe,\nits measure"] = {variant: s.sequence_accuracy for variant, s in scores.items()}
        columns[f"{name} recipe,\nexact match"] = {variant: score.exact_match for variant, score in scores.items()}

    rows = [[variant, *(f"{column[variant]:.2%}" for column in columns.values())] for variant in PRINTED]
    print_table(["model", *columns], rows)
    if args.plot:
        from .plots import plot_ablation

        plot_ablation(args.plot, columns)
