"""The specification. Read the chapters in order."""
