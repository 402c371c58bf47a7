"""Watches the first steps of whatever trains, through torch's global hooks."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from ..operations import Location, caller, is_torchs, tensors_in
from ..weights import leaves_among, nodes_behind
from . import unset
from .aftermath import Aftermath, draws_observed
from .built import Built
from .doze import DOZE
from .gradients import Gradients
from .invocations import Invocation
from .meter import METER
from .offline import GivenUp
from .passes import ForwardPass
from .readings import prints_observed
from .run import Backward, Run, has_dropout
from .scoring import LOSSES, reduction_in
from .variables import scopes_from, users_line

STEPS, STEPS_WITH_DROPOUT = 8, 32  # that are watched; only an evaluation can switch dropout off, so that waits for one
STEPS_AN_EPOCH, BATCHES = 3, 3  # that an epoch is cut to; that are kept in full, once one has shown its labels
SECONDS = 2  # after the second step
LONGEST_ACCUMULATION, LONGEST_PASS = 260, 200_000  # backward passes; operations
LONGEST_PREPARATION = 300_000  # calls of functions, with none of a model, before the first backward pass
MOST_KEPT = 200_000_000  # numbers in the batches that are kept; after those, no more are recorded
CALLS_A_LOOP, LATE_PASSES = 7, 6  # after the watch: of the model; backward passes, if no loop of the user's ends them
TRAINING_WORK = CALLS_A_LOOP + 1  # so that one backward pass or update ends a loop
_CLIPPING = {"clip_grad_norm_", "clip_grad_value_", "_clip_grads_with_norm_"}
_SCALING = {"GradScaler.scale", "GradScaler.unscale_", "GradScaler.step"}


class Watcher(TorchFunctionMode):
    """`enough` is called in the script's own thread, at a moment when nothing is half done. It may call `let_go`."""

    def __init__(self, enough: Callable[[], None]) -> None:
        self.enough, self.built, self.forward = enough, Built(), ForwardPass()
        self.runs: list[Run] = []
        self.is_armed = self.is_busy = False
        self.may_be_another_model = False  # the script has moved on to a further statement
        self.loader: DataLoader | None = None  # the one that gave the latest batch
        self.restart()
        self._forget()

    def restart(self) -> None:
        """What follows is another model's training."""
        self.run = Run(optimizers=self.runs[-1].optimizers[-1:] if self.runs else [])
        self.runs.append(self.run)
        self.gradients = Gradients(self.run)
        self.deadline, self.wants_a_batch = float("inf"), True
        self.aftermath: Aftermath | None = None
        self.callees: list[Invocation] = []  # the outermost calls with dropout, of the last pass
        METER.allowance, METER.is_resting = float("inf"), lambda: bool(self._resting())
        METER.granted.clear()
        # Its loops have begun by now, and perhaps its totals.
        METER.books = self.run.books = replace(METER.books, weights=self.run.start, means=[], snapshots={})

    def _resting(self) -> Invocation | None:
        return next((call for call in self.callees if not call.module.training), None)

    def let_go(self) -> None:
        """The loops that train now end, and what the script goes on to do with its model is watched."""
        with self.unobserved():
            self.aftermath, self.late_passes = Aftermath(self.run, self.built), 0
        self.deadline, METER.allowance = float("inf"), CALLS_A_LOOP
        self._disarm()

    def next_statement(self) -> None:
        self.may_be_another_model = True
        self.run.settle_predictions()

    def _forget(self) -> None:
        self.forward.forget()
        batches = self.run.batches
        wanted = BATCHES if any(batch.alignment for batch in batches) else STEPS
        self.wants_a_batch = len(batches) < wanted and sum(batch.size for batch in batches) < MOST_KEPT

    @contextmanager
    def watching(self) -> Iterator[None]:
        build, batches = Optimizer.__init__, DataLoader.__iter__

        def build_and_arm(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            build(optimizer, *args, **kwargs)
            self.run.optimizers.append(optimizer)
            if not self.aftermath:
                self._arm()

        with ExitStack() as stack:
            stack.enter_context(self.built.noting(lambda: self.forward.is_in_forward, lambda: self.run.loads))
            stack.enter_context(register_optimizer_step_post_hook(lambda optimizer, *_: self._stepped(optimizer)))
            stack.enter_context(patch.object(Optimizer, "__init__", build_and_arm))
            stack.enter_context(patch.object(DataLoader, "__iter__", lambda loader: self._shortened(loader, batches)))
            stack.enter_context(DOZE.allowed())
            stack.enter_context(draws_observed(lambda: self.aftermath))
            stack.enter_context(prints_observed(lambda: self.run.readings))
            stack.callback(sys.setprofile, None)
            stack.enter_context(self)
            yield

    def _arm(self) -> None:
        """Until now the script has run at full speed."""
        self.is_armed, self.idle_calls = True, 0
        sys.setprofile(self._on_call)

    def _disarm(self) -> None:
        self.is_armed = False
        self.forward.running.clear()
        self._forget()
        sys.setprofile(None)

    def _shortened(self, loader: DataLoader, batches: Callable) -> Iterator:
        """Epochs end early, so that what happens between two of them is seen too."""
        with patch.dict(vars(loader), num_workers=0):
            source = batches(loader)
        run, steps, events = self.run, self.run.steps, len(self.run.events)
        work, is_spare_used = METER.work, False
        for count, batch in enumerate(source):
            is_evaluating = steps and count >= 2 and len(run.events) == events and run is self.run
            if self.aftermath and self._resting() and len(run.events) > events and not is_spare_used:
                is_spare_used = True  # it shows whether dropout comes back on after an evaluation
            elif METER.work - work > METER.allowance or is_evaluating:
                break
            elif run.steps >= steps + STEPS_AN_EPOCH:
                if not steps or self.aftermath:
                    break
                self.enough()  # the second epoch has shown all there is, but for the branches of one more round
            self.loader = loader
            yield batch
        self.loader = None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if self.is_busy or torch._C._are_functorch_transforms_active():  # under vmap, a tensor's values cannot be read
            return func(*args, **kwargs or {})
        if args and isinstance(args[0], Tensor) and time.monotonic() > self.deadline:  # not while no_grad() ends
            self.run.was_cut_anywhere |= not self.aftermath
            self.enough()
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if func in (Tensor.backward, torch.autograd.backward):
            with self.unobserved():
                self._before_backward(next(tensors_in(args)), caller(sys._getframe(1)))
                return func(*args, **kwargs)
        result = self._recorded(func, types, args, kwargs)
        if self.aftermath:
            result = self.aftermath.observed(name, args, kwargs, result)
        if func in unset.CONSTRUCTORS:
            unset.mark(result)
        with suppress(Exception):  # a call that we cannot read must not end the script
            self._note(name, args, kwargs, result)
        self._doze_if_idle(func, args)
        return result

    def _doze_if_idle(self, func: Callable, args: tuple) -> None:
        is_training = self.run.events and not self.aftermath
        if is_training or func in unset.CONSTRUCTORS or any(map(_is_more_than_data, args)):
            return DOZE.start_afresh()
        if self.is_armed and DOZE.is_listening and not self.forward.running:
            self._disarm()  # it prepares its data; its first backward pass arms us again
        DOZE.note_idle_operation()

    def _note(self, name: str, args: tuple, kwargs: dict, result: Any) -> None:
        self.run.evaluations.note(name, args, kwargs, result)
        self.run.tallies.note(name, args, result)
        if name == "embedding":
            self.run.readings.note_lookup(args[0], args[1], result)
        elif name in LOSSES and reduction_in(kwargs) == "mean":
            self.run.books.losses.append(result.item())

    def _recorded(self, func: Callable, types: Any, args: tuple, kwargs: dict) -> Any:
        fills_in_a_number = func is Tensor.__setitem__ and not isinstance(args[2], Tensor)  # some encode a text so
        if not (self.is_armed and torch.is_grad_enabled() and self.wants_a_batch) or fills_in_a_number:
            return func(*args, **kwargs)
        if len(self.forward.recording.operations) > LONGEST_PASS:
            self._forget()
        return self.forward.recording.__torch_function__(func, types, args, kwargs)

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        before, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = before

    def _on_call(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return":
            if (ended := self.forward.note_return(frame, result)) and not ended.records_gradients:
                self.run.note_call_without_a_loss(ended)
        elif event == "call" and self.is_armed and not self.is_busy:
            self.idle_calls = 0 if self.forward.running or self.run.events else self.idle_calls + 1
            if self.idle_calls > LONGEST_PREPARATION:  # it prepares its data without torch
                self._disarm()
            elif frame.f_code.co_name in _CLIPPING and is_torchs(frame):
                with self.unobserved():
                    self.gradients.note_clipping(frame)
            elif frame.f_code.co_qualname in _SCALING:
                self.gradients.scaler = frame.f_locals["self"] if frame.f_code.co_name == "scale" else None
            else:
                self.forward.note_call(frame)

    def _before_backward(self, loss: Tensor, location: Location | None) -> None:
        nodes = nodes_behind([loss])
        reached = self.gradients.weights_among(leaves_among(nodes))
        METER.trained_at = METER.work = METER.work + TRAINING_WORK
        self.run.settle_predictions(nodes)
        self.run.readings.note_backward(nodes)
        METER.toss = None
        signs = self.may_be_another_model, self.run.start and reached.isdisjoint(self.run.start)
        if all(signs) or (self.aftermath and any(signs)):  # once the watch is over, either shows a new training
            self.restart()
        elif self.aftermath:
            self.late_passes += 1
            if self.late_passes > LATE_PASSES:
                raise GivenUp
            if call := self._resting():
                self.run.events.append(Backward(location, call))
            return
        run, self.may_be_another_model = self.run, False
        if self.gradients.were_applied_by_hand:
            self._updated(None, None)
        passes = len(run.of_kind(Backward))
        run.is_complete = passes >= LONGEST_ACCUMULATION
        if run.steps >= (STEPS_WITH_DROPOUT if run.has_dropout else STEPS) or run.is_complete:
            return self.enough()
        wasted = self.gradients.note_backward(reached)
        run.loaders.append(self.loader)
        if not passes:
            run.scopes, run.line = scopes_from(sys._getframe()), users_line(sys._getframe())
        led_here = self.forward.calls_among(nodes)
        for call in self.forward.invocations if passes else ():  # before the first, it may be a trial of the shapes
            if call.outputs and call not in led_here:
                run.note_call_without_a_loss(call)
        self._note_pass(loss, led_here, location, wasted)
        self._forget()
        self._arm()

    def _note_pass(self, loss: Tensor, led_here: list[Invocation], location: Location | None, wasted: bool) -> None:
        run, outermost = self.run, [each for each in led_here if not each.parent]
        with_dropout = set(filter(has_dropout, {each.module for each in outermost}))
        self.callees = [each for each in outermost if each.module in with_dropout]
        run.has_dropout |= bool(with_dropout)
        resting = next((each for each in self.callees if not each.is_training), None)
        run.events.append(Backward(location, resting, bool(loss.isfinite().all()), wasted))
        if batch := self.forward.as_batch(loss, led_here, run.books.lengths):
            run.batches.append(batch)

    def _stepped(self, optimizer: Optimizer) -> None:
        is_in_a_hook = torch._C._current_graph_task_id() != -1  # of the backward pass
        if (self.is_busy and not is_in_a_hook) or self.aftermath:
            return
        with self.unobserved():
            self._updated(optimizer, caller(sys._getframe(2)))
        METER.work += TRAINING_WORK
        if self.run.steps > STEPS_WITH_DROPOUT and not is_in_a_hook:  # none of them had a backward pass
            self.enough()

    def _updated(self, optimizer: Optimizer | None, location: Location | None) -> None:
        self.gradients.note_update(optimizer, location)
        if self.run.steps == 2:
            self.deadline = min(self.deadline, time.monotonic() + SECONDS)


def _is_more_than_data(argument: Any) -> bool:
    return isinstance(argument, Tensor) and (argument.requires_grad or type(argument) is not Tensor)
