"""Holds every patch that the build of a package makes in torch, setuptools and urllib.

Any job under `opbuild run` that imports cpp_extension imports this module, so the build code is imported lazily.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opbuild.base import settings
from opbuild.base.targets import gpu
from opbuild.toolchain import torch_build

if TYPE_CHECKING:
    from opbuild.packages.build import PackageBuild
    from opbuild.packages.setup_py.steps import Step


@contextlib.contextmanager
def _replaced(owner: Any, **values: object) -> Iterator[None]:
    """Set these attributes on an object, a class or a module, and restore the old values when the block ends."""
    old = {name: vars(owner)[name] for name in values if name in vars(owner)}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            setattr(owner, name, old[name]) if name in old else delattr(owner, name)


def prepared_build() -> PackageBuild:
    """Return this process's build. The first call sets up the variables, patches and toolkit for its setup.py."""
    from opbuild.base.system import programs, tools
    from opbuild.packages.build import of_this_process
    from opbuild.packages.setup_py import cuda

    build, torch = of_this_process(), torch_build.probe()
    if build.is_prepared or torch.rocm:
        return build
    build.is_prepared = True
    _check_downloads(build)
    settings.export(TORCH_NO_COMPILER_WRAPPER="1")  # torch would add ccache, which hides what a compile reads
    if not programs.locate("ninja"):
        settings.extend("PATH", [Path(tools.ninja()).parent])
    if build.request.cuda_archs:
        _pretend_gpus(build)
    _watch_gpu_queries(build)
    if torch.cuda and build.has_cuda_sources:
        had_no_toolkit = not getattr(sys.modules.get(torch_build.CPP_EXTENSION), "CUDA_HOME", True)
        _choose_cuda(build)
        build.stack.callback(cuda.warn_if_left_out, build, build.gpu_answers, had_no_toolkit=had_no_toolkit)
    return build


def _check_downloads(build: PackageBuild) -> None:
    import urllib.request

    from opbuild.packages.setup_py import downloads

    director = urllib.request.OpenerDirector
    build.stack.enter_context(_replaced(director, open=downloads.checking(director.open, build)))


def _pretend_gpus(build: PackageBuild) -> None:
    """Make torch report one GPU per --cuda-arch entry."""
    import torch

    from opbuild.packages.setup_py import pretend_gpus

    archs = build.request.cuda_archs
    answers = pretend_gpus.answers(archs, lambda text: build.channel.say(f"{build.label}: {text}"))
    build.stack.enter_context(_replaced(torch.cuda, **answers))
    settings.export(TORCH_CUDA_ARCH_LIST=";".join(map(str, archs)), FORCE_CUDA=settings.text("FORCE_CUDA") or "1")


def _watch_gpu_queries(build: PackageBuild) -> None:
    """Patch torch's GPU queries, so that the build records the answers that the setup script gets."""
    import torch

    from opbuild.packages.integrations import callers

    def watched(query: Callable[[], int]) -> Callable[[], int]:
        @functools.wraps(query)
        def answer() -> int:
            found = query()
            if not callers.is_asked_by_torch():
                build.gpu_answers.add(bool(found))
            return found

        return answer

    queries = {name: watched(getattr(torch.cuda, name)) for name in ("is_available", "device_count")}
    build.stack.enter_context(_replaced(torch.cuda, **queries))


def _choose_cuda(build: PackageBuild) -> None:
    """Choose the toolkit. If cpp_extension is already imported, overwrite the CUDA_HOME that it guessed."""
    from opbuild.packages.setup_py import cuda

    is_new = not build.cuda
    if cuda.choose(build) and is_new and (module := sys.modules.get(torch_build.CPP_EXTENSION)):
        build.stack.enter_context(_replaced(module, CUDA_HOME=settings.text("CUDA_HOME")))


@contextlib.contextmanager
def _commands_going_to(
    compiler: Any, compiles: Callable[[list[Step]], None], others: Callable[[Step], None]
) -> Iterator[None]:
    """Pass to two callbacks the commands that ninja or setuptools' compiler would run, instead of running them.

    `compiles` gets one list of commands per call of `compiler.compile`. `others` gets any other command, such as links.
    """
    from opbuild.packages.setup_py.steps import Step, steps_of_ninja

    write_and_run, takers = compiler.compile, [others]

    def compile(*arguments: Any, **named: Any) -> Any:
        steps: list[Step] = []
        takers.append(steps.append)
        try:
            objects = write_and_run(*arguments, **named)
        finally:
            takers.pop()
        compiles(steps)
        return objects

    def in_place_of_ninja(build_directory: str, *_: object, **__: object) -> None:
        for step in steps_of_ninja(Path(build_directory).absolute()):
            takers[-1](step)

    def in_place_of_setuptools(_: object, command: Sequence[Any], **__: object) -> None:
        takers[-1](Step(tuple(map(os.fsdecode, command)), Path.cwd()))

    runs_commands = "call" if hasattr(compiler, "call") else "spawn"  # newer setuptools renamed `spawn` to `call`
    with (
        _replaced(compiler, compile=compile),
        _replaced(sys.modules[torch_build.CPP_EXTENSION], _run_ninja_build=in_place_of_ninja),
        _replaced(type(compiler), **{runs_commands: in_place_of_setuptools}),
    ):
        yield


def _methods_for(kind: Any) -> dict[str, object]:
    """Return the methods that take over torch's BuildExtension."""
    torchs_build_extensions = kind.build_extensions

    @functools.wraps(torchs_build_extensions)
    def build_extensions(command: Any) -> None:
        from opbuild.packages.build import of_this_process
        from opbuild.packages.setup_py import extensions

        if reason := extensions.why_left_to_torch(command):
            name = command.distribution.get_name()
            of_this_process().channel.say(f"{name} is left to torch's own builder: {reason}")
            torchs_build_extensions(command)
            return
        with (
            extensions.started(prepared_build(), command, _commands_going_to) as builder,
            _replaced(command, opbuilds_builder=builder),
        ):
            torchs_build_extensions(command)

    def build_extension(command: Any, extension: Any) -> None:
        build_one = super(kind, command).build_extension
        if builder := getattr(command, "opbuilds_builder", None):
            builder.build(extension, build_one)
        else:
            build_one(extension)

    def copy_file(command: Any, source: str, destination: str, *arguments: Any, **named: Any) -> Any:
        from opbuild.packages.build import of_this_process
        from opbuild.packages.setup_py import extensions

        extensions.note_library_in_place(of_this_process(), command, source, destination)
        return super(kind, command).copy_file(source, destination, *arguments, **named)

    return {"build_extensions": build_extensions, "build_extension": build_extension, "copy_file": copy_file}


def _cuda_functions_for(module: Any) -> dict[str, object]:
    """Return the functions that make cpp_extension use the chosen toolkit."""
    make_extension, arch_flags, check = module.CUDAExtension, module._get_cuda_arch_flags, module._check_cuda_version

    def require_cuda() -> Sequence[gpu.CudaArch]:
        from opbuild.packages.setup_py import cuda

        _choose_cuda(build := prepared_build())
        return cuda.require(build).archs

    def begun_build() -> PackageBuild | None:
        from opbuild.packages import build

        return build.of_this_process() if build.has_begun() else None

    @functools.wraps(make_extension)
    def cuda_extension(*arguments: Any, **named: Any) -> Any:
        if not module.torch.version.hip:
            require_cuda()
        return make_extension(*arguments, **named)

    @functools.wraps(arch_flags)
    def get_arch_flags(*arguments: Any, **named: Any) -> Any:
        try:
            return arch_flags(*arguments, **named)
        except (IndexError, ValueError):  # torch sees no GPU, or does not know an entry of TORCH_CUDA_ARCH_LIST
            if not ((build := begun_build()) and build.is_prepared):
                raise
            chosen = require_cuda()  # a setup.py may ask for these flags before it calls CUDAExtension
            return list(gpu.gencode(settings.cuda_archs() or chosen))

    @functools.wraps(check)
    def check_version(*arguments: Any, **named: Any) -> None:
        # If opbuild chose the toolkit, nvcc has already accepted a host compiler, and torch may check a different one.
        if not ((build := begun_build()) and build.has_asked_for_cuda):
            check(*arguments, **named)

    return {
        "CUDAExtension": cuda_extension,
        "_get_cuda_arch_flags": get_arch_flags,
        "_check_cuda_version": check_version,
    }


def take_over(module: ModuleType, stack: contextlib.ExitStack) -> None:
    """Patch cpp_extension until `stack` is closed. BuildExtension is changed in place, as packages subclass it."""
    # From torch 2.16 on, reading `module.BuildExtension` imports much of setuptools.
    kind = vars(module).get("_BUILD_EXTENSION_CLASS") or module.BuildExtension
    if "is_opbuilds" not in vars(kind):
        stack.enter_context(_replaced(kind, is_opbuilds=True, **_methods_for(kind)))
        stack.enter_context(_replaced(module, **_cuda_functions_for(module)))


def stand_in_for(name: str) -> Any:
    """Return torch's class or function of this name, in a form that begins a build when it is first called."""
    module = importlib.import_module(torch_build.CPP_EXTENSION)
    torchs: Any = getattr(module, name)

    def begin() -> None:
        take_over(module, prepared_build().stack)

    def call(*arguments: Any, **named: Any) -> Any:
        begin()
        return getattr(module, name)(*arguments, **named)

    def initialise(command: Any, *arguments: Any, **named: Any) -> None:
        begin()
        super(subclass, command).__init__(*arguments, **named)

    if not isinstance(torchs, type):
        return functools.wraps(torchs)(call)
    subclass: Any = type(name, (torchs,), {"__init__": initialise, "__doc__": torchs.__doc__})
    return subclass
