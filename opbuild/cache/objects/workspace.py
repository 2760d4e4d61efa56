"""Describes the place in which compile commands run: their toolchain, their folders and their cache."""

from __future__ import annotations

import enum
import functools
import glob
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opbuild.base import settings
from opbuild.cache.deps import lists
from opbuild.cache.deps.inputs import Words
from opbuild.cache.deps.preprocessor import Preprocessor
from opbuild.cache.deps.recorder import Owners
from opbuild.cache.objects.command import Command, Written
from opbuild.cache.store.layout import Origin, Store
from opbuild.toolchain.chosen import Identity, Toolchain

_OPBUILD = Path(__file__).parents[2]


class CheckoutUse(enum.Enum):
    """What becomes of the checkout after the build. It decides if an object with another checkout's paths will do."""

    IN_USE = "the result runs from there, and its sources get edited and debugged"
    KEPT = "the result is installed elsewhere, but could still open a file beside __FILE__"
    TEMPORARY = "it is removed after the build"


@dataclass(frozen=True)
class Workspace:
    """The setting in which a Core runs commands. It is pickled and sent to the server's process."""

    folder: Path  # private to this build
    label: str  # for messages, and for the name of the cache's folder
    toolchain: Toolchain
    cache: Store
    torch_folders: Sequence[str] = ()  # the folders of torch and of Python, as the commands spell them
    runs_in: Path | None = None  # the commands' working directory, if different from `folder`
    checkout: Path | None = None  # the project's root. If set, objects are shared between checkouts and environments.
    checkout_use: CheckoutUse = CheckoutUse.IN_USE
    links: Mapping[str, str] = field(default_factory=dict)  # symlink name -> folder whose path a tool rejects
    stand_ins: Mapping[str, Path] = field(default_factory=dict)  # generated file -> the source that it includes
    lasting_outputs: Mapping[str, str] = field(default_factory=dict)  # object -> where it is first written
    commands: Sequence[Command] = ()  # the commands that are known in advance
    lighter_headers: Path | None = None  # torch's folder, if OPBUILD_FAST_BUILD is set
    precompiles: bool = False  # whether the user has asked to precompile each C++ source's preamble
    keeps_going: bool = False  # whether waiting compiles still start after a failure

    @property
    def cwd(self) -> Path:
        return self.runs_in or self.folder

    @property
    def home_of_paths(self) -> Path | None:
        """Return the folder that two builds must share for an object that holds paths to serve both."""
        return self.checkout

    @functools.cached_property
    def owners(self) -> Owners:
        """Return the folders whose files are not the op's own: torch's, Python's, CUDA's and opbuild's."""
        pythons = [each for each in self.torch_folders if os.path.exists(f"{each}/Python.h")]
        torchs = [each for each in self.torch_folders if each not in pythons]
        kit = self.toolchain.toolkit
        # A toolkit may lie in /usr/local, where the user's own headers lie too.
        of_toolkit = [each for each in kit.folders if each != "/usr/local/include"] if kit else []
        of_wheels = (f"{wheel}/{part}" for wheel in self.toolchain.wheels for part in ("include", "lib"))
        torchs += [each for each in of_wheels if os.path.realpath(each) not in of_toolkit]
        return Owners(versioned=(str(self.folder), str(self.cache.headers), *torchs), stamped=(*pythons, *of_toolkit))

    @functools.cached_property
    def stores(self) -> Sequence[Store]:
        """Return the stores to read objects from: the cache, and then those in OPBUILD_PATH."""
        return self.cache, *(Store(root, Origin.PREBUILT) for root in settings.read_only_stores())

    @functools.cached_property
    def installed_folders(self) -> Sequence[str]:
        """Return opbuild's folder and each folder of installed packages, such as a package's build requirements."""
        holders = (entry for entry in map(os.path.abspath, sys.path) if glob.glob("*.dist-info", root_dir=entry))
        found = (str(_OPBUILD), *holders) if self.checkout else ()
        return [folder for folder in found if not Path(f"{self.checkout}/x").is_relative_to(folder)]

    def movable_folders(self, named: Sequence[str]) -> Sequence[str]:
        """Return the folders whose paths are left out of an object's key: the checkout, then the environment's.

        `named` are the command's paths. Their order, and not that of sys.path, numbers the folders of packages.
        """
        if not self.checkout:
            return ()
        packages = str(self.toolchain.torch.folder.parent) if self.toolchain.torch else ""
        kit = self.toolchain.toolkit
        of_environment = [
            packages,
            sysconfig.get_path("include"),
            f"{sys.prefix}/include" if sys.prefix != sys.base_prefix else "",
            kit.home if kit and kit.origin == "pip" else "",
        ]
        for path in named:
            is_known = any(f"{path}/".startswith(f"{folder}/") for folder in filter(None, of_environment))
            holders = [folder for folder in self.installed_folders if f"{path}/".startswith(f"{folder}/")]
            # opbuild's folder may lie among torch's packages, but gets the same placeholder wherever it lies.
            if holders and holders[0] not in of_environment and (holders[0] == str(_OPBUILD) or not is_known):
                of_environment.append(holders[0])
        return str(self.checkout), *(
            path for each in of_environment for path in (each, each and os.path.realpath(each))
        )

    @functools.cached_property
    def _identify(self) -> Callable[[Words], Identity]:
        return functools.cache(self.toolchain.identify)

    def identity_of(self, command: Command) -> Identity:
        """Return the identity of the command's programs. The answer is cached, as finding it runs the programs."""
        program = self.toolchain.compiler_in(command.compiler)
        located = (str(self.cwd / word) if "/" in word and word[0] != "-" else word for word in program)
        return self._identify((*located, *self.toolchain.flags_for_identity(command.compiler[len(program) :])))

    def host_of(self, command: Command) -> Words:
        """Return the C++ compiler that goes with this command, without its flags."""
        if command.is_cuda:
            return self.toolchain.cxx or ("c++",)
        return self.toolchain.compiler_in(command.compiler)

    def command_for(self, written: Written) -> Command | None:
        """Return the Command, or None if its dependencies cannot be tracked, as when nvcc compiles a C++ source."""
        if self.toolchain.is_nvcc(written.compiler) != written.input.endswith(".cu"):
            return None
        name, given = written.input, Path(self.real_path(written.input))
        if given.parent == self.folder:  # a symlink there replaces a source whose path ninja cannot take
            name = os.readlink(given) if given.is_symlink() else given.name
        return Command(written.compiler, name, written.output, self.stand_ins.get(name) or Path(self.real_path(name)))

    def real_path(self, path: str) -> str:
        """Return the absolute path for a path in a command, with any name from `links` replaced by its folder."""
        first, slash, rest = (path := re.sub(r"^(?:\./+)+(?=.)", "", path)).partition("/")
        return self.links[first] + slash + rest if first in self.links else os.path.join(self.cwd, path)

    def with_real_paths(self, output: str) -> str:
        """Return a tool's output, with each name from `links` replaced by its folder."""
        links = self.links
        return re.sub(r"(?<![\w/.])(?:\./)?(\w+)/", lambda at: f"{links[at[1]]}/" if at[1] in links else at[0], output)

    def take_depfile(self, depfile: str) -> list[str]:
        """Delete a depfile and return the real paths that it lists, or [] if the compiler wrote no depfile."""
        path = self.cwd / depfile
        text = os.fsdecode(path.read_bytes()) if path.exists() else ""
        path.unlink(missing_ok=True)
        return list(map(self.real_path, lists.listed_in_depfile(text)))

    def preprocessor(self, command: Command) -> Preprocessor:
        return Preprocessor(self.label, self.host_of(command), command.compiler, command.input, self.folder, self.cwd)
