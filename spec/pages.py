"""Writes docs/claims.md and docs/errata.md from the ledger and the tests: `python -m spec.pages`."""

from .faults import FAULTS
from .ledger import FOLDER, chapters, claims, statements

DOCS = FOLDER.parent / "docs"
NOTICE = "<!-- Written by `python -m spec.pages` from spec/claims.toml and the tests. -->"
ERRATA = [
    ("false", "false statements", "It says"),
    ("ambiguous", "wording that is easily misread", "It says"),
    ("trap", "traps", "It does"),
]


def claim_index():
    ledger = claims()
    lines = [NOTICE, "# Claims", "", "Each claim and the test that states it, in reading order."]
    lines += ["The [reading guide](reading.md) explains the columns. The statuses are model-labelled."]
    for chapter in filter(statements, chapters()):
        lines += ["", f"## {chapter.__doc__.splitlines()[0].rstrip('.')}", ""]
        lines += _header("Claim", "Source", "Status", "Test", "Faults caught")
        for id, test in statements(chapter):
            caught = ", ".join(fault.name for fault in FAULTS if fault.claim == id)
            lines.append(_row(f"`{id}`", ledger[id]["tutorial"], ledger[id]["status"], _link(test), caught))
    return lines


def errata():
    tests = {id: test for chapter in chapters() for id, test in statements(chapter)}
    lines = [NOTICE, "# Errata", "", "Where the tutorials are wrong, and where their code misleads."]
    lines += ["Each test shows the counterexample and the right behaviour. The verdicts are model-labelled."]
    for tutorial in ("decoder", "peek"):
        for status, title, column in ERRATA:
            lines += ["", f"## The {tutorial} tutorial: {title}", "", *_header(column, "The truth", "Test")]
            for id, entry in claims().items():
                if (entry["tutorial"], entry["status"]) == (tutorial, status):
                    test = _link(tests[id], f"`{id}`") if id in tests else f"None: {entry['untested']}"
                    lines.append(_row(entry["says"], entry["truth"], test))
    return lines


def pages():
    return {DOCS / "claims.md": "\n".join(claim_index()) + "\n", DOCS / "errata.md": "\n".join(errata()) + "\n"}


def _link(test, text=None):
    file = test.__module__.rpartition(".")[2]
    return f"[{text or test.__name__.removeprefix('test_').replace('_', ' ')}](../spec/{file}.py)"


def _header(*names):
    return [_row(*names), "|---" * len(names) + "|"]


def _row(*cells):
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
