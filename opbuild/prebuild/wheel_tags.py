"""Works out the widest tags that are true of a wheel's entries, and the torch that they need."""

from __future__ import annotations

import importlib.resources
import json
from collections.abc import Sequence
from typing import NamedTuple

from opbuild.library.abi_analysis import is_brought_by_torch
from opbuild.store.layout import Entry
from opbuild.system import elf
from opbuild.targets.gpu import dotted
from opbuild.toolchain import torch_build


class Platform(NamedTuple):
    """A platform tag, and what keeps it from being a manylinux one."""

    tag: str
    foreign_libraries: tuple[str, ...] = ()


def _is_provided(library: str) -> bool:
    return library.startswith(("ld-linux", "ld64.so", "libcuda.so")) or is_brought_by_torch(library)


def platform(machine: str, imports: Sequence[elf.Imports]) -> Platform:
    """Return the oldest of auditwheel's policies that allows these libraries and the versions of their symbols."""
    policies = json.loads(importlib.resources.files("auditwheel").joinpath("policy/manylinux-policy.json").read_bytes())
    libraries = {library for each in imports for library in each.libraries if not _is_provided(library)}
    versions = {name for each in imports for library in libraries for name in each.versions.get(library, ())}
    for policy in sorted(policies, key=lambda policy: -policy["priority"]):
        of_machine = policy["symbol_versions"].get(machine, {})
        allowed = {f"{family}_{version}" for family, listed in of_machine.items() for version in listed}
        if allowed and versions <= allowed and libraries <= set(policy["lib_whitelist"]):
            return Platform(f"{policy['name']}_{machine}")
    ever_allowed = {library for policy in policies for library in policy["lib_whitelist"]}
    return Platform(f"linux_{machine}", tuple(sorted(libraries - ever_allowed)))


def platform_of(entries: Sequence[Entry]) -> Platform:
    return platform(entries[0].manifest.machine, [elf.imports_of(entry.library) for entry in entries])


def python_and_abi(entries: Sequence[Entry]) -> tuple[str, str] | None:
    """Return the wheel's tags for Python and its ABI, or None if the entries serve only this Python."""
    ties = [entry.manifest.runs_on.python for entry in entries]
    if any(tie.exactly for tie in ties):
        return None
    oldest = max(tie.oldest for tie in ties)
    return (f"cp{oldest[0]}{oldest[1]}", "abi3") if oldest else ("py3", "none")


def torch_requirement(entries: Sequence[Entry]) -> str:
    """Return the requirement on torch, or nothing if any will do.

    An index takes no local version such as +cpu in a requirement.
    """
    ties = [entry.manifest.runs_on.torch for entry in entries]
    if any(tie.exactly for tie in ties):
        return f"torch=={torch_build.probe().version.partition('+')[0]}"
    oldest = max(tie.oldest for tie in ties)
    return f"torch>={dotted(oldest).removesuffix('.0')}" if oldest else ""
