"""The native entry point, which serves a call to a compiled function without returning to Python.

One function serves every program. What it knows of each is a *call plan*, an array of words that `runtime.calls` lays
out. In Python it would read:

    def entry(*args, **kwargs):
        for plan in plans:
            if guards_pass(plan, args, kwargs) and sizes_fit(plan):  # the first finds the leaves, which are the inputs
                if some_leaf_is_strided_or_overlaps:
                    return plan.irregular(*leaves)
                results = [np.empty(shape, dtype) for shape, dtype in plan.results]
                plan.program(leaves, results, arena)
                return plan.finish(*results)  # which builds the tree that the function returns
        return miss(*args, **kwargs)  # which traces
"""

import functools
import operator
from enum import IntEnum

from fusetrace.codegen.llvm.abi import Context, Slot, Status
from fusetrace.codegen.llvm.builder import I1, I32, I64, PTR, VOID, Function, Module, Val
from fusetrace.ir.exceptions import MOST_DETAILS
from fusetrace.runtime.native import cpython
from fusetrace.runtime.native.cpython import NativeArray, NativeDType, call_object, release, retain, tuple_item
from fusetrace.runtime.native.free_list import GIVE, LEAST_KEPT, TAKE
from fusetrace.runtime.native.guards import FIRST_ROW, RUN_GUARDS
from fusetrace.runtime.native.pool import new_context
from fusetrace.runtime.native.sizing import FIRST_VALUE, RUN_SIZING, Outcome, resolved
from fusetrace.runtime.native.words import Words

# Two built-in functions whose `self` is (plans, miss, hits). `ENTRY` takes the call's own arguments and keywords.
# `TRY_PLANS` takes them as a tuple and a dict. It works even while a trace is open, and gives `NO_FIT` on a miss.
ENTRY, TRY_PLANS = "fusetrace_entry", "fusetrace_try_plans"
STATE = "fusetrace_state"
_MOST_STACK_WORDS = 2048  # a thread's stack may be small, so a larger workspace comes from the heap


class State(IntEnum):
    """The words of `STATE`, which Python sets."""

    THREADS = 0
    IS_DIVERTED = 1  # the address of a flag; while it is set, every call goes to `miss`
    MAIN_THREAD = 2  # the only one that Python lets handle signals
    MEMORY_HANDLER = 3  # makes NumPy allocate large results from the free list
    NDARRAY = 4  # the class
    NO_FIT = 5  # the object that a plan gives back when a call does not fit it
    NO_KEYWORDS = 6  # an empty dict, where Python passes none
    SIZE = 7


class PlanWord(IntEnum):
    """The words of a call plan. A list takes two: its address, and then its length."""

    PROGRAM = 0  # if null, every call is irregular
    ARENA_BYTES = 1
    SCRATCH_BYTES = 2  # for each thread
    IS_LONG = 3  # whether a call is worth releasing the GIL for
    FAILED_ROW = 4  # the guard that last refused a call
    IRREGULAR = 5  # a Python function of the leaves, for those that the program cannot take as they are
    FAIL = 6  # a Python function of a status and its details, which raises
    FINISH = 7  # a Python function of the results and exposed objects; if null, the one result is all
    GUARDS = 8
    LEAVES = 10
    WRITTEN = 12  # positions among the leaves
    RESULTS = 14
    CONSTANTS = 16  # the rest of the frame
    EXPOSED = 18  # the registers whose objects `FINISH` needs, such as a `self` that is returned
    SIZING = 20  # a shapeless trace's table (`sizing.py`), to whose values any size or shape in the plan may refer
    WORKSPACE = 22  # the words that a call needs: a register for each guard, those values, and a frame or some objects
    SIZE = 23


class InputWord(IntEnum):
    """The words of an input."""

    REGISTER = 0  # where the guards leave the leaf
    BYTES = 1  # -1 for a scalar
    SIZE = 2


class ResultWord(IntEnum):
    """The words of a result."""

    DTYPE = 0
    NDIM = 1
    SHAPE = 2
    BYTES = 3
    IS_SCALAR = 4
    SIZE = 5


def define_entry(module: Module) -> None:
    """Add `ENTRY`, `TRY_PLANS` and `STATE` to `module`."""
    module.define(STATE, f"global [{State.SIZE} x i64] zeroinitializer")
    _poll(module.function("poll_signals", I32, [PTR]))
    _bind_leaves(module.function("bind_leaves", I1, [PTR, PTR, PTR]))
    _new_array(module.function("new_array", PTR, [PTR, PTR]))
    _execute(module.function("execute", I32, [PTR, PTR, PTR]))
    _compute(module.function("compute", PTR, [PTR, PTR]))
    _finish(module.function("finish", PTR, [PTR, PTR, PTR]))
    _attempt(module.function("attempt", PTR, [PTR, PTR]))
    _try_plans(module.function(TRY_PLANS, PTR, [PTR, PTR, I64], exported=True))
    _entry(module.function(ENTRY, PTR, [PTR, PTR, PTR], exported=True))


def _state(f: Function) -> Words:
    return Words(f.symbol(STATE))


def _record(plan: Words, field: PlanWord, n: Val, size: int = 1) -> Words:
    """Record `n` of one of the plan's lists, whose records have `size` words."""
    return Words(plan.get(field, PTR).at(n * size, I64))


def _length(plan: Words, field: PlanWord) -> Val:
    return plan.get(field + 1)


def _after_registers(plan: Words, registers: Words) -> Words:
    """The part of the workspace that holds a frame or a list of objects."""
    return Words(_values(plan, registers).at(_length(plan, PlanWord.SIZING)))


def _values(plan: Words, registers: Words) -> Words:
    """The part of the workspace that holds what follows from the sizes."""
    return Words(registers.at(_length(plan, PlanWord.GUARDS)))


def _entry(f: Function) -> None:
    """Try the plans, and then `miss`."""
    owner, args, kwargs = f.params
    with f.when(_state(f).get(State.IS_DIVERTED, PTR).load(I64).eq(0)):
        call = Words(f.stack(16))
        call.set(0, args)
        call.set(1, kwargs.eq(0).select(_state(f).get(State.NO_KEYWORDS, PTR), kwargs))
        result = f.call(TRY_PLANS, PTR, owner, call.address, 2)
        with f.when(result.ne(_state(f).get(State.NO_FIT, PTR))):
            f.ret(result)
        release(result)
    f.ret(f.call("PyObject_Call", PTR, tuple_item(owner, 1).load(PTR), args, kwargs))


def _try_plans(f: Function) -> None:
    """Try each plan in turn."""
    owner, call, _ = f.params
    plans, hits = (tuple_item(owner, n).load(PTR) for n in (0, 2))
    no_fit = _state(f).get(State.NO_FIT, PTR)
    n = f.variable(f.constant(I64, 0))
    with f.forever():
        f.leave_if(n.get() >= cpython.length_of(plans))
        # Another thread may drop the plan from the list while it runs.
        plan = retain(f.call("PyList_GetItem", PTR, plans, n.get()))
        result = f.call("attempt", PTR, NativeArray(tuple_item(plan, 0).load(PTR)).data, call)
        release(plan)
        with f.when(result.ne(no_fit)):
            counter = NativeArray(hits).data
            counter.store(counter.load(I64) + 1)
            f.ret(result)
        release(result)
        n.set(n.get() + 1)
    f.ret(retain(no_fit))


def _attempt(f: Function) -> None:
    """Run one plan's guards, and its program if they pass. Gives the result, `NO_FIT`, or null with an exception."""
    plan, call = map(Words, f.params)
    rows, no_fit = _length(plan, PlanWord.GUARDS), _state(f).get(State.NO_FIT, PTR)
    words = plan.get(PlanWord.WORKSPACE)
    is_large = words > _MOST_STACK_WORDS
    workspace = f.variable(f.do(PTR, f"alloca i64, {is_large.select(0, words)}"))
    with f.when(is_large, rarely=True):
        workspace.set(f.call("malloc", PTR, words * 8))
        with f.when(workspace.get().eq(0)):
            f.ret(f.call("PyErr_NoMemory", PTR))
    registers = Words(workspace.get())
    for given in range(FIRST_ROW):
        registers.set(given, call.get(given))
    passed = f.call(RUN_GUARDS, I64, plan.get(PlanWord.GUARDS, PTR), rows, registers.address)
    plan.set(PlanWord.FAILED_ROW, passed)
    result = f.variable(f.constant(PTR, 0))
    with f.when(passed.eq(rows)):
        result.set(f.call("compute", PTR, plan.address, registers.address))
        with f.when(result.get().ne(0) & result.get().ne(no_fit)):
            result.set(f.call("finish", PTR, plan.address, registers.address, result.get()))
    with f.when(passed.ne(rows)), f.when(f.call("PyErr_Occurred", PTR).eq(0)):
        result.set(retain(no_fit))
    with f.count(FIRST_ROW, passed) as n:
        reference = registers.get(n, PTR)
        with f.when(reference.ne(0)):
            release(reference)
    with f.when(is_large, rarely=True):
        f.call("free", VOID, registers.address)
    f.ret(result.get())


def _bind_leaves(f: Function) -> None:
    """Put the address of each leaf's data in the frame.

    Gives false if the program cannot take them as they are: one is strided, unaligned or byte-swapped, or the bytes of
    one that is written overlap those of another.
    """
    plan, registers, frame = map(Words, f.params)
    plain_flags, no = cpython.C_CONTIGUOUS | cpython.ALIGNED, f.constant(I1, 0)
    leaves = _length(plan, PlanWord.LEAVES)
    with f.count(0, leaves) as n:
        leaf = _record(plan, PlanWord.LEAVES, n, InputWord.SIZE)
        obj = registers.get(leaf.get(InputWord.REGISTER), PTR)
        frame.set(n, cpython.scalar_address(obj))
        with f.when(leaf.get(InputWord.BYTES).ne(-1)):
            array = NativeArray(obj)
            with f.when((array.flags & plain_flags).ne(plain_flags) | NativeDType(array.dtype).is_swapped):
                f.ret(no)
            frame.set(n, array.data)

    def extent(n: Val) -> tuple[Val, Val]:
        start, nbytes = frame.get(n), _record(plan, PlanWord.LEAVES, n, InputWord.SIZE).get(InputWord.BYTES)
        return start, start + resolved(nbytes, _values(plan, registers))

    with f.count(0, _length(plan, PlanWord.WRITTEN)) as w:
        written = _record(plan, PlanWord.WRITTEN, w).get(0)
        start, end = extent(written)
        with f.count(0, leaves) as n:
            other_start, other_end = extent(n)
            overlap = start.intrinsic("smax", other_start) < end.intrinsic("smin", other_end)
            with f.when(overlap & n.ne(written), rarely=True):
                f.ret(no)
    f.ret(~no)


def _compute(f: Function) -> None:
    """Allocate the results and run the program. Gives a tuple of them, `NO_FIT`, or null with an exception."""
    plan, registers = map(Words, f.params)
    leaves, results, constants = (
        _length(plan, field) for field in (PlanWord.LEAVES, PlanWord.RESULTS, PlanWord.CONSTANTS)
    )
    frame, values = _after_registers(plan, registers), _values(plan, registers)
    _check_sizes(plan, registers)
    buffers = Words(frame.at(Slot.FIRST_BUFFER))
    is_plain = f.call("bind_leaves", I1, plan.address, registers.address, buffers.address)
    with f.when(~is_plain | plan.get(PlanWord.PROGRAM).eq(0), rarely=True):
        objects = _after_registers(plan, registers)
        with f.count(0, leaves) as n:
            objects.set(n, registers.get(_record(plan, PlanWord.LEAVES, n, InputWord.SIZE).get(InputWord.REGISTER)))
        irregular = plan.get(PlanWord.IRREGULAR, PTR)
        f.ret(f.call("PyObject_Vectorcall", PTR, irregular, objects.address, leaves, f.constant(PTR, 0)))

    arrays = f.call("PyTuple_New", PTR, results)

    def give_up_if(condition: Val) -> None:
        with f.when(condition, rarely=True):
            release(arrays)
            f.ret(f.constant(PTR, 0))

    give_up_if(arrays.eq(0))
    with f.count(0, results) as n:
        array = f.call("new_array", PTR, _record(plan, PlanWord.RESULTS, n, ResultWord.SIZE).address, values.address)
        give_up_if(array.eq(0))
        tuple_item(arrays, n).store(array)
        buffers.set(leaves + n, NativeArray(array).data)
    with f.count(0, constants) as n:
        buffers.set(leaves + results + n, resolved(_record(plan, PlanWord.CONSTANTS, n).get(0), values))
    status = f.call("execute", I32, plan.address, frame.address, values.address)
    with f.when(status.ne(Status.OK) & status.ne(Status.INTERRUPTED), rarely=True):
        _fail(plan, status, [frame.get(Slot.DETAIL + n) for n in range(MOST_DETAILS)])
    give_up_if(status.ne(Status.OK))
    f.ret(arrays)


def _check_sizes(plan: Words, registers: Words) -> None:
    """Run the plan's sizing table, and return from `compute` unless the sizes fit."""
    f, rows = plan.f, _length(plan, PlanWord.SIZING)
    with f.when(rows.ne(0)):
        table, values = plan.get(PlanWord.SIZING, PTR), _values(plan, registers)
        outcome = f.call(RUN_SIZING, I32, table, rows, registers.address, values.address)
        with f.when(outcome.eq(Outcome.NO_FIT)):
            f.ret(retain(_state(f).get(State.NO_FIT, PTR)))
        with f.when(outcome.eq(Outcome.TOO_LARGE), rarely=True):
            _fail(plan, f.constant(I32, Status.BAD_SIZE), [])
            f.ret(f.constant(PTR, 0))


def _fail(plan: Words, status: Val, details: list[Val]) -> None:
    """Set the exception for a status."""
    f = plan.f
    numbers = [f.call("PyLong_FromLongLong", PTR, x) for x in (status.resize(I64), *details)]
    with f.when(functools.reduce(operator.and_, [number.ne(0) for number in numbers])):
        release(call_object(plan.get(PlanWord.FAIL, PTR), *numbers))
    for number in numbers:
        release(number)


def _new_array(f: Function) -> None:
    """An uninitialized result. A large one takes its memory from the free list, and gives it back when it dies."""
    (result, values), null = map(Words, f.params), f.constant(PTR, 0)
    usual_handler = f.variable(null)
    with f.when(resolved(result.get(ResultWord.BYTES), values) >= LEAST_KEPT):
        usual_handler.set(f.call("PyDataMem_SetHandler", PTR, _state(f).get(State.MEMORY_HANDLER, PTR)))
        with f.when(usual_handler.get().eq(0)):
            f.ret(null)
    kind = _state(f).get(State.NDARRAY, PTR), retain(result.get(ResultWord.DTYPE, PTR))
    place = result.get(ResultWord.SHAPE)
    sizes = (place <= FIRST_VALUE).select(values.at(FIRST_VALUE - place), place.cast("inttoptr", PTR))
    shape = result.get(ResultWord.NDIM).resize(I32), sizes
    array = f.call("PyArray_NewFromDescr", PTR, *kind, *shape, null, null, f.constant(I32, 0), null)
    with f.when(usual_handler.get().ne(0)):
        release(f.call("PyDataMem_SetHandler", PTR, usual_handler.get()))
        release(usual_handler.get())
    f.ret(array)


def _execute(f: Function) -> None:
    """Run the program in an arena, without the GIL if it is long."""
    plan, frame, values = map(Words, f.params)
    state, null = _state(f), f.constant(PTR, 0)
    threads = state.get(State.THREADS)
    scratch_bytes, arena_bytes = (resolved(plan.get(x), values) for x in (PlanWord.SCRATCH_BYTES, PlanWord.ARENA_BYTES))
    needed = arena_bytes + threads * scratch_bytes
    arena = f.variable(null)
    with f.when(needed.ne(0)):
        arena.set(f.call(TAKE, PTR, null, needed))
        with f.when(arena.get().eq(0)):
            frame.set(Slot.DETAIL, needed)
            f.ret(f.constant(I32, Status.NO_MEMORY))
    frame.set(Slot.ZERO, 0)
    frame.set(Slot.ARENA, arena.get())
    context = new_context(threads, arena.get().at(arena_bytes), scratch_bytes)
    is_long = plan.get(PlanWord.IS_LONG).ne(0)
    with f.when(is_long):
        with f.when(f.call("PyThread_get_thread_ident", I64).eq(state.get(State.MAIN_THREAD))):
            context.set(Context.POLL, f.symbol("poll_signals"))
        context.set(Context.CALLER, f.call("PyEval_SaveThread", PTR))
    status = f.call(plan.get(PlanWord.PROGRAM, PTR), I32, context.address, frame.address)
    with f.when(is_long):
        f.call("PyEval_RestoreThread", VOID, context.get(Context.CALLER, PTR))
    f.call(GIVE, VOID, null, arena.get(), 0)
    f.ret(status)


def _poll(f: Function) -> None:
    """Take the GIL for a moment in a long call, so that Python can run its signal handlers."""
    context = Words(f.params[0])
    f.call("PyEval_RestoreThread", VOID, context.get(Context.CALLER, PTR))
    raised = f.call("PyErr_CheckSignals", I32).ne(0)
    context.set(Context.CALLER, f.call("PyEval_SaveThread", PTR))
    f.ret(raised.select(Status.INTERRUPTED, f.constant(I32, Status.OK)))


def _finish(f: Function) -> None:
    """What the call returns, given a tuple of the result arrays, whose reference this takes."""
    plan, registers, arrays = Words(f.params[0]), Words(f.params[1]), f.params[2]
    results, exposed = _length(plan, PlanWord.RESULTS), _length(plan, PlanWord.EXPOSED)
    objects, complete = _after_registers(plan, registers), f.variable(f.constant(I1, 1))
    with f.count(0, results) as n:
        objects.set(n, retain(tuple_item(arrays, n).load(PTR)))
        with f.when(_record(plan, PlanWord.RESULTS, n, ResultWord.SIZE).get(ResultWord.IS_SCALAR).ne(0)):
            objects.set(n, scalar := f.call("PyArray_Return", PTR, objects.get(n, PTR)))
            complete.set(complete.get() & scalar.ne(0))
    release(arrays)
    with f.when(plan.get(PlanWord.FINISH).eq(0)):
        f.ret(objects.get(0, PTR))
    with f.count(0, exposed) as n:
        objects.set(results + n, registers.get(_record(plan, PlanWord.EXPOSED, n).get(0)))
    result = f.variable(null := f.constant(PTR, 0))
    with f.when(complete.get()):
        result.set(
            f.call("PyObject_Vectorcall", PTR, plan.get(PlanWord.FINISH, PTR), objects.address, results + exposed, null)
        )
    with f.count(0, results) as n:
        release(objects.get(n, PTR))
    f.ret(result.get())
