"""Finds every CUDA toolkit, and asks each what it can build and which host compiler it accepts."""

from __future__ import annotations

import glob
import os
import re
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from opbuild import settings
from opbuild.probe import tools
from opbuild.probe.compiler import Command
from opbuild.targets.gpu import Version, dotted

_USUAL_FOLDERS = ("/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda", "/opt/nvidia/hpc_sdk/Linux_*/*/cuda/[0-9]*")
# Every .cu file includes the C and C++ maths headers, which is where a too-new gcc or glibc breaks nvcc.
_TRIAL = "__global__ void k(float* x) { *x = sqrtf(*x); }\n"


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    origin: str
    version: Version = (0, 0)
    capabilities: tuple[Version, ...] = ()
    include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    build: str = ""
    problem: str = ""
    chosen_by_user: bool = False

    def __str__(self) -> str:
        return f"nvcc {dotted(self.version) + ' ' if any(self.version) else ''}({self.origin}: {self.nvcc})"


def wheel_folders() -> list[str]:
    """The folders of NVIDIA's pip wheels, which torch's own CUDA libraries and their headers come from."""
    return [found for entry in sys.path for found in sorted(glob.glob(os.path.join(glob.escape(entry), "nvidia", "*")))]


def candidates() -> list[Toolkit]:
    """In order of preference, with nothing run yet."""
    found = []
    if home := settings.cuda_home():
        found.append(Toolkit(str(home[1] / "bin" / "nvcc"), home[0], chosen_by_user=True))
    places = [
        *((f"{folder}/bin", "pip") for folder in wheel_folders()),
        *((f"{prefix}/bin", "conda") for prefix in (sys.prefix, settings.text("CONDA_PREFIX")) if _is_conda(prefix)),
        *((folder, "PATH") for folder in os.get_exec_path()),
        *((f"{folder}/bin", "system") for pattern in _USUAL_FOLDERS for folder in sorted(glob.glob(pattern))[::-1]),
    ]
    for folder, origin in places:
        if nvcc := tools.locate(os.path.join(folder or ".", "nvcc")):
            found.append(Toolkit(nvcc, origin))
    unique: dict[str, Toolkit] = {}
    for toolkit in found:
        unique.setdefault(os.path.realpath(toolkit.nvcc), toolkit)
    return list(unique.values())


def _is_conda(prefix: str) -> bool:
    return bool(prefix) and os.path.isdir(os.path.join(prefix, "conda-meta"))


def parse_version(output: str) -> tuple[Version, str] | None:
    match = re.search(r"release ([0-9]{1,3})\.([0-9]{1,3}), (V\S+)", output)
    return ((int(match[1]), int(match[2])), match[3]) if match else None


def parse_capabilities(output: str) -> tuple[Version, ...]:
    return tuple(sorted({(int(a), int(b)) for a, b in re.findall(r"\bsm_([0-9]{1,2})([0-9])\b", output)}))


def parse_folders(dry_run: str) -> tuple[list[str], list[str]]:
    """Where headers and libraries may be, from the variables that `nvcc --dryrun` prints."""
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


def inspect(candidate: Toolkit, host: Command) -> Toolkit:
    # nvcc looks for its parts beside the name that it was called by, so a symlink to it must be followed.
    real = os.path.realpath(candidate.nvcc)
    nvcc = real if os.path.basename(real) == "nvcc" else candidate.nvcc

    def broken(problem: str, version: Version = (0, 0)) -> Toolkit:
        return Toolkit(nvcc, candidate.origin, version, problem=problem, chosen_by_user=candidate.chosen_by_user)

    answer = tools.ask([nvcc, "--version"])
    if not (parsed := parse_version(answer.output)):
        return broken(answer.problem or "does not answer as nvcc does")
    version, build = parsed
    # --list-gpu-code is missing before 11.2 or so; the help text names the same architectures.
    listing = tools.ask([nvcc, "--list-gpu-code"])
    capabilities = parse_capabilities(tools.ask([nvcc, "--help"]).output if listing.problem else listing.output)
    includes, libraries = parse_folders(_compile(nvcc, host, ("--dryrun",)).output)
    # Debian and Ubuntu spread their toolkit over the system's own folders.
    include_dirs = _existing([*includes, "/usr/include"] if nvcc.startswith(("/usr/bin", "/usr/lib")) else includes)
    library_dirs = _existing([*libraries, f"/usr/lib/{os.uname().machine}-linux-gnu"])
    if special := next((p for p in (nvcc, *include_dirs) if re.search(r'[$`"\\]', p)), None):
        return broken(f"nvcc would hand {special} to a shell; move it to a path without $, ` or quotes", version)
    for name, folders in (("cuda_runtime.h", include_dirs), ("libcudart_static.a", library_dirs)):
        if not any(Path(folder, name).is_file() for folder in folders):
            return broken(f"has no {name}", version)
    if not capabilities:
        return broken("lists no architectures", version)
    return Toolkit(
        nvcc, candidate.origin, version, capabilities, include_dirs, library_dirs, build, "", candidate.chosen_by_user
    )


def _compile(nvcc: str, host: Command, flags: Command) -> tools.Answer:
    with tempfile.TemporaryDirectory(prefix="opbuild-") as folder:
        Path(folder, "trial.cu").write_text(_TRIAL)
        ccbin = host[0]
        if len(host) > 1 or shlex.quote(ccbin) != ccbin:  # -ccbin takes one plain word
            ccbin = "./host"
            tools.write_script(Path(folder, ccbin), host)
        return tools.ask([nvcc, "-ccbin", ccbin, *flags, "-std=c++17", "-ptx", "trial.cu"], cwd=folder)


def why_not_host(toolkit: Toolkit, host: Command, flags: Command) -> str:
    """Empty if this nvcc works with this host compiler. Published tables disagree, so it is tried."""
    answer = _compile(toolkit.nvcc, host, flags)
    limit = re.search(r"#error (?:-- )?(unsupported [^\n]*?(?:supported!|greater than [0-9.]+))", answer.output)
    return limit[1] if limit and answer.problem else answer.problem
