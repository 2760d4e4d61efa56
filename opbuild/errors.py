"""Defines the exceptions, the logger, and `announce`, which prints a message for the user."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Sequence

logger = logging.getLogger("opbuild")

_MOST_FINDINGS = 15


class OpBuildError(RuntimeError):
    """A failure of a probe, a build or a load. The text says what was needed, what was found and what to do.

    The parts are also attributes: `summary`, `needed`, `found` (a tuple of lines), `fix`, and `log`, which is the path
    of the build's whole output. Every part except `summary` may be empty.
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
    """An op that opbuild cannot build, though torch or DeepSpeed may be able to build it."""


class MissingFile(OpBuildError, FileNotFoundError):
    """A source or a folder that does not exist.

    This class and the next three also inherit from the built-in exception that torch raises in the same case. Packages
    catch that exception to fall back to pure Python.
    """


class NoToolkit(OpBuildError, OSError):
    """The lack of a suitable CUDA compiler."""


class NotImportable(OpBuildError, ImportError):
    """A Python module that was built but cannot be imported."""


class NotOpenable(OpBuildError, OSError):
    """A library that was built but cannot be opened."""


class SourcesChanged(OpBuildError):
    """A change of an input during a build. The build is worth trying again."""

    @classmethod
    def during_build(cls, op: str, *paths: str) -> SourcesChanged:
        fix = "run again once nothing writes to them"
        return cls(f"the sources of {op} changed while it was built", found=paths, fix=fix)


def announce(text: str) -> None:
    """Print a message for the user on stderr. It is one write, so that the messages of several ranks do not mix."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a daemon may have no stderr
        sys.stderr.write(f"opbuild: {text}\n")
        sys.stderr.flush()


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
