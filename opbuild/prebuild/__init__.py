"""Builds ops ahead of time, from names or recordings, for a cache, a store or a wheel."""
