"""Where a token stands must matter, and padding must not."""

from ...probe import guesses, sublayers
from ...probe.leak import difference
from ..anatomy import Anatomy, by_distance
from ..diagnosis import losses, places
from ..law import Broken, Doubtful, Findings, NotChecked, law
from ..subject import Subject


@law("positions", follows_from=("causal", "rows", "past", "finite"))
def order_matters_and_relative_scores_depend_only_on_distance(model: Subject) -> Findings:
    """Attention sees its keys as a bag. On one token repeated, only positions can make two places differ."""
    anatomy = Anatomy.of(model, repeated=True)
    if model.convention.call.source and not places.order_of_the_source_matters(model):
        raise Doubtful("swapping two tokens of the source moves no logit", cause="the encoder gets no positions.")
    if not (among_the_ids := list(filter(anatomy.is_among_the_ids, anatomy.attentions))):
        raise NotChecked("no self-attention was found")
    if turn := places.turn_before_the_projections(anatomy, among_the_ids[0]):
        message = "positions multiply attention's input, so scores depend on more than distance"
        yield Doubtful(message, turn.location, cause="the rotation comes too early. Apply it to q and k.")
    noise = max(guesses.CLEARLY, 10 * model.tolerance)
    for attention in anatomy.steady:
        if not sublayers.is_steady(attention.values, anatomy.length):
            start = places.first_unsteady(anatomy, attention)
            raise Doubtful("the values vary with position", start.location, cause="v is rotated as well as q and k.")
        scores = by_distance(attention)
        drift = (scores[..., 1:, 1:] - scores[..., :-1, :-1]).nan_to_num().abs().max()
        if drift > noise * (1 + scores.nan_to_num().abs().max()) and not places.learns_positions(anatomy, attention):
            message = f"two tokens' score changes by {drift:.2g} when both move one place on"
            cause = "the angles pair the features in one way and the rotation in another, or q and k turn differently."
            raise Broken(message, places.first_unsteady(anatomy, attention).location, cause=cause)
    if anatomy.steady == among_the_ids and all(by_distance(a).nan_to_num().abs().max() < noise for a in anatomy.steady):
        turn = places.first_unsteady(anatomy, among_the_ids[0])
        if turn.name == "mul" and turn.outputs[0].size(-1) != anatomy.length:
            cause = "only the queries are rotated. Turn the keys too."
            raise Broken("the rotation changes no query's choice among equal tokens", turn.location, cause=cause)
        cause = "positions are left out, are all the same, or run along another axis, such as the heads."
        place = among_the_ids[0].softmax.location
        doubt = Doubtful("no attention can tell one position from another", place, cause=cause)
        if not among_the_ids[0].weights.isfinite().all():
            raise doubt
        yield doubt  # whether or not there is a mask
    return "scores depend only on distance" if anatomy.steady else "they are in attention's input"


@law("sinusoids")
def a_fixed_table_of_positions_is_pairs_of_waves_from_fast_to_slow(model: Subject) -> str:
    """A wrong table still tells positions apart, so the model learns, only more slowly. So these are warnings."""
    anatomy = Anatomy.of(model, repeated=True)
    if rotation := places.rotary_angles(anatomy):
        step, angles = rotation
        if angles.min() < guesses.SLOWEST_TURN:
            cause = "the exponent is not i / D, with i counting in twos up to the head's width D."
            raise Doubtful("many of the rotation's waves are too slow to move", step.location, cause=cause)
        if len(angles) >= 8 and (angles < 0.11).float().mean() < 0.2:
            cause = "the position is multiplied by the power of the base, not divided, or the exponent is rounded to 0."
            raise Doubtful("the rotation has no slow waves, to tell far positions apart", step.location, cause=cause)
        return "the rotation's are"
    if not (total := anatomy.sum_with_positions) or (table := places.fixed_table(anatomy, total)) is None:
        raise NotChecked("no fixed table of positions is added")
    lengths, steps = table.norm(dim=1), (table[1] - table[0]).abs() / table.abs().max()
    if lengths.max() - lengths.min() > max(guesses.CLEARLY, model.tolerance) * lengths.max():
        cause = "a sine and its cosine have different frequencies, or one of them is not applied."
        raise Doubtful("the table's rows differ in length, unlike pairs of sin and cos", total.location, cause=cause)
    if len(steps) > 8 and (steps < 0.01).float().mean() < 0.15:
        cause = "the position is multiplied by the power of 10,000, not divided, or the exponent is rounded to 0."
        raise Doubtful("the table has no slow waves, to tell far positions apart", total.location, cause=cause)
    if ((table[0] == 0) & (steps > 0) & (steps < 3e-7)).any():  # the slowest sine should turn by 1e-4
        cause = "the exponent is 2i / E, where i counts in twos already."
        raise Doubtful("half of the table's waves are too slow to move", total.location, cause=cause)
    return "they are"


@law("padding", follows_from=("causal", "rows", "finite", "positions"))
def what_a_mask_hides_moves_no_logit(model: Subject) -> str:
    """Which texts share a batch decides how much padding each gets, so none of it may show in the result."""
    model.set(shaken=True)
    padded = places.Padded(model)
    if model.seen.is_replayed and padded.is_in_the_source_already:  # the script's masks fit no other length
        if size := padded.change_with_its_vector():
            raise padded.shift(size)
        return "the source's padding moves no logit"
    if not padded.is_possible:
        raise NotChecked("the model takes no padding mask" + (", and shows no padding id" if padded.in_source else ""))
    if padded.mask_name and (size := padded.leakage()):
        raise padded.leak(size)
    if size := difference(padded.logits(0), padded.logits(2), max(model.tolerance, guesses.DOUBTFUL)):
        raise padded.shift(size)
    return "neither what it holds nor its length matters"


@law("padded loss", follows_from=("loss",))
def padding_carries_no_loss(model: Subject) -> str:
    """It is easy to predict, so the loss looks better than it is. Only a warning: the batches may ignore it instead."""
    pad, call = places.padding_id(model, configs=True), model.convention.call
    if pad is None or set(guesses.USUALLY_UNSHIFTED) <= call.signature.parameters.keys():  # there it is -100
        raise NotChecked("the model names no padding id for its labels")
    loss = losses.Loss(model)
    if not (loss.reads_labels and (fit := loss.as_cross_entropy())):
        raise NotChecked("the loss takes no labels that could be padded")
    labels = loss.labels[0].clone()
    labels[:, 2:] = pad
    with_padding = fit.scale * losses.cross_entropy(loss.logits, labels, fit.shift).mean() + fit.extra
    if abs(loss(labels) - with_padding) < 10 * loss.tolerance:
        cause = f"the loss lacks ignore_index={pad}."
        raise Doubtful(f"labels that are padding, id {pad}, count in the loss", loss.location, cause=cause)
    return f"labels of {pad} are ignored"
