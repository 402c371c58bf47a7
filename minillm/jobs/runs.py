"""A training run: starting one, or resuming one from its checkpoint."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import InputError
from ..recipes import RECIPES, Recipe
from ..training import Progress
from .checkpoint import Checkpoint, Training, read
from .kind import Files, Kind, Reading, Source
from .kinds import KINDS


@dataclass(frozen=True)
class Request:
    """What the user asks for. What is left out is the recipe's, or the saved run's."""

    command: str  # "lm" or "seq2seq"
    files: Files
    recipe_name: str | None = None
    seed: int | None = None
    steps: int | None = None
    batch: int | None = None
    rate: float | None = None
    float32: bool = False
    sizes: dict[str, int] = field(default_factory=dict)
    arch: str | None = None

    def applied_to(self, recipe: Recipe, kind: Kind) -> Recipe:
        if foreign := [size for size in self.sizes if size not in kind.sizes]:
            also = ", or for --arch transformer" if foreign[0] in KINDS["transformer"].sizes else ""
            raise InputError(f"--{foreign[0]} is for a language model{also}")
        rate = self.rate or recipe.rate
        return replace(
            recipe,
            model=recipe.model | self.sizes,
            steps=self.steps or recipe.steps,
            batch=self.batch or recipe.batch,
            rate=rate,
            muon_rate=recipe.muon_rate * (rate / recipe.rate),
            bfloat16=recipe.bfloat16 and not self.float32,
        )


@dataclass(frozen=True)
class Run:
    kind: Kind
    source: Source
    training: Training  # `finished` is as the run was found

    def checkpoint(self, finished: bool) -> Checkpoint:
        job, step = self.source.job, self.training.progress.step
        if not all(weight.isfinite().all() for weight in job.model.parameters()):
            raise InputError(f"training stopped: the weights became NaN or infinite by step {step}")
        return Checkpoint(self.kind, job.model, job.tokenizer, replace(self.training, finished=finished))


def new_run(request: Request) -> Run:
    name, seed = request.recipe_name or "fast", request.seed or 0
    if request.arch and request.command != "seq2seq":
        raise InputError("--arch is for a file of pairs: `minillm train seq2seq`")
    kind = KINDS[request.arch if request.arch in KINDS else request.command]
    recipe = request.applied_to(RECIPES[name][kind.name], kind)
    if request.arch == "plain":
        recipe = replace(recipe, model=recipe.model | {"peek": False})
    source = kind.source(request.files, recipe, seed)
    return Run(kind, source, Training(name, recipe, source.digest, request.files.reading, Progress(seed), False))


def resumed_run(request: Request, path: Path) -> Run:
    """Of the settings that are given, only the number of steps may differ from the saved run's."""
    checkpoint = read(path)
    if (saved := checkpoint.training) is None or checkpoint.kind.command != request.command:
        raise InputError(f"{path}: holds no {request.command} run to resume")
    if request.arch not in (None, checkpoint.kind.arch_of(checkpoint.model.config)):
        raise InputError(f"{path}: was not started with --arch {request.arch}; leave that option out")
    recipe, progress = request.applied_to(saved.recipe, checkpoint.kind), saved.progress
    if (
        request.recipe_name not in (None, saved.recipe_name)
        or request.seed not in (None, progress.seed)
        or replace(recipe, steps=saved.recipe.steps) != saved.recipe
    ):
        raise InputError(f"{path}: was started with another recipe, seed or size; leave those options out")
    if recipe.steps != saved.recipe.steps and recipe.steps <= progress.step:
        raise InputError(f"{path}: is at step {progress.step} already, so --steps must be more than that")
    given = request.files.reading
    reading = Reading(given.separator or saved.reading.separator, given.columns or saved.reading.columns)
    fitted = checkpoint.tokenizer, checkpoint.model.config
    source = checkpoint.kind.source(replace(request.files, reading=reading), recipe, progress.seed, fitted)
    if source.digest != saved.digest:
        raise InputError(f"{path}: was started on other data; give the same FILE, and --val only if it had one")
    source.job.model.load_state_dict(checkpoint.model.state_dict())
    return Run(checkpoint.kind, source, replace(saved, recipe=recipe, reading=reading))
