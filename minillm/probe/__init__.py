"""Looks into any model: its tensors, its calling convention, and where a leak starts."""
