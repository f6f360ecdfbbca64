"""Activations as modules."""

from typing import Any

import numpy as np

from fusetrace.nn import _checks as checks
from fusetrace.nn._declarations import param
from fusetrace.nn._layers import activations
from fusetrace.nn._module import Module


class _Overwriting(Module):
    """An activation whose one option is to write its result over its input."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ReLU(_Overwriting):
    """`relu` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.relu(input, self.inplace)


class ReLU6(_Overwriting):
    """`relu6` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.relu6(input, self.inplace)


class Hardtanh(Module):
    """`hardtanh` as a layer."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = float(min_val), float(max_val), inplace

    def __call__(self, input: Any) -> Any:
        return activations.hardtanh(input, self.min_val, self.max_val, self.inplace)


class LeakyReLU(Module):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = float(negative_slope), inplace

    def __call__(self, input: Any) -> Any:
        return activations.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(Module):
    """`prelu` with a trained `weight`, which has one slope, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = np.float32) -> None:
        self.num_parameters = checks.count(self, "num_parameters", num_parameters)
        self.weight = param(self.num_parameters, init, dtype)

    def __call__(self, input: Any) -> Any:
        return activations.prelu(input, self.weight)


class ELU(Module):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = float(alpha), inplace

    def __call__(self, input: Any) -> Any:
        return activations.elu(input, self.alpha, self.inplace)


class CELU(Module):
    """`celu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = float(alpha), inplace

    def __call__(self, input: Any) -> Any:
        return activations.celu(input, self.alpha, self.inplace)


class SELU(_Overwriting):
    """`selu` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.selu(input, self.inplace)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = checks.choice(self, "approximate", approximate, ("none", "tanh"))

    def __call__(self, input: Any) -> Any:
        return activations.gelu(input, self.approximate)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.sigmoid(input)


class LogSigmoid(Module):
    """`logsigmoid` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.logsigmoid(input)


class Hardsigmoid(_Overwriting):
    """`hardsigmoid` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.hardsigmoid(input, self.inplace)


class Tanh(Module):
    """`tanh` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.tanh(input)


class SiLU(_Overwriting):
    """`silu` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.silu(input, self.inplace)


class Hardswish(_Overwriting):
    """`hardswish` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.hardswish(input, self.inplace)


class Softplus(Module):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = float(beta), float(threshold)

    def __call__(self, input: Any) -> Any:
        return activations.softplus(input, self.beta, self.threshold)


class Mish(_Overwriting):
    """`mish` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.mish(input, self.inplace)


class Softsign(Module):
    """`softsign` as a layer."""

    def __call__(self, input: Any) -> Any:
        return activations.softsign(input)


class GLU(Module):
    """`glu` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def __call__(self, input: Any) -> Any:
        return activations.glu(input, self.dim)


class Softmax(Module):
    """`softmax` as a layer."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def __call__(self, input: Any) -> Any:
        return activations.softmax(input, self.dim)


class LogSoftmax(Module):
    """`log_softmax` as a layer."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def __call__(self, input: Any) -> Any:
        return activations.log_softmax(input, self.dim)
