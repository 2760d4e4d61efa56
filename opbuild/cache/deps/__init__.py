"""Records what a command read, and tells whether that has changed."""
