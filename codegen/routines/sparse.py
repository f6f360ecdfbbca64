"""A sparse matrix times a dense one. Each sum has SciPy's order, unless it is cut into parts.

If the matrix is stored by rows, a task takes some of those. In the other formats any entry may add to any row, so a
task takes some of the entries, and adds them up in a part of the result that is its own.
"""

from fusetrace.codegen.llvm.builder import I64, Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector, chunks
from fusetrace.codegen.routines.language.numbers import Cell, span
from fusetrace.codegen.routines.linalg import vectors


def _index(indices: Vector, i: Val, count: Val) -> Val:
    """An element, which is made to lie below `count`."""
    return indices[i].re.resize(I64).intrinsic("umin", count - 1)


def _share(count: Val, task: Val, tasks: Val) -> tuple[Val, Val]:
    return (count * task).binary("udiv", tasks), (count * (task + 1)).binary("udiv", tasks)


def _entries(starts: Vector, line: Val, data: Vector) -> tuple[Val, Val]:
    return _index(starts, line, data.length + 1), _index(starts, line + 1, data.length + 1)


def _narrowed(x: Matrix, is_vector: bool) -> Matrix:
    """With its one column known while compiling."""
    return Matrix(x.pointer, x.dtype, x.rows, x.rows.like(1), 1) if is_vector else x


def gather_rows(
    y: Matrix, data: Vector, starts: Vector, columns: Vector, x: Matrix, tasks: Vector, *, is_vector: bool, task: Val
) -> None:
    """For CSR."""
    x, y = _narrowed(x, is_vector), _narrowed(y, is_vector)
    for row in span(*_share(y.rows, task, tasks[0].re)):
        for j, lanes in [(0, 1)] if is_vector else chunks(y[row], registers=4):
            total = Cell(data.zero.spread(lanes))
            for k in span(*_entries(starts, row, data)):
                total.value += x[_index(columns, k, x.rows)].load(j, lanes) * data[k]
            y[row].store(j, total.value)


def scatter_entries(
    parts: Matrix,
    data: Vector,
    major: Vector,
    minor: Vector,
    x: Matrix,
    tasks: Vector,
    *,
    is_coo: bool,
    is_vector: bool,
    task: Val,
) -> None:
    """For CSC and COO. `parts` has the rows of one task after those of another."""
    first, last = _share(parts.rows, task, tasks[0].re)
    vectors.clear(Vector(parts[first].pointer, parts.dtype, (last - first) * parts.columns))
    x, y = _narrowed(x, is_vector), _narrowed(parts[first:last, :], is_vector)

    def add(k: Val, row: Val, column: Val) -> None:
        factor = data[k]
        for j, lanes in [(0, 1)] if is_vector else chunks(y[row]):
            y[row].store(j, y[row].load(j, lanes) + x[column].load(j, lanes) * factor)

    for i in span(*_share(data.length if is_coo else x.rows, task, tasks[0].re)):
        if is_coo:
            add(i, _index(major, i, y.rows), _index(minor, i, x.rows))
        else:
            for k in span(*_entries(major, i, data)):
                add(k, _index(minor, k, y.rows), i)
