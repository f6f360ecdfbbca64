"""Named arrays in a safetensors or npz file."""

import errno
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from fusetrace._io.npz import read_npz, write_npz
from fusetrace._io.saving import replacing
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError, TracingError
from fusetrace.ir.types import Array, bfloat16, is_bfloat16, is_supported
from fusetrace.nn._module import File
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active

_RAW_PAIR = np.dtype("V2")  # npz has no name for bfloat16, and this is what NumPy and MLX write
_FORMATS = ("safetensors", "npz")
_PICKLED = "it is a pickle, as from torch.save, and reading one can run code. Convert it to safetensors"
_FOREIGN = {
    b"\x80": _PICKLED,
    b"\x93NUMPY": "it is an npy file, which has one array and no names. Write it with np.savez",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it",
    b"version https://git-lfs": "it is a Git LFS pointer, and not the file itself. Run `git lfs pull`",
}


def unreadable(path: File, cause: str) -> InvalidValueError:
    """The error for a file that is at fault."""
    return InvalidValueError(f"cannot read {os.fspath(path)}: {cause}", user_source())


def destination(path: File, format: str | None) -> Path:
    """The file to write, whose suffix is its format."""
    return _candidates(path, format)[0]


def source(path: File, format: str | None) -> Path:
    """The file that `path` means: itself, or itself with a suffix."""
    candidates = list(dict.fromkeys([Path(path), *_candidates(path, format)]))
    found = [candidate for candidate in candidates if candidate.is_file()]
    if len(found) > 1:  # even if one has that very name, since saving to `path` wrote the other
        advice = "Give the suffix, or rename one"
        raise unreadable(path, f"there are both {found[0].name} and {found[1].name}. {advice}")
    if not found:
        problem = errno.EISDIR if Path(path).is_dir() else errno.ENOENT
        raise OSError(
            problem, f"{os.strerror(problem)} (looked for {', '.join(x.name for x in candidates)})", str(path)
        )
    if format not in (None, actual := _format_of(found[0])):
        raise unreadable(found[0], f"it is {actual}, not {format}")
    return found[0]


def storable(name: str, array: Array) -> Array:
    """`array` as plain memory, which is all that the safetensors library looks at."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if not is_supported(dtype):
        raise InvalidTypeError(f"cannot save {name!r}, which has the dtype {dtype}", user_source())
    return np.asarray(array, dtype, order="C")


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """Replace the file at a `destination` by one with these `storable` arrays, in one step."""
    with replacing(path) as temporary:
        if _named_format(path) == "npz":
            write_npz(temporary, {name: x.view(_RAW_PAIR) if is_bfloat16(x.dtype) else x for name, x in arrays.items()})
            return
        try:
            safetensors.numpy.save_file(dict(arrays), temporary)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def read(path: Path, names: Collection[str] | None = None) -> dict[str, Array]:
    """The arrays of a file, or those that it has of `names`."""
    if _format_of(path) == "npz":
        return {name: x.view(bfloat16()) if x.dtype == _RAW_PAIR else x for name, x in read_npz(path, names).items()}
    try:
        with safetensors.safe_open(path, "np", backend="pread") as file:
            wanted = [name for name in file.offset_keys() if names is None or name in names]
            for name in wanted:
                if (dtype := file.get_slice(name).get_dtype()).partition("_")[0] in ("F4", "F6", "F8"):
                    raise unreadable(path, f"{name!r} is quantized as {dtype}. Convert it to 16 bits or more")
                if dtype == "BF16":
                    bfloat16()  # the library asks NumPy for it by name
            return {name: file.get_tensor(name) for name in wanted}
    except safetensors.SafetensorError as error:
        raise unreadable(path, f"it is cut short or corrupt ({error})") from None


def _candidates(path: File, format: str | None) -> list[Path]:
    """What `path` may stand for, with the default first."""
    if active():
        raise TracingError("a traced function cannot save or load a model. Do that outside of it.", user_source())
    if format is not None and format not in _FORMATS:
        raise InvalidValueError(f"the format is 'safetensors' or 'npz', not {format!r}", user_source())
    if (named := _named_format(Path(path))) is None:
        return [Path(f"{Path(path)}.{suffix}") for suffix in _FORMATS if format in (None, suffix)]
    if format not in (None, named):
        raise InvalidValueError(f"format={format!r} does not go with the suffix of {path}", user_source())
    return [Path(path)]


def _named_format(path: Path) -> str | None:
    return suffix if (suffix := path.suffix[1:].lower()) in _FORMATS else None


def _format_of(path: Path) -> str:
    """By its first bytes, since a download or a cache may have given it any name."""
    with path.open("rb") as file:
        start = file.read(512)
    if start[8:9] == b"{" and start[4:8] == bytes(4):  # JSON, after its length
        return "safetensors"
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        if b"data.pkl" in start[: 30 + int.from_bytes(start[26:28], "little")]:  # the name of the first member
            raise unreadable(path, _PICKLED)
        return "npz"
    if len(start) < 9:
        raise unreadable(path, f"it is cut short, at {len(start)} bytes")
    known = (cause for magic, cause in _FOREIGN.items() if start.startswith(magic))
    raise unreadable(path, next(known, "it is neither safetensors nor npz, or is corrupt"))
