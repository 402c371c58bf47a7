"""Turns the text FILE.py:NAME into the object that it names."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

import torch

from ..errors import InputError
from .crash import one_line


def load_target(target: str) -> Any:
    """Run the file as a module and evaluate NAME in it.

    NAME is an instance, a class or function that needs no arguments, or a call such as `GPT(Config(layers=2))`.
    What the file prints goes to stderr. Random weights are seeded, so a command gives the same answer twice.
    """
    match = re.fullmatch(r"(.+?\.py):(.+)", target)
    if not match:
        raise InputError(f"expected FILE.py:NAME, such as model.py:GPT, but got {target!r}")
    with _loading(match[1], match[2]) as module:
        return _build(module, match[2])


def load_names(file: str) -> dict[str, Any]:
    """Run the file as a module, and return all that it defines."""
    with _loading(file, "it") as module:
        return vars(module)


@contextmanager
def _loading(file: str, what: str) -> Iterator[ModuleType]:
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"{path}: no such file")
    command_line, sys.argv = sys.argv, [str(path)]  # a script's own argparse must not see our arguments
    try:
        with redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield _import(path.resolve())
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (Exception, SystemExit) as error:
        frames = extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{place}: loading {what} raised {one_line(error)}") from error
    finally:
        sys.argv = command_line


def _import(path: Path) -> ModuleType:
    """Import a file so that it finds its siblings, whether it imports them as a script or as part of a package."""
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    package = path.parent.relative_to(root).parts
    hides_its_package = package and any(path.with_name(package[0] + ending).exists() for ending in ("", ".py"))
    folders = [str(root), str(path.parent)] if hides_its_package else [str(path.parent), str(root)]
    sys.path[:] = dict.fromkeys([*folders, *sys.path])

    module = ModuleType(f"_minillm_target_{path.stem}")  # never the file's own name: it may be token.py
    module.__file__ = str(path)
    module.__package__ = ".".join(package)
    sys.modules[module.__name__] = module  # dataclasses and inspect look it up
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _build(module: ModuleType, name: str) -> Any:
    if name.isidentifier() and name not in vars(module):
        models = [key for key, value in vars(module).items() if _is_model(value, module)]
        raise InputError(f"nothing is named {name}" + (f"; it defines {', '.join(models)}" if models else ""))
    found = eval(name, vars(module))
    if not (inspect.isclass(found) or inspect.isfunction(found)):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise InputError(f'{name} is {error}; write the call, as in "FILE.py:{name}(...)"') from None
    return found()


def _is_model(value: object, module: ModuleType) -> bool:
    if inspect.isclass(value):
        return issubclass(value, torch.nn.Module) and value.__module__ == module.__name__
    return isinstance(value, torch.nn.Module)
