"""What each step of a script's training must do. These laws read what was seen of its first few."""

from collections import Counter
from itertools import pairwise

import torch
from torch import nn

from ...probe import guesses
from ...probe.script.run import Backward, Clip, Run, Update
from ..diagnosis import batches, weights
from ..law import Broken, Doubtful, NotChecked, step_law


@step_law("updates")
def each_update_follows_fresh_gradients(run: Run, model: nn.Module) -> str:
    """torch adds new gradients to old ones. They may pile up before an update, and be cleared before or after one."""
    if not (updates := run.of_kind(Update)):
        if run.is_complete and run.optimizers and len(run.events) > 1:
            raise Broken("the weights are never updated", run.events[0].location, cause="optimizer.step() is missing.")
        raise NotChecked("no update was seen")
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
    if run.steps < 2:
        raise NotChecked("only one update was seen")
    if run.steps > 2 and not any(update.moves for update in updates):
        cause = "a warm-up starts at 0, and scheduler.step() is missing or comes only once an epoch."
        raise Doubtful(f"the learning rate is 0 in all {run.steps} steps", updates[-1].location, cause=cause)
    return f"in {run.steps} steps"


@step_law("optimizer")
def the_optimizer_holds_every_weight(run: Run, model: nn.Module) -> str:
    """One that it lacks gets gradients, and never moves. A weight that should stay is frozen."""
    if not (updates := run.of_kind(Update)) or not run.start:
        raise NotChecked("no update was seen")
    held = set().union(*(update.weights for update in updates))
    if left_out := [name for name, weight in model.named_parameters() if weight in run.start and weight not in held]:
        cause = "it was made for another model, or before this layer was added or replaced. To fix a weight, freeze it."
        raise Broken(f"no optimizer holds {weights.some(left_out)}", updates[0].location, cause=cause)
    return f"all {len(held & run.start.keys())} that get a gradient"


@step_law("clipping")
def clipping_comes_between_the_backward_pass_and_the_update(run: Run, model: nn.Module) -> str:
    """Anywhere else it does nothing. A limit that no gradient reaches is only a way to log their norm."""
    if not (clips := [clip for clip in run.of_kind(Clip) if clip.limit < guesses.ONLY_TO_LOG]) or not run.steps:
        raise NotChecked("the script does not clip")
    events = [event for event in run.events if not isinstance(event, Clip) or event in clips]
    if not any(isinstance(a, Clip) and a.has_gradients and isinstance(b, Update) for a, b in pairwise(events)):
        cause = "it comes before backward(), or after step()."
        raise Broken("no update's gradients are clipped", clips[0].location, cause=cause)
    return "it does"


@step_law("mode")
def dropout_is_on_in_training_and_off_in_evaluation(run: Run, model: nn.Module) -> str:
    """Neither mistake raises an error: the one overfits sooner, and the other makes every score look worse."""
    if not run.has_dropout:
        raise NotChecked("the model has no dropout")
    for number, backward in enumerate(run.of_kind(Backward), start=1):
        call = backward.in_evaluation
        if call and any(weight in run.start for weight in call.module.parameters()):
            cause = "model.train() is not called" + (" again after an evaluation." if number > 1 else ".")
            raise Broken(f"batch {number} is trained on in evaluation mode", call.location, cause=cause)
    own = [call for call in run.scored_with_dropout if any(w in run.start for w in call.module.parameters())]
    if len(own) > 1:
        raise Doubtful("the model is evaluated with dropout on", own[-1].location, cause="model.eval() is missing.")
    for site, calls in Counter(each.site for each in run.settled_predictions if each.has_dropout_on).items():
        if calls > 1:
            raise Doubtful("the trained model is used with dropout on", site, cause="model.eval() is missing.")
    return "in every batch that was seen"


@step_law("loss", follows_from=("logits",))
def the_loss_gets_logits_with_the_classes_on_the_right_axis(run: Run, model: nn.Module) -> str:
    """Whatever it gets, it gives a number, and that number falls."""
    scoring = batches.scored(run)[-1].scoring
    if step := scoring.misread:
        message = f"`{step.name}` takes another axis than the vocabulary's for the classes"
        cause = "it needs them on axis 1. Flatten the logits to (B * T, V), or transpose them; a reshape will not do."
        raise Broken(message, step.location, cause=None if "softmax" in step.name else cause)
    if not scoring.losses:
        return "its gradient is that of a cross-entropy"
    loss, names = scoring.losses[-1], {operation.name: operation for operation in scoring.between}
    squeezing = names.get("softmax") or names.get("sigmoid")
    if squeezing and "log" not in names:
        cause = "cross_entropy applies its own softmax, and nll_loss needs log-probabilities."
        raise Broken(f"`{loss.name}` is given probabilities", squeezing.location, cause=cause)
    given = loss.args[0].detach().float()
    if loss.name == "nll_loss" and given.logsumexp(min(1, given.dim() - 1)).abs().median() > 0.05:
        raise Broken("`nll_loss` is given logits", loss.location, cause="it needs log_softmax first.")
    if (relu := names.get("relu")) and not set(relu.parents).isdisjoint(scoring.heads):
        raise Doubtful("the logits go through ReLU, so a token that falls to 0 learns no more", relu.location)
    if count := batches.second_division(scoring):
        message, cause = f"the mean loss is divided by its {count} labels again", f"`{loss.name}` averages already."
        raise Doubtful(message, scoring.total.location, cause=cause)
    return f"`{loss.name}` does"


@step_law("labels")
def each_label_is_the_next_input(run: Run, model: nn.Module) -> str:
    """The shift must happen exactly once, whether in the batches, the model or the loss."""
    seen = batches.scored(run)
    aligned = [(batch, alignment) for batch in seen if (alignment := batch.alignment)]
    if right := [alignment for _, alignment in aligned if alignment.fits(1)]:
        ids, labels = torch.cat([each.ids[:, 0] for each in right]), torch.cat([each.labels[:, -1] for each in right])
        if len(ids.unique()) > 2 and len(ids) > 4 and ids.equal(labels):
            cause = "roll() wraps round. Ignore the last label."
            raise Broken("each row's last label is its own first token", seen[0].scoring.loss.location, cause=cause)
        return "they are shifted once"
    if aligned:
        raise batches.mislabelled(*aligned[0])
    if all(map(batches.are_scrambled, seen)):
        cause = "the logits and the labels are flattened in different orders."
        raise Broken("the right labels go to the wrong positions", seen[0].scoring.loss.location, cause=cause)
    raise NotChecked("the labels are not the model's own input, moved along")


@step_law("padded loss")
def padding_carries_no_loss(run: Run, model: nn.Module) -> str:
    """It is easy to predict, so the loss looks better than it is. One pad may be taught, as the signal to stop."""
    seen = batches.scored(run)
    if not (rows := [alignment for batch in seen if (alignment := batch.alignment or batches.likeliest(batch))]):
        raise NotChecked("the labels could not be laid out in rows")
    loss = seen[0].scoring.loss
    if (pad := batches.scored_padding(rows)) is not None:
        ignores_another = loss.kwargs.get("ignore_index", -100) != -100
        message, cause = f"labels that are padding, id {pad}, count in the loss", f"the loss lacks ignore_index={pad}."
        raise (Broken if ignores_another else Doubtful)(message, loss.location, cause=cause)
    if (token := batches.ignored_token([batch.alignment for batch in seen if batch.alignment])) is not None:
        cause = "ignore_index names an ordinary token."
        raise Doubtful(
            f"token {token} is never taught, although it stands inside the texts", loss.location, cause=cause
        )
    return "none is scored"
