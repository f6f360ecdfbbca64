"""Compiles distilgpt2 to a C library, links gpt2.c with it, and checks that program's tokens against NumPy's.

pip install '.[examples]'
python examples/gpt2_library.py "The best way to predict the future is to"
"""

import argparse
import subprocess
import time
from pathlib import Path

import gpt2
import numpy as np

import fusetrace as ft


def build(folder: Path, w: gpt2.Weights, layers: int, heads: int) -> Path:
    """Write the library, which holds the weights, and the C program that uses it."""

    def next_token(ids: gpt2.Array) -> np.intp:
        return (w["wte.weight"] @ gpt2.features(w, ids, layers, heads)[-1]).argmax()

    ft.compile_library(folder / "libgpt2.so", next_token, ft.Spec(("length",), np.int64), name="next_token")
    source, program = Path(__file__).with_name("gpt2.c"), folder.resolve() / "gpt2"
    linking = [f"-I{folder}", f"-L{folder}", "-lgpt2", f"-Wl,-rpath,{folder.resolve()}"]
    subprocess.run(["cc", "-O2", "-Wall", source, "-o", program, *linking], check=True)
    return program


def run(program: Path, prompt: list[int], count: int) -> list[int]:
    """The tokens that the C program prints."""
    return list(map(int, subprocess.check_output([program, *map(str, [count, *prompt])]).split()))


def main() -> None:
    """Build, run and compare."""
    parser = argparse.ArgumentParser(description="Run distilgpt2 from C.")
    parser.add_argument("prompt", nargs="?", default="The best way to predict the future is to")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--folder", type=Path, default=Path("build/gpt2"), help="where the library goes")
    options = parser.parse_args()

    w, config, tokenizer = gpt2.load()
    sizes, prompt = (config["n_layer"], config["n_head"]), tokenizer.encode(options.prompt).ids
    program, start = build(options.folder, w, *sizes), time.perf_counter()
    tokens = run(program, prompt, options.tokens)
    print(f"{program} took {time.perf_counter() - start:.2f} s: {tokenizer.decode(tokens)!r}")
    plain = gpt2.forward.__wrapped__
    if tokens != gpt2.generate(lambda ids: plain(w, ids, *sizes), prompt, options.tokens, len(tokens)):
        raise SystemExit("NumPy's tokens differ.")
    print("NumPy's tokens are the same.")


if __name__ == "__main__":
    main()
