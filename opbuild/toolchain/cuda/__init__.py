"""Finds the GPUs and the CUDA compilers, and chooses a compiler for those GPUs or for a list of architectures."""
