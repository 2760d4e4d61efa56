"""Describes the core's input and output: a compile command, the place where commands run, and what came of one."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from opbuild.base.diagnostics.problems import Problem
from opbuild.cache.deps import lists
from opbuild.cache.deps.inputs import Words
from opbuild.cache.deps.preprocessor import Preprocessor
from opbuild.cache.deps.recorder import Dependencies, Owners
from opbuild.cache.store.layout import Store
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait


class Command(NamedTuple):
    """The compile of one source. Relative paths start at the workspace's working directory."""

    compiler: Words  # with all its flags
    input: str
    output: str
    source: Path  # the input, or the file that the input only includes

    @property
    def words(self) -> Words:
        return (*self.compiler, "-MD", "-MF", self.depfile, "-c", self.input, "-o", self.output)

    @property
    def name(self) -> str:
        return Path(self.output).stem

    @property
    def depfile(self) -> str:
        return str(Path(self.output).with_suffix(".d"))

    @property
    def is_cuda(self) -> bool:
        return self.input.endswith(".cu")


class Result(NamedTuple):
    """What came of a command."""

    words: Words  # as it ran, or as it would have if its object had not been stored
    printed: str = ""
    problem: Problem | None = None  # why it failed
    dependencies: Dependencies | None = None  # of a compile that succeeded
    was_reused: bool = False
    files: Mapping[str, str] = {}  # the text of any that were made for these words


def with_real_paths(text: str, links: Mapping[str, str]) -> str:
    """Return a tool's output, with each link replaced by the folder that it stands for."""
    return re.sub(r"(?<![\w/.])(?:\./)?(\w+)/", lambda at: f"{links[at[1]]}/" if at[1] in links else at[0], text)


class Checkout(enum.Enum):
    """What becomes of the folder that holds the sources. It decides which of its paths an object must have right."""

    IN_USE = "the result runs from there, and its sources get edited and debugged"
    KEPT = "the result is installed elsewhere, but could still open a file beside __FILE__"
    TEMPORARY = "it is removed after the build"


@dataclass(frozen=True)
class Workspace:
    """All that the core must know besides the commands. It pickles."""

    folder: Path  # a private one
    label: str  # for messages, and for the cache's folder
    host: Words  # the C++ compiler, without flags
    toolchain: str  # a digest of the programs, their variables, and the versions of torch and Python
    cache: Store | None
    owners: Owners = field(default_factory=Owners)
    runs_in: Path | None = None  # the commands' working directory, if it is not `folder`
    bases: Sequence[str] = ()  # folders whose places are not to matter: the checkout first, then such as torch's
    checkout: Checkout = Checkout.IN_USE
    links: Mapping[str, str] = field(default_factory=dict)  # plain names for folders whose paths a tool cannot take
    stand_ins: Mapping[str, Path] = field(default_factory=dict)  # files in `folder` that only include a source
    lasting_outputs: Mapping[str, str] = field(default_factory=dict)  # where objects go whose flags leave files
    is_clang: bool = False
    nvcc_calls_clang: bool = False
    commands: Sequence[Command] = ()  # those to come, as far as they are known. It tells what is worth precompiling.
    lighter_headers: Path | None = None  # torch's folder, if lighter sets may stand in for its headers
    precompiles: bool = False  # the opening of each C++ source, whether or not that will pay

    @property
    def cwd(self) -> Path:
        return self.runs_in or self.folder

    def real_path(self, path: str) -> str:
        """Return the path by which others know a file or a folder that a command names."""
        first, slash, rest = (path := re.sub(r"^(?:\./+)+(?=.)", "", path)).partition("/")
        return self.links[first] + slash + rest if first in self.links else os.path.join(self.cwd, path)

    def listed_in(self, depfile: str) -> list[str]:
        """Return the real paths of the files in a compiler's list, or none if it has written no list."""
        path = self.folder / depfile
        text = os.fsdecode(path.read_bytes()) if path.exists() else ""
        return list(map(self.real_path, lists.listed_in_depfile(text)))

    def parse(self, words: Sequence[str]) -> Command | None:
        """Return the compile that these words ask for, or None if they do anything else, such as a link."""
        starts = (place for place, word in enumerate(words[:-3]) if word == "-c" and words[place + 2] == "-o")
        if (start := next(starts, None)) is None:
            return None
        given, output = Path(self.real_path(name := words[start + 1])), words[start + 3]
        if given.parent == self.folder:  # a link there stands for a source whose path ninja cannot take
            name = os.readlink(given) if given.is_symlink() else given.name
        compiler = options.without(
            Trait.DEPFILE, (word for word in (*words[:start], *words[start + 4 :]) if word != "-c")
        )
        return Command(compiler, name, output, self.stand_ins.get(name) or Path(self.real_path(name)))

    def preprocessor(self, command: Command) -> Preprocessor:
        return Preprocessor(self.label, self.host, command.compiler, command.input, self.folder, self.cwd)
