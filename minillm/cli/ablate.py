"""`minillm ablate`: the plain, reversed and peek adders, beside the peek tutorial's figures."""

from argparse import Namespace

from ..jobs.ablation import TARGET, ablation
from ..jobs.kind import Files, Reading
from ..jobs.kinds import KINDS
from ..jobs.pairs import pairs_source, read_pairs
from ..recipes import RECIPES
from .display import note, train_visibly
from .guards import choose_device, require_drawable
from .tables import print_table

PRINTED = {"plain": 0.1573, "reversed": 0.2703, "peek": 0.9226}  # the peek tutorial's sequence accuracies


def run(args: Namespace) -> None:
    require_drawable(args.plot, args.file, args.val)
    device, seed = choose_device(args.device), args.seed or 0
    pairs, validation = read_pairs(Files(args.file, args.val, Reading(args.separator, args.columns)))
    source = pairs_source(pairs, validation, RECIPES["tutorial"]["seq2seq"], seed)  # refuses what `train` would
    for line in source.notes:
        note(line)
    shares: dict[str, dict[str, float]] = {"peek tutorial,\nas printed": PRINTED}
    steps: dict[str, dict[str, int | None]] = {}
    for name in [args.recipe] if args.recipe else RECIPES:
        note(f"The {name} recipe: {', then '.join(PRINTED)}")
        outcomes = dict(ablation(name, pairs, validation, seed, args.steps, device, train_visibly))
        scores = {variant: KINDS["seq2seq"].counting(each.score, source.unscored) for variant, each in outcomes.items()}
        if name == "tutorial":
            shares["tutorial,\nits measure"] = {variant: score.sequence_accuracy for variant, score in scores.items()}
        shares[f"{name},\nexact match"] = {variant: score.exact_match for variant, score in scores.items()}
        if name == "fast":
            steps[f"fast, steps\nto {TARGET:.0%}"] = {
                variant: each.steps_to_target for variant, each in outcomes.items()
            }

    rows = [
        [
            variant,
            *(f"{c[variant]:.2%}" for c in shares.values()),
            *(c[variant] or "not reached" for c in steps.values()),
        ]
        for variant in PRINTED
    ]
    print_table(["model", *shares, *steps], rows)
    if args.plot:
        from .plots import plot_ablation

        plot_ablation(args.plot, shares, steps)
