"""Runs pip or uv so that packages build against the installed torch, and keeps only what passes the check."""
