"""Prebuilds ops into wheels. `shipping` is for your package; the rest is the build backend of opbuild itself."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from setuptools import Distribution, build_meta
from setuptools.build_meta import *  # noqa: F403
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.dist_info import dist_info
from setuptools.errors import CompileError

from opbuild.base import settings
from opbuild.cache.store import layout, places
from opbuild.errors import OpBuildError, announce
from opbuild.optim.kernels.definitions import BUILT_IN

if TYPE_CHECKING:
    from opbuild.prebuild.wheel_tags import Contents

_BUILT_IN_NAMES = tuple(BUILT_IN)
# torch brings NVRTC, so no CUDA toolkit is listed.
_BUILD_TOOLS = [
    "torch>=2.7",
    "auditwheel>=6",
    "ninja>=1.11",
    "filelock>=3.30",
    "packaging>=23",
    "py-cpuinfo>=9",
    "pyelftools>=0.29",
    "psutil>=5.9",
]


def _wants_ops() -> bool:
    try:
        settings.refuse_misspelt_names()
        return settings.wheel_ops(_BUILT_IN_NAMES) != () or bool(settings.deepspeeds_switches(_BUILT_IN_NAMES))
    except OpBuildError as error:
        sys.exit(str(error))


def _extra_requirements() -> list[str]:
    """Return the build tools, if ops are to be prebuilt. A DS_BUILD_ switch for a non-Adam op does not add them."""
    return _BUILD_TOOLS if _wants_ops() and settings.wheel_ops(_BUILT_IN_NAMES) != () else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *_extra_requirements()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build_meta.get_requires_for_build_editable(config_settings), *_extra_requirements()]


class _Distribution(Distribution):
    """The distribution of opbuild itself, which is platform-specific only if ops are to be prebuilt."""

    def has_ext_modules(self) -> bool:  # type: ignore[override]
        return _wants_ops()

    def may_require_torch(self) -> bool:
        """Return whether a DeepSpeed op is requested. The built-in ops work with every torch version."""
        listed = set(settings.wheel_ops(_BUILT_IN_NAMES) or ())
        return bool(listed - set(BUILT_IN) or settings.deepspeeds_switches(_BUILT_IN_NAMES))


class _BuildPy(build_py):
    """The build_py command of opbuild itself, which also prebuilds ops into the package's store."""

    def run(self) -> None:
        root = places.WHEEL.root if self.editable_mode else Path(self.build_lib, "opbuild", places.WHEEL.root.name)
        # setuptools reuses its build folder, and would ship whatever an earlier build left there.
        shutil.rmtree(root if self.editable_mode else root.parent, ignore_errors=True)
        super().run()
        switches = settings.deepspeeds_switches(_BUILT_IN_NAMES)
        if switches and not find_spec("deepspeed"):  # the switches may have been set for installing DeepSpeed itself
            announce(f"the wheel leaves out {', '.join(switches)}: that needs DeepSpeed and --no-build-isolation")
            switches = []
        if settings.wheel_ops(_BUILT_IN_NAMES) == () and not switches:
            return
        try:
            from opbuild.prebuild import wheels

            wheels.fill_our_store(root.absolute(), switches)
        except ImportError as error:
            raise CompileError(f"opbuild: {error}; without build isolation, install {' '.join(_BUILD_TOOLS)}") from None
        except OpBuildError as error:
            raise CompileError(str(error)) from None


def _contents_of(folder: str | None) -> Contents | None:
    """Return the binaries in a wheel's build folder, or None if the folder holds no prebuilt op."""
    if not (folder and any(Path(folder).glob(f"*/prebuilt/{layout.HOME}/ops/*"))):
        return None
    from opbuild.prebuild import wheel_tags

    try:
        return wheel_tags.Contents(Path(folder))
    except OpBuildError as error:
        raise CompileError(str(error)) from None


class _DistInfo(dist_info):
    """The dist_info command. It builds the ops early, as pip needs their torch requirement to resolve versions."""

    def run(self) -> None:
        super().run()
        is_editable = "editable_wheel" in self.distribution.commands or "build_editable" in " ".join(sys.orig_argv)
        if not is_editable and getattr(self.distribution, "may_require_torch", lambda: False)():
            self.run_command("build_py")
            builder: Any = self.get_finalized_command("build_py")
            if contents := _contents_of(builder.build_lib):
                contents.add_torch_requirement(vars(self)["dist_info_dir"])


class _BdistWheel(bdist_wheel):
    """The bdist_wheel command, which derives the tags and the torch requirement from the wheel's binaries."""

    def get_tag(self) -> tuple[str, str, str]:
        python, abi, platform = super().get_tag()
        if self.distribution.ext_modules:  # opbuild cannot tell what setuptools' own extensions need
            return python, abi, platform
        if not (self.distribution.has_ext_modules() and (contents := _contents_of(self.bdist_dir))):
            return ("py3", "none", "any") if type(self.distribution) is _Distribution else (python, abi, platform)
        return contents.tags((python, abi))

    def write_wheelfile(self, wheelfile_base: str, *arguments: Any, **named: Any) -> None:
        super().write_wheelfile(wheelfile_base, *arguments, **named)
        if self.distribution.has_ext_modules() and (contents := _contents_of(self.bdist_dir)):
            if foreign := contents.platform.foreign_libraries:
                announce(f"the wheel needs {', '.join(foreign)}, so no index takes it before `auditwheel repair`")
            contents.add_torch_requirement(wheelfile_base)


_COMMANDS = {"dist_info": _DistInfo, "bdist_wheel": _BdistWheel}
SETUP: dict[str, Any] = {"distclass": _Distribution, "cmdclass": {"build_py": _BuildPy, **_COMMANDS}}


def shipping(*builders: str | os.PathLike[str], cuda_archs: str = "") -> dict[str, Any]:
    """Return arguments for `setuptools.setup` that put prebuilt ops into your package's wheel.

        setup(**shipping("my_package.ops:MyBuilder", "ops.json", cuda_archs="8.0 9.0+PTX"))

    Each argument names a builder as for `opbuild prebuild`, or is the path of a recording. The ops are built for every
    CPU target and for `cuda_archs`, into the folder `prebuilt` of a top-level package, where a load looks first. Ship
    each op's sources too, as package data, because a load checks them. The wheel gets the most general tags that fit
    its binaries, and requires the torch version that its ops need.
    """
    named = [each for each in builders if isinstance(each, str) and ":" in each and not os.path.isfile(each)]
    paths = [each for each in builders if each not in named]
    if not builders or not all(isinstance(path, str | os.PathLike) and os.path.isfile(path) for path in paths):
        needed = "names such as my_package.ops:MyBuilder, or recordings that exist (list them in MANIFEST.in)"
        raise OpBuildError("shipping needs builders or recordings", needed, repr(builders))
    recordings = [Path(os.path.abspath(path)) for path in paths]

    class WithOps(Distribution):
        """A distribution that is platform-specific because it holds prebuilt ops."""

        def has_ext_modules(self) -> bool:  # type: ignore[override]
            return True

        may_require_torch = has_ext_modules

    class BuildPyAndOps(build_py):
        """The build_py command, which also prebuilds the ops. An editable install leaves them to the first load."""

        def run(self) -> None:
            super().run()
            if not self.editable_mode:
                _prebuild_into(Path(self.build_lib).absolute(), named, recordings, cuda_archs)

    return {"distclass": WithOps, "cmdclass": {"build_py": BuildPyAndOps, **_COMMANDS}}


def _prebuild_into(build_lib: Path, builders: Sequence[str], recordings: Sequence[Path], cuda_archs: str) -> None:
    """Build the ops in a child process, because setup.py may have imported the package from its source folder."""
    from opbuild.base.system import children  # imported late: it needs Linux, and a wheel without ops does not
    from opbuild.prebuild import wheels

    variables = settings.environment() | ({"TORCH_CUDA_ARCH_LIST": cuda_archs} if cuda_archs else {})
    try:
        with children.Python(variables) as child:
            child.watch(lambda output: print(output.decode(errors="replace"), end="", file=sys.stderr))
            child.call(wheels.fill_users_stores, build_lib, builders, recordings, Path.cwd())
    except children.ChildFailed as failure:
        raise CompileError(f"opbuild: the ops could not be prebuilt: {failure}") from None
    except OpBuildError as error:
        raise CompileError(str(error)) from None
