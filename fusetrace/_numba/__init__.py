"""Calls between compiled programs and Numba's code. Only these modules import Numba."""
