"""Preprocesses one source for the choice of a fast command, and keeps notes about the source in the cache."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from opbuild.base.system import digest, records, tools
from opbuild.cache.deps.inputs import Words
from opbuild.cache.deps.recorder import Files
from opbuild.cache.objects.command import Command
from opbuild.cache.objects.fast.preprocessed import Preprocessed
from opbuild.cache.objects.workspace import Workspace
from opbuild.cache.store.layout import SHORT
from opbuild.toolchain.cuda.toolkit import place_of_nvcc

NAME_FLAG = "-DTORCH_EXTENSION_NAME="
_TIMEOUT = 600  # seconds, for all of torch's headers from a slow file system
_LIFE_OF_A_NOTE = 86400  # seconds
# The first flag saves a quarter of gcc's time. The second makes the output name any precompiled header that gcc uses.
_FOR_GCCS_PREPROCESSOR = ("-ftrack-macro-expansion=0", "-fpch-preprocess")


def write_files(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(text))


def _shared_words(command: Command) -> list[str]:
    """Return the command without the op's name, -I folders and threads, so that ops can share headers and notes."""
    return [
        word for word in command.compiler if not word.startswith((NAME_FLAG, "-I", "--threads=", "--split-compile="))
    ]


class HeaderJob:
    """One compile of a source that may include torch's headers."""

    def __init__(self, workspace: Workspace, command: Command, files: Files) -> None:
        self.workspace, self.command, self.files = workspace, command, files
        self.host = workspace.host_of(command)
        self._programs, self.is_clang = workspace.identity_of(command)
        self.listed: set[str] = set()  # the ordinary compile's dependencies, filled in by `ordinary`

    def compiler_with(self, flags: Iterable[str]) -> Words:
        """Return the compile's words with `flags` inserted before the existing flags."""
        words = self.command.compiler
        place = place_of_nvcc(words) + 1 if self.command.is_cuda else len(self.host)
        return (*words[:place], *flags, *words[place:])

    @functools.cached_property
    def flags_key(self) -> str:
        return digest.for_value([self._programs, _shared_words(self.command)])

    @functools.cached_property
    def real_flags(self) -> list[str]:
        """Return the commands that the compiler's driver would run, with any flags from a wrapper or a config file."""
        question = [*_shared_words(self.command), "-###", "-S", "-x", "c++", os.devnull, "-o", os.devnull]
        answer = tools.ask(question, cwd=self.workspace.cwd).output
        folders = (os.path.realpath(self.workspace.cwd), str(self.workspace.cwd))
        return [line.replace(folders[0], "").replace(folders[1], "") for line in answer.splitlines() if line[:1] == " "]

    def preprocess(self, command: Iterable[str], file: str = "") -> Preprocessed | None:
        """Run a command with -E on `file`, or else on the source. Return the parsed output, or None after a failure."""
        workspace, output = self.workspace, self.workspace.folder / f"scratch/{os.urandom(4).hex()}.ii"
        manner = ("-dD", "-dI", "-w", *(() if self.is_clang else _FOR_GCCS_PREPROCESSOR))
        try:
            words = [*command, *manner, file or self.command.input, "-o", str(output)]
            if tools.ask(words, cwd=workspace.cwd, timeout=_TIMEOUT).problem:
                return None
            return Preprocessed(output.read_bytes(), workspace.real_path, self.files.is_own)
        finally:
            output.unlink(missing_ok=True)

    @functools.cached_property
    def _passes(self) -> list[Words]:
        return self.workspace.preprocessor(self.command).passes

    def passes_with(self, flags: Iterable[str]) -> list[Words]:
        """Return the command of each preprocessor pass, with `flags` inserted first. The host pass comes last."""
        place = 1 if self.command.is_cuda else len(self.host)
        return [(*words[:place], *flags, *words[place:]) for words in self._passes]

    @functools.cached_property
    def ordinary(self) -> list[Preprocessed]:
        """Return each preprocessor pass's output with the ordinary flags, or [] if a pass fails or has no preamble."""
        units = []
        for words in self._passes:
            depfile = f"{self.workspace.folder}/scratch/{os.urandom(4).hex()}.d"
            unit = self.preprocess([*words, "-MD", "-MF", depfile])
            if not (unit and unit.preamble and (listed := self.workspace.take_depfile(depfile))):
                return []
            units.append(unit)
            self.listed.update(listed)
        return units

    def _note(self, about: object) -> Path:
        return self.workspace.cache.headers / f"{digest.for_value([self.flags_key, about])[:SHORT]}.json"

    def recall(self, about: object) -> Any:
        """Return the value that a build with the same flags has saved under `about` in the last day, or None."""
        with contextlib.suppress(OSError):
            if time.time() - (path := self._note(about)).stat().st_mtime < _LIFE_OF_A_NOTE:
                note = records.read(path)
                if note.get("checksum") == digest.for_value([about, note.get("value")]):
                    return note.get("value")
        return None

    def remember(self, about: object, value: object) -> None:
        records.write(self._note(about), {"value": value, "checksum": digest.for_value([about, value])})
