"""What may reach a prediction, and what must."""

import torch

from ...probe import guesses
from ...probe.convention import is_written_batch_first
from ...probe.leak import difference
from .. import cases
from ..diagnosis import caches, leaks, reference
from ..law import Doubtful, NotChecked, law
from ..subject import Subject
from ..twins import Twins


@law("causal")
def no_position_sees_the_future(model: Subject) -> str:
    """A model that sees the next token learns to copy it. Its loss falls beautifully, and it writes nonsense."""
    if model.convention.last_only and model.seen.scores_only_the_end:
        return "training scores only what follows the whole input"
    lengths = []
    for twins in cases.changed_futures(model):
        if twins.gap():
            raise leaks.future_leak(twins)
        if twins.are_taken():
            lengths.append(twins.a.size(1))
    model.set(shaken=True)
    for step, twins in enumerate(cases.changed_labels(model)):
        if twins.gap():
            raise leaks.own_label(twins, step)
    if not leaks.could_have_shown(model):
        raise NotChecked("there is no earlier prediction that a later token could have moved")
    if model.doubt > guesses.DOUBTFUL:
        raise NotChecked(f"later tokens move earlier logits by {model.doubt:.2g}: a leak or rounding, without float64")
    return f"{len(lengths)} changed futures, up to length {max(lengths):,}, moved no earlier position in either mode"


@law("rows", follows_from=("causal",))
def the_rows_of_a_batch_are_independent(model: Subject) -> str:
    """Which texts share a batch is an accident. If they affect each other, one text alone behaves like none seen."""
    if model.convention.rows == 1:
        raise NotChecked("the model takes one row at a time")
    for twins in cases.changed_neighbours(model):
        if twins.gap():
            raise leaks.row_leak(twins)
    is_inferred = model.convention.call.sequence_first and not model.adapter.sequence_first
    if is_inferred and is_written_batch_first(model.module):
        raise leaks.perhaps_batch_first(model)
    return "a row is the same alone and beside any others"


@law("past", follows_from=("causal", "rows", "finite"))
def the_past_matters(model: Subject) -> str:
    """A model that ignores everything is perfectly causal."""
    model.set(shaken=True)
    for length in (model.convention.length, *cases.some_lengths(model)):
        ids = model.tokens(model.convention.rows, length)
        other_past = torch.cat([model.others(ids)[:, :-1], ids[:, -1:]], dim=1)
        other_end = torch.cat([ids[:, :-1], model.others(ids)[:, -1:]], dim=1)
        if model.takes(ids) and leaks.last_prediction_moves(model, ids, other_past):
            if model.convention.last_only and not leaks.last_prediction_moves(model, ids, other_end):
                cause = "another position than the last is read, or a loop stops one step short."
                raise Doubtful("the latest token does not move the prediction", cause=cause)
            return "earlier tokens move the last prediction"
    raise leaks.no_past(model)


@law("prefix", follows_from=("causal", "deterministic", "rows"))
def a_prefix_gives_the_same_logits_as_the_full_run(model: Subject) -> str:
    """Training sees whole texts and generation sees their beginnings. Even the length of the future must not matter."""
    if model.convention.last_only and model.seen.scores_only_the_end:
        raise NotChecked("training scores only what follows the whole input")
    if model.seen.crops_the_source:
        raise NotChecked("the script's masks do not let the target be cut without its source")
    model.set(shaken=True)
    tried = 0
    for ids, cut in cases.prefixes(model):
        twins = Twins(model, ids, ids[:, :cut], upto=cut)
        if twins.gap():
            raise leaks.length_leak(twins)
        if twins.are_taken():
            tried += 1
    if not tried or (model.convention.last_only and not model.profile.states):
        raise NotChecked("the model gives no two lengths to compare")
    return f"{tried} prefixes agree with their full runs"


@law("cache", follows_from=("causal", "rows", "prefix"))
def a_cache_changes_nothing_however_the_text_is_cut(model: Subject) -> str:
    """One token at a time needs no mask, so it hides a wrong one. Several tokens after a cache do not."""
    model.set(shaken=True)
    if not (model.cached or model.find_cache()):
        raise NotChecked("needs a model that takes a cache, or an adapter with `cached`")
    lengths = []
    for ends in cases.chunkings(model):
        ids = model.tokens(min(2, model.convention.rows), ends[-1])
        if gap := caches.gap(model, ids, ends):
            raise caches.stale(model, ids, ends, gap)
        if gap is not None and len(ends) > 1:
            lengths.append(ends[-1])
    if not lengths:
        raise NotChecked("the model refused every second chunk")
    return f"{len(lengths)} ways of cutting a text, up to length {max(lengths):,}, agree with one pass"


@law("source", follows_from=("finite", "rows"))
def a_decoder_uses_its_source(model: Subject) -> str:
    """A decoder that ignores its encoder still learns what answers look like, so its loss falls a long way."""
    if not model.convention.call.source:
        raise NotChecked("the model reads no source")
    model.set(shaken=True)
    before, after = model.with_two_sources()  # only the last row's source differs
    if difference(before[:-1], after[:-1], model.tolerance):
        message = "changing one row's source moved another row's logits"
        raise leaks.wrong_source(model, message, "the encoder lacks batch_first=True.", "not moved[:-1].any()")
    if not difference(before[-1], after[-1], model.tolerance / 10):
        message = "changing the source moved no logit"
        raise leaks.wrong_source(model, message, "the encoder's result never reaches the decoder.", "moved[-1]")
    return "each row's logits follow its own source"


@law("reference", follows_from=("finite",))
def the_logits_are_those_of_the_reference(model: Subject) -> str:
    """When weights are ported, every shape can fit while heads or rotary pairs are laid out in another order."""
    if model.adapter.reference is None:
        raise NotChecked("needs an adapter with `reference`")
    with reference.subject_of(model.adapter.reference).held() as other:
        tolerance = max(guesses.CLEARLY, model.tolerance, other.tolerance)
        inputs = [model.tokens(model.profile.fewest_rows, length) for length in cases.some_lengths(model)]
        if not (inputs := [ids for ids in inputs if model.takes(ids) and other.takes(ids.to(other.rig.device))]):
            raise NotChecked("the two take no input in common")
        for ids in inputs:
            if failure := reference.disagreement(model, other, ids, tolerance):
                raise failure
    return f"on {len(inputs)} lengths, up to {inputs[-1].size(1)}"
