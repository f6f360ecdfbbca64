"""A compiled program as a Numba function, which runs it without Python or the GIL."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from fusetrace import random
from fusetrace._export import trees
from fusetrace._export.freeze import freeze
from fusetrace._export.signature import Leaf, Signature
from fusetrace._foreign.numba_kernels import STATUS, WORD, element_type
from fusetrace.codegen.llvm.abi import POLL_COST, Context, Slot, Status
from fusetrace.codegen.loop_ir.loops import ALIGNMENT
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.ir.exceptions import MOST_DETAILS
from fusetrace.ir.passes.optimize import optimize
from fusetrace.runtime.executable import Executable
from fusetrace.runtime.native.entry import State
from fusetrace.runtime.support import support
from fusetrace.tracer.sources import user_source

_programs: list["_Program"] = []  # Numba never unloads the code that calls them


def as_numba(fun: Callable[..., Any], example_args: tuple[Any, ...]) -> Callable[..., Any]:
    """`ft.to_numba`."""
    # An int is an argument like any other in Numba's code.
    examples = tuple(np.asarray(x)[()] if type(x) in (bool, int) else x for x in example_args)
    signature, graph = freeze(fun, examples, {}, shapeless=False, with_rules=False)
    _check(signature, len(examples))
    kinds = tuple(map(_numba_type, signature.inputs))
    for leaf in signature.outputs:
        element_type(leaf.type.dtype)
    _programs.append(program := _Program(Executable(optimize(graph), signature.all_written), signature))
    scope = {
        "__name__": __name__,
        "np": np,
        "Invalid": InvalidValueError,
        "threads": program.threads(),
        "run": program.runner(),
    }
    exec("\n    ".join(program.source()), scope)
    compiled: Callable[..., Any] = numba.njit(kinds, nogil=True)(scope["call"])
    return _with_exact_integers(compiled, signature)


def _with_exact_integers(compiled: Callable[..., Any], signature: Signature) -> Callable[..., Any]:
    """Numba would round or wrap a number to fit a signature, so a function with none looks at them first."""
    names = [f"x{n}" for n in range(len(signature.inputs))]
    lines = []
    for x, leaf in zip(names, signature.inputs):
        if leaf.form != "array" and leaf.type.dtype.kind in "biu":
            message = f"{signature.name} was compiled for `{leaf.path}` of {leaf.type.dtype}, which cannot hold this"
            lines.append(f"if {_dtype_source(leaf)}({x}) != {x}: raise Invalid({message!r})")
    if not lines:
        return compiled
    scope: dict[str, Any] = {"__name__": __name__, "np": np, "Invalid": InvalidValueError, "compiled": compiled}
    exec("\n    ".join([f"def call({', '.join(names)}):", *lines, f"return compiled({', '.join(names)})"]), scope)
    checked: Callable[..., Any] = numba.njit(nogil=True)(scope["call"])
    return checked


def _dtype_source(leaf: Leaf) -> str:
    return f"np.{leaf.type.dtype.type.__name__.replace('bool', 'bool_')}"


def _check(signature: Signature, count: int) -> None:
    arguments = [node for _, node in signature.arguments[2][0][1][2]]
    faults = {
        "take only arrays and numbers, and need none of their values while tracing": (
            arguments != [["array", n] for n in range(count)]
        ),
        "return only arrays, numbers and plain tuples of them": not _is_plain(signature.results),
        "have fixed sizes": signature.symbols,
        "return arrays whose shapes do not depend on data": any(x.depends_on_data for x in signature.outputs),
        "return its results, and not write to its arguments": signature.written,
    }
    for rule, is_broken in faults.items():
        if is_broken:
            raise InvalidTypeError(f"for ft.to_numba, {signature.name} must {rule}", user_source())


def _is_plain(node: trees.Node) -> bool:
    if node[0] == "tuple":
        return all(_is_plain(child) for _, child in node[2])
    return node[0] in ("array", "NoneType", "bool", "int")


def _numba_type(leaf: Leaf) -> Any:
    element = element_type(leaf.type.dtype)
    return numba.types.Array(element, leaf.type.ndim, "A", readonly=True) if leaf.form == "array" else element


class _Program:
    def __init__(self, executable: Executable, signature: Signature) -> None:
        self.executable, self.signature, self.fail = executable, signature, executable.fail

    def source(self) -> Iterator[str]:
        """The lines of a function that checks its arguments, allocates memory and calls `run`."""
        signature, executable = self.signature, self.executable
        inputs, outputs = (
            [f"{p}{n}" for n in range(len(xs))] for p, xs in (("x", signature.inputs), ("y", signature.outputs))
        )
        yield f"def call({', '.join(inputs)}):"
        arrays = []
        for x, leaf in zip(inputs, signature.inputs):
            if leaf.form == "array":
                message = f"{signature.name} was compiled for `{leaf.path}` of shape {leaf.type.shape}"
                yield f"if {x}.shape != {leaf.type.shape}: raise Invalid({message!r})"
            arrays.append(f"np.ascontiguousarray({x})" if leaf.form == "array" else f"np.full(1, {x})")
        for y, leaf in zip(outputs, signature.outputs):
            yield f"{y} = np.empty({leaf.type.shape}, {_dtype_source(leaf)})"
        yield "count = threads()"
        scratch_bytes = max(executable.scratch_needs)
        yield f"arena = np.empty({executable.arena_bytes + ALIGNMENT} + count * {scratch_bytes}, np.uint8)"
        yield f"run(count, ({', '.join(['arena', *arrays, *outputs])},))"
        results = [y if leaf.form == "array" else f"{y}[()]" for y, leaf in zip(outputs, signature.outputs)]
        yield f"return {trees.show(signature.results, results)}"

    def threads(self) -> Any:
        """An intrinsic that reads what `set_num_threads` set."""
        address = ctypes.addressof(support().state) + 8 * State.THREADS

        def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(builder.inttoptr(_address(context, builder, address), WORD.as_pointer()))

        return intrinsic(lambda typing_context: (numba.int64(), write))

    def runner(self) -> Any:
        """An intrinsic that runs the program. Being its arguments keeps the arrays alive."""
        return intrinsic(lambda typing_context, count, arrays: (numba.void(count, arrays), self._write_call))

    def _write_call(self, context: Any, builder: Any, signature: Any, args: Any) -> Any:
        executable, inputs = self.executable, len(self.signature.inputs)
        arena, *buffers = (
            builder.ptrtoint(context.make_array(kind)(context, builder, array).data, WORD)
            for kind, array in zip(signature.args[1], cgutils.unpack_tuple(builder, args[1]))
        )
        arena = builder.and_(builder.add(arena, WORD(ALIGNMENT - 1)), WORD(-ALIGNMENT))
        state, constants = (
            [_address(context, builder, x.ctypes.data) for x in arrays]
            for arrays in ([random._default._state] * self.signature.draws, executable.constants)
        )
        words = [*buffers[:inputs], *state, *buffers[inputs:], *constants, *[WORD(0)] * executable.spare_words]
        frame = _on_stack(
            builder, [arena if slot == Slot.ARENA else WORD(0) for slot in range(Slot.FIRST_BUFFER)] + words
        )
        fields = {
            Context.THREADS: args[0],
            Context.SCRATCH: builder.add(arena, WORD(executable.arena_bytes)),
            Context.SCRATCH_BYTES: WORD(max(executable.scratch_needs)),
            Context.BUDGET: WORD(POLL_COST),
        }
        settings = _on_stack(builder, [fields.get(Context(n), WORD(0)) for n in range(Context.SIZE)])
        kind = ir.FunctionType(STATUS, [WORD.as_pointer()] * 2).as_pointer()
        status = builder.call(builder.inttoptr(_address(context, builder, executable.address), kind), [settings, frame])
        with builder.if_then(builder.icmp_signed("!=", status, STATUS(int(Status.OK))), likely=False):
            with builder.if_then(builder.icmp_signed("!=", status, STATUS(int(Status.INTERRUPTED)))):
                details = [builder.load(builder.gep(frame, [WORD(Slot.DETAIL + n)])) for n in range(MOST_DETAILS)]
                self._write_failure(context, builder, [builder.sext(status, WORD), *details])
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    def _write_failure(self, context: Any, builder: Any, words: list[Any]) -> None:
        python = context.get_python_api(builder)
        state = python.gil_ensure()
        numbers = [python.long_from_longlong(word) for word in words]
        python.call_function_objargs(context.add_dynamic_addr(builder, id(self.fail), "fusetrace"), numbers)
        for number in numbers:
            python.decref(number)
        python.gil_release(state)


def _address(context: Any, builder: Any, address: int) -> Any:
    """An address of this process. Numba then knows not to put the caller in its disk cache."""
    return builder.ptrtoint(context.add_dynamic_addr(builder, address, "fusetrace"), WORD)


def _on_stack(builder: Any, words: list[Any]) -> Any:
    start = cgutils.alloca_once(builder, WORD, size=len(words))
    for n, word in enumerate(words):
        builder.store(word, builder.gep(start, [WORD(n)]))
    return start
