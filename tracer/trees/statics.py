"""When two static values count as the same: by type and bits, so that 1, 1.0 and True differ."""

import decimal
import struct
from collections.abc import Hashable
from types import MappingProxyType

import numpy as np

ATOMS = frozenset([type(None), bool, int, float, str, bytes])  # immutable, and lead to no other object
# Equality does not tell all of these apart, or they can change; their keys do, and cannot.
KEYED = (complex, np.ndarray, np.generic, slice, range, bytearray, decimal.Decimal, MappingProxyType)


class _Identity:
    """Stands for an object that cannot be hashed."""

    def __init__(self, obj: object) -> None:
        self.obj = obj

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.obj is self.obj

    def __hash__(self) -> int:
        return id(self.obj)


def static_key(obj: object) -> Hashable:
    """A value that is equal for objects that no function could tell apart."""
    content: object
    if isinstance(obj, np.ndarray) and hasattr(type(obj), "mask"):  # its own `tobytes` fills in what is masked
        content = static_key((np.asarray(obj), np.asarray(obj.mask)))  # type: ignore[attr-defined]
    elif isinstance(obj, np.ndarray | np.generic):
        content = (obj.dtype, obj.shape, tuple(map(static_key, obj.flat)) if obj.dtype.hasobject else obj.tobytes())
    elif isinstance(obj, float | complex):
        content = struct.pack("dd", obj.real, obj.imag)
    elif isinstance(obj, slice | range):
        content = static_key((obj.start, obj.stop, obj.step))
    elif isinstance(obj, tuple | list | set | frozenset):
        content = tuple(map(static_key, obj))
    elif isinstance(obj, dict | MappingProxyType):
        content = static_key(tuple(obj.items()))
    elif isinstance(obj, bytearray | decimal.Decimal):
        content = str(obj)
    else:
        content = obj if isinstance(obj, Hashable) else _Identity(obj)
    return type(obj), content
