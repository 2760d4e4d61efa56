"""Implements the `opbuild` command, with one module for each subcommand."""
