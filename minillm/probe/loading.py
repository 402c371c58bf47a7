"""Turns the text FILE.py:NAME into the object that it names, without sitting through any training."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import InputError
from .crash import one_line
from .script.fence import fenced
from .script.hurry import evaluations_shortened
from .script.keeping import cache_folders, files_kept
from .script.offline import GivenUp
from .script.source import module_for, place_of, statements_of
from .signatures import signature_of

Names = dict[str, Any]


def load_target(target: str) -> Any:
    """Run the file as a module and evaluate NAME in it.

    NAME is an instance, a class or function that needs no arguments, or a call such as `GPT(Config(layers=2))`.
    What the file prints goes to stderr. Random weights are seeded, so a command gives the same answer twice.
    """
    match = re.fullmatch(r"(.+?\.(?:py|ipynb)):(.+)", target)
    if not match:
        raise InputError(f"expected FILE.py:NAME, such as model.py:GPT, but got {target!r}")

    def load(path: Path) -> Any:
        wanted = {node.id for node in ast.walk(ast.parse(match[2].strip())) if isinstance(node, ast.Name)}
        wanted -= vars(sys.modules["builtins"]).keys()
        names = _run(path, f"_minillm_target_{path.stem}", wanted)  # never the file's own name: it may be token.py
        if wanted - names.keys() and b"__main__" in path.read_bytes():
            with suppress(Exception, SystemExit), patch.dict(sys.modules, __main__=sys.modules["__main__"]):
                names = _run(path, "__main__", wanted)
        return _build(names, match[2])

    return _loaded(match[1], match[2], load)


def load_names(file: str) -> Names:
    """Run the file as a module, and return all that it defines."""
    return _loaded(file, "it", lambda path: _run(path, f"_minillm_target_{path.stem}", set()))


def _loaded(file: str, what: str, load: Callable[[Path], Any]) -> Any:
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"{path}: no such file")
    try:
        with ExitStack() as stack:
            stack.enter_context(patch.object(sys, "argv", [str(path)]))  # its own argparse must not see our arguments
            stack.enter_context(redirect_stdout(sys.stderr))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            scratch = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            stack.enter_context(files_kept(Path(scratch), path, Path.cwd()))
            torch.default_generator.manual_seed(0)
            return fenced(partial(load, path.resolve()), [Path(scratch), *cache_folders(path, Path.cwd())])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"{place_of(error, path)}: loading {what} raised {one_line(error)}") from error


def _run(path: Path, name: str, wanted: set[str]) -> Names:
    """A statement that starts to train is given up. After it only definitions run, and whatever may still be wanted."""
    names, has_trained = vars(module_for(path, name)), False
    for statement in statements_of(path):
        if has_trained and not (statement.is_a_definition or wanted - names.keys()):
            continue
        try:
            with _until_training():
                exec(statement.code, names)
        except GivenUp:
            has_trained = True
        except (Exception, SystemExit) as error:
            if not has_trained and path.suffix != ".ipynb":
                raise
            print(f"skipped {place_of(error, path)}: {one_line(error)}", file=sys.stderr)
    return names


@contextmanager
def _until_training() -> Iterator[None]:
    backward, passes = torch.Tensor.backward, count(1)

    def stop(*_: Any) -> None:
        raise GivenUp

    def backward_once(*args: Any, **kwargs: Any) -> None:
        """Some scripts move their weights by hand."""
        if next(passes) > 1:
            raise GivenUp
        backward(*args, **kwargs)

    once = patch.object(torch.Tensor, "backward", backward_once)
    with register_optimizer_step_pre_hook(stop), once, evaluations_shortened():
        yield


def _build(names: Names, name: str) -> Any:
    if name.isidentifier() and name not in names:
        models = [key for key, value in names.items() if isinstance(value, torch.nn.Module) or key in classes_in(names)]
        raise InputError(f"nothing is named {name}" + (f"; it defines {', '.join(models)}" if models else ""))
    found = eval(name, names)
    if not (inspect.isclass(found) or inspect.isfunction(found)):
        return found
    try:
        signature_of(found).bind()
    except TypeError as error:
        raise InputError(f'{name} is {error}; write the call, as in "FILE.py:{name}(...)"') from None
    return found()


def classes_in(names: Names) -> Iterable[str]:
    """The file's own kinds of module."""
    modules = {
        key: value for key, value in names.items() if inspect.isclass(value) and issubclass(value, torch.nn.Module)
    }
    return [key for key, value in modules.items() if value.__module__ == names["__name__"]]
