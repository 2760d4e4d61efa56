"""Holds the optimizers' guards that look at a caller's frame or at the heap."""
