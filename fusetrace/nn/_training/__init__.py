"""Training: steps, the loop around them, and data parallelism under MPI."""

from fusetrace.nn._training._data import batches
from fusetrace.nn._training._hooks import FitState
from fusetrace.nn._training._step import train_step
from fusetrace.nn._training._trainer import Trainer

__all__ = ["FitState", "Trainer", "batches", "train_step"]
