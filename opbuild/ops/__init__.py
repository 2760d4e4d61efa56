"""What an op is: its definition, its flags, the digest of its sources, and the two ops that opbuild brings."""
