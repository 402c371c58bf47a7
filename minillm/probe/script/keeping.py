"""Keeps the user's files as they are while their code runs."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from unittest.mock import patch

from . import fence, libraries
from .commands import commands_skipped, workers_forked
from .redirection import Redirection, audited
from .shadow import Shadow


def cache_folders(*protected: Path) -> list[Path]:
    """Where libraries keep their downloads, which are worth keeping."""
    named = [os.environ.get(name) for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")]
    folders = [Path(folder).expanduser().resolve() for folder in ["~/.cache", *named] if folder]
    return [folder for folder in folders if not any(path.resolve().is_relative_to(folder) for path in protected)]


@contextmanager
def files_kept(scratch: Path, *protected: Path) -> Iterator[None]:
    """Inside, writes land in the scratch folder, and the user's own shell commands are skipped."""
    redirection = Redirection(Shadow(scratch.resolve(), [scratch.resolve(), *cache_folders(*protected)]))
    with ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        _replace(stack, redirection.replacements())
        _replace_on_import(stack, libraries.replacements(redirection))
        if not fence.version():
            stack.enter_context(_unknown_libraries_refused())
        stack.enter_context(commands_skipped())
        stack.enter_context(workers_forked(redirection.shadow))
        stack.enter_context(patch.object(tempfile, "tempdir", str(scratch)))
        stack.enter_context(patch.object(sys, "dont_write_bytecode", True))
        stack.enter_context(patch.object(redirection, "is_on", True))
        audited().append(redirection)
        stack.callback(audited().remove, redirection)
        yield


def _replace(stack: ExitStack, makers: dict[str, Callable]) -> None:
    """All are looked up first, as one function may go by two names."""
    originals = {}
    for name in makers:
        with suppress(ImportError, AttributeError):  # not on this system, or not in this version
            originals[name] = resolve_name(name)
    for name, original in originals.items():
        replacement = stack.enter_context(patch(name, makers[name](original)))
        for method, value in list(vars(resolve_name("glob._StringGlobber")).items()):
            if isinstance(value, staticmethod) and value.__func__ is original:  # pathlib's glob binds them early
                stack.enter_context(patch(f"glob._StringGlobber.{method}", staticmethod(replacement)))


def _replace_on_import(stack: ExitStack, makers: dict[str, Callable]) -> None:
    """So that no script waits for a library that it does not use."""
    execute = SourceFileLoader.exec_module

    def replace_in(package: str) -> None:
        _replace(stack, {name: maker for name, maker in makers.items() if name.partition(".")[0] == package})

    def execute_and_replace(loader: SourceFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        replace_in(module.__name__)

    for package in {name.partition(".")[0] for name in makers} & sys.modules.keys():
        replace_in(package)
    stack.enter_context(patch.object(SourceFileLoader, "exec_module", execute_and_replace))


@contextmanager
def _unknown_libraries_refused() -> Iterator[None]:
    create = ExtensionFileLoader.create_module

    def create_if_known(loader: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        libraries.refuse_if_unknown(spec)
        return create(loader, spec)

    with patch.object(ExtensionFileLoader, "create_module", create_if_known):
        yield
