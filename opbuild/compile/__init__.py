"""From a definition and probes to a plan, and from a plan to a library. The only user of cpp_extension."""
