"""The text form of a graph."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fusetrace.ir.graph import Constant, Graph, Op, Operand, Value
from fusetrace.ir.scopes import Local
from fusetrace.ir.types import Array, dtype_name, is_float


class Line(NamedTuple):
    """A line of a graph's text, with the operation that it shows, if it shows one."""

    text: str
    op: Op | None = None


class Listing(NamedTuple):
    """A graph's text without its comments, and the name that it gives to each array."""

    lines: list[Line]
    names: dict[Operand, str]


def format_graph(graph: Graph, sources: bool = True) -> str:
    """`graph` as text. Without `sources` it has no names or lines, and so identifies the program."""
    return "\n".join(
        f"{text:<72}  # {os.path.basename(op.source.file)}:{op.source.line}" if sources and op and op.source else text
        for text, op in list_graph(graph, sources).lines
    )


def list_graph(graph: Graph, sources: bool = True) -> Listing:
    """The parts of `format_graph`, for those who lay them out in another way."""
    printer = _Printer(sources)
    return Listing(list(printer.graph(graph, f"func {graph.name if sources else ''}", "")), printer.names)


def familiar_name(primitive: str) -> str:
    """What a user of NumPy calls a primitive."""
    return {"product": "multiply", "contract": "matmul", "select": "where"}.get(primitive, primitive)


def format_scalar(scalar: Array) -> str:
    """A scalar with its type, exact to the bit whatever NumPy's print options are."""
    if scalar.dtype.kind == "c":
        parts = (format_scalar(part).partition(":")[0] for part in (scalar.real, scalar.imag))
        return f"({', '.join(parts)}):{dtype_name(scalar.dtype)}"
    value = scalar.item()
    text = repr(value) if value == value else f"nan(0x{scalar.view(f'u{scalar.itemsize}').item():x})"
    if is_float(scalar.dtype) and np.isfinite(scalar):
        shortest = float(np.format_float_scientific(scalar.flat[0], unique=True))
        text = repr(shortest)
    return f"{text}:{dtype_name(scalar.dtype)}"


class _Printer:
    def __init__(self, sources: bool) -> None:
        self.sources = sources
        self.names: dict[Operand, str] = {}
        self.taken: set[str] = set()

    def graph(self, graph: Graph, title: str, indent: str) -> Iterator[Line]:
        yield Line(f"{indent}{title}({', '.join(map(self.define, graph.params))}) {{")
        for op in graph.ops:
            yield from self.op(op, indent + "  ")
        yield Line(f"{indent}  return {', '.join(map(self.use, graph.outputs))}".rstrip())
        yield Line(f"{indent}}}")

    def op(self, op: Op, indent: str) -> Iterator[Line]:
        regions = {name: param for name, param in op.params.items() if isinstance(param, Graph)}
        arguments = [self.use(x) for x in op.operands]
        arguments += [f"{name}={format_param(p)}" for name, p in op.params.items() if name not in regions]
        results = ", ".join(map(self.define, op.results))
        yield Line(f"{indent}{results}{' = ' if results else ''}{op.primitive.name}({', '.join(arguments)})", op)
        for name, region in regions.items():
            yield from self.graph(region, name, indent + "  ")

    def define(self, value: Value) -> str:
        name = re.sub(r"\W+", ".", value.name).strip(".") if self.sources else ""
        if not name or name in self.taken:
            name += f"{'.' if name else ''}{len(self.names)}"
        self.taken.add(name)
        self.names[value] = f"%{name}"
        return f"%{name}: {value.type}"

    def use(self, operand: Operand) -> str:
        if not isinstance(operand, Constant):
            return self.names.get(operand, "%undefined")
        if not operand.shape:
            return format_scalar(operand.array)
        return self.names.setdefault(operand, f"const{len(self.names)}:{operand.type}")


def format_param(param: object) -> str:
    """A parameter of an operation that is not a region."""
    if isinstance(param, np.dtype):
        return dtype_name(param)
    if isinstance(param, Local):
        return param.declaration()
    if type(param) is tuple:
        return f"[{', '.join(map(format_param, param))}]"
    return repr(param)
