"""What the back end needs to know about the machine that will run the code."""

import ctypes
import functools
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm

from fusetrace.ir.errors import InvalidValueError, PlatformError

_USUAL_CACHE_BYTES = 512 * 1024
_LEVELS = (  # what x86-64-v2, v3 and v4 add
    "sse3 ssse3 sse4.1 sse4.2 popcnt cx16 sahf",
    "avx avx2 fma f16c bmi bmi2 lzcnt movbe",
    "avx512f avx512dq avx512cd avx512bw avx512vl",
)


@dataclass(frozen=True)
class Target:
    """A processor, in LLVM's terms and in the scheduler's."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    cache_bytes: int = _USUAL_CACHE_BYTES  # the second-level cache of one core
    tuned_for: str = ""  # a CPU whose timings count, if it is not `cpu`
    has_numpy: bool = False  # whether the code runs in this process, and so can call NumPy's and SciPy's

    @property
    def is_x86(self) -> bool:
        """Whether this is an x86-64 CPU."""
        return self.triple.startswith("x86_64")

    @property
    def converts_float16(self) -> bool:
        """Whether this is a CPU that has instructions to widen and narrow float16."""
        if self.is_x86:
            return "+f16c" in self.features or self.cpu in ("x86-64-v3", "x86-64-v4")
        return not self.is_gpu

    @property
    def is_gpu(self) -> bool:
        """Whether this is an NVIDIA GPU."""
        return self.triple.startswith("nvptx")


# The oldest that CUDA 13 supports. The driver compiles its PTX for the GPU that is there.
# PTX 8.1 is the first in which a kernel may have thousands of parameters.
CUDA = Target("nvptx64-nvidia-cuda", "sm_75", "+ptx81", vector_bytes=4, vector_registers=255, has_fma=True)


@functools.cache
def host() -> Target:
    """This machine. Raises `PlatformError` if it is not one that we generate code for."""
    triple = llvm.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64", "arm64")) or sys.platform in ("win32", "cygwin"):
        raise PlatformError(
            f"fusetrace compiles on Linux and macOS for x86-64 and aarch64, and this is {sys.platform} ({triple}). "
            "On Windows, use WSL. With FUSETRACE_DISABLE_JIT=1, functions run on NumPy instead."
        )
    features = llvm.get_host_cpu_features()
    if not triple.startswith("x86_64"):
        width, registers, has_fma = 16, 32, True
    elif features.get("avx512bw"):
        width, registers, has_fma = 64, 32, bool(features.get("fma"))
    else:
        width, registers, has_fma = 32 if features.get("avx2") else 16, 16, bool(features.get("fma"))
    cpu = llvm.get_host_cpu_name()
    return Target(triple, cpu, features.flatten(), width, registers, has_fma, _cache_bytes(), has_numpy=True)


def x86_level(level: int) -> Target:
    """Any CPU of an x86-64 feature level from 1 to 4, under this operating system."""
    width = {1: 16, 2: 16, 3: 32, 4: 64}[level]
    triple = "x86_64-" + llvm.get_process_triple().partition("-")[2]
    return Target(triple, f"x86-64-v{level}".removesuffix("-v1"), "", width, 32 if level == 4 else 16, level >= 3)


def by_name(name: str) -> Target:
    """The target of a library. For "native" it is this machine's feature level, which a library can check for."""
    levels, native = {"x86-64": 1, **{f"x86-64-v{level}": level for level in range(1, 5)}}, host()
    if name == "native" and native.is_x86:
        return replace(x86_level(_host_level()), cache_bytes=native.cache_bytes, tuned_for=native.cpu)
    if name in ("native", "aarch64"):
        triple = "aarch64-unknown-linux-gnu" if native.is_x86 else native.triple
        return Target(triple, "generic", "", vector_bytes=16, vector_registers=32, has_fma=True)
    if name in levels and native.is_x86:
        return x86_level(levels[name])
    known = ["native", *(levels if native.is_x86 else ()), "aarch64"]
    raise InvalidValueError(f"unknown target {name!r}: this machine can compile for {', '.join(known)}")


def _host_level() -> int:
    """The highest x86-64 feature level that this machine has."""
    features, level = llvm.get_host_cpu_features(), 1
    for names in _LEVELS:
        if not all(features.get(name) for name in names.split()):
            break
        level += 1
    return level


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
