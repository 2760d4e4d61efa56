"""Searches the stores and opens an op. A warm load needs no more."""
