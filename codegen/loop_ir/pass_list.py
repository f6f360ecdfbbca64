"""A schedule as a named list of passes, and what happens after each pass: verification and a dump."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from fusetrace.codegen.loop_ir.loops import Body
from fusetrace.codegen.loop_ir.printer import format_body
from fusetrace.codegen.loop_ir.traversal import bound_symbols, free_symbols
from fusetrace.codegen.loop_ir.verifier import verify
from fusetrace.codegen.target import Target
from fusetrace.ir.errors import InternalError
from fusetrace.ir.passes import hooks
from fusetrace.ir.sizes import Symbol


@dataclass
class Context:
    """What the passes over one kernel know besides its body. Dumps and errors call it `name`.

    A pass that cuts a reduction across tasks leaves in `merge` the loops that add up the parts. They become a
    kernel of their own, which `is_merge`, and is not cut again.
    """

    target: Target
    name: str = "kernel"
    is_merge: bool = False
    merge: Body = ()


Pass: TypeAlias = Callable[[Body, Context], Body]


def run_passes(passes: Mapping[str, Pass], body: Body, context: Context) -> list[Body]:
    """Run `passes` in order on `body`, and then on its merge if it gets one. Each result is a kernel's body."""
    outer = free_symbols(body) if hooks.verify_passes else set()
    is_dumping = hooks.is_dumping()
    for step, run in passes.items():
        before, body = body, run(body, context)
        if is_dumping or (hooks.verify_passes and body != before):  # most passes leave most kernels as they are
            observe(context.name, step, [body], outer)
    if not context.merge:
        return [body]
    return [body, *run_passes(passes, context.merge, Context(context.target, f"{context.name}_merge", is_merge=True))]


def observe(name: str, step: str, bodies: Iterable[Body], outer: Collection[Symbol], is_flat: bool = True) -> None:
    """Verify and dump the `bodies` that the pass `step` has just made, where those are switched on.

    Otherwise `bodies` is not read, so a generator costs nothing. `outer` and `is_flat` are as for `verify`.
    """
    is_dumping = hooks.is_dumping()
    if not (is_dumping or hooks.verify_passes):
        return
    bodies = list(bodies)
    if is_dumping:  # first, so that a fault can be looked at
        hooks.dump(name, f"{step}.loops", lambda: "\n\n".join(map(format_body, bodies)))
    if hooks.verify_passes:
        for body in bodies:
            try:
                # An equal loop elsewhere in the program may run between launches, with the same counter.
                verify(body, set(outer) - bound_symbols(body) if outer else (), is_flat)
            except InternalError as error:
                error.add_note(f"in {name}, after the pass {step}:\n{format_body(body)}")
                raise
