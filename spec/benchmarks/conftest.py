"""The benchmarks are collected only under `--benchmark-only`, and end with a report of ratios."""

import pytest
import torch

from . import report

TIMINGS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--benchmark-plot", metavar="PNG", help="draw the attention benchmarks (needs matplotlib)")


def pytest_ignore_collect(config):
    return None if config.getoption("benchmark_only", False) else True


@pytest.fixture
def measure(benchmark, device, pytestconfig):
    """Time `function`, which does `flops` useful operations, as one runner's entry for one size of one kind of work."""

    def measure(function, work, size, runner, flops):
        def run():
            function()
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        run()  # compiles and warms up
        benchmark.group = f"{work} {size}"
        benchmark(run)
        timing = report.Timing(work, size, runner, benchmark.stats.stats.median, flops)
        pytestconfig.stash.setdefault(TIMINGS, []).append(timing)

    return measure


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    """After pytest-benchmark's own tables."""
    yield
    if timings := config.stash.get(TIMINGS, None):
        machine = report.machine(torch.device(config.getoption("--device")))
        terminalreporter.section("speed")
        terminalreporter.line("\n".join(report.lines(timings, machine)))
        if path := config.getoption("benchmark_plot", None):
            report.plot(timings, machine, path)
