"""Holds the optimizer code that inspects the call stack or the heap, to detect FSDP, Accelerate and others."""
