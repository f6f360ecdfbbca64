"""The sizes that vary in a shapeless trace, and what tracing assumes about them.

Each axis starts as a symbol of its own. `ir.sizes` says what can be proved of those. All else is assumed here, as the
example suggests, and becomes part of the signature that each call is checked against:

    def f(x, y):                 x: f64[a,b], y: f64[c]
        z = x + y                same_size(b, c)     unifies: c := b
        return z[2]              at_least(a, 3)      narrows the bounds of a

    f(f64[a,b], f64[b]) where a >= 3

Unification works as in a type checker, so the function runs only once. It adds to a substitution, and changes no size.
A size from before it, such as `c`, is stale, and `resolve` gives its present form. That is done for `x.shape`, for the
operands and parameters of each new operation, for a graph that goes to a pass, and by every function here. So compare
sizes with `same_size`: `==` knows nothing of the substitution.

Nothing is assumed of a size that `is_local`. A question about one that has no proof raises `UndecidableError`, and
`lengths.py` has the forms that leave it to the program.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable
from typing import TypeVar

from fusetrace.ir.errors import InternalError, InvalidValueError, TracingError
from fusetrace.ir.graph import Graph, Operand
from fusetrace.ir.resize import Resizer
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import (
    BINARY,
    Atom,
    Binary,
    Poly,
    Shape,
    Size,
    Symbol,
    UndecidableError,
    atoms_of,
    bounds_of,
    map_atoms,
    min_operands,
    minimum,
    product,
    proved_negative,
    stride_of,
    substitute,
    symbols_of,
    terms_of,
)
from fusetrace.ir.types import ArrayType
from fusetrace.ir.varying import limits
from fusetrace.tracer.sources import user_source

T = TypeVar("T")

_LARGE = 720_720 * 16  # a size with no example is taken to be past every special case, and to divide evenly
_NEEDED = (
    "this needs the number that the varying size `{}` stands for. Use the size only in shapes, indices, "
    "arithmetic and loops that can be rolled, or fix it with ft.Spec. In a library, or in code with no source, write "
    "x.shape[0] for len(x) and np.sqrt(n) for math.sqrt(n)."
)


class Sizes:
    """The symbols of one trace, and the `Solver` for them.

    With `every_axis`, all axes of the arguments vary, and otherwise those that `given` names. If it `may_freeze`,
    a symbol whose number is needed takes that of the example, and otherwise that is an error.
    """

    def __init__(self, every_axis: bool, may_freeze: bool) -> None:
        self.every_axis, self.may_freeze = every_axis, may_freeze
        self.given: dict[int, tuple[int | str, ...]] = {}  # by the id of an argument, a shape with names
        self.named: dict[str, Size] = {}  # every size that began as a symbol
        self.conditions: list[Size] = []  # none may be negative
        self.substitution: dict[Symbol, Size] = {}  # no value mentions a symbol that is a key
        self.revision = 0  # counts the assumptions that can change what `resolve` gives
        self._examples: dict[Symbol, int | None] = {}
        self._is_closed = False

    def reset(self) -> None:
        """Forget all symbols and assumptions, for another trace of the same call. Callers hold on to this object."""
        given = self.given
        self.__init__(self.every_axis, self.may_freeze)  # type: ignore[misc]
        self.given = given

    def shape_of(self, name: str, obj: object, example: tuple[int, ...]) -> Shape:
        """The shape of an argument."""
        if id(obj) in self.given:
            return tuple(n if isinstance(n, int) else self._named(n, None) for n in self.given[id(obj)])
        if not self.every_axis:
            return example
        return tuple(self._named(self._unused(f"{name}_{axis}"), n) for axis, n in enumerate(example))

    def close(self) -> None:
        """End the trace. Stale sizes can still be resolved, but nothing more is assumed."""
        self._is_closed = True
        for symbol in self._examples.keys() - self.substitution.keys():
            symbol.solver, symbol.example = None, self._examples[symbol]
        self.named = {name: self.resolve(size) for name, size in self.named.items()}
        self.conditions = [size for size in dict.fromkeys(self.conditions) if bounds_of(size)[0] < 0]

    def resolve(self, size: Size) -> Size:
        """`size` under the substitution."""
        if isinstance(size, int) or not self.substitution:
            return size
        if size.symbols.isdisjoint(self.substitution) and not any(isinstance(atom, Binary) for atom in atoms_of(size)):
            return size
        # Every `min` and `//` is simplified again. Otherwise its form would depend on the bounds at the time when it
        # was last resolved, and two sizes that were unified could come to differ.
        return map_atoms(size, self._resolve_atom)

    def _resolve_atom(self, atom: Atom) -> Size:
        if isinstance(atom, Binary):
            return BINARY[atom.operator](self.resolve(atom.a), self.resolve(atom.b))
        value = atom.substitute(self.substitution)
        return self.resolve(value) if atom in self.substitution else value

    def retype(self, x: Operand) -> None:
        """Resolve the type of a value of an open trace. The value keeps its identity, by which the trace knows it."""
        if self.substitution and (shape := tuple(map(self.resolve, x.shape))) != x.shape:
            x.type, x.shape = ArrayType(x.dtype, shape), shape

    def example(self, size: Size) -> int | None:
        """The value in the example, if that has one."""
        size = self.resolve(size)
        values: dict[Symbol, Size] = {}
        for symbol in symbols_of(size):
            if (value := self._examples[symbol]) is None:
                return None
            values[symbol] = value
        return operator.index(substitute(size, values))

    def assume_sign(self, size: Size, default: bool | None = None) -> bool:
        """Whether `size >= 0`. An answer that is not proved becomes a condition of the trace.

        It is that of the example. With no example it is `default`, or else what holds when all sizes are large.
        """
        size = self.resolve(size)
        if (is_negative := proved_negative(size)) is not None:
            return not is_negative
        if size in self.conditions or -1 - size in self.conditions:
            return size in self.conditions
        self._check_open(size)
        if (value := self.example(size)) is not None:
            answer = value >= 0
        elif default is not None:
            answer = default
        else:
            answer = substitute(size, dict.fromkeys(symbols_of(size), _LARGE)) >= 0
        self._require(size if answer else -1 - size)
        return answer

    def assume_value(self, size: Size) -> int:
        """The number that `size` is from now on. Its symbols are frozen, oldest first, until it is one."""
        size = self.resolve(size)
        while isinstance(size, Poly):
            self._check_open(size)
            symbol = min(size.symbols, key=lambda symbol: symbol.order)
            if not self.may_freeze or (value := self._examples[symbol]) is None:
                raise TracingError(_NEEDED.format(size), user_source())
            self._replace(symbol, value)
            size = self.resolve(size)
        return size

    def unify(self, a: Size, b: Size) -> bool:
        """Assume that two sizes are equal, unless they cannot be or differ in the example."""
        while (gap := self.resolve(a) - self.resolve(b)) != 0:
            low, high = bounds_of(gap)
            if self._is_closed or low > 0 or high < 0 or self.example(gap) not in (0, None):
                return False
            # For n*a == n*b, take a == b if the example allows it.
            reduced = gap // common_factor(gap)
            if self.example(reduced) in (0, None) and symbols_of(reduced):
                gap = reduced
            if not (self._eliminate(gap) or self._make_divisible(gap)):
                self.assume_value(gap)
        return True

    def _check_open(self, size: Size) -> None:
        if self._is_closed:
            raise UndecidableError(f"the value of {size} depends on a size that varies")

    def _named(self, name: str, example: int | None) -> Size:
        if name not in self.named:
            self.named[name] = self._symbol(name, example).size
        return self.resolve(self.named[name])

    def _unused(self, name: str) -> str:
        taken = {symbol.name for symbol in self._examples} | {n for shape in self.given.values() for n in shape}
        while name in taken:
            name += "_"
        return name

    def _symbol(self, name: str, example: int | None) -> Symbol:
        symbol = Symbol(name)
        symbol.solver, self._examples[symbol] = self, example
        return symbol

    def _require(self, size: Size) -> None:
        """Assume `size >= 0`. If that is linear in a single symbol it becomes a bound, which proofs can use."""
        symbol, *others = symbols_of(size)
        step = None if others else stride_of(size, symbol)
        if not isinstance(step, int):
            self.conditions.append(size)
            return
        (low, high), rest = symbol.bounds, terms_of(size).get((), 0)
        symbol.bounds = (max(low, -(rest // step)), high) if step > 0 else (low, min(high, rest // -step))
        self.revision += 1

    def _replace(self, symbol: Symbol, value: Size) -> None:
        """Add `symbol := value` to the substitution. What was assumed of the symbol must hold of the value."""
        change = {symbol: value}
        self.substitution = {old: substitute(size, change) for old, size in self.substitution.items()} | change
        self.conditions = [substitute(size, change) for size in self.conditions]
        self.revision += 1
        if not all(self.assume_sign(room, default=True) for room in limits(symbol, value)):
            raise InvalidValueError(f"no value of the size `{symbol}` suits every operation", user_source())

    def _latest_first(self, symbols: Iterable[Symbol]) -> list[Symbol]:
        """Those that the user named come last, so that they are the ones that stay."""
        return sorted(symbols, key=lambda symbol: (self._examples[symbol] is None, -symbol.order))

    def _eliminate(self, gap: Size) -> bool:
        """Solve `gap == 0` for a symbol in which it is linear, as `c - 2*b` gives `c := 2*b`. False if none is."""
        for symbol in self._latest_first(symbols_of(gap)):
            step, rest = stride_of(gap, symbol), substitute(gap, {symbol: 0})
            if isinstance(step, int) and step and rest % abs(step) == 0:
                value = rest // abs(step) * (-1 if step > 0 else 1)
                if isinstance(value, int) and self._examples[symbol] is None:
                    message = f"this works only if the size `{symbol}` is {value}, and ft.Spec says that it varies"
                    raise InvalidValueError(message, user_source())
                self._replace(symbol, value)
                return True
        return False

    def _make_divisible(self, gap: Size) -> bool:
        """Remove a division from `gap` by making it exact, as `n % 4` gives `n := 4*n_part`. False if none can be."""
        for atom in (atom for atom in atoms_of(gap) if isinstance(atom, Binary) and atom.operator != "min"):
            candidates = self._latest_first(symbols_of(atom.a) - symbols_of(atom.b))
            for symbol in candidates:
                example, divisor = self._examples[symbol], self.example(atom.b)
                whole, rest = (None, 0) if example is None or not divisor else divmod(example, divisor)
                if not rest or (len(candidates) == 1 and isinstance(atom.b, int)):
                    part = self._symbol(self._unused(f"{symbol}_part"), whole)
                    value = part.size * atom.b + rest
                    if not any(isinstance(left, Binary) for left in atoms_of(substitute(atom.size, {symbol: value}))):
                        self._replace(symbol, value)
                        return True
        return False


def common_factor(*sizes: Size) -> Size:
    """The product of the atoms that are in every term of `sizes`."""
    terms = [collections.Counter(factors) for size in sizes for factors in terms_of(size)]
    if not terms:
        return 1
    return product(atom.size for atom in functools.reduce(operator.and_, terms).elements())


def solver_of(*sizes: Size) -> Sizes | None:
    """What may make assumptions about these sizes. There is none if they are fixed, or mention a loop's index."""
    solvers = {symbol.solver for size in sizes if type(size) is not int for symbol in symbols_of(size)}
    solver = solvers.pop() if len(solvers) == 1 else None
    return solver if isinstance(solver, Sizes) else None


def resolve(size: Size) -> Size:
    """The present form of a size that may be stale."""
    for symbol in symbols_of(size):
        if isinstance(symbol.solver, Sizes):
            return symbol.solver.resolve(size)
    return size


def resolve_graph(graph: Graph, sizes: Sizes | None) -> Graph:
    """`graph` with no stale size."""
    return Resizer(sizes.resolve).graph(graph) if sizes and sizes.substitution else graph


def run_pass(transform: Callable[[Graph], T], graph: Graph, sizes: Sizes | None) -> T:
    """`transform(graph)`, for a pass that runs while a trace with these `sizes` is open.

    A pass compares sizes with `==`, so it gets none that is stale. But it may trace a custom rule, or need a size's
    number, and what is assumed then makes its own values stale. If it trips over that, it starts again.
    The user's code does not: a rule is traced only once.
    """
    while sizes:
        revision = sizes.revision
        try:
            return transform(resolve_graph(graph, sizes))
        except InternalError:
            if sizes.revision == revision:
                raise
    return transform(graph)


def same_size(a: Size, b: Size) -> bool:
    """Whether two sizes are equal, for an operation that needs them to be. It assumes so if it can."""
    if a == b:
        return True
    a, b = resolve(a), resolve(b)
    if is_local(a - b):
        if proves(a, b + 1) or proves(b, a + 1):
            return False
        raise UndecidableError(f"whether {a} equals {b} depends on a size that varies")
    if is_local(a):
        a, b = a - b, 0
    solver = solver_of(a, b)
    return solver.unify(a, b) if solver else a == b


def same_shape(a: Shape, b: Shape) -> bool:
    """`same_size` for each axis."""
    return a == b or (len(a) == len(b) and all(map(same_size, a, b)))


def example_of(size: Size) -> int | None:
    """The value of `size` in this call, if it has one. Asking assumes nothing."""
    if not isinstance(size, Poly):
        return size
    solver = solver_of(size)
    return solver.example(size) if solver else None


def at_least(a: Size, b: Size) -> bool:
    """`a >= b`, which is assumed unless a proof or the example says otherwise."""
    gap = resolve(a - b)
    solver = solver_of(gap)
    return solver.assume_sign(gap, default=True) if solver else gap >= 0


def is_local(*sizes: Size) -> bool:
    """Whether any of `sizes` mentions a loop's index, or a size that comes from data."""
    return any(isinstance(symbol, Local) for size in sizes if type(size) is Poly for symbol in size.symbols)


def proves(a: Size, b: Size) -> bool:
    """Whether `a >= b` is proved. Asking assumes nothing."""
    return proved_negative(resolve(a - b)) is False


def surely_at_least(a: Size, b: Size) -> bool:
    """`at_least`, but False for local sizes where that has no proof. It suits the choice of a shortcut."""
    return proves(a, b) if is_local(a - b) else at_least(a, b)


def smallest(*sizes: Size) -> Size:
    """The minimum of `sizes`, without those that a proof rules out. Asking assumes nothing."""
    kept: list[Size] = []
    for size in (part for whole in sizes for part in min_operands(resolve(whole))):
        if not any(proves(size, other) for other in kept):
            kept = [*[other for other in kept if not proves(other, size)], size]
    return functools.reduce(minimum, kept)


def largest(*sizes: Size) -> Size:
    """The maximum of `sizes`, as `smallest` gives the minimum."""
    return -smallest(*[-size for size in sizes])


def typical(size: Size) -> float:
    """A number to compare costs by, in which each symbol counts as 1024."""
    size = resolve(size)
    return bounds_of(substitute(size, dict.fromkeys(symbols_of(size), 1024)))[1]
