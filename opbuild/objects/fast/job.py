"""Describes one unit for the search for a fast command. That runs in a child process, so a job pickles."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from opbuild.deps import scanner
from opbuild.deps.header_names import HeaderNames
from opbuild.deps.inputs import Words
from opbuild.deps.recorder import Files
from opbuild.objects.command import Command, Workspace
from opbuild.objects.fast import expansion
from opbuild.objects.fast.expansion import Owner, PreprocessedFile
from opbuild.system import digest, tools

TIMEOUT = 1800  # seconds, for all of torch's headers on a slow machine
_NAME_FLAG = "-DTORCH_EXTENSION_NAME="


class NoFastCommand(Exception):
    """The unit must be compiled in the ordinary way. Any text says why, and is for the user."""


def with_flags(command: Words, flags: Iterable[str]) -> Words:
    """Return the command with these flags before torch's own folders, which are the first that -isystem names."""
    first = command.index("-isystem")
    return (*command[:first], *flags, *command[first:])


def without_name(command: Words) -> Words:
    """Return the command, less what differs between ops that can share headers."""
    return tuple(word for word in command if not word.startswith((_NAME_FLAG, "--threads=")))


def write_files(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(text))


@dataclass(frozen=True)
class HeaderJob:
    """A unit, and what is known of its build."""

    workspace: Workspace
    command: Command
    passes: list[Words]  # of its preprocessor; that for the host comes last
    named_by_op: list[str]
    searched: list[str]  # the folders, the op's and this machine's, in which a file could hide one of torch's

    @functools.cached_property
    def files(self) -> Files:
        return Files(scanner.Scanner(), self.workspace.owners, self.named_by_op)

    @functools.cached_property
    def _header_names(self) -> HeaderNames:
        return HeaderNames(())

    def _owner(self, path: str) -> Owner:
        return Owner(is_own=True) if self.files.is_own(path) else Owner(torchs_name=self._header_names.torchs(path))

    def expanded(self, command: Words) -> PreprocessedFile | None:
        """Return the unit as this pass of its preprocessor reads it, or None if that fails."""
        output = self.workspace.folder / f"{self.command.name}.expanded"
        words = [*command, "-dD", "-dI", "-w", self.command.input, "-o", output.name]
        if tools.ask(words, cwd=self.workspace.folder, timeout=TIMEOUT).problem:
            return None
        try:
            return expansion.parse(output.read_bytes(), self.workspace.real_path, self._owner)
        finally:
            output.unlink()

    def state_of(self, paths: Iterable[str], names: Iterable[str]) -> str:
        """Return a digest that changes when one of these files does, or when one appears that can hide any of the
        names.
        """
        view = scanner.Scanner()
        grouped = view.grouped(names)
        hiding = [(folder, held) for folder in self.searched if (held := view.held_by(folder, grouped))]
        statuses = [(path, view.status(path)) for path in sorted(paths)]
        return digest.for_value(
            [hiding, [status and (path, status.st_size, status.st_mtime) for path, status in statuses]]
        )
