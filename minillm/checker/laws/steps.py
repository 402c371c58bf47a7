"""What each step of a script's training must do. These laws read what was seen of its first few."""

from collections import Counter
from itertools import pairwise

from torch import nn

from ...probe import guesses
from ...probe.script.run import Backward, Clip, Run, Update
from ...probe.weights import defined_at
from ..diagnosis import names, schedules, weights
from ..law import Broken, Doubtful, Findings, NotChecked, step_law


@step_law("updates")
def each_update_follows_fresh_gradients(run: Run, model: nn.Module) -> Findings:
    """torch adds new gradients to old ones. They may pile up before an update, and be cleared before or after one."""
    if not (updates := run.of_kind(Update)):
        if run.is_complete and run.optimizers and len(run.events) > 1:
            raise Broken("the weights are never updated", run.events[0].location, cause="optimizer.step() is missing.")
        raise NotChecked("no update was seen")
    if not run.start and any(update.has_gradients for update in updates):
        raise NotChecked("the gradients are put in place by hand")
    if not run.start:
        raise Broken(
            "the optimizer steps without any backward pass", updates[0].location, cause="backward() is missing."
        )
    if not any(update.has_gradients for update in updates) and not run.start.keys().isdisjoint(updates[-1].weights):
        cause = "zero_grad() stands between backward() and step(), or step() comes before backward()."
        raise Broken("the gradients are gone when the optimizer steps", updates[-1].location, cause=cause)
    if stale := next((update for update in updates if update.is_stale), None):
        cause = "zero_grad() is missing, or is called on another optimizer or without its brackets."
        message = "an update's gradients still hold those of the update before"
        raise Broken(message, stale.location or run.events[0].location, cause=cause)
    wasteful = [backward for backward in run.of_kind(Backward) if backward.follows_a_waste]
    if len(wasteful) >= max(2, run.steps):  # a scaler skips a few updates on purpose
        cause = "zero_grad() runs for every batch, but step() only for some. Clear the gradients after a step."
        yield Broken("gradients are cleared before any update has used them", wasteful[0].location, cause=cause)
    if run.steps < 2:
        raise NotChecked("only one update was seen")
    if run.steps > 2 and {rate for update in updates for rate in update.rates} == {0}:
        cause = "a warm-up starts at 0, and scheduler.step() is missing or comes only once an epoch."
        raise Doubtful(f"the learning rate is 0 in all {run.steps} steps", updates[-1].location, cause=cause)
    return f"in {run.steps} steps"


@step_law("optimizer", follows_from=("registered",))
def the_optimizer_holds_every_weight(run: Run, model: nn.Module) -> Findings:
    """One that it lacks gets gradients, and never moves. A weight that should stay is frozen."""
    if not (updates := run.of_kind(Update)) or not run.start:
        raise NotChecked("no update was seen")
    if renewed := next((b for a, b in pairwise(updates) if b.replaces_the_optimizer_of(a)), None):
        message = "the optimizer is built anew during training, so it forgets its running averages"
        yield Doubtful(message, renewed.location, cause="it is built inside the loop, or in a function that is.")
    held = set().union(*(update.weights for update in updates))
    idle = run.start.keys() - held - run.moved  # one may be moved through a copy in float32
    if left_out := {name: weight for name, weight in model.named_parameters() if weight in idle}:
        if run.held.issuperset(left_out.values()):
            message = f"the optimizer that holds {weights.some(list(left_out))} is never stepped"
            raise Broken(message, updates[0].location, cause="its step() is missing.")
        cause = "it was made for another model, or before this layer was added or replaced. To fix a weight, freeze it."
        raise Broken(f"no optimizer holds {weights.some(list(left_out))}", updates[0].location, cause=cause)
    return f"all {len(held & run.start.keys())} that get a gradient"


@step_law("sharing")
def each_layer_starts_from_numbers_of_its_own(run: Run, model: nn.Module) -> str:
    """Copies may be meant, as in nn.TransformerEncoder. A seed in a constructor makes them by accident."""
    starts = Counter(tuple(x.flatten()[:16].tolist()) for x in run.start.values() if x.dim() > 1)
    if any(count > 1 and len(set(x)) > 8 for x, count in starts.items()) and (place := names.seed_in_a_layer()):
        raise Doubtful("several layers start with the same weights", place, cause="each sets the seed as it is built.")
    raise NotChecked("no layers were built from one seed")


@step_law("initialisation")
def every_weight_and_table_is_given_its_first_values(run: Run, model: nn.Module) -> Findings:
    """Memory that was never written is often all zeros, so such a script works on some days."""
    if not run.start:
        raise NotChecked("no gradient was seen")
    values = {name: run.start[weight] for name, weight in model.named_parameters() if weight in run.start}
    for name in (name for name, x in values.items() if weights.has_one_row_throughout(x)):
        cause = "it is stacked along the wrong axis, or reshaped where it should be transposed."
        yield Doubtful(f"every row of {name} starts as the same vector", defined_at(model, name), cause=cause)
    used = {id(x) for batch in run.batches[:1] for operation in batch.operations for x in operation.inputs}
    values |= {name: buffer for name, buffer in model.named_buffers() if id(buffer) in used}
    if unset := [name for name, x in values.items() if weights.is_unset(x)]:
        cause = "it comes from torch.empty(), torch.Tensor() or to_empty(), and nothing fills it in."
        raise Broken(f"no first values are given to {weights.some(unset)}", defined_at(model, unset[0]), cause=cause)
    return f"all {len(values)} are"


@step_law("clipping")
def clipping_comes_between_the_backward_pass_and_the_update(run: Run, model: nn.Module) -> str:
    """Anywhere else it does nothing. A limit that no gradient reaches is only a way to log their norm."""
    if not (clips := [clip for clip in run.of_kind(Clip) if clip.limit < guesses.ONLY_TO_LOG]) or not run.steps:
        raise NotChecked("the script does not clip")
    events = [event for event in run.events if not isinstance(event, Clip) or event in clips]
    if not any(isinstance(a, Clip) and a.has_gradients and isinstance(b, Update) for a, b in pairwise(events)):
        cause = "it comes before backward(), or after step()."
        raise Broken("no update's gradients are clipped", clips[0].location, cause=cause)
    if clip := next((clip for clip in clips if clip.scaler), None):
        message, cause = "the gradients are clipped while they are scaled up", "scaler.unscale_(optimizer) is missing."
        if clip.scaler.is_enabled():
            raise Broken(message, clip.location, cause=cause)
        raise Doubtful(f"wherever its scaler is on, {message}", clip.location, cause=cause)
    return "it does"


@step_law("schedule")
def a_scheduler_is_stepped_in_the_unit_that_it_was_given(run: Run, model: nn.Module) -> Findings:
    """It counts its calls, and cannot know whether they are batches or epochs. Only warnings: names decide."""
    if len({update.rates for update in run.of_kind(Update)}) == 1:
        numbers = {name for name, value in run.variables.items() if type(value) in (int, float)}
        if place := schedules.rate_of_a_constant(numbers):
            cause = "the function is given a constant, and not the number of the step."
            raise Doubtful("the schedule gives the same learning rate at every step", place, cause=cause)
    if not (found := schedules.in_use(run)) or run.steps < 3:
        raise NotChecked("no scheduler was seen")
    for schedule in found:
        if schedule.is_forgotten:
            yield Doubtful(f"`{schedule.name}` is never stepped", schedule.location)
        elif message := schedule.wrong_unit():
            yield Doubtful(message, schedule.location, cause="step() is in the wrong one of the two loops.")
    return "it is"


@step_law("mode")
def dropout_is_on_in_training_and_off_in_evaluation(run: Run, model: nn.Module) -> Findings:
    """Neither mistake raises an error: the one overfits sooner, and the other makes every score look worse."""
    if not run.has_dropout and not any(each.has_dropout_on for each in run.settled_predictions):
        raise NotChecked("the model has no dropout")
    own = [call for call in run.scored_with_dropout if any(w in run.start for w in call.module.parameters())]
    is_evaluated = len(own) > 1 or (own and own[0].records_gradients and run.readings.scored)  # or it tries the shapes
    if is_evaluated:
        yield Doubtful("the model is evaluated with dropout on", own[-1].location, cause="model.eval() is missing.")
    for site, calls in Counter(each.site for each in run.settled_predictions if each.has_dropout_on).items():
        if calls > 1 and not (is_evaluated and site == own[-1].location):
            cause = "model.eval() is missing." if run.has_dropout else "F.dropout is always given training=True."
            yield Doubtful("the trained model is used with dropout on", site, cause=cause)
    for number, backward in enumerate(run.of_kind(Backward), start=1):
        call = backward.in_evaluation
        if call and any(weight in run.start for weight in call.module.parameters()):
            cause = "model.train() is not called" + (" again after an evaluation." if number > 1 else ".")
            which = "a later batch" if number > 1 else "the first batch"
            raise Broken(f"{which} is trained on in evaluation mode", call.location, cause=cause)
    return "in every batch that was seen"
