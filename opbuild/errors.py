"""Defines the exceptions, and the way that opbuild speaks to a user."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Sequence

logger = logging.getLogger("opbuild")

_MOST_FINDINGS = 15


class OpBuildError(RuntimeError):
    """A probe, build or load failed. The text says what was needed, what was found and what to do.

    The parts are also attributes: `summary`, `needed`, `found` (a tuple of lines), `fix`, and `log`, which is the path
    of the build's whole output. Any but the first may be empty.
    """

    def __init__(
        self, summary: str, needed: str = "", found: str | Sequence[str] = (), fix: str = "", log: str = ""
    ) -> None:
        findings = (found,) if isinstance(found, str) else tuple(found)
        # Pickle rebuilds an exception from `args`.
        super().__init__(summary, needed, findings, fix, log)
        self.summary, self.needed, self.found, self.fix, self.log = summary, needed, findings, fix, log

    def __str__(self) -> str:
        found = list(self.found)
        if len(found) > _MOST_FINDINGS:
            found[_MOST_FINDINGS:] = [f"... and {len(found) - _MOST_FINDINGS} more"]
        rows = [
            ("needed", self.needed),
            *(("" if i else "found", text) for i, text in enumerate(found)),
            ("fix", self.fix),
            ("log", self.log),
        ]
        return "\n".join([f"opbuild: {self.summary}", *(f"  {label:<8}{text}" for label, text in rows if text)])


class Unsupported(OpBuildError):
    """opbuild cannot build this as torch or DeepSpeed would, though they may be able to."""


class MissingFile(OpBuildError, FileNotFoundError):
    """A source or a folder does not exist.

    This and the next few are also of the type that torch raises, which packages catch to fall back to Python.
    """


class NoToolkit(OpBuildError, OSError):
    """No CUDA compiler suits."""


class NotImportable(OpBuildError, ImportError):
    """A Python module was built, and cannot be imported."""


class NotOpenable(OpBuildError, OSError):
    """A library was built, and cannot be opened."""


class SourcesChanged(OpBuildError):
    """An input changed during a build, which is therefore worth trying again."""

    @classmethod
    def during_build(cls, op: str, *paths: str) -> SourcesChanged:
        fix = "run again once nothing writes to them"
        return cls(f"the sources of {op} changed while it was built", found=paths, fix=fix)


def announce(text: str) -> None:
    """Say in one line why the program stands still. One write, so the lines of many ranks stay whole."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a daemon may have no stderr
        sys.stderr.write(f"opbuild: {text}\n")
        sys.stderr.flush()


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
