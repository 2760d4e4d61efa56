"""From a definition and probes to a plan, from a plan to its commands, and from those to a library."""
