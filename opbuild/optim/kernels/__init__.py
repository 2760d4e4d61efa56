"""Our own ops: their definitions, C interface and known values, which need no torch, and their bindings to torch."""
