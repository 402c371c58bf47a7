"""Runs somebody's script or notebook without letting it change their files, and watches it train."""
