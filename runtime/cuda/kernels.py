"""Kernels that are loaded on the GPU, and tables of their launches."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fusetrace.codegen.cuda.module import ptx
from fusetrace.codegen.loop_ir.program import Kernel
from fusetrace.codegen.target import CUDA
from fusetrace.ir.passes.hooks import dump
from fusetrace.ir.types import INT64, Array
from fusetrace.runtime import cache
from fusetrace.runtime.cuda.driver import Gpu

_MOST_BLOCKS = 2**20
_SCRATCH_BYTES = 2**28  # a launch that would need more has fewer blocks


class Kernels:
    """The kernels of an LLVM module, which stay loaded as long as this object lasts."""

    def __init__(self, device: Gpu, name: str, text: str) -> None:
        key = cache.key(text, CUDA)
        if (code := cache.read(key)) is None:
            cache.write(key, code := ptx(text, CUDA).encode())
        dump(name, "ptx", code.decode)
        self._module = device.load(code.decode())
        self.named = functools.cache(functools.partial(device.kernel, self._module))
        self._device = device

    def __del__(self) -> None:
        if device := vars(self).get("_device"):
            device.release(device.unload, self._module)


class GridLaunch(NamedTuple):
    """A kernel with all its sizes known. Each argument is a slot of the frame, and an offset to add to that word."""

    kernel: Kernel
    tasks: int
    task_scratch: int
    arguments: Sequence[tuple[int, int]]

    @property
    def tasks_per_block(self) -> int:
        """How many tasks a block works on at once."""
        return 1 if self.kernel.split_tasks()[0][0].mode == "blocks" else self.kernel.threads

    @property
    def blocks(self) -> int:
        """The size of the grid."""
        affordable = max(1, _SCRATCH_BYTES // max(1, self.task_scratch * self.tasks_per_block))
        return min(-(-self.tasks // self.tasks_per_block), affordable, _MOST_BLOCKS)

    @property
    def scratch_bytes(self) -> int:
        """The scratch memory of the whole grid."""
        return self.blocks * self.tasks_per_block * self.task_scratch


class Table:
    """A straight run of launches, whose arguments are all worked out in one step."""

    def __init__(self, kernels: Kernels, launches: Iterable[GridLaunch]) -> None:
        self._rows: list[tuple[object, int, int, int]] = []
        arguments: list[tuple[int, int]] = []
        for launch in (launch for launch in launches if launch.tasks):
            kernel = launch.kernel
            self._rows.append((kernels.named(kernel.name), launch.blocks, kernel.threads, 8 * len(arguments)))
            arguments += launch.arguments
        self._slots, self._offsets = np.array(arguments, INT64).reshape(-1, 2).T.copy()
        self._steps = 8 * np.arange(len(arguments))

    def run(self, device: Gpu, frame: Array) -> None:
        """Queue the launches. The driver copies the arguments at once."""
        words = frame[self._slots] + self._offsets
        pointers = self._steps + words.ctypes.data
        first = pointers.ctypes.data
        for kernel, blocks, threads, offset in self._rows:
            device.launch(kernel, blocks, threads, first + offset)
