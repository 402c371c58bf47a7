"""`minillm ablate`: the plain, reversed and peek adders, beside the peek tutorial's figures or a transformer."""

from argparse import Namespace

from ..errors import InputError
from ..jobs.ablation import BATCH, STEPS, TARGET, ablation, by_length, require_digits
from ..jobs.kind import Files, Reading
from ..jobs.kinds import KINDS
from ..jobs.pairs import pairs_source, read_pairs
from ..recipes import RECIPES
from .display import note, train_visibly
from .guards import choose_device, require_drawable
from .tables import print_table
lazy from .plots import plot_ablation, plot_lengths  # matplotlib is an extra

PRINTED = {"plain": 0.1573, "reversed": 0.2703, "peek": 0.9226}  # the peek tutorial's sequence accuracies


def run(args: Namespace) -> None:
    require_drawable(args.plot, args.file, args.val)
    (_compare_lengths if args.digits else _compare_recipes)(args)


def _compare_lengths(args: Namespace) -> None:
    if args.file or args.val or args.separator or args.columns:
        raise InputError("--digits makes its own sums, so it takes no file")
    require_digits(min(args.digits))
    require_digits(max(args.digits))
    device, steps, results = choose_device(args.device), args.steps or STEPS, {}
    for digits in sorted(set(args.digits)):
        note(f"Up to {digits} digits: {', '.join(PRINTED)}, then transformer")
        results[digits] = dict(by_length(digits, args.recipe or "fast", args.seed or 0, steps, device, train_visibly))
    budget = f"Exact match after {steps:,} steps of {BATCH} sums"
    print(f"{budget}. In brackets: with an operand\nthat has one digit more than any in training.\n")
    rows = [
        [variant, *(f"{each[variant].unseen:.2%} ({each[variant].longer:.1%})" for each in results.values())]
        for variant in (*PRINTED, "transformer")
    ]
    print_table(["model", *(f"{digits} digits" for digits in results)], rows)
    if args.plot:
        plot_lengths(args.plot, results, budget)


def _compare_recipes(args: Namespace) -> None:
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
        plot_ablation(args.plot, shares, steps)
