"""Holds the import hooks, and the code that inspects the call stack to recognise a setup script."""
