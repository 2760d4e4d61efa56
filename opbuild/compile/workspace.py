"""Lays out a build folder in which every path has a plain name, and describes the build to the worker.

Ninja, the shell and nvcc each give `$`, quotes or spaces a meaning. Through symlinks and small scripts they never
meet the user's paths, and no path of this machine gets into the library.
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


def job_count() -> int:
    return settings.max_jobs() or len(os.sched_getaffinity(0))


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
        for name in ("bin", "lib"):
            (folder / name).mkdir()
        self._write_tools()
        self.job = self._job()

    def real_paths(self, text: str) -> str:
        """`text` with each alias replaced by the folder that it stands for."""
        real = {alias: path for path, alias in self._aliases.items()}
        return re.sub(r"(?:\./)?\b(dir[0-9]+)/", lambda match: real.get(match[1], match[1]) + "/", text)

    def _alias(self, path: str | Path) -> str:
        if str(path) not in self._aliases:
            self._aliases[str(path)] = alias = f"dir{len(self._aliases)}"
            (self.folder / alias).symlink_to(path)
        return self._aliases[str(path)]

    def _write_launcher(self, name: str, command: Iterable[str], *, without: str = "") -> None:
        """The script drops the argument `without`, and makes the units' paths relative again.

        cpp_extension makes those absolute. With the folder's name in them, no two builds would be equal, and no
        compiler cache would ever hit.
        """
        cases = f'{self.folder}/unit*|{self.folder}/{_IMAGES_UNIT}) set -- "$@" "${{a##*/}}";; '
        cases += f"{shlex.quote(without)}) ;; " if without else ""
        rewrite = f'for a; do shift; case $a in {cases}*) set -- "$@" "$a";; esac; done'
        tools.write_script(self.folder / "bin" / name, list(command), first=rewrite)

    def _write_tools(self) -> None:
        if not (ninja := _find_ninja()):
            fix = "pip install --force-reinstall ninja"
            raise OpBuildError(f"cannot build {self.plan.op}", "ninja", "none in this Python or on PATH", fix)
        (self.folder / "bin" / "ninja").symlink_to(ninja)
        if self.plan.definition.links_torch:
            self._write_launcher("opbuild-c++", self.plan.command)
            return
        # Our own ops are C++17, and gcc before 10 would stop at torch's -std=c++20 before reaching ours.
        self._write_launcher("opbuild-c++", self.plan.command, without="-std=c++20")
        for name in _TORCH_LIBRARIES:  # cpp_extension always links these, so it gets empty ones
            (self.folder / "lib" / f"lib{name}.a").write_bytes(b"!<arch>\n")

    def _including(self, source: Path) -> bytes:
        if re.search(r'["\n\r]', source.name):
            needed = "file names without quotes or line breaks"
            raise OpBuildError(f"cannot build {self.plan.op}", needed, str(source), "rename the file")
        return os.fsencode(f'#include "{self._alias(source.parent)}/{source.name}"\n')

    def _units(self) -> list[str]:
        """One numbered file for each source, since objects are named by base name and two may share one."""
        units = []
        for number, source in enumerate(self.plan.sources):
            units.append(f"unit{number}{'.cu' if source.suffix in ('.cu', '.cuh') else '.cpp'}")
            (self.folder / units[-1]).write_bytes(self._including(source))
        return [*units, _IMAGES_UNIT] if self.plan.nvrtc else units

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
        folders = list(kit.include_dirs)
        if self.plan.definition.links_torch:
            # torch's headers include cuBLAS's and cuSPARSE's. A slim toolkit lacks them; torch's wheels bring them.
            folders += [f"{wheel}/include" for wheel in toolkit.wheel_folders()]
        # Naming /usr/include would break the #include_next of the C++ library.
        usable = [folder for folder in folders if folder != "/usr/include" and os.path.isdir(folder)]
        return [word for folder in usable for word in ("-isystem", self._alias(folder))]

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
            self._write_launcher("opbuild-nvcc", [kit.nvcc])
            self._link_cuda_libraries(kit)
            headers += self._cuda_header_flags(kit)
            nvcc_flags = [*headers, *self._nvcc_own_flags(kit), *plan.nvcc_flags]
            link_flags.insert(0, "-Lcuda/lib64")
        arguments = {
            "name": plan.op,
            "sources": self._units(),
            "extra_cflags": _escaped([*headers, *plan.cxx_flags]),
            "extra_cuda_cflags": _escaped(nvcc_flags),
            "extra_ldflags": _escaped(link_flags),
            "build_directory": str(self.folder),
            "with_cuda": bool(kit),
        }
        return {"arguments": arguments, "nvrtc": self._nvrtc_job()}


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
        "TORCH_DONT_CHECK_COMPILER_ABI": "1",
        "TORCH_NO_COMPILER_WRAPPER": "1",  # CXX="ccache g++" asks for one
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
