"""Checks the model that a script trained: its steps, and then the model itself, called as the script calls it."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..probe import guesses
from ..probe.adapter import Adapter
from ..probe.script.hurry import threads_for
from ..probe.script.invocations import Invocation
from ..probe.script.program import Program
from ..probe.script.replay import Replay
from ..probe.script.run import Run
from ..probe.signatures import signature_of
from ..probe.weights import defined_at
from ..report import GRAVITY, Report, Result
from . import judged
from .diagnosis.rerun import sees_the_future
from .diagnosis.unrolling import only_recurs_forwards
from .diagnosis.usage import seen_in
from .diagnosis.weights import some
from .law import Broken, Doubtful, NotChecked
from .laws import LAWS, STEP_LAWS
from .subject import Subject


def outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    inner = {child for module in modules for child in module.children()}
    return [module for module in modules if module not in inner]


@dataclass(eq=False)
class Trained:
    run: Run
    model: nn.Module
    report: Report | None  # on the model alone; None if an earlier run had one of the same classes
    is_superseded: bool = False  # another model is defined and trained later, so this may be wrong on purpose

    @classmethod
    def of(cls, run: Run, built: list[nn.Module], names: dict[str, Any], earlier: list[Trained]) -> Trained:
        """`names` are the script's globals."""
        owners = owners_of(run, built)
        if script := _holder_of_loose_tensors(run, owners):
            owners = [script]
        model = owners[0] if len(owners) == 1 else nn.ModuleList(owners)
        if any(_classes(each.model) == _classes(model) for each in earlier):
            return cls(run, model, None)
        for weight, values in run.start.items():
            weight.data = values.clone()  # as before the first update
        with threads_for(model):
            report = _check_model(run, model, names)
        name = report.model if len(owners) == 1 else " and ".join(dict.fromkeys(type(each).__name__ for each in owners))
        return cls(run, model, replace(report, model=name))

    def results(self) -> dict[str, Result]:
        run, found = self.run, {} if self.report is None else {result.law: result for result in self.report.results}
        for name, law in STEP_LAWS.items():
            result, own = law.judge(run, self.model, found), found.get(name)
            if own is None or (own.verdict != "fail" and result.verdict != "not checked"):
                found[name] = result
        if run.crash and run.steps < 3 and found["updates"].verdict != "fail":  # later, training may simply be over
            cut_short = NotChecked(f"after {run.steps} of them, the script raised {run.crash}", run.crash.location)
            found["updates"] = replace(cut_short.result("updates", self.model), crashed=True)
        return found


def report_on(trainings: list[Trained]) -> Report:
    """That of the last new model, with what only the other trainings showed."""
    main, report = next((each, each.report) for each in reversed(trainings) if each.report is not None)
    results = main.results()
    for number, other in enumerate(trainings, start=1):
        is_alike = _classes(other.model) == _classes(main.model)
        for name, result in other.results().items() if other is not main else ():
            if is_alike and (results[name].verdict, result.verdict) == ("not checked", "pass"):
                results[name] = replace(result, message=f"in training {number}, {result.message}")
            for found in (result, *result.others):
                found = replace(found, verdict="warn") if other.is_superseded and found.is_a_finding else found
                if _adds_to(results[name], found):
                    found = replace(found, message=f"in training {number}, {found.message}", snippet=None, others=())
                    results[name] = Result.of([results[name], found])
    which = f"training {trainings.index(main) + 1} of {len(trainings)}; " if trainings[1:] else ""
    inferred = f"{which}from its first training steps, {report.inferred}"
    return replace(report, inferred=inferred, results=tuple(results.values()))


def _adds_to(known: Result, found: Result) -> bool:
    """Whether it is graver, or is a finding on another line."""
    is_elsewhere = found.location not in (None, *(each.location for each in (known, *known.others)))
    return GRAVITY.get(found.verdict, 0) > GRAVITY.get(known.verdict, 0) or (found.is_a_finding and is_elsewhere)


def _classes(model: nn.Module) -> set[type]:
    return set(map(type, model.modules()))


def owners_of(run: Run, built: list[nn.Module]) -> list[nn.Module]:
    trained = run.start.keys() or run.held
    owners = outermost([module for module in built if not trained.isdisjoint(module.parameters())])
    shares = {owner: trained & set(owner.parameters()) for owner in owners}  # a model may keep a part of another
    return [owner for owner in owners if not any(shares[owner] < share for share in shares.values())]


class PlainTensors(nn.Module):
    """Stands for a model that is written with plain tensors. It is called by repeating the script's operations."""


def _holder_of_loose_tensors(run: Run, owners: list[nn.Module]) -> nn.Module | None:
    """If most of what is trained belongs to no module."""
    held = {weight for owner in owners for weight in owner.parameters()}
    loose = [weight for weight in run.start if weight not in held]
    if sum(weight.numel() for weight in loose) <= sum(weight.numel() for weight in held):
        return None
    script, paths = PlainTensors(), {id(value): path for path, value in reversed(run.variables.items())}
    script.layers = nn.ModuleList(owners)
    for number, weight in enumerate(loose):
        weight.__class__ = nn.Parameter  # it stays the very tensor that the script holds
        script.register_parameter(paths.get(id(weight), f"weight_{number}").replace(".", "_"), weight)  # type: ignore[arg-type]
    return script


def _check_model(run: Run, model: nn.Module, names: dict[str, Any]) -> Report:
    causes, usage = [], seen_in(run)
    for adapter, replay in _adapters(run, model):
        try:
            seen = replace(usage, is_replayed=True, crops_the_source=replay.crops_the_source) if replay else usage
            report = judged(Subject(replace(adapter, generate=free_generate(adapter.model, names)), seen))
            inferred = report.inferred.replace("the adapter", "the script's call")
            return replace(report, inferred=inferred.partition(" It is sequence-first")[0] if seen.rows else inferred)
        except InputError as error:
            causes.append(str(error).partition("\n")[0])
    return _uncalled(run, model, causes)


def _uncalled(run: Run, model: nn.Module, causes: list[str]) -> Report:
    results = {name: NotChecked("the model could not be called on other ids").result(name, None) for name in LAWS}
    if run.batches and _goes_step_by_step(Program(run.batches[-1])):
        results["causal"] = Result("causal", "pass", "each step's logits are there before the next token is read")
    elif run.batches and (leaks := sees_the_future(run.batches[-1])) is not None:
        leak = Broken(
            "changing a batch's later tokens moved earlier predictions", run.batches[-1].scoring.loss.location
        )
        sound = Result("causal", "pass", "in one batch, the later tokens moved no earlier prediction")
        results["causal"] = leak.result("causal", model) if leaks else sound
    elif run.batches and only_recurs_forwards(run.batches[-1]):
        results["causal"] = Result("causal", "pass", "only a recurrence that runs forwards joins two positions")
    if run.start and (idle := [name for name, w in model.named_parameters() if w.requires_grad and w not in run.start]):
        unreached = Doubtful(f"no step's gradient reached {some(idle)}", defined_at(model, idle[0]))
        results["gradients"] = unreached.result("gradients", model)
    return Report(
        type(model).__name__, ": ".join(["no call that can be repeated", *causes[:1]]) + ".", tuple(results.values())
    )


def _goes_step_by_step(program: Program) -> bool:
    heads = program.batch.scoring.heads
    return len(program.ends) > 1 and len({head.location for head in heads}) == 1


def _adapters(run: Run, model: nn.Module) -> Iterator[tuple[Adapter, Replay | None]]:
    """The model as it is, if the checker would guess the script's call; or else that very call."""
    if not run.batches or not run.batches[-1].scoring.heads:
        yield Adapter(model), None
        return
    program = max(map(Program, reversed(run.batches)), key=lambda each: each.clarity)
    source = None if program.source is None else program.by_rows(program.source)[program.row]
    wholes = _holders_of_all(run, {each.module for each in program.batch.invocations})
    calls = [each for each in program.batch.invocations if each.method == "forward" and each.module in wholes]
    whole = next((each for each in calls if each in program.ends), calls[0] if calls else None)
    if whole and all(map(whole.ran, program.heads)) and _is_guessed(whole):
        given = list(whole.arguments.values())[:2]
        is_seq2seq = source is not None and given[0] is program.source and given[-1] is program.slots[0]
        pair: dict[str, Any] = {"seq2seq": whole.module, "source": source} if is_seq2seq else {}
        yield Adapter(whole.module, sequence_first=program.is_time_first, **pair), None
    for context in (None, max(2, program.shape[1])) if program.slots else ():  # it may take only the recorded length
        replay = Replay(program, pads_too=bool(context))
        call: dict[str, Any] = {"logits": lambda ids, replay=replay: replay(ids)}
        if source is not None:
            call = {"seq2seq": lambda sources, ids, replay=replay: replay(ids, sources), "source": source}
        yield Adapter(whole.module if whole else model, **call, context=context), replay


def _holders_of_all(run: Run, modules: set[nn.Module]) -> set[nn.Module]:
    """Those with every weight that learns, and that any module holds."""
    outer = {each.module for each in run.batches[-1].invocations if not each.parent}
    learning = {weight for module in outer for weight in module.parameters() if weight in run.start}
    holders = {module for module in modules if learning <= set(module.parameters())}
    return {module for module in holders if not (_is_a_wrapper(module) and holders & set(module.children()))}


def _is_a_wrapper(module: nn.Module) -> bool:
    """Fabric's refuses any backward pass but its own."""
    return type(module).__module__.partition(".")[0] in ("lightning", "lightning_fabric")


def _is_guessed(invocation: Invocation) -> bool:
    """Whether it passes nothing but ids, and what the checker would pass or leave out by itself."""
    parameters = signature_of(invocation.module.forward).parameters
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
                if guesses.MODEL.fullmatch(next(iter(signature_of(function).parameters))):
                    return function
    return None
