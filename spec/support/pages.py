"""Writes docs/claims.md and docs/errata.md from the ledger and the tests: `python -m spec.support.pages`."""

import inspect
from pathlib import Path

from ..faults import FAULTS
from .ledger import FOLDER, chapters, claims, sentence, statements

DOCS = FOLDER.parent / "docs"
NOTICE = "<!-- Written by `python -m spec.support.pages` from spec/claims.toml and the tests. -->"
ERRATA = [
    ("false", "false statements", "It says"),
    ("ambiguous", "wording that is easily misread", "It says"),
    ("trap", "traps", "It does"),
]


def claim_index(tests):
    lines = [NOTICE, "# Claims", "", "What each tutorial claims, in its own order, and then what we add."]
    lines += ["The [reading guide](reading.md) explains the columns. The statuses are model-labelled."]
    for tutorial in ("decoder", "peek"):
        lines += ["", f"## The {tutorial} tutorial", "", *_header("Where", "Claim", "Status", "Test", "Faults caught")]
        for id, entry in _of(tutorial):
            lines.append(_row(entry["where"], entry["says"], entry["status"], _test_of(id, entry, tests), _caught(id)))
    lines += ["", "## Our own", "", *_header("Claim", "Test", "Faults caught")]
    ours = dict(_of("ours"))
    return lines + [_row(sentence(tests[id].__name__), _link(id, tests), _caught(id)) for id in tests if id in ours]


def errata(tests):
    lines = [NOTICE, "# Errata", "", "Where the tutorials are wrong, and where their code misleads."]
    lines += ["Each test shows the counterexample and the right behaviour. The verdicts are model-labelled."]
    for tutorial in ("decoder", "peek"):
        for status, title, column in ERRATA:
            lines += ["", f"## The {tutorial} tutorial: {title}", "", *_header("Where", column, "The truth", "Test")]
            for id, entry in _of(tutorial):
                if entry["status"] == status:
                    lines.append(_row(entry["where"], entry["says"], entry["truth"], _test_of(id, entry, tests)))
    return lines


def pages():
    tests = {id: test for chapter in chapters() for id, test in statements(chapter)}
    return {
        DOCS / name: "\n".join(page(tests)) + "\n" for name, page in [("claims.md", claim_index), ("errata.md", errata)]
    }


def _of(tutorial):
    return [(id, entry) for id, entry in claims().items() if entry["tutorial"] == tutorial]


def _test_of(id, entry, tests):
    return _link(id, tests) if id in tests else f"None: {entry['untested']}"


def _link(id, tests):
    path = Path(inspect.getfile(inspect.getmodule(tests[id])))
    lines = path.read_text(encoding="utf-8").splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.startswith(f"def {tests[id].__name__}("))
    return f"[`{id}`](../spec/{path.relative_to(FOLDER).as_posix()}#L{line})"


def _caught(id):
    return ", ".join(fault.name for fault in FAULTS if fault.claim == id)


def _header(*names):
    return [_row(*names), "|---" * len(names) + "|"]


def _row(*cells):
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
