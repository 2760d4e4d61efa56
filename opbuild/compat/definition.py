"""Turns any builder with DeepSpeed's methods, a user's or DeepSpeed's own, into an op's definition."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opbuild import host
from opbuild.compat import packages
from opbuild.compat.target import considered, current_target, simd_width
from opbuild.errors import OpBuildError, announce
from opbuild.jit import load
from opbuild.jit.op import BuildOptions, LoadedOp
from opbuild.ops import flags
from opbuild.ops.definition import BuildInputs, OpDefinition
from opbuild.probe import torch_build
from opbuild.store import requirements
from opbuild.targets.cpu import CpuTarget
from opbuild.targets.gpu import Version, dotted

_BF16_FLAGS = tuple(f"-U__CUDA_NO_BFLOAT{part}__" for part in ("16_OPERATORS", "162_OPERATORS", "16_CONVERSIONS"))


def listed(op: str, paths: Any) -> list[str]:
    if isinstance(paths, (str, os.PathLike)):
        raise OpBuildError(f"cannot build {op}", "a list of paths", repr(paths), "put it in a list")
    return [os.fspath(path) for path in paths if path]


def _paths(builder: Any, method: str) -> tuple[Path, ...]:
    paths = listed(builder.name, getattr(builder, method)())
    return tuple(Path(os.path.abspath(builder.deepspeed_src_path(path))) for path in paths)


def require_valid_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
        fix = "set a builder's NAME, or pass such a name"
        raise OpBuildError("the op has no valid name", "letters, digits and underscores", repr(name), fix)


class _Answers(NamedTuple):
    """What a builder's methods say for one CPU target."""

    inputs: BuildInputs
    concern_the_cpu: bool


def _ask(builder: Any, target: CpuTarget, *, cuda: bool, bf16: bool) -> _Answers:
    name, standard = builder.name, torch_build.probe().cxx_standard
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
    bf16_macro = ("-DBF16_AVAILABLE",) if cuda and builder.enable_bf16 else ()
    openmp = [flag for flag in cxx.flags if flag.startswith("-fopenmp") and flag not in link]
    inputs = BuildInputs(
        sources=sources,
        include_dirs=tuple(dict.fromkeys((*folders, *cxx.include_dirs, *nvcc.include_dirs))),
        cxx_flags=(*cxx.flags, *bf16_macro),
        nvcc_flags=(*nvcc.flags, *bf16_macro, *(_BF16_FLAGS if bf16_macro else ())),
        link_flags=(*link, *openmp),
        wants_simd_macro=cxx.wants_simd_macro,
        features=cxx.features | nvcc.features,
        notes=(*cxx.notes, *nvcc.notes),
    )
    return _Answers(inputs, concern_the_cpu=cxx.tuned or nvcc.tuned)


def _has_bf16(oldest: Version, *, before_ampere_too: bool) -> bool:
    """DeepSpeed's rule: with sm_80 or later throughout, and in its newer releases also from CUDA 12.2 on."""
    from opbuild.probe import gpu

    if before_ampere_too and (torch_build.probe().cuda or (0, 0)) >= (12, 2):
        return True
    gpus = gpu.probe()
    capabilities = [*gpus.capabilities, *(arch.capability for arch in requirements.listed_archs(gpus))]
    oldest_built = max(min(capabilities, default=(0, 0)), oldest)
    return oldest_built >= (8, 0)


def _overrides_load(builder: Any) -> bool:
    classes_with_load = [kind for kind in type(builder).__mro__ if "load" in vars(kind)]
    return len(classes_with_load) > 1


@host.forks_postponed()
def of_builder(
    builder: Any, *, cuda: bool, deepspeeds_bf16: bool = True, bf16_before_ampere: bool = True
) -> OpDefinition:
    """`deepspeeds_bf16` adds the macros by which DeepSpeed's builders turn bf16 on."""
    host.require_supported()
    name = builder.name
    require_valid_name(name)
    sources = _paths(builder, "sources")
    if not sources:
        raise OpBuildError(f"cannot build {name}", "at least one source file", fix="return them from sources()")
    cuda = cuda or any(source.suffix in (".cu", ".cuh") for source in sources)
    oldest = (getattr(builder, "MIN_COMPUTE_CAPABILITY", None) or 0, 0)
    bf16 = cuda and deepspeeds_bf16 and _has_bf16(oldest, before_ampere_too=bf16_before_ampere)
    ask_builder = functools.cache(functools.partial(_ask, builder, cuda=cuda, bf16=bf16))

    def check_buildable() -> None:
        with blamed_on(builder):
            compatible = builder.is_compatible(True)
        if not compatible:
            found = str(getattr(builder, "error_log", None) or "it gave no reason")
            raise OpBuildError(
                f"cannot build {name}", found=f"is_compatible() is false: {found}", fix="install what it asks for"
            )

    return OpDefinition(
        name,
        inputs_for=lambda target: ask_builder(target).inputs,
        tuned=ask_builder(current_target()).concern_the_cpu,
        cuda=cuda,
        oldest_gpu=oldest,
        package_store=packages.store_of_module(type(builder).__module__),
        check_buildable=check_buildable,
        own_load=builder.load if _overrides_load(builder) else None,
    )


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


class _ComputeCapability(str):
    """An architecture as the `filter_ccs` of any release of DeepSpeed expects it: "8.6", with `major` and `minor`."""

    major: int
    minor: int
    suffix, ptx = "", False


def accepted_by(filter_ccs: Callable[[list[Any]], list[Any]]) -> Callable[[Version], bool]:
    @functools.cache
    def accepts(gpu: Version) -> bool:
        capability = _ComputeCapability(dotted(gpu))
        capability.major, capability.minor = gpu
        return bool(filter_ccs([capability]))

    return accepts


def load_op(definition: OpDefinition, *, verbose: bool, compile_commands: Path | None = None) -> LoadedOp:
    op = load.load_current(definition, BuildOptions(verbose, compile_commands))
    if verbose:
        announce(f"loaded {definition.name} for {op.info.target} from {op.info.path}")
    return op
