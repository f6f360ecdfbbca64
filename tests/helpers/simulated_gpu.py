"""A test double of `cuda.bindings.driver`, which runs the GPU's LLVM IR on the host under simulated_gpu.c."""

import contextlib
import ctypes
import functools
import inspect
import itertools
import math
import re
import subprocess
import threading
from pathlib import Path

import numpy as np
from cuda.bindings import driver

from fusetrace.codegen import target
from fusetrace.codegen.llvm import machine
from fusetrace.runtime.loader import LoadedCode

_CALLS = [
    f"sim_{name}" for name in ("tid", "ctaid", "nctaid", "shared", "private", "aligned", "access", "stored", "barrier")
]
_DECLARED = """
declare ptr @sim_shared(i32, i64)
declare ptr @sim_private(i32, i64)
declare void @sim_aligned(ptr, i32)
declare i64 @sim_access(ptr, i32, i32)
declare void @sim_stored(ptr, i32, i64)
"""
_READ, _WRITE, _ATOMIC = range(3)


def build_simulator(folder):
    path = folder / "simulated_gpu.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", path, Path(__file__).with_suffix(".c")], check=True)
    library = ctypes.PyDLL(path)  # which holds the GIL, so that one kernel runs at a time
    library.sim_launch.restype = ctypes.c_char_p
    return library


def _bytes(type):
    return {"float": 4, "double": 8}.get(type) or int(type[1:]) // 8


def _watched(line, number):
    """An instruction, with the checks of its access. Pointers named %s are scalar variables."""
    if found := re.search(r"= load (atomic |volatile )?(\w+), ptr (%[pv]\d+), align (\d+)", line):
        line = f"  call void @sim_aligned(ptr {found[3]}, i32 {found[4]})\n{line}"
        kind = _ATOMIC if found[1] else _READ
        return f"  call i64 @sim_access(ptr {found[3]}, i32 {_bytes(found[2])}, i32 {kind})\n{line}"
    if found := re.search(r"(?:atomicrmw \w+|cmpxchg) ptr (%\w+), (\w+)", line):
        return f"  call i64 @sim_access(ptr {found[1]}, i32 {_bytes(found[2])}, i32 {_ATOMIC})\n{line}"
    if found := re.match(r"  store (\w+) \S+, ptr (%[pv]\d+)", line):
        place = f"ptr {found[2]}, i32 {_bytes(found[1])}"
        before = f"  %old{number} = call i64 @sim_access({place}, i32 {_WRITE})"
        return f"{before}\n{line}\n  call void @sim_stored({place}, i64 %old{number})"
    return line


def _host_function(text, shared):
    """A function of the GPU's, with its arrays in the simulator's heaps, and an entry if it is a kernel."""
    privates, shareds = itertools.count(), itertools.count()
    text = re.sub(
        r"alloca \[(\d+) x (\w+)\], align 16",
        lambda m: f"call ptr @sim_private(i32 {next(privates)}, i64 {int(m[1]) * _bytes(m[2])})",
        text,
    )
    text = re.sub(
        r"addrspacecast ptr addrspace\(3\) @(\w+) to ptr",
        lambda m: f"call ptr @sim_shared(i32 {next(shareds)}, i64 {shared[m[1]]})",
        text,
    )
    if kernel := re.match(r"define ptx_kernel void @(\w+)\((.*)\)", text):
        assert sum(size for name, size in shared.items() if name.startswith(kernel[1] + "_")) <= 48 * 1024
        types = [parameter.split()[0] for parameter in kernel[2].split(", ")]
        assert 8 * len(types) <= 32764
        text += f"\ndefine void @entry_{kernel[1]}(ptr %all) {{\n"
        for n, type in enumerate(types):
            text += f"%at{n} = getelementptr ptr, ptr %all, i64 {n}\n%to{n} = load ptr, ptr %at{n}\n"
            text += f"%a{n} = load {type}, ptr %to{n}\n"
        text += f"call void @{kernel[1]}({', '.join(f'{t} %a{n}' for n, t in enumerate(types))})\nret void\n}}"
    return text


def for_host(text):
    """The same module, with the GPU's registers, barriers and math library replaced."""
    arrays = re.findall(r"@(\w+) = internal addrspace\(3\) global \[(\d+) x (\w+)\]", text)
    shared = {name: int(count) * _bytes(type) for name, count, type in arrays}
    text = "\n\n".join(_host_function(function, shared) for function in text.split("\n\n"))
    text = re.sub(r'ptx_kernel |noalias |readonly |convergent |alwaysinline|syncscope\("device"\) |__nv_', "", text)
    text = re.sub(r"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x", r"sim_\1", text)
    text, sites = re.sub(r"llvm\.nvvm\.barrier[\w.]+", "sim_barrier", text), itertools.count(1)
    text = re.sub(r"@sim_barrier\(i32 0\)", lambda _: f"@sim_barrier(i32 {next(sites)})", text)
    lines = [line for line in text.splitlines() if "addrspace(3)" not in line]
    return "\n".join(map(_watched, lines, itertools.count())) + _DECLARED


def _has_no_driver():
    try:
        driver.cuDriverGetVersion()
    except RuntimeError:
        return True
    return False


_UNTRIED = set(dir(driver)) if _has_no_driver() else set()


def _convert_for_real(name, args):
    """The real function converts its arguments, or raises TypeError, before it finds that there is no driver."""
    if name in _UNTRIED:
        _UNTRIED.remove(name)
        with contextlib.suppress(RuntimeError):
            getattr(driver, name)(*args)


def _call(needs_context=True):
    """Holds a method to the real function's parameters, and gives its result the real one's form."""

    def decorate(method):
        real = inspect.signature(getattr(driver, method.__name__)).parameters
        assert list(inspect.signature(method).parameters)[1:] == list(real), method.__name__

        @functools.wraps(method)
        def checked(self, *args):
            assert not needs_context or vars(self.thread).get("depth"), f"{method.__name__} with no context"
            _convert_for_real(method.__name__, args)
            self.calls.append(method.__name__)
            self.finish_copies()
            result = method(self, *args)
            return (result, None) if isinstance(result, driver.CUresult) else (driver.CUresult.CUDA_SUCCESS, result)

        return checked

    return decorate


class SimulatedDriver:
    """One GPU with `capacity` bytes. A module's image is its LLVM IR.

    Work runs at once, but otherwise it takes the liberties that NVIDIA's documents allow: the pool holds its
    `reserved` bytes until a synchronize, and an asynchronous copy reads the host's memory after it has returned.
    """

    def __init__(self, simulator, capacity=2**30):
        self.simulator, self.capacity, self.thread = simulator, capacity, threading.local()
        self.allocations, self.modules, self.calls, self.most_blocks = {}, {}, [], math.inf
        self.has_pools, self.reserved, self.threshold = True, 0, 0
        self.copies, self.is_busy = [], False

    def __getattr__(self, name):
        assert isinstance(getattr(driver, name), type), f"{name} is not simulated"
        return getattr(driver, name)

    def memory(self, address, nbytes):
        for start, block in list(self.allocations.items()):
            if start <= address and address + nbytes <= start + len(block):
                return block[address - start :][:nbytes]
        raise AssertionError(f"{nbytes} bytes at {address:#x} lie in no allocation")

    @property
    def used(self):
        return sum(map(len, list(self.allocations.values())))

    def allocate(self, nbytes):
        assert nbytes > 0
        if nbytes + self.used > self.capacity:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        padded = np.full(nbytes + 1024, 0xFF, np.uint8)
        block = padded[-padded.ctypes.data % 256 + 256 :][:nbytes]
        self.allocations[block.ctypes.data] = block
        self.reserved = max(self.reserved, self.used)
        return driver.CUdeviceptr(block.ctypes.data)

    def finish_copies(self):
        while self.copies:
            target, source = self.copies.pop(0)
            # NumPy hands out the small blocks that it freed last, so these overwrite a source that was freed.
            others = [np.full(len(target), 0xA5, np.uint8) for _ in range(8)]
            ctypes.memmove(target.ctypes.data, source, len(others[0]))

    @_call(False)
    def cuInit(self, Flags):
        assert Flags == 0

    @_call(False)
    def cuDeviceGet(self, ordinal):
        return driver.CUdevice(ordinal)

    @_call(False)
    def cuDeviceGetAttribute(self, attrib, dev):
        assert attrib == driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        return int(self.has_pools)

    @_call(False)
    def cuDevicePrimaryCtxRetain(self, dev):
        return driver.CUcontext(1 + int(dev))

    @_call(False)
    def cuCtxPushCurrent(self, ctx):
        assert isinstance(ctx, driver.CUcontext)
        self.thread.depth = vars(self.thread).get("depth", 0) + 1

    @_call()
    def cuCtxPopCurrent(self):
        self.thread.depth -= 1

    @_call()
    def cuMemPoolCreate(self, poolProps):
        assert poolProps.location.type == driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        return driver.CUmemoryPool(1) if self.has_pools else driver.CUresult.CUDA_ERROR_NOT_SUPPORTED

    @_call()
    def cuMemPoolSetAttribute(self, pool, attr, value):
        assert (type(pool), type(value)) == (driver.CUmemoryPool, driver.cuuint64_t)
        assert attr == driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self.threshold = int(value)

    @_call()
    def cuMemAllocFromPoolAsync(self, bytesize, pool, hStream):
        assert self.has_pools
        return self.allocate(bytesize)

    @_call()
    def cuMemFreeAsync(self, dptr, hStream):
        assert self.has_pools
        self.allocations.pop(dptr)[:] = 0xFF

    @_call()
    def cuMemAlloc(self, bytesize):
        return self.allocate(bytesize)

    @_call()
    def cuMemFree(self, dptr):
        assert not self.is_busy, "a queued kernel may still use this memory"
        self.allocations.pop(dptr)[:] = 0xFF

    @_call()
    def cuMemcpyHtoD(self, dstDevice, srcHost, ByteCount):
        ctypes.memmove(self.memory(dstDevice, ByteCount).ctypes.data, srcHost, ByteCount)

    @_call()
    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        self.copies.append((self.memory(dstDevice, ByteCount), srcHost))

    @_call()
    def cuMemcpyDtoH(self, dstHost, srcDevice, ByteCount):
        ctypes.memmove(dstHost, self.memory(srcDevice, ByteCount).ctypes.data, ByteCount)

    @_call()
    def cuMemsetD8Async(self, dstDevice, uc, N, hStream):
        self.memory(dstDevice, N)[:] = uc

    @_call()
    def cuMemsetD32Async(self, dstDevice, ui, N, hStream):
        assert dstDevice % 4 == 0
        self.memory(dstDevice, 4 * N).view(np.uint32)[:] = ui

    @_call()
    def cuStreamSynchronize(self, hStream):
        assert isinstance(hStream, int)
        self.reserved, self.is_busy = max(self.used, min(self.reserved, self.threshold)), False

    @_call()
    def cuPointerGetAttribute(self, attribute, ptr):
        is_ours = any(0 <= ptr - start < len(block) for start, block in list(self.allocations.items()))
        return 0 if is_ours else driver.CUresult.CUDA_ERROR_INVALID_VALUE

    @_call()
    def cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        text = for_host(image[:-1].decode())
        imports = {name: ctypes.cast(self.simulator[name], ctypes.c_void_p).value for name in _CALLS}
        library = LoadedCode([machine.object_code(text, target.host())], re.findall(r"@(entry_\w+)", text), imports)
        self.modules[id(library)] = library
        return driver.CUmodule(id(library))

    @_call()
    def cuModuleUnload(self, hmod):
        del self.modules[int(hmod)]

    @_call()
    def cuModuleGetFunction(self, hmod, name):
        return driver.CUfunction(self.modules[int(hmod)][f"entry_{name.decode()}"])

    @_call()
    def cuLaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        assert (gridDimY, gridDimZ, blockDimY, blockDimZ, sharedMemBytes, extra) == (1, 1, 1, 1, 0, 0)
        assert 0 < gridDimX < 2**31
        assert 0 < blockDimX <= 256
        self.is_busy = True
        live = np.array([(start, start + len(block)) for start, block in list(self.allocations.items())], np.int64)
        pointers = map(ctypes.c_void_p, (int(f), kernelParams))
        grid = min(gridDimX, self.most_blocks), blockDimX
        fault = self.simulator.sim_launch(*pointers, *grid, ctypes.c_void_p(live.ctypes.data), len(live))
        assert not fault, fault.decode()
