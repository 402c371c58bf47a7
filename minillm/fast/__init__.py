"""All that exists only for speed. It wraps the model from outside, and changes no result beyond rounding.

attention.py chooses a kernel, and shortcuts.py runs a model with less overhead. Our own kernel starts at tiles.py. It
is built on products.py and vectors.py, reaches torch through workers.py and launch.py, and is loaded by loading.py.
"""
