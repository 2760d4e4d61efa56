"""Thin probes of the machine and its tools. They return frozen values and decide nothing."""
