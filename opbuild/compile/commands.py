"""The commands of a build. Each is one list of words, which the build runs and the log, --dry-run and clangd show."""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from opbuild import settings
from opbuild.compile.plan import Plan
from opbuild.errors import Unsupported
from opbuild.ops import flag_paths
from opbuild.probe import toolkit, tools
from opbuild.probe.toolkit import Toolkit

IMAGES_SOURCE = "images.cpp"  # NVRTC's results, which the build writes into its folder
# Two habits of gcc would let one version of an op depend on another. With unique symbols, an edited op uses the inline
# statics of the version loaded before it. With canonical paths, a header that is reached through `..` is listed by a
# path that a copy of the project does not share.
GCC_ONLY_FLAGS = ("-fno-gnu-unique", "-fno-canonical-system-headers")
_HOST_SCRIPT = "host-c++"
# The paths that each tool can be given. nvcc pastes them into shell lines of its own, and splits them at commas. clang
# misspells these few characters in its list of what it read.
_SAFE_FOR_NVCC, _SAFE_FOR_CXX = r"[\w./+@% -]+", r"[^\\\t\n\r]+"
_CXX_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".c")
# With any of these, that list would leave out what was found through -isystem.
_SHORTENS_THE_LIST = ("-MMD", "-Xcompiler=-MMD", "--generate-nonsystem-dependencies-with-compile")

Words = tuple[str, ...]


class BaseFlags(NamedTuple):
    """What each tool gets besides the op's own flags. For an op that uses torch, cpp_extension says what that is."""

    cxx: Words = ("-fPIC",)
    nvcc: Words = ("-Xcompiler=-fPIC",)
    link: Words = ()


class Unit(NamedTuple):
    """One source, and how it is compiled in the build folder."""

    name: str
    source: Path
    compiler: Words  # with all its flags
    input: str  # the source, or a file that includes it

    @property
    def command(self) -> Words:
        return (*self.compiler, "-MD", "-MF", self.depfile, "-c", self.input, "-o", self.output)

    @property
    def is_cuda(self) -> bool:
        return is_cuda(self.source)

    @property
    def output(self) -> str:
        return f"{self.name}.o"

    @property
    def depfile(self) -> str:
        return f"{self.name}.d"


def job_count() -> int:
    return settings.max_jobs() or len(os.sched_getaffinity(0))


def is_cuda(source: Path) -> bool:
    return source.suffix in (".cu", ".cuh")


def with_real_paths(text: str, links: Mapping[str, str]) -> str:
    """A tool's output, with each link replaced by the folder that it stands for."""
    for name, folder in links.items():
        text = f"{folder}/".join(re.split(rf"(?<![\w/.])(?:\./)?{name}/", text))
    return text


def _as_system_folders(folders: Iterable[str]) -> list[str]:
    return [word for folder in folders for word in ("-isystem", folder)]


class Commands:
    """All the commands of one plan, and the few files that they need in the folder where they run."""

    def __init__(self, plan: Plan, base: BaseFlags) -> None:
        self._plan, self._base = plan, base
        self.links: dict[str, str] = {}  # plain names for the folders whose paths a tool cannot take
        self.files: dict[str, str] = {}  # the text of each
        self.quicker: dict[str, Unit] = {}  # by output: another way to compile that unit, which is tried first
        self.library = f"{plan.op}.so"
        sources = [*plan.sources, *([Path(IMAGES_SOURCE)] if plan.nvrtc else [])]
        self.units = [self._unit(f"unit{number}", source) for number, source in enumerate(sources)]
        self.link = self._link_command()

    @property
    def in_order(self) -> list[Words]:
        return [*(unit.command for unit in self.units), self.link]

    @property
    def supplied_folders(self) -> list[str]:
        """Those of torch, Python and CUDA, which the op did not name itself."""
        of_torch = flag_paths.paths_in((*self._base.cxx, *self._base.link))
        kit = self._plan.toolkit
        return [*map(str, of_torch), *self._cuda_header_folders(), *(self._cuda_library_folders(kit) if kit else ())]

    def real_paths(self, text: str) -> str:
        return with_real_paths(text, self.links)

    def _unit(self, name: str, source: Path) -> Unit:
        kit = self._plan.toolkit
        if kit and is_cuda(source):
            start = self._nvcc_and_flags(kit)
            is_direct = source.suffix == ".cu" and re.fullmatch(_SAFE_FOR_NVCC, str(source))
            path = str(source) if is_direct else self._including(source, f"{name}.cu")
        else:
            start = self._cxx_and_flags()
            is_direct = source.suffix in _CXX_SUFFIXES and re.fullmatch(_SAFE_FOR_CXX, str(source))
            path = str(source) if is_direct else self._including(source, f"{name}.cc")
            if source.suffix == ".c" and not any(flag.startswith("-x") for flag in start):
                start += ["-x", "c++"]  # as torch's `load` has it, with any driver
        return Unit(name, source, tuple(word for word in start if word not in _SHORTENS_THE_LIST), path)

    def _link_to(self, folder: str | Path) -> str:
        known = {target: name for name, target in self.links.items()}
        name = known.get(str(folder), f"dir{len(self.links)}")
        self.links[name] = str(folder)
        return name

    def _folder_for(self, safe: str, folder: str | Path) -> str:
        """The folder's path if that matches `safe`, and else the name of a link to it."""
        return str(folder) if re.fullmatch(safe, str(folder)) else self._link_to(folder)

    def _with_safe_folders(self, safe: str, flags: Words) -> list[str]:
        def safe_path(path: flag_paths.NamedPath) -> str:
            return self._folder_for(safe, str(path)) if path.option in flag_paths.FOLDER_OPTIONS else path

        return flag_paths.rewritten(flags, safe_path)

    def _including(self, source: Path, name: str) -> str:
        """Make a file of this name that includes the source: a header, or one whose path the tool cannot take."""
        if re.search(r'["\n\r]', source.name):
            needed = "file names without quotes or line breaks"
            raise Unsupported(f"cannot build {self._plan.op}", needed, str(source), "rename the file")
        self.files[name] = f'#include "{self._link_to(source.parent)}/{source.name}"\n'
        return name

    def _host_compiler(self) -> Words:
        is_clang = "__clang__" in self._plan.trial.macros
        return (*self._plan.command, *(() if is_clang else GCC_ONLY_FLAGS))

    def _cuda_header_folders(self) -> list[str]:
        if not (kit := self._plan.toolkit):
            return []
        folders = list(kit.include_dirs)
        if self._plan.definition.torch_headers:
            # torch's headers include cuBLAS's and cuSPARSE's. A slim toolkit lacks them; torch's wheels bring them.
            folders += [f"{wheel}/include" for wheel in toolkit.wheel_folders()]
        # Naming /usr/include would break the #include_next of the C++ library.
        return [folder for folder in dict.fromkeys(folders) if folder != "/usr/include" and os.path.isdir(folder)]

    def _cxx_and_flags(self) -> list[str]:
        plan = self._plan
        own_folders = [f"-I{self._folder_for(_SAFE_FOR_CXX, folder)}" for folder in plan.inputs.include_dirs]
        headers = [*own_folders, *_as_system_folders(self._cuda_header_folders())]
        return [
            *self._host_compiler(),
            *self._base.cxx,
            *headers,
            *self._with_safe_folders(_SAFE_FOR_CXX, plan.cxx_flags),
        ]

    def _host_for_nvcc(self) -> list[str]:
        """-ccbin takes one plain word, so a compiler with a launcher or flags of its own becomes a script."""
        program, *rest = self._host_compiler()
        if len(self._plan.command) == 1 and re.fullmatch(_SAFE_FOR_NVCC, program) and " " not in program:
            return ["-ccbin", program, *(f"-Xcompiler={flag}" for flag in rest)]
        self.files[_HOST_SCRIPT] = tools.script_for(self._host_compiler())
        return ["-ccbin", f"./{_HOST_SCRIPT}"]

    def _nvcc_and_flags(self, kit: Toolkit) -> list[str]:
        plan = self._plan
        for_nvcc = functools.partial(self._folder_for, _SAFE_FOR_NVCC)
        base = [for_nvcc(word) if os.path.isabs(word) else word for word in self._base.nvcc]
        base = [word for word in base if word not in plan.inputs.torch_flags_removed]
        if any(flag.startswith("-std=") for flag in plan.nvcc_flags):  # nvcc complains of a second one
            base = [flag for flag in base if not flag.startswith("-std=")]
        headers = [f"-I{for_nvcc(folder)}" for folder in plan.inputs.include_dirs]
        headers += _as_system_folders(map(for_nvcc, self._cuda_header_folders()))
        manner = ["-Wno-deprecated-gpu-targets"]
        if len(plan.archs) > 1 and kit.version >= (11, 2):
            cuda_sources = sum(map(is_cuda, plan.sources))
            manner.append(f"--threads={max(1, job_count() // cuda_sources)}")
        own = self._with_safe_folders(_SAFE_FOR_NVCC, plan.nvcc_flags)
        return [kit.nvcc, *self._host_for_nvcc(), *base, *headers, *manner, *own]

    @staticmethod
    def _cuda_library_folders(kit: Toolkit) -> list[str]:
        return [*kit.library_dirs, *(f"{wheel}/lib" for wheel in toolkit.wheel_folders())]

    def _cuda_library(self, kit: Toolkit, name: str) -> str:
        """The path of one of CUDA's libraries, or else the -l flag. -lx would miss a wheel's libx.so.N."""
        is_static = name == "cudart" and self._plan.definition.static_cuda_runtime
        pattern = "libcudart_static.a" if is_static else f"lib{name}.so*"
        if name.startswith(("cu", "nv", "nccl")):
            for folder in self._cuda_library_folders(kit):
                for library in sorted(Path(folder).glob(pattern)):
                    if library.exists():
                        return str(library)
        return f"-l{name}"

    def _link_command(self) -> Words:
        # The op is to need only those of torch's libraries that it uses, as with Debian's and Ubuntu's gcc.
        of_torch = ["-Wl,--push-state,--as-needed", *self._base.link, "-Wl,--pop-state"] if self._base.link else []
        words = [*self._plan.link_flags, *of_torch]
        if kit := self._plan.toolkit:
            by_name = re.compile(r"(?<![^,])-l(\w+)(?![^,])")  # a whole word, or a part of a -Wl list
            words = [by_name.sub(lambda flag: self._cuda_library(kit, flag[1]), word) for word in words]
            words += [f"-L{folder}" for folder in kit.library_dirs if not flag_paths.is_system_folder(folder)]
        objects = [unit.output for unit in self.units]
        # The linker lists each file that it reads, and with the flag twice the members of archives too.
        return (*self._plan.command, *objects, "-shared", *words, "-Wl,--trace,--trace", "-o", self.library)

    def shell_lines(self) -> list[str]:
        """Shell commands that make the links and the files, so that the rest can be pasted in any empty folder."""
        lines = [shlex.join(["ln", "-s", folder, name]) for name, folder in self.links.items()]
        if folders := sorted(set(map(os.path.dirname, self.files)) - {""}):
            lines.append(shlex.join(["mkdir", "-p", *folders]))
        for name, text in self.files.items():
            lines.append(f"{shlex.join(['printf', '%s', text])} >{name} && chmod +x {name}")
        return lines
