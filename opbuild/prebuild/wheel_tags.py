"""Works out the most general tags that fit every binary in a wheel, and the torch version that the wheel needs.

A wheel with cpu_adam gets manylinux_2_5 on x86-64, and one whose fused_adam nvcc has built gets about the build host's
glibc. Two builds of one commit with one compiler give identical CPU libraries.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.resources
import json
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from opbuild.base.system import elf
from opbuild.base.targets.gpu import dotted
from opbuild.cache.store import layout
from opbuild.cache.store.abi import AbiRequirements, VersionConstraint, limited_api_version
from opbuild.errors import OpBuildError
from opbuild.packages.check import package
from opbuild.toolchain import torch_build, torch_libraries


class Platform(NamedTuple):
    """A wheel's platform tag, with the libraries that rule out a manylinux tag."""

    tag: str
    foreign_libraries: tuple[str, ...] = ()


def _is_provided(library: str) -> bool:
    """Return whether torch, the system's loader or the GPU driver supplies the library at run time."""
    is_torchs = torch_libraries.is_torchs(library) or torch_libraries.is_torchs_cuda(library)
    return is_torchs or library.startswith(("ld-linux", "ld64.so", "libcuda.so"))


def platform(machine: str, imports: Sequence[elf.Imports], in_the_wheel: Collection[str] = ()) -> Platform:
    """Return the oldest manylinux tag whose auditwheel policy allows the imported libraries and symbol versions."""
    policies = json.loads(importlib.resources.files("auditwheel").joinpath("policy/manylinux-policy.json").read_bytes())
    named = {library for each in imports for library in each.libraries}
    libraries = {library for library in named if library not in in_the_wheel and not _is_provided(library)}
    versions = {name for each in imports for library in libraries for name in each.versions.get(library, ())}
    for policy in sorted(policies, key=lambda policy: -policy["priority"]):
        of_machine = policy["symbol_versions"].get(machine, {})
        allowed = {f"{family}_{version}" for family, listed in of_machine.items() for version in listed}
        if allowed and versions <= allowed and libraries <= set(policy["lib_whitelist"]):
            return Platform(f"{policy['name']}_{machine}")
    ever_allowed = {library for policy in policies for library in policy["lib_whitelist"]}
    return Platform(f"linux_{machine}", tuple(sorted(libraries - ever_allowed)))


def python_and_abi(needs: Sequence[AbiRequirements]) -> tuple[str, str] | None:
    """Return the wheel's Python tag and ABI tag, or None if the wheel works only with this Python version."""
    if any(each.python.exactly for each in needs):
        return None
    oldest = max(each.python.oldest for each in needs)
    return (f"cp{oldest[0]}{oldest[1]}", "abi3") if oldest else ("py3", "none")


def torch_requirement(needs: Sequence[AbiRequirements]) -> str:
    """Return the wheel's requirement on torch, or "" if any torch will do.

    A local version such as +cpu is dropped, because package indexes reject it in a requirement.
    """
    oldest = max(each.torch.oldest for each in needs)
    if any(each.torch.exactly for each in needs):
        return f"torch=={Version(torch_build.probe().version).public}"
    if not oldest:
        return ""
    here = Version(torch_build.probe().version)
    return f"torch>={here.public if here < Version(dotted(oldest)) else dotted(oldest).removesuffix('.0')}"


def _needs_of_package_data(path: Path, imports: elf.Imports) -> AbiRequirements:
    """Infer which torch and Python a binary with no opbuild manifest needs, from its file name and its symbols."""
    if package.is_for_another_python(path):
        found, fix = f"{path.name}, which is for another Python", "take it out of the package data"
        raise OpBuildError("no tag is true of this wheel", "modules for this Python", found, fix)
    this_python = VersionConstraint(sys.implementation.cache_tag, because=path.name)
    if package.op_libraries_among([path]):
        return AbiRequirements(VersionConstraint(torch_build.probe().identity, because=path.name), this_python)
    if not any(re.match(r"_?Py[A-Z_]", name) for name in imports.unversioned):
        return AbiRequirements()
    is_stable = path.name.endswith(".abi3.so") and limited_api_version()
    return AbiRequirements(python=VersionConstraint(oldest=limited_api_version()) if is_stable else this_python)


class Contents:
    """The prebuilt ops and other binaries in the folder from which a wheel is made, and what they need."""

    def __init__(self, folder: Path) -> None:
        stores = (layout.Store(root, layout.Origin.WHEEL) for root in folder.glob("*/prebuilt"))
        entries = [layout.read_entry(each, store.origin) for store in stores for each in store.folders()]
        self._machine = entries[0].manifest.machine if entries else os.uname().machine
        self._imports: dict[Path, elf.Imports] = {}
        for path in filter(Path.is_file, folder.rglob("*")):
            with contextlib.suppress(OSError):  # the file is not a dynamically linked binary
                self._imports[path] = elf.imports_of(path)
        others = self._imports.keys() - {entry.library for entry in entries}
        self._needs = [entry.manifest.runs_on for entry in entries]
        self._needs += [_needs_of_package_data(path, self._imports[path]) for path in others]

    @property
    def platform(self) -> Platform:
        return platform(self._machine, list(self._imports.values()), {path.name for path in self._imports})

    def tags(self, this_python_and_abi: tuple[str, str]) -> tuple[str, str, str]:
        return (*(python_and_abi(self._needs) or this_python_and_abi), self.platform.tag)

    def add_torch_requirement(self, dist_info_folder: str) -> None:
        metadata, requirement = Path(dist_info_folder, "METADATA"), torch_requirement(self._needs)
        headers, _, description = metadata.read_bytes().partition(b"\n\n")
        if requirement and (line := f"Requires-Dist: {requirement}".encode()) not in headers.splitlines():
            metadata.write_bytes(b"%b\n%b\n\n%b" % (headers.rstrip(), line, description))
