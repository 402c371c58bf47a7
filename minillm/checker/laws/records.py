"""What a script reports of its training, keeps of it, and sets for it. Names decide, so these laws only warn."""

from itertools import islice

from torch import nn

from ...probe import guesses
from ...probe.script.run import Run
from ...probe.script.variables import lines_matching
from ..diagnosis import arguments, evaluation, names, plots, records, sweeps
from ..law import Doubtful, Findings, NotChecked, step_law


@step_law("averages")
def a_total_of_losses_is_divided_by_their_number(run: Run, model: nn.Module) -> Findings:
    """A wrong mean falls as the right one does, but cannot be compared with ln V, or with another run's."""
    for name, place in records.means_of_all_epochs():
        yield Doubtful(f"this is the mean of all epochs so far, as `{name}` is never emptied", place)
    for name, place in records.overwritten_totals():
        yield Doubtful(f"`{name}` starts afresh for each batch, so its mean holds only the last", place)
    doubts = [records.doubt_about(mean, n) for mean in run.books.means if (n := records.terms_in_a_whole_run(mean))]
    if not doubts:
        raise NotChecked("no mean of several losses was seen")
    yield from {doubt.location: doubt for doubt in doubts if doubt}.values()
    return "each that was seen is"


@step_law("scores")
def a_score_is_of_the_models_own_answers_against_the_true_ones(run: Run, model: nn.Module) -> Findings:
    """Otherwise it flatters the model, or changes from one evaluation of the same weights to the next."""
    if place := evaluation.toss_for_teacher_forcing(run):
        cause = "the ratio for teacher forcing is not set to 0 there."
        yield Doubtful("in evaluation, a coin decides whether the decoder is told the answer", place, cause=cause)
    accuracies, rates = dict(evaluation.accuracies(run)), dict(evaluation.error_rates())
    if not (accuracies or rates):
        raise NotChecked("no accuracy or error rate was found")
    for place, pad in accuracies.items():
        if pad is not None:
            yield Doubtful(f"this accuracy counts the padding, id {pad}", place, cause=f"it lacks `labels != {pad}`.")
    for place in filter(rates.get, rates):
        yield Doubtful("the edit distance is divided by the length of the prediction, not of the reference", place)
    return "each is measured on the true tokens alone"


@step_law("plots")
def each_token_stands_beside_its_own_row_and_column(run: Run, model: nn.Module) -> Findings:
    """A picture of attention looks as plausible with every word one cell off."""
    if not (found := dict(plots.labellings())):
        raise NotChecked("no picture of a matrix is labelled")
    for place in islice(filter(found.get, found), 1):
        yield Doubtful("each label is one cell late", place, cause="a blank comes first, but the ticks start at 0.")
    return "no label is pushed along by a blank"


@step_law("snapshots")
def weights_that_are_set_aside_stay_as_they_were(run: Run, model: nn.Module) -> Findings:
    """Neither `=` nor `state_dict()` copies a tensor, so the best model silently becomes the last."""
    for snapshot in records.live_snapshots(run):
        message = f"`{snapshot.name}` holds the very weights that go on training"
        yield Doubtful(message, snapshot.place, cause="copy.deepcopy() is missing.")
    for name, place in dict(records.unbeatable_bests()).items():
        yield Doubtful(f"no score can beat the one that `{name}` starts at, so nothing is ever kept", place)
    for first, second in records.overwritten_loads(run):
        message = f"`{first.name}` and `{second.name}` are one model, so this load replaces the one before"
        yield Doubtful(message, second.place, cause="each checkpoint needs a model of its own.")
    if not run.books.snapshots:
        raise NotChecked("no weights were seen to be set aside")
    return "they do"


@step_law("settings")
def a_setting_is_read_somewhere(run: Run, model: nn.Module) -> Findings:
    """Otherwise a run is not the one that its settings record, and tuning them changes nothing."""
    for optimizer in run.optimizers[-1:]:
        for key in {key for group in optimizer.param_groups for key in group} - set(optimizer.defaults):
            if guesses.GROUP_SETTING.fullmatch(key) and not lines_matching(rf"(\[|get\()['\"]{key}['\"]"):
                place = next(iter(lines_matching(rf"['\"]{key}['\"]")), None)
                yield Doubtful(f"{type(optimizer).__name__} ignores a group's `{key}`", place, cause="it is misnamed.")
    if not (found := [*names.settings(), *arguments.options(), *sweeps.settings()]):
        raise NotChecked("the script has no global or option for a batch size, rate or weight decay")
    for name, place, is_read in found:
        if not is_read:
            yield Doubtful(f"`{name}` is set, but nothing reads it", place, cause="a number or a default is used.")
    return "each is"


@step_law("arguments")
def each_argument_goes_to_the_parameter_that_it_is_named_for(run: Run, model: nn.Module) -> Findings:
    """One number is as good as another to Python, so the model is built, but with other sizes than were meant."""
    if not (found := list(arguments.passed_by_position())):
        raise NotChecked("the script calls nothing of its own")
    for place, given in found:
        for parameter, word in islice(arguments.mix_ups(given), 1):
            yield Doubtful(f"`{word}` is passed as `{parameter}`", place, cause="the arguments are in another order.")
    return f"in {len(found)} calls"
