"""Reads the small files under /proc and /sys that describe cores and control groups."""

from __future__ import annotations

ROOT = ""  # a prefix for every path; the tests set it to a folder of recorded /proc and /sys files


def read(path: str) -> str:
    """Return a file's text, or "" if the file is missing or forbidden, or belongs to a process that has ended."""
    try:
        with open(ROOT + path, "rb", buffering=0) as file:  # binary mode opens faster, and warm loads call this
            return file.read().decode(errors="surrogateescape")
    except OSError:
        return ""


def cpu_list(text: str) -> frozenset[int]:
    """Parse a list of CPUs in the kernel's syntax, such as "0-3,8"."""
    spans = [span.split("-") for span in text.strip().split(",") if span]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
