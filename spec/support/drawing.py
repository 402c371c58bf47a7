"""hypothesis's `given`, with torch's seed among what is drawn: so the values vary, as well as the sizes."""

import hypothesis
import torch
from hypothesis import strategies as st


class TorchRandom:
    """torch's generator in the form that hypothesis seeds: with 0 for a pinned example, and otherwise as drawn."""

    seed = staticmethod(torch.default_generator.manual_seed)
    getstate = staticmethod(torch.get_rng_state)
    setstate = staticmethod(torch.set_rng_state)


hypothesis.register_random(_TORCH := TorchRandom())  # it keeps only a weak reference


@st.composite
def _after_a_seed(draw, strategy):
    hypothesis.note(f"torch_seed={draw(st.random_module()).seed}")
    return draw(strategy)


def given(**strategies):
    def decorate(test):
        first = next(iter(strategies))
        test = hypothesis.given(**strategies | {first: _after_a_seed(strategies[first])})(test)
        test.strategies = strategies  # for the search for a reader's smallest failure
        return test

    return decorate
