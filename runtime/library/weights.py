"""The constants of a library: one copy for all of its functions, inside it or in a file that it maps.

Such a file is a header of 64 bytes and then the arrays, which only the library knows the places of:

    magic (8), version (8), the file's length (8), checksum of the arrays (8), their SHA-256 (32)

The library holds the same header. One that differs is another library's, and arrays that fail the checksum are damaged.
"""

import collections
import hashlib
import mmap
import os
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from fusetrace.codegen.cpu.prepacking import Layout
from fusetrace.codegen.llvm.abi import Status
from fusetrace.codegen.llvm.builder import I32, I64, PTR, Function, Val
from fusetrace.codegen.loop_ir.loops import ALIGNMENT
from fusetrace.codegen.pipeline import Stages
from fusetrace.codegen.target import Target
from fusetrace.ir.files.container import Data
from fusetrace.ir.types import UINT8, UINT64, Array

_MAGIC, _VERSION = b"\x89FTWT\r\n\x1a", 1
_HEADER = struct.Struct("<8sQQQ32s")
HEADER_BYTES = _HEADER.size
_STEP, _MIXER = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93  # odd, so that a change to one word always changes the sum
_CHUNK = 2**16  # words


def lay_out(programs: Sequence[Stages], data: Data) -> list[list[int]]:
    """Add the constants of all `programs` to `data`, and return their offsets.

    One is packed for the tiles of a product if all that read it want that. Otherwise it would be there twice.
    """
    arrays = [[x.array for x in stages.graph.constants()] for stages in programs]
    digests = [[hashlib.sha256(_bytes_of(array).data).digest() for array in own] for own in arrays]
    wanted: dict[bytes, set[tuple[tuple[int, ...], Layout | None]]] = collections.defaultdict(set)
    for stages, own, keys in zip(programs, arrays, digests):
        for array, key, layout in zip(own, keys, stages.wanted_layouts() if own else []):
            wanted[key].add((array.shape, layout))
    agreed = {key: layout for key, ((_, layout), *others) in wanted.items() if layout and not others}
    offsets = []
    for stages, own, keys in zip(programs, arrays, digests):
        stages.layouts = {n: agreed[key] for n, key in enumerate(keys) if key in agreed}
        offsets.append([data.add(agreed[key].pack(x) if key in agreed else x) for x, key in zip(own, keys)])
    return offsets


def _bytes_of(piece: Array | bytes) -> Array:
    return np.frombuffer(piece, UINT8) if isinstance(piece, bytes) else piece.reshape(-1).view(UINT8)


def as_file(data: Data) -> list[Array | bytes]:
    """The pieces of a weights file, of which the first is its header. `data` must start with room for that."""
    pieces, digest, total = [*data.pieces[1:], bytes(-data.size % ALIGNMENT)], hashlib.sha256(), 0
    for position, words in _words(pieces):
        digest.update(words.data)
        mixed = words + np.arange(position, position + len(words), dtype=UINT64) * np.uint64(_STEP)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(_MIXER)
        total += int((mixed ^ (mixed >> np.uint64(29))).sum())
    size = data.size + len(pieces[-1])
    return [_HEADER.pack(_MAGIC, _VERSION, size, total % 2**64, digest.digest()), *pieces]


def _words(pieces: Sequence[Array | bytes]) -> Iterator[tuple[int, Array]]:
    """All the bytes as runs of words, each with the number of its first."""
    position, left = 0, np.empty(0, UINT8)
    for raw in map(_bytes_of, pieces):
        for start in range(0, len(raw), 8 * _CHUNK):
            run = np.concatenate([left, raw[start : start + 8 * _CHUNK]])
            words, left = run[: len(run) // 8 * 8].view(UINT64), run[len(run) // 8 * 8 :]
            yield position, words
            position += len(words)


def write_load(f: Function, header: bytes, home: Val, target: Target) -> None:
    """`int load(const char *path)`, which maps the file and checks it, and then puts its address in `home`.

    A later call checks its file too. That has the same bytes, so the first mapping stays, which other threads may read.
    """
    (path,), (_, _, size, checksum, _) = f.params, _HEADER.unpack(header)
    f.module.data("weights.header", header)

    def refuse(condition: Val, status: Status) -> None:
        with f.when(condition, rarely=True):
            f.ret(f.constant(I32, status))

    refuse(path.eq(0), Status.UNREADABLE_WEIGHTS)
    without_waiting = f.constant(I32, 0o4000 if "linux" in target.triple else 4)  # O_NONBLOCK, in case it is a pipe
    file = f.call("open", I32, path, without_waiting)
    refuse(file < 0, Status.UNREADABLE_WEIGHTS)
    start, mapped = f.stack(HEADER_BYTES), f.variable(f.constant(I64, -1))
    count = f.call("pread", I64, file, start, HEADER_BYTES, 0)
    length = f.call("lseek", I64, file, 0, f.constant(I32, os.SEEK_END))
    with f.when(length.eq(size)):
        read_only, private = f.constant(I32, mmap.PROT_READ), f.constant(I32, mmap.MAP_PRIVATE)
        mapped.set(f.call("mmap", PTR, f.constant(PTR, 0), size, read_only, private, file, 0).cast("ptrtoint", I64))
    f.call("close", I32, file)

    status, address = f.variable(f.constant(I32, Status.OK)), mapped.get().cast("inttoptr", PTR)
    differs = f.call("memcmp", I32, start, f.symbol("weights.header"), count.intrinsic("smax", 0)).ne(0)
    faults = [
        (count < 0, Status.UNREADABLE_WEIGHTS),
        (differs, Status.FOREIGN_WEIGHTS),
        (length.ne(size), Status.DAMAGED_WEIGHTS),
        (mapped.get().eq(-1), Status.UNREADABLE_WEIGHTS),
    ]
    for condition, fault in reversed(faults):
        status.set(condition.select(fault, status.get()))
    with f.when(status.get().eq(Status.OK)):
        is_whole = _checksum(address.at(HEADER_BYTES), (size - HEADER_BYTES) // 8).eq(checksum)
        status.set(is_whole.select(status.get(), Status.DAMAGED_WEIGHTS))
    with f.when(status.get().eq(Status.OK)):
        pair = f.do(I64, f"cmpxchg {home}, i64 0, {mapped.get()} seq_cst seq_cst")
        with f.when(f.do(I64, f"extractvalue {{i64, i1}} {pair.text}, 0").eq(0)):
            f.ret(status.get())
    with f.when(mapped.get().ne(-1)):
        f.call("munmap", I32, address, size)
    f.ret(status.get())


def _checksum(words: Val, count: int) -> Val:
    """What `as_file` computes."""
    total = words.f.variable(words.f.constant(I64, 0))
    with words.f.count(0, count) as position:
        mixed = words.at(position, I64).load(I64) + position * _STEP
        mixed = (mixed ^ (mixed >> 32)) * _MIXER
        total.set(total.get() + (mixed ^ (mixed >> 29)))
    return total.get()
