"""Questions to the machine and its tools. Some run a small trial compile; none chooses a target."""
