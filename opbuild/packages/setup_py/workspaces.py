"""Describes a package's compiles to the object core, so that its objects serve in any folder and environment."""

from __future__ import annotations

import glob
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import replace

from opbuild.base import settings
from opbuild.base.system import digest, stamps, tools
from opbuild.base.targets import macros
from opbuild.cache.deps.inputs import Words
from opbuild.cache.deps.recorder import Owners
from opbuild.cache.objects.command import Command, Workspace
from opbuild.packages.setup_py import mends
from opbuild.packages.setup_py.cuda import CudaSetup
from opbuild.toolchain import compiler, cpu, identity, torch_build


def _wheel_versions(cuda: CudaSetup) -> list[str]:
    """Return the names and versions of NVIDIA's wheels. Their files have other times in each environment."""
    folders = {glob.escape(os.path.dirname(os.path.dirname(wheel))) for wheel in cuda.wheels}
    found = (path for folder in folders for path in glob.glob(f"{folder}/nvidia_[cn][uvc]*.dist-info"))
    return sorted(map(os.path.basename, found))


def _toolchain(hosts: Sequence[Words], commands: Sequence[Command], cuda: CudaSetup | None) -> str:
    """Return a digest of the programs and the versions that decide these objects. No environment's path is in it."""
    flags = list(dict.fromkeys(word for command in commands for word in command.compiler))
    nvcc = cuda.toolkit.nvcc if cuda and cuda.toolkit.origin != "pip" else ""
    predefined = [tools.ask([*host, "-x", "c++", "-dM", "-E", os.devnull]).output for host in hosts]
    facts = [
        torch_build.probe().abi,
        sys.version,
        [sorted(text.splitlines()) for text in predefined],  # they show what a wrapper adds
        stamps.without_times(stamps.take(identity.program_files(hosts, flags, nvcc))),
        identity.variables(cuda=bool(cuda)),
        cpu.probe().model if any("=native" in flag.lower() or "-xhost" in flag.lower() for flag in flags) else "",
        [cuda.toolkit.build, _wheel_versions(cuda)] if cuda else [],
    ]
    return digest.for_value(facts)


def for_commands(bare: Workspace, commands: Sequence[Command], cuda: CudaSetup | None) -> Workspace:
    """Return the workspace, which so far knows only the package, with all else that the core must know."""
    torch, python = torch_build.probe().folder, sysconfig.get_path("include")
    in_cxx = sorted((each for each in commands if not each.is_cuda), key=lambda each: each.input.endswith(".c"))
    hosts = list(
        dict.fromkeys([*(mends.programs_in(each.compiler) for each in in_cxx), *([(cuda.host,)] if cuda else [])])
    )
    wheels = cuda.wheels if cuda else ()

    torchs_headers = (f"{torch}/include", f"{torch}/include/torch/csrc/api/include")
    of_wheels = (f"{wheel}/include" for wheel in wheels)
    assert bare.cache
    versioned = (*torchs_headers, *of_wheels, str(bare.folder), str(bare.cache.headers))
    of_toolkit = (*cuda.toolkit.folders, f"{settings.text('CUDA_HOME')}/include") if cuda else ()

    in_venv = f"{sys.prefix}/include" if sys.prefix != sys.base_prefix else ""
    bases = [str(torch.parent), python, in_venv, cuda.home if cuda and cuda.toolkit.origin == "pip" else ""]
    return replace(
        bare,
        host=hosts[0],
        toolchain=_toolchain(hosts, commands, cuda),
        owners=Owners(versioned, (python, *(folder for folder in of_toolkit if folder != "/usr/local/include"))),
        bases=(*bare.bases, *bases, *(base and os.path.realpath(base) for base in bases)),
        is_clang=compiler.is_clang(hosts[0]),
        nvcc_calls_clang=bool(cuda and cuda.host_is_clang),
        commands=commands,
        lighter_headers=torch if settings.fast_build() else None,
    )


def cpu_features(workspace: Workspace) -> set[str]:
    """Ask the compiler which features of the CPU the flags of these commands let it use."""
    words = (
        re.split(r"[=,\s]+(?=-)|\0", "\0".join(each.compiler)) for each in workspace.commands
    )  # also in -Xcompiler
    flag_sets = {tuple(word for word in each if re.match(r"-m(?!axrreg|llvm)", word)) for each in words}
    answers = (tools.ask([*workspace.host, *flags, "-x", "c++", "-dM", "-E", os.devnull]) for flags in flag_sets)
    return {feature for answer in answers for feature in macros.features_of(macros.parse(answer.output))}
