"""Draws from NumPy's own generators: `streams.py` keeps their states, and `methods.py` has a rule for each method."""
