"""When a call is traced again at once, because its first trace guessed wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusetrace.ir.errors import Source
from fusetrace.ir.graph import Graph
from fusetrace.ir.ops.checks import check
from fusetrace.tracer.capture.call_trace import CallTrace
from fusetrace.tracer.capture.lessons import Lessons
from fusetrace.tracer.control_flow import speculation
from fusetrace.tracer.trace import Settings

_MOST_OPENINGS = 2


@dataclass
class Guesses:
    """What the first trace of a call takes for granted. A wrong guess starts it again without that guess.

    - Large containers are read only by key.
    - A name that the code met so far only adds to is read by no other.
    - No list gets a length from data, and no variable holds one of several objects, so calls need not look for those.
    - The numbers that keep changing can be traced.
    - The length of `x[mask]` is never needed, for a mask that is computed from floats or captured arrays. The program
      can then compute the mask, and a change of those needs no new trace.
    - Loops with known bounds can be rolled.
    - No argument is written by a call that has checks. If the call `commits`, each check must know such arguments.
    """

    settings: Settings
    lessons: Lessons
    commits: bool

    def revise_after_success(self, trace: CallTrace, graph: Graph) -> bool:
        """Give up a guess that `trace` shows to be wrong, and return whether there was one."""
        return (
            self._open(trace.captures.wanted_whole)  # a bare `except` may have caught the signal
            or self._read_logs(trace)
            or self._expect_proxies(trace)
            or self._keep_constant(speculation.constants_after_success(trace.inputs, graph) - self._spared(trace))
            or self._unroll(speculation.after_success(trace, graph))
            or self._commit(trace, graph)
        )

    def revise_after_error(self, trace: CallTrace, error: BaseException) -> bool:
        """The same, for a guess that may be the cause of `error`."""
        return (
            self._open(trace.captures.wanted_whole)
            or self._open(trace.captures.unopened if isinstance(error, TypeError) else [])  # C code may have balked
            or self._expect_proxies(trace)
            or self._keep_constant(speculation.constants_after_error(trace.inputs))
            or self._evaluate_masks(trace)
            or self._unroll(speculation.after_error(trace, error))
        )

    def _open(self, paths: Sequence[str]) -> bool:
        if paths and len(self.lessons.opened) >= _MOST_OPENINGS:
            self.lessons.opens_all = True  # which spares a function with many such containers a trace for each
        self.lessons.opened.update(paths)
        return bool(paths)

    def _read_logs(self, trace: CallTrace) -> bool:
        read = trace.logs & trace.captures.reads
        self.lessons.no_logs |= read
        return bool(read)

    def _expect_proxies(self, trace: CallTrace) -> bool:
        if has_met := speculation.has_met_proxies(trace):
            self.settings = self.settings._replace(expects_proxies=True)
        return has_met

    def _spared(self, trace: CallTrace) -> set[str]:
        """The changing numbers whose values were read, if a library's object has been given any.

        Tracing again would repeat that call, and advance a progress bar twice, say. So this trace stays, with guards on
        those values, and only later traces take the numbers as constants.
        """
        if not trace.captures.library_calls.has_given_numbers:
            return set()
        paths = {x.place.path for x in trace.inputs.changing if x.is_revealed}
        self.lessons.numbers.needed |= paths
        return paths

    def _keep_constant(self, paths: set[str]) -> bool:
        self.settings = self.settings._replace(changing=self.settings.changing - paths)
        return bool(paths)

    def _evaluate_masks(self, trace: CallTrace) -> bool:
        if trace.findings.has_deferred_masks:
            self.settings = self.settings._replace(defers_masks=False)
        return trace.findings.has_deferred_masks

    def _commit(self, trace: CallTrace, graph: Graph) -> bool:
        written = {x.place.path for x in trace.inputs.all if x.is_written} - self.settings.committed
        if is_needed := bool(self.commits and written and any(op.primitive is check for op in graph.walk())):
            self.settings = self.settings._replace(committed=self.settings.committed | written)
        return is_needed

    def _unroll(self, reasons: dict[Source, str]) -> bool:
        self.settings = self.settings._replace(unrolls={**self.settings.unrolls, **reasons})
        return bool(reasons)
