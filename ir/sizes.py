"""Integer polynomials, which serve both as array sizes and as loop indices.

    n = Symbol("n").size
    i = Symbol("i", limit=n).size        0 <= i < n
    k = Symbol("k", limit=i).size        0 <= k < i

    (i*n + k) // n    is i
    minimum(k, i)     is k
    k < n             is True
    k < 5             raises UndecidableError

A `Size` is a plain `int` whenever it can be, so code for fixed shapes pays nothing for this module. Sizes are
immutable. `==` asks whether two sizes are the same expression, so True is a proof and False is not.

The functions here only prove: what they say holds for every value that the symbols can have. Where Python needs an
answer that has no proof, in `<`, `bool` and `int`, the question goes to the symbols' `Solver`, and without one it
raises. Only the sizes of a trace in progress have a solver. To ask with no such effect, use `proved_negative`.

The arithmetic and the proofs are one module because each needs the other: `//`, `%` and `minimum` simplify by
`bounds_of`, which works by adding and multiplying sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Final, Protocol, TypeAlias

from fusetrace.ir.errors import TracingError
from fusetrace.ir.forking import cached_property

Bounds: TypeAlias = tuple[float, float]
_serials = itertools.count()
_MOST_SPLITS = 4  # how many `min` and `//` one proof may open; each `min` doubles its time


class UndecidableError(TracingError):
    """A question about a symbolic size has no answer that holds for every value."""


class Solver(Protocol):
    """Assumes what cannot be proved of its symbols, and sees to it that every call checks the assumption."""

    def assume_sign(self, size: Size) -> bool:
        """Choose whether `size >= 0`."""

    def assume_value(self, size: Size) -> int:
        """Choose the value of `size`."""


class Atom:
    """A factor that polynomial arithmetic cannot look into."""

    order: int  # sorts the factors of a product
    bounds: Bounds
    symbols: frozenset[Symbol]
    limit_atoms: frozenset[Atom] = frozenset()  # of an index: the factors in its limit, in their limits, and so on

    def substitute(self, values: Mapping[Symbol, Size]) -> Size:
        """This atom with symbols replaced."""
        raise NotImplementedError

    @cached_property
    def size(self) -> Poly:
        """This atom as a polynomial."""
        return Poly({(self,): 1})


class Symbol(Atom):
    """An unknown integer in `[low, high]`. Two symbols are equal only if they are one object.

    One with a `limit` is a loop's index, and is also less than that size. It has a value only inside of its loop, so
    what is proved of a size that mentions it may rest on the loop not being empty. A loop from `a` to `b` has the
    index `a + Symbol("i", limit=b - a).size`.
    """

    solver: Solver | None = None
    example: int | None = None  # its value in the call that was traced, which later calls are likely to share

    def __init__(self, name: str, low: float = 0, high: float = math.inf, limit: Size | None = None) -> None:
        self.name, self.limit = name, limit
        self.order = next(_serials)  # greater than that of any symbol in `limit`
        self.bounds = (low, high if limit is None else min(high, bounds_of(limit)[1] - 1))
        self.symbols = frozenset([self])
        if isinstance(limit, Poly):
            atoms = frozenset(itertools.chain(*limit.terms))
            self.limit_atoms = atoms.union(*[atom.limit_atoms for atom in atoms])

    @cached_property
    def headroom(self) -> Size:
        """How far an index is from its greatest value."""
        assert self.limit is not None
        return self.limit - 1 - self.size

    def substitute(self, values: Mapping[Symbol, Size]) -> Size:
        return values.get(self, self.size)

    def __repr__(self) -> str:
        return self.name


class Binary(Atom):
    """`a // b`, `a % b` or `min(a, b)`, where no simpler form is known. A divisor is positive."""

    def __init__(self, operator: str, a: Size, b: Size, bounds: Bounds) -> None:
        self.operator, self.a, self.b = operator, a, b
        self.order = hash((operator, a, b))
        self.bounds = bounds
        self.symbols = symbols_of(a) | symbols_of(b)

    def substitute(self, values: Mapping[Symbol, Size]) -> Size:
        if self.symbols.isdisjoint(values):
            return self.size
        return BINARY[self.operator](substitute(self.a, values), substitute(self.b, values))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Binary):
            return False
        return (self.operator, self.a, self.b) == (other.operator, other.a, other.b)

    def __hash__(self) -> int:
        return self.order

    def __repr__(self) -> str:
        if self.operator == "min":
            return f"min({self.a}, {self.b})"
        return f"({_dividend_text(self.a)} {self.operator} {_divisor_text(self.b)})"


Monomial: TypeAlias = tuple[Atom, ...]  # a product of atoms, sorted by their `order`


class Poly:
    """A sum of monomials with integer coefficients. It is never a mere constant, which is an `int`."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms: Final = terms
        self.symbols: Final[frozenset[Symbol]] = frozenset().union(*[a.symbols for p in terms for a in p])
        self._hash: Final = hash(frozenset(terms.items()))

    def _solver(self, question: str) -> Solver:
        """The solver of all the symbols. None may choose for a loop's index, which takes many values in one call."""
        solver, *others = {symbol.solver for symbol in self.symbols} or {None}
        if solver is None or others:
            raise UndecidableError(f"{question} depends on a size that varies")
        return solver

    def __index__(self) -> int:
        return self._solver(f"the value of {self}").assume_value(self)

    def __add__(self, other: Size) -> Size:
        if type(other) is not int and type(other) is not Poly:
            return NotImplemented
        return self if other == 0 else _collect([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Size) -> Size:
        if type(other) is int:
            return self if other == 1 else _collect((p, c * other) for p, c in self.terms.items())
        if type(other) is not Poly:
            return NotImplemented
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return _collect((tuple(sorted(p + q, key=lambda a: a.order)), c * d) for (p, c), (q, d) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        if type(other) is not Poly:
            return self + -other
        return _collect([*self.terms.items(), *[(p, -c) for p, c in other.terms.items()]])

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _quotient(other, self)

    def __mod__(self, other: Size) -> Size:
        return _remainder(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _remainder(other, self)

    def __lt__(self, other: Size) -> bool:
        gap = self - other
        if isinstance(gap, int):
            return gap < 0
        if (answer := proved_negative(gap)) is not None:
            return answer
        return not gap._solver(f"whether {self} < {other}").assume_sign(gap)

    def __le__(self, other: Size) -> bool:
        return self < other + 1

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __eq__(self, other: object) -> bool:
        return type(other) is Poly and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        def term(factors: Monomial, coefficient: int) -> str:
            shown = [] if factors and coefficient == 1 else [str(coefficient)]
            return "*".join(shown + [repr(atom) for atom in factors])

        ordered = sorted(self.terms.items(), key=lambda item: not item[0])
        return " + ".join(term(*item) for item in ordered).replace("-1*", "-").replace("+ -", "- ")


Size: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Size, ...]


def terms_of(size: Size) -> Mapping[Monomial, int]:
    """The coefficient of each monomial. That of the constant term is `()`."""
    if isinstance(size, Poly):
        return size.terms
    return {(): size} if size else {}


def symbols_of(size: Size) -> frozenset[Symbol]:
    """The symbols that `size` depends on."""
    return size.symbols if isinstance(size, Poly) else frozenset()


def atoms_of(size: Size) -> Iterator[Atom]:
    """Every atom in `size`, at any depth."""
    for factors in terms_of(size):
        for atom in factors:
            yield atom
            if isinstance(atom, Binary):
                yield from atoms_of(atom.a)
                yield from atoms_of(atom.b)


def bounds_of(size: Size) -> Bounds:
    """An interval that holds every value of `size`.

    Interval arithmetic comes first. If that leaves the sign open, the limits of loop indices narrow it:
    given `k < i`, the bounds of `i - k` start at 1.
    """
    if isinstance(size, int):
        return size, size
    low, high = _interval(size)
    if low < 0 <= high and len(size.symbols) > 1:
        if _limit_may_help(size, 1):
            high = min(high, _upper_bound(size))
        if high >= 0 and _limit_may_help(size, -1):
            low = max(low, -_upper_bound(-size))
    return low, high


def proved_negative(size: Size) -> bool | None:
    """True if `size` is always negative, False if it never is, and None if neither can be proved.

    This tries harder than `bounds_of`, which the planner calls too often for that: it looks inside of `min` and `//`,
    and so knows `k < i` given `k < i // 2`.
    """
    low, high = bounds_of(size)
    if low < 0 <= high and any(atom.limit_atoms or isinstance(atom, Binary) for atom in atoms_of(size)):
        low, high = -_upper_bound(-size, _MOST_SPLITS), _upper_bound(size, _MOST_SPLITS)
    if high < 0:
        return True
    return False if low >= 0 else None


def _interval(size: Poly) -> Bounds:
    """Bounds by interval arithmetic, which takes the atoms to be independent."""
    low: float = 0
    high: float = 0
    for factors, coefficient in size.terms.items():
        term: Bounds = (coefficient, coefficient)
        for atom in factors:
            corners = [a * b if a and b else 0 for a in term for b in atom.bounds]  # 0 * inf is 0 here
            term = min(corners), max(corners)
        low, high = low + term[0], high + term[1]
    return low, high


def _limit_may_help(size: Poly, sign: int) -> bool:
    """Whether `sign * size` adds an index whose limit is related to another of its atoms.

    Only then can the limit cancel against a term. This spares the planner many searches that would find nothing.
    """
    for factors, coefficient in size.terms.items():
        for index in factors:
            if index.limit_atoms and coefficient * sign > 0:
                for other in itertools.chain(*size.terms):
                    if other in index.limit_atoms or (other is not index and other.limit_atoms & index.limit_atoms):
                        return True
    return False


def _upper_bound(size: Size, splits: int = 0) -> float:
    """A number that `size` never exceeds, found by eliminating loop indices from the innermost outwards.

    An index that only adds to `size` is replaced by its greatest value. With `k < i` and `i < n`:

        i*n + k - n*n   <=   i*n + (i - 1) - n*n   <=   (n - 1)*n + (n - 2) - n*n   ==   -2

    When no such index is left, it may open `splits` terms that are a `min`, a `//` or a `%`, and go on.
    """
    if isinstance(size, int):
        return size
    best = _interval(size)[1]
    for symbol in sorted(size.symbols, key=lambda symbol: -symbol.order):
        if not symbol.limit_atoms:  # its bounds say all
            continue
        stride = stride_of(size, symbol)
        if stride is not None and bounds_of(stride)[0] >= 0:
            return min(best, _upper_bound(size + stride * symbol.headroom, splits))
    return min(best, _upper_bound_by_cases(size, splits - 1)) if splits else best


def _upper_bound_by_cases(size: Poly, splits: int) -> float:
    """Goes on with `_upper_bound` by opening one term that is a `min`, a `//` or a `%`.

    Subtracted terms come first. A maximum needs all of its cases, and each may then choose its own bound of a minimum.
    """
    for factors, coefficient in sorted(size.terms.items(), key=lambda term: term[1] > 0):
        if len(factors) != 1 or not isinstance(atom := factors[0], Binary):
            continue
        rest = size - coefficient * atom.size
        if atom.operator == "min":
            # A minimum is at most either operand, and is equal to one of them.
            cases = [_upper_bound(rest + coefficient * operand, splits) for operand in (atom.a, atom.b)]
            return min(cases) if coefficient > 0 else max(cases)
        if atom.operator == "//" and isinstance(atom.b, int) and atom.b > 0:
            # b * (a // b) lies in [a - (b - 1), a].
            multiple = atom.a if coefficient > 0 else atom.a - (atom.b - 1)
            scaled = _upper_bound(rest * atom.b + coefficient * multiple, splits)
            return scaled if math.isinf(scaled) else scaled // atom.b
        if atom.operator == "//" and coefficient == 1:
            # a // b + rest is negative just if a + rest*b is. And dividing makes nothing larger that is not negative.
            if _upper_bound(atom.a + rest * atom.b, splits) < 0:
                return -1
            if bounds_of(atom.a)[0] >= 0:
                return _upper_bound(rest + atom.a, splits)
        if atom.operator == "%" and coefficient > 0:
            ceilings = [atom.b - 1, atom.a] if bounds_of(atom.a)[0] >= 0 else [atom.b - 1]
            return min(_upper_bound(rest + coefficient * ceiling, splits) for ceiling in ceilings)
    return math.inf


def map_atoms(size: Size, replace: Callable[[Atom], Size]) -> Size:
    """`size` with every atom replaced."""
    if isinstance(size, int):
        return size
    terms: list[tuple[Monomial, int]] = []
    for factors, coefficient in size.terms.items():
        replaced = [replace(atom) for atom in factors]
        if all(new is atom.size for new, atom in zip(replaced, factors)):  # as most are, which saves multiplying out
            terms.append((factors, coefficient))
        else:
            terms += ((p, c * coefficient) for p, c in terms_of(product(replaced)).items())
    return _collect(terms)


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    """`size` with symbols replaced, all at once."""
    if isinstance(size, int) or size.symbols.isdisjoint(values):
        return size
    return map_atoms(size, lambda atom: atom.substitute(values))


def stride_of(size: Size, symbol: Symbol) -> Size | None:
    """How much `size` grows when `symbol` grows by one, or None if it is not linear in it."""
    terms = []
    for factors, coefficient in terms_of(size).items():
        dependent = [atom for atom in factors if symbol in atom.symbols]
        if dependent == [symbol]:
            terms.append((tuple(atom for atom in factors if atom is not symbol), coefficient))
        elif dependent:
            return None
    return _collect(terms)


def product(sizes: Iterable[Size]) -> Size:
    """The product of `sizes`."""
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def minimum(a: Size, b: Size) -> Size:
    """The smaller of two sizes."""
    low, high = bounds_of(a - b)
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    (a_low, a_high), (b_low, b_high) = bounds_of(a), bounds_of(b)
    return Binary("min", a, b, (min(a_low, b_low), min(a_high, b_high))).size


def min_operands(size: Size) -> tuple[Size, ...]:
    """Sizes whose minimum is `size`, and of which none is a minimum itself."""
    match list(terms_of(size).items()):
        case [((Binary(operator="min") as atom,), 1)]:
            return *min_operands(atom.a), *min_operands(atom.b)
    return (size,)


def maximum(a: Size, b: Size) -> Size:
    """The larger of two sizes."""
    return -minimum(-a, -b)


def ceil_div(a: Size, b: Size) -> Size:
    """`a / b`, rounded up."""
    return (a + b - 1) // b


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The sum of `terms` in normal form: like terms joined, zeros dropped, and a constant as an int."""
    sums: dict[Monomial, int] = {}
    for factors, coefficient in terms:
        sums[factors] = sums.get(factors, 0) + coefficient
    sums = {factors: coefficient for factors, coefficient in sums.items() if coefficient}
    return Poly(sums) if any(sums) else sums.get((), 0)


def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """Some `whole` and `rest` with `a == whole * b + rest`, taking the terms that `b` divides."""
    if len(terms_of(b)) != 1:
        return (1, 0) if a == b else (0, a)
    ((divisor_factors, divisor),) = terms_of(b).items()
    whole, rest = [], []
    for factors, coefficient in terms_of(a).items():
        left = list(factors)
        for atom in divisor_factors:
            if atom in left:
                left.remove(atom)
        if len(left) + len(divisor_factors) == len(factors) and (coefficient % divisor == 0 or not factors):
            whole.append((tuple(left), coefficient // divisor))
            rest.append((factors, coefficient % divisor))
        else:
            rest.append((factors, coefficient))
    return _collect(whole), _collect(rest)


def _is_reduced(rest: Size, divisor: Size) -> bool:
    """Whether `0 <= rest < divisor` is proved."""
    return rest == 0 or (bounds_of(rest)[0] >= 0 and bounds_of(rest - divisor)[1] < 0)


def _quotient(a: Size, b: Size) -> Size:
    whole, rest = _divide(a, b)
    if _is_reduced(rest, b):
        return whole
    # (x // c + d) // b is (x + c*d) // (c*b), which takes one division.
    match [(factors, coefficient) for factors, coefficient in terms_of(rest).items() if factors]:
        case [((Binary(operator="//", b=int()) as inner,), 1)] if isinstance(b, int):
            return whole + (inner.a + (rest - inner.size) * inner.b) // (inner.b * b)
    least = max(bounds_of(b)[0], 1)
    low, high = (x if math.isinf(x) else x // least for x in bounds_of(rest))
    return whole + Binary("//", rest, b, (min(low, 0), max(high, 0))).size


def _remainder(a: Size, b: Size) -> Size:
    _, rest = _divide(a, b)
    if isinstance(b, int) and _common_factor(rest) % b == 0:
        return 0
    return rest if _is_reduced(rest, b) else Binary("%", rest, b, (0, bounds_of(b)[1] - 1)).size


def _common_factor(size: Size) -> int:
    """A number that divides every value of `size`: 4 for `min(16, 1020 - 16*i)`, which is one of its operands."""
    factor = 0
    for atoms, coefficient in terms_of(size).items():
        for atom in atoms:
            if isinstance(atom, Binary) and atom.operator != "//":
                coefficient *= math.gcd(_common_factor(atom.a), _common_factor(atom.b))
        factor = math.gcd(factor, coefficient)
    return factor


def _dividend_text(size: Size) -> str:
    """A product needs no brackets on the left, since `*`, `//` and `%` associate that way."""
    return f"({size})" if len(terms_of(size)) > 1 else str(size)


def _divisor_text(size: Size) -> str:
    match list(terms_of(size).items()):
        case [((), _)] | [((_,), 1)]:  # a number, or one atom
            return str(size)
    return f"({size})"


BINARY: dict[str, Callable[[Size, Size], Size]] = {"//": lambda a, b: a // b, "%": lambda a, b: a % b, "min": minimum}
