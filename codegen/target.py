"""What the back end needs to know about the machine that will run the code."""

import ctypes
import functools
import sys
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

_USUAL_CACHE_BYTES = 512 * 1024


@dataclass(frozen=True)
class Target:
    """A CPU, in LLVM's terms and in the scheduler's."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    cache_bytes: int = _USUAL_CACHE_BYTES  # the second-level cache of one core
    tuned_for: str = ""  # a CPU whose timings count, if it is not `cpu`

    @property
    def is_x86(self) -> bool:
        """Whether this is an x86-64 CPU."""
        return self.triple.startswith("x86_64")


@functools.cache
def host() -> Target:
    """This machine."""
    features = llvm.get_host_cpu_features()
    triple = llvm.get_process_triple()
    if triple.startswith("x86_64"):
        width = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
        vectors = width, 32 if width == 64 else 16, bool(features.get("fma"))
    else:
        vectors = 16, 32, True
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), *vectors, _cache_bytes())


def x86_level(level: int) -> Target:
    """Any CPU of an x86-64 feature level from 2 to 4, under this operating system."""
    width = {2: 16, 3: 32, 4: 64}[level]
    triple = "x86_64-" + llvm.get_process_triple().partition("-")[2]
    return Target(triple, f"x86-64-v{level}", "", width, 32 if level == 4 else 16, level >= 3)


def _cache_bytes() -> int:
    if sys.platform == "darwin":
        size, length = ctypes.c_int64(), ctypes.c_size_t(8)
        ctypes.CDLL(None).sysctlbyname(b"hw.l2cachesize", ctypes.byref(size), ctypes.byref(length), None, 0)
        return min(size.value, 2**21) or _USUAL_CACHE_BYTES  # Apple's cores share theirs
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(text.strip().removesuffix("K")) * 1024 or _USUAL_CACHE_BYTES
    except (OSError, ValueError):
        return _USUAL_CACHE_BYTES
