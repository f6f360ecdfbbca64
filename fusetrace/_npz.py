"""NumPy's npz files, for any names, and never with pickle."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Mapping

import numpy as np

from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.types import Array

_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    MemoryError,
    OverflowError,
    OSError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def write_npz(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    """As `np.savez`, which takes names as keywords and so cannot store one called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_npz(path: str | os.PathLike[str], names: Collection[str] | None = None) -> dict[str, Array]:
    """The arrays of a file, or those that it has of `names`."""
    arrays = {}
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                for entry in archive.namelist():
                    name = entry.removesuffix(".npy")
                    if names is None or name in names:
                        arrays[name] = _read_entry(archive, entry)
        except _DAMAGE as error:
            cause = f"it is not an npz file of plain arrays, or is cut short or corrupt ({error})"
            raise InvalidValueError(f"cannot read {os.fspath(path)}: {cause}") from None
    return arrays


def _read_entry(archive: zipfile.ZipFile, entry: str) -> Array:
    with archive.open(entry) as member:
        array: Array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # the checksum is compared only at the end
            raise ValueError(f"{entry} is longer than its array")
    return array
