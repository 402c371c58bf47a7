"""`minillm spec`: runs the specification, with pytest's options."""

from argparse import Namespace
from pathlib import Path

from ..specification import run_pytest


def run(args: Namespace) -> int:
    return run_pytest([f"--override-ini=cache_dir={Path.cwd() / '.pytest_cache'}", *args.options])
