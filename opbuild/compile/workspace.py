"""Lays out a build folder in which every path has a plain name.

Ninja, the shell and nvcc each give `$`, quotes or spaces a meaning. Through symlinks and small scripts they never
meet the user's paths, and no path of this machine gets into the library.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from opbuild import settings
from opbuild.errors import OpBuildError
from opbuild.plan import CudaChoice, Plan
from opbuild.probe import toolkit, tools

# cpp_extension makes source paths absolute. This is the build folder, for every process of the build.
HERE = "/proc/self/cwd"
_TORCH_LIBRARIES = ("c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda", "torch_python")


def _escaped(flags: Iterable[str]) -> list[str]:
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]


def _find_ninja() -> str | None:
    """The package's own program first: it is not on PATH when a venv has not been activated."""
    with contextlib.suppress(ImportError):
        import ninja

        if program := tools.locate(os.path.join(ninja.BIN_DIR, "ninja")):
            return program
    return tools.locate("ninja")


class Workspace:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self.aliases: dict[str, str] = {}
        for name in ("bin", "lib", "tmp"):
            (folder / name).mkdir(parents=True)
        self.environment = settings.child_environment() | {
            "PATH": os.pathsep.join([f"{HERE}/bin", *os.get_exec_path()]),
            "CXX": "bin/opbuild-c++",
            "TMPDIR": f"{HERE}/tmp",
            "MAX_JOBS": str(settings.max_jobs() or len(os.sched_getaffinity(0))),
            "CUDA_VISIBLE_DEVICES": "",
            "CUDA_HOME": "cuda",
            "TORCH_DONT_CHECK_COMPILER_ABI": "1",
            "TORCH_NO_COMPILER_WRAPPER": "1",  # CXX="ccache g++" asks for one
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        }
        self._write_tools()
        self._write_job()

    def real_paths(self, text: str) -> str:
        return re.sub(r"(?:/proc/self/cwd/|\./)?\b(dir[0-9]+)/", lambda m: self.aliases.get(m[1], m[1]) + "/", text)

    def _alias(self, path: str | Path) -> str:
        for name, known in self.aliases.items():
            if known == str(path):
                return name
        self.aliases[name := f"dir{len(self.aliases)}"] = str(path)
        (self.folder / name).symlink_to(path)
        return name

    def _write_tools(self) -> None:
        if not (program := _find_ninja()):
            fix = "pip install --force-reinstall ninja"
            raise OpBuildError(f"cannot build {self.plan.op}", "ninja", "none in this Python or on PATH", fix)
        (self.folder / "bin" / "ninja").symlink_to(program)
        # Our own ops are C++17, and gcc before 10 would stop at torch's -std=c++20 before reaching ours.
        without = "" if self.plan.abi else "-std=c++20"
        tools.write_script(self.folder / "bin" / "opbuild-c++", self.plan.command, without)
        for name in () if self.plan.abi else _TORCH_LIBRARIES:
            (self.folder / "lib" / f"lib{name}.a").write_bytes(b"!<arch>\n")

    def _units(self) -> list[str]:
        """One numbered file for each source, since objects are named by base name and two may share one."""
        units = []
        for number, source in enumerate(self.plan.spec.sources):
            if re.search(r'["\n\r]', source.name):
                needed = "file names without quotes or line breaks"
                raise OpBuildError(f"cannot build {self.plan.op}", needed, str(source), "rename the file")
            name = f"unit{number}{'.cu' if source.suffix in ('.cu', '.cuh') else '.cpp'}"
            (self.folder / name).write_bytes(os.fsencode(f'#include "{self._alias(source.parent)}/{source.name}"\n'))
            units.append(f"{HERE}/{name}")
        return units

    def _cuda_flags(self, cuda: CudaChoice) -> tuple[list[str], list[str]]:
        """Give cpp_extension a toolkit of the usual shape. Returns header flags for both compilers, and nvcc's own."""
        (libraries := self.folder / "cuda" / "lib64").mkdir(parents=True)
        tools.write_script(self.folder / "bin" / "opbuild-nvcc", [cuda.toolkit.nvcc])
        self.environment["PYTORCH_NVCC"] = "bin/opbuild-nvcc"
        include_dirs, library_dirs = list(cuda.toolkit.include_dirs), cuda.toolkit.library_dirs
        if self.plan.abi:
            # torch's headers include cuBLAS's and cuSPARSE's. A slim toolkit lacks them; torch's wheels bring them.
            wheels = toolkit.wheel_folders()
            include_dirs += [f"{folder}/include" for folder in wheels]
            for folder in (*library_dirs, *(f"{folder}/lib" for folder in wheels)):
                for pattern in ("libcu*.so*", "libnv*.so*", "libnccl.so*"):
                    for library in sorted(Path(folder).glob(pattern)):
                        link = libraries / f"{library.name.partition('.')[0]}.so"  # wheels have only libx.so.N
                        if not link.is_symlink() and library.exists():
                            link.symlink_to(library)
        else:
            static = next(path for folder in library_dirs if (path := Path(folder, "libcudart_static.a")).is_file())
            (libraries / "libcudart.a").symlink_to(static)
        # Naming /usr/include would break the #include_next of the C++ library.
        folders = [folder for folder in include_dirs if folder != "/usr/include" and os.path.isdir(folder)]
        headers = [word for folder in folders for word in ("-isystem", self._alias(folder))]
        own = ["-ccbin", f"{HERE}/bin/opbuild-c++", "-Wno-deprecated-gpu-targets"]
        if len(cuda.archs) > 1 and cuda.toolkit.version >= (11, 2):
            units = sum(source.suffix == ".cu" for source in self.plan.spec.sources)
            own.append(f"--threads={max(1, int(self.environment['MAX_JOBS']) // max(1, units))}")
        return headers, own

    def _write_job(self) -> None:
        plan = self.plan
        includes = [f"-I{self._alias(folder)}" for folder in plan.spec.include_dirs]
        headers, nvcc = self._cuda_flags(plan.cuda) if plan.cuda else ([], [])
        arguments = {
            "name": plan.op,
            "sources": self._units(),
            "extra_cflags": _escaped([*includes, *headers, *plan.cxx_flags]),
            "extra_cuda_cflags": _escaped([*includes, *headers, *nvcc, *plan.nvcc_flags]),
            "extra_ldflags": _escaped([*(["-Lcuda/lib64"] if plan.cuda else []), *plan.spec.link_flags]),
            "build_directory": HERE,
            "with_cuda": bool(plan.cuda),
        }
        job = {"arguments": arguments, "uses_torch": bool(plan.abi), "sys_path": list(map(os.path.abspath, sys.path))}
        (self.folder / "job.json").write_text(json.dumps(job))
