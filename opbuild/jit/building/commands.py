"""Makes a build's commands. The build, the log, --dry-run and clangd all use the same lists of words."""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from opbuild.base.system import tools
from opbuild.cache.deps.inputs import Words
from opbuild.cache.objects.command import Command
from opbuild.errors import Unsupported
from opbuild.jit.building import images
from opbuild.jit.building.plan import Plan
from opbuild.toolchain import mends
from opbuild.toolchain.cuda.toolkit import Toolkit
from opbuild.toolchain.flags import flag_paths, options
from opbuild.toolchain.flags.options import Trait

_DEVICE_LINKED = "dlink.o"  # as cpp_extension names it
# These flags turn off two defaults of gcc. With unique symbols, an edited op would use the inline statics of the
# version that was loaded before it. With canonical paths, the depfile would list a header that is reached through `..`
# by a path that a copy of the project does not share.
GCC_ONLY_FLAGS = ("-fno-gnu-unique", "-fno-canonical-system-headers")
_HOST_SCRIPT = "host-c++"
# The paths that are safe for each tool. nvcc pastes paths into its own shell commands, and splits them at commas. clang
# garbles backslashes, tabs and line breaks in its depfile.
SAFE_FOR_NVCC, _SAFE_FOR_CXX = r"[\w./+@% -]+", r"[^\\\t\n\r]+"


class BaseFlags(NamedTuple):
    """The flags that each tool gets besides the op's own. For an op that uses torch, cpp_extension supplies them."""

    cxx: Words = ("-fPIC",)
    nvcc: Words = ("-Xcompiler=-fPIC",)
    link: Words = ()


def is_cuda(source: Path) -> bool:
    return source.suffix in (".cu", ".cuh")


class Commands:
    """The commands of one plan, and the symlinks and files that the commands need in the build folder."""

    def __init__(self, plan: Plan, base: BaseFlags) -> None:
        self._plan, self._toolchain, self._base = plan, plan.toolchain, base
        self._cuda_headers = plan.toolchain.cuda_header_folders(plan.inputs.site_include_dirs)
        self.links: dict[str, str] = {}  # symlink name -> folder whose path a tool cannot take
        self.files: dict[str, str] = {}  # generated file's name -> its text
        self.stand_ins: dict[str, Path] = {}  # generated file's name -> the source that it includes
        self.library = f"{plan.op}.so"
        sources = [*plan.sources, *([Path(images.SOURCE)] if plan.toolchain.nvrtc else [])]
        kit = plan.toolchain.toolkit
        self.nvcc = (*kit.launcher, kit.nvcc) if kit else ()
        self.cxx_flags = options.without(Trait.DEPFILE, self._cxx_flags())
        self.nvcc_flags = options.without(Trait.DEPFILE, self._nvcc_flags(kit)) if kit else ()
        self.units = [self._unit(f"unit{number}", source) for number, source in enumerate(sources)]
        self.device_link_flags = self._device_link_flags() if options.asks_for_device_link(self.nvcc_flags) else ()
        self.link_flags = self._link_flags()

    @property
    def in_order(self) -> list[Words]:
        """Return the compiles, then any device link, and the link last."""
        commands, objects = [unit.words for unit in self.units], [unit.output for unit in self.units]
        if self.device_link_flags:
            commands.append((*self.nvcc, *objects, "-o", _DEVICE_LINKED, *self.device_link_flags))
            objects.append(_DEVICE_LINKED)
        return [*commands, (*self._toolchain.cxx, *objects, *self.link_flags, "-o", self.library)]

    @property
    def torch_folders(self) -> list[str]:
        """Return the folders of torch and of Python, as cpp_extension names them."""
        return list(map(str, flag_paths.paths_in((*self._base.cxx, *self._base.link))))

    def _unit(self, name: str, source: Path) -> Command:
        if self.nvcc and is_cuda(source):
            compiler, ending = (*self.nvcc, *self.nvcc_flags), ".cu"
            is_direct = source.suffix == ending and re.fullmatch(SAFE_FOR_NVCC, str(source))
        else:
            compiler, ending = (*self._toolchain.cxx, *self.cxx_flags), ".cc"
            is_direct = source.suffix in options.SOURCES and re.fullmatch(_SAFE_FOR_CXX, str(source))
        return Command(
            compiler, str(source) if is_direct else self._including(source, name + ending), f"{name}.o", source
        )

    def _link_to(self, folder: str | Path) -> str:
        known = {target: name for name, target in self.links.items()}
        name = known.get(str(folder), f"dir{len(self.links)}")
        self.links[name] = str(folder)
        return name

    def _folder_for(self, safe: str, folder: str | Path) -> str:
        """Return the folder's path if the path matches `safe`, or else the name of a symlink to the folder."""
        return str(folder) if re.fullmatch(safe, str(folder)) else self._link_to(folder)

    def _with_safe_folders(self, safe: str, flags: Words) -> list[str]:
        def safe_path(path: flag_paths.NamedPath) -> str:
            return self._folder_for(safe, str(path)) if path.is_folder else path

        return flag_paths.rewritten(flags, safe_path)

    def _including(self, source: Path, name: str) -> str:
        """Add a stand-in file that includes the source, for a source whose suffix or path the tool cannot take."""
        if re.search(r'["\n\r]', source.name):
            needed = "file names without quotes or line breaks"
            raise Unsupported(f"cannot build {self._plan.op}", needed, str(source), "rename the file")
        self.files[name] = f'#include "{self._link_to(source.parent)}/{source.name}"\n'
        self.stand_ins[name] = source
        return name

    def _cxx_flags(self) -> list[str]:
        plan = self._plan
        own_folders = [f"-I{self._folder_for(_SAFE_FOR_CXX, folder)}" for folder in plan.inputs.include_paths]
        headers = [*own_folders, *mends.as_system_folders(self._cuda_headers)]
        gcc_only = () if "__clang__" in plan.trial.macros else GCC_ONLY_FLAGS
        flags = [*gcc_only, *self._base.cxx, *headers, *self._with_safe_folders(_SAFE_FOR_CXX, plan.cxx_flags)]
        if any(source.suffix == ".c" for source in plan.sources) and not any(flag.startswith("-x") for flag in flags):
            flags += ["-x", "c++"]  # torch's `load` compiles .c files as C++, whichever driver CXX names
        return flags

    def _host_for_nvcc(self) -> list[str]:
        """Return the -ccbin flags. -ccbin takes one plain word, so a compiler with a wrapper or flags gets a script."""
        host, gcc_only = self._toolchain.nvcc_host, () if self._toolchain.nvcc_calls_clang else GCC_ONLY_FLAGS
        if len(host) == 1 and re.fullmatch(SAFE_FOR_NVCC, host[0]) and " " not in host[0]:
            return ["-ccbin", host[0], *(f"-Xcompiler={flag}" for flag in gcc_only)]
        self.files[_HOST_SCRIPT] = tools.script_for((*host, *gcc_only))
        return ["-ccbin", f"./{_HOST_SCRIPT}"]

    def _device_link_flags(self) -> Words:
        assert self._toolchain.cuda
        manner = ("-dlink", "-Xcompiler=-fPIC", "-Wno-deprecated-gpu-targets", *{"-dlto"}.intersection(self.nvcc_flags))
        return (*manner, *self._host_for_nvcc(), *self._toolchain.cuda.flags)

    def _nvcc_flags(self, kit: Toolkit) -> list[str]:
        plan = self._plan
        for_nvcc = functools.partial(self._folder_for, SAFE_FOR_NVCC)
        base = [for_nvcc(word) if os.path.isabs(word) else word for word in self._base.nvcc]
        base = [word for word in base if word not in plan.inputs.torch_flags_removed]
        if any(flag.startswith("-std=") for flag in plan.nvcc_flags):  # nvcc complains about a second -std
            base = [flag for flag in base if not flag.startswith("-std=")]
        headers = [f"-I{for_nvcc(folder)}" for folder in plan.inputs.include_paths]
        headers += mends.as_system_folders(map(for_nvcc, self._cuda_headers))
        own = self._with_safe_folders(SAFE_FOR_NVCC, plan.nvcc_flags)
        return [*kit.flags, *self._host_for_nvcc(), *base, *headers, "-Wno-deprecated-gpu-targets", *own]

    def _link_flags(self) -> Words:
        # Link only the torch libraries that the op uses. Debian's and Ubuntu's gcc do so by default.
        of_torch = ["-Wl,--push-state,--as-needed", *self._base.link, "-Wl,--pop-state"] if self._base.link else []
        words = [*self._plan.link_flags, *of_torch]
        if kit := self._toolchain.toolkit:
            words += ["-lcudadevrt"] if self.device_link_flags else []
            libraries = self._toolchain.cuda_libraries(self._plan.inputs.site_library_dirs)
            for folder in (path for path in flag_paths.paths_in(self._plan.link_flags) if path.is_folder):
                for library in (*Path(folder).glob("lib*.so"), *Path(folder).glob("lib*.a")):
                    libraries.pop(library.stem.removeprefix("lib"), None)  # the op's own -L folder has it
            if self._plan.spec.static_cuda_runtime:
                archives = (Path(folder, "libcudart_static.a") for folder in kit.library_dirs)
                libraries["cudart"] = str(next(filter(Path.exists, archives)))
            words = list(mends.with_libraries(words, libraries))
            words += [f"-L{folder}" for folder in kit.library_dirs if not flag_paths.is_system_folder(folder)]
        # --trace lists each file that the linker reads. A second --trace adds the members of archives.
        return ("-shared", *words, "-Wl,--trace,--trace")

    def shell_lines(self, more_files: Mapping[str, str]) -> list[str]:
        """Return shell commands that make the symlinks and files, so that a user can replay the log in any folder."""
        lines = [shlex.join(["ln", "-s", folder, name]) for name, folder in self.links.items()]
        files = {**self.files, **more_files}
        if folders := sorted(set(map(os.path.dirname, files)) - {""}):
            lines.append(shlex.join(["mkdir", "-p", *folders]))
        for name, text in files.items():
            lines.append(f"{shlex.join(['printf', '%s', text])} >{name} && chmod +x {name}")
        return lines
