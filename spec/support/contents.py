"""Makes `pytest spec -v` a table of contents. For pytest's own line a test, use -vv."""

from collections import Counter, defaultdict

import pytest

from .ledger import is_tooling, sentence

WIDTH = 100


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    is_distributed = getattr(config.option, "numprocesses", None)  # results would come in any order
    if terminal and config.option.verbose == 1 and not (config.option.collectonly or is_distributed):
        config.option.verbose, terminal.showfspath = 0, False
        config.pluginmanager.register(Contents(terminal))


def line_of(item):
    """The heading and the text of the line that reports this test."""
    if is_tooling(item.path):
        return "Tooling", item.path.stem.removeprefix("test_").replace("_", " ")
    law = parameters(item).get("law")
    return item.module.__doc__.splitlines()[0].rstrip("."), sentence(law.test.__name__ if law else item.originalname)


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def folded(items):
    """What one line stands for."""
    faults = sum(bool(parameters(item).get("fault")) for item in items)
    backends = sum("backend" in parameters(item) for item in items if not parameters(item).get("fault"))
    counts = {"test": len(items)} if is_tooling(items[0].path) else {"back end": backends, "fault": faults}
    said = ", ".join(f"{count} {name}{'s' if count > 1 else ''}" for name, count in counts.items() if count)
    return f" ({said})" if said else ""


class Contents:
    def __init__(self, terminal):
        self.terminal, self.heading, self.running = terminal, None, False
        self.outcomes = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        self.lines, self.line_by_test = defaultdict(list), {}
        for item in session.items:
            self.line_by_test[item.nodeid] = line = line_of(item)
            self.lines[line].append(item)
        self.running = True
        try:
            return (yield)
        finally:
            self.running = False
            for line in list(self.lines):  # if the run was cut short
                self._write(line)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self):
        category, letter, word = yield
        return (category, "", "") if self.running else (category, letter, word)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome

    def pytest_runtest_logfinish(self, nodeid):
        if self.lines[line := self.line_by_test[nodeid]][-1].nodeid == nodeid:
            self._write(line)

    def _write(self, line):
        (heading, text), items = line, self.lines.pop(line)
        outcomes = Counter(self.outcomes[item.nodeid] for item in items if item.nodeid in self.outcomes)
        if not outcomes:
            return
        if heading != self.heading:
            self.heading = heading
            self.terminal.write_line(f"\n{heading}", bold=True)
        if outcomes["failed"]:
            self.terminal.write_line(f"FAIL {text}", red=True)
        elif passed := [item for item in items if self.outcomes.get(item.nodeid) == "passed"]:
            self.terminal.write_line(f"ok   {text}{folded(passed)}")
        else:
            self.terminal.write_line(f"skip {text}", yellow=True)
