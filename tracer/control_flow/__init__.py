"""The front end: Python's own `if`, `while` and `for`, on traced values.

Tracing sees every expression, but no statement. So each of the user's functions is *converted* when it is called: its
source is compiled again, with calls to a `Frame` at the statements.

    if x > 0:                  if taken := frame.branch(0, x > 0):
        y = f(x)       ->          y = frame.call(f)(x)

While a condition is known, the frame only passes it on, and Python runs the statement. Otherwise the frame traces the
parts itself, and merges all that they changed into the results of a `cond`, or into the carries of a loop.

| Part | Job |
|---|---|
| `syntax/` | finds the source, rewrites it and compiles it |
| `frame.py`, `calls.py` | what the rewritten code calls |
| `sequences.py`, `comparisons.py`, `folds.py` | its subscripts of lists, its `is` and `in`, and its comprehensions |
| `loops.py`, `iterables.py` | decides whether a loop is unrolled or *rolled*, which is to be traced once |
| `branches.py`, `rolling.py` | traces the parts, and emits the `cond`, `scan` or `while` |
| `regions.py`, `list_room.py` | what those two share, and the capacity of the lists that a loop appends to |
| `merging/` | turns what the parts did to Python's objects into values of the graph, and back |
| `speculation.py`, `overflow.py` | decides afterwards whether rolling was a mistake, so that the call is traced again |
"""
