"""Turns any builder with DeepSpeed's methods, a user's or DeepSpeed's own, into a recipe for the loader."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import importlib.util
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opbuild import flags, loader, selection, settings
from opbuild.errors import OpBuildError
from opbuild.probe import cpu as cpu_probe
from opbuild.probe import torch_build
from opbuild.spec import OpSpec, Recipe
from opbuild.targets.cpu import CpuTarget

# A builder's methods are asked once for each target, and cpu_arch() and simd_width() then answer for that one.
considered: contextvars.ContextVar[CpuTarget | None] = contextvars.ContextVar("considered", default=None)

_BF16_FLAGS = tuple(f"-U__CUDA_NO_BFLOAT{part}__" for part in ("16_OPERATORS", "162_OPERATORS", "16_CONVERSIONS"))

_loaded: dict[tuple[str, str], Any] = {}
_turns: dict[tuple[str, str], threading.RLock] = {}
os.register_at_fork(after_in_child=_turns.clear)  # a thread that holds one does not exist in the child


def current_target() -> CpuTarget:
    cpu = cpu_probe.probe()
    return considered.get() or selection.runnable_targets(cpu, settings.cpu_target(cpu.machine))[0][0]


def cpu_arch() -> str:
    return next(iter(current_target().flags), "")


def simd_width() -> str:
    return f"-D{current_target().simd_macro}"


def _open(name: str, path: Path) -> Any:
    """A pybind11 module, or else the namespace torch.ops.<name> that TORCH_LIBRARY fills."""
    import torch

    if not hasattr(ctypes.CDLL(str(path)), f"PyInit_{name}"):
        if b"PyInit_" in path.read_bytes():
            raise ImportError(f"the library does not define module export function PyInit_{name}")
        return getattr(torch.ops, name)
    spec = importlib.util.spec_from_file_location(name, path)
    if not spec or not spec.loader:
        raise ImportError(f"Python has no loader for {path}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _paths(builder: Any, method: str) -> tuple[Path, ...]:
    listed = getattr(builder, method)()
    if isinstance(listed, (str, os.PathLike)):
        raise OpBuildError(f"cannot build {builder.name}", f"a list from {method}()", repr(listed), "put it in a list")
    return tuple(Path(os.path.abspath(builder.deepspeed_src_path(os.fspath(path)))) for path in listed if path)


def _spec(builder: Any, cuda: bool, bf16: bool, target: CpuTarget) -> tuple[OpSpec, bool]:
    """Also says whether the op's flags concern the CPU at all."""
    name, standard = builder.name, 20 if torch_build.probe().release >= (2, 12) else 17
    token = considered.set(target)
    try:
        builder.enable_bf16 = bf16
        nvcc = flags.resolve_nvcc(name, builder.nvcc_args() if cuda else (), standard=standard)
        cxx = flags.resolve_cxx(name, builder.cxx_args(), (*target.flags, simd_width()), standard)
        libraries = [f"-l{library}" for library in getattr(builder, "libraries_args", list)() if library]
        link = (*flags.resolve_link(name, builder.extra_ldflags()), *libraries)
        sources, folders = _paths(builder, "sources"), _paths(builder, "include_paths")
    finally:
        considered.reset(token)
    shared = ("-DBF16_AVAILABLE",) if cuda and builder.enable_bf16 else ()
    spec = OpSpec(
        sources,
        tuple(dict.fromkeys((*folders, *cxx.include_dirs, *nvcc.include_dirs))),
        (*cxx.flags, *shared),
        (*nvcc.flags, *shared, *(_BF16_FLAGS if shared else ())),
        (*link, *(flag for flag in cxx.flags if flag.startswith("-fopenmp") and flag not in link)),
        cxx.wants_simd_macro,
        cxx.features,
        (*cxx.notes, *nvcc.notes),
    )
    return spec, cxx.tuned


def _has_bf16(oldest: tuple[int, int], before_ampere_too: bool) -> bool:
    """DeepSpeed's rule: with sm_80 or later throughout, and in its newer releases also from CUDA 12.2 on."""
    from opbuild.probe import gpu

    if before_ampere_too and (torch_build.probe().cuda or (0, 0)) >= (12, 2):
        return True
    capabilities = [*gpu.probe().capabilities, *(arch.capability for arch in settings.cuda_archs())]
    return max(min(capabilities, default=(0, 0)), oldest) >= (8, 0)


def recipe_of(builder: Any, cuda: bool, bf16_before_ampere: bool = True) -> Recipe:
    name = builder.name
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
        summary = f"{type(builder).__name__} has no valid name"
        raise OpBuildError(summary, "letters, digits and underscores", repr(name), "set NAME")
    sources = _paths(builder, "sources")
    if not sources:
        raise OpBuildError(f"cannot build {name}", "at least one source file", fix="return them from sources()")
    cuda = cuda or any(source.suffix == ".cu" for source in sources)
    oldest = (getattr(builder, "MIN_COMPUTE_CAPABILITY", None) or 0, 0)
    spec_for = functools.cache(functools.partial(_spec, builder, cuda, cuda and _has_bf16(oldest, bf16_before_ampere)))

    def check_buildable() -> None:
        with blamed_on(builder):
            compatible = builder.is_compatible(True)
        if not compatible:
            found = str(getattr(builder, "error_log", None) or "it gave no reason")
            raise OpBuildError(f"cannot build {name}", "is_compatible() to be true", found, "install what it asks for")

    tuned = spec_for(current_target())[1]
    opener = functools.partial(_open, name)
    return Recipe(name, lambda target: spec_for(target)[0], opener, tuned, cuda, True, oldest, check_buildable)


@contextlib.contextmanager
def blamed_on(builder: Any) -> Iterator[None]:
    """For builders that the caller did not write or did not call, where a traceback would not help."""
    try:
        yield
    except OpBuildError:
        raise
    except Exception as error:
        found = f"{type(builder).__name__} raised {type(error).__name__}: {error}"
        fix = "install what it asks for, or correct the builder"
        raise OpBuildError(f"cannot build {builder.name}", found=found, fix=fix) from error


def load_once(builder: Any, make_recipe: Callable[[Any], Recipe]) -> Any:
    """A library can register its types and operators only once in a process, so the first load stands."""
    key = (builder.name, repr(_paths(builder, "sources")))
    with _turns.setdefault(key, threading.RLock()):
        if key not in _loaded:
            _loaded[key] = loader.load_recipe(make_recipe(builder))._handle
        return _loaded[key]
