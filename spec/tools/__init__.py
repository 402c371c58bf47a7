"""Tests of the command line, files, checkpoints and other tools. They state no claim."""
