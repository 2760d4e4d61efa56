"""Deals with the operating system: child processes, forks, temporary folders, control groups and files."""
