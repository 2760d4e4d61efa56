"""Decides whether a package that has torch ops works with this torch, this CPU and the GPUs."""
