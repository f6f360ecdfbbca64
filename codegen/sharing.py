"""Renames a kernel's body into a standard form, so that kernels that do the same compare equal."""

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

from fusetrace.codegen.loops import (
    Body,
    Buffer,
    Check,
    Compute,
    Index,
    Indirect,
    Load,
    Position,
    Scalar,
    Simple,
    Store,
    Temp,
    accesses,
    index_symbols,
    readdress,
    rewrite,
    walk,
)
from fusetrace.ir.graph import Constant
from fusetrace.ir.sizes import Atom, Binary, Size, Symbol, atoms_of, map_atoms

T = TypeVar("T")


class Outline(NamedTuple):
    """A body over standard names, and what its parameters stand for in one use of it."""

    body: Body
    buffers: dict[Buffer, Buffer]
    sizes: dict[Symbol, Size]


class Outliner:
    """Holds the standard names of one program."""

    def __init__(self) -> None:
        self._standard: dict[object, Any] = {}

    def outline(self, body: Body) -> Outline:
        """`body`, whose indices are flat, in the standard form."""
        renaming = _Renaming(self)
        body = rewrite(readdress(body, renaming.access), renaming.statement)
        renaming.sizes |= {counter: counter.size for counter in sorted(_free_counters(body), key=str)}
        buffers = {new: old for old, new in renaming.buffers.items() if old.space == "memory"}
        return Outline(body, buffers, renaming.sizes)

    def standard(self, key: Hashable, candidate: T) -> T:
        """The first candidate that was offered for `key`."""
        first: T = self._standard.setdefault((type(candidate), key), candidate)
        return first


def _free_counters(body: Body) -> set[Symbol]:
    """The counters of the loops around a kernel, which it takes as parameters."""
    free: set[Symbol] = set()
    for statement, path in walk(body):
        sizes = [at[0] for _, at, _ in accesses(statement)] + [loop.extent for loop in path]
        sizes += [statement.value] if isinstance(statement, Position) else []
        free |= index_symbols(tuple(sizes)).difference(loop.counter for loop in path)
    return free


class _Renaming:
    def __init__(self, outliner: Outliner) -> None:
        self.standard = outliner.standard
        self.buffers: dict[Buffer, Buffer] = {}
        self.temps: dict[Temp, Temp] = {}
        self.sizes: dict[Symbol, Size] = {}

    def access(self, buffer: Buffer, at: Index) -> tuple[Buffer, Index]:
        if buffer not in self.buffers:
            key = len(self.buffers), buffer.type, buffer.space
            self.buffers[buffer] = self.standard(key, Buffer(buffer.type, buffer.space))
        return self.buffers[buffer], at

    def statement(self, s: Simple) -> Simple:
        match s:
            case Load():
                return Load(self.temp(s.result), s.buffer, (self.size(s.at[0]),))
            case Position():
                return Position(self.temp(s.result), self.size(s.value))
            case Compute():
                return Compute(self.temp(s.result), s.primitive, tuple(map(self.scalar, s.args)))
            case Store():
                start = s.start and self.standard(s.start.key, s.start)
                return s._replace(at=(self.size(s.at[0]),), value=self.scalar(s.value), start=start)
            case Check():
                return Check(self.scalar(s.ok), self.scalar(s.detail), self.parameter(s.number))
        return s

    def temp(self, temp: Temp) -> Temp:
        if temp not in self.temps:
            self.temps[temp] = self.standard((len(self.temps), temp.dtype), Temp(temp.dtype))
        return self.temps[temp]

    def scalar(self, scalar: Scalar) -> Scalar:
        return self.standard(scalar.key, scalar) if isinstance(scalar, Constant) else self.temp(scalar)

    def size(self, size: Size) -> Size:
        return map_atoms(size, self.atom) if any(isinstance(a, Indirect) for a in atoms_of(size)) else size

    def atom(self, atom: Atom) -> Size:
        if isinstance(atom, Indirect):
            return Indirect(self.temp(atom.temp), atom.symbols, atom.bounds).size
        if isinstance(atom, Binary):
            return Binary(atom.operator, self.size(atom.a), self.size(atom.b), atom.bounds).size
        return atom.size

    def parameter(self, value: Size) -> Size:
        symbol = self.standard(len(self.sizes), Symbol(f"n{len(self.sizes)}"))
        self.sizes[symbol] = value
        return symbol.size
