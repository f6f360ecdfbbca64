"""Arrays in a GPU's memory: our own, and views of other libraries'.

Inside the runtime a device array is a `DeviceView`: an ndarray whose data pointer is the device's address. The guards
and the test for overlap thus serve both devices unchanged, since they read only the address, shape and strides.
"""

import ctypes
import operator
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.ir.forking import cached_property
from fusetrace.ir.types import Array, DType
from fusetrace.runtime.cuda.driver import DEFAULT_STREAM, Memory, gpu

_CPU, _CUDA = 1, 2  # DLPack's kinds of device
_ADVICE = 'Do this inside a function under ft.jit(device="cuda"), or copy it to the host with np.asarray.'


class DeviceView(np.ndarray[Any, Any]):
    """The address, shape and strides of a device array. Reading its elements would crash."""

    def __repr__(self) -> str:
        return f"<view of {self.dtype}{list(self.shape)} on the GPU>"

    __str__ = __repr__


class OwnDeviceView(DeviceView):
    """A view of a `DeviceArray`, which unlike another library's array needs no waiting for."""


def _view(interface: dict[str, Any], owner: object, kind: type[DeviceView]) -> DeviceView:
    fields = {name: interface.get(name) for name in ("shape", "typestr", "strides")}
    address, is_read_only = interface["data"]
    fields |= {"version": 3, "data": (address or 256, is_read_only)}  # an empty array may have no address
    return np.asarray(SimpleNamespace(__array_interface__=fields, owner=owner)).view(kind)


class DeviceArray:
    """What `device_put` returns, and a function with `device="cuda"` that was given one: a C-ordered array on the GPU.

    It has no arithmetic of its own. Pass it to such functions, copy it back with `np.asarray`, or share its memory
    with another library through DLPack or `__cuda_array_interface__`.
    """

    __module__ = "fusetrace"

    def __init__(self, *_: object) -> None:
        raise InvalidTypeError("a DeviceArray is made by ft.device_put(array)")

    _memory: Memory
    _shape: tuple[int, ...]
    _dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return int(self._view.size)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return int(self._view.nbytes)

    def item(self) -> Any:
        """The only element, as a Python number."""
        return np.asarray(self).item()

    def block_until_ready(self) -> "DeviceArray":
        """Wait for the work that computes this array. A call only queues it."""
        with self._memory.device.current():
            self._memory.device.wait()
        return self

    @cached_property
    def _view(self) -> DeviceView:
        interface = self.__cuda_array_interface__ | {"data": (self._memory.address, False)}
        view = _view(interface, self._memory, OwnDeviceView)
        return view.view(self.dtype, OwnDeviceView)  # the interface cannot name bfloat16

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = 0 if 0 in self.shape else self._memory.address, False  # as the interface demands of an empty array
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": DEFAULT_STREAM}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray only shares its memory on the GPU; np.asarray copies it to the host")
        if stream not in (None, -1, DEFAULT_STREAM):
            self.block_until_ready()
        return _relabelled(self._view.__dlpack__(max_version=max_version), _CUDA, is_empty=not self.size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidValueError("a DeviceArray cannot be read on the host without a copy")
        with self._memory.device.current():
            self._memory.device.wait()  # the copy would wait too, but leave the pool untrimmed
            return np.asarray(self._memory.device.download(self._memory.address, self.shape, self.dtype), dtype)

    def __setitem__(self, index: object, value: object) -> None:
        if index is not Ellipsis:
            self._refuse()
        (host := np.empty(self.shape, self.dtype))[...] = value
        with self._memory.device.current():
            self._memory.device.upload(self._memory.address, host)

    def __reduce__(self) -> Any:
        return to_device, (np.asarray(self),)

    def __len__(self) -> int:
        return len(self._view)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __index__(self) -> int:
        return operator.index(np.asarray(self))

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec)

    def __complex__(self) -> complex:
        return complex(np.asarray(self))

    def __getattr__(self, name: str) -> NoReturn:
        is_numpys = hasattr(np.ndarray, name) and not name.startswith("_")
        raise AttributeError(f"a DeviceArray has no attribute {name!r}. {_ADVICE if is_numpys else ''}".strip())

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InvalidTypeError(f"a DeviceArray has no arithmetic or indexing of its own. {_ADVICE}")

    # NumPy would otherwise copy it to the host unasked.
    __array_ufunc__ = __array_function__ = __getitem__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = __neg__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __abs__ = _refuse

    def __repr__(self) -> str:
        return f"DeviceArray({np.array2string(np.asarray(self), separator=', ', prefix='DeviceArray(')}, {self.dtype})"


def held_in(memory: Memory, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
    """The array that `memory` holds."""
    array = object.__new__(DeviceArray)
    array._memory, array._shape, array._dtype = memory, shape, dtype
    return array


def plain(value: object) -> Array:
    """A host array or number in the layout that kernels read."""
    array = np.asarray(value)
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def on_host(leaf: object) -> object:
    """A copy of a `DeviceView`, and any other leaf as it is."""
    if not isinstance(leaf, DeviceView):
        return leaf
    low, high = np.lib.array_utils.byte_bounds(leaf) if leaf.size else (leaf.ctypes.data,) * 2
    with gpu().current():
        memory = gpu().download(low, (high - low,), np.dtype(np.uint8))
    return np.ndarray(leaf.shape, leaf.dtype, memory, leaf.ctypes.data - low, leaf.strides)


def to_device(array: Array) -> DeviceArray:
    """A copy of a host array."""
    array, device = plain(array), gpu()
    with device.current():
        memory = Memory(device, array.nbytes)
        device.upload(memory.address, array)
    return held_in(memory, array.shape, array.dtype)


def view_of(obj: Any) -> DeviceView:
    """A view of any library's device array. What has been queued for it runs before our kernels do."""
    if type(obj) is DeviceArray:
        return obj._view
    try:
        view = _through_dlpack(obj) if hasattr(obj, "__dlpack__") else _through_interface(obj)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InvalidTypeError(f"cannot use this {type(obj).__name__} on the GPU: {error}") from error
    with (device := gpu()).current():
        if view.size and not device.owns(view.ctypes.data):
            advice = "Programs run on the first, which CUDA_VISIBLE_DEVICES chooses."
            raise InvalidValueError(f"this {type(obj).__name__} is not on the first GPU. {advice}")
    if view.size and not (view.flags.aligned and view.dtype.isnative):
        raise InvalidValueError(f"this {type(obj).__name__} is unaligned or byte-swapped, so a GPU cannot read it")
    return view


def _through_interface(obj: Any) -> DeviceView:
    interface = obj.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("it has a mask")
    if interface.get("stream") not in (None, DEFAULT_STREAM):
        with gpu().current():
            gpu().wait(interface["stream"])
    return _view(interface, obj, DeviceView)


def _through_dlpack(obj: Any) -> DeviceView:
    """NumPy reads the capsule and manages its life, once that claims to be on the host."""
    try:
        capsule = obj.__dlpack__(stream=DEFAULT_STREAM, max_version=(1, 0))
    except TypeError:  # a library from before versions
        capsule = obj.__dlpack__(stream=DEFAULT_STREAM)
    relabelled = _relabelled(capsule, _CPU)
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: relabelled)).view(DeviceView)


def _relabelled(capsule: object, kind: int, is_empty: bool = False) -> object:
    """`capsule`, with its tensor on device 0 of another kind. DLPack wants a null pointer for an empty one."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_of(capsule)
    tensor = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    tensor += 32 if name == b"dltensor_versioned" else 0  # past the version, context, deleter and flags
    (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = [kind, 0]  # the device follows the data pointer
    if is_empty:
        ctypes.c_void_p.from_address(tensor).value = None
    return capsule
