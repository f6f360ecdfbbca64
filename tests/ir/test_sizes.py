"""Size polynomials agree with integer arithmetic, and never guess."""

import itertools
import operator
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusetrace.ir.layout import flat_index, split_index
from fusetrace.ir.sizes import (
    Symbol,
    UndecidableError,
    bounds_of,
    maximum,
    minimum,
    proved_negative,
    stride_of,
    substitute,
)

N, M = Symbol("n", 0, 20), Symbol("m", 1, 7)
divisors = st.one_of(st.integers(1, 9), st.just(M))
expressions = st.recursive(
    st.one_of(st.integers(-9, 9), st.sampled_from([N, M])),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul, minimum]), inner, inner),
        st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, divisors),
    ),
    max_leaves=8,
)


def evaluate(expression, values):
    if isinstance(expression, tuple):
        return expression[0](*[evaluate(part, values) for part in expression[1:]])
    return values.get(expression, expression)


@given(expressions, st.integers(0, 20), st.integers(1, 7))
def test_simplified_forms_keep_their_value_and_bounds(expression, n, m):
    size, value = evaluate(expression, {N: N.size, M: M.size}), evaluate(expression, {N: n, M: m})
    assert substitute(size, {N: n, M: m}) == value
    assert bounds_of(size)[0] <= value <= bounds_of(size)[1]


def test_an_order_is_proved_or_refused():
    assert N.size < 21
    assert not N.size + 1 <= 0
    with pytest.raises(UndecidableError):
        _ = N.size < 5


def test_splitting_an_index_and_joining_it_is_free():
    i = Symbol("i", 0, 59).size
    assert flat_index(split_index(i, (3, 4, 5)), (3, 4, 5)) == i


def test_a_minimum_of_multiples_leaves_no_remainder():
    block = minimum(16, 1020 - 16 * Symbol("i", limit=64).size)
    assert block % 4 == 0
    assert block % 8 != 0
    assert (block + 2) % 4 != 0


def test_strides():
    assert stride_of(3 * N.size * M.size + 2, N) == 3 * M.size
    assert stride_of(N.size // 2, N) is None


def test_the_text_of_a_size_is_the_python_that_computes_it():
    a, c = Symbol("a"), Symbol("c", 1)
    x, y = a.size, c.size
    assert str(x // (256 * y)) == "(a // (256*c))"
    divisors = [3, y, 256 * y, y * y, y + 1, 2 * (y // 2 + 1), minimum(y, 3) * y, y * (x % 2 + 1)]
    dividends = [x, -x, 7 * x, x * x, 5 - x, -(x // 3), 11, -11]
    for size in [f(p, q) for f in (operator.floordiv, operator.mod) for p in dividends for q in divisors]:
        for whole in (size, -size, 1 - 11 * size * y):
            assert eval(str(whole), {"a": 2003, "c": 5}) == substitute(whole, {a: 2003, c: 5})


def index(name, limit):
    return Symbol(name, limit=limit).size


def test_bounds_know_the_limits_of_loop_indices():
    n = Symbol("n").size
    i = index("i", n)
    k = index("k", i)
    assert (k < i, k < n, i - k >= 1, n - k >= 2, i <= k) == (True, True, True, True, False)
    assert (minimum(k, i), maximum(k, i), bounds_of(i - k)[0]) == (k, i, 1)
    assert ((i * n + k) // n, (i * n + k) % n) == (i, k)
    assert i * n + k < n * n
    assert (k // 2 < i, minimum(k, 3) < n) == (True, True)
    assert [proved_negative(gap) for gap in (k + 1 - i, i - k - 2, k - 5, index("j", n) - i)] == [None] * 4


def test_limits_may_be_affine_halved_or_clipped():
    n, width = Symbol("n").size, Symbol("width").size
    i = index("i", n)
    j = i + 1 + index("step", n - i - 1)  # range(i + 1, n)
    assert (i < j, j < n, index("k", 2 * i + 3) <= 2 * n) == (True, True, True)
    assert 2 * index("k", i // 2) + 1 < i
    assert (minimum(j, n), maximum(i, j)) == (j, j)
    few = Symbol("few", 0, 9).size
    assert index("k", 9 - few) + index("j", few) < 8
    band = index("k", minimum(i, width))
    assert (band < i, band < width, band < n) == (True, True, True)
    assert 4 * index("tile", (n + 3) // 4) < n


def random_size(r, leaves, depth):
    """A size, and a function that computes it with plain ints from the values of `leaves`."""
    if not depth:
        factors, constant = [r.choice([-2, -1, 0, 0, 1, 1, 2]) for _ in leaves], r.randint(-2, 3)

        def affine(values):
            return sum(map(operator.mul, factors, values)) + constant

        return affine(leaves), affine
    (a, f), (b, g) = random_size(r, leaves, depth - 1), random_size(r, leaves, r.randrange(depth))
    if r.random() < 0.3:
        divide, divisor = r.choice([operator.floordiv, operator.mod]), r.randint(2, 4)
        return divide(a, divisor), lambda values: divide(f(values), divisor)
    symbolic, plain = r.choice([(minimum, min), (maximum, max), (operator.sub,) * 2, (operator.mul,) * 2])
    return symbolic(a, b), lambda values: plain(f(values), g(values))


def test_nothing_false_is_proved_in_random_loop_nests():
    relational = 0
    for seed in range(150):
        r = random.Random(seed)
        symbols = [Symbol("n"), Symbol("m", 1, 3)]
        points = list(itertools.product(range(6), range(1, 4)))
        for name in "ijk":
            limit, plain = random_size(r, [s.size for s in symbols], r.choice([0, 0, 1]))
            points = [(*point, x) for point in points for x in range(plain(point))]
            points = r.sample(points, min(len(points), 200))
            symbols.append(Symbol(name, limit=limit))
        if not points:
            continue
        leaves = [s.size for s in symbols]
        loose = {s: Symbol(s.name, *s.bounds).size for s in symbols}  # the same intervals, with no relations
        for _ in range(8):
            size, plain = random_size(r, leaves, r.choice([0, 0, 1, 2]))
            values, (low, high) = list(map(plain, points)), bounds_of(size)
            assert low <= min(values) <= max(values) <= high, (seed, size)
            assert substitute(size, dict(zip(symbols, points[0]))) == values[0], (seed, size)
            # The claims that are only just false must not be proved.
            assert proved_negative(size - max(values)) is not True, (seed, size)
            assert proved_negative(size - min(values) - 1) is not False, (seed, size)
            gap = size - max(values) - 1
            relational += bool(proved_negative(gap) and not proved_negative(substitute(gap, loose)))
    assert relational > 30  # else the cases say little about limits
