"""A training run, as the command line sets it up and as its checkpoint records it."""

from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..checkpoint import kind_of, load_run, save
from ..limits import InputError
from ..recipes import RECIPES, Recipe
from ..training import Progress, rank
from .arguments import SIZES
from .sources import Source, read_source


@dataclass(frozen=True)
class Run:
    recipe_name: str
    recipe: Recipe
    source: Source
    progress: Progress

    def save(self, path: Path) -> None:
        job = self.source.job
        if not all(weight.isfinite().all() for weight in job.model.parameters()):
            raise InputError(f"training stopped: the weights became NaN or infinite by step {self.progress.step}")
        training = {"recipe_name": self.recipe_name, "recipe": asdict(self.recipe), "data": self.source.digest}
        if rank() == 0:
            save(path, job.model, job.tokenizer, training | {"progress": vars(self.progress)})


def new_run(args: Namespace) -> Run:
    name, seed = args.recipe or "fast", args.seed or 0
    recipe = _changed(RECIPES[name][args.kind], args)
    return Run(name, recipe, read_source(args, recipe, seed), Progress(seed))


def resumed_run(args: Namespace) -> Run:
    """Settings that are left out are the saved run's. Of those that are given, only --steps may differ."""
    model, _, training = load_run(args.out)
    if training is None or kind_of(model) != args.kind:
        raise InputError(f"{args.out}: holds no {args.kind} run to resume")
    name, saved, progress = training["recipe_name"], Recipe(**training["recipe"]), Progress(**training["progress"])
    recipe = _changed(saved, args)
    if (
        args.recipe not in (None, name)
        or args.seed not in (None, progress.seed)
        or replace(recipe, steps=saved.steps) != saved
    ):
        raise InputError(f"{args.out}: was started with another recipe, seed or size; leave those options out")
    if recipe.steps != saved.steps and recipe.steps <= progress.step:
        raise InputError(f"{args.out}: is at step {progress.step} already, so --steps must be more than that")
    source = read_source(args, recipe, progress.seed)
    if source.digest != training["data"]:
        raise InputError(f"{args.out}: was started on other data; give the same FILE, and --val only if it had one")
    source.job.model.load_state_dict(model.state_dict())
    return Run(name, recipe, source, progress)


def _changed(recipe: Recipe, args: Namespace) -> Recipe:
    if args.kind == "seq2seq" and (args.heads or args.context):
        raise InputError("--heads and --context are for a language model")
    rate = args.rate or recipe.rate
    return replace(
        recipe,
        model=recipe.model | {size: getattr(args, size) for size in SIZES if getattr(args, size)},
        steps=args.steps or recipe.steps,
        batch=args.batch or recipe.batch,
        rate=rate,
        muon_rate=recipe.muon_rate * (rate / recipe.rate),
        bfloat16=recipe.bfloat16 and not args.float32,
    )
