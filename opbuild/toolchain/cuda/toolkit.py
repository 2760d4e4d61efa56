"""Finds the installed CUDA toolkits, and asks each nvcc which architectures and which host compilers it supports."""

from __future__ import annotations

import glob
import os
import re
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import programs, scratch, tools
from opbuild.base.system.children import Answer
from opbuild.base.targets.gpu import CudaArch, Version, dotted, merged
from opbuild.errors import OpBuildError
from opbuild.toolchain.compiler import Words

_USUAL_FOLDERS = ("/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda", "/opt/nvidia/hpc_sdk/Linux_*/*/cuda/[0-9]*")
# Every .cu file includes the C and C++ maths headers, which is where a too-new gcc or glibc breaks nvcc.
_TRIAL = "__global__ void k(float* x) { *x = sqrtf(*x); }\n"


@dataclass(frozen=True)
class Toolkit:
    """One nvcc with its headers and libraries. `candidates` says where nvcc is, and `inspect` fills in the details."""

    nvcc: str
    origin: str
    version: Version = (0, 0)
    capabilities: tuple[Version, ...] = ()
    include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    build: str = ""
    problem: Problem | None = None
    chosen_by_user: bool = False
    launcher: Words = ()  # the words before nvcc in PYTORCH_NVCC, such as ccache
    flags: Words = ()  # the words after nvcc in PYTORCH_NVCC

    @property
    def home(self) -> str:
        return str(Path(self.nvcc).parent.parent)

    @property
    def folders(self) -> tuple[str, ...]:
        return (*self.include_dirs, *self.library_dirs)

    def __str__(self) -> str:
        return f"nvcc {dotted(self.version) + ' ' if any(self.version) else ''}({self.origin}: {self.nvcc})"


def wheel_folders() -> list[str]:
    """Return the folders of NVIDIA's pip wheels, which supply torch's CUDA libraries and their headers."""
    patterns = (os.path.join(glob.escape(entry), "nvidia", "*") for entry in sys.path)
    return [os.path.abspath(folder) for pattern in patterns for folder in sorted(glob.glob(pattern))]


def candidates(set_by_program: str = "") -> list[Toolkit]:
    """Return the toolkits, best first, without running a tool. `set_by_program` is cpp_extension.CUDA_HOME, if set."""
    found = [_named_by_torchs_variable(words)] if (words := settings.words("PYTORCH_NVCC")) else []
    if home := ("cpp_extension.CUDA_HOME", Path(set_by_program)) if set_by_program else settings.cuda_home():
        found.append(Toolkit(str(home[1] / "bin" / "nvcc"), home[0], chosen_by_user=True))
    places = [
        *((f"{folder}/bin", "pip") for folder in wheel_folders()),
        *((f"{prefix}/bin", "conda") for prefix in (sys.prefix, settings.text("CONDA_PREFIX")) if _is_conda(prefix)),
        *((folder, "PATH") for folder in os.get_exec_path()),
        *((f"{folder}/bin", "system") for pattern in _USUAL_FOLDERS for folder in sorted(glob.glob(pattern))[::-1]),
    ]
    for folder, origin in places:
        if nvcc := programs.locate(os.path.join(folder or ".", "nvcc")):
            found.append(Toolkit(nvcc, origin))
    unique: dict[str, Toolkit] = {}
    for toolkit in found:
        unique.setdefault(os.path.realpath(toolkit.nvcc), toolkit)
    return list(unique.values())


def place_of_nvcc(command: Words) -> int:
    """Return the index of nvcc in the command, which may start with a wrapper such as ccache."""
    return next((place for place, word in enumerate(command) if re.fullmatch(r"(?!-).*nvcc[^/]*", word)), 0)


def _named_by_torchs_variable(command: Words) -> Toolkit:
    place = place_of_nvcc(command)
    nvcc = programs.locate(command[place]) or command[place]
    launcher = programs.located(command[:place]) or command[:place]
    return Toolkit(nvcc, "PYTORCH_NVCC", chosen_by_user=True, launcher=launcher, flags=command[place + 1 :])


def _is_conda(prefix: str) -> bool:
    return bool(prefix) and os.path.isdir(os.path.join(prefix, "conda-meta"))


def parse_version(output: str) -> tuple[Version, str] | None:
    match = re.search(r"release ([0-9]{1,3})\.([0-9]{1,3}), (V\S+)", output)
    return ((int(match[1]), int(match[2])), match[3]) if match else None


def parse_capabilities(output: str) -> tuple[Version, ...]:
    return tuple(sorted({(int(a), int(b)) for a, b in re.findall(r"\bsm_([0-9]{1,2})([0-9])\b", output)}))


def parse_folders(dry_run: str) -> tuple[list[str], list[str]]:
    """Return where headers and libraries may be, from the variables that `nvcc --dryrun` prints."""
    variables = dict(re.findall(r"^#\$ (\w+)=(.*)$", dry_run, re.MULTILINE))
    quoted = re.findall(r'"([^"]*)"', " ".join(variables.get(name, "") for name in ("INCLUDES", "SYSTEM_INCLUDES")))
    includes = [word.removeprefix("-I") for word in quoted if word != "-isystem"]
    libraries = [word for word in re.findall(r'"-L([^"]*)"', variables.get("LIBRARIES", "")) if "/stubs" not in word]
    if top := variables.get("TOP", "").strip():
        includes += [f"{top}/include"]
        libraries += [f"{top}/lib64", f"{top}/lib"]
    return includes, libraries


def _existing(folders: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(os.path.realpath(folder) for folder in folders if os.path.isdir(folder)))


def version_of(candidate: Toolkit) -> Version | None:
    parsed = parse_version(tools.ask([candidate.nvcc, "--version"]).output)
    return parsed[0] if parsed else None


def inspect(candidate: Toolkit, host: Words) -> Toolkit:
    """Ask an nvcc for its version, its architectures and its folders."""
    # nvcc looks for its helper programs beside the path that it was called by, so resolve a symlink to nvcc.
    real = os.path.realpath(candidate.nvcc)
    nvcc = real if os.path.basename(real) == "nvcc" else candidate.nvcc
    answer = tools.ask([nvcc, "--version"])
    if not (parsed := parse_version(answer.output)):
        problem = answer.problem or Problem(Kind.UNSUITED_TOOLKIT, "does not answer as nvcc does")
        return replace(candidate, nvcc=nvcc, problem=problem)
    version, build = parsed
    # --list-gpu-code is missing before 11.2 or so; the help text names the same architectures.
    listing = tools.ask([nvcc, "--list-gpu-code"])
    capabilities = parse_capabilities(tools.ask([nvcc, "--help"]).output if listing.problem else listing.output)
    dry_run = _compile(nvcc, host, ("--dryrun",))
    includes, libraries = parse_folders(dry_run.output)
    # Debian and Ubuntu spread their toolkit over the system's own folders.
    include_dirs = _existing([*includes, "/usr/include"] if nvcc.startswith(("/usr/bin", "/usr/lib")) else includes)
    library_dirs = _existing([*libraries, f"/usr/lib/{os.uname().machine}-linux-gnu"])
    toolkit = replace(candidate, nvcc=nvcc, version=version, build=build, capabilities=capabilities)
    toolkit = replace(toolkit, include_dirs=include_dirs, library_dirs=library_dirs)
    if flaw := _flaw(toolkit):
        unanswered = dry_run.problem if not includes else None
        return replace(toolkit, problem=unanswered or Problem(Kind.UNSUITED_TOOLKIT, flaw))
    return toolkit


def _flaw(toolkit: Toolkit) -> str:
    for path in (toolkit.nvcc, *toolkit.include_dirs):
        if re.search(r'[$`"\\]', path):
            return f"nvcc would hand {path} to a shell; move it to a path without $, ` or quotes"
    for name, folders in (("cuda_runtime.h", toolkit.include_dirs), ("libcudart_static.a", toolkit.library_dirs)):
        if not any(Path(folder, name).is_file() for folder in folders):
            return f"has no {name}"
    return "" if toolkit.capabilities else "lists no architectures"


def _compile(nvcc: str, host: Words, flags: Words, goal: str = "-cubin") -> Answer:
    with scratch.private_folder() as folder:
        (folder / "trial.cu").write_text(_TRIAL)
        ccbin = host[0]
        if len(host) > 1 or shlex.quote(ccbin) != ccbin:  # -ccbin takes one plain word
            ccbin = "./host"
            tools.write_program(folder / ccbin, tools.script_for(host))
        return tools.ask([nvcc, "-ccbin", ccbin, *flags, "-std=c++17", goal, "trial.cu"], cwd=folder)


def images_of(op: str, host: Words, toolkit: Toolkit, flags: Words) -> tuple[CudaArch, ...]:
    """Return the cubins and the PTX that this nvcc would put into a library, given flags such as -gencode."""
    # -rdc=true changes no image, but nvcc refuses code=lto_80 without that flag.
    answer = _compile(toolkit.nvcc, host, ("--dryrun", *flags, "-rdc=true"), "-c")
    # nvcc 11 prints profile=sm_80 or profile=compute_80. Later versions print kind=elf or kind=ptx, then sm=80.
    images = re.findall(
        r"--image3?=(?:kind|profile)=(elf|ptx|sm|compute)(?:,sm=|_)([0-9]+)([0-9])([af]?)", answer.output
    )
    if answer.problem or not images:
        found = answer.problem.text if answer.problem else "it would build no image"
        fix = "correct those flags"
        raise OpBuildError(f"cannot build {op}", f"flags that {toolkit} takes", [shlex.join(flags), found], fix)
    return merged(
        CudaArch((int(major), int(minor)), suffix, ptx=kind in ("ptx", "compute"), cubin=kind in ("elf", "sm"))
        for kind, major, minor, suffix in images
    )


def why_not_host(toolkit: Toolkit, host: Words, flags: Words) -> Problem | None:
    """Return why nvcc fails with this host compiler, or None. Published tables disagree, so this runs a compile."""
    answer = _compile(toolkit.nvcc, host, flags)
    limit = re.search(r"#error (?:-- )?(unsupported [^\n]*?(?:supported!|greater than [0-9.]+))", answer.output)
    return Problem(Kind.HOST_COMPILER, limit[1]) if limit and answer.problem else answer.problem
