"""`compile_library`."""

import contextlib
import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from fusetrace._export import files
from fusetrace._export.freeze import Frozen, binds, freeze
from fusetrace._export.header import KEYWORDS, header
from fusetrace._export.loaded import VERSION, symbol_of
from fusetrace._export.signature import Signature
from fusetrace._io.progress import showing_progress
from fusetrace._io.saving import replacing
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError
from fusetrace.ir.files.sizes import encode_symbols
from fusetrace.ir.files.writer import Writer
from fusetrace.ir.graph import Op
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.passes.optimize import optimize
from fusetrace.ir.varying import safety_conditions
from fusetrace.runtime.library import linking
from fusetrace.tracer.sources import user_source

Functions: TypeAlias = Mapping[str, Callable[..., object] | tuple[object, ...] | list[object]]
_RESERVED = ("error", "load", "signatures")  # a library's own C functions, and a property of a loaded one


def compile_library(
    path: files.Path,
    fun: Callable[..., Any] | Functions,
    /,
    *example_args: Any,
    name: str = "model",
    target: str = "native",
    shapeless: bool = False,
    **example_kwargs: Any,
) -> None:
    """Compile `fun` to a `.so`, `.a` or `.o` that needs only the C library, and write `name.h` beside it.

    The library holds the captured arrays, and exports the C functions `name` and `name_error`. An example
    argument may be a `Spec`. `target` is "native", an x86-64 level such as "x86-64-v3", or "aarch64".

        ft.compile_library("out/libmodel.so", predict, ft.Spec(("batch", 784), np.float32))
        # int model(const float *x, float *out0, int64_t batch);

    `fun` may be a dict of several functions, each with its examples, which then share one copy of the arrays. With
    `weights="model.bin"` those go to that file, beside the library, and `name_load(path)` maps it.

        ft.compile_library("out/libllm.so", {"prefill": (f, ids), "decode": (g, token)}, name="llm", weights="llm.bin")
        # llm_load, llm_prefill, llm_decode and llm_error

    If a lone function can take a keyword `weights`, it gets that. To give it a weights file, put it in a dict.
    """
    is_for_fun = not isinstance(fun, Mapping) and _takes_weights(fun, example_args, example_kwargs)
    weights = None if is_for_fun else example_kwargs.pop("weights", None)
    _check_request(Path(path), name, target, list(fun) if isinstance(fun, Mapping) else [None], weights)
    frozen: dict[str | None, Frozen]
    if not isinstance(fun, Mapping):
        frozen = {None: freeze(fun, example_args, example_kwargs, shapeless, with_rules=False)}
    elif example_args or example_kwargs:
        advice = 'Give each its own, as in {"decode": (decode, token, position)}.'
        raise InvalidTypeError(f"a dict of functions takes no example arguments beside it. {advice}", user_source())
    else:
        frozen = {key: _frozen_entry(key, entry, shapeless) for key, entry in fun.items()}
    write_library(Path(path), frozen, name, target, weights)


def _takes_weights(fun: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether `weights=` is an argument of `fun`. A wrapper's `**kwargs` takes anything but a file's name."""
    try:
        is_named = "weights" in inspect.signature(fun).parameters
    except (TypeError, ValueError):  # it has no signature, or is no function, which `freeze` will say
        is_named = False
    value = kwargs.get("weights")
    is_file = isinstance(value, os.PathLike) or (isinstance(value, str) and bool(Path(value).suffix))
    return binds(fun, args, kwargs) and (is_named or not is_file)


def _frozen_entry(key: str, entry: object, shapeless: bool) -> Frozen:
    fun, *examples = entry if isinstance(entry, tuple | list) and entry else [entry]
    if not callable(fun):
        raise InvalidTypeError(f"the entry {key!r} must be (function, *examples), not {entry!r:.80}", user_source())
    return freeze(fun, tuple(examples), {}, shapeless, with_rules=False)


def write_library(
    path: Path, functions: Mapping[str | None, Frozen], name: str, target: str, weights: files.Path | None
) -> None:
    """Write the library, its header and its weights, or leave the old ones whole. A lone function's key is None."""
    from fusetrace.codegen.target import by_name  # which loads LLVM
    from fusetrace.runtime.library.standalone import Interface, build

    _check_request(path, name, target, list(functions), weights)
    cpu, interfaces = by_name(target), []
    link, file = linking.linker(path, cpu.triple), None if weights is None else path.parent / weights
    for key, (signature, graph) in functions.items():
        safety = safety_conditions([graph, *[region for op in graph.walk() for region in op.regions]])
        by_value, sizes = [leaf.is_by_value for leaf in signature.inputs], list(signature.sizes.values())
        conditions = [*signature.conditions, *safety]
        interfaces.append(
            Interface(symbol_of(name, key), optimize(graph), by_value, signature.all_written, sizes, conditions)
        )
    signatures = {key: frozen.signature for key, frozen in functions.items()}
    describe = functools.partial(_description, name, signatures, os.path.relpath(file, path.parent) if file else None)
    with showing_progress(name):
        library = build(name, interfaces, cpu, file is not None, describe)
    with contextlib.ExitStack() as written:
        text = header(name, {symbol_of(name, key): x for key, x in signatures.items()}, file is not None)
        written.enter_context(replacing(path.with_name(f"{name}.h"))).write_text(text, encoding="ascii")
        link(library.code, written.enter_context(replacing(path)))
        if file:
            linking.write(library.weights, written.enter_context(replacing(file)))


def _check_request(path: Path, name: str, target: str, keys: Sequence[str | None], weights: object) -> None:
    linking.kind_of(path)
    if not (isinstance(name, str) and isinstance(target, str)):
        raise InvalidValueError("name= and target= are the library's: pass the function's by position", user_source())
    if not _is_free(name):
        raise InvalidValueError(f"name={name!r} must be a C identifier that C itself does not use", user_source())
    if not keys:
        raise InvalidValueError("the dict of functions is empty", user_source())
    for key in keys if keys != [None] else ():
        is_usable = isinstance(key, str) and key[:1] not in ("", "_") and key not in _RESERVED
        if not (is_usable and _is_free(symbol_of(name, key))):
            rule = f"{name}_{key} must be a C identifier that neither C nor the library uses"
            raise InvalidValueError(f"a function cannot be called {key!r}: {rule}", user_source())
    if weights is None:
        return
    if not isinstance(weights, str | os.PathLike):
        raise InvalidTypeError(f"weights= is the name of a file to write, not {weights!r:.80}", user_source())
    file = (path.parent / weights).resolve()
    if file.is_dir() or file in (path.resolve(), path.parent.resolve(), path.with_name(f"{name}.h").resolve()):
        raise InvalidValueError(f"weights={os.fspath(weights)!r} must name a file of its own", user_source())


def _is_free(symbol: str) -> bool:
    is_taken = symbol in KEYWORDS or symbol.endswith("_t") or linking.is_in_c_library(symbol)
    return not is_taken and bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", symbol))


def _description(name: str, signatures: Mapping[str | None, Signature], weights: str | None, checks: list[Op]) -> bytes:
    """What `load_library` needs to know, as JSON."""

    def stored(signature: Signature) -> dict[str, object]:
        writer = Writer(signature.symbols)
        return {"signature": signature.store(writer), "symbols": encode_symbols(writer.symbols)}

    functions = (
        stored(signatures[None]) if None in signatures else {"functions": {k: stored(x) for k, x in signatures.items()}}
    )
    errors = [CheckParams.of(op).error for op in checks]
    return json.dumps({"version": VERSION, "name": name, "errors": errors, "weights": weights, **functions}).encode()
