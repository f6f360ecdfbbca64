"""Seeded random programs with Python's control flow, and their comparison with plain Python.

    python tests/helpers/random_control_flow.py FIRST_SEED SECONDS        prints each program that disagrees

A program has nested loops, branches, early exits, aliases, swaps, appends, ints near 64 bits and loops of no steps. Its
floats stay small and its steps contract, so that a last-place difference never decides a branch.
"""

import collections
import copy
import linecache
import random
import sys
import time
import traceback
import warnings

import numpy as np

import fusetrace as ft

SIZE = 6
_START = """\
def program(a, b, m, k, n):
    s, t, p, q = {start}, a[0], 1, 0
    u, v, w = a, b, a * 0.5
    log, rows, state = [0.5], [w.copy()], {{"x": 0.25, "c": 0}}
"""
_RESULT = "return s, t, p, q, u, v, w, np.array(log), np.array(rows), state['x'], state['c']"


class Writer:
    """Writes one program. A `smooth` one has no statement that raises or that needs large ints."""

    def __init__(self, seed, smooth=False):
        self.random, self.smooth = random.Random(seed), smooth
        self.indices, self.steps, self.names, self.has_large_ints = [], 1, 0, False

    def pick(self, *options):
        chosen = self.random.choice(options)
        return chosen() if callable(chosen) else chosen

    def fill(self, *templates):
        """One of `templates`, with an expression in place of each field."""
        parts = {"F": self.real, "I": self.integer, "X": self.index, "A": self.array, "C": self.condition}
        parts |= {"V": self.vector, "K": lambda: self.pick("0.5", "-0.75", "0.3", "0.9")}
        first, *rest = self.pick(*templates).split("$")
        return first + "".join(parts[piece[0]]() + piece[1:] for piece in rest)

    def array(self):
        return self.pick("u", "v", "w", "u", "v", "a", "b")

    def integer(self):
        return self.pick("p", "q", "2", "n", "len(log)", "state['c']", "int(k[1])", *self.indices * 3)

    def index(self):
        return self.fill(f"$I % {SIZE}", f"$I % {SIZE}", "-1", "2", f"k[$I % {SIZE}]", f"($I + 1) % {SIZE}")

    def real(self):
        simple = ("s", "t", "$A[$X]", "$A[$X]", "$K", "state['x']", "m[$X, $X]", "log[-1]")
        compound = (
            *("($F * $K + $F * 0.1)", "max($F, $F)", "min($F, 0.7)", "abs($F)", "($F if $C else $F)", "np.sin($F)"),
            *("$A[:$X].sum() * 0.15", "$A[$X:].max()", "$A[$A > 0.21].sum() * 0.15", "($I % 3) * 0.31"),
            "sum(x * 0.15 for x in $A)",
        )
        return self.fill(*(compound if self.random.random() < 0.35 else simple))

    def vector(self):
        return self.fill(
            "$A * $K + 0.11", "$A[::-1] * 0.5 + $A * 0.4", "m[$X] * $K", "np.sin($A + $F)", "rows[-1] * 0.5"
        )

    def condition(self):
        simple = ("$F > 0.137", "$F < $F + 0.0137", "$I % 2 == 0", "$I > 3", "k[$X]")
        compound = ("($C and $C)", "($C or $C)", "(not $C)", "-0.41 < $F < 0.63", "$I in (1, 4)")
        return self.fill(*(compound if self.random.random() < 0.25 else simple))

    def simple(self):
        if not self.smooth and self.random.random() < 0.08:
            if self.random.random() < 0.5:
                return self.fill('assert $C or $C, f"at {$I}"', "t = $A[$I]", "q = 7 // int($I)")
            self.has_large_ints = True
            return self.fill("p = p * 3037000493 + 1", "p = 2**62 + int($I)", "p = (p << 20) % (2**61 - 1)")
        return self.fill(
            *("s = $F", "t = $F", "s = s * 0.5 + $F * 0.4", "s, t = t, $F", "state['x'] = $F"),
            *("q += 1", "q = int($I) % 5", "p = (p + int($I)) % 11", "state['c'] += 1"),
            *("$A[$X] = $F", "$A[$X] = $F", "$A[$X] *= $K", "m[$X, $X] = $F", "$A[:$X] *= $K", "$A[:] = $V"),
            *("u, v = v, u", "u, v, w = w, u, v", "w = $A", "u = $A if $C else $A", "w = $V", "v = $A.copy()"),
            *("w *= $K", "m[$X] = $V", "log.append($F)", "rows.append($A.copy())"),
        )

    def block(self, depth, in_loop):
        return ["    " + line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        choice = self.random.random()
        if choice < 0.1 and depth:
            exits = ["break", "continue"] * 2 * in_loop + [_RESULT] + ["raise KeyError(q)"] * (not self.smooth)
            return [self.fill("if $C:", "if $C and $C:"), f"    {self.pick(*exits)}"]
        if depth == 3 or choice > 0.6 - 0.1 * depth:
            return [self.simple()]
        if choice < 0.27:
            lines = [self.fill("if $C:"), *self.block(depth + 1, in_loop)]
            for clause in self.pick([], ["else:"], ["elif $C:", "else:"]):
                lines += [self.fill(clause), *self.block(depth + 1, in_loop)]
            return lines
        return self.loop(depth, in_loop)

    def loop(self, depth, in_loop):
        self.names += 1
        i, most = f"i{self.names}", 41 if self.steps < 10 else 5
        fixed = [f"range({count})" for count in (0, 1, 3, most - 1, most)] + [f"reversed(range({most}))"]
        from_data = ["range(n)", "range(k[$X])", "range($I % 4, 5)", "range(5, $I % 7, -2)"]
        heads = [[f"for {i} in {values}:"] for values in fixed + from_data]
        heads += [[f"for {i}, t in enumerate($A):"], [f"for {i}, s in zip(range(9), $A):"]]
        heads += [[f"{i} = 0", f"while {i} < {most} and $C:", f"    {i} += 1"]] * 2
        heads += [[f"{i} = 0", "while True:", f"    {i} += 1", f"    if {i} > {most}:", "        break"]]
        lines = list(map(self.fill, self.pick(*heads)))
        self.indices.append(i)
        self.steps *= most
        lines += self.block(depth + 1, True)
        self.steps //= most
        self.indices.pop()
        return lines + (["else:", *self.block(depth + 1, in_loop)] if self.random.random() < 0.1 else [])

    def source(self):
        body = [line for _ in range(self.random.randint(1, 2)) for line in self.statement(0, False)]
        lines = [*body, *self.loop(0, False), self.simple(), _RESULT]
        return _START.format(start=self.pick("0", "0.5", "b[1]")) + "".join(f"    {line}\n" for line in lines)


def define(source):
    """The function of `source`, whose text can be found as that of a notebook's cell can."""
    name, scope = f"<program {hash(source):x}>", {"np": np, "__name__": "__main__"}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return scope["program"]


def arguments(seed):
    rng = np.random.default_rng(seed)
    floats = [rng.uniform(-1, 1, shape) for shape in (SIZE, SIZE, (SIZE, SIZE))]
    return [*floats, rng.integers(0, SIZE, SIZE), np.int64(rng.integers(0, 5))]


def _outcome(function, args):
    """What a call returns or raises, and its arguments afterwards."""
    args = copy.deepcopy(args)
    try:
        return function(*args), args
    except (AssertionError, KeyError, IndexError, ZeroDivisionError, OverflowError) as error:
        return error, args


def _assert_close(got, want):
    for x, y in zip(got, want, strict=True):
        if np.asarray(y).dtype.kind in "iO" and np.asarray(x).dtype.kind in "iO":
            assert np.array_equal(x, y), (x, y)
        else:
            assert np.shape(x) == np.shape(y), (x, y)
            np.testing.assert_allclose(x, y, rtol=1e-8, atol=1e-10)


def compare_values(source, seed, has_large_ints, arguments=arguments, trials=4):
    plain = define(source)
    compiled = ft.jit(plain)
    for trial in range(trials):
        args = arguments(seed * 4 + trial)
        (want, wanted_args), (got, got_args) = _outcome(plain, args), _outcome(compiled, args)
        if isinstance(got, OverflowError) and has_large_ints:
            continue  # in place of an int that does not fit
        if isinstance(want, Exception):
            assert isinstance(got, type(want)), (got, want)
            assert not isinstance(want, AssertionError | KeyError) or got.args == want.args, (got, want)
        elif isinstance(got, Exception):
            raise got
        else:
            _assert_close(got, want)
        # An exception that every call would raise comes while tracing, and so before any write.
        _assert_close(got_args, wanted_args if compiled.cache_info().traces else args)


def compare_gradients(source, seed, arguments=arguments, trials=2):
    program = define(source)

    def loss(a, b, m, k, n):
        total = 0.0
        for weight, result in enumerate(program(a.copy(), b.copy(), m.copy(), k, n)):
            total = total + np.sum(np.sin(result + weight * 1.0))
        return total

    gradient = ft.jit(ft.grad(loss, argnums=(0, 1, 2), memory=(None, 300)[seed % 2]))
    for trial in range(trials):
        *floats, k, n = arguments(seed * 4 + trial)
        directions = arguments(seed + 1)[:3]
        slope = sum((g * d).sum() for g, d in zip(gradient(*floats, k, n), directions))
        for h in (1e-7, 1e-8, 1e-9):
            points = [[x + step * d for x, d in zip(floats, directions)] for step in (-h, 0, h)]
            left, right = np.diff([loss(*point, k, n) for point in points]) / h
            if abs(left - right) < 1 + abs(left + right) / 100:  # or else a condition flips within the step
                break
        difference = (left + right) / 2
        assert abs(slope - difference) < 1e-4 * (1 + abs(difference)), (slope, difference)


def run(seed):
    """ "agrees", or "refused" with the reason. Anything else raises, with the program in a note."""
    writer = Writer(seed, smooth=seed % 4 == 0)
    source = writer.source()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of ints that NumPy wraps, and of loops that are unrolled
            compare_values(source, seed, writer.has_large_ints)
            if writer.smooth:
                compare_gradients(source, seed // 4)
    except ft.TracingError as error:
        assert "<program" in str(error), f"the refusal of seed {seed} names no line: {error}"
        return f"refused: {error.message[:60]}"
    except Exception as error:
        error.add_note(f"seed {seed}:\n{source}")
        raise
    return "agrees"


def main(run):
    first, seconds = map(int, sys.argv[1:])
    counts, end = collections.Counter(), time.monotonic() + seconds
    for seed in range(first, sys.maxsize):
        if time.monotonic() > end:
            break
        try:
            counts[run(seed)] += 1
        except Exception:
            counts["disagrees"] += 1
            print(traceback.format_exc(limit=-3), flush=True)
    print(dict(counts))
    sys.exit("disagrees" in counts)


if __name__ == "__main__":
    main(run)
