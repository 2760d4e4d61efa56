"""Turns compile commands into cached object files, independently of any op."""
