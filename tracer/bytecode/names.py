"""The globals and attributes that a function's code mentions.

For `def f(x): calls.append(1); return np.tanh(x @ model.w)`, the globals are `calls`, `np` and `model`, and the
attributes are `append`, `tanh` and `w`. `calls` is a *tally*: the code adds to it, and no result can depend on it.
"""

import functools
from types import CodeType
from typing import NamedTuple

from fusetrace.tracer.bytecode.instructions import Bytecode, bytecode_of

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")


class Names(NamedTuple):
    """The names in a function's code, and in that of the functions defined inside it."""

    globals: tuple[str, ...]
    attributes: frozenset[str]  # with its strings, which `getattr` may be given
    reads: frozenset[str]  # the variables and attributes that it loads for their value
    tallies: frozenset[str]  # those that it loads only to count in or append to
    deleted: frozenset[str]  # the globals in its `del` statements
    only_reads: bool  # whether it neither assigns to a global nor imports


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """What `code` may reach by name."""
    bytecode = bytecode_of(code)
    named: list[str] = []
    only_reads = not any(x.name in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME") for x in bytecode.instructions)
    attributes, reads, tallies, deleted = (set[str]() for _ in range(4))
    for index, (kind, name, *_) in enumerate(bytecode.instructions):
        if not isinstance(name, str):
            continue
        if kind.endswith(("_GLOBAL", "_NAME", "_GLOBALS")) and kind != "IMPORT_NAME":
            named.append(name)
            if kind == "DELETE_GLOBAL":
                deleted.add(name)
        elif kind.endswith(("_ATTR", "_METHOD", "_FROM")):
            attributes.add(name)
        if kind in _LOADS:
            group = tallies if _only_adds(bytecode, index) else reads
            group.add(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            named += inner.globals
            attributes |= inner.attributes
            reads |= inner.reads
            tallies |= inner.tallies
            deleted |= inner.deleted
            only_reads &= inner.only_reads
        else:
            parts = constant if isinstance(constant, tuple | frozenset) else [constant]
            attributes.update(part for part in parts if isinstance(part, str))
    groups = frozenset(attributes), frozenset(reads), frozenset(tallies), frozenset(deleted)
    return Names(tuple(dict.fromkeys(named)), *groups, only_reads)


def _only_adds(bytecode: Bytecode, load: int) -> bool:
    """Whether a load is that of `n` in `n += ...`, `n.append(...)`, `n[key].append(...)` or `n[constant] += ...`."""
    after = bytecode.instructions[load + 1 : load + 4]
    if after[0].name in ("LOAD_ATTR", "LOAD_METHOD"):
        return after[0].argument in ("append", "add")
    if after[0].name in _CONSTANT_LOADS and [instruction.name for instruction in after[1:]] == ["COPY", "COPY"]:
        return True
    if (use := bytecode.use_of(load)) is None:
        return False
    user, following = bytecode.instructions[use.at], bytecode.instructions[use.at + 1 : use.at + 2]
    if use.operand == 0 and (user.name == "BINARY_SUBSCR" or (user.name, user.argument) == ("BINARY_OP", "[]")):
        return any(x.name in ("LOAD_ATTR", "LOAD_METHOD") and x.argument == "append" for x in following)
    return user.name == "BINARY_OP" and str(user.argument).endswith("=") and use.operand == 0
