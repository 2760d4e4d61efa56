"""Describes, as data, the CPU targets and GPU architectures that an op can be built for."""
