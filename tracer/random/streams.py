"""One of NumPy's generators during a trace.

The state of one that the caller has becomes a parameter, which each call advances. One that the function makes from a
seed gives the same numbers on every call, so it really draws while tracing, until a loop or a traced value needs more.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from fusetrace.ir.errors import TracingError
from fusetrace.ir.foreign.draws import USE_FT_RANDOM, DrawParams, draw, draw_now
from fusetrace.ir.foreign.generator_states import Generator, is_legacy, kind_of, states_of
from fusetrace.ir.graph import Constant
from fusetrace.ir.sizes import Shape
from fusetrace.ir.types import DType, is_float
from fusetrace.tracer.array import Tracer, new, wrap_concrete
from fusetrace.tracer.concrete import evaluate, is_knowable
from fusetrace.tracer.numpy.typed import tnp
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Storage, Trace, current


class Stream:
    """A generator, and the traced arrays that hold its state once a draw has been recorded.

    For a generator of the caller's, `take_states` makes that state a parameter of the graph. It is None for one that
    the trace `owner` has made from a seed, whose state starts as a constant.
    """

    def __init__(self, generator: Generator, owner: Trace, take_states: Callable[[], list[Tracer]] | None) -> None:
        self.generator, self.owner, self.take_states = generator, owner, take_states
        self.kind, self.is_legacy = str(kind_of(generator)), is_legacy(generator)
        self.states: list[Tracer] = []  # once a draw has been recorded

    def can_draw_now(self) -> bool:
        """Whether a draw from the real generator would be right for every run of what is being recorded."""
        trace: Trace | None = current()
        if (
            self.states
            or current().maps > self.owner.maps
            or (self.take_states and not current().settings.is_interpreted)
        ):
            return False
        while trace is not self.owner and trace is not None and trace.runs_once:
            trace = trace.parent
        return trace is self.owner

    def traced_states(self) -> list[Tracer]:
        """The arrays that hold the state from here on."""
        trace = current()
        refusals = {
            "under vmap": trace.maps > self.owner.maps,
            "in a file or a library": trace.settings.is_exported,
            "on a GPU": trace.settings.may_run_on_gpu,
        }
        if where := next((where for where, holds in refusals.items() if holds), None):
            raise TracingError(f"NumPy's generators cannot draw {where}. {USE_FT_RANDOM}", user_source())
        if not self.states and self.take_states:
            self.states = self.take_states()
        elif not self.states:
            self.states = [Tracer(Storage(self.owner, Constant(x.copy()))) for x in states_of(self.generator)]
        return self.states

    @contextlib.contextmanager
    def undone_if(self, condition: Tracer) -> Iterator[None]:
        """The draws within leave the state as it was, if `condition` holds when the program runs."""
        states = self.traced_states()
        before = [new(x.read()) for x in states]
        yield
        for state, old in zip(states, before):
            state.write(tnp.where(condition, old, state).read())

    def draw(
        self, name: str, parameters: Sequence[Tracer], shape: Shape, dtype: DType, options: Mapping[str, Hashable] = {}
    ) -> Tracer:
        """`generator.name(*parameters, size=shape)`."""
        trace, operands = current(), [x.read() for x in parameters]
        params = DrawParams(
            name=name,
            kind=self.kind,
            is_legacy=self.is_legacy,
            dtype=dtype,
            shape=shape,
            options=tuple(options.items()),
        )
        sizes = [size for size in shape if isinstance(size, int)]
        # A float that is not a constant may be differentiated by, which only a recorded draw would notice.
        are_known = all(isinstance(x, Constant) or (not is_float(x.dtype) and is_knowable(trace, x)) for x in operands)
        if self.can_draw_now() and len(sizes) == len(shape) and are_known:
            values = draw_now(self.generator, params, [evaluate(trace, x) for x in operands], tuple(sizes))
            return wrap_concrete(values.astype(dtype, copy=False))
        states = self.traced_states()
        *advanced, result = trace.apply(draw, [*[x.read() for x in states], *operands], params)
        for state, value in zip(states, advanced):
            state.write(value)
        return new(result)
