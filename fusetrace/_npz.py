"""NumPy's npz files, for any names, and never with pickle."""

import os
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.types import Array

_DAMAGE = (ValueError, EOFError, RuntimeError, SyntaxError, MemoryError, OverflowError, zipfile.BadZipFile, zlib.error)


def write_npz(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    """As `np.savez`, which takes names as keywords and so cannot store one called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_npz(path: str | os.PathLike[str]) -> dict[str, Array]:
    """All the arrays of a file."""
    arrays = {}
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                for name in archive.namelist():
                    with archive.open(name) as member:
                        arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
        except (*_DAMAGE, OSError) as error:
            cause = f"it is not an npz file of plain arrays, or is cut short or corrupt ({error})"
            raise InvalidValueError(f"cannot read {os.fspath(path)}: {cause}") from None
    return arrays
