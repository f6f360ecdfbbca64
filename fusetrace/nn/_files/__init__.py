"""Weights and checkpoints as files. docs/checkpoints.md has the format."""

from fusetrace.nn._files._checkpoints import load_checkpoint, read_header, save_checkpoint
from fusetrace.nn._files._weights import load_weights, save_weights

__all__ = ["load_checkpoint", "load_weights", "read_header", "save_checkpoint", "save_weights"]
