"""Decides how many threads a CPU step uses: a rank's share of the cores, under any launcher. It needs no torch."""
