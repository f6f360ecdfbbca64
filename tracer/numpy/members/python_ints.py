"""Python's ints, which have no bound, held in int64: a result is right, or using it raises `OverflowError`.

The check is on the use and not on the operation, because the low bits of a wrapped result are still right. So the hash
`(k * 6364136223846793005 + 1) % 2**32` works, although its product does not fit.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusetrace.ir.graph import Constant, Operand
from fusetrace.ir.ops import checks, elementwise, movement
from fusetrace.ir.sizes import Atom, Binary, Size, Symbol, terms_of
from fusetrace.ir.types import FLOAT64, INT64
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.numpy.base import cast, check
from fusetrace.tracer.numpy.typed import tnp
from fusetrace.tracer.trace import current

_OVERFLOW = {
    "error": "OverflowError",
    "message": "this Python int does not fit in the 64 bits that a compiled one has. "
    "Compute with floats (2.0 ** k), or with np.int64 if it is meant to wrap",
}
_NEGATIVE_POWER = "an int to the power {} is a float, but a traced number keeps its type. Make the base a float"
_SMALL_COEFFICIENT = 2**8

# The operations that can overflow, each as it is computed in float64, where it does not.
_ESTIMATES: dict[np.ufunc, Callable[..., Tracer]] = {
    **{ufunc: ufunc for ufunc in (np.add, np.subtract, np.multiply, np.negative, np.absolute, np.power)},
    np.floor_divide: np.divide,
    np.left_shift: lambda x, count: x * np.exp2(np.minimum(count, 64)),
}
# The operations whose low bits depend only on the low bits of their first operands, with the number of those.
_MODULAR: dict[np.ufunc, int] = {
    **dict.fromkeys([np.add, np.subtract, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor], 2),
    **dict.fromkeys([np.negative, np.invert, np.power, np.left_shift], 1),
}


class _Wrapped(NamedTuple):
    """The low 64 bits of an int, and the conditions under which they are all of it."""

    bits: Tracer
    fits: list[Tracer]


def arithmetic(ufunc: np.ufunc, *numbers: Tracer) -> Tracer:
    """`ufunc`, which has one result, of int64 scalars that stand for Python ints."""
    if ufunc in (np.left_shift, np.right_shift):
        check(numbers[1] >= 0, ValueError, "negative shift count")
    if ufunc is np.power:
        check(numbers[1] >= 0, ValueError, _NEGATIVE_POWER, numbers[1])
    modular = 1 if ufunc is np.remainder and _is_power_of_two(numbers[1]) else _MODULAR.get(ufunc, 0)
    operands = [_unchecked(x) if n < modular else _Wrapped(x, []) for n, x in enumerate(numbers)]
    result: Tracer = ufunc(*[x.bits for x in operands])
    if ufunc is np.remainder:
        return result
    fits = [condition for x in operands for condition in x.fits]
    if ufunc in _ESTIMATES:
        fits.append(_has_not_wrapped(ufunc, [x.bits for x in operands], result))
    if not fits:
        return result
    ok = functools.reduce(tnp.bitwise_and, fits)
    if ufunc is np.bitwise_and:  # a mask that is not negative has no high bits, and so keeps none
        for x in operands:
            ok = ok | functools.reduce(tnp.bitwise_and, x.fits, x.bits >= 0)
    return new(checked(result, ok).read())


def checked(bits: Tracer, fits: Tracer) -> Tracer:
    """The Python int with these low `bits`, whose use raises unless it `fits` in them."""
    return new(current().emit(checks.checked, bits.read(), fits.read(), **_OVERFLOW), form="python")


def _has_not_wrapped(ufunc: np.ufunc, operands: list[Tracer], result: Tracer) -> Tracer:
    x, step = operands[0], operands[-1].read()
    if ufunc in (np.add, np.subtract) and isinstance(step, Constant):  # a counter, which must stay cheap
        return result >= x if (step.array >= 0) == (ufunc is np.add) else result <= x
    for factor, other in (operands, operands[::-1]) if ufunc is np.multiply else ():
        if isinstance(known := factor.read(), Constant) and int(known.array) > 0:
            return (other >= -(2**63 // int(known.array))) & (other <= (2**63 - 1) // int(known.array))
    # A result that wrapped is off by a multiple of 2**64, and one that did not, only by the estimate's rounding.
    estimate = _ESTIMATES[ufunc](*[cast(x, FLOAT64) for x in operands])
    return abs(estimate - cast(result, FLOAT64)) < 2.0**62


def _unchecked(x: Tracer) -> _Wrapped:
    """`x` before its overflow check, if it has one."""
    if op := current().made_by(x.read(), checks.checked):
        return _Wrapped(new(op.operands[0]), [new(op.operands[1])])
    return _Wrapped(x, [])


def _is_power_of_two(x: Tracer) -> bool:
    return isinstance(value := x.read(), Constant) and int(value.array).bit_count() == 1


def size_value(size: Size) -> Operand:
    """A varying size as an int64.

    A call is refused if a size in its graph is too large for an array. One that is only a number, such as `n**3`,
    is therefore computed from its symbols like any other int.
    """
    if _is_bounded_by_memory(size):
        return current().emit(movement.count, size=size)
    terms = [
        functools.reduce(functools.partial(arithmetic, np.multiply), map(_atom_value, atoms), cast(coefficient, INT64))
        for atoms, coefficient in terms_of(size).items()
    ]
    return functools.reduce(functools.partial(arithmetic, np.add), terms).read()


def _atom_value(atom: Atom) -> Tracer:
    if not isinstance(atom, Binary):
        return new(size_value(atom.size))
    primitive = {"//": elementwise.floor_divide, "%": elementwise.remainder, "min": elementwise.minimum}[atom.operator]
    return new(current().emit(primitive, size_value(atom.a), size_value(atom.b)))


def _is_bounded_by_memory(size: Size) -> bool:
    """Whether each term is at most a small multiple of the length of an axis, or of an argument's size."""

    def is_bounded(atoms: tuple[Atom, ...]) -> bool:
        match atoms:
            case () | (Symbol(),):
                return True
            case (Binary() as atom,):
                return _is_bounded_by_memory(atom.a) and _is_bounded_by_memory(atom.b)
        sizes = (term for param in current().root.params for term in terms_of(param.type.size))
        return any(all(atoms.count(atom) <= term.count(atom) for atom in atoms) for term in sizes)

    return all(abs(factor) <= _SMALL_COEFFICIENT and is_bounded(atoms) for atoms, factor in terms_of(size).items())
