"""Marks the values that stand where an instance holds a Python float, such as the derivatives by those floats.

To the user a float in an instance is structure, and no leaf. If its derivative were a leaf, a gradient would have more
leaves than the parameters, and `zip(leaves(params), leaves(grads))` would pair the wrong ones in silence. So `ft.tree`
and the optimizers pass over a marked value. To the transforms it is data like any other, and a tree's structure
remembers its place, so the mark survives `jit`, loops and `vmap`.
"""

import functools
import weakref

import numpy as np

from fusetrace.ir.types import is_inexact
from fusetrace.tracer.array import Tracer

_marked: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def marked(value: object) -> object:
    """`value` with the mark, if it is an array or a NumPy scalar."""
    if not (isinstance(value, Tracer | np.ndarray) or (isinstance(value, np.generic) and is_inexact(value.dtype))):
        return value
    if not isinstance(value, Tracer | np.ndarray):
        value = _referable(value.dtype.name)(value)
    _marked[id(value)] = value
    return value


def is_marked(value: object) -> bool:
    """Whether `marked` gave this very object."""
    return id(value) in _marked


@functools.cache
def _referable(dtype: str) -> type:
    """A NumPy scalar takes no weak reference, but an instance of a subclass does."""
    return type(dtype, (np.dtype(dtype).type,), {"__module__": "numpy"})
