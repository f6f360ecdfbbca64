"""Dense linear algebra on one matrix of float64 or complex128, in C order.

A factorization halves its matrix until the blocks are small, so that nearly all of a large one's work is in
`products.py`, on all threads. Without `threads`, a routine is for small matrices, and has only the code for those.

Pivots, reflections and rotations are chosen as LAPACK chooses them, so the factors have the signs that NumPy's have.
"""
