"""Walks and rewrites of the loop IR.

`FIELDS` says what each field of a statement holds. On it stand `fields_of`, which reads the fields of some kinds, and
`map_fields`, which changes them; `substitute_body` is a short model. A new statement thus needs a row in that table and
no code here, unless it touches memory: `accesses` and `readdress` pair each buffer with its index.

A pass looks at a body with `walk`, and changes it with `rewrite` (the simple statements), `map_loops` (the loops),
`readdress` (the accesses) or `substitute_body` (the symbols). All of them enter the branches of an `If`.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fusetrace.codegen.loop_ir.loops import (
    FIELDS,
    Address,
    Bind,
    Body,
    Buffer,
    Call,
    Compute,
    Field,
    If,
    Index,
    Indirect,
    Load,
    Loop,
    Path,
    Position,
    Prefetch,
    Scalar,
    Simple,
    Statement,
    Store,
    Values,
    counter,
    index_symbols,
    substitute_index,
    substitute_symbols,
)
from fusetrace.ir.sizes import Size, Symbol, atoms_of, ceil_div, minimum, substitute

# For some kinds of field, a function of such a field. Its type follows from the kind, which mypy cannot express.
FieldMap = Mapping[Field, Callable[[Any], Any]]


def fields_of(s: Statement, read: FieldMap) -> list[Any]:
    """All that `read` finds in the fields of `s`. Each of its functions returns a sequence."""
    return [found for kind, field in zip(FIELDS[type(s)], s) if kind in read for found in read[kind](field)]


def map_fields(s: Statement, change: FieldMap) -> Statement:
    """`s` with each field changed by the function for its kind, in order. A field of another kind stays."""
    kinds = FIELDS[type(s)]
    if change.keys().isdisjoint(kinds):
        return s
    fields: list[Any] = [change[kind](field) if kind in change else field for kind, field in zip(kinds, s)]
    return type(s)(*fields)


# Every pass recurses through these, so they are looked up once.
_BODY_POSITIONS = {s: [n for n, kind in enumerate(kinds) if kind == "body"] for s, kinds in FIELDS.items()}
_BODIES: FieldMap = {"body": lambda body: [body]}
_SCALARS: FieldMap = {"scalar": lambda x: [x], "scalars": tuple}
_SIZES: FieldMap = {
    "size": lambda size: [size],
    "label": lambda size: [size],
    "sizes": tuple,
    "pointers": lambda pointers: [position for pointer in pointers for position in pointer.at],
}


def bodies_of(s: Statement) -> list[Body]:
    """The body of a loop, or the two branches of an `If`."""
    return fields_of(s, _BODIES)


def sizes_of(s: Statement) -> list[Size]:
    """The index expressions that `s` itself evaluates."""
    return fields_of(s, _SIZES)


def operands_of(s: Statement) -> list[Scalar]:
    """The scalars that `s` itself reads, those in its indices included."""
    indirect = [atom.temp for size in sizes_of(s) for atom in atoms_of(size) if isinstance(atom, Indirect)]
    return [*indirect, *fields_of(s, _SCALARS)]


def walk(body: Iterable[Statement], path: Path = ()) -> Iterator[tuple[Simple | If, Path]]:
    """Every statement but the loops, with the loops around it from the outside in. An `If` precedes its branches."""
    for statement in body:
        if isinstance(statement, Loop):
            yield from walk(statement.body, (*path, statement))
        else:
            yield statement, path
            if isinstance(statement, If):
                yield from walk(statement.then + statement.otherwise, path)


def contains(body: Iterable[Statement], *kinds: type[Simple | If]) -> bool:
    """Whether `body` has a statement of one of these kinds, at any depth."""
    return any(isinstance(s, kinds) for s, _ in walk(body))


def same_level(body: Iterable[Statement]) -> Iterator[Statement]:
    """The statements that no loop of `body` encloses: its own, and those in the branches among them."""
    for statement in body:
        yield statement
        if isinstance(statement, If):
            yield from same_level(statement.then + statement.otherwise)


def branches(body: Iterable[Statement]) -> list[Body]:
    """Both branches of every `If` in `body`, at any depth."""
    return [branch for s, _ in walk(body) if isinstance(s, If) for branch in bodies_of(s)]


def accesses(statement: Statement) -> Sequence[tuple[Buffer, Index, bool]]:
    """Where `statement` itself touches memory, and whether it writes there."""
    if isinstance(statement, (Load, Store, Prefetch)):  # a union would be built anew on each of many calls
        return [(statement.buffer, statement.at, isinstance(statement, Store))]
    if isinstance(statement, Call):
        return [(*pointer, n < statement.writes) for n, pointer in enumerate(statement.pointers)]
    return ()


def buffers_of(body: Iterable[Statement], written: bool = False) -> list[Buffer]:
    """The buffers that `body` touches, or only those that it writes, in order of first use."""
    touched = (access for statement, _ in walk(body) for access in accesses(statement))
    return list(dict.fromkeys(buffer for buffer, _, writes in touched if writes or not written))


def merged_after_branches(body: Body) -> set[Buffer]:
    """The buffers that a branch writes, and that are also used outside it. In SSA form each would need a phi."""

    def counts(part: Body) -> Mapping[Buffer, int]:
        return collections.Counter(buffer for s, _ in walk(part) for buffer, _, _ in accesses(s))

    merged: set[Buffer] = set()
    if every_branch := branches(body):
        in_all = counts(body)
        for branch in every_branch:
            within = counts(branch)
            merged.update(b for b in buffers_of(branch, True) if within[b] < in_all[b])
    return merged


def addresses(body: Iterable[Statement]) -> list[Size]:
    """The positions that `body` computes, and the flat indices of its loads and stores."""
    statements = [statement for statement, _ in walk(body)]
    positions = [s.value for s in statements if isinstance(s, Position)]
    return positions + [s.at[0] for s in statements if isinstance(s, Load | Store)]


def bound_symbols(body: Body) -> set[Symbol]:
    """The symbols that `body` itself gives values: its counters, and those of its `Bind` statements."""
    bound: set[Symbol] = set()
    for s, path in walk(body):
        bound.update([loop.counter for loop in path], [s.symbol] if isinstance(s, Bind) else [])
    return bound


def free_symbols(body: Body) -> set[Symbol]:
    """The symbols that `body` needs from outside: size parameters, and counters of the loops around it."""
    free: set[Symbol] = set()
    bound: set[Symbol] = set()
    for s, path in walk(body):
        sizes = sizes_of(s) + [size for loop in path for size in (loop.extent, loop.start)]
        sizes += [b.type.size for b, _, _ in accesses(s) if b.space in ("local", "lanes")]
        free |= index_symbols(tuple(sizes)).difference(loop.counter for loop in path)
        if isinstance(s, Bind):
            bound.add(s.symbol)
    return free - bound


def map_bodies(s: Statement, change: Callable[[Body], Body]) -> Statement:
    """`s` with its body or its branches changed. This is how a pass recurses into what it leaves alone."""
    positions = _BODY_POSITIONS[type(s)]
    if not positions:
        return s
    fields: list[Any] = list(s)
    for position in positions:
        fields[position] = change(fields[position])
    return type(s)(*fields)


def rewrite(body: Iterable[Statement], change: Callable[[Simple], Statement]) -> Body:
    """`body` with every simple statement changed."""
    return tuple(
        [map_bodies(s, lambda inner: rewrite(inner, change)) if isinstance(s, (Loop, If)) else change(s) for s in body]
    )


def map_loops(body: Iterable[Statement], change: Callable[[Loop], Statement]) -> Body:
    """`body` with every loop changed, from the innermost out."""
    result = []
    for s in body:
        if isinstance(s, (Loop, If)):
            s = map_bodies(s, lambda inner: map_loops(inner, change))
        result.append(change(s) if isinstance(s, Loop) else s)
    return tuple(result)


def readdress(body: Iterable[Statement], move: Callable[[Buffer, Index], tuple[Buffer, Index]]) -> Body:
    """`body` with every access moved."""

    def change(statement: Simple) -> Simple:
        if isinstance(statement, Load | Store | Prefetch):
            buffer, at = move(statement.buffer, statement.at)
            return statement._replace(buffer=buffer, at=at)
        if isinstance(statement, Call):
            return statement._replace(pointers=tuple(Address(*move(*p)) for p in statement.pointers))
        return statement

    return rewrite(body, change)


def substitute_body(body: Iterable[Statement], values: Values) -> Body:
    """`body` with free symbols replaced, all at once."""
    change: FieldMap = {
        "size": lambda size: substitute(size, values),
        "label": lambda size: substitute(size, values),
        "sizes": lambda sizes: substitute_index(sizes, values),
        "pointers": lambda pointers: tuple(Address(p.buffer, substitute_index(p.at, values)) for p in pointers),
        "symbols": lambda symbols: substitute_symbols(symbols, values),
        "body": lambda inner: substitute_body(inner, values),
    }
    return tuple([map_fields(s, change) for s in body])


def without_unused(body: Body) -> Body:
    """`body` without the temporaries that nothing in it reads: dead-code elimination, in one backward sweep."""
    used: set[Scalar] = set()

    def sweep(statements: Body) -> Body:
        kept = []
        for s in reversed(statements):
            if not isinstance(s, Load | Position | Compute) or s.result in used:
                kept.append(map_bodies(s, sweep))
                used.update(operands_of(s))
        return tuple(reversed(kept))

    return sweep(body)


def strip(loop: Loop, chunk: Size) -> tuple[Loop, Loop]:
    """Strip-mine `loop`: returns the header of a loop over chunks, and the loop over one chunk.

    for i < 100:     ->    for i0 < 4:
      a[i] = ...             for i1 < min(32, 100 - 32*i0):
                               a[32*i0 + i1] = ...
    """
    name = loop.counter.name
    outer = counter(f"{name}0", ceil_div(loop.counter.limit, chunk))
    inner = counter(f"{name}1", chunk)
    extent = chunk if loop.extent % chunk == 0 else minimum(chunk, loop.extent - outer.size * chunk)
    header = Loop(outer, ceil_div(loop.extent, chunk), (), loop.role, number=loop.number)
    if loop.mode in ("steps", "masked"):
        return header, loop._replace(start=outer.size * chunk, extent=extent)
    body = substitute_body(loop.body, {loop.counter: outer.size * chunk + inner.size})
    return header, loop._replace(counter=inner, extent=extent, body=body)
