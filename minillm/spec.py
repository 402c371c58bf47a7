"""Lets a checkout import spec/ as `minillm.spec`. A wheel holds that folder here, and it takes precedence."""

from pathlib import Path

__path__ = [str(Path(__file__).parent.parent / "spec")]
