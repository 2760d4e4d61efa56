"""setuptools' build backend, which also prebuilds the ops when OPBUILD_PREBUILD or DS_BUILD_* asks for that."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import Distribution, build_meta
from setuptools.build_meta import *  # noqa: F403
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

from opbuild import settings
from opbuild.errors import OpBuildError, announce
from opbuild.ops import built_in
from opbuild.store import layout, places

_BUILD_TOOLS = ["torch>=2.7", "ninja>=1.11", "filelock>=3.30", "packaging>=23", "py-cpuinfo>=9"]


def _requested() -> tuple[str, ...] | None:
    try:
        settings.refuse_misspelt_names()
        return settings.wheel_ops(tuple(built_in.BUILT_IN))
    except OpBuildError as error:
        sys.exit(str(error))


def _extra_requirements() -> list[str]:
    return [] if _requested() == () else _BUILD_TOOLS  # torch brings NVRTC, so no toolkit is among them


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *_extra_requirements()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build_meta.get_requires_for_build_editable(config_settings), *_extra_requirements()]


def platform_tag(machine: str, glibc: tuple[int, ...]) -> str:
    """The oldest manylinux policy that the libraries' own symbol versions allow."""
    if not glibc:
        return f"linux_{machine}"
    policies = (5, 12, 17) if machine == "x86_64" else (17,)
    return f"manylinux_2_{next((minor for minor in policies if minor >= glibc[1]), glibc[1])}_{machine}"


class _Distribution(Distribution):
    """Makes a wheel with prebuilt ops one for a platform."""

    def has_ext_modules(self) -> bool:  # type: ignore[override]
        return _requested() != ()


class _BuildPy(build_py):
    """Also builds the ops, into the package's own store."""

    def store(self) -> layout.Store:
        root = places.WHEEL.root if self.editable_mode else Path(self.build_lib, "opbuild", places.WHEEL.root.name)
        return layout.Store(root.absolute(), "wheel")

    def run(self) -> None:
        # setuptools reuses its build folder, and would ship whatever an earlier build left there.
        shutil.rmtree(self.store().root if self.editable_mode else self.store().root.parent, ignore_errors=True)
        super().run()
        if (ops := _requested()) == ():
            return
        try:
            from opbuild.jit import prebuild
        except ImportError as error:
            raise CompileError(f"opbuild: {error}; without build isolation, install {' '.join(_BUILD_TOOLS)}") from None
        try:
            jobs, left_out = prebuild.make_jobs(prebuild.Request(tuple(map(built_in.named, ops or ())), portable=True))
            for name, reason in left_out.items():
                announce(f"the wheel leaves out {name}:\n{reason}")
            for job in jobs:
                announce(f"{job.plan.op} for {job.plan.label}: {'; '.join(job.reasons)}")
            prebuild.run(jobs, self.store().root)
        except OpBuildError as error:
            raise CompileError(str(error)) from None


class _BdistWheel(bdist_wheel):
    """Tags the wheel by what its libraries really need."""

    def get_tag(self) -> tuple[str, str, str]:
        builder: Any = self.get_finalized_command("build_py")
        manifests = [layout.read_entry(folder, "wheel").manifest for folder in builder.store().folders()]
        if _requested() == () or not manifests:
            return super().get_tag()
        # The libraries use no Python ABI.
        return "py3", "none", platform_tag(manifests[0].machine, max(manifest.glibc for manifest in manifests))


SETUP: dict[str, Any] = {"distclass": _Distribution, "cmdclass": {"build_py": _BuildPy, "bdist_wheel": _BdistWheel}}
