"""The optimizers. Their state has the names that PyTorch gives it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.types import DType
from fusetrace.optim._checks import number
from fusetrace.optim._optimizer import Optimizer
from fusetrace.optim._schedules import Schedule
from fusetrace.optim._store import Arrays
from fusetrace.tracer.sources import user_source


class SGD(Optimizer):
    """Gradient descent, with classical or Nesterov momentum.

    >>> model = {"w": np.ones(2)}
    >>> SGD(lr=0.25).update(model, {"w": np.array([1.0, 2.0])})
    >>> model
    {'w': array([0.75, 0.5 ])}
    """

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr)
        self.momentum, self.dampening = number("momentum", momentum), number("dampening", dampening)
        self.weight_decay, self.nesterov, self.maximize = number("weight_decay", weight_decay), nesterov, maximize
        if nesterov and (dampening or not momentum):
            raise InvalidValueError("nesterov needs a momentum above 0, and no dampening", user_source())

    def initial_state(self, shape: tuple[int, ...]) -> Mapping[str, Any]:
        return {"momentum_buffer": 0} if self.momentum else {}

    def apply(self, parameter: Any, grad: Any, state: Arrays, lr: Any) -> Any:
        grad = _of_objective(parameter, grad, self.weight_decay, self.maximize)
        if self.momentum:
            added = np.where(state["step"] == 1, grad, (1 - self.dampening) * grad) if self.dampening else grad
            velocity = state["momentum_buffer"] = self.momentum * state["momentum_buffer"] + added
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        return parameter - lr * grad


class Adam(Optimizer):
    """Steps by the running mean of the gradient over its running root mean square, both corrected for their bias."""

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(lr)
        self.betas, self.eps = _betas(betas), number("eps", eps)
        self.weight_decay, self.amsgrad, self.maximize = number("weight_decay", weight_decay), amsgrad, maximize
        self.decoupled_weight_decay = decoupled_weight_decay

    def initial_state(self, shape: tuple[int, ...]) -> Mapping[str, Any]:
        return {"exp_avg": 0, "exp_avg_sq": 0} | ({"max_exp_avg_sq": 0} if self.amsgrad else {})

    def apply(self, parameter: Any, grad: Any, state: Arrays, lr: Any) -> Any:
        grad = _of_objective(parameter, grad, 0 if self.decoupled_weight_decay else self.weight_decay, self.maximize)
        if self.decoupled_weight_decay and self.weight_decay:
            parameter = parameter * (1 - lr * self.weight_decay)
        square = state["exp_avg_sq"] = _mean_square(state["exp_avg_sq"], grad, self.betas[1])
        mean = state["exp_avg"] = _mean(state["exp_avg"], grad, self.betas[0])
        if self.amsgrad:
            square = state["max_exp_avg_sq"] = np.maximum(state["max_exp_avg_sq"], square)
        first, second = _bias_corrections(self.betas, state["step"], grad.dtype)
        return parameter - lr / first * mean / (np.sqrt(square) / np.sqrt(second) + self.eps)


class AdamW(Adam):
    """Adam, with a weight decay that shrinks the parameter directly instead of adding to its gradient."""

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)


class SparseAdam(Optimizer):
    """Adam for embeddings: only the rows whose gradient is not all zeros move, and only their running means do.

    >>> model = {"table": np.ones((2, 1))}
    >>> optimizer = SparseAdam(lr=0.25)
    >>> for grad in ([[1.0], [1.0]], [[1.0], [0.0]]):
    ...     optimizer.update(model, {"table": np.array(grad)})
    >>> model["table"].round(4).ravel()
    array([0.5 , 0.75])
    """

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr)
        self.betas, self.eps, self.maximize = _betas(betas), number("eps", eps), maximize

    def initial_state(self, shape: tuple[int, ...]) -> Mapping[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0}

    def apply(self, parameter: np.ndarray, grad: np.ndarray, state: Arrays, lr: np.floating) -> np.ndarray:
        grad = _of_objective(parameter, grad, 0, self.maximize)
        is_used = (grad != 0).any(tuple(range(1, grad.ndim)), keepdims=True)
        mean = _mean(state["exp_avg"], grad, self.betas[0])
        square = _mean_square(state["exp_avg_sq"], grad, self.betas[1])
        state["exp_avg"] = np.where(is_used, mean, state["exp_avg"])
        state["exp_avg_sq"] = np.where(is_used, square, state["exp_avg_sq"])
        first, second = _bias_corrections(self.betas, state["step"], grad.dtype)
        moved = parameter - lr * np.sqrt(second) / first * mean / (np.sqrt(square) + self.eps)
        return np.where(is_used, moved, parameter)


class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square, or if `centered`, by its running standard deviation."""

    def __init__(
        self,
        lr: float | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr)
        self.alpha, self.eps = number("alpha", alpha), number("eps", eps)
        self.weight_decay, self.momentum = number("weight_decay", weight_decay), number("momentum", momentum)
        self.centered, self.maximize = centered, maximize

    def initial_state(self, shape: tuple[int, ...]) -> Mapping[str, Any]:
        needed = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return {name: 0 for name, is_needed in needed.items() if is_needed}

    def apply(self, parameter: Any, grad: Any, state: Arrays, lr: Any) -> Any:
        grad = _of_objective(parameter, grad, self.weight_decay, self.maximize)
        square = state["square_avg"] = _mean_square(state["square_avg"], grad, self.alpha)
        if self.centered:
            mean = state["grad_avg"] = _mean(state["grad_avg"], grad, self.alpha)
            square = square - mean * mean
        change = grad / (np.sqrt(square) + self.eps)
        if self.momentum:
            change = state["momentum_buffer"] = self.momentum * state["momentum_buffer"] + change
        return parameter - lr * change


class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    def __init__(
        self,
        lr: float | Schedule = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr)
        self.lr_decay, self.weight_decay = number("lr_decay", lr_decay), number("weight_decay", weight_decay)
        self.initial_accumulator_value = number("initial_accumulator_value", initial_accumulator_value)
        self.eps, self.maximize = number("eps", eps), maximize

    def initial_state(self, shape: tuple[int, ...]) -> Mapping[str, Any]:
        return {"sum": self.initial_accumulator_value}

    def apply(self, parameter: Any, grad: Any, state: Arrays, lr: Any) -> Any:
        grad = _of_objective(parameter, grad, self.weight_decay, self.maximize)
        total = state["sum"] = state["sum"] + grad * grad
        if self.lr_decay:
            lr = (lr / (1 + (state["step"] - 1) * self.lr_decay)).astype(grad.dtype)
        moved = parameter - lr * grad / (np.sqrt(total) + self.eps)
        # This changes no value, but shows the compiler that the unused rows of a table stay as they are.
        return np.where(grad == 0, parameter, moved) if self.eps else moved


class Lion(Optimizer):
    """Steps by the sign of a blend of the gradient and its running mean. Weight decay is as in AdamW."""

    def __init__(
        self,
        lr: float | Schedule = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr)
        self.betas, self.weight_decay, self.maximize = _betas(betas), number("weight_decay", weight_decay), maximize

    def initial_state(self, shape: tuple[int, ...]) -> Mapping[str, Any]:
        return {"exp_avg": 0}

    def apply(self, parameter: Any, grad: Any, state: Arrays, lr: Any) -> Any:
        grad = _of_objective(parameter, grad, 0, self.maximize)
        change = np.sign(_mean(state["exp_avg"], grad, self.betas[0]))
        state["exp_avg"] = _mean(state["exp_avg"], grad, self.betas[1])
        return parameter - lr * (change + self.weight_decay * parameter if self.weight_decay else change)


def _of_objective(parameter: Any, grad: Any, weight_decay: float, maximize: bool) -> Any:
    """The gradient of what is minimized: the loss or its negative, plus the penalty on the parameter's square."""
    grad = -grad if maximize else grad
    return grad + weight_decay * parameter if weight_decay else grad


def _mean(old: Any, grad: Any, kept: float) -> Any:
    return old + (1 - kept) * (grad - old)


def _mean_square(old: Any, grad: Any, kept: float) -> Any:
    """Without a difference, which would turn a square that overflowed into NaN."""
    return kept * old + (1 - kept) * grad * grad


def _bias_corrections(betas: tuple[float, float], step: np.ndarray, dtype: DType) -> list[np.ndarray]:
    """What Adam divides its two running means by. They are worked out in float64, as a power is close to 1 at first."""
    return [(1 - beta**step).astype(dtype) for beta in betas]


def _betas(betas: Any) -> tuple[float, float]:
    if np.shape(betas) != (2,):
        raise InvalidValueError(f"betas must be two numbers, not {betas!r}", user_source())
    return number("betas[0]", betas[0], below=1), number("betas[1]", betas[1], below=1)
