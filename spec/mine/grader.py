"""The pytest plugin behind `--mine`: it selects the claims about pieces, judges each piece and shows the progress."""

import inspect
from collections import Counter
from functools import partial

import pytest
import torch

from ..support.ledger import FOLDER, claims
from .blame import excuses, replaced_by_ours
from .lesson import lesson
from .pieces import SHEET, code_of, stub_that_raised
from .trial import Trial

RIGHT, WRONG, UNWRITTEN = "right", "wrong", "not written yet"


class Grader:
    def __init__(self, namespace):
        self.pieces = {name: namespace[name] for name in SHEET if name in namespace}
        self.piece_by_claim = {id: entry["piece"] for id, entry in claims().items() if "piece" in entry}
        self.verdicts = {}  # for each piece that is not right
        self.held, self.lessons, self.selected = Counter(), [], []
        self.running = False

    def pytest_ignore_collect(self, collection_path):
        return True if collection_path.is_dir() and collection_path.parent == FOLDER else None

    def piece_of(self, test):
        marker = test.get_closest_marker("claim")
        return marker and self.piece_by_claim.get(marker.args[0])

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, config, items):
        yield
        config.hook.pytest_deselected(items=[item for item in items if not self.piece_of(item)])
        items[:] = sorted(filter(self.piece_of, items), key=lambda item: list(SHEET).index(self.piece_of(item)))
        self.selected = list(dict.fromkeys(map(self.piece_of, items)))
        for item in items:
            item.user_properties.append(("piece", self.piece_of(item)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        name = self.piece_of(pyfuncitem)
        if name not in self.pieces:
            self._skip(name, UNWRITTEN)
        if self.verdicts.get(name) in (WRONG, UNWRITTEN):
            pytest.skip(f"{name}: {self.verdicts[name]}")
        if failures := self._trial(pyfuncitem).run(until_failure=True).failures:
            self._fail_or_excuse(pyfuncitem, failures[0].error)
        self.held[name] += len(pyfuncitem.get_closest_marker("claim").args)
        return True

    def _trial(self, item):
        name, known = (
            self.piece_of(item),
            {"device": torch.device(item.config.getoption("--device")), "backend": "auto"},
        )
        fixtures = {fixture: known[fixture] for fixture in inspect.signature(item.obj).parameters}
        return Trial(item.obj, fixtures, name, self.pieces[name])

    def _fail_or_excuse(self, item, error):
        name, stub = self.piece_of(item), stub_that_raised(error)
        if owner := next((other for other, piece in self.pieces.items() if stub in code_of(piece)), None):
            self._skip(name, UNWRITTEN if owner == name else f"waits for {owner}")
        broken = [other for other in self.verdicts if other != name and other in self.pieces]
        if broken and (used := excuses(partial(self._trial, item), self.pieces, broken)):
            self._skip(name, f"waits for {used[0]}")
        self.verdicts[name] = WRONG
        with replaced_by_ours(self.pieces, broken):
            others = [] if isinstance(error, TimeoutError) else item.session.items
            trials = [self._trial(other).run() for other in others if self.piece_of(other) == name]
            calls = [attempt.call for trial in trials for attempt in trial.attempts]
            self.lessons.append(
                lesson(self._trial(item).run(), item.get_closest_marker("claim").args, self.pieces, calls)
            )
        pytest.fail(self.lessons[-1], pytrace=False)

    def _skip(self, name, verdict):
        self.verdicts[name] = verdict
        pytest.skip(f"{name}: {verdict}")

    def progress(self):
        totals = Counter(self.piece_by_claim.values())
        return {
            name: self.verdicts.get(name, RIGHT if self.held[name] == totals[name] else "not fully checked")
            for name in self.selected
        }

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        self.running = session.config.option.verbose < 2
        session.config.pluginmanager.get_plugin("terminalreporter").showfspath = False
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self):
        category, letter, word = yield
        return (category, "", "") if self.running else (category, letter, word)

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not session.config.option.collectonly and not self._any_held():
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def _any_held(self):
        return any(name not in self.verdicts for name in self.held)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter):
        """pytest's own list of failures gives way to the first thing to fix."""
        failed = terminalreporter.stats.get("failed", [])
        terminalreporter.stats["failed"] = [report for report in failed if report.longreprtext not in self.lessons]
        yield
        terminalreporter.stats["failed"] = failed
        progress = self.progress()
        for name, verdict in progress.items():
            terminalreporter.write_line(f"{name:26}{verdict}", green=verdict == RIGHT, red=verdict == WRONG)
        if self.lessons:
            terminalreporter.write_line(f"\nFix first: {self.lessons[0]}")
        elif unwritten := [name for name, verdict in progress.items() if verdict == UNWRITTEN]:
            terminalreporter.write_line(f"\nWrite next: {unwritten[0]}")
