"""The ledger, the tests, the faults and the pages made from them all agree."""

import inspect
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

from ..faults import FAULTS
from ..support.contents import WIDTH
from ..support.drawing import given
from ..support.ledger import FOLDER, chapters, claims, is_tooling, sentence, statements
from ..support.pages import DOCS, pages
from .commands import finish, start


def stated():
    return [statement for chapter in chapters() for statement in statements(chapter)]


def book():
    return [chapter for chapter in chapters() if not is_tooling(Path(chapter.__file__))]


def test_every_claim_is_stated_by_exactly_one_test_or_says_why_not():
    should_be = Counter(id for id, entry in claims().items() if "untested" not in entry)
    saw = Counter(id for id, _ in stated())

    assert not should_be - saw, f"no test states {list(should_be - saw)}"
    assert not saw - should_be, f"stated twice, or missing from claims.toml: {list(saw - should_be)}"


def test_every_test_in_the_book_names_its_claim_and_says_why_it_matters():
    explained = {test for _, test in stated() if test.__doc__}

    for chapter in book():
        tests = {name: test for name, test in vars(chapter).items() if name.startswith("test_")}
        assert [name for name, test in tests.items() if test not in explained] == []


def test_every_claim_fits_on_a_line_of_the_table_of_contents():
    def line(id, test):
        counts = "4 back ends, " if "backend" in inspect.signature(test).parameters else ""
        counts += "9 faults" if any(fault.claim == id for fault in FAULTS) else ""
        return f"ok   {sentence(test.__name__)}" + (f" ({counts.rstrip(', ')})" if counts else "")

    assert [text for chapter in book() for each in statements(chapter) if len(text := line(*each)) > WIDTH] == []


def test_every_claim_has_a_source_and_a_status_and_every_erratum_a_correction():
    for id, entry in claims().items():
        assert entry["tutorial"] in ("decoder", "peek", "ours"), id
        assert entry["status"] in ("holds", "experiment", "false", "trap", "ambiguous"), id
        assert ({"says", "where"} <= set(entry)) == (entry["tutorial"] != "ours"), id
        assert ("truth" in entry) == (entry["status"] in ("false", "trap", "ambiguous")), id


def test_every_fault_has_its_own_name_and_a_claim_to_catch_it():
    """A fault whose claim is misspelled would never be run."""
    assert {fault.claim for fault in FAULTS} - {id for id, _ in stated()} == set()
    assert len({fault.name for fault in FAULTS}) == len(FAULTS)


@pytest.mark.slow
def test_a_harmless_stale_or_crashing_edit_does_not_count_as_caught():
    script = """
import pytest
from spec.faults import FAULTS, Fault
edits = {"real": ("+ 1", "+ 2"), "harmless": ("+ 1", "+ 2 - 1"), "stale": ("+ 7", "+ 8"), "crashing": ("+ 1", "/ 0")}
FAULTS[:] = [Fault(name, "mask.upper-triangle", "model.attention.causal_mask", *edit) for name, edit in edits.items()]
FAULTS += [Fault(name, "config.limits", "errors.require_choice", "raise InputError", f"raise {name}")
           for name in ("KeyError", "AssertionError")]
chapters = "spec/test_01_essentials.py", "spec/tools/test_limits.py"
pytest.main([*chapters, "-vv", "-k", "catches", "-p", "no:cacheprovider"])
"""
    output = subprocess.run([sys.executable, "-c", script], cwd=FOLDER.parent, capture_output=True, text=True).stdout

    for outcome in (
        "real] PASSED",
        "harmless] FAILED",
        "stale] FAILED",
        "crashing] FAILED",
        "KeyError] FAILED",
        "AssertionError] FAILED",
    ):
        assert outcome in output


@pytest.mark.skipif(not DOCS.is_dir(), reason="an installed package has no docs")
def test_the_claim_index_and_the_errata_page_are_up_to_date():
    stale = [path.name for path, text in pages().items() if path.read_text(encoding="utf-8") != text]

    assert not stale, f"{stale} have drifted: run `python -m spec.support.pages`"


@pytest.mark.slow
def test_the_specification_runs_from_any_folder_and_reads_as_a_table_of_contents(folder):
    Path("conftest.py").write_text("raise SystemExit('the user has tests of their own')", encoding="utf-8")

    lines = finish(start("spec -v test_01_essentials.py spec/tools/test_schedule.py -k", "not tied")).splitlines()

    assert lines[lines.index("The six facts to know first") + 3].endswith(
        "above the diagonal and zero elsewhere (1 fault)"
    )
    assert lines[lines.index("Tooling") + 1].startswith("ok   schedule (")
    assert not any("tied" in line or "PASSED" in line for line in lines)


def test_hypothesis_draws_the_values_in_tensors_as_well_as_their_sizes():
    values = set()

    @given(size=st.just(1))
    def draw(size):
        values.add(torch.rand(size).item())

    draw()

    assert len(values) > 10
