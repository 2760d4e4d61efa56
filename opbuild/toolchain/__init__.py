"""Finds this machine's CPU, compilers and torch, independently of any op."""
