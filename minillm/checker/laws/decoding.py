"""What a script's own decoding must do. It was watched after training, while the model named known tokens."""

from torch import nn

from ...probe.script.run import Run
from ..diagnosis import decoding, ending, names
from ..law import Broken, Doubtful, Findings, NotChecked, step_law

MOST_NAMES = 3  # that are reported


@step_law("decoding", follows_from=("generation", "sampling"))
def the_token_that_the_model_is_sure_of_is_its_next_input(run: Run, model: nn.Module) -> Findings:
    """Wrong decoding gives poor text, which looks like a model that needs more training."""
    if emptied := next((each for each in run.predictions if each.leaves_no_token), None):
        cause = "top-p drops the token that crosses p. Keep that one."
        raise Broken("when the model is sure of a token, the filter leaves none", emptied.softmax, cause=cause)
    loops = decoding.samplers_in(run)
    if run.rereading and not any(loop.reads_twice for loop in loops):
        cause = "the state is not set back to zeros in between."
        yield Doubtful("a prompt is read twice over, unlike any text in training", run.rereading, cause=cause)
    if extended := decoding.extended_ending(run):
        cause = "finished hypotheses are not set aside."
        yield Doubtful("a beam search goes on with a hypothesis that has ended", extended.site, cause=cause)
    if not loops:
        raise NotChecked("no loop was seen that feeds the model its own tokens")
    if run.overwrite:
        cause = "the prompt is a slice, which shares its memory. Use clone()."
        yield Doubtful("the sampler writes its tokens into the training data", run.overwrite, cause=cause)
    yield from {doubt.message: doubt for loop in loops for doubt in decoding.doubts_about(loop, run)}.values()
    for loop in loops:
        first, place = loop.first, loop.first.pick or loop.first.site
        if loop.takes_another_position:
            cause = "the index is not -1."
            raise Broken("the next token comes from another position than the last", place, cause=cause)
        if loop.ignores_the_chances:
            raise Doubtful("the next token is drawn evenly from the best few, however sure the model is", place)
        if first.draw and first.draw.takes_logits_for_chances:
            raise Broken("the logits are taken for probabilities", place, cause="the softmax is missing.")
        if loop.goes_astray:
            cause = "an axis is wrong, the softmax is applied twice, or a rank is taken for an id."
            verdict = Broken if first.draw else Doubtful  # it may be scoring a text, a prefix at a time
            raise verdict("the next input is not the token that the model is sure of", place, cause=cause)
        if loop.forgets:
            cause = "the state or cache is not passed on, or the text is cut to its last token."
            raise Broken("the model is shown only the latest token, and nothing before it", first.site, cause=cause)
        if first.draw and (failure := decoding.wrong_draw(first.draw, place)):
            raise failure
    return "each token follows from the last position"


@step_law("ending")
def what_follows_the_training_runs_too(run: Run, model: nn.Module) -> Findings:
    """Such an error comes hours later, often before anything is saved. Only a warning: the loops were cut short."""
    for name, place in list(names.undefined_names())[:MOST_NAMES]:
        yield Doubtful(f"`{name}` is defined nowhere, so this line raises a NameError when it runs", place)
    for error in filter(ending.is_the_scripts_own, run.later_errors):
        raise Doubtful(f"after its first steps, the script {ending.told(error)}", ending.place_of(error))
    if run.later_errors or not run.has_ended:
        raise NotChecked("the script's end was not seen")
    return "to its last line"
