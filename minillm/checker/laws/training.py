"""What a model is taught."""

import math

from ..diagnosis import labels, losses
from ..law import Broken, Doubtful, NotChecked, law
from ..subject import Subject


@law("loss", follows_from=("logits", "finite"))
def a_built_in_loss_is_the_cross_entropy_of_the_logits(model: Subject) -> str:
    """A wrong loss still falls. So vary the labels, and see whether it follows the cross-entropy computed here."""
    loss = losses.Loss(model)
    if loss.values.isnan().any():
        raise Doubtful(
            "the loss on random labels is NaN", loss.location, cause="it ignores all of them, or takes log(0)."
        )
    if not (fit := loss.as_cross_entropy()):
        raise loss.wrong()
    if not loss.reads_labels and fit.shift == 0 and not model.shifts_its_target:
        raise loss.wrong("each token is scored against itself: the labels are not shifted.", shift=1)
    if fit.scale_is(fit.count, len(loss.ids), fit.count / len(loss.ids), 1 / math.log(2)):
        raise Doubtful(f"the loss is {fit.scale:.3g} times the mean cross-entropy: a sum, or in bits", loss.location)
    if not (fit.scale_is(1) or loss.is_smoothed(fit)):
        raise loss.wrong(f"it is scaled by {fit.scale:.3g}: divided by the wrong count, perhaps.", fit.shift)
    if loss.lacks_the_softmax(fit):
        raise loss.wrong("nll_loss is given logits, but needs log-probabilities.", fit.shift)
    if ignored := loss.counts_ignored_labels(fit):
        raise loss.wrong("ignored labels are left out of the sum, but counted in the mean.", fit.shift, *ignored)
    if surprise := loss.defies_custom(fit):
        raise Doubtful(surprise, loss.location, cause="none, if your batches agree. An adapter's `batches` settles it.")
    return loss.describe(fit)


@law("labels")
def each_label_is_the_next_input(model: Subject) -> str:
    """The shift must happen exactly once, in the batches or in the loss. With none the model learns to copy."""
    if model.adapter.batches is None:
        raise NotChecked("needs an adapter with `batches`")
    shift = 0 if labels.loss_shifts(model) else 1
    rows = list(labels.labelled_rows(model, model.adapter.batches))
    scored = [(row, t) for row, (x, y) in enumerate(rows) for t in labels.scored(x, y, shift)]
    if not scored:
        raise NotChecked("the batches hold no label that can be compared with an input")
    for row, t in scored:
        x, y = rows[row]
        if y[t] != x[t + shift]:
            raise labels.mislabelled(rows, row, t, shift)
    if shift and len({x[0] for x, _ in rows}) > 2 and all(y[-1] == x[0] for x, y in rows):
        raise Broken("each row's last label is its own first token", cause="roll() wraps round. Ignore the last label.")
    return f"{len(scored):,} labels are shifted once, by the {'batches' if shift else 'loss'}"
