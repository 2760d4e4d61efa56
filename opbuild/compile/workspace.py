"""Lays out a build folder in which every path has a plain name, and describes the build to the worker.

Ninja, the shell and nvcc each give `$`, quotes or spaces a meaning. Through symlinks and small scripts they never
meet the user's paths, and no path of the build folder gets into the library.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opbuild import settings
from opbuild.compile.plan import Plan
from opbuild.errors import OpBuildError
from opbuild.probe import toolkit, tools
from opbuild.probe.toolkit import Toolkit
from opbuild.targets import gpu

_TORCH_LIBRARIES = ("c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda", "torch_python")
_IMAGES_UNIT = "images.cpp"
REUSED, LINKED = "reused", "linked.txt"


def job_count() -> int:
    return settings.max_jobs() or len(os.sched_getaffinity(0))


def is_cuda(source: Path) -> bool:
    return source.suffix in (".cu", ".cuh")


def cuda_header_folders(plan: Plan, kit: Toolkit) -> list[str]:
    folders = list(kit.include_dirs)
    if plan.definition.links_torch:
        # torch's headers include cuBLAS's and cuSPARSE's. A slim toolkit lacks them; torch's wheels bring them.
        folders += [f"{wheel}/include" for wheel in toolkit.wheel_folders()]
    # Naming /usr/include would break the #include_next of the C++ library.
    return [folder for folder in folders if folder != "/usr/include" and os.path.isdir(folder)]


def _escaped(flags: Iterable[str]) -> list[str]:
    """cpp_extension pastes flags into ninja's file, from where they go to a shell."""
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]


def _find_ninja() -> str | None:
    """The package's own program first: it is not on PATH when a venv has not been activated."""
    with contextlib.suppress(ImportError):
        import ninja

        if program := tools.locate(os.path.join(ninja.BIN_DIR, "ninja")):
            return program
    return tools.locate("ninja")


class Workspace:
    """One build's folder. Making this fills the folder, and `job` is then what the worker needs to be told."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self._aliases: dict[str, str] = {}  # by the real path
        self._supplied: set[str] = set()  # those of them that the op did not name itself
        self.units = [f"unit{n}{'.cu' if is_cuda(source) else '.cpp'}" for n, source in enumerate(plan.sources)]
        for name in ("bin", "lib", REUSED):
            (folder / name).mkdir()
        self.job = self._job()
        self._write_tools()

    def real_path(self, path: str) -> str:
        """A path that a tool gave, with the alias at its start replaced by the folder that it stands for."""
        alias, slash, rest = path.removeprefix("./").partition("/")
        return next((f"{real}{slash}{rest}" for real, known in self._aliases.items() if known == alias), path)

    def real_paths(self, text: str) -> str:
        return re.sub(r"(?:\./)?\b(dir[0-9]+)/", lambda match: self.real_path(match[0]), text)

    def is_supplied_by_the_plan(self, path: str) -> bool:
        """Whether a tool found this file in the build folder, in torch, in Python or in the toolkit."""
        real = self.real_path(path)
        if path.removeprefix("./").partition("/")[0] in self._supplied or not os.path.isabs(real):
            return True
        folders = [self.folder, *map(Path, self.plan.toolkit.folders if self.plan.toolkit else ())]
        return any(Path(real).resolve().is_relative_to(each.resolve()) for each in folders)

    def _alias(self, path: str | Path) -> str:
        if str(path) not in self._aliases:
            self._aliases[str(path)] = alias = f"dir{len(self._aliases)}"
            (self.folder / alias).symlink_to(path)
        return self._aliases[str(path)]

    def _write_launcher(self, name: str, command: Iterable[str], *, drop: str = "") -> None:
        """A script that runs a compiler, without the argument `drop`.

        It makes the units' paths relative again. cpp_extension makes them absolute, and with this folder's name in
        them no two builds would be equal. It asks for system headers too in the list of what was read. And where an
        object from an earlier build is waiting, it only moves that into place.
        """
        cases = [
            f"{self.folder}/unit*|{self.folder}/{_IMAGES_UNIT}) a=${{a##*/}}; unit=$a;;",
            "-MMD) a=-MD;;",
            *([f"{shlex.quote(drop)}) continue;;"] if drop else []),
        ]
        lines = [
            f'unit=; for a; do shift; case $a in {" ".join(cases)} esac; set -- "$@" "$a"; done',
            f'if [ -f "{REUSED}/$unit" ]; then exec mv "{REUSED}/$unit" "$a"; fi',  # the last argument is the output
        ]
        tools.write_script(self.folder / "bin" / name, list(command), first="\n".join(lines))

    def _write_tools(self) -> None:
        plan = self.plan
        if not (ninja := _find_ninja()):
            fix = "pip install --force-reinstall ninja"
            raise OpBuildError(f"cannot build {plan.op}", "ninja", "none in this Python or on PATH", fix)
        tools.write_script(self.folder / "bin" / "ninja", [ninja, "-d", "keepdepfile"])
        if plan.toolkit:
            self._write_launcher("opbuild-nvcc", [plan.toolkit.nvcc])
        if plan.definition.links_torch:
            # So that __FILE__ and the debugger get real paths.
            maps = [f"-ffile-prefix-map={alias}/={real}/" for real, alias in self._aliases.items() if "=" not in real]
            self._write_launcher("opbuild-c++", [*plan.command, *maps, *plan.isolation_flags])
            return
        # Our own ops are C++17, and gcc before 10 would stop at torch's -std=c++20 before reaching ours.
        self._write_launcher("opbuild-c++", plan.command, drop="-std=c++20")
        for name in _TORCH_LIBRARIES:  # cpp_extension always links these, so it gets empty ones
            (self.folder / "lib" / f"lib{name}.a").write_bytes(b"!<arch>\n")

    def _including(self, source: Path) -> bytes:
        if re.search(r'["\n\r]', source.name):
            needed = "file names without quotes or line breaks"
            raise OpBuildError(f"cannot build {self.plan.op}", needed, str(source), "rename the file")
        return os.fsencode(f'#include "{self._alias(source.parent)}/{source.name}"\n')

    def _units(self) -> list[str]:
        """One numbered file for each source, since objects are named by base name and two may share one."""
        for unit, source in zip(self.units, self.plan.sources, strict=True):
            (self.folder / unit).write_bytes(self._including(source))
        return [*self.units, _IMAGES_UNIT] if self.plan.nvrtc else self.units

    def _link_cuda_libraries(self, kit: Toolkit) -> None:
        """Give cpp_extension a toolkit of the usual shape."""
        (libraries := self.folder / "cuda" / "lib64").mkdir(parents=True)
        if not self.plan.definition.links_torch:
            static = next(path for folder in kit.library_dirs if (path := Path(folder, "libcudart_static.a")).is_file())
            (libraries / "libcudart.a").symlink_to(static)
            return
        for folder in (*kit.library_dirs, *(f"{wheel}/lib" for wheel in toolkit.wheel_folders())):
            for pattern in ("libcu*.so*", "libnv*.so*", "libnccl.so*"):
                for library in sorted(Path(folder).glob(pattern)):
                    link = libraries / f"{library.name.partition('.')[0]}.so"  # wheels have only libx.so.N
                    if not link.is_symlink() and library.exists():
                        link.symlink_to(library)

    def _cuda_header_flags(self, kit: Toolkit) -> list[str]:
        folders = cuda_header_folders(self.plan, kit)
        aliases = [self._alias(folder) for folder in folders]
        self._supplied.update(aliases)
        return [word for alias in aliases for word in ("-isystem", alias)]

    def _nvcc_own_flags(self, kit: Toolkit) -> list[str]:
        flags = ["-ccbin", f"{self.folder}/bin/opbuild-c++", "-Wno-deprecated-gpu-targets"]
        if len(self.plan.archs) > 1 and kit.version >= (11, 2):
            units = sum(source.suffix == ".cu" for source in self.plan.sources)
            flags.append(f"--threads={max(1, job_count() // max(1, units))}")
        return flags

    def _nvrtc_job(self) -> dict[str, Any] | None:
        plan = self.plan
        if not (plan.nvrtc and plan.nvrtc_inputs):
            return None
        (self.folder / "device.cu").write_bytes(self._including(plan.nvrtc_inputs.device_source))
        archs = [
            {"number": arch.number, "ptx": arch.ptx, "options": [*plan.nvrtc_flags, "-I.", gpu.nvrtc_option(arch)]}
            for arch in plan.archs
        ]
        return {"library": plan.nvrtc.path, "source": "device.cu", "archs": archs, "output": _IMAGES_UNIT}

    def _job(self) -> dict[str, Any]:
        plan, kit = self.plan, self.plan.toolkit
        headers = [f"-I{self._alias(folder)}" for folder in plan.inputs.include_dirs]
        nvcc_flags, link_flags = [], list(plan.link_flags)
        if kit:
            self._link_cuda_libraries(kit)
            headers += self._cuda_header_flags(kit)
            nvcc_flags = [*headers, *self._nvcc_own_flags(kit), *plan.nvcc_flags]
            link_flags.insert(0, "-Lcuda/lib64")
        # The linker lists each file that it reads, and with the flag twice the members of archives too.
        listing = ["-Wl,-t,-t", f">{LINKED}"] if plan.definition.links_torch else []
        arguments = {
            "name": plan.op,
            "sources": self._units(),
            "extra_cflags": _escaped([*headers, *plan.cxx_flags]),
            "extra_cuda_cflags": _escaped(nvcc_flags),
            "extra_ldflags": [*_escaped(link_flags), *listing],
            "build_directory": str(self.folder),
            "with_cuda": bool(kit),
        }
        return {"arguments": arguments, "links_torch": plan.definition.links_torch, "nvrtc": self._nvrtc_job()}


def environment(folder: Path) -> dict[str, str]:
    """The worker's, which needs no plan, so that the worker can start before there is one."""
    return tools.environment() | {
        "PATH": os.pathsep.join([f"{folder}/bin", *os.get_exec_path()]),
        "CXX": "bin/opbuild-c++",
        "PYTORCH_NVCC": "bin/opbuild-nvcc",
        "CUDA_HOME": "cuda",
        "MAX_JOBS": str(job_count()),
        "NINJA_STATUS": "[%f/%t] ",
        "CUDA_VISIBLE_DEVICES": "",
        "CUDA_CACHE_DISABLE": "1",  # NVRTC's own, in the home folder
        "OPENBLAS_NUM_THREADS": "1",  # numpy's pool would count against the limit on processes
        "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "0",
        "TORCH_DONT_CHECK_COMPILER_ABI": "1",
        "TORCH_NO_COMPILER_WRAPPER": "1",  # CXX="ccache g++" asks for one
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
