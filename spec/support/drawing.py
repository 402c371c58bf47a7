"""hypothesis's `given` and `example`, with torch's seed among what is drawn: so values vary, as well as sizes."""

import inspect
from functools import wraps

import hypothesis
import torch
from hypothesis import strategies as st


def given(**strategies):
    def decorate(test):
        @wraps(test)
        def seeded(torch_seed, *args, **kwargs):
            torch.default_generator.manual_seed(torch_seed)
            test(*args, **kwargs)

        signature = inspect.signature(test)
        seed = inspect.Parameter("torch_seed", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        seeded.__signature__ = signature.replace(parameters=[seed, *signature.parameters.values()])
        return hypothesis.given(torch_seed=st.integers(0, 2**32), **strategies)(seeded)

    return decorate


def example(**arguments):
    return hypothesis.example(torch_seed=0, **arguments)
