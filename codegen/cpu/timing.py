"""Times each launch, for `ft.profile`. The kernels are the same as in any other program.

The entry calls this function in place of `RUN_TABLE`, with the number of the table's first launch:

    for n, row in enumerate(table, first):
        start = now()
        run_table([row])
        times[n] += now() - start, 1
"""

import time

from fusetrace.codegen.llvm.abi import RUN_TABLE, TIMES, Row, Status
from fusetrace.codegen.llvm.builder import I32, I64, PTR, Function, Module, Val

RUN_TIMED_TABLE = "run.timed"  # (context, frame, kernels, table, rows, first) -> status


def define_timed_table(module: Module) -> None:
    """Add `RUN_TIMED_TABLE` to `module`."""
    module.define(TIMES, "external global i64")
    f = module.function(RUN_TIMED_TABLE, I32, [PTR, PTR, PTR, PTR, I64, I64])
    *shared, table, rows, first = f.params
    cursor = f.variable(table)
    with f.when(rows.eq(0)):
        f.ret(f.call(RUN_TABLE, I32, *shared, table, rows))
    with f.count(0, rows) as n:
        row, start = cursor.get(), _nanoseconds(f)
        status = f.call(RUN_TABLE, I32, *shared, row, 1)
        total = f.symbol(TIMES).at((first + n) * 2, I64)
        total.store(total.load(I64) + _nanoseconds(f) - start)
        total.at(1, I64).store(total.at(1, I64).load(I64) + 1)
        with f.when(status.ne(Status.OK), rarely=True):
            f.ret(status)
        cursor.set(row.at(row.at(Row.LENGTH, I64).load(I64), I64))
    f.ret(f.constant(I32, Status.OK))


def _nanoseconds(f: Function) -> Val:
    moment = f.stack(16)
    f.call("clock_gettime", I32, f.constant(I32, time.CLOCK_MONOTONIC), moment)
    return moment.load(I64) * 10**9 + moment.at(1, I64).load(I64)
