"""Builds ops ahead of time, from names or recordings, into the cache, a prebuilt store or a wheel."""
