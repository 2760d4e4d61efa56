"""Calls cpp_extension, within a build's worker process.

cpp_extension reads globals, remembers failed builds and can initialise CUDA, so it stays out of the user's process.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import inspect
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.cache.deps.inputs import NvrtcInputs
from opbuild.cache.objects.command import CommandResult
from opbuild.cache.objects.server import Server
from opbuild.errors import OpBuildError
from opbuild.jit.building import images
from opbuild.toolchain import torch_stub
from opbuild.toolchain.flags import options
from opbuild.toolchain.torch_build import CPP_EXTENSION

_NO_TOOLKIT = "/opbuild-supplies-the-toolkit"
_SUMMARY = "torch's cpp_extension cannot run a build"


class NeedsAllOfTorch(OpBuildError):
    """The signal that cpp_extension needs a part of torch that the stub lacks."""


class _Written(Exception):
    """The signal that stops cpp_extension before it writes build.ninja. It carries the arguments for that file."""


def prepare(*, all_of_torch: bool) -> None:
    """Import cpp_extension."""
    gc.disable()  # garbage collection takes a fifth of the import time
    try:
        if not all_of_torch:
            torch_stub.install()
        importlib.import_module(CPP_EXTENSION)
    except Exception as error:
        found = f"{type(error).__name__}: {error}"
        if not all_of_torch:
            raise NeedsAllOfTorch(found) from None
        problem = diagnose.from_output(found, os.getcwd())
        is_torchs_fault = problem.kind in (Kind.UNEXPLAINED, Kind.SHARED_LIBRARY, Kind.SYMBOL)
        raise (Problem(Kind.BROKEN_TORCH, found) if is_torchs_fault else problem).error(_SUMMARY) from None


@contextlib.contextmanager
def _patched(*needed: str, **patches: object) -> Iterator[Any]:
    """Yield cpp_extension with `patches` applied. Raise if it lacks any patched or `needed` name."""
    extension = importlib.import_module(CPP_EXTENSION)
    for name in (*needed, *patches):
        if not hasattr(extension, name):  # if torch has renamed it, a patch would silently do nothing
            raise Problem(Kind.CHANGED_TORCH, f"{extension.__file__} has no {name}", name).error(_SUMMARY)
    originals = {name: getattr(extension, name) for name in patches}
    vars(extension).update(patches)
    try:
        yield extension
    except (AttributeError, ImportError) as error:
        if torch_stub.is_installed():
            raise NeedsAllOfTorch(f"{type(error).__name__}: {error}") from None
        raise
    finally:
        vars(extension).update(originals)


def _stop(**to_be_written: Any) -> None:
    raise _Written(to_be_written)


def _without_toolkit(words: list[str]) -> tuple[str, ...]:
    kept = (option for option in options.with_values(words) if _NO_TOOLKIT not in option[-1])
    return tuple(word for option in kept for word in option)


def torchs_flags(name: str, *, with_cuda: bool) -> tuple[tuple[str, ...], ...]:
    """Return the flags that `load` gives the C++ compiler, nvcc and the link, without a toolkit or architectures."""
    Path("empty.cpp").touch()
    patches: dict[str, object] = {
        "CUDA_HOME": _NO_TOOLKIT,
        "CUDNN_HOME": None,
        "_get_cuda_arch_flags": lambda *_, **__: [],
        "_write_ninja_file": _stop,
    }
    try:
        with _patched(**patches) as extension:
            load = getattr(extension.load, "torchs_own", extension.load)  # `load` may be opbuild's replacement
            load(name=name, sources=["empty.cpp"], build_directory=os.getcwd(), with_cuda=with_cuda)
    except _Written as written:
        [found] = written.args
    # The compilers' flags are quoted for a shell. The link flags are not quoted, even if torch's path has a space.
    cxx, nvcc = (shlex.split(" ".join(found[kind] or [])) for kind in ("cflags", "cuda_cflags"))
    link = [word for word in found["ldflags"] if word != "-shared"]
    return tuple(map(_without_toolkit, (cxx, nvcc, link)))


class NinjaJob(NamedTuple):
    """The contents that cpp_extension must write into build.ninja, except the compilers: variables name those."""

    sources: list[str]
    library: str
    flags: dict[str, tuple[str, ...]]  # by the name of cpp_extension's argument
    jobs: int  # how many commands ninja starts at once
    nvrtc: NvrtcInputs | None  # If set, NVRTC runs first and generates one of the sources.


def _write_build_file(extension: Any, job: NinjaJob, server: Server) -> None:
    flags = {name: server.for_ninja(words) for name, words in job.flags.items()}
    unused = dict.fromkeys(inspect.signature(extension._write_ninja_file).parameters)
    objects = [command.output for command in server.workspace.commands]
    files = {"path": "build.ninja", "sources": job.sources, "objects": objects, "library_target": job.library}
    extension._write_ninja_file(**unused | flags | files | {"with_cuda": bool(job.flags["cuda_cflags"])})


def _write_as_bytes(path: str, text: str) -> None:
    """Write a file in place of cpp_extension's writer, which fails on text with a path that is not UTF-8."""
    Path(path).write_bytes(os.fsencode(text))


def run_ninja(job: NinjaJob, server: Server) -> dict[str, CommandResult]:
    """Have cpp_extension write build.ninja and run ninja. Return each command's result, by the command's output."""
    gc.enable()
    if job.nvrtc and not images.build(job.nvrtc, server.workspace.toolchain, server.scheduler):
        return {}
    patches = {"_maybe_write": _write_as_bytes, "_get_num_workers": lambda *_, **__: job.jobs}
    with _patched("_write_ninja_file", "_run_ninja_build", **patches) as extension:
        _write_build_file(extension, job, server)
        with server.serving(job.jobs):
            try:
                extension._run_ninja_build(os.getcwd(), False, "ninja")
            except (RuntimeError, OSError, UnicodeError) as error:
                if not (server.errors or any(result.problem for result in server.results.values())):
                    print(f"{type(error).__name__}: {error}".removeprefix("RuntimeError: ninja: "))
    return server.results
