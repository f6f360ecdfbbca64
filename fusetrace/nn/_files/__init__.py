"""Weights and checkpoints as files."""
