"""What a script's data must be. Names say which is which, so these laws only warn."""

from itertools import islice

from torch import nn

from ...probe.guesses import FEWEST_LABELS, MOST_UNKNOWN, SPLITS_AT_BLANKS
from ...probe.script.run import Run
from ...probe.script.variables import defined_at, lines_matching
from ..diagnosis import evaluation, splits, vocabularies
from ..law import Doubtful, Findings, NotChecked, step_law


@step_law("split")
def held_out_text_is_not_trained_on(run: Run, model: nn.Module) -> Findings:
    """Its loss is the only sign of memorising. On text that was trained on, that loss falls for ever."""
    if place := splits.unseeded_split():
        message = "a run that resumes draws another split, and holds out what the run before trained on"
        yield Doubtful(message, place, cause="no seed is set.")
    if place := splits.score_of_a_training_batch(run):
        raise Doubtful("this score is of the very batches that were trained on", place)
    if place := evaluation.score_printed_twice():
        raise Doubtful("the training score is printed again, as the held-out one", place)
    if alias := splits.alias_of_the_training_data(run):
        raise Doubtful(f"`{alias}` is the training data itself", defined_at(alias))
    held_out, trained, training_set = splits.held_out_in(run), splits.rows_trained_on(run), splits.training_set(run)
    if not held_out or not (trained or training_set):
        raise NotChecked("no held-out data was found")
    for part in held_out:
        place = defined_at(part.name)
        if part.holds(trained):
            cause = "the sets are swapped or the same, the text repeats, or overlapping windows are split at random."
            raise Doubtful(f"the batches that were trained on are in `{part.name}`", place, cause=cause)
        if training_set and training_set.holds(part.rows):
            cause = "both come from the same text, the text repeats, or overlapping windows are split at random."
            raise Doubtful(f"the rows of `{part.name}` are in the training data", place, cause=cause)
        if training_set and part.is_far_larger_than(training_set):
            message = f"`{part.name}` is {part.size / training_set.size:.0f} times as large as the training data"
            raise Doubtful(message, place, cause="the two slices are swapped.")
    return f"`{held_out[0].name}` is other text"


@step_law("vocabulary")
def each_token_has_one_id_of_its_own(run: Run, model: nn.Module) -> Findings:
    """The model sees only ids, so it trains as well whatever they stand for."""
    if frozen := vocabularies.frozen_token(run):
        message = f"padding_idx keeps the vector of token {frozen.kwargs['padding_idx']} at zero, but texts hold it"
        yield Doubtful(message, frozen.location, cause="no id is set aside for padding.")
    for name, sign in islice(vocabularies.leftovers(run), 1):
        yield Doubtful(f"`{name}` {sign}, and the model learns to write that", defined_at(name))
    if idle_marker := vocabularies.idle_marker(run):
        name, marker = idle_marker
        cause = "the tokens were learnt with that mark, but the text is encoded without it."
        yield Doubtful(f"the tokens of `{name}` that hold {marker!r} never occur", defined_at(name), cause=cause)
    if not (found := vocabularies.in_use(run)):
        raise NotChecked("no dict from tokens to ids was found")
    for each in found:
        name, place = f"`{each.name}`", defined_at(each.name)
        if pair := each.collision():
            yield Doubtful(f"in {name}, {pair[0]!r} and {pair[1]!r} share an id", place)
        if each.ids.get("") and (splits_at_blanks := lines_matching(SPLITS_AT_BLANKS)):  # id 0 may be padding
            cause = "split(' ') gives one for each extra space. Use split()."
            yield Doubtful(f"the empty string is a word of {name}", splits_at_blanks[0], cause=cause)
        if each.highest >= each.room:
            message = f"{name} has the id {each.highest}, but the model has {each.room} tokens"
            yield Doubtful(message, place, cause="the size is taken before the special tokens are added.")
        if each.has_the_order_of_a_set() and vocabularies.only_weights_are_saved():
            message = f"the ids of {name} differ in each process, and only the weights are saved"
            yield Doubtful(message, place, cause="they follow the order of a set(). Sort it.")
        if each.unknown and (ids := vocabularies.taught_ids(run, found)).total() >= FEWEST_LABELS:
            share = ids[each.ids[each.unknown]] / ids.total()
            message = f"{share:.0%} of the text becomes {each.unknown!r}"
            if share > 0.01 and (idle := each.idle_capitals(ids)) > 0.05:
                message += f", while the {idle:.0%} of {name} that have capitals never occur"
                yield Doubtful(message, place, cause="the text is lower-cased, but not the one that it was built from.")
            elif share > MOST_UNKNOWN:
                cause = "the vocabulary is too small, or was built from text that was split or cased in another way."
                yield Doubtful(message, place, cause=cause)
    if lost := vocabularies.lost_letters(run, found):
        message = f"no token holds {' or '.join(map(repr, lost))}, although the text is full of them"
        cause = r"the text is cleaned with a filter such as r'\t\n', which names letters."
        yield Doubtful(message, defined_at(found[0].name), cause=cause)
    if inverse := vocabularies.wrong_inverse(run, found):
        yield Doubtful(f"`{inverse}` does not turn ids back into their tokens", defined_at(inverse))
    if own := vocabularies.held_outs_own(run, found):
        message = f"`{own}` gives tokens other ids than those of training"
        yield Doubtful(message, defined_at(own), cause="each set builds its own vocabulary.")
    return f"in `{found[0].name}`"
