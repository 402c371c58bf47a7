"""What a script's loss must teach, and to which position."""

from torch import nn

from ...probe import guesses
from ...probe.script.rewriting import is_the_users_code
from ...probe.script.run import Backward, Run
from ...probe.script.scoring import Scoring
from ..diagnosis import batches, evaluation, reductions, unrolling
from ..diagnosis.labels import CAUSES
from ..law import Broken, Doubtful, Findings, NotChecked, step_law


@step_law("loss", follows_from=("logits", "finite"))
def the_loss_gets_logits_with_the_classes_on_the_right_axis(run: Run, model: nn.Module) -> Findings:
    """Whatever it gets, it gives a number, and that number falls."""
    if other := reductions.other_loss(run):
        raise Doubtful(f"tokens are scored by `{other.name}`, not by a cross-entropy", other.location)
    if run.batches and (step := reductions.softmax_over_another_axis(run.batches[-1].scoring)):
        raise Broken(f"`{step.name}` takes another axis than the vocabulary's for the classes", step.location)
    scoring = batches.scored(run)[-1].scoring
    if count := reductions.second_division(scoring):
        message = f"the mean loss is divided by its {count} labels again"
        yield Doubtful(message, scoring.total.location, cause=f"`{scoring.loss.name}` averages already.")
    if mean := reductions.diluted_mean(scoring):
        cause = "the masked losses are averaged over all positions. Divide their sum by that of the mask."
        yield Doubtful("labels that do not count are still counted in the mean", mean.location, cause=cause)
    if scoring.scores_constants:
        cause = "the row for the start token is filled by hand. Leave it out of the logits and the labels."
        yield Doubtful("some labels are scored against logits that no layer made", scoring.loss.location, cause=cause)
    if spoiled := next((backward for backward in run.of_kind(Backward) if not backward.is_finite), None):
        cause = "every label or every key is masked, a logarithm gets 0, or the learning rate is far too high."
        raise Broken("a step's loss is NaN or infinite", spoiled.location, cause=cause)
    if step := scoring.misread:
        message = f"`{step.name}` takes another axis than the vocabulary's for the classes"
        cause = "it needs them on axis 1. Flatten the logits to (B * T, V), or transpose them; a reshape will not do."
        raise Broken(message, step.location, cause=None if "softmax" in step.name else cause)
    names = {operation.name: operation for operation in scoring.between}
    if not scoring.losses:
        if "softmax" in names and not any("log" in name or "kl_div" in name for name in names):
            cause = "softmax stands for log_softmax."
            raise Doubtful(
                "the loss adds up probabilities, not their logarithms", names["softmax"].location, cause=cause
            )
        return "its gradient is that of a cross-entropy"
    loss = scoring.losses[-1]
    squeezing = names.get("softmax") or names.get("sigmoid")
    if squeezing and "log" not in names:
        cause = "cross_entropy applies its own softmax, and nll_loss needs log-probabilities."
        raise Broken(f"`{loss.name}` is given probabilities", squeezing.location, cause=cause)
    given = loss.args[0].detach().float()
    if loss.name == "nll_loss" and given.logsumexp(min(1, given.dim() - 1)).abs().median() > 0.05:
        raise Broken("`nll_loss` is given logits", loss.location, cause="it needs log_softmax first.")
    if (relu := names.get("relu")) and not set(relu.parents).isdisjoint(scoring.heads):
        raise Doubtful("the logits go through ReLU, so a token that falls to 0 learns no more", relu.location)
    return f"`{loss.name}` does"


@step_law("labels")
def each_label_is_the_next_input(run: Run, model: nn.Module) -> Findings:
    """The shift must happen exactly once, whether in the batches, the model or the loss."""
    seen = batches.scored(run)
    aligned = [(batch, alignment) for batch in seen if (alignment := batch.alignment)]
    if right := [alignment for _, alignment in aligned if alignment.fits(1)]:
        place = seen[0].scoring.loss.location
        if batches.wrap_round(right):
            cause = "roll() wraps round. Ignore the last label."
            raise Broken("each row's last label is the first token of a row", place, cause=cause)
        if batches.lacks_a_start(aligned[0][0], right):
            message = "the decoder is handed the first token of each answer, so it never learns that one"
            yield Doubtful(message, place, cause="the answers lack a start token.")
        if (end := batches.lost_ending(right)) is not None:
            message = f"the longest texts of each batch lose their last token, {end}"
            yield Doubtful(message, place, cause="the last column is cut from the labels too.")
        if scored := evaluation.unshifted(run):
            cause = "the labels are shifted in training, but not here."
            yield Doubtful("in evaluation, each position's label is its own input", scored.location, cause=cause)
        return "they are shifted once"
    if aligned:
        raise batches.mislabelled(*aligned[0])
    if batches.repeat_the_last_input(seen):
        raise Broken("each window's label is its own last token", seen[0].scoring.loss.location, cause=CAUSES[0])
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
        message, cause = f"labels that are padding, id {pad}, count in the loss", _how_to_ignore(pad, seen[0].scoring)
        raise (Broken if ignores_another else Doubtful)(message, loss.location, cause=cause)
    if (token := batches.ignored_token([batch.alignment for batch in seen if batch.alignment])) is not None:
        cause = "ignore_index names an ordinary token."
        raise Doubtful(
            f"token {token} is never taught, although it stands inside the texts", loss.location, cause=cause
        )
    token = batches.skipped_ending(run.alignments, guesses.ending_ids(model, or_padding=False))
    if token is not None or (token := batches.untaught_ending(seen)) is not None:
        cause = "every label with that id is ignored, as when the end token is also the padding."
        raise Doubtful(
            f"the end token, {token}, is never taught, so the model will not stop", loss.location, cause=cause
        )
    if found := evaluation.scored_padding(run):
        scored, pad = found
        message = f"padding, id {pad}, is ignored in training but counts in evaluation"
        raise Doubtful(message, scored.location, cause=f"this loss lacks ignore_index={pad}.")
    return "none is scored"


def _how_to_ignore(pad: int, scoring: Scoring) -> str:
    if not scoring.losses:
        return "no mask leaves them out of the sum."
    is_theirs = is_the_users_code(scoring.loss.location or "")
    return f"the loss lacks ignore_index={pad}." if is_theirs else "those labels are not set to -100."


@step_law("unrolling")
def each_step_of_a_loop_builds_on_the_step_before(run: Run, model: nn.Module) -> Findings:
    """A decoder that is run a token at a time has three things to pass on. With any one missing, it still learns."""
    if not run.batches or not unrolling.has_a_loop(batch := run.batches[-1]):
        raise NotChecked("no layer is run a token at a time")
    if step := unrolling.stateless(batch):
        cause = "the new state is dropped, or the old one is returned or passed in."
        yield Broken("no step of this layer gets the state of the step before", step.location, cause=cause)
    if both := unrolling.stepped_in_both_directions(batch):
        cause = "it gets one token at a time. Give it the whole text."
        yield Doubtful("the backward half of this bidirectional layer reads forwards too", both.location, cause=cause)
    if lookup := unrolling.stuck_input(batch):
        cause = "the next input is never assigned, or to another name."
        yield Broken("every step of the decoder reads the same token", lookup.location, cause=cause)
    if not step and (softmax := unrolling.fixed_attention(batch)):  # without a state, the query cannot move
        cause = "the query is not used, or is only added to every score, as when no tanh follows the concatenation."
        yield Doubtful("attention gives the same weights at every step", softmax.location, cause=cause)
    return "its state, its input and its attention move on"
