"""Standalone libraries as files: linking them with the system's tools, and finding ours among others.

A library's read-only data starts with `MARK`, a checksum of the whole file, and a description for Python.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusetrace.ir.errors import InvalidValueError, ToolError
from fusetrace.ir.files.fields import FormatError, expect

MARK = b"\x89fusetrace standalone library\r\n\x1a"
_UNSEALED = bytes(32)
_SHARED = (".so", ".dylib")


def preamble(description: bytes) -> bytes:
    """What comes before the weights."""
    return MARK + _UNSEALED + description + b"\0"


def kind_of(path: Path) -> str:
    """The suffix that says what to make."""
    for suffix in reversed(path.suffixes):
        if suffix in _SHARED or (suffix in (".a", ".o") and suffix == path.suffix):
            return suffix
    raise InvalidValueError(f"cannot tell what to make of {path}: end it in .so, .dylib, .a or .o")


def linker(path: Path, triple: str) -> Callable[[Sequence[Any], Path], None]:
    """A function that makes a file like `path` from the pieces of an object file, if its tool is installed."""
    kind, is_foreign = kind_of(path), not triple.startswith(platform.machine().replace("arm64", "aarch64"))
    prefix = "aarch64-linux-gnu-" if is_foreign else ""
    if kind == ".dylib" and "linux" in triple:
        raise InvalidValueError(f"{path} would be a Linux library: end it in .so")
    if kind == ".a":
        tool = _tool("AR", [f"{prefix}ar"], f"binutils-{prefix}".rstrip("-"))
        return functools.partial(_link, lambda code, made: [*tool, "rcs", made, code], False)
    if kind in _SHARED:
        tool = _tool("CC", [f"{prefix}gcc"] if is_foreign else ["cc", "gcc", "clang"], f"gcc-{prefix}".rstrip("-"))
        is_elf = "linux" in triple
        # The pool's threads outlive a dlclose, so their code must too.
        flags = ["-Wl,-z,nodelete,--as-needed", "-lm", "-lpthread"] if is_elf else []
        return functools.partial(_link, lambda code, made: [*tool, "-shared", "-o", made, code, *flags], is_elf)
    return write


def _tool(variable: str, names: Sequence[str], package: str) -> list[str]:
    chosen = shlex.split(os.environ.get(variable, "")) if "aarch64-" not in names[0] else []
    for command in [chosen] if chosen else [[name] for name in names]:
        if shutil.which(command[0]):
            return command
    advice = f"Install it (on Debian, `apt install {package}`; on macOS, `xcode-select --install`)"
    raise ToolError(f"linking needs `{(chosen or names)[0]}`, which was not found. {advice}, or write a .o file.")


def write(pieces: Sequence[Any], path: Path) -> None:
    """Write a file of these pieces."""
    with path.open("wb") as file:
        file.writelines(pieces)


def _link(command: Callable[[str, str], list[str]], seals: bool, pieces: Sequence[Any], path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(pieces, Path(folder, "model.o"))
        done = subprocess.run(command("model.o", "linked"), cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise ToolError(f"`{done.args[0]}` failed: {' '.join(done.stderr.split())}")
        if seals:  # on macOS this would break the signature, which does the same job
            with open(Path(folder, "linked"), "r+b") as file, mmap.mmap(file.fileno(), 0) as content:
                start = content.find(MARK) + len(MARK)
                content[start : start + len(_UNSEALED)] = _checksum(content, start)
        shutil.copyfile(Path(folder, "linked"), path)


def _checksum(content: mmap.mmap, start: int) -> bytes:
    with memoryview(content) as view:
        digest = hashlib.sha256(view[:start])
        digest.update(view[start + len(_UNSEALED) :])
    return digest.digest()


def read_description(path: Path) -> bytes:
    """The description in a library, once the file is known to be whole."""
    expect(path.stat().st_size and path.is_file(), "it is empty, or is not a regular file")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.find(MARK) + len(MARK)
        expect(start >= len(MARK), "it is not a library that fusetrace compiled, or it is cut short")
        end = start + len(_UNSEALED)
        is_whole = content[start:end] in (_UNSEALED, _checksum(content, start))
        expect(is_whole, "its checksum is wrong: it is cut short, corrupt, or was changed by a tool such as strip")
        return content[end : content.find(b"\0", end)]


def open_anew(path: Path) -> ctypes.CDLL:
    """Load a library. The loader would answer a path that it knows with the old code, so it gets a new one."""
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(path.resolve(), alias := Path(folder, path.name))
        try:
            return ctypes.CDLL(str(alias))
        except OSError as error:
            cause = str(error).removeprefix(f"{alias}: ")
            raise FormatError(f"it is not a shared library for this machine ({cause})") from None


def is_in_c_library(name: str) -> bool:
    """Whether exporting `name` would take the place of one of C's own functions."""
    return hasattr(ctypes.CDLL("libm.so.6" if sys.platform == "linux" and platform.libc_ver()[0] else None), name)
