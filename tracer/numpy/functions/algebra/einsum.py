"""`np.einsum`, and the contraction by labels that every other product goes through."""

from __future__ import annotations

import itertools
import string
from collections.abc import Hashable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from fusetrace.ir.ops import contraction
from fusetrace.ir.sizes import Size, product
from fusetrace.ir.types import FLOAT32, is_bfloat16
from fusetrace.tracer.array import Tracer, new
from fusetrace.tracer.lengths import require_equal
from fusetrace.tracer.numpy.base import (
    apply,
    broadcast_shapes,
    cast,
    check_cast,
    deliver,
    lift,
    only,
    result_type,
    stretch,
    supported,
    working_dtype,
)
from fusetrace.tracer.numpy.dispatch import implements
from fusetrace.tracer.numpy.functions.arrays.shapes import diagonal_view
from fusetrace.tracer.numpy.typed import ArrayLike, Casting, DTypeLike, Order, Out
from fusetrace.tracer.sizes import is_local, resolve, typical

Labels = Sequence[Hashable]


class Term(NamedTuple):
    """An operand, with a label for each axis."""

    array: Tracer
    labels: Labels

    def transposed_to(self, labels: Labels) -> Tracer:
        """The array with its axes in the order of `labels`."""
        return self.array.transpose([self.labels.index(label) for label in labels])


def contract(terms: Sequence[Term], out: Labels, dtype: DTypeLike | None = None) -> Tracer:
    """The product of `terms`, summed over the labels that are not in `out`. An axis of size 1 broadcasts.

    The order is greedy: each step multiplies the pair of terms that takes the fewest multiplications.
    """
    dtype = supported(np.result_type(*[term.array.dtype for term in terms]) if dtype is None else dtype)
    working = working_dtype(dtype)
    sizes = _sizes(terms)
    terms = [_unstretched(Term(cast(cast(array, dtype), working), labels), sizes) for array, labels in terms]
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        first, second = min(pairs, key=lambda pair: _cost(terms[pair[0]], terms[pair[1]], sizes))
        others = [term for n, term in enumerate(terms) if n not in (first, second)]
        needed = list(dict.fromkeys([*out, *[label for term in others for label in term.labels]]))
        terms = [*others, _multiply(terms[first], terms[second], needed)]
    return new(cast(_summed(terms[0], out).transposed_to(out), dtype).read())


def _sizes(terms: Sequence[Term]) -> dict[Hashable, Size]:
    sizes: dict[Hashable, Size] = {}
    for array, labels in terms:
        for label, size in zip(labels, array.shape, strict=True):
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
    return {label: resolve(size) for label, size in sizes.items()}


def _unstretched(term: Term, sizes: dict[Hashable, Size]) -> Term:
    """`term` without the axes of size 1 that broadcast against a longer axis of the same label."""
    array = term.array
    if is_local(*array.shape, *sizes.values()):
        shape = tuple(1 if size == 1 else sizes[label] for label, size in zip(term.labels, array.shape))
        array = new(stretch(array, shape), array.is_ordered)
    kept = [label for label, size in zip(term.labels, array.shape) if size == sizes[label]]
    return Term(array.reshape([sizes[label] for label in kept]), kept)


def _cost(a: Term, b: Term, sizes: dict[Hashable, Size]) -> float:
    return typical(product(sizes[label] for label in {*a.labels, *b.labels}))


def _summed(term: Term, needed: Labels) -> Term:
    """`term`, summed over the labels that are not `needed`."""
    axes = tuple(n for n, label in enumerate(term.labels) if label not in needed)
    array = term.array.sum(axes, term.array.dtype) if axes else term.array
    return Term(array, [label for label in term.labels if label in needed])


def _multiply(a: Term, b: Term, needed: Labels) -> Term:
    a, b = _summed(a, [*needed, *b.labels]), _summed(b, [*needed, *a.labels])
    every = list(dict.fromkeys([*a.labels, *b.labels]))
    out = [label for label in needed if label in every]
    labels = contraction.Labels(*[tuple(map(every.index, part)) for part in (a.labels, b.labels, out)])
    return Term(apply(contraction.contract, a.array, b.array, labels=labels), out)


def _without_repeats(term: Term) -> Term:
    """`term` with each label once: a repeated one, as in "ii", takes a diagonal."""
    for first, second in itertools.combinations(range(len(term.labels)), 2):
        if term.labels[first] == term.labels[second]:
            message = f"dimensions in an operand for collapsing index {term.labels[first]!r} don't match"
            require_equal(term.array.shape[first], term.array.shape[second], ValueError, message)
            rest = [label for n, label in enumerate(term.labels) if n not in (first, second)]
            return _without_repeats(Term(diagonal_view(term.array, 0, first, second), [*rest, term.labels[first]]))
    return term


def _as_text(operands: Sequence[Any]) -> tuple[str, Sequence[ArrayLike]]:
    """The subscripts and the arrays, from either of the forms that `einsum` takes."""
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]
    letters = string.ascii_uppercase + string.ascii_lowercase

    def spell(numbers: Sequence[int | EllipsisType]) -> str:
        return "".join("..." if n is Ellipsis else letters[n] for n in numbers)

    output = f"->{spell(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(spell, operands[1::2])) + output, operands[: len(operands) // 2 * 2 : 2]


def _labels(subscripts: str, ndim: int | None, stretched: int = 0) -> Labels:
    """A letter for each named axis, and a negative number for each that an ellipsis covers."""
    before, ellipsis, after = subscripts.partition("...")
    if not all(letter in string.ascii_letters for letter in before + after):
        raise ValueError(f"invalid subscripts {subscripts!r}: they must be letters")
    count = stretched if ndim is None else ndim - len(before + after)
    if count < 0 or (count and not ellipsis):
        raise ValueError(f"the subscripts {subscripts!r} do not fit the number of dimensions")
    return [*before, *range(-count, 0), *after]


@implements(np.einsum)
def _einsum(
    *operands: ArrayLike | str,
    out: Out = None,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    casting: Casting = "safe",
    optimize: object = False,
) -> Tracer:
    """`optimize` only ever changes the order of the sum, which is ours to choose."""
    only("order", order, ["K", "C"])
    subscripts, given = _as_text(operands)
    inputs, arrow, output = subscripts.partition("->")
    if inputs.count(",") + 1 != len(given):
        raise ValueError(f"{len(given)} operands do not fit the subscripts {subscripts!r}")
    terms = [Term(x, _labels(part, x.ndim)) for x, part in zip(map(lift, given), inputs.split(","))]
    if not arrow:  # the implicit output: the broadcast axes, then the letters that appear once, in order
        output = "..." + "".join(sorted(letter for letter in inputs if inputs.count(letter) == 1 and letter.isalpha()))
    labels = _labels(output, None, max(sum(isinstance(label, int) for label in term.labels) for term in terms))
    if len(set(labels)) < len(labels) or not set(labels) <= {label for term in terms for label in term.labels}:
        raise ValueError(f"the output subscripts {output!r} must each appear once, and in some input")
    terms = [_without_repeats(term) for term in terms]
    if len(terms) == 1 and labels and len(labels) == len(terms[0].labels) and out is None:
        return terms[0].transposed_to(labels)
    if dtype is None and optimize and len(terms) > 1 and is_bfloat16(result_type(*[t.array for t in terms])):
        dtype = FLOAT32  # NumPy then goes through `matmul`
    if dtype is not None:
        for term in terms:
            check_cast(term.array.dtype, np.dtype(dtype), casting)
    return deliver(new(contract(terms, labels, dtype).read(), order == "C"), out, casting)
