"""Finds the installed packages whose libraries use torch, and checks that they suit this torch, CPU and GPU."""
