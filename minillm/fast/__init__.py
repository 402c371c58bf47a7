"""All that exists only for speed. It wraps the model from outside, and changes no result beyond rounding.

attention.py chooses a kernel. Our own starts at tiles.py, is built on products.py and vectors.py, and reaches torch
through launch.py. generation.py records a model's `forward` with tape.py; replay.py lays that out for
interpreter.py, whose kernels are in rows.py. loading.py says when any of it may be used.
"""
