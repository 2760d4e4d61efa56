"""Holds the Adam optimizers, which share one base class, with their kernels and their thread policy."""
