"""The C header of a compiled library."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fusetrace._export.signature import Leaf, Signature
from fusetrace.ir.types import DType, dtype_name

KEYWORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield
    compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum errno explicit export extern false float for friend goto if imaginary inline int linux long
    main mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast stderr stdin stdout
    std struct switch template this thread_local throw true try typedef typeid typename typeof typeof_unqual union unix
    unsigned using virtual void volatile while xor xor_eq""".split()  # noqa: SIM905
)
_TYPES = {
    "bool": "bool",
    "f16": "uint16_t",
    "bf16": "uint16_t",
    "f32": "float",
    "f64": "double",
    "c64": "fusetrace_complex64",
    "c128": "fusetrace_complex128",
}
_COMPLEX = """
#ifndef FUSETRACE_COMPLEX
#define FUSETRACE_COMPLEX
#ifdef __cplusplus
#include <complex>
typedef std::complex<float> fusetrace_complex64;
typedef std::complex<double> fusetrace_complex128;
#else
typedef float _Complex fusetrace_complex64;
typedef double _Complex fusetrace_complex128;
#endif
#endif
"""
_TEMPLATE = """\
/* Written by fusetrace. Link a .a or .o with -lm -lpthread, and inside a library that may be
 * unloaded, with -Wl,-z,nodelete: its threads last as long as the process. */
#ifndef FUSETRACE_{name}_H
#define FUSETRACE_{name}_H

#include <stdbool.h>
#include <stdint.h>
{types}
#ifdef __cplusplus
extern "C" {{
#endif

{declarations}
/* What a status means. The text is static. */
const char *{name}_error(int status);

#ifdef __cplusplus
}}
#endif

#endif
"""
_FUNCTION = """\
/*
{comment}
 *
 * Buffers are C-contiguous and must not overlap. Calls are safe from several threads.
 * Returns 0 on success, and otherwise a status for {name}_error.
 */
int {symbol}({parameters});
"""
_LOAD = """\
/*
 * Maps the weights file, and checks that it is this library's and is whole. Call it before the functions below.
 * The file must not be overwritten while it is mapped, but it may be renamed, replaced by a rename, or deleted.
 * Returns 0 on success, and otherwise a status for {name}_error.
 */
int {name}_load(const char *path);
"""


class _Parameter(NamedTuple):
    name: str
    declaration: str  # with {} for the name
    meaning: str


def header(name: str, signatures: Mapping[str, Signature], has_weights_file: bool) -> str:
    """The text of `name.h`, given the signature of each C function."""
    declarations = [_LOAD.format(name=name)] if has_weights_file else []
    declarations += [_declaration(name, symbol, signature) for symbol, signature in signatures.items()]
    has_complex = any(leaf.type.dtype.kind == "c" for x in signatures.values() for leaf in x.inputs + x.outputs)
    return _TEMPLATE.format(name=name, types=_COMPLEX if has_complex else "", declarations="\n".join(declarations))


def _declaration(name: str, symbol: str, signature: Signature) -> str:
    parameters, taken = list(_parameters(signature)), {symbol}
    # Outputs and sizes choose their names first, since the documentation promises those.
    names = [_identifier(parameter.name, taken) for parameter in reversed(parameters)][::-1]
    width = max(map(len, names), default=0)
    lines = [str(signature), "", *[f"  {n:<{width}}  {p.meaning}" for n, p in zip(names, parameters)]]
    if signature.sizes:
        lines += ["", "Sizes that do not fit the first line give an error status."]
    declarations = ", ".join(p.declaration.format(n) for n, p in zip(names, parameters)) or "void"
    comment = "\n".join(f" * {_comment_text(line)}".rstrip() for line in lines)
    return _FUNCTION.format(name=name, symbol=symbol, comment=comment, parameters=declarations)


def _parameters(signature: Signature) -> Iterator[_Parameter]:
    for n, leaf in enumerate(signature.inputs):
        kind, is_written = _c_type(leaf.type.dtype), n in signature.written
        declaration = f"{kind} {{}}" if leaf.is_by_value else f"{'' if is_written else 'const '}{kind} *{{}}"
        yield _Parameter(leaf.name, declaration, f"{'in, out' if is_written else 'in':<7}  {_shape(leaf)}  {leaf.path}")
    for leaf in signature.outputs:
        yield _Parameter(leaf.name, f"{_c_type(leaf.type.dtype)} *{{}}", f"out      {_shape(leaf)}")
        if leaf.depends_on_data:
            yield _Parameter(f"{leaf.name}_capacity", "int64_t {}", f"in       the elements that {leaf.name} can hold")
            meaning = "out      set also when a capacity is too small, which gives an error status"
            if leaf.type.ndim == 1:
                yield _Parameter(f"{leaf.name}_length", "int64_t *{}", meaning)
            else:
                yield _Parameter(f"{leaf.name}_shape", f"int64_t {{}}[{leaf.type.ndim}]", meaning)
    if signature.draws:
        yield _Parameter("rng", "uint64_t {}[2]", "in, out  the seed, and the number of draws so far; start it at 0")
    for name, size in signature.sizes.items():
        yield _Parameter(name, "int64_t {}", f"size     {size}")


def _c_type(dtype: DType) -> str:
    return _TYPES.get(dtype_name(dtype), f"{dtype.name}_t")


def _shape(leaf: Leaf) -> str:
    return f"{leaf.type.dtype}[{', '.join(map(str, leaf.type.shape))}]" if leaf.type.shape else f"one {leaf.type.dtype}"


def _identifier(wanted: str, taken: set[str]) -> str:
    """A name that is no keyword, type or likely macro, and is not `taken`."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")
    name = name if name[:1].isalpha() else f"in_{name}".rstrip("_")
    name += (
        "_arg" if name in KEYWORDS or name.endswith("_t") or (name.isupper() and (len(name) > 1 or name == "I")) else ""
    )
    candidates = (name if n == 1 else f"{name}_{n}" for n in range(1, len(taken) + 2))
    taken.add(name := next(candidate for candidate in candidates if candidate not in taken))
    return name


def _comment_text(text: str) -> str:
    """`text` as ASCII that cannot end a comment, start one, or form a trigraph or a joined line."""
    escaped = text.encode("unicode_escape").decode()
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", escaped) + "." * escaped.rstrip().endswith("\\")
