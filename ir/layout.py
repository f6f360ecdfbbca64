"""Positions in a C-ordered array: from an index with a size for each axis to one flat size, and back."""

from typing import TypeGuard

from fusetrace.ir.sizes import Binary, Shape, Size, product, terms_of


def strides_of(shape: Shape) -> Shape:
    """The strides, in elements, of a C-ordered array."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_index(index: Shape, shape: Shape) -> Size:
    """The position of `index` in a C-ordered array."""
    flat: Size = 0
    for position, extent in zip(index, shape, strict=True):
        flat = flat * extent + position
    return _rejoin(flat)


def split_index(flat: Size, shape: Shape) -> Shape:
    """The inverse of `flat_index`."""
    index = []
    for extent in reversed(shape[1:]):
        index.append(flat % extent)
        flat = flat // extent
    return (flat, *reversed(index)) if shape else ()


def _rejoin(size: Size) -> Size:
    """Turn `b*(a // b) + a % b` back into `a`, which is what makes a reshape free.

    Likewise `b*(a // b % c) + a % b` becomes `a % (b*c)`.
    """
    terms = terms_of(size)
    for factors, coefficient in terms.items():
        for atom in filter(_is_remainder, factors):
            scale = coefficient * product(other.size for other in factors if other is not atom)
            quotient = atom.a // atom.b
            whole = scale * atom.b * quotient
            if terms_of(whole).items() <= terms.items():
                return _rejoin(size - whole + scale * (atom.a - atom.size))
            for outer in (x for term in terms for x in term if _is_remainder(x)):
                whole = scale * atom.b * outer.size
                if outer.a == quotient and terms_of(whole).items() <= terms.items():
                    return _rejoin(size - whole + scale * (atom.a % (atom.b * outer.b) - atom.size))
    return size


def _is_remainder(atom: object) -> TypeGuard[Binary]:
    return isinstance(atom, Binary) and atom.operator == "%"
