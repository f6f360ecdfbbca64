"""Loops and branches that depend on data, or that are too long to record step by step."""

from collections.abc import Callable
from typing import Any

from fusetrace._jit.tracing import check_function, in_trace
from fusetrace.tracer.transforms import control


@in_trace
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`; return the last carry and the stacked ys.

    >>> scan(lambda total, x: (total + x, total), 0.0, np.array([1.0, 2.0, 3.0]))
    (np.float64(6.0), array([0., 1., 3.]))
    """
    return control.scan_over(f, init, xs, length, reverse)


@in_trace
def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if pred else if_false(*operands)`. Both are traced, and must return the same types.

    >>> cond(np.False_, np.sqrt, np.negative, np.float64(4))
    np.float64(-4.0)
    """
    for branch in (if_true, if_false):
        check_function(branch, "each branch of cond", "ft.cond(pred, f, g, x). For two values, use np.where")
    return control.branch(pred, (if_true, if_false), operands)


@in_trace
def fori_loop(lo: Any, hi: Any, body: Callable[[Any, Any], Any], init: Any) -> Any:
    """`carry = body(i, carry)` for `i` in `range(lo, hi)`. The bounds may be traced.

    >>> fori_loop(1, 5, lambda i, product: product * i, 1)
    24
    """
    return control.fori_loop(lo, hi, body, init)


@in_trace
def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: int | None = None
) -> Any:
    """`carry = body(carry)` while `cond(carry)`.

    Needing more than `max_steps` raises `ValueError`. Reverse mode works with or without that bound.

    >>> while_loop(lambda x: x < 100, lambda x: x * 3, 1)
    243
    """
    return control.while_loop(cond, body, init, max_steps)
