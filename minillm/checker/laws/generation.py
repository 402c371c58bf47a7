"""What `generate` must write. It is tried on logits that are fixed or sharpened, so that its draws can be foreseen."""

from ...probe.crash import Crash
from ..anatomy import Anatomy
from ..diagnosis import generation, sampling
from ..law import Broken, Doubtful, Findings, NotChecked, law
from ..subject import Subject


@law("generation", follows_from=("causal", "rows", "prefix", "cache", "logits", "finite", "shapes"))
def each_new_token_follows_from_the_last_position_of_its_own_row(model: Subject) -> Findings:
    """Any token looks plausible in an untrained model's text, and a trained one merely seems a little worse."""
    writer = generation.writer_of(model)
    if generation.returns_only_its_window(writer):
        cause = "the text itself is cropped, and not a copy for the model."
        yield Doubtful("past the context, `generate` loses the beginning of its text", writer.location, cause=cause)
    generation.require_best_tokens(writer, writer.prompts(writer.rows), 4)
    generation.require_greedy_options(writer)
    generation.require_the_whole_text_to_count(writer)
    if prompt := generation.prompt_that_fills_the_context(writer):
        try:
            generation.require_best_tokens(writer, writer.prompts(1, prompt), 4)
        except Crash as crash:
            if not crash.is_a_refusal:
                message = f"past the context of {model.profile.context}, `generate` raised {crash}"
                verdict = Doubtful if writer.counts_the_prompt else Broken  # there the caller names the length
                raise verdict(
                    message, writer.location, cause="the text is not cropped to its latest tokens."
                ) from crash
        trained = model.seen.length or model.profile.context
        if trained < model.profile.context - 1 and Anatomy.of(model, repeated=True).learns_a_table_of_positions:
            message = f"training shows {trained} positions, but `generate` uses all {model.profile.context}"
            raise Doubtful(message, writer.location, cause="the later rows of the position table are still random.")
    if writer.rows > 1 and writer.names["eos_token_id"]:
        generation.require_separate_ends(writer)
    return "it writes as many of the best tokens as were asked for" + (", also past the context" if prompt else "")


@law("sampling", follows_from=("generation", "logits", "finite"))
def draws_follow_temperature_top_k_and_top_p(model: Subject) -> str:
    """One option is varied at a time. All the logits are negative, so that a fill of 0 for a dropped token shows."""
    draws = sampling.Draws(generation.writer_of(model))
    if not (settings := draws.settings()):
        raise NotChecked("`generate` does not sample")
    for setting in settings:
        if failure := draws.mismatch(**setting):
            raise failure
    if draws.rewards_repeats():
        cause = "a negative logit that is divided grows. Multiply those by the penalty."
        raise Broken("the repetition penalty makes a repeat more likely", draws.writer.location, cause=cause)
    return f"under {len(settings)} settings"
