"""Installs packages: builds them for the installed torch, and lets pip go on only with wheels that load."""
