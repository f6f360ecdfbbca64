"""The derivatives of SciPy's special functions: for each operand, a function of the operands and then the result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

from fusetrace.ir.graph import Constant
from fusetrace.ir.ops import movement
from fusetrace.ir.ops.elementwise import Partial, Term, cast
from fusetrace.ir.types import FLOAT64, INT64, float_limits

# These have loops for complex numbers, on which they are not analytic, or have slopes that SciPy has no loops for.
ONLY_REAL = frozenset(["psi", "log_ndtr", "erfcx", "rgamma", "ive", "jve", "yve"])
_ROOT_PI, _LOG_ROOT_TAU = math.sqrt(math.pi), 0.5 * math.log(math.tau)
_STENCIL = (3 / 4, -3 / 20, 1 / 60)  # the central difference of sixth order


class Call(Protocol):
    """Applies the ufunc of this name."""

    def __call__(self, name: str, *args: Term | float, output: int = 0) -> Term: ...


def slopes_of(name: str, output: int, call: Call) -> Sequence[Partial]:
    """Those of one output of a ufunc. None, or an end of the list, stands for one that is not known."""
    return _table(call).get(f"{name}.{output}" if output else name, ())


def _like(x: Term, model: Term) -> Term:
    return Term(x.b, cast(x.b, x.value, model.value.dtype))


def _hazard(x: Term, call: Call) -> Term:
    """The normal density over its integral, in a form in which nothing cancels or underflows far to the left."""
    # Further right it is all but 0, and `erfcx` or its slope would overflow.
    end = math.sqrt(2 * math.log(float_limits(x.value.dtype).max)) - 0.7
    return math.sqrt(2 / math.pi) / call("erfcx", x.minimum(end) * -math.sqrt(0.5))


def _erfcx_slope(x: Term, y: Term) -> Term:
    """The two terms of the usual formula cancel for a large `x`, where an asymptotic series takes over."""
    is_near = x.less(30)
    small = 0.5 / (x * x).unless(is_near, 1)
    series = functools.reduce(lambda rest, k: 1 - small * rest * k, (13, 11, 9, 7, 5), 1 - small * 15)
    return ((1 - small * series * 3) * small * (-2 / _ROOT_PI)).unless(is_near, x * y * 2 - 2 / _ROOT_PI)


def _by_shape(lower: Callable[[Term], Term], upper: Callable[[Term], Term], a: Term, is_wide: bool = False) -> Term:
    """The slope of a distribution function by a shape parameter `a`, for which there is no closed form.

    The logarithm of the smaller tail is so smooth in `a` that a central difference of it has about ten digits. It
    changes over about `sqrt(a)`, or if it `is_wide`, over `a`.
    """
    step = ((a if is_wide else a.minimum(a.sqrt())) * 2.0**-7).stop_gradient()
    below = lower(a)
    is_lower = below.less(0.5)
    tail = upper(a).unless(is_lower, below)

    def log_tail(offset: int) -> Term:
        moved = a + step * offset
        return upper(moved).unless(is_lower, lower(moved)).log()

    terms = [(log_tail(k) - log_tail(-k)) * weight for k, weight in enumerate(_STENCIL, 1)]
    slope = (tail * sum(terms[1:], terms[0]).divide(step)).unless(tail.less(1e-290), 0)
    return (-slope).unless(is_lower, slope)


def _in_float64(slope: Callable[..., Term]) -> Callable[..., Term]:
    return lambda *terms: slope(*[Term(x.b, cast(x.b, x.value, FLOAT64)) for x in terms])


def _table(f: Call) -> dict[str, Sequence[Partial]]:
    def psi(x: Term) -> Term:
        return f("psi", x)

    def gamma_density(a: Term, x: Term) -> Term:
        return (f("xlogy", a - 1, x) - x - f("gammaln", a)).exp()

    def beta_density(a: Term, b: Term, x: Term) -> Term:
        return (f("xlogy", a - 1, x) + f("xlog1py", b - 1, -x) - f("betaln", a, b)).exp()

    def rgamma(x: Term, y: Term) -> Term:
        """By reflection on the left, where the function has zeros and `psi` poles."""
        is_left = x.less(0.5)
        left, right = x.unless(is_left.invert(), 0), x.unless(is_left, 1)
        mirrored = f("gamma", 1 - left) * (
            (left * math.pi).cos() - psi(1 - left) * (left * math.pi).sin() * (1 / math.pi)
        )
        return (-y * psi(right)).unless(is_left, mirrored)

    def neighbours(name: str, below: float, above: float, own: Callable[[Term], Term] | None = None) -> list[Partial]:
        """A Bessel function's slope from the orders on either side. `own` is the factor that a scaling adds."""

        def slope(v: Term, x: Term, y: Term) -> Term:
            plain = f(name, v - 1, x) * below + f(name, v + 1, x) * above
            return plain + y * own(x) if own else plain

        return [None, slope]

    def of_order(name: str, order: int) -> list[Partial]:
        general = bessel[name][1]
        assert general
        return [lambda x, y: general(Term(x.b, movement.full(x.b, x.value.type, order)), x, y)]

    def spherical(name: str, n: Term, x: Term, y: Term) -> Term:
        return f(name, Term(n.b, cast(n.b, n.value, INT64)), x)

    def negated(slopes: Sequence[Callable[..., Term]]) -> list[Callable[..., Term]]:
        return [functools.partial(lambda slope, *terms: -slope(*terms), slope) for slope in slopes]

    def inverted(slopes: Sequence[Callable[..., Term]]) -> list[Partial]:
        """Of the inverse in the last operand, by implicit differentiation."""

        def slope(n: int, *terms: Term) -> Term:
            *shapes, probability, x = terms
            by_x = slopes[-1](*shapes, x, probability)
            return 1 / by_x if n == len(shapes) else -slopes[n](*shapes, x, probability).divide(by_x)

        return [functools.partial(slope, n) for n in range(len(slopes))]

    incomplete_gamma: list[Callable[..., Term]] = [
        _in_float64(lambda a, x, y: _by_shape(lambda a: f("gammainc", a, x), lambda a: f("gammaincc", a, x), a)),
        lambda a, x, y: gamma_density(a, x),
    ]
    incomplete_beta: list[Callable[..., Term]] = [
        _in_float64(lambda a, b, x, y: _by_shape(lambda a: f("betainc", a, b, x), lambda a: f("betaincc", a, b, x), a)),
        _in_float64(lambda a, b, x, y: _by_shape(lambda b: f("betainc", a, b, x), lambda b: f("betaincc", a, b, x), b)),
        lambda a, b, x, y: beta_density(a, b, x),
    ]
    student: list[Callable[..., Term]] = [
        _in_float64(
            lambda df, t, y: _by_shape(lambda df: f("stdtr", df, t), lambda df: f("stdtr", df, -t), df, is_wide=True)
        ),
        lambda df, t, y: (((t * t).divide(df).log1p() * (df + 1) + df.log()) * -0.5 - f("betaln", df * 0.5, 0.5)).exp(),
    ]
    bessel = {
        **{name: neighbours(name, 0.5, -0.5) for name in ("jv", "yv", "hankel1", "hankel2", "jve", "yve")},
        "iv": neighbours("iv", 0.5, 0.5),
        "kv": neighbours("kv", -0.5, -0.5),
        "ive": neighbours("ive", 0.5, 0.5, lambda x: -x.sign()),
        "kve": neighbours("kve", -0.5, -0.5, lambda x: x * 0 + 1),
    }
    fixed_orders = {"j": "jv", "y": "yv", "i": "iv", "k": "kv", "ie": "ive", "ke": "kve"}
    return {
        "gamma": [lambda x, y: y * psi(x)],
        "gammaln": [lambda x, y: psi(x)],
        "loggamma": [lambda x, y: psi(x)],
        "gammasgn": [lambda x, y: y * 0],
        "rgamma": [rgamma],
        "psi": [lambda x, y: f("_zeta", 2, x)],
        "_zeta": [None, lambda s, x, y: -s * f("_zeta", s + 1, x)],
        "poch": [lambda z, m, y: y * (psi(z + m) - psi(z)), lambda z, m, y: y * psi(z + m)],
        "binom": [lambda n, k, y: y * (psi(n + 1) - psi(n - k + 1)), lambda n, k, y: y * (psi(n - k + 1) - psi(k + 1))],
        "gammainc": incomplete_gamma,
        "gammaincc": negated(incomplete_gamma),
        "gammaincinv": inverted(incomplete_gamma),
        "gammainccinv": inverted(negated(incomplete_gamma)),
        "beta": [lambda a, b, y: y * (psi(a) - psi(a + b)), lambda a, b, y: y * (psi(b) - psi(a + b))],
        "betaln": [lambda a, b, y: psi(a) - psi(a + b), lambda a, b, y: psi(b) - psi(a + b)],
        "betainc": incomplete_beta,
        "betaincc": negated(incomplete_beta),
        "betaincinv": inverted(incomplete_beta),
        "betainccinv": inverted(negated(incomplete_beta)),
        "stdtr": student,
        "stdtrit": inverted(student),
        "erf": [lambda x, y: (-x * x).exp() * (2 / _ROOT_PI)],
        "erfc": [lambda x, y: (-x * x).exp() * (-2 / _ROOT_PI)],
        "erfcx": [_erfcx_slope],
        "erfi": [lambda x, y: (x * x).exp() * (2 / _ROOT_PI)],
        "erfinv": [lambda x, y: (y * y).exp() * (_ROOT_PI / 2)],
        "erfcinv": [lambda x, y: (y * y).exp() * (-_ROOT_PI / 2)],
        "dawsn": [lambda x, y: 1 - x * y * 2],
        "wofz": [lambda z, y: z * y * -2 + Term(z.b, Constant(2j / _ROOT_PI, z.value.dtype))],
        "ndtr": [lambda x, y: (x * x * -0.5 - _LOG_ROOT_TAU).exp()],
        "log_ndtr": [lambda x, _: _hazard(x, f)],
        "ndtri": [lambda p, x: (x * x * 0.5 + _LOG_ROOT_TAU).exp()],
        "ndtri_exp": [lambda _, x: 1 / _hazard(x, f)],
        "owens_t": [
            lambda h, a, y: (h * h * -0.5 - _LOG_ROOT_TAU).exp() * f("erf", a * h * math.sqrt(0.5)) * -0.5,
            lambda h, a, y: (h * h * (a * a + 1) * -0.5).exp().divide((a * a + 1) * math.tau),
        ],
        **bessel,
        "yn": bessel["yv"],
        "kn": bessel["kv"],
        **{f"{kind[0]}{n}{kind[1:]}": of_order(name, n) for kind, name in fixed_orders.items() for n in (0, 1)},
        **{
            f"_spherical_{kind}": [None, functools.partial(spherical, f"_spherical_{kind}_d")]
            for kind in ("jn", "yn", "in")
        },
        "airy": [lambda x, y: f("airy", x, output=1)],
        "airy.1": [lambda x, y: x * f("airy", x)],
        "airy.2": [lambda x, y: f("airy", x, output=3)],
        "airy.3": [lambda x, y: x * f("airy", x, output=2)],
        "xlogy": [lambda x, y, z: y.log(), lambda x, y, z: x.scale(1 / y)],
        "xlog1py": [lambda x, y, z: y.log1p(), lambda x, y, z: x.scale(1 / (y + 1))],
        "exp1": [lambda x, y: -(-x).exp().divide(x)],
        "expi": [lambda x, y: x.exp().divide(x)],
        "sici": [lambda x, y: x.sin().divide(x.unless(x.equal(0), 1)).unless(x.equal(0), 1)],
        "sici.1": [lambda x, y: x.cos().divide(x)],
        "fresnel": [lambda x, y: (x * x * (math.pi / 2)).sin()],
        "fresnel.1": [lambda x, y: (x * x * (math.pi / 2)).cos()],
        "hyp1f1": [None, None, lambda a, b, x, y: f("hyp1f1", a + 1, b + 1, x) * _like(a.divide(b), y)],
        "hyp2f1": [
            None,
            None,
            None,
            lambda a, b, c, x, y: f("hyp2f1", a + 1, b + 1, c + 1, x) * _like((a * b).divide(c), y),
        ],
        "_lambertw": [lambda z, k, tolerance, w: 1 / (z + w.exp())],
        "expm1": [lambda x, y: x.exp()],
        "log1p": [lambda x, y: 1 / (x + 1)],
        "cbrt": [lambda x, y: (1 / 3) / (y * y)],
        "exp2": [lambda x, y: y * math.log(2)],
        "exp10": [lambda x, y: y * math.log(10)],
    }
