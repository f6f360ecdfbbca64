"""Changes an exported file at random and mends its checksums, so that the damage reaches the verifier."""

import ctypes
import hashlib
import json
import mmap
import random
import resource
import struct
from pathlib import Path

import numpy as np
import stored_functions

import fusetrace as ft

ODD = [None, True, "", "f32", "add", 0.5, -1, 0, 1, 2, 3, 5, 64, 2**31, 2**63, -(2**63), [], {}, [[]], [0, 0]]
ODD += [{"terms": [[1, 0]]}, {"terms": [[-1, 0], [9]]}, {"terms": [[1, ["//", 7, [[1, 0], [-5]]]]]}]


def parts(content):
    (length,) = struct.unpack_from("<Q", content, 16)
    return json.loads(content[96 : 96 + length]), content[96 + length :]


def sealed(header, data):
    digests = hashlib.sha256(header).digest() + hashlib.sha256(data).digest()
    return b"\x89FTFN\r\n\x1a" + struct.pack("<QQQ", 1, len(header), len(data)) + digests + header + data


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def mutate(header, chance):
    everywhere = list(places(header))
    (node, key), (other, other_key), kind = chance.choice(everywhere), chance.choice(everywhere), chance.random()
    if kind < 0.6 and type(node[key]) is int:
        node[key] += chance.choice([-2, -1, 1, 2, 1000])
    elif kind < 0.7:
        del node[key]
    else:
        node[key] = json.loads(json.dumps(other[other_key] if kind < 0.8 else chance.choice(ODD)))


def fenced(array):
    """A copy that ends where memory does, so that reading past it crashes."""
    end = (array.nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    copy = pages[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def fuzz(original, path, seed, count, most_runs=25):
    """How many files were refused, and how many ran. Any error that is not ours ends the process."""
    with open("/proc/self/statm") as status:
        cap = int(status.read().split()[0]) * mmap.PAGESIZE + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    content, chance, refused, ran = Path(original).read_bytes(), random.Random(seed), 0, 0
    for _ in range(count):
        header, data = parts(content)
        mutate(header, chance)
        Path(path).write_bytes(sealed(json.dumps(header).encode(), data))
        try:
            fn = ft.import_function(path)
            if ran < most_runs:
                args, keywords = stored_functions.arguments(chance.choice([1, 2, 5]))
                fn.call(*ft.tree.map(fenced, args), **keywords)
                ran += 1
        except ft.Error as error:
            if isinstance(error, AssertionError):
                raise
            refused += 1
    return refused, ran
