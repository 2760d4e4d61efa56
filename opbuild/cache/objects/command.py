"""Describes one compile and its result, and finds the compile in a command as any build system writes it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.base.diagnostics.problems import Problem
from opbuild.base.targets import gpu
from opbuild.cache.deps.inputs import Words
from opbuild.cache.deps.recorder import Dependencies
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait

_NAME_THE_TARGET = ("-MT", "-MQ", "--dependency-target-name")
# With any of these flags, the output is not an object, or the depfile is requested in a rare spelling.
_NOT_A_PLAIN_COMPILE = re.compile(r"-(?:E|S|MM?|fsyntax-only|-?dryrun|###|MJ.*|M[FTQ].+|Wp,-M.*|)")


class Command(NamedTuple):
    """The compile of one source. Relative paths start at the workspace's working directory."""

    compiler: Words  # with all its flags
    input: str
    output: str
    source: Path  # the real source file. The input is either this file or a stand-in that includes this file.

    @property
    def words(self) -> Words:
        return (*self.compiler, "-MD", "-MF", self.depfile, "-c", self.input, "-o", self.output)

    @property
    def name(self) -> str:
        return Path(self.output).stem

    @property
    def depfile(self) -> str:
        return f"{self.output}.d"

    @property
    def is_cuda(self) -> bool:
        return self.input.endswith(".cu")

    @property
    def architectures(self) -> int:
        """Return for how many GPU architectures nvcc compiles the source, or 1 for any other compile."""
        named = options.for_architectures(self.compiler) if self.is_cuda else ()
        return max(1, len(gpu.named_in(word for option in named for word in option)))


class CommandResult(NamedTuple):
    """The result of running a command, or of reusing its stored object."""

    words: Words  # the command that ran, or that the stored object replaced
    printed: str = ""
    status: int = 0
    problem: Problem | None = None  # why the command failed
    dependencies: Dependencies | None = None  # set after a successful compile
    was_reused: bool = False
    files: Mapping[str, str] = {}  # the name and the text of each header that was generated for this command
    peak: int = 0  # the most memory that the command used, in bytes
    is_split: bool = False  # whether opbuild gave nvcc its --split-compile

    @property
    def line(self) -> str:
        """Return the command as a log shows it."""
        return shlex.join(self.words) + ("  # reused from an earlier build" if self.was_reused else "")


class Depfile(NamedTuple):
    """The depfile that the calling build system has requested, with flags such as -MD and -MF."""

    path: str
    targets: Sequence[str]  # in make's syntax
    has_phony_rules: bool  # whether -MP was given

    def write(self, cwd: Path, command: Command, read: set[str]) -> None:
        headers = sorted(read - {str(command.source)})
        names = list(map(_for_make, (command.input, *headers)))
        phony_rules = [f"{name}:\n" for name in names[1:]] if self.has_phony_rules else []
        text = "".join([" ".join(self.targets), ": ", " \\\n ".join(names), "\n", *phony_rules])
        (cwd / self.path).write_bytes(os.fsencode(text))


class Written(NamedTuple):
    """The parts of a compile command as a build system wrote it."""

    compiler: Words  # with all flags except the flags that name the input, the output and the depfile
    input: str
    output: str
    depfile: Depfile | None


def _for_make(path: str) -> str:
    return path.replace("$", "$$").replace("#", "\\#").replace(" ", "\\ ")


def _depfile(words: Words, output: str, naming: Sequence[Words]) -> Depfile | None:
    """Return the depfile that the words request, or None. `naming` has the options that name its targets, like -MT."""
    values = options.values_of(Trait.DEPFILE, words)
    if all(values):  # no flag such as -MD was given, and -MF alone requests no depfile
        return None
    path = next(filter(None, reversed(values)), str(Path(output).with_suffix(".d")))
    targets = [_for_make(target) if option == "-MQ" else target for option, target in naming]
    return Depfile(path, targets or [_for_make(output)], has_phony_rules="-MP" in words)


def take_apart(words: Words, cwd: Path) -> Written | None:
    """Return the parts of a command that compiles one source to an object, or None for any other command."""
    flags, sources, outputs, naming = list[Words](), list[str](), list[str](), list[Words]()
    take_a_value = (*options.having(Trait.VALUE), "-o", *_NAME_THE_TARGET)
    for option in options.with_values(words[1:], also=take_a_value):
        name = option[0]
        if _NOT_A_PLAIN_COMPILE.fullmatch(name) or (name in take_a_value and len(option) == 1):
            return None
        if name.startswith("-x") and (sources or option[-1].endswith("header")):
            return None  # moving -x before the source would change its meaning, and a header gives no object
        if name == "-o" or (name.startswith("-o") and name.endswith(".o")):
            outputs.append(option[-1].removeprefix("-o") if len(option) == 1 else option[1])
        elif name in _NAME_THE_TARGET:
            naming.append(option)
        elif not name.startswith("-") and name.endswith((*options.SOURCES, ".cu")) and os.path.isfile(cwd / name):
            sources.append(name)
        elif name not in ("-c", "-MP"):
            flags.append(option)
    if "-c" not in words or len(sources) != 1 or len(outputs) > 1:
        return None
    if not outputs and any(option[0].startswith(("-o", "--output")) for option in flags):
        return None  # the output may be named in a rare spelling, such as -oname.obj
    output = outputs[0] if outputs else f"{Path(sources[0]).stem}.o"
    compiler = options.without(Trait.DEPFILE, (words[0], *(word for option in flags for word in option)))
    return Written(compiler, sources[0], output, _depfile(words, output, naming))
