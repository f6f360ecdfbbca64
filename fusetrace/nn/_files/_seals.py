"""What makes a file of arrays a checkpoint: a versioned header, and checksums over everything."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fusetrace.ir.errors import InvalidTypeError
from fusetrace.ir.types import Array, dtype_kind
from fusetrace.nn._files._formats import unreadable
from fusetrace.tracer.sources import user_source

VERSION = 1
PREFIX = "__fusetrace__/"  # no parameter's path starts with an underscore
HEADER, CHECKSUM = f"{PREFIX}header", f"{PREFIX}sha256"


def is_sealed(arrays: Mapping[str, Array]) -> bool:
    """Whether these arrays are, or before some damage were, a checkpoint."""
    return any(name.startswith(PREFIX) for name in arrays)


def sealed(arrays: Mapping[str, Array], facts: Mapping[str, Any]) -> dict[str, Array]:
    """`arrays`, with a header that holds `facts`."""
    try:
        text = json.dumps({"version": VERSION, "sha256": _digest(arrays), **facts}, default=_as_json).encode()
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"a checkpoint's metadata must be JSON, but {error}", user_source()) from None
    parts = {HEADER: text, CHECKSUM: hashlib.sha256(text).digest()}
    return {**arrays, **{name: np.frombuffer(part, np.uint8) for name, part in parts.items()}}


def header_of(path: Path, arrays: Mapping[str, Array]) -> dict[str, Any]:
    """The header, checked. This needs only the arrays `HEADER` and `CHECKSUM`."""
    if not is_sealed(arrays):
        raise unreadable(path, "it is not a fusetrace checkpoint. If it holds weights, use load_weights")
    text, checksum = (arrays[name].tobytes() if name in arrays else b"" for name in (HEADER, CHECKSUM))
    if hashlib.sha256(text).digest() != checksum:
        raise unreadable(path, "it is corrupt: the header's checksum is wrong")
    try:
        header: dict[str, Any] = json.loads(text)
        is_newer = header["version"] > VERSION
    except (ValueError, TypeError, KeyError):
        raise unreadable(path, "it is corrupt: it has no format version") from None
    if is_newer:
        cause = f"its format version {header['version']} is newer than {VERSION}. Upgrade fusetrace to read it"
        raise unreadable(path, cause)
    return header


def unsealed(path: Path, arrays: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Any]]:
    """The other arrays and the header, all checked."""
    header, rest = header_of(path, arrays), {name: x for name, x in arrays.items() if name not in (HEADER, CHECKSUM)}
    if _digest(rest) != header.get("sha256"):
        raise unreadable(path, "it is corrupt: the arrays' checksum is wrong")
    return rest, header


def _digest(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) and dtype_kind(value.dtype) in "biufU":
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
