"""`--mine`: the lessons' claims, on the reader's own pieces."""
