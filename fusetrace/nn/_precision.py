"""Lets layers and losses compute in float32 what they take and give in float16 or bfloat16."""

from typing import Any

import numpy as np

from fusetrace.ir.types import is_bfloat16, is_half


def widened(x: Any) -> Any:
    """A half as float32, since the squares and sums of float16 overflow early, and those of bfloat16 are coarse."""
    return x.astype(np.float32) if is_half(x.dtype) else x


def narrowed(result: Any, input: Any) -> Any:
    """What was computed from `widened(input)`, back in the dtype of `input` if that is a half."""
    return result.astype(input.dtype) if is_half(input.dtype) else result


def sum_of(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    """`x.sum(axis)`. NumPy adds bfloat16 in bfloat16, where a total stops growing at 256 times its terms."""
    total: np.ndarray = narrowed(widened(x).sum(axis), x)
    return total


def mean_of(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    """`x.mean(axis)`, with a sum like that of `sum_of`."""
    mean: np.ndarray = narrowed(widened(x).mean(axis), x)
    return mean


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`, which for bfloat16 stays bfloat16 as in PyTorch, where NumPy gives float32."""
    product: np.ndarray = a @ b
    return product.astype(a.dtype) if a.dtype == b.dtype and is_bfloat16(a.dtype) else product
