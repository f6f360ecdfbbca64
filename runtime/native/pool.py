"""Native code that walks a launch table, and the thread pool that it runs tasks on.

It needs only pthreads. Each thread starts on its own range of the tasks, so that it meets the same
data from one kernel to the next, and then helps with the others' ranges. The caller works too, and
waits only for workers that have joined in, so a sleeping or descheduled one never holds it up.

A *job* is one launch that is shared. `EPOCH` is odd while one is open:

    caller                                  worker
    take BUSY, describe the job             see an odd EPOCH that is new to it
    EPOCH += 1                              INSIDE += 1
    run tasks                               if EPOCH is still that one, run tasks
    EPOCH += 1, wait for INSIDE == 0        INSIDE -= 1
    release BUSY                            spin for a while, then sleep

A worker reads `EPOCH` again after it has entered, so it cannot start on a job that the caller has seen to be over.
"""

from enum import IntEnum

from fusetrace.codegen.llvm.abi import POLL_COST, RUN_TABLE, Context, Row, Status
from fusetrace.codegen.llvm.builder import I32, I64, PTR, VOID, Function, Module, Val
from fusetrace.codegen.loop_ir.costs import LAUNCH_COST
from fusetrace.codegen.target import Target
from fusetrace.runtime.native.words import Words

RESET_POOL = "fusetrace_reset_pool"  # before first use, and in the child of a fork
MOST_THREADS = 256

_SPINS = 4096  # some tens of microseconds, which bridges the gap between two calls from Python
_SPINS_PER_YIELD = 512
_SPINS_PER_POLL = 2**18
_NO_FAILURE = 2**62  # whose low half is `Status.OK`
_LINE = 16  # words; what different threads write is kept this far apart


class _Pool(IntEnum):
    EPOCH = 0  # odd while a job is open
    KERNEL = 1
    FRAME = 2
    ARGUMENTS = 3
    SCRATCH = 4
    SCRATCH_BYTES = 5
    WIDTH = 6  # the threads that share this job
    FAILURE = 7  # the least so far of 2**32 * (task + 1) + status; Ctrl-C counts as task -1
    CONTEXT = 8  # of the call whose job this is
    CALLER = 9  # its thread
    INSIDE = _LINE  # the workers that may be reading the job
    BUSY = 2 * _LINE  # whether some caller has the pool
    STARTED = 2 * _LINE + 1  # the workers that exist
    ALLOWED = 3 * _LINE  # the threads that may work, the caller included
    SLEEPERS = 3 * _LINE + 1
    MUTEX = 4 * _LINE
    WORK_ARRIVED = 5 * _LINE
    MORE_ALLOWED = 6 * _LINE
    RANGES = 7 * _LINE  # a `_Range` for each thread, on a line of its own


class _Range(IntEnum):
    NEXT = 0  # the first task that no thread has taken
    END = 1


_POOL_BYTES = 8 * (_Pool.RANGES + _LINE * MOST_THREADS)


def define_pool(module: Module, target: Target) -> None:
    """Add `RUN_TABLE` and `RESET_POOL` to `module`."""
    module.define("pool", f"internal global [{_POOL_BYTES} x i8] zeroinitializer, align 128")
    _reset(module.function(RESET_POOL, VOID, [], exported=True))
    _relax(module.function("relax", VOID, [I64]), target)
    _charge(module.function("charge", I32, [PTR, I64]))
    _poll_task(module.function("poll_task", I32, [PTR, I64]))
    _drain(module.function("drain", VOID, [I64, PTR, I64]))
    _worker(module.function("worker", PTR, [PTR]))
    _hire(module.function("hire", VOID, [I64]))
    _share(module.function("share", I32, [PTR, PTR, PTR, PTR, I64, I64]))
    _run_table(module.function(RUN_TABLE, I32, [PTR, PTR, PTR, PTR, I64], exported=True))


def new_context(threads: Val, scratch: Val, scratch_bytes: Val) -> Words:
    """A `Context` on the stack, with no poll function."""
    context = Words(threads.f.stack(8 * Context.SIZE))
    context.set(Context.THREADS, threads)
    context.set(Context.SCRATCH, scratch)
    context.set(Context.SCRATCH_BYTES, scratch_bytes)
    context.set(Context.BUDGET, POLL_COST)
    context.set(Context.POLL, 0)
    return context


def _pool(f: Function) -> Words:
    return Words(f.symbol("pool"))


def _range_of(pool: Words, thread: Val) -> Words:
    return Words(pool.at(thread * _LINE + _Pool.RANGES))


def _pthread(f: Function, name: str, *fields: _Pool) -> None:
    f.call(f"pthread_{name}", I32, *map(_pool(f).at, fields))


def _wake(f: Function, condition: _Pool) -> None:
    _pthread(f, "mutex_lock", _Pool.MUTEX)
    _pthread(f, "mutex_unlock", _Pool.MUTEX)  # whoever was about to wait is now waiting
    _pthread(f, "cond_broadcast", condition)


def _reset(f: Function) -> None:
    pool, null = _pool(f), f.constant(PTR, 0)
    f.call("memset", PTR, pool.address, f.constant(I32, 0), _POOL_BYTES)
    f.call("pthread_mutex_init", I32, pool.at(_Pool.MUTEX), null)
    for condition in (_Pool.WORK_ARRIVED, _Pool.MORE_ALLOWED):
        f.call("pthread_cond_init", I32, pool.at(condition), null)
    f.ret()


def _relax(f: Function, target: Target) -> None:
    """One turn of a spin. Now and then it offers the core to a thread with real work."""
    if target.is_x86:
        f.call("llvm.x86.sse2.pause", VOID)
    else:
        f.call("llvm.aarch64.isb", VOID, f.constant(I32, 15))
    with f.when((f.params[0] & (_SPINS_PER_YIELD - 1)).eq(_SPINS_PER_YIELD - 1)):
        f.call("sched_yield", I32)
    f.ret()


def _charge(f: Function) -> None:
    """Count finished work, and poll when enough has gone by."""
    context, run_cost = Words(f.params[0]), f.params[1]
    context.set(Context.BUDGET, left := context.get(Context.BUDGET) - run_cost)
    poll = context.get(Context.POLL, PTR)
    with f.when((left < 0) & poll.ne(0)):
        context.set(Context.BUDGET, POLL_COST)
        f.ret(f.call(poll, I32, context.address))
    f.ret(f.constant(I32, Status.OK))


def _poll_task(f: Function) -> None:
    """Whether a long task is to go on: not after Ctrl-C, which only the caller's thread sees, or an earlier failure."""
    pool, context, task = _pool(f), Words(f.params[0]), f.params[1]
    is_shared = pool.observe(_Pool.CONTEXT).eq(context.address.cast("ptrtoint", I64))
    with f.when(is_shared):
        with f.when(_comes_after_failure(pool, task)):
            f.ret(f.constant(I32, Status.INTERRUPTED))
        with f.when(f.call("pthread_self", I64).ne(pool.get(_Pool.CALLER))):
            f.ret(f.constant(I32, Status.OK))
    poll = context.get(Context.POLL, PTR)
    with f.when(poll.ne(0)):
        status = f.call(poll, I32, context.address)
        with f.when(is_shared):
            _report(pool, f.constant(I64, -1), status)
        f.ret(status)
    f.ret(f.constant(I32, Status.OK))


def _comes_after_failure(pool: Words, task: Val) -> Val:
    return (pool.observe(_Pool.FAILURE) >> 32) <= task


def _report(pool: Words, task: Val, status: Val) -> None:
    with pool.f.when(status.ne(Status.OK), rarely=True):
        pool.exchange(_Pool.FAILURE, ((task + 1) << 32) | status.resize(I64), "min")


def _drain(f: Function) -> None:
    """Run tasks until none is left that comes before a failure. Only the calling thread has a context."""
    thread, context, run_cost = f.params
    pool = _pool(f)
    width = pool.get(_Pool.WIDTH)
    kernel, frame, arguments = (pool.get(field, PTR) for field in (_Pool.KERNEL, _Pool.FRAME, _Pool.ARGUMENTS))
    scratch = pool.get(_Pool.SCRATCH, PTR).at(thread * pool.get(_Pool.SCRATCH_BYTES))
    with f.count(0, width) as n, f.forever():
        tasks = _range_of(pool, (thread + n).binary("urem", width))  # its own first
        end = tasks.get(_Range.END)
        f.leave_if(tasks.observe(_Range.NEXT) >= end)
        task = tasks.exchange(_Range.NEXT, 1, "add")
        f.leave_if((task >= end) | _comes_after_failure(pool, task))
        _report(pool, task, f.call(kernel, I32, frame, arguments, task, scratch))
        with f.when(context.ne(0) & ~_comes_after_failure(pool, f.constant(I64, 0))):
            _report(pool, f.constant(I64, -1), f.call("charge", I32, context, run_cost))
    f.ret()


def _worker(f: Function) -> None:
    """The life of a worker thread, whose parameter is its number."""
    pool, thread = _pool(f), f.params[0].cast("ptrtoint", I64)
    done, spins = f.variable(f.constant(I64, 0)), f.variable(f.constant(I64, 0))
    with f.forever():
        epoch = pool.observe(_Pool.EPOCH)
        with f.when((epoch & 1).ne(0) & epoch.ne(done.get())):
            pool.exchange(_Pool.INSIDE, 1, "add")
            with f.when(pool.observe(_Pool.EPOCH).eq(epoch)), f.when(thread < pool.get(_Pool.WIDTH)):
                f.call("drain", VOID, thread, f.constant(PTR, 0), 0)
            pool.exchange(_Pool.INSIDE, 1, "sub")
            done.set(epoch)
            spins.set(0)
        f.call("relax", VOID, spins.get())
        spins.set(spins.get() + 1)
        with f.when((spins.get() > _SPINS) | (thread >= pool.observe(_Pool.ALLOWED))):
            _sleep(f, thread, epoch)
            spins.set(0)


def _sleep(f: Function, thread: Val, epoch: Val) -> None:
    """Wait until the epoch changes, and then for as long as this thread is not among those allowed."""
    pool = _pool(f)
    _pthread(f, "mutex_lock", _Pool.MUTEX)
    pool.exchange(_Pool.SLEEPERS, 1, "add")
    with f.forever():
        f.leave_if(pool.observe(_Pool.EPOCH).ne(epoch))
        _pthread(f, "cond_wait", _Pool.WORK_ARRIVED, _Pool.MUTEX)
    pool.exchange(_Pool.SLEEPERS, 1, "sub")
    with f.forever():
        f.leave_if(thread < pool.observe(_Pool.ALLOWED))
        _pthread(f, "cond_wait", _Pool.MORE_ALLOWED, _Pool.MUTEX)
    _pthread(f, "mutex_unlock", _Pool.MUTEX)


def _hire(f: Function) -> None:
    """Let this many threads work, starting those that are missing. If one cannot start, the rest do its part."""
    pool, (threads,) = _pool(f), f.params
    pool.publish(_Pool.ALLOWED, threads)
    _wake(f, _Pool.MORE_ALLOWED)
    handle = f.stack(8)
    with f.count(pool.get(_Pool.STARTED) + 1, threads) as thread:
        failed = f.call(
            "pthread_create", I32, handle, f.constant(PTR, 0), f.symbol("worker"), thread.cast("inttoptr", PTR)
        )
        with f.when(failed.ne(0)):
            f.ret()
        f.call("pthread_detach", I32, handle.load(PTR))
        pool.set(_Pool.STARTED, thread)
    f.ret()


def _share(f: Function) -> None:
    """Run the tasks of one launch on the pool, which the caller has claimed."""
    pool, context = _pool(f), Words(f.params[0])
    kernel, frame, arguments, tasks, run_cost = f.params[1:]
    threads = context.get(Context.THREADS)
    with f.when(threads.ne(pool.get(_Pool.ALLOWED))):
        f.call("hire", VOID, threads)
    width = threads.intrinsic("smin", tasks)
    pool.set(_Pool.KERNEL, kernel)
    pool.set(_Pool.FRAME, frame)
    pool.set(_Pool.ARGUMENTS, arguments)
    pool.set(_Pool.SCRATCH, context.get(Context.SCRATCH))
    pool.set(_Pool.SCRATCH_BYTES, context.get(Context.SCRATCH_BYTES))
    pool.set(_Pool.WIDTH, width)
    pool.set(_Pool.FAILURE, _NO_FAILURE)
    pool.set(_Pool.CALLER, f.call("pthread_self", I64))
    pool.set(_Pool.CONTEXT, context.address)
    with f.count(0, width) as thread:
        own = _range_of(pool, thread)
        own.set(_Range.NEXT, (thread * tasks).binary("udiv", width))
        own.set(_Range.END, ((thread + 1) * tasks).binary("udiv", width))
    pool.exchange(_Pool.EPOCH, 1, "add")
    with f.when(pool.observe(_Pool.SLEEPERS).ne(0)):
        _wake(f, _Pool.WORK_ARRIVED)
    f.call("drain", VOID, 0, context.address, run_cost)
    pool.exchange(_Pool.EPOCH, 1, "add")
    spins = f.variable(f.constant(I64, 0))
    with f.forever():
        f.leave_if(pool.observe(_Pool.INSIDE).eq(0))
        f.call("relax", VOID, spins.get())
        spins.set(spins.get() + 1)
        with f.when((spins.get() & (_SPINS_PER_POLL - 1)).eq(0), rarely=True):  # a worker's loop may be endless
            f.call("poll_task", I32, context.address, 0)
    status = pool.get(_Pool.FAILURE).resize(I32)
    pool.set(_Pool.CONTEXT, 0)
    pool.publish(_Pool.BUSY, 0)
    f.ret(status)


def _run_table(f: Function) -> None:
    """Run the launches of a table in order, until one fails. An empty table only counts towards the next poll."""
    context, frame, kernels = map(Words, f.params[:3])
    table, rows = f.params[3:]
    cursor = f.variable(table)
    context.set(Context.POLL_TASK, f.symbol("poll_task"))

    def stop_unless_ok(status: Val) -> None:
        with f.when(status.ne(Status.OK), rarely=True):
            f.ret(status)

    with f.when(rows.eq(0)):
        f.ret(f.call("charge", I32, context.address, LAUNCH_COST))
    with f.count(0, rows):
        row = Words(cursor.get())
        cursor.set(row.at(row.get(Row.LENGTH)))
        kernel, run_cost = kernels.get(row.get(Row.KERNEL), PTR), row.get(Row.TASK_COST)
        launch = kernel, frame.address, row.at(Row.ARGUMENTS)
        tasks = f.variable(frame.get(row.get(Row.TASKS)) + row.get(Row.TASKS + 1))
        # While another caller has the pool, the cores are taken anyway, and this one works alone.
        with f.when((tasks.get() > 1) & (context.get(Context.THREADS) > 1)):  # noqa: SIM117
            with f.when(_pool(f).exchange(_Pool.BUSY, 1).eq(0)):
                stop_unless_ok(f.call("share", I32, context.address, *launch, tasks.get(), run_cost))
                tasks.set(0)
        with f.count(0, tasks.get()) as task:
            stop_unless_ok(f.call(kernel, I32, *launch[1:], task, context.get(Context.SCRATCH, PTR)))
            stop_unless_ok(f.call("charge", I32, context.address, run_cost))
    f.ret(f.constant(I32, Status.OK))
