"""Races fusetrace against its peers, and prints a Markdown table.

Each library runs in a process of its own, in alternating rounds, and keeps its best. Every result
must agree with JAX's.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from algebra import ALGEBRA
from models import MODELS
from programs import AWKWARD, HEADLINE

Times = dict[str, dict[str, float]]  # by program, the seconds of the "first" call and of a "run"
NAMES = {"fusetrace": "fusetrace", "jax": "JAX", "torch": "torch.compile", "numpy": "NumPy", "numba": "Numba by hand"}


def lap(library: str, programs: list[str], folder: str, cache: str) -> Times:
    """One round of one library."""
    command = [sys.executable, str(Path(__file__).with_name("contestants.py")), library, folder, *programs]
    environment = os.environ | {"FUSETRACE_CACHE_DIR": cache}
    return json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])


def race(libraries: list[str], programs: list[str], rounds: int) -> dict[str, Times]:
    """The best times of each library. Under "warm" are fusetrace's with a filled disk cache."""
    best: dict[str, Times] = {library: {} for library in [*libraries, "warm"]}
    with tempfile.TemporaryDirectory() as folder:
        for n in range(rounds):
            for library in best:
                own = [name for name in programs if name not in ALGEBRA or library not in ("torch", "numba")]
                times = lap(library.replace("warm", "fusetrace"), own, folder, f"{folder}/cache{n}")
                for name, row in times.items():
                    best[library][name] = {k: min(t, best[library].get(name, row)[k]) for k, t in row.items()}
        for library in libraries:
            for name in best[library]:
                check(*(np.load(f"{folder}/{who}-{name}.npz") for who in (library, "jax")), f"{name} on {library}")
    return best


def check(got: dict[str, np.ndarray], wanted: dict[str, np.ndarray], what: str) -> None:
    """Stop unless two sets of results agree."""
    for a, b in zip(got.values(), wanted.values(), strict=True):
        tolerance = 1e-9 if b.dtype == np.float64 else 2e-4
        if a.shape != b.shape or not np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b):
            raise SystemExit(f"{what} differs from JAX")


def speed_up(best: dict[str, Times], name: str) -> float:
    """The fastest peer's time over ours. Hand-written loops are no peer, since they are another program."""
    peers = [best[peer][name]["run"] for peer in ("jax", "torch", "numpy") if name in best.get(peer, {})]
    return min(peers) / best["fusetrace"][name]["run"]


def report(best: dict[str, Times], programs: list[str]) -> None:
    """Print the table for some programs."""
    libraries = [library for library in NAMES if any(name in best.get(library, {}) for name in programs)]
    print(f"| Program | {' | '.join(NAMES[library] for library in libraries)} | Speed-up |")
    print("|---" + "|--:" * (len(libraries) + 1) + "|")
    for name in programs:
        times = [best[library].get(name, {}).get("run", 0) * 1e6 for library in libraries]
        cells = [f"{t:,.{0 if t >= 100 else 1}f}" if t else "" for t in times]
        print(f"| {name} | {' | '.join(cells)} | {speed_up(best, name):.2f}x |")
    cold, warm = (
        geometric_mean(best[who][n]["first"] / best["jax"][n]["first"] for n in programs)
        for who in ("fusetrace", "warm")
    )
    print(f"\nGeometric means: {geometric_mean(speed_up(best, name) for name in programs):.2f}x the fastest peer.")
    print(f"The first call takes {cold:.2f} of JAX's time, and {warm:.2f} with a warm disk cache.\n")


def chart(ratios: dict[str, float]) -> str:
    """Bars that start from 1x, on a logarithmic axis, as SVG."""

    def x(ratio: float) -> float:
        return round(240 + 90 * math.log2(ratio), 1)

    bottom, parts = 40 + 22 * len(ratios), []
    for tick in (1, 2, 4, 8, 16):
        parts.append(f'<path d="M{x(tick)} 34V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}x</text>')
    for n, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        y, (left, right) = 40 + 22 * n, sorted([x(1), x(ratio)])
        parts.append(f'<rect x="{left}" y="{y}" width="{right - left:.1f}" height="15" fill="#2b6cb0"/>')
        parts.append(f'<text x="200" y="{y + 12}" text-anchor="end">{name}</text>')
        parts.append(f'<text x="{right + 5}" y="{y + 12}">{ratio:.1f}x</text>')
    title = '<text x="12" y="22" font-weight="bold">Speed-up over the fastest of JAX, torch.compile and NumPy</text>'
    size = f'width="660" height="{bottom + 26}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', title, *parts, "</svg>\n"])


def main() -> None:
    """Race, and report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=[*HEADLINE, *AWKWARD, *MODELS, *ALGEBRA])
    parser.add_argument("--peers", default="torch,numpy,numba", help="besides JAX")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="write an SVG of the headline programs here")
    options = parser.parse_args()
    best = race(["fusetrace", "jax", *filter(None, options.peers.split(","))], options.programs, options.rounds)
    for table in (HEADLINE, AWKWARD, MODELS, ALGEBRA):
        if chosen := [name for name in table if name in options.programs]:
            report(best, chosen)
    if options.chart:
        options.chart.write_text(chart({name: speed_up(best, name) for name in HEADLINE if name in options.programs}))


if __name__ == "__main__":
    main()
