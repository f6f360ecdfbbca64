"""Seeded random loops over the rows of arrays, and their comparison with plain Python.

    python tests/helpers/random_row_loops.py FIRST_SEED SECONDS        prints each program that disagrees

Most have independent steps, and are large enough for threads and lanes. The others have just one access that makes a
step depend on another, which the compiler must notice.
"""

import math
import random
import warnings
from unittest import mock

import numpy as np
import random_control_flow

from fusetrace.codegen.cpu import lanes

ROWS, COLUMNS = 139, 16


class Writer:
    """Writes one program. A `smooth` one raises nothing."""

    def __init__(self, seed, smooth):
        self.random, self.smooth = random.Random(seed), smooth
        self.columns, self.names = [], 0
        self.strays = self.random.choice([0, 0, 0.06])  # how often a row is not the step's own

    def fill(self, *templates):
        parts = {"F": self.real, "C": self.condition, "R": self.row, "J": self.column}
        parts |= {"A": lambda: self.random.choice("xxy"), "K": lambda: self.random.choice(["0.5", "-0.75", "0.3"])}
        first, *rest = self.random.choice(templates).split("$")
        return first + "".join(parts[piece[0]]() + piece[1:] for piece in rest)

    def row(self):
        return self.fill("i - 1", "i + 1", "0", "5", "k[i]", "i // 2") if self.random.random() < self.strays else "i"

    def column(self):
        near = [f"{j}{offset}" for j in self.columns for offset in ("", "", " + 1")]
        return self.fill("0", "-1", "3", "k[i]", "q % 7", "i % 5", "k[i] % 16", "int(s > 0)", *near * 2)

    def real(self):
        simple = ("s", "t", "$A[$R, $J]", "$A[$R, $J]", "w[$J]", "a[k[i], $J]", "a[i - 1, $J]", "b[$J, 2]", "v[i]")
        simple += ("b[i - 2, 3]", "a[(7 * i) % 139, 1]")
        compound = (
            *("($F * $K + $F * 0.2)", "($F * $K + $F * 0.2)", "max($F, $F)", "($F if $C else $F)", "np.sin($F)"),
            *("$F / (2.5 + $F)", "$A[$R, :$J].sum() * 0.06", "(w @ $A[$R]) * 0.06", "np.abs(w).argmax() * 0.05"),
        )
        return self.fill(*(compound if self.random.random() < 0.4 else simple))

    def condition(self):
        simple = ("$F > 0.137", "$F < $F + 0.0137", "q % 3 == 0", "k[i] > 4", "n > 2", "i < 70")
        return self.fill(*(("($C and $C)", "($C or $C)") if self.random.random() < 0.2 else simple))

    def simple(self):
        if not self.smooth and self.random.random() < 0.08:
            return self.fill('assert $F < 0.9537 or $C, f"at {i}"', "t = w[k[i] + q + 6]", "q = 7 // int(k[i] + n)")
        return self.fill(
            *("s = $F", "t = s * 0.5 + $F * 0.4", "q += 1", "w[$J] = $F", "v[$R] = $F", "w = $A[$R] * $K + w * 0.2"),
            *("$A[$R, $J] = $F", "$A[$R, $J] = $F", "$A[$R, $J] *= $K", "$A[$R, 1:] = w[:-1] * $K", "counts[$R] += q"),
        )

    def block(self, depth, in_loop):
        return ["    " + line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        choice = self.random.random()
        if choice < 0.08 and in_loop:
            return [self.fill("if $C:"), self.fill("    break", "    continue")]
        if depth == 2 or choice > 0.6:
            return [self.simple()]
        if choice < 0.25:
            otherwise = ["else:", *self.block(depth + 1, in_loop)] if self.random.random() < 0.5 else []
            return [self.fill("if $C:"), *self.block(depth + 1, in_loop), *otherwise]
        self.names += 1
        j = f"j{self.names}"
        heads = [[f"for {j} in range({bounds}):"] for bounds in ("15", "15", "14, -1, -1", "k[i]", "i % 6", "n")]
        head = self.random.choice([*heads, [f"{j} = 0", self.fill(f"while {j} < 13 and $C:"), f"    {j} += 1"]])
        self.columns.append(j)
        lines = [*head, *self.block(depth + 1, True)]
        self.columns.pop()
        return lines

    def source(self):
        total = self.fill(
            "pass", "pass", "total += s", "total = max(total, t)", "hits += q", "if s > total: total, hits = s, i"
        )
        rows = self.fill(
            f"1, {ROWS - 1}", f"1, {ROWS - 1}", f"{ROWS - 2}, 0, -1", f"1, {ROWS - 1}, 2", f"n + 1, {ROWS - 1}"
        )
        lines = [f"for i in range({rows}):", "    s, t, q, w = a[i, 0], b[i, 1], 0, b[i] * 0.5", *self.block(0, False)]
        if self.random.random() < 0.25:  # straight scalar code, which runs as a plain vector loop
            steps = [self.fill("    s = $F", "    t = $F", "    $A[$R, $J] = $F").replace("w[", "b[i, ") for _ in "12"]
            lines = [f"for i in range({rows}):", "    s, t, q, w = a[i, 0], b[i, 1], 0, b[i]", *steps]
        lines += ["    v[i] = s * 0.5 + t * 0.3 + w[2] * 0.1", f"    {total}"]
        if self.random.random() < 0.2:
            swap = self.fill("x, y = y, x", "x, y = y * 0.5, x", "x = (x[::-1] + x[:, ::-1]) * 0.5", "pass")
            lines = ["for _ in range(10):", *["    " + line for line in (*lines, swap)]]
        start = self.fill("x, y = a.copy(), b * 0.9", "x, y = a.copy(), c")
        lines = [start, f"v, counts, total, hits = np.zeros({ROWS}), np.zeros({ROWS}, int), a[0, 0], 0", *lines]
        return "def program(a, b, c, k, n):\n" + "".join(
            f"    {x}\n" for x in (*lines, "return x, y, v, counts, total, hits")
        )


def arguments(seed):
    rng = np.random.default_rng(seed)
    return [*rng.uniform(-1, 1, (3, ROWS, COLUMNS)), rng.integers(0, 10, ROWS), np.int64(rng.integers(0, 5))]


def run(seed):
    """Raises unless the program agrees with Python. For odd seeds, any loop that can run in lanes does."""
    source = Writer(seed, smooth=seed % 3 == 0).source()
    try:
        with warnings.catch_warnings(), mock.patch.object(lanes, "_WORTH", math.inf if seed % 2 else lanes._WORTH):
            warnings.simplefilter("ignore")
            random_control_flow.compare_values(source, seed, False, arguments, trials=2)
            if seed % 3 == 0:
                random_control_flow.compare_gradients(source, seed // 3, arguments, trials=1)
    except Exception as error:
        error.add_note(f"seed {seed}:\n{source}")
        raise
    return "agrees"


if __name__ == "__main__":
    random_control_flow.main(run)
