"""Finds the known mistake that gives what the reader's piece gave, in every call."""

from copy import deepcopy

import torch

from ..support.observe import count_parameters, matrices_of
from ..support.planting import WITH_NORMS, in_the_form_of, on_cpu
from .mistakes import FORMULAS, RESULTS, SURPLUSES
from .pieces import OURS


def name_of_mistake(piece, calls):
    return _by_weights(piece, calls) or _by_results(piece, calls)


def _by_weights(piece, calls):
    def count(module):
        return sum(map(torch.numel, matrices_of(module))) if piece == "Seq2Seq" else count_parameters(module)

    built = [(call.sizes, call.module) for call in calls if call.module is not None]
    surpluses = [count(module) - count(OURS[piece](*sizes)) for sizes, module in built]
    for name, surplus in SURPLUSES.get(piece, {}).items():
        if any(surpluses) and surpluses == [surplus(*sizes) for sizes, _ in built]:
            return name
    return None


def _by_results(piece, calls):
    calls = [call for call in calls if call.result is not None and (piece not in FORMULAS or call.is_exact)]
    if _gives(FORMULAS.get(piece, OURS[piece]), calls):  # the fault lies elsewhere than in the results
        return None
    return next((name for name, mistake in RESULTS[piece].items() if _gives(mistake, calls)), None)


def _gives(mistake, calls):
    return all(any(_agree(call.result, result) for result in _results(mistake, call)) for call in calls)


def _results(mistake, call):
    if call.planted:
        for w in call.planted.conventions():
            yield in_the_form_of(call.result, mistake(w, *on_cpu(call.arguments)))
    else:
        yield mistake(*deepcopy(call.arguments))


def _agree(saw, result):
    try:
        saw, result = (torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in (saw, result))
    except TypeError, ValueError:  # the reader returned something else than numbers
        return False
    return saw.shape == result.shape and saw.allclose(result, WITH_NORMS, WITH_NORMS, equal_nan=True)
