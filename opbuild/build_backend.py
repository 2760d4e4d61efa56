"""Prebuilds ops into wheels: `shipping` for your package's, and the rest as the build backend of opbuild's own."""

from __future__ import annotations

import importlib
import os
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
from opbuild.kernels import definitions
from opbuild.store import layout, places

_BUILD_TOOLS = [
    "torch>=2.7",
    "ninja>=1.11",
    "filelock>=3.30",
    "packaging>=23",
    "py-cpuinfo>=9",
    "pyelftools>=0.29",
    "psutil>=5.9",
]


def _requested() -> tuple[str, ...] | None:
    try:
        settings.refuse_misspelt_names()
        return settings.wheel_ops(tuple(definitions.BUILT_IN))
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
        return layout.Store(root.absolute(), layout.Origin.WHEEL)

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
            wanted = tuple(map(definitions.named, ops or definitions.BUILT_IN))
            jobs, left_out = prebuild.make_jobs(prebuild.Request(wanted, portable=True, are_named=bool(ops)))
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
        manifests = [layout.read_entry(folder, layout.Origin.WHEEL).manifest for folder in builder.store().folders()]
        if _requested() == () or not manifests:
            return super().get_tag()
        # The libraries use no Python ABI.
        return "py3", "none", platform_tag(manifests[0].machine, max(manifest.glibc for manifest in manifests))


SETUP: dict[str, Any] = {"distclass": _Distribution, "cmdclass": {"build_py": _BuildPy, "bdist_wheel": _BdistWheel}}


def shipping(*builders: str, cuda_archs: str = "") -> dict[str, Any]:
    """Arguments for `setuptools.setup` that put prebuilt ops into your package's wheel.

        setup(**shipping("my_package.ops:MyBuilder", cuda_archs="8.0 9.0+PTX"))

    Each builder is named as for `opbuild prebuild`, and its op is built for every CPU target and for `cuda_archs`. The
    entries go into the folder `prebuilt` of the builder's top-level package, where its `load` looks first. The op's
    sources must be in the wheel too, as package data, since a load checks them.
    """
    if not builders or not all(isinstance(name, str) and ":" in name for name in builders):
        raise OpBuildError("shipping needs builders", "names such as my_package.ops:MyBuilder", repr(builders))

    class WithOps(Distribution):
        """The ops are tied to this platform and this Python."""

        def has_ext_modules(self) -> bool:  # type: ignore[override]
            return True

    class BuildPyAndOps(build_py):
        """An editable install builds nothing: there the first load does."""

        def run(self) -> None:
            super().run()
            if not self.editable_mode:
                _prebuild_into(Path(self.build_lib).absolute(), builders, cuda_archs)

    return {"distclass": WithOps, "cmdclass": {"build_py": BuildPyAndOps}}


def _prebuild_into(build_lib: Path, builders: tuple[str, ...], cuda_archs: str) -> None:
    """From the package as the wheel will hold it, so that a source that is not shipped fails the build."""
    from opbuild import children  # it needs Linux, and a plain wheel can be made anywhere

    for package in dict.fromkeys(name.partition(":")[0].partition(".")[0] for name in builders):
        if not (build_lib / package).is_dir():
            raise CompileError(f"opbuild: {package} is not a package in this wheel, so it cannot hold prebuilt ops")
        store = build_lib / package / "prebuilt"
        shutil.rmtree(store / layout.HOME, ignore_errors=True)  # setuptools reuses its build folder
        names = [name for name in builders if name.partition(":")[0].partition(".")[0] == package]
        variables = settings.environment() | ({"TORCH_CUDA_ARCH_LIST": cuda_archs} if cuda_archs else {})
        try:
            with children.Python(variables) as child:
                child.watch(_pass_on)
                status = child.call(_prebuild_from, build_lib, [*names, "--portable", "--output", str(store)])
        except children.ChildFailed as failure:
            raise CompileError(f"opbuild: the ops of {package} could not be prebuilt: {failure}") from None
        if status:
            raise CompileError(f"opbuild: the ops of {package} could not be prebuilt; the cause is above")


def _pass_on(output: bytes) -> None:
    sys.stderr.write(output.decode(errors="replace"))


def _prebuild_from(build_lib: Path, arguments: list[str]) -> int:
    """It runs in a child process, which has not imported the package from its source folder."""
    os.chdir(build_lib)
    sys.dont_write_bytecode = True  # it would end up in the wheel
    sys.path.insert(0, str(build_lib))
    return int(importlib.import_module("opbuild.cli.main").main(["prebuild", *arguments]))
