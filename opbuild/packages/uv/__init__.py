"""Stands in front of uv: gives its builds the project's torch, and checks what it has installed."""
