"""What can be built for: CPU targets and GPU architectures, as data."""
