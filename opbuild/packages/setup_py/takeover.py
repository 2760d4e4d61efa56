"""Changes torch's BuildExtension in place, as packages subclass it.

Every job under `opbuild run` that imports cpp_extension comes here, so the rest is imported only once a build starts.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from opbuild.base import settings
from opbuild.base.targets import gpu


def _take_over_class(kind: Any) -> None:
    torchs_build_extensions = kind.build_extensions

    @functools.wraps(torchs_build_extensions)
    def build_extensions(command: Any) -> None:
        from opbuild.packages import channel
        from opbuild.packages.setup_py import build, script

        if reason := build.why_left_to_torch(command):
            channel.current().say(f"{command.distribution.get_name()} is left to torch's own builder: {reason}")
            torchs_build_extensions(command)
            return
        script.prepare()
        with build.started(command) as command.opbuilds_build:
            torchs_build_extensions(command)
        del command.opbuilds_build

    def build_extension(command: Any, extension: Any) -> None:
        build_one = super(kind, command).build_extension
        if build := getattr(command, "opbuilds_build", None):
            build.extension(extension, build_one)
        else:
            build_one(extension)

    def copy_file(command: Any, source: str, destination: str, *arguments: Any, **named: Any) -> Any:
        from opbuild.packages.setup_py import build

        build.note_library_in_place(command, source, destination)
        return super(kind, command).copy_file(source, destination, *arguments, **named)

    kind.build_extensions, kind.build_extension, kind.copy_file = build_extensions, build_extension, copy_file


def _take_over_cuda(module: Any) -> None:
    make_extension, arch_flags, check_versions = (
        module.CUDAExtension,
        module._get_cuda_arch_flags,
        module._check_cuda_version,
    )
    chosen: list[Any] = []  # the toolkit, once a script has asked for CUDA

    @functools.wraps(make_extension)
    def cuda_extension(*arguments: Any, **named: Any) -> Any:
        from opbuild.packages.setup_py import cuda, script

        if not module.torch.version.hip:
            script.prepare()
            chosen[:] = [cuda.require()]
        return make_extension(*arguments, **named)

    @functools.wraps(arch_flags)
    def get_arch_flags(*arguments: Any, **named: Any) -> Any:
        try:
            return arch_flags(*arguments, **named)
        except (IndexError, ValueError):  # torch sees no GPU, or does not know an entry of the list
            from opbuild.packages.setup_py import cuda, script

            if not (chosen or script.is_prepared()):
                raise
            chosen[:] = [cuda.require()]  # a script may ask before it has made an extension
            return list(gpu.gencode(settings.cuda_archs() or chosen[0].archs))

    @functools.wraps(check_versions)
    def check_cuda_version(*arguments: Any, **named: Any) -> None:
        if not chosen:  # or else nvcc itself has accepted its host compiler, which may not be the one that torch checks
            check_versions(*arguments, **named)

    module.CUDAExtension, module._get_cuda_arch_flags = cuda_extension, get_arch_flags
    module._check_cuda_version = check_cuda_version


def take_over(module: ModuleType) -> None:
    """Change torch.utils.cpp_extension, once."""
    # From 2.16 on, asking for the class by its name imports much of setuptools.
    kind = vars(module).get("_BUILD_EXTENSION_CLASS") or module.BuildExtension
    if "is_opbuilds" not in vars(kind):
        kind.is_opbuilds = True
        _take_over_class(kind)
        _take_over_cuda(module)
