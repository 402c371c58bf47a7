"""What a script's batches must be, from one step to the next."""

from itertools import pairwise

from torch import nn

from ...probe.operations import first_line_of
from ...probe.script.run import Run
from ...probe.script.variables import defined_at
from ..diagnosis import batches, coverage, evaluation, loaders, passages, splits, states
from ..law import Doubtful, Findings, NotChecked, step_law


@step_law("batches")
def the_rows_of_a_batch_are_different_texts(run: Run, model: nn.Module) -> Findings:
    """A step learns from as many examples as really differ. Only warnings: such a run learns too, but far less."""
    if loaders.ends_short(run.loader):
        message = "the data set's last item has another shape, so a batch that holds it will raise an error"
        yield Doubtful(message, defined_at("__len__"), cause="__len__ counts windows that run past the text's end.")
    if (id := loaders.filler(run)) is not None:
        message = f"a short last batch is filled up with rows of token {id}, which count in the loss"
        place = first_line_of(run.loader.collate_fn) if run.loader else None
        yield Doubtful(message, place, cause="the tensor has the batch size's rows, and not those of this batch.")
    if short := coverage.short_epoch(run):
        cut, share = short
        message = f"this loop's slices reach only the first {share:.0%} of the data that they are cut from"
        yield Doubtful(message, cut.location, cause="its range ends too soon, or counts batches and not places.")
    if scrambled := passages.scrambled(run):
        whole, part = scrambled
        cause = "tokens or chunks are shuffled before the windows are cut, or a view stands for a transposition."
        yield Doubtful(
            f"the rows that are cut from `{part}` are no passages of `{whole}`", defined_at(part), cause=cause
        )
    seen = [(batch, batch.alignment.ids) for batch in run.batches if batch.alignment]
    if not seen or len(run.readings.trained) < 2 or min(seen[0][1].shape) < 3:
        raise NotChecked("too few rows were seen")
    place, first = seen[0][0].scoring.loss.location, seen[0][1]
    if run.readings.trained[0]:
        are_alike = run.readings.are_all_alike
    else:  # one-hot rows are not looked up
        are_alike = len(seen) > 1 and all(ids.equal(first) for _, ids in seen)
    if are_alike:
        if draw := next((op for op in seen[-1][0].operations if op.name in ("randint", "randperm")), None):
            raise Doubtful("every step draws the same batch", draw.location, cause="the seed is set inside the loop.")
        if rest := splits.training_data_beyond(run, first):
            message = f"every step trains on one batch, a small part of `{rest}`"
            raise Doubtful(message, place, cause="it is drawn before the loop.")
    elif all(ids[1:, :-1].equal(ids[:-1, 1:]) and len(ids.unique()) > 2 for _, ids in seen):
        cause = "overlapping windows are not shuffled."
        raise Doubtful("each row of a batch is the row before, moved one token on", place, cause=cause)
    return f"in {len(run.readings.trained)} batches"


@step_law("padding")
def the_mask_of_the_sources_is_used(run: Run, model: nn.Module) -> str:
    """A causal mask hides the padding after an answer, but nothing else hides that of a source."""
    if name := batches.unread_source_mask(run):
        cause = "it is not passed on to the encoder and the attention, so they read the padding."
        raise Doubtful(f"`{name}` marks padding, but the step never reads it", defined_at(name), cause=cause)
    if inverted := next(filter(batches.has_an_inverted_mask, run.batches), None):
        place = defined_at("attention_mask") or defined_at("mask") or inverted.invocations[0].location
        message = "`attention_mask` is 0 for every token that is trained on, and 1 for the padding"
        raise Doubtful(message, place, cause="it is inverted. 1 means that a token is read.")
    raise NotChecked("no mask is left unread")


@step_law("carried state", follows_from=("labels",))
def a_state_is_carried_only_into_the_text_that_follows(run: Run, model: nn.Module) -> Findings:
    """Otherwise a row starts with the memory of another passage, or of the very tokens that it is to predict."""
    cause = "the windows are shuffled, overlap or skip a token. Start each from zeros, or cut the text into B rows."
    if scored := evaluation.misplaced_state(run):
        message = "in evaluation, the state is carried into a batch whose rows do not continue the last"
        yield Doubtful(message, scored.location, cause=cause)
    if stuck := states.stuck_state(run):
        message = "each row continues the batch before, but every batch starts from one and the same state"
        raise Doubtful(message, stuck.location, cause="the state that the model returns is dropped.")
    pairs = ((a, b, states.carrier(a, b)) for a, b in pairwise(run.batches))
    carried = [(a.alignment, b.alignment, layer) for a, b, layer in pairs if layer and a.alignment and b.alignment]
    if len(carried) < 2:
        raise NotChecked("no state is carried from batch to batch")
    if not any(states.continues(before, after) for before, after, _ in carried):
        message = "the state is carried into a batch whose rows do not continue those of the batch before"
        raise Doubtful(message, carried[0][2].location, cause=cause)
    return "each row goes on where it stopped"
