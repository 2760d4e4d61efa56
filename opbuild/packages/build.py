"""Holds the state of the package build in this process, and undoes the build's patches when the build ends."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild.base import settings
from opbuild.packages import channel, named_gpus, project

if TYPE_CHECKING:
    from opbuild.errors import OpBuildError
    from opbuild.toolchain.chosen import Toolchain


class PackageBuild:
    """The build of the project in the working directory. Closing `stack` undoes the build's patches and variables."""

    def __init__(self) -> None:
        self.root, self.channel = Path.cwd(), channel.of_this_process()
        self.request = self.channel.request
        self.find_origin: Callable[[], Mapping[str, Any]] = lambda: self._origin_under_pip  # see Stamp.origin
        # Where the installer is uv, this gives a folder for sys.path that has the requirements.
        self.fetch: Callable[[Sequence[str]], str] | None = None
        self.users_arch_list = settings.text("TORCH_CUDA_ARCH_LIST")  # before the script can change it
        self.is_prepared = False  # whether `prepared_build` has set this process up for the setup.py
        self.cuda: Toolchain | OpBuildError | None = None  # the CUDA toolchain, or why none suits; None until chosen
        self.has_asked_for_cuda = False
        self.attached: list[str] = []  # the user's folders of packages that an isolated build has got on sys.path
        self.is_provisional = False  # an editable install refers to a torch in a temporary folder
        self.wants_a_guard = False  # the installer will cache the wheel, and reuse it with any torch
        self.gpu_answers: set[bool] = set()  # True if the setup.py has asked for a GPU and seen one, False if not
        self.cpu_features: set[str] = set()  # the CPU features that the flags of any compile enabled
        self.libraries_in_place: dict[str, str] = {}  # see Stamp.libraries_in_place
        self.downloaded_wheels: list[Path] = []  # the prebuilt wheels that the setup.py has downloaded
        self.stack = contextlib.ExitStack()
        self.stack.callback(_restore_variables, settings.environment())

    @property
    def _origin_under_pip(self) -> dict[str, str]:
        url = self.request.source_urls.get(str(self.root))
        return {"url": project.without_secrets(url)} if url else {}

    def settle_gpus(self) -> None:
        """Read --cuda-arch, if the command could not, as it did not know which torch this build gets."""
        if self.request.typed_archs:
            archs = named_gpus.for_this_torch(self.request.typed_archs)
            self.request = self.request._replace(cuda_archs=archs, typed_archs=())

    @functools.cached_property
    def label(self) -> str:
        """Return the package's name, as far as that is known before its setup.py has run."""
        metadata = self.root / "PKG-INFO"
        name = re.search(r"(?m)^Name: (\S+)", metadata.read_text(errors="replace")) if metadata.is_file() else None
        of_folder = re.sub(r"_[0-9a-f]{32}$|[^\w.-]", "", self.root.name) or "package"
        return project.canonical_name(name[1] if name else of_folder)

    @functools.cached_property
    def has_cuda_sources(self) -> bool:
        return any(path.suffix == ".cu" for path in project.files_in_checkout(self.root))


def _restore_variables(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


@functools.cache
def of_this_process() -> PackageBuild:
    """Return this process's build, created on the first call. Only hooks call this; other code is passed the build."""
    build = PackageBuild()
    atexit.register(build.stack.close)
    if "torch" in sys.modules:  # a setup.py has begun the build, under `opbuild run`
        build.settle_gpus()
    return build


def has_begun() -> bool:
    return bool(of_this_process.cache_info().currsize)
