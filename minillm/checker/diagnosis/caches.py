"""Compares a text fed in chunks, through a cache, with the same text in one pass."""

from torch import Tensor

from ...errors import InputError
from ...probe.crash import Crash
from ...probe.leak import where_runs_part
from ...probe.operations import Recording
from ..law import Broken, Doubtful, Verdict
from ..subject import Subject
from ..twins import assignment, shown


def gap(model: Subject, ids: Tensor, ends: list[int]) -> float | None:
    """How far the last chunk is from the same positions of one pass. None if such chunks are refused on purpose."""

    def both() -> tuple[Tensor, Tensor]:
        cached, whole = model.through_cache(ids, ends), model.logits(ids)
        shared = min(cached.size(1), whole.size(1))  # either may give its last position only
        return cached[:, -shared:], whole[:, -shared:]

    try:
        return model.gap(both) if model.takes(ids) else None
    except Crash as crash:
        if len(ends) == 1 and model.adapter.cached:
            raise InputError(f"cached(ids, None) must return (logits, cache), but raised {crash}") from crash
        if len(ends) == 1 or isinstance(crash.error, (NotImplementedError, AssertionError, ValueError)):
            if ends == [1, 2] and model.adapter.cached:  # a cache that takes no second token is none
                raise
            return None
        cause = "the mask is square, but with a cache there are more keys than queries."
        snippet = model.snippet(*assignment("a", ids), f"run.through_cache(a, {ends})")
        message = f"chunks of {_sizes(ends)} tokens raised {crash}"
        raise Broken(message, crash.location, cause=cause, snippet=snippet) from crash


def stale(model: Subject, ids: Tensor, ends: list[int], size: float) -> Verdict:
    """A recurrent layer's own cache is often written for one token at a time."""
    is_recurrent = any(operation.name == "conv1d" for operation in model.profile.operations)
    is_unforeseen = not model.adapter.cached and is_recurrent and len(ends) > 1 and ends[-1] - ends[-2] > 1
    return (Doubtful if is_unforeseen else Broken)(
        f"fed in chunks of {_sizes(ends)} tokens, the last chunk's logits differ from one pass's by {size:.2g}",
        _cache_culprit(model, ids, ends),
        counterexample=shown(ids),
        cause="after a cache, positions restart at 0, or the mask is skipped or aligned top-left, like is_causal.",
        snippet=model.snippet(
            *assignment("a", ids),
            f"b = run.through_cache(a, {ends})",
            f"assert (b - run.logits(a)[:, -b.size(1) :]).abs().max() < {size / 10:.0e}",
        ),
    )


def _cache_culprit(model: Subject, ids: Tensor, ends: list[int]) -> str | None:
    def same_end(whole: Tensor, chunk: Tensor) -> tuple[Tensor, Tensor] | None:
        index = tuple(slice(-size, None) for size in chunk.shape)
        return (whole[index], chunk) if whole.dim() == chunk.dim() and whole[index].shape == chunk.shape else None

    model.through_cache(ids, ends, last := Recording(ids))
    return where_runs_part(model.record(ids), last.operations, same_end, max(model.tolerance, 1e-6)).location


def _sizes(ends: list[int]) -> str:
    return " + ".join(str(end - start) for start, end in zip([0, *ends], ends, strict=False))
