"""Timing runs, side by side with a peer: `pytest spec --benchmark-only`."""
