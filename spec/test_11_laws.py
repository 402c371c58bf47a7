"""The laws that every causal language model obeys, whoever wrote it.

They are stated in minillm/checker/laws/, because `minillm check` runs them too. Here they judge our two models, or
with `pytest spec --model=FILE.py:NAME`, yours.
"""

import warnings

import pytest

from minillm.checker.law import LAWS


@pytest.mark.parametrize("law", LAWS.values(), ids=lambda law: law.test.__name__)
def test_law(law, subjects):
    results = []
    for subject in subjects:
        with subject.held():
            results.append(law.judge(subject))

    for result in results:
        if not result.ok:
            pytest.fail(str(result), pytrace=False)
        if result.verdict == "warn":
            warnings.warn(str(result), stacklevel=1)
    if all(result.verdict == "not checked" for result in results):
        pytest.skip(f"not checked: {results[0].message}")
