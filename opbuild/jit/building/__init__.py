"""Builds an op's entry: plans the build, runs the commands, checks the library and publishes it."""
