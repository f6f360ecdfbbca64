"""Errors that only show when the program runs."""

from collections.abc import Sequence

from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import COUNTERPARTS, Source
from fusetrace.ir.exceptions import MOST_DETAILS, Recipe, builtin_named
from fusetrace.ir.graph import Constant, Flags, Op, Operand, Operands, Params, Primitive
from fusetrace.ir.ops import elementwise, movement, reduction
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import BOOL, INT64, Array, ArrayType

_ERRORS = {builtin.__name__: ours for builtin, ours in COUNTERPARTS.items()}


class FailureParams(Params):
    """The parameters of `checked`."""

    error: str
    message: str


class CheckParams(FailureParams):
    """The parameters of `check`."""

    raises: Recipe | None = None  # for the user's own `raise`; `error` and `message` then serve only C libraries
    commits: tuple[int, ...] = ()  # the positions of the written ones among the program's parameters


def commits_of(op: Op) -> dict[int, Operand]:
    """What a check leaves in each of the program's written parameters if it fails."""
    positions = CheckParams.of(op).commits
    return dict(zip(positions, op.operands[len(op.operands) - len(positions) :]))


class Check(Primitive):
    """Unless `ok`, raise the built-in named `error`, or the exception that `raises` describes.

    The next operands are the details, which the failure reports. The `{}` in `message` stands for the first.

    The last ones are what the arguments at the positions `commits` hold at this point. A failure stores them there
    first, so that the caller sees the writes that Python would have made by then, and no others.
    """

    params_type = CheckParams
    single_result = False

    def infer(
        self,
        ok: Operand,
        *rest: Operand,
        error: str,
        message: str,
        raises: Recipe | None = None,
        commits: tuple[int, ...] = (),
    ) -> list[ArrayType]:
        details = rest[: len(rest) - len(commits)]
        self.require(ok.type == (BOOL, ()) and all(x.type == (INT64, ()) for x in details), "takes a bool and int64s")
        self.require(max(raises.details if raises else 0, 1) <= len(details) <= MOST_DETAILS, "wrong number of details")
        self.require(error in _ERRORS or raises is not None, "unknown error")
        return []

    def evaluate(self, ok: Array, *rest: Array, commits: tuple[int, ...] = (), **params: object) -> list[Array]:
        if not ok:
            raise failure(self._params(params), list(map(int, rest[: len(rest) - len(commits)])), None)
        return []

    def simplify(self, b: Builder, ok: Operand, *details: Operand, **params: object) -> list[Operand] | None:
        return [] if isinstance(ok, Constant) and ok.array else None

    def batch(self, b: Builder, size: Size, xs: Operands, batched: Flags, **params: object) -> tuple[Operands, Flags]:
        """One check for all lanes. It reports the details of the first that fails, as a Python loop would."""
        ok = movement.with_batch(b, size, xs[0], batched[0])
        details = list(xs[1:])
        if any(batched[1:]):
            lanes, largest = b.emit(movement.iota, size=size), Constant(reduction.identity("minimum", INT64))
            first = reduction.least(b, b.emit(elementwise.select, ok, largest, lanes))
            is_first = b.emit(elementwise.equal, lanes, movement.broadcast_to(b, first, lanes.shape))
            details = [
                reduction.least(b, b.emit(elementwise.select, is_first, x, largest)) if flag else x
                for x, flag in zip(details, batched[1:])
            ]
        return b.apply(self, [reduction.least(b, ok), *details], self._params(params)), []

    def has_effect(self, params: CheckParams) -> bool:
        return True

    def _params(self, fields: dict[str, object]) -> CheckParams:
        return CheckParams(**fields)  # type: ignore[arg-type]


class Checked(Primitive):
    """`x`, whose use raises as `check` does unless all of `ok` holds. If nothing uses it, it raises nothing."""

    params_type = FailureParams
    is_transient = True

    def infer(self, x: Operand, ok: Operand, error: str, message: str) -> ArrayType:
        self.require(x.dtype == INT64 and ok.type == (BOOL, x.shape), "takes int64s, and a bool for each")
        self.require(error in _ERRORS, "unknown error")
        return x.type

    def evaluate(self, x: Array, ok: Array, error: str, message: str) -> Array:
        if not ok.all():
            raise failure(CheckParams(error=error, message=message), [0], None)
        return x

    def batch(self, b: Builder, size: Size, xs: Operands, batched: Flags, **params: str) -> Operand:
        x, ok = (movement.with_batch(b, size, x, flag) for x, flag in zip(xs, batched))
        return b.emit(self, x, ok, **params)

    def expand(self, b: Builder, operands: Operands, params: FailureParams) -> Operands:
        x, ok = operands
        b.apply(
            check, [reduction.least(b, ok), Constant(0, INT64)], CheckParams(error=params.error, message=params.message)
        )
        return [x]


def failure(params: CheckParams, details: Sequence[int], source: Source | None) -> BaseException:
    """The error of a check that failed."""
    if params.raises:
        return params.raises.make(details, source)
    return _ERRORS[params.error](params.message.replace("{}", str(details[0])), source)


def named_failure(error: str, message: str, source: Source | None) -> BaseException:
    """The error of a check of which only the name of the class and the message are left, as in a C library."""
    if error in _ERRORS:
        return _ERRORS[error](message, source)
    return Recipe(builtin_named(error), (message,)).make([], source)


check = Check("check")
checked = Checked("checked")
