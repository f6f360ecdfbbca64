"""The generators of random numbers that a traced call comes upon.

| The generator | Is |
|---|---|
| NumPy's, passed or captured, or the one behind `np.random.rand` | a parameter, from its first draw on |
| made by the function with no seed | made anew by each call's guards, and then the same |
| made by the function from a seed | a constant |
| any other, or one that a library draws from unseen | left to `unseen_draws.py` |
"""

import functools
import importlib
import random
import sys
from collections.abc import Callable
from types import MethodType
from typing import cast

import numpy as np

from fusetrace.ir.errors import TracingError
from fusetrace.ir.foreign.generator_states import Generator, bits_of, is_legacy, kind_of, spare_normal_of, state_of
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.capture.captures import Captures
from fusetrace.tracer.capture.guards import Place
from fusetrace.tracer.capture.stand_ins import Reached
from fusetrace.tracer.capture.unseen_draws import UnseenDraws
from fusetrace.tracer.numpy.base import plain
from fusetrace.tracer.random.methods import call_method
from fusetrace.tracer.random.streams import Stream
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Snapshot, active, current

ONLY_PASSES_CALLS_ON = True  # which `refusals/libraries.py` looks for


def is_generator(obj: object) -> bool:
    """Whether `obj` is one of NumPy's or Python's generators of random numbers."""
    is_numpys = type(obj).__module__.startswith("numpy.random") and hasattr(type(obj), "random")
    return is_numpys or issubclass(type(obj), random.Random)


def global_generator() -> Generator:
    """The one behind `np.random.rand`."""
    return cast(Generator, vars(np.random.mtrand)["_rand"])


class GeneratorStandIn:
    """Passes for one of NumPy's generators, in any Python code that it reaches."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._stream.generator)

    def __getattr__(self, name: str) -> object:
        stream = self._stream
        found = getattr(stream.generator, name)
        if not active() or not stream.owner.is_open or name.startswith("__"):
            return found
        if callable(found):
            return functools.partial(_call, stream, name)
        if stream.can_draw_now():
            return found
        message = f"a generator's `{name}` would show its state as it is while tracing. Read or set it outside."
        raise TracingError(message, user_source())

    def __reduce__(self) -> str:
        raise TracingError("a generator cannot be copied while it is traced. Copy it outside.", user_source())


def _call(stream: Stream, name: str, /, *args: object, **kwargs: object) -> object:
    return call_method(stream, name, args, kwargs)


class Generators:
    """The generators that one traced call has met, each with the `Stream` that records its draws."""

    def __init__(self, captures: Captures, visit_root: Callable[[Place], object]) -> None:
        self.captures, self.visit_root = captures, visit_root
        self.streams: dict[int, Stream] = {}  # by the id of the generator
        self.unseen = UnseenDraws()

    def arrive(self, node: Reached) -> None:
        """Take in a generator that the walk has come to. Another of its kind will do in a later call."""
        place, guards, trace = node.place, self.captures.guards, self.captures.inputs.trace
        guards.same_type(place)
        guards.same_value(guards.apply(place, kind_of), "has another kind of bit generator")

        def take_states() -> list[Tracer]:
            readers = [state_of, spare_normal_of] if is_legacy(place.obj) else [state_of]
            return [self.captures.inputs.add_state(guards.apply(place, read)) for read in readers]

        self.streams[id(place.obj)] = stream = Stream(place.obj, trace, take_states)
        self.captures.reached[id(place.obj)] = node
        if not trace.settings.is_interpreted:  # where it can really draw, for C code too
            self.unseen.add(place.obj, place.path)
            node.replace_by(GeneratorStandIn(stream))
            self.captures.reached[id(node.stand_in)] = node

    def make(self, maker: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """`default_rng`, `Generator` or `RandomState`, as the traced code calls it."""
        given = [*args, *kwargs.values()]
        if given and type(given[0]) is GeneratorStandIn and maker is np.random.default_rng:
            return given[0]
        made = maker(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})
        if all(x is None for x in given) and not current().settings.is_interpreted:
            guards = self.captures.guards
            return self.visit_root(guards.step(guards.root(None, "a new generator"), "apply", lambda _: maker(), made))
        if kind_of(made) and id(made) not in self.streams:
            if id(bits := bits_of(cast(Generator, made))) in self.captures.reached:  # it goes on from the caller's bits
                place = self.captures.guards.step(self.captures.reached[id(bits)].place, "apply", maker, made)
                return self.visit_root(place)
            self.streams[id(made)] = Stream(cast(Generator, made), current(), None)
        return made

    def stand_in_for(self, generator: object) -> object:
        """What draws for `generator`, which is that itself if it cannot be traced."""
        if id(generator) not in self.streams and kind_of(generator) and generator is global_generator():
            self.visit_root(self.captures.guards.root(generator, "np.random"))
        if stream := self.streams.get(id(generator)):
            return GeneratorStandIn(stream)
        if is_generator(generator):
            self.unseen.add_global()
            self.unseen.add(generator, f"a {type(generator).__name__}")
            self.unseen.note_draw()
        return generator

    def draw(self, method: object, _: object, /, *args: object, **kwargs: object) -> object:
        """A call of a generator's method, or of a function of `np.random` that stands for one."""
        owner = getattr(method, "__self__", None) or global_generator()
        name = str(getattr(method, "__name__", ""))
        name = "random" if name in ("ranf", "sample") else name
        return getattr(self.stand_in_for(owner), name)(*args, **kwargs)

    def sample(self, rvs: MethodType, /, *args: object, **kwargs: object) -> object:
        """A call of a method `rvs`, such as SciPy's distributions have."""

        def resolve(source: object) -> object:
            if source is np.random:
                return self.stand_in_for(global_generator())
            is_made = type(source) is GeneratorStandIn or is_generator(source)
            return self.stand_in_for(source if is_made else self.make(np.random.RandomState, source))

        self.unseen.add_global()
        if "scipy.stats" in sys.modules:
            sampling = importlib.import_module("fusetrace.tracer.scipy.sampling")
            if sampler := sampling.sampler_of(getattr(rvs, "__self__", None), resolve):
                return sampler(*args, **kwargs)
        self.unseen.note_draw()
        return rvs(*args, **kwargs)

    def refuse_escape(self, obj: object) -> None:
        """`obj` is about to outlive the trace."""
        if (stream := self.streams.get(id(obj))) and stream.states and not stream.take_states:
            message = "a generator that the function makes from a seed cannot be returned or stored once a loop or a"
            raise TracingError(
                f"{message} traced value has drawn from it. Make it outside, and pass it.", user_source()
            )

    def snapshots(self) -> list[Snapshot]:
        """The draws that were not traced. An interpreted trace runs once, so its streams may really draw."""
        return self.unseen.snapshots(exempt=self.streams if self.captures.inputs.trace.settings.is_interpreted else ())
