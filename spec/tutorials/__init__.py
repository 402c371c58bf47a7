"""The two tutorials themselves: their printouts, their errata and their experiments."""
