"""Graphs as the tables of a file's header."""

import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fusetrace.ir.custom_rules import Lazy, Rules
from fusetrace.ir.errors import InvalidValueError, TracingError
from fusetrace.ir.exceptions import Recipe
from fusetrace.ir.files.container import Data
from fusetrace.ir.files.recipes import encode_recipe
from fusetrace.ir.files.sizes import encode_size, encode_symbols
from fusetrace.ir.foreign.user import UserCall, UserParams
from fusetrace.ir.graph import Constant, Graph, Op, Operand
from fusetrace.ir.scopes import Local, locals_in
from fusetrace.ir.sizes import Poly, Symbol
from fusetrace.ir.types import dtype_name


class Writer:
    """Collects graphs, with the constants, rules and source lines that they refer to by position."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self.symbols, self.data = list(symbols), Data()  # the local symbols are added as they are met
        self._tables: dict[str, list[Any]] = {"constants": [], "sources": [], "rules": [], "graphs": []}
        self._positions: dict[Hashable, int] = {}
        self._unwritten: list[Rules] = []

    def tables(self) -> dict[str, list[Any]]:
        """All that was added. Rules come last, since they may lead back to their own graph."""
        while self._unwritten:
            rules = self._unwritten.pop()
            stored = [rules.arguments, rules.results, self._rule(rules.jvp), self._rule(rules.vjp), bool(rules.vmap)]
            self._tables["rules"][self._positions[rules]] = stored
        return {"symbols": encode_symbols(self.symbols), **self._tables}

    def graph(self, graph: Graph) -> int:
        """Add a graph, after its regions, and return its position."""
        if graph not in self._positions:
            values = [*graph.params, *[x for op in graph.ops for x in op.results]]
            numbers: dict[Operand, int] = {x: n for n, x in enumerate(values)}
            stored = {
                "name": graph.name,
                "params": [[x.name, *self.param(tuple(x.type))] for x in graph.params],
                "ops": [self._op(op, numbers) for op in graph.ops],
                "outputs": [self._operand(x, numbers) for x in graph.outputs],
            }
            self._add("graphs", graph, stored)
        return self._positions[graph]

    def param(self, param: Any) -> Any:
        """A parameter of an operation. Its name says how to read it."""
        if isinstance(param, Local):
            self._declare([param])
            return self.symbols.index(param)
        if isinstance(param, Poly):
            self._declare(locals_in(param))
            return {"terms": encode_size(param, self.symbols)}
        if isinstance(param, Graph):
            return self.graph(param)
        if isinstance(param, Rules):
            if param not in self._positions:
                self._unwritten.append(param)
            return self._add("rules", param, None)
        if isinstance(param, Recipe):
            return encode_recipe(param)
        if isinstance(param, np.dtype):
            return dtype_name(param)
        if isinstance(param, np.integer):
            return int(param)
        return list(map(self.param, param)) if isinstance(param, tuple) else param

    def _declare(self, symbols: Iterable[Local]) -> None:
        for symbol in sorted(symbols, key=lambda symbol: symbol.order):
            if symbol not in self.symbols:
                self._declare(locals_in(symbol))
                self.symbols.append(symbol)

    def _add(self, table: str, key: Hashable, stored: Any) -> int:
        if key not in self._positions:
            self._positions[key] = len(self._tables[table])
            self._tables[table].append(stored)
        return self._positions[key]

    def _op(self, op: Op, numbers: dict[Operand, int]) -> list[Any]:
        if isinstance(op.primitive, UserCall):
            message = f"{op.primitive.describe(UserParams.of(op))} cannot be exported, since a file holds no code."
            raise TracingError(f"{message} Write it with NumPy functions, or call it outside.", op.source)
        line = op.source and self._add("sources", op.source, [os.path.basename(op.source.file), op.source.line])
        params = {name: self.param(param) for name, param in op.params.items()}
        return [op.primitive.name, [self._operand(x, numbers) for x in op.operands], params, line]

    def _operand(self, x: Operand, numbers: dict[Operand, int]) -> int:
        if not isinstance(x, Constant):
            return numbers[x]
        if x.key not in self._positions:
            offset = self.data.add(x.array)
            self._positions[x.key] = self._add("constants", (x.type, offset), [*self.param(tuple(x.type)), offset])
        return -1 - self._positions[x.key]

    def _rule(self, rule: Lazy | None) -> int | str | None:
        try:
            graph = rule() if rule else None
        except InvalidValueError as missing:
            return str(missing)
        return self.graph(graph) if graph else None
