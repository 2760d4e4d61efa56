"""Finds this machine's CPU, compilers and torch. It needs no op."""
