"""Finds out from the tools' own lists which files a build read."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from opbuild.compile.commands import Commands, Unit
from opbuild.compile.plan import Plan
from opbuild.errors import OpBuildError
from opbuild.ops import digest, flag_paths, includes, recording
from opbuild.ops.dependencies import HEADER, LIBRARY, Dependency, SearchFolders

# Before a blank, each backslash of the name is doubled and one more is added.
_ESCAPE = re.compile(r"(?P<doubled>(?:\\\\)*)\\(?P<blank>[ \t])|\\(?P<sign>[#:])|\$\$")


def _unescaped(escape: re.Match[str]) -> str:
    if escape["blank"]:
        return escape["doubled"][::2] + escape["blank"]
    return escape["sign"] or "$"


def listed_in_depfile(text: str) -> list[str]:
    """The prerequisites of the first rule in make's syntax, as compilers write it."""
    first_rule = re.split(r"(?<!\\)\n", text.lstrip(), maxsplit=1)[0]
    prerequisites = first_rule.replace("\\\n", " ").partition(":")[2]
    words = re.findall(r"(?:\\[ \t#:]|[^ \t\n])+", prerequisites)
    return [_ESCAPE.sub(_unescaped, word) for word in words]


def listed_by_linker(text: str) -> Iterator[str]:
    """The files in the trace of GNU ld, gold, lld or mold."""
    for line in text.splitlines():
        line = line.removeprefix("trace: ")
        # A file stands alone, or as "-lf (FILE)", "(FILE)member" or "FILE(member)".
        for path in (line, *re.findall(r"^(?:-l\S+ )?\((.*)\)", line), line.rpartition("(")[0]):
            if os.path.isabs(path) and os.path.isfile(path):
                yield path
                break


class FilesRead:
    """The reader of one build's lists. Make it before the build, so that it can tell what changes meanwhile."""

    def __init__(self, plan: Plan, commands: Commands, folder: Path) -> None:
        self._plan, self._commands, self._folder = plan, commands, folder
        self._started = time.time()
        self.source_digests = {source: digest.of_file(source) for source in plan.sources}
        supplied = [str(folder), *commands.supplied_folders, *(plan.toolkit.folders if plan.toolkit else ())]
        self._supplied = tuple(f"{each}/" for each in (*supplied, *map(os.path.realpath, supplied)))
        self._real_folder = functools.cache(os.path.realpath)

    def _changed_meanwhile(self, path: str | Path) -> OpBuildError:
        summary = f"the sources of {self._plan.op} changed while it was built"
        return OpBuildError(summary, found=str(path), fix="run again")

    def _real_path(self, listed: str) -> str:
        if listed.startswith("../"):  # ccache's base_dir makes every path relative to the build folder
            return os.path.normpath(self._folder / listed)
        return self._commands.real_paths(listed)

    def _is_supplied(self, path: str) -> bool:
        """Whether the file is the build folder's, torch's, Python's or the toolkit's, and so no input of the op."""
        if not os.path.isabs(path) or os.path.normpath(path).startswith(self._supplied):
            return True
        return f"{self._real_folder(os.path.dirname(path))}/".startswith(self._supplied)

    def _record(self, kind: str, paths: Iterable[str]) -> tuple[Dependency, ...]:
        """The contents are read only now, so a file that was written since the build began proves nothing."""
        inputs = [path for path in paths if not self._is_supplied(path)]
        recorded = recording.record(SearchFolders(self._plan.inputs), kind, inputs)
        for path in inputs:
            if self._started <= os.stat(path).st_ctime <= time.time():
                raise self._changed_meanwhile(path)
        return recorded

    def by_compiler(self, unit: Unit) -> tuple[Dependency, ...]:
        plan = self._plan
        if digest.of_file(unit.source) != self.source_digests[unit.source]:
            raise self._changed_meanwhile(unit.source)
        depfile = self._folder / unit.depfile
        text = os.fsdecode(depfile.read_bytes()) if depfile.exists() else ""
        listed = list(map(self._real_path, listed_in_depfile(text)))
        if str(unit.source) not in listed:
            needed, fix = "a compiler that lists what it reads, with -MD", "take -MF or -MT out of its flags"
            raise OpBuildError(f"cannot tell what {plan.op} was built from", needed, fix=fix)
        return self._record(HEADER, [*listed, *flag_paths.files_named_in((*plan.cxx_flags, *plan.nvcc_flags))])

    def by_nvrtc(self) -> tuple[Dependency, ...]:
        """NVRTC lists nothing, so every file that its source may include counts."""
        if not self._plan.nvrtc_inputs:
            return ()
        reached = includes.reached_from([str(self._plan.nvrtc_inputs.device_source)], [])
        return self._record(HEADER, [path for path, _ in reached])

    def by_linker(self, trace: Path) -> tuple[Dependency, ...]:
        listed = listed_by_linker(os.fsdecode(trace.read_bytes()))
        return self._record(LIBRARY, [*listed, *flag_paths.files_named_in(self._plan.link_flags)])
