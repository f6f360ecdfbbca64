"""Optimizers, schedules and gradient clipping. Names, defaults and arithmetic are PyTorch's."""

from fusetrace.optim._clipping import clip_grad_norm, clip_grad_value
from fusetrace.optim._groups import MultiOptimizer
from fusetrace.optim._optimizer import Optimizer
from fusetrace.optim._plateau import ReduceLROnPlateau
from fusetrace.optim._rules import SGD, Adagrad, Adam, AdamW, Lion, RMSprop, SparseAdam
from fusetrace.optim._schedules import cosine_decay, exponential_decay, join_schedules, linear_schedule, step_decay

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "MultiOptimizer",
    "Optimizer",
    "RMSprop",
    "ReduceLROnPlateau",
    "SparseAdam",
    "clip_grad_norm",
    "clip_grad_value",
    "cosine_decay",
    "exponential_decay",
    "join_schedules",
    "linear_schedule",
    "step_decay",
]
