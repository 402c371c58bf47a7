"""A training run, as the command line sets it up and as its checkpoint records it."""

from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..checkpoint import contents_of, kind_of, load_run
from ..limits import InputError
from ..recipes import RECIPES, Recipe
from ..training import Progress
from .arguments import SIZES
from .sources import Source, read_source


@dataclass(frozen=True)
class Run:
    recipe_name: str
    recipe: Recipe
    source: Source
    progress: Progress
    reading: dict[str, Any]  # --separator and --columns
    had_finished: bool = False  # before it was resumed

    def contents(self, finished: bool) -> dict[str, Any]:
        job = self.source.job
        if not all(weight.isfinite().all() for weight in job.model.parameters()):
            raise InputError(f"training stopped: the weights became NaN or infinite by step {self.progress.step}")
        training: dict[str, Any] = {"recipe_name": self.recipe_name, "recipe": asdict(self.recipe), **self.reading}
        training |= {"data": self.source.digest, "progress": vars(self.progress), "finished": finished}
        return contents_of(job.model, job.tokenizer, training)


def new_run(args: Namespace) -> Run:
    name, seed = args.recipe or "fast", args.seed or 0
    recipe = _changed(RECIPES[name][args.kind], args)
    return Run(name, recipe, read_source(args, recipe, seed), Progress(seed), _reading(args))


def resumed_run(args: Namespace, path: Path) -> Run:
    """Settings that are left out are the saved run's. Of those that are given, only --steps may differ."""
    model, tokenizer, training = load_run(path)
    if training is None or kind_of(model) != args.kind:
        raise InputError(f"{path}: holds no {args.kind} run to resume")
    name, saved, progress = training["recipe_name"], Recipe(**training["recipe"]), Progress(**training["progress"])
    recipe = _changed(saved, args)
    if (
        args.recipe not in (None, name)
        or args.seed not in (None, progress.seed)
        or replace(recipe, steps=saved.steps) != saved
    ):
        raise InputError(f"{path}: was started with another recipe, seed or size; leave those options out")
    if recipe.steps != saved.steps and recipe.steps <= progress.step:
        raise InputError(f"{path}: is at step {progress.step} already, so --steps must be more than that")
    args.separator, args.columns = args.separator or training.get("separator"), args.columns or training.get("columns")
    source = read_source(args, recipe, progress.seed, (tokenizer, model.config))
    if source.digest != training["data"]:
        raise InputError(f"{path}: was started on other data; give the same FILE, and --val only if it had one")
    source.job.model.load_state_dict(model.state_dict())
    return Run(name, recipe, source, progress, _reading(args), training.get("finished", True))  # format 1 does not say


def _reading(args: Namespace) -> dict[str, Any]:
    return {"separator": args.separator, "columns": args.columns}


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
