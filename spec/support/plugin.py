"""How the specification runs: on which device, in which order, and against which faults."""

from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from minillm import InputError
from minillm.probe.loading import load_names
from minillm.specification import PIECES

from ..faults import FAULTS
from .ledger import reading_place

pytest_plugins = [f"{__package__}.{name}" for name in ("subjects", "contents")]

BACKENDS = ["formula", "torch", "tiled", "auto"]


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help="where models run: cpu (the default), cuda, or any that torch knows"
    )
    parser.addoption("--mine", metavar="FILE.py", help="judge these pieces instead of ours: see `minillm exercises`")


def pytest_configure(config):
    config.addinivalue_line("markers", "claim(*ids): the claims in claims.toml that this test states")
    config.addinivalue_line("markers", "slow: trains a model or starts a process; runs only under -m slow")
    if config.getoption("--device").startswith("cuda"):
        if not torch.cuda.is_available():
            raise pytest.UsageError("--device=cuda needs a GPU, and torch finds none")
        torch.backends.cudnn.rnn.fp32_precision = "ieee"  # by default a GRU on CUDA keeps only ten bits
    harmless = [HealthCheck.too_slow, HealthCheck.function_scoped_fixture]  # no fixture here keeps an example's state
    untimed = settings(deadline=None, database=None, report_multiple_bugs=False, suppress_health_check=harmless)
    settings.register_profile("quick", untimed, max_examples=20, derandomize=True)
    settings.register_profile("thorough", untimed, max_examples=200, derandomize=False)
    settings.register_profile("unshrunk", settings.get_profile("quick"), phases=[Phase.explicit, Phase.generate])
    settings.load_profile(config.getoption("--hypothesis-profile", None) or "quick")
    if (file := config.getoption("--mine")) is not None:
        if config.getoption("--model") or getattr(config.option, "numprocesses", None):
            raise pytest.UsageError("--mine judges the pieces in order and by themselves: leave out --model and -n")
        try:
            config.stash[PIECES] = load_names(file)
        except InputError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_sessionstart(session):
    if PIECES in session.config.stash:
        from ..mine.grader import Grader  # it imports lessons, whose hypothesis settings must be loaded by now

        session.config.pluginmanager.register(Grader(session.config.stash[PIECES]), "grader")


@pytest.fixture(scope="session")
def device(pytestconfig):
    return torch.device(pytestconfig.getoption("--device"))


@pytest.fixture
def file_of(tmp_path, monkeypatch):
    """`file_of(text)` writes data.txt in a working directory of the test's own."""
    monkeypatch.chdir(tmp_path)

    def write(text, encoding="utf-8"):
        Path("data.txt").write_bytes(text.encode(encoding))
        return "data.txt"

    return write


@pytest.fixture(autouse=True)
def fault():
    """Gives every test a parameter for `pytest_generate_tests` to fill."""


def pytest_generate_tests(metafunc):
    """A claim runs on the real code, once for each back end if it takes one, and then against each of its faults."""
    marker = metafunc.definition.get_closest_marker("claim")
    if marker is None:
        return
    if grader := metafunc.config.pluginmanager.get_plugin("grader"):  # the reader's piece has no back ends or faults
        case = {"backend": "auto", "fault": None} if "backend" in metafunc.fixturenames else {"fault": None}
        metafunc.parametrize(list(case), [list(case.values())], ids=[grader.piece_of(metafunc.definition)])
        return
    faults = [fault for fault in FAULTS if fault.claim in marker.args]
    if "backend" in metafunc.fixturenames:
        tiled = metafunc.config.getoption("--device") == "cpu" and find_spec("numba")
        needs_kernel = pytest.mark.skipif(not tiled, reason="the tiled kernel needs numba and the CPU")
        cases = [pytest.param(name, None, id=name, marks=needs_kernel if name == "tiled" else ()) for name in BACKENDS]
        cases += [pytest.param(fault.backend, fault, id=f"catches-{fault.name}") for fault in faults]
        metafunc.parametrize("backend, fault", cases)
    elif faults:
        metafunc.parametrize("fault", [None, *faults], ids=["holds", *(f"catches-{fault.name}" for fault in faults)])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The lessons come first, and slow tests wait to be asked for."""
    items.sort(key=lambda item: reading_place(item.path))
    if "slow" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_assertrepr_compare(op, left, right):
    """`assert X == Y` fails with "saw X, should be Y", above pytest's own details."""
    explanations = yield
    if op != "==":
        return explanations
    details = [line for explanation in explanations for line in explanation[1:]]
    return [[f"saw {left!r:.200}, should be {right!r:.200}", *details]]


class Caught(BaseException):
    """An assertion failed under a fault. Not an Exception, so hypothesis spends no time on shrinking it."""


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Under a fault the verdict is turned round: the test passes only if one of its assertions fails."""
    torch.default_generator.manual_seed(0)  # for a test that draws no seed of its own
    if (fault := pyfuncitem.funcargs.get("fault")) is None:
        return (yield)
    owner, name = (pyfuncitem, "obj")
    if hasattr(pyfuncitem.obj, "hypothesis"):
        owner, name = (pyfuncitem.obj.hypothesis, "inner_test")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, _catching(getattr(owner, name)))
        patch.setattr(fault.function(), "__code__", fault.code())
        try:
            yield
        except Caught:
            return True
    pytest.fail(f"the fault {fault.name} went unnoticed: strengthen the claim {fault.claim}")


def _catching(test):
    @wraps(test)
    def watched(*args, **kwargs):
        try:
            test(*args, **kwargs)
        except (AssertionError, pytest.fail.Exception) as failure:
            if _is_the_specifications_own(failure):
                raise Caught from failure
            raise

    return watched


def _is_the_specifications_own(failure):
    """An `assert` inside the code under test, or inside torch, is a crash."""
    *_, (frame, _) = walk_tb(failure.__traceback__)
    return not isinstance(failure, AssertionError) or frame.f_globals["__package__"].startswith(
        __package__.removesuffix(".support")
    )
