"""Does the arithmetic that unpacks narrow integers in int32, if its result becomes a float32 anyway.

A step of a vector loop has as many lanes as its widest values allow, so bytes fill only a quarter of a vector and
are no cheaper to work on. And a load widens for free, where a later conversion costs a shuffle:

    t1 = right_shift(t0, 4:u8)                t5 = convert:i32(t0)
    t2 = convert:i8(t1)                ->     t6 = right_shift(t5, 4:i32)
    t3 = subtract(t2, 8:i8)                   t7 = subtract(t6, 8:i32)
    t4 = convert:f32(t3)                      t4 = convert:f32(t7)

An operation is widened only if the ranges of its operands prove that it does not wrap.
"""

from fusetrace.codegen.graph_passes import intervals
from fusetrace.codegen.graph_passes.intervals import Range
from fusetrace.codegen.loop_ir.loops import Body, Compute, Loop, Scalar, Statement, Temp
from fusetrace.codegen.loop_ir.traversal import map_loops, without_unused
from fusetrace.ir.graph import Constant
from fusetrace.ir.ops.elementwise import convert
from fusetrace.ir.types import FLOAT32, INT32


def widen_integers(body: Body) -> Body:
    """`body`, with such arithmetic widened in its vector loops and the unrolled ones."""
    return map_loops(body, lambda loop: _Widener().run(loop) if loop.mode in ("vector", "unrolled") else loop)


def _is_narrow(x: Scalar) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize < INT32.itemsize


def _range_of(x: Scalar, known: dict[Scalar, Range]) -> Range:
    found = intervals.of_constant(x) if isinstance(x, Constant) else known.get(x) or intervals.widest(x.dtype)
    assert found is not None
    return found


class _Widener:
    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.exact: dict[Scalar, Compute] = {}  # the narrow operations that never wrap
        self.ranges: dict[Scalar, Range] = {}  # of their results
        self.wide: dict[Scalar, Scalar] = {}

    def run(self, loop: Loop) -> Loop:
        for s in loop.body:
            if isinstance(s, Compute) and all(map(_is_narrow, s.args)):
                if s.primitive is convert and s.result.dtype == FLOAT32 and s.args[0] in self.exact:
                    s = s._replace(args=(self.widened(s.args[0]),))
                elif _is_narrow(s.result):
                    self.note(s)
            self.body.append(s)
        return loop._replace(body=without_unused(tuple(self.body))) if self.wide else loop

    def note(self, s: Compute) -> None:
        operands = [_range_of(x, self.ranges) for x in s.args]
        if result := intervals.unwrapped(s.primitive.name, s.result.dtype, operands):
            self.exact[s.result], self.ranges[s.result] = s, result

    def widened(self, x: Scalar) -> Scalar:
        """`x` as an int32."""
        if isinstance(x, Constant):
            return Constant(x.array, INT32)
        if x not in self.wide:
            s = self.exact.get(x)
            if s and s.primitive is convert:
                return self.widened(s.args[0])
            primitive, args = (s.primitive, tuple(map(self.widened, s.args))) if s else (convert, (x,))
            self.wide[x] = result = Temp(INT32)
            self.body.append(Compute(result, primitive, args))
        return self.wide[x]
