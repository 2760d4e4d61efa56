"""Finds the GPUs and the CUDA compilers, and chooses a compiler for GPUs or for a list."""
