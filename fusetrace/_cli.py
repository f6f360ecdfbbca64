"""The `fusetrace` command."""

import argparse
import itertools
import json
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from fusetrace import __version__
from fusetrace._export import files, functions, libraries
from fusetrace._export.freeze import Frozen
from fusetrace._export.signature import Signature, type_of
from fusetrace._inspect.labels import printable
from fusetrace._inspect.lowered import Lowered
from fusetrace._io.npz import is_npy, read_npy, read_npz, write_npy, write_npz
from fusetrace._io.saving import replacing
from fusetrace._jit.jitted import jit
from fusetrace.ir.errors import Error, InvalidValueError
from fusetrace.ir.types import Array
from fusetrace.runtime import cache

_STAGES = ("traced", "optimized", "loops", "llvm", "asm", "summary", "dot")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fusetrace", description="Inspect, run and compile functions that fusetrace exported.")
    parser.add_argument("--version", action="version", version=f"fusetrace {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, purpose: str, action: object) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose.capitalize() + ".")
        sub.set_defaults(action=action)
        if name != "cache":
            sub.add_argument(
                "file", nargs="+" if name == "compile" else None, metavar="FILE", help="an exported function"
            )
            sub.add_argument("--trace", type=int, metavar="N", help="which of the file's traces, counted from 0")
        return sub

    inspect = command("inspect", "show a file's signatures and metadata, or a stage of its compilation", _inspect)
    inspect.add_argument("--stage", choices=_STAGES, help="print the program at this stage")
    inspect.add_argument("--html", metavar="PAGE", help="write a page with the IR and the fused groups")
    compile_ = command("compile", "compile files to one C library and its header", _compile)
    compile_.add_argument("-o", "--output", required=True, metavar="LIB", help="a .so, .a or .o file")
    compile_.add_argument("--name", default="model", help="of the header, and of the C functions (default: model)")
    compile_.add_argument("--weights", metavar="FILE", help="keep the weights in this file, beside the library")
    compile_.add_argument("--target", default="native", help="native, x86-64, x86-64-v2 to v4, or aarch64")
    run = command("run", "run a file on the arrays of .npy or .npz files", _run)
    run.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="an .npy file for each input in order, or an .npz of arrays named as the inputs are, or arr_0, arr_1, ...",
    )
    run.add_argument("-o", "--output", help="save the results as .npz, or a lone one as .npy, in place of printing")
    command("cache", "show or clear the cache of compiled code", _cache).add_argument("what", choices=("info", "clear"))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. An error is one line."""
    options = _parser().parse_args(arguments)
    try:
        options.action(options)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, OSError, MemoryError) as error:
        print(f"fusetrace: error: {_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return printable(f"{error.filename}: {error.strerror}")
    return printable(" ".join(str(error).split()) or type(error).__name__)


def _chosen(traces: list[Frozen], options: argparse.Namespace) -> list[Frozen]:
    if options.trace is not None and not 0 <= options.trace < len(traces):
        raise InvalidValueError(f"{options.file} has no trace {options.trace}: they are 0 to {len(traces) - 1}")
    return traces if options.trace is None else [traces[options.trace]]


def _only(traces: list[Frozen], options: argparse.Namespace) -> Frozen:
    if len(chosen := _chosen(traces, options)) > 1:
        raise InvalidValueError(f"{options.file} has {len(traces)} traces: choose one with --trace")
    return chosen[0]


def _inspect(options: argparse.Namespace) -> None:
    traces, metadata = files.load(options.file)
    if options.html:
        _lowered(_only(traces, options)).save_html(options.html)
    for trace in _chosen(traces, options):
        if options.stage:
            views = {"summary": Lowered.summary, "dot": Lowered.to_dot}
            lowered = _lowered(trace)
            text = views[options.stage](lowered) if options.stage in views else lowered.dump(options.stage)
            print("\n".join(map(printable, text.split("\n"))))
            continue
        weights = sum(x.array.nbytes for x in trace.graph.constants())
        print(printable(f"trace {traces.index(trace)}: {trace.signature}"))
        print(printable(f"  inputs: {', '.join(leaf.name for leaf in trace.signature.inputs) or 'none'}"))
        print(f"  {sum(1 for _ in trace.graph.walk()):,} operations, {weights:,} bytes of constants")
    if metadata and not options.stage:
        print(f"metadata: {json.dumps(metadata)}")


def _lowered(trace: Frozen) -> Lowered:
    return Lowered(trace.graph, trace.signature.all_written)


def _compile(options: argparse.Namespace) -> None:
    """Of several functions, each is named after its file, and after its trace if that file has several."""
    named: dict[str | None, Frozen] = {}
    for file in options.file:
        traces = _chosen(files.load(file)[0], argparse.Namespace(file=file, trace=options.trace))
        stem = re.sub(r"[^A-Za-z0-9]+", "_", Path(file).stem).strip("_")
        for n, trace in enumerate(traces):
            if (key := stem if len(traces) == 1 else f"{stem}_{n}") in named:
                raise InvalidValueError(f"two functions would be called {options.name}_{key}: rename {file}")
            named[key] = trace
    if len(named) == 1:
        named = {None: named.popitem()[1]}
    libraries.write_library(Path(options.output), named, options.name, options.target, options.weights)


def _run(options: argparse.Namespace) -> None:
    traces = _chosen(files.load(options.file)[0], options)
    named, unnamed = _read_inputs(options.inputs)
    for trace in traces:
        if (leaves := _inputs(trace.signature, named, unnamed)) is not None:
            break
    else:
        given = [str(type_of(x) or x.dtype) for x in unnamed]
        given += [f"{name}: {type_of(x) or x.dtype}" for name, x in named.items()]
        found = f"{', '.join(options.inputs)} {'has' if len(options.inputs) == 1 else 'have'} ({', '.join(given)})"
        wanted = " or ".join(f"({', '.join(f'{x.name}: {x}' for x in t.signature.inputs)})" for t in traces)
        conditions = "; ".join(str(t.signature) for t in traces if " where " in str(t.signature))
        raise InvalidValueError(f"{found}, but {options.file} takes {wanted}. {conditions}")
    signature, values = trace.signature, jit(_Applied(trace))(*leaves)
    results = {leaf.name: np.asarray(x) for leaf, x in zip(signature.outputs, values)}
    for n in signature.written:
        results[_unused_name(signature.inputs[n].name, results)] = leaves[n]
    if options.output:
        _save(options.output, results)
    else:
        for name, x in results.items():
            print(f"{printable(name)}: {type_of(x)} =\n{x}")


def _read_inputs(paths: Sequence[str]) -> tuple[dict[str, Array], list[Array]]:
    """The arrays of the npz files by name, and those of the npy files in order."""
    named: dict[str, Array] = {}
    unnamed: list[Array] = []
    for path in paths:
        if is_npy(path):
            unnamed.append(read_npy(path))
            continue
        arrays = read_npz(path)
        if repeated := arrays.keys() & named.keys():
            raise InvalidValueError(f"{path} has an array named {min(repeated)}, and so has an earlier file")
        named |= arrays
    return named, unnamed


def _unused_name(wanted: str, taken: Collection[str]) -> str:
    """`wanted`, or it with a number: an input may be called out0, and `p["a.b"]` has the name of `p["a"]["b"]`."""
    numbered = (f"{wanted}_{n}" for n in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)


def _save(path: str, results: dict[str, Array]) -> None:
    wants_npy = path.lower().endswith(".npy")
    if wants_npy and len(results) != 1:
        print(printable(f"fusetrace: warning: {path} is in npz format, for {len(results)} arrays"), file=sys.stderr)
    with replacing(path) as temporary:
        if wants_npy and len(results) == 1:
            write_npy(temporary, *results.values())
        else:
            write_npz(temporary, results)


class _Applied:
    """A trace as a function of its flat inputs."""

    def __init__(self, trace: Frozen) -> None:
        self.trace = trace

    def __call__(self, *leaves: Array) -> list[Array]:
        return functions.inline(self.trace, leaves)


def _inputs(signature: Signature, named: dict[str, Array], unnamed: Sequence[Array]) -> list[Array] | None:
    """An array for each input, if all are used and fit.

    An input takes the array of its name, or else the one that np.savez numbered for its position, or else the next
    that has no name.
    """
    left, queue, inputs = dict(named), list(unnamed), []
    is_numbered = named.keys() == {f"arr_{n}" for n in range(len(signature.inputs))}
    # An input may itself be called arr_1. Numbers then count as names only if they name every input.
    by_name = not is_numbered or named.keys() == {leaf.name for leaf in signature.inputs}
    for n, leaf in enumerate(signature.inputs):
        if by_name and leaf.name in left:
            inputs.append(left.pop(leaf.name))
        elif f"arr_{n}" in left:
            inputs.append(left.pop(f"arr_{n}"))
        elif queue:
            inputs.append(queue.pop(0))
        else:
            return None
    return inputs if not left and not queue and signature.accepts(inputs) else None


def _cache(options: argparse.Namespace) -> None:
    entries = cache.entries(cache.folder())
    size = f"{len(entries):,} entries, {sum(entry.size for entry in entries):,} bytes"
    if options.what == "clear":
        for entry in entries:
            entry.path.unlink(missing_ok=True)
        size = f"removed {size}"
    print(f"{cache.folder()}: {size}")
