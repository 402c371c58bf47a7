"""What a script's own decoding must do. It was watched after training, while the model named known tokens."""

from torch import nn

from ...probe.script.run import Run
from ..diagnosis import decoding
from ..law import Broken, Doubtful, NotChecked, step_law


@step_law("decoding", follows_from=("generation", "sampling"))
def the_token_that_the_model_is_sure_of_is_its_next_input(run: Run, model: nn.Module) -> str:
    """Wrong decoding gives poor text, which looks like a model that needs more training."""
    if not (loops := decoding.loops_in(run)):
        raise NotChecked("no loop was seen that feeds the model its own tokens")
    for loop in loops:
        first, place = loop.first, loop.first.pick or loop.first.site
        if loop.takes_another_position:
            raise Broken(
                "the next token comes from another position than the last", place, cause="the index is not -1."
            )
        if loop.goes_astray:
            cause = "an axis is wrong, the softmax is applied twice, or a rank is taken for an id."
            verdict = Broken if first.draw else Doubtful  # it may be scoring a text, a prefix at a time
            raise verdict("the next input is not the token that the model is sure of", place, cause=cause)
        if loop.forgets:
            cause = "the state or cache is not passed on, or the text is cut to its last token."
            raise Broken("the model is shown only the latest token, and nothing before it", first.site, cause=cause)
        if first.unread is not None:
            raise Doubtful("these probabilities are never used, so no option changes the text", first.softmax)
        if first.draw and (failure := decoding.wrong_draw(first.draw, place)):
            raise failure
        if (token := decoding.ending_in(loop, run)) is not None:
            message = f"the prompt ends in token {token}, which ended every text in training"
            raise Doubtful(message, first.site, cause="the prompt is encoded with its end token.")
    return "each token follows from the last position"
