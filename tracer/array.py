"""The traced array, and the subclasses of it that pass for an ndarray, a NumPy scalar or a Python number."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from fusetrace.ir.errors import InvalidTypeError
from fusetrace.ir.graph import Operand, Value
from fusetrace.ir.sizes import Poly, Shape, Size
from fusetrace.ir.types import INT64, Array, ArrayType, DType, dtype_kind
from fusetrace.tracer.interface import GIVES_ARRAY, MEMBERS, SIZE_MEMBERS, ArrayInterface
from fusetrace.tracer.sizes import is_local, resolve
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.storage_view import Form as Form
from fusetrace.tracer.storage_view import StorageView
from fusetrace.tracer.trace import OUTSIDE, Storage, current
from fusetrace.tracer.views import View, extend

PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "f": float, "c": complex}


class Tracer(StorageView, ArrayInterface):
    """Stands in for an array while a function is traced.

    It is not an ndarray subclass, because C code would read its buffer behind our back. Each instance is of the
    subclass for the type that it stands for, whose `__class__` makes `isinstance(x, np.ndarray)` true all the same.
    """

    __slots__ = ()

    def __new__(cls, storage: Storage, form: Form = "array", writeable: bool = True) -> Tracer:
        return object.__new__(SizedTracer if form == "array" else _scalar_class(form, storage.type.dtype))

    def through(self, view: View | None, writeable: bool = True) -> Tracer:
        """A view of this array. A scalar has no memory to share, so its view is of a copy."""
        storage = self.storage if self.form == "array" else Storage(current(), self.read())
        result = Tracer(storage, "array", writeable and (self.writeable or self.form != "array"))
        if view is None:  # the whole of it
            result.views, result.array_type = self.views, self.array_type
        else:
            result.views, result.array_type = extend(self.views, view), view.result(self.array_type)
        return result

    @property
    def shape(self) -> Shape:
        """As for an ndarray. Our NumPy functions see a varying size as a polynomial, and other code as a number."""
        shape = self.array_type.shape
        if Poly not in map(type, shape):
            return shape
        return tuple(map(resolve if current().in_numpy else as_number, shape))

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Size:
        return self.size * self.itemsize

    def __contains__(self, value: object) -> bool:
        return bool(self.size and (self == value).any())

    def __dir__(self) -> list[str]:
        return dir(self.__class__)

    if TYPE_CHECKING:  # only a `_TracedNdarray` has these two, but our rules do not tell it from a scalar by type

        def __len__(self) -> int: ...

        def __iter__(self) -> Iterator[Tracer]: ...

    else:
        __iter__ = None  # or else Python would iterate over a scalar with `__getitem__`

        def __getattr__(self, name: str) -> object:
            return name == _PROBE or MEMBERS["__getattr__"](self, name)


class _TracedNdarray(Tracer):
    """What an ndarray has and a scalar lacks: a length, and ways to change in place."""

    __slots__ = ()

    shape = vars(Tracer)["shape"].setter(lambda self, shape: MEMBERS["set shape"](self, shape))
    dtype = vars(StorageView)["dtype"].setter(lambda self, dtype: MEMBERS["set dtype"](self, dtype))

    def __len__(self) -> int:
        return _length(self)

    def __iter__(self) -> Iterator[Tracer]:
        return (self[n] for n in range(_length(self)))

    def __iadd__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__iadd__"](self, other)

    def __isub__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__isub__"](self, other)

    def __imul__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__imul__"](self, other)

    def __imatmul__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__imatmul__"](self, other)

    def __itruediv__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__itruediv__"](self, other)

    def __ifloordiv__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__ifloordiv__"](self, other)

    def __imod__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__imod__"](self, other)

    def __ipow__(self, other: object, *modulus: object) -> Tracer:
        return GIVES_ARRAY["__ipow__"](self, other, *modulus)

    def __iand__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__iand__"](self, other)

    def __ior__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__ior__"](self, other)

    def __ixor__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__ixor__"](self, other)

    def __ilshift__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__ilshift__"](self, other)

    def __irshift__(self, other: object) -> Tracer:
        return GIVES_ARRAY["__irshift__"](self, other)


def _length(x: Tracer) -> int:
    if not x.ndim:
        raise InvalidTypeError("len() of unsized object", user_source())
    size = x.array_type.shape[0]
    return operator.index(as_number(size) if is_local(size) else size)  # a number has the better error


def _size_member(name: str) -> Callable[..., Any]:
    """A method of `VaryingSize`. The type of its result depends on that of the other operand."""
    return lambda size, *others: SIZE_MEMBERS[name](size, *others)


class VaryingSize(Tracer):
    """A traced integer that is known to be the size `count`.

    With an int or another size, its arithmetic gives a size, and its comparisons give a plain bool. Where that is not
    possible for a local size, such as a loop's index, the result is an ordinary traced number.
    """

    __slots__ = ("_count",)
    _count: Size

    @property
    def count(self) -> Size:
        """The size, in its present form."""
        return resolve(self._count)

    read = _size_member("read")
    __add__, __radd__ = _size_member("__add__"), _size_member("__radd__")
    __sub__, __rsub__ = _size_member("__sub__"), _size_member("__rsub__")
    __mul__, __rmul__ = _size_member("__mul__"), _size_member("__rmul__")
    __floordiv__, __rfloordiv__ = _size_member("__floordiv__"), _size_member("__rfloordiv__")
    __mod__, __rmod__ = _size_member("__mod__"), _size_member("__rmod__")
    __pow__, __rpow__ = _size_member("__pow__"), _size_member("__rpow__")
    __lshift__, __rlshift__ = _size_member("__lshift__"), _size_member("__rlshift__")
    __rshift__, __rrshift__ = _size_member("__rshift__"), _size_member("__rrshift__")
    __eq__, __ne__ = _size_member("__eq__"), _size_member("__ne__")
    __lt__, __le__ = _size_member("__lt__"), _size_member("__le__")
    __gt__, __ge__ = _size_member("__gt__"), _size_member("__ge__")
    __abs__ = _size_member("__abs__")
    __hash__ = Tracer.__hash__  # which a class loses by defining `__eq__`

    def __pos__(self) -> Tracer:
        return self

    def __neg__(self) -> Tracer:
        negated: Tracer = self * -1
        return negated

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __divmod__(self, other: object) -> tuple[Tracer, Tracer]:
        return self // other, self % other


class StandInType(type):
    """The metaclass of the class that stands in for one real type, which is what `type(x)` gives the user."""

    real_type: type
    # `tracer.numpy.members.attributes` sets these.
    construct: Callable[..., object]
    withheld: list[str]  # the members that the real type lacks

    def __call__(cls, *args: object, **kwargs: object) -> object:
        """`type(x)(1)`. Our own code makes instances by calling `Tracer`."""
        return cls.construct(*args, **kwargs)

    def __getattribute__(cls, name: str) -> object:
        if name in ("__name__", "__mro__"):  # `Iterable` and the other protocols search the MRO for methods
            return getattr(cls.real_type, name)
        if name == "__dict__":  # from Python 3.12, a protocol also searches this, where None says "no such method"
            members = type.__getattribute__(cls, name)
            return {**members, **dict.fromkeys(members.get("withheld", ()))}
        if name == "dtype" and cls.real_type is not np.ndarray:  # for `np.zeros(3, type(x))`
            return np.dtype(cls.real_type)
        return super().__getattribute__(name)


STAND_IN_CLASSES: list[type[Tracer]] = []
ON_NEW_STAND_IN: list[Callable[[type[Tracer]], None]] = []  # what a class that is made after the import must go through
_PROBE = "_has_getattr"


def restore_getattr() -> None:
    """Make Python call `__getattr__` again, if it has stopped.

    CPython drops the hook from a class for good when it once fails to find it, as it does if C code reads an attribute
    while an exception is pending. Any assignment of the method puts the hook back.
    """
    if not all(hasattr(object.__new__(cls), _PROBE) for cls in STAND_IN_CLASSES):
        type.__setattr__(Tracer, "__getattr__", vars(Tracer)["__getattr__"])


def stand_in_class(real_type: type, base: type[Tracer]) -> type[Tracer]:
    """A subclass of `base` that the user's `isinstance` takes for `real_type`. C code's messages have its own name."""
    members = {"__slots__": (), "__class__": real_type, "real_type": real_type}
    cls = cast(type[Tracer], StandInType(f"traced {real_type.__name__}", (base,), members))
    for prepare in ON_NEW_STAND_IN:
        prepare(cls)
    STAND_IN_CLASSES.append(cls)
    return cls


# An ndarray, which unlike a scalar has a length and can be iterated over.
SizedTracer = stand_in_class(np.ndarray, _TracedNdarray)
_NUMBER_CLASSES = {kind: stand_in_class(real_type, Tracer) for kind, real_type in PYTHON_TYPES.items()}
_SCALAR_CLASSES: dict[DType, type[Tracer]] = {}  # each is made when it is first needed
_SIZE_CLASSES = {"python": stand_in_class(int, VaryingSize), "scalar": stand_in_class(np.int64, VaryingSize)}


def _scalar_class(form: Form, dtype: DType) -> type[Tracer]:
    """The class that stands in for a Python number or a NumPy scalar of `dtype`."""
    if form == "python":
        return _NUMBER_CLASSES[dtype_kind(dtype).replace("u", "i")]
    return _SCALAR_CLASSES.get(dtype) or _SCALAR_CLASSES.setdefault(dtype, stand_in_class(dtype.type, Tracer))


def as_number(x: object, form: Form = "python") -> Any:
    """`x`, unless it is a polynomial, in place of which Python code gets an integer."""
    if type(x) is not Poly:
        return np.int64(cast(int, x)) if form == "scalar" else x
    if isinstance(size := resolve(x), int):
        return as_number(size, form)
    number = cast(VaryingSize, object.__new__(_SIZE_CLASSES[form]))
    Tracer.__init__(number, Storage(OUTSIDE, Value(ArrayType(INT64, ()))), form)
    number._count = size
    return number


def in_form(array: Array, form: Form) -> Any:
    """A plain array as the ndarray, NumPy scalar or Python number that `form` names."""
    if form == "array":
        return array
    return array.item() if form == "python" else array[()]


def new(value: Operand, ordered: bool = True, form: Form | None = None) -> Tracer:
    """An array with memory of its own. Unless told otherwise, one with no axes is a NumPy scalar."""
    storage = Storage(current(), value, ordered or len(value.shape) < 2)
    return Tracer(storage, form or ("array" if value.shape else "scalar"))


def wrap_concrete(array: Array) -> Tracer:
    """An array that was just made, in a form that traced values can index and be written into."""
    return Tracer(Storage(current(), array, array.strides), "array", array.flags.writeable)
