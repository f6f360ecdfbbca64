"""How each function of `ir/foreign/linalg.py` is made of steps. As in NumPy, those work in double precision."""

import functools
from collections.abc import Callable

import numpy as np

from fusetrace.codegen.legalize.expansion import Expansion
from fusetrace.codegen.legalize.linalg.steps import Steps
from fusetrace.codegen.legalize.linalg.written_out import LARGEST, WrittenOut
from fusetrace.codegen.target import Target
from fusetrace.ir.builder import Builder
from fusetrace.ir.foreign.linalg import TRIANGULAR, LinalgParams
from fusetrace.ir.foreign.matrices import Matrix
from fusetrace.ir.graph import Constant, Graph, Op, Operand, Operands
from fusetrace.ir.ops import checks, elementwise, movement, reduction
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.ops.elementwise import Term, cast
from fusetrace.ir.ops.movement import TransposeParams
from fusetrace.ir.sizes import bounds_of, proved_negative
from fusetrace.ir.types import COMPLEX128, FLOAT64, INT64, dtype_kind

_MOST_ON_GPU = 32  # rows or columns, since one thread does the whole of a matrix
_SOLVES = ("solve", "solve_or_nan")  # which look at where their matrix comes from, and so are not among `_RECIPES`


def expand_linalg(graph: Graph, target: Target) -> Graph:
    """`graph`, without those `linalg` operations that `target` has a recipe for."""
    return _Expander(target).run(graph)


class _Expander(Expansion):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.known: dict[Operand, _Recipes] = {}  # by their matrices
        self.origins: dict[Operand, str] = {}  # the function that each result is of

    def takes(self, op: Op) -> bool:
        if not (isinstance(op.params, LinalgParams) and op.params.name in (*_SOLVES, *_RECIPES)):
            return False
        if op.params.name in ("eig", "eigvals", "svd_of_numpy") and not self.target.has_numpy:
            return False
        return not self.target.is_gpu or all(bounds_of(side)[1] <= _MOST_ON_GPU for side in op.operands[0].shape[-2:])

    def expand(self, op: Op, operands: Operands) -> Operands:
        params, (a, *others) = LinalgParams.of(op), operands
        if params.size == 0:
            return _of_nothing(self, op)
        name = params.name
        if name in _SOLVES:
            results = self._solve(a, _widened(self, others[0]), params, raises=name == "solve")
        else:
            results = _RECIPES[name](self._recipes(a, params), *[_widened(self, x) for x in others])
        results = [cast(self, x, old.dtype) for x, old in zip(results, op.results, strict=True)]
        self.origins |= dict.fromkeys(results, name)
        return results

    def _recipes(self, a: Operand, params: LinalgParams) -> "_Recipes":
        if a not in self.known:
            is_tiny = all(isinstance(side, int) and side <= LARGEST[dtype_kind(a.dtype)] for side in a.shape[-2:])
            wide = _widened(self, a)
            self.known[a] = _Recipes((WrittenOut if is_tiny else Steps)(self, wide, params.size, self.target), wide)
        return self.known[a]

    def _solve(self, a: Operand, sides: Operand, params: LinalgParams, raises: bool) -> Operands:
        """A transpose, as in a derivative, shares the factors of its original. A Cholesky factor needs none."""
        rank, op = len(a.shape), self.made_by(a, movement.transpose)
        is_transposed = op is not None and TransposeParams.of(op).axes == (*range(rank - 2), rank - 1, rank - 2)
        original = op.operands[0] if op and is_transposed else a
        recipes = self._recipes(original, params)
        if self.origins.get(original) == "cholesky":
            triangle = recipes.steps.transposed(recipes.a) if is_transposed else recipes.a
            return [recipes.steps.substitute(triangle, sides, is_lower=not is_transposed)]
        return recipes.solve(sides, raises, is_transposed)


def _widened(b: Builder, x: Operand) -> Operand:
    return cast(b, x, {"f": FLOAT64, "c": COMPLEX128}.get(dtype_kind(x.dtype), x.dtype))


def _of_nothing(b: Builder, op: Op) -> Operands:
    """With an empty matrix, a determinant is 1 and a complete basis is the identity."""
    name = LinalgParams.of(op).name
    results = [movement.full(b, x.type, name in ("det", "slogdet") and n == 0) for n, x in enumerate(op.results)]
    is_basis = name in ("qr_complete", "svd_full")
    rank = len(op.operands[0].shape)
    return [Matrix(b, x).filled(1).on_diagonal().value if is_basis and len(x.shape) == rank else x for x in results]


class _Recipes:
    """The functions of the matrices `a`."""

    def __init__(self, steps: Steps, a: Operand) -> None:
        self.steps, self.b, self.a = steps, steps.b, a
        self.factors: Operands = ()

    def lu(self) -> Operands:
        self.factors = self.factors or self.steps.factor_lu(self.a)
        return self.factors

    def _raise_if(self, has_failed: Term, message: str) -> None:
        axes = tuple(range(len(has_failed.value.shape)))
        ok = self.b.emit(reduction.reduce, has_failed.invert().value, combine="minimum", axes=axes)
        self.b.apply(checks.check, [ok, Constant(0, INT64)], CheckParams(error="LinAlgError", message=message))

    def _unless_singular(self, x: Operand, is_singular: Term, raises: bool) -> Operands:
        if raises:
            self._raise_if(is_singular, "Singular matrix")
            return [x]
        return [Term(self.b, x).unless(Term(self.b, movement.spread(self.b, is_singular.value, x.shape)), np.nan).value]

    def solve(self, x: Operand, raises: bool, is_transposed: bool = False) -> Operands:
        steps, (lu, swaps) = self.steps, self.lu()
        if is_transposed:
            x = self._after_upper(steps.substitute(steps.transposed(lu), x, is_lower=True))
        else:
            x = steps.substitute(lu, steps.substitute(lu, steps.swap_rows(x, swaps), True, is_unit=True), False)
        return self._unless_singular(x, steps.has_zero_pivot(lu), raises)

    def _after_upper(self, x: Operand) -> Operand:
        """The rest of a solve with the transpose."""
        steps, (lu, swaps) = self.steps, self.lu()
        return steps.swap_rows(steps.substitute(steps.transposed(lu), x, False, is_unit=True), swaps, is_inverse=True)

    def inv(self, raises: bool) -> Operands:
        return self.solve(Matrix(self.b, self.a).filled(1).on_diagonal().value, raises)

    def det_gradient(self) -> Operands:
        steps, (lu, swaps) = self.steps, self.lu()
        cofactors = self._after_upper(steps.transposed(steps.adjugate_of_upper(lu)))
        signs = movement.spread(self.b, steps.parity(swaps).value, cofactors.shape)
        return [self.b.emit(elementwise.multiply, signs, cofactors)]

    def cholesky(self) -> Operands:
        lower = self.steps.factor_cholesky(self.a)
        self._raise_if(self.steps.has_zero_pivot(lower), "Matrix is not positive definite")
        return [lower]

    def solve_banded(self, x: Operand, raises: bool) -> Operands:
        x, pivots = self.steps.solve_banded(self.a, x)
        zeros, axis = Term(self.b, pivots).equal(0).value, len(self.steps.lead)
        is_singular = self.b.emit(reduction.reduce, zeros, combine="maximum", axes=(axis,))
        return self._unless_singular(x, Term(self.b, is_singular), raises)

    def _converged(self, flagged: Operands, what: str) -> Operands:
        self._raise_if(Term(self.b, flagged[0]).equal(0), f"{what} did not converge")
        return flagged[1:]

    def eigh(self, has_vectors: bool = True, is_upper: bool = False) -> Operands:
        steps = self.steps
        if not steps.prefers_lapack:
            flagged = steps.eigh(self.a, has_vectors, from_end=is_upper)
        else:
            name = "eigh_up" if is_upper else "eigh_lo" if has_vectors else "eigvalsh_lo"
            results = [steps.stack_of(steps.size, dtype=FLOAT64), self.a.type][: 1 + has_vectors]
            flagged = steps.lapack(name, Matrix(self.b, self.a).H.value if is_upper else self.a, results)
        return self._converged(flagged, "Eigenvalues")[: 1 + has_vectors]

    def eig(self, name: str) -> Operands:
        steps, size = self.steps, self.steps.size
        results = [steps.stack_of(size, dtype=COMPLEX128), steps.stack_of(size, size, dtype=COMPLEX128)]
        return self._converged(steps.lapack(name, self.a, results[: 1 + (name == "eig")]), "Eigenvalues")

    def svd(self, name: str, by_lapack: bool = False) -> Operands:
        """`name` is that of NumPy's loop: "svd" for the values, "svd_s" with vectors, and "svd_f" with all."""
        steps, k, (rows, columns) = self.steps, self.steps.size, self.steps.sides
        if by_lapack or steps.prefers_lapack:
            sides = (rows, columns) if name == "svd_f" else (k, k)
            bases = steps.stack_of(rows, sides[0]), steps.stack_of(sides[1], columns)
            values = steps.stack_of(k, dtype=FLOAT64)
            results = [values] if name == "svd" else [bases[0], values, bases[1]]
            return self._converged(steps.lapack(name, self.a, results), "SVD")
        is_wide = columns != k
        tall = Matrix(self.b, self.a).H if is_wide else Matrix(self.b, self.a)
        count = {"svd": 0, "svd_s": k, "svd_f": tall.rows}[name]
        # From these proportions on, LAPACK factors the triangle of a QR, which decides the signs.
        least_rows = k * 17 // 9 if tall.is_complex else k * 11 // 6
        if count == 0 or proved_negative(least_rows - tall.rows - 1) is not True:
            left, s, right = self._converged(steps.svd(tall.value, count, is_wide), "SVD")
            u = Matrix(self.b, left).T
        else:
            q, r = (Matrix(self.b, x) for x in steps.factor_qr(tall.value, count))
            square = r.T.first_columns(k).T
            left, s, right = self._converged(steps.svd((square.H if is_wide else square).value, k, False), "SVD")
            left, right = (right, left) if is_wide else (left, right)
            u = q.first_columns(k) @ Matrix(self.b, left).T
            u = u if count == k else u.beside(q.later_columns(k))
        v = Matrix(self.b, right).T
        return [s] if count == 0 else [v.value, s, u.H.value] if is_wide else [u.value, s, v.H.value]

    def _pseudo_inverse(self, cutoff: Operand) -> tuple[Matrix, Matrix]:
        """As two factors, since their product would lose the fit of an ill-conditioned matrix."""
        b, stacked = self.b, len(self.steps.lead)
        u, s, vh, cut = (Matrix.of(b, x, stacked) for x in (*self.svd("svd_s"), cutoff))
        least = movement.broadcast_to(b, s.first_columns(1).times(cut).value, s.value.shape)
        weights = b.emit(
            elementwise.select, b.emit(elementwise.less, least, s.value), s.reciprocal().value, Constant(0.0)
        )
        return vh.H.times(Matrix(b, weights)), u.H

    def pinv(self, cutoff: Operand) -> Operands:
        first, second = self._pseudo_inverse(cutoff)
        return [(first @ second).value]

    def lstsq(self, x: Operand, cutoff: Operand) -> Operands:
        first, second = self._pseudo_inverse(cutoff)
        return [(first @ (second @ Matrix(self.b, x))).value]


def _substitute(recipes: _Recipes, x: Operand, is_lower: bool, is_unit: bool) -> Operands:
    return [recipes.steps.substitute(recipes.a, x, is_lower, is_unit)]


_RECIPES: dict[str, Callable[..., Operands]] = {
    **{name: functools.partial(_substitute, is_lower=x[0], is_unit=x[1]) for name, x in TRIANGULAR.items()},
    "solve_banded": lambda r, x: r.solve_banded(x, raises=True),
    "solve_banded_or_nan": lambda r, x: r.solve_banded(x, raises=False),
    "inv": lambda r: r.inv(raises=True),
    "inv_or_nan": lambda r: r.inv(raises=False),
    "lu": _Recipes.lu,
    "swap_rows": lambda r, swaps: [r.steps.swap_rows(r.a, swaps)],
    "unswap_rows": lambda r, swaps: [r.steps.swap_rows(r.a, swaps, is_inverse=True)],
    "det": lambda r: [r.steps.determinant(*r.lu()).value],
    "det_gradient": _Recipes.det_gradient,
    "slogdet": lambda r: [x.value for x in r.steps.sign_and_logarithm(*r.lu())],
    "cholesky": _Recipes.cholesky,
    "qr": lambda r: r.steps.factor_qr(r.a, r.steps.size),
    "qr_complete": lambda r: r.steps.factor_qr(r.a, r.steps.sides[0]),
    "eigh": _Recipes.eigh,
    "eigh_upper": lambda r: r.eigh(is_upper=True),
    "eigvalsh": lambda r: r.eigh(has_vectors=False),
    "eig": lambda r: r.eig("eig"),
    "eigvals": lambda r: r.eig("eigvals"),
    "svd": lambda r: r.svd("svd_s"),
    "svd_of_numpy": lambda r: r.svd("svd_s", by_lapack=True),
    "svd_full": lambda r: r.svd("svd_f"),
    "svdvals": lambda r: r.svd("svd"),
    "pinv": _Recipes.pinv,
    "lstsq": _Recipes.lstsq,
}
