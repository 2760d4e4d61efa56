"""Defines opbuild's own Adam libraries, checks them against known values, and binds them to torch's tensors."""
