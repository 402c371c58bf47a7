"""The textbook. Read attention.py, lm.py, seq2seq.py and decoding.py, in that order."""
