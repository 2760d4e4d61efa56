"""Builds an op's entry: its spec, its plan, its commands, the link and the checks."""
