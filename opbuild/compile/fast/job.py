"""One unit as the search for a quicker compile sees it. That search runs in a child process, so a job pickles."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from opbuild.compile.commands import Unit, Words, with_real_paths
from opbuild.compile.fast import expansion
from opbuild.compile.fast.expansion import Owner, Reading
from opbuild.compile.tracking.interfaces import HeaderNames
from opbuild.compile.tracking.recording import Files
from opbuild.ops import digest, scanner
from opbuild.probe import tools
from opbuild.store.layout import Store

PATIENCE = 1800  # seconds, for all of torch's headers on a slow machine
_NAME_FLAG = "-DTORCH_EXTENSION_NAME="


class NoShortcut(Exception):
    """The unit must be compiled in the ordinary way. Any text says why, and is for the user."""


def with_flags(command: Words, flags: Iterable[str]) -> Words:
    """The flags go before torch's own folders, which are the first that -isystem names."""
    first = command.index("-isystem")
    return (*command[:first], *flags, *command[first:])


def without_name(command: Words) -> Words:
    """Less what differs between ops that can share headers."""
    return tuple(word for word in command if not word.startswith((_NAME_FLAG, "--threads=")))


def write_files(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(text))


@dataclass(frozen=True)
class Job:
    """A unit, and what is known of its build."""

    unit: Unit
    passes: list[Words]  # of its preprocessor; that for the host comes last
    folder: Path  # the build's
    links: dict[str, str]
    supplied: list[str]  # the folders of torch, Python, the toolkit, the build and the cache's headers
    named_by_op: list[str]
    searched: list[str]  # the folders, the op's and this machine's, in which a file could hide one of torch's
    tools: str  # a digest of the compilers, the target, torch and Python
    is_clang: bool
    cache: Store | None
    trims: bool
    precompiles_at_once: bool

    @functools.cached_property
    def files(self) -> Files:
        return Files(scanner.Scanner(), self.supplied, self.named_by_op)

    @functools.cached_property
    def _header_names(self) -> HeaderNames:
        return HeaderNames(())

    def _owner(self, path: str) -> Owner:
        return Owner(is_own=True) if self.files.is_own(path) else Owner(torchs_name=self._header_names.torchs(path))

    def _real_path(self, listed: str) -> str:
        return listed if os.path.isabs(listed) else os.path.join(self.folder, with_real_paths(listed, self.links))

    def expanded(self, command: Words) -> Reading | None:
        """The unit as this pass of its preprocessor reads it, or None if that fails."""
        output = self.folder / f"{self.unit.name}.expanded"
        words = [*command, "-dD", "-dI", "-w", self.unit.input, "-o", output.name]
        if tools.ask(words, cwd=self.folder, patience=PATIENCE).problem:
            return None
        try:
            return expansion.parse(output.read_bytes(), self._real_path, self._owner)
        finally:
            output.unlink()

    def state_of(self, paths: Iterable[str], names: Iterable[str]) -> str:
        """A digest that changes when one of these files does, or when one appears that can hide any of the names."""
        view = scanner.Scanner()
        grouped = view.grouped(names)
        hiding = [(folder, held) for folder in self.searched if (held := view.held_by(folder, grouped))]
        statuses = [(path, view.status(path)) for path in sorted(paths)]
        return digest.of_value(
            [hiding, [status and (path, status.st_size, status.st_mtime) for path, status in statuses]]
        )
