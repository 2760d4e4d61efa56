"""From a definition to an open library: search the stores, and on a miss build an entry."""
