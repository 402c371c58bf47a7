"""Reads the signatures of a user's functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable


def signature_of(function: Callable) -> inspect.Signature:
    """An annotation is evaluated only when it is asked for, so it may name what was never imported."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
