"""Calls any model without harming it, and records what it does. The tracer and the checker are built on this."""
