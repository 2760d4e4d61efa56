"""Describes the toolchain that has been chosen for a build: its programs, CUDA's folders, and its identity."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Problem
from opbuild.base.system import digest, programs, stamps
from opbuild.base.targets.gpu import CudaArch, Version, dotted
from opbuild.toolchain import compiler, cpu, identity
from opbuild.toolchain.compiler import Words
from opbuild.toolchain.cuda.cuda_choice import CudaChoice
from opbuild.toolchain.cuda.nvrtc import Nvrtc
from opbuild.toolchain.cuda.toolkit import Toolkit, place_of_nvcc
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait
from opbuild.toolchain.torch_build import TorchBuild

_CHOOSES_PROGRAMS = re.compile(r"(?:^|=)-B|^-ccbin|^--compiler-bindir")
_NATIVE = "-march=native"


class Identity(NamedTuple):
    """The identity of the programs that one compile command runs."""

    digest: str  # part of each object's key; the same in every Python environment with equal tools
    is_clang: bool  # whether the C++ compiler, or nvcc's host compiler, is clang


@dataclass(frozen=True)
class Toolchain:
    """The tools of one build. `choosing.choose` makes a Toolchain for run-time builds and for packages alike."""

    cxx: Words
    torch: TorchBuild | None = None  # None for an op that uses neither torch's headers nor Python's
    cuda: CudaChoice | None = None
    nvcc_host: Words = ()
    nvcc_calls_clang: bool = False
    nvcc_flags: Words = ()  # from NVCC_PREPEND_FLAGS and NVCC_APPEND_FLAGS
    wheels: tuple[str, ...] = ()  # the folders of NVIDIA's wheels. Set only together with a toolkit.
    why_not_nvcc: str = ""  # Set only together with NVRTC.
    passed_over: tuple[Problem, ...] = ()  # why each other CUDA compiler or host compiler was rejected

    @property
    def toolkit(self) -> Toolkit | None:
        return self.cuda.compiler if self.cuda and isinstance(self.cuda.compiler, Toolkit) else None

    @property
    def nvrtc(self) -> Nvrtc | None:
        return self.cuda.compiler if self.cuda and isinstance(self.cuda.compiler, Nvrtc) else None

    @property
    def archs(self) -> tuple[CudaArch, ...]:
        return self.cuda.archs if self.cuda else ()

    @property
    def cuda_version(self) -> Version:
        return self.cuda.compiler.version if self.cuda else (0, 0)

    def cuda_header_folders(self, users: Iterable[str] = ()) -> list[str]:
        """Return the toolkit's include folders. A build with torch also gets `users`, then the wheels' (for cuBLAS)."""
        if not self.toolkit:
            return []
        for_torch = (*users, *(f"{wheel}/include" for wheel in self.wheels)) if self.torch else ()
        folders = dict.fromkeys((*self.toolkit.include_dirs, *for_torch))
        # Passing /usr/include with -isystem would break #include_next in the C++ standard library.
        return [folder for folder in folders if folder != "/usr/include" and os.path.isdir(folder)]

    def cuda_libraries(self, users: Iterable[str] = ()) -> dict[str, str]:
        """Map each CUDA library's -l name to its path. Folders are searched in the order of `cuda_header_folders`."""
        found: dict[str, str] = {}
        of_toolkit = self.toolkit.library_dirs if self.toolkit else ()
        for folder in (*of_toolkit, *users, *(f"{wheel}/lib" for wheel in self.wheels)):
            for library in sorted(Path(folder).glob("lib*.so*")):
                name = library.name.removeprefix("lib").partition(".so")[0]
                if name.startswith(("cu", "nv", "nccl")) and library.exists():
                    found.setdefault(name, str(library))
        return found

    def is_nvcc(self, command: Words) -> bool:
        if (names := self.compiler_in(command)) == self.cxx:
            return False
        return bool(self.toolkit and self.toolkit.nvcc in names) or any("nvcc" in Path(each).name for each in names)

    def compiler_in(self, command: Words) -> Words:
        """Return the command's leading words: any wrapper such as ccache, the compiler, and any flags from CXX."""

        def is_a_program(word: str) -> bool:
            return not (word.startswith(("-", "@")) or word.endswith((".o", ".cu", *options.SOURCES)))

        if self.cxx and command[: len(self.cxx)] == self.cxx:
            return self.cxx
        return (command[0], *itertools.takewhile(is_a_program, command[1:]))

    def describe(self, trial: compiler.Trial, search_paths: Mapping[str, str]) -> dict[str, object]:
        """Return the toolchain's part of an entry's key. It depends on variables like CPATH, but not on tools' paths.

        The trial's predefined macros identify the compiler, including any flags that a wrapper script adds.
        """
        flags_in_cxx = [word for word in self.cxx if word.startswith("-")]
        return {
            "target_flags": [*trial.flags, *(self.cuda.flags if self.cuda else ())],
            "compiler": compiler.version(trial.macros),
            "compiler_macros": digest.for_value(compiler.without_the_time(trial.macros)),
            "nvcc": self.toolkit.build if self.toolkit else "",
            **({"nvrtc": dotted(self.nvrtc.version)} if self.nvrtc else {}),
            "abi": self.torch.abi if self.torch else "",
            "environment": digest.for_value([dict(search_paths), flags_in_cxx, self.nvcc_flags]),
        }

    def program_stamps(self, flags: Sequence[str]) -> stamps.Stamps:
        """Stamp every program that a build with these flags runs, for the provenance of its entry."""
        hosts = filter(None, (self.cxx, self.nvcc_host))
        nvcc = identity.nvcc_files(self.toolkit.nvcc) if self.toolkit else []
        return stamps.take([*identity.program_files(hosts, flags), *nvcc])

    @staticmethod
    def flags_for_identity(flags: Words) -> Words:
        """Return only the flags that affect `identify`, so that most commands can share one cached answer."""
        wanted = (option for option in options.with_values(flags, also=("-B",)) if _CHOOSES_PROGRAMS.search(option[0]))
        is_native = any("=native" in word.lower() or "-xhost" in word.lower() for word in flags)
        return (*(word for option in wanted for word in option), *([_NATIVE] if is_native else []))

    def identify(self, command: Words) -> Identity:
        """Run a compile's programs to identify them. `command` is the compiler followed by `flags_for_identity`."""
        is_nvcc = self.is_nvcc(command)
        hosts = self._hosts_of_nvcc(command) if is_nvcc else [self.compiler_in(command)]
        predefined = list(map(compiler.predefined, hosts))  # The macros reveal flags that a wrapper adds.
        facts = [
            self.torch.abi if self.torch else "",
            hosts,
            predefined,
            stamps.without_times(stamps.take(identity.program_files(hosts, command))),
            identity.read_by_compilers(settings.environment(), search_paths=False),
            cpu.probe().model if _NATIVE in command else "",
            self._nvcc_identity(command) if is_nvcc else None,
        ]
        return Identity(digest.for_value(facts), is_clang="__clang__" in predefined[0])

    def _hosts_of_nvcc(self, command: Words) -> list[Words]:
        """Return the host compiler that the command names (gcc by default), and the toolchain's host compiler."""
        named = options.values_of(Trait.HOST, command)[-1:] or ["gcc"]
        if os.path.isdir(named[0]):
            named = [os.path.join(named[0], "gcc")]
        return list(dict.fromkeys(filter(None, (tuple(named), self.nvcc_host))))

    def _nvcc_identity(self, command: Words) -> list[object]:
        """Describe nvcc's programs. Use size and version for a wheel's files, as each pip install changes mtimes."""
        called, chosen = programs.locate(command[place_of_nvcc(command)]), self.toolkit.nvcc if self.toolkit else None
        nvccs = sorted({os.path.realpath(nvcc) for nvcc in (called, chosen) if nvcc})
        wheels = tuple(f"{os.path.realpath(wheel)}/" for wheel in self.wheels)
        files = [path for nvcc in nvccs for path in identity.nvcc_files(nvcc) if os.path.exists(path)]
        sizes = [os.path.getsize(path) for path in files if path.startswith(wheels)]
        others = stamps.without_times(stamps.take(path for path in files if not path.startswith(wheels)))
        holders = {glob.escape(str(Path(wheel).parents[1])) for wheel in self.wheels}
        versions = (Path(path).name for each in holders for path in glob.glob(f"{each}/nvidia_[cn][uvc]*.dist-info"))
        return [self.toolkit and self.toolkit.build, sizes, others, sorted(versions)]
