"""Names the kinds of failure with their advice, and finds the kind in a tool's output."""
