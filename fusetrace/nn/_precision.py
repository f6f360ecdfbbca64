"""Lets layers and losses compute in float32 what they take and give in float16."""

from typing import Any

import numpy as np


def widened(x: Any) -> Any:
    """float16 as float32, since its squares and sums overflow early."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def narrowed(result: Any, input: Any) -> Any:
    """What was computed from `widened(input)`, back in float16 if that was."""
    return result.astype(np.float16) if input.dtype == np.float16 else result
