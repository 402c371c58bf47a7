"""Checks the model that a script trained: its steps, and then the model itself, called as the script calls it."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..probe import guesses
from ..probe.adapter import Adapter
from ..probe.script.invocations import Invocation
from ..probe.script.program import Program
from ..probe.script.replay import Replay
from ..probe.script.run import Run
from ..report import Report, Result
from . import judged
from .diagnosis.batches import seen_in
from .law import NotChecked, Verdict
from .laws import LAWS
from .laws.steps import STEP_LAWS
from .subject import Subject


def outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    inner = {child for module in modules for child in module.children()}
    return [module for module in modules if module not in inner]


def check_runs(runs: list[Run], built: list[nn.Module], names: dict[str, Any]) -> Report:
    """The last in full. An earlier one may be wrong on purpose, so the faults in its steps are only warnings."""
    report = _check_run(runs[-1], built, names)
    results = {result.law: result for result in report.results}
    for number, run in enumerate(runs[:-1], start=1):
        model = _as_one(owners_of(run, built))
        for name, test in STEP_LAWS.items():
            result = _judge(name, test, run, model)
            if result.verdict == "fail" and results[name].verdict in ("pass", "not checked"):
                results[name] = replace(result, verdict="warn", message=f"in training {number}, {result.message}")
    inferred = f"the last of {len(runs)} trainings; {report.inferred}" if runs[1:] else report.inferred
    return replace(report, inferred=inferred, results=tuple(results.values()))


def owners_of(run: Run, built: list[nn.Module]) -> list[nn.Module]:
    held = {weight for optimizer in run.optimizers for group in optimizer.param_groups for weight in group["params"]}
    trained = run.start.keys() or held
    return outermost([module for module in built if not trained.isdisjoint(module.parameters())])


def _as_one(models: list[nn.Module]) -> nn.Module:
    return models[0] if len(models) == 1 else nn.ModuleList(models)


def _check_run(run: Run, built: list[nn.Module], names: dict[str, Any]) -> Report:
    """`names` are the script's globals."""
    for weight, values in run.start.items():
        weight.data = values  # as before the first update
    owners = owners_of(run, built)
    model = _as_one(owners)
    report = _check_model(run, model, names)
    results = {result.law: result for result in report.results}
    for name, test in STEP_LAWS.items():
        result, own = _judge(name, test, run, model), results.get(name)
        if own is None or (own.verdict != "fail" and result.verdict != "not checked"):
            results[name] = result
    if results["logits"].verdict == results["loss"].verdict == "fail":  # one fault gets one failure
        results["loss"] = Result("loss", "not checked", "it cannot hold until logits does")
    if run.crash and run.steps < 3 and results["updates"].verdict != "fail":  # later, training may simply be over
        cut_short = NotChecked(f"after {run.steps} of them, the script raised {run.crash}", run.crash.location)
        results["updates"] = replace(cut_short.result("updates", model), crashed=True)
    name = report.model if len(owners) == 1 else " and ".join(type(each).__name__ for each in owners)
    inferred = f"from its first training steps, {report.inferred}"
    return replace(report, model=name, inferred=inferred, results=tuple(results.values()))


def _judge(name: str, test: Callable, run: Run, model: nn.Module) -> Result:
    try:
        return Result(name, "pass", test(run, model))
    except Verdict as ending:
        return ending.result(name, model)


def _check_model(run: Run, model: nn.Module, names: dict[str, Any]) -> Report:
    causes = []
    for adapter in _adapters(run, model):
        try:
            seen = replace(seen_in(run), is_replayed=(adapter.logits or adapter.seq2seq) not in (None, adapter.model))
            report = judged(Subject(replace(adapter, generate=free_generate(adapter.model, names)), seen))
            inferred = report.inferred.replace("the adapter", "the script's call")
            return replace(report, inferred=inferred.partition(" It is sequence-first")[0] if seen.rows else inferred)
        except InputError as error:
            causes.append(str(error).partition("\n")[0])
    results = {name: NotChecked("the model could not be called on other ids").result(name, None) for name in LAWS}
    if run.batches and _goes_step_by_step(Program(run.batches[-1])):
        results["causal"] = Result("causal", "pass", "each step's logits are there before the next token is read")
    return Report(
        type(model).__name__, ": ".join(["no call that can be repeated", *causes[:1]]) + ".", tuple(results.values())
    )


def _goes_step_by_step(program: Program) -> bool:
    heads = program.batch.scoring.heads
    return len(program.ends) > 1 and len({head.location for head in heads}) == 1


def _adapters(run: Run, model: nn.Module) -> Iterator[Adapter]:
    """The model as it is, if the checker would guess the script's call; or else that very call."""
    if not run.batches or not run.batches[-1].scoring.heads:
        yield Adapter(model)
        return
    program = max(map(Program, reversed(run.batches)), key=lambda each: each.clarity)
    source = None if program.source is None else program.by_rows(program.source)[program.row]
    calls = [each for each in program.batch.invocations if each.method == "forward" and _holds_all(each, run)]
    whole = next((each for each in calls if each in program.ends), calls[0] if calls else None)
    if whole and all(map(whole.ran, program.batch.scoring.heads)) and _is_guessed(whole):
        given = list(whole.arguments.values())[:2]
        is_seq2seq = source is not None and given[0] is program.source and given[-1] is program.slots[0]
        pair: dict[str, Any] = {"seq2seq": whole.module, "source": source} if is_seq2seq else {}
        yield Adapter(whole.module, sequence_first=program.is_time_first, **pair)
    for context in (None, max(2, program.shape[1])) if program.slots else ():  # it may take only the recorded length
        replay = Replay(program, pads_too=bool(context))
        call: dict[str, Any] = {"logits": lambda ids, replay=replay: replay(ids)}
        if source is not None:
            call = {"seq2seq": lambda sources, ids, replay=replay: replay(ids, sources), "source": source}
        yield Adapter(whole.module if whole else model, **call, context=context)


def _holds_all(invocation: Invocation, run: Run) -> bool:
    """Of the weights that learn, those that any module holds."""
    outer = (each.module for each in run.batches[-1].invocations if not each.parent)
    return {w for module in outer for w in module.parameters() if w in run.start} <= set(invocation.module.parameters())


def _is_guessed(invocation: Invocation) -> bool:
    """Whether it passes nothing but ids, and what the checker would pass or leave out by itself."""
    parameters = inspect.signature(invocation.module.forward).parameters
    for place, (name, value) in enumerate(invocation.arguments.items()):
        is_ids = isinstance(value, torch.Tensor) and value.dtype == torch.int64 and value.dim() == 2
        is_default = name not in parameters or value is parameters[name].default or value is None
        is_known = guesses.fills_in(name) or name == guesses.USES_CACHE
        if not (is_ids if place == 0 else is_default or is_known or (is_ids and (place == 1 or "_" in name))):
            return False
    return not invocation.extra


def free_generate(model: nn.Module, names: dict[str, Any]) -> Callable | None:
    """The script's own function for it, unless the model has one."""
    for name, function in [] if hasattr(model, "generate") else reversed(names.items()):
        if inspect.isfunction(function) and re.match("generat|sample", name):
            with suppress(StopIteration):
                if guesses.MODEL.fullmatch(next(iter(inspect.signature(function).parameters))):
                    return function
    return None
