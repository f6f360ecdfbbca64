"""The schedule and the code of kernels for NVIDIA GPUs."""
