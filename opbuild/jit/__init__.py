"""Gives a running job its op: finds a stored entry, or builds a new one. It knows no particular op."""
