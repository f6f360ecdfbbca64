"""Runs programs on NVIDIA GPUs. Importing this needs neither a GPU nor the `cuda` extra."""
