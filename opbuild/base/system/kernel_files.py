"""Reads the small files under /proc and /sys that describe cores and control groups."""

from __future__ import annotations

ROOT = ""  # the tests put a recorded machine here


def read(path: str) -> str:
    """Return the file's text.

    It is empty if the file is missing or forbidden, or belongs to a process that has ended.
    """
    try:
        with open(ROOT + path, "rb", buffering=0) as file:  # every warm load comes here, and text files open slowly
            return file.read().decode(errors="surrogateescape")
    except OSError:
        return ""


def cpu_list(text: str) -> frozenset[int]:
    """Return the CPUs in a list of the kernel's form, such as "0-3,8"."""
    spans = [span.split("-") for span in text.strip().split(",") if span]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
