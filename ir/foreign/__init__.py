"""The primitives whose code is not ours: the user's kernels and callbacks, and NumPy's LAPACK and FFT."""
