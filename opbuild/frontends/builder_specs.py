"""Makes an OpSpec from a DeepSpeed-style builder, whether a user's builder or one of DeepSpeed's own."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opbuild.base.diagnostics.problems import Terms
from opbuild.base.system import host
from opbuild.base.targets.cpu import CpuTarget
from opbuild.base.targets.gpu import Version, dotted
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.errors import OpBuildError
from opbuild.frontends import specs
from opbuild.frontends.target import FlagQuery, query_in_progress
from opbuild.jit.loading import requirements
from opbuild.jit.spec import OpRequest, OpSpec
from opbuild.toolchain import torch_build
from opbuild.toolchain.flags import flag_words
from opbuild.toolchain.flags.flag_words import Word

_BF16_FLAGS = tuple(f"-U__CUDA_NO_BFLOAT{part}__" for part in ("16_OPERATORS", "162_OPERATORS", "16_CONVERSIONS"))
_EVERY_GPU = [(major, minor) for major in range(5, 16) for minor in range(10)]  # includes future GPUs


def terms_for(builder: Any) -> Terms:
    """Return the wording that error messages use when they advise the author of this builder."""
    kind = type(builder)
    module, code = sys.modules.get(kind.__module__), getattr(kind.__init__, "__code__", None)
    is_importable = kind.__module__ != "__main__" and getattr(module, kind.__name__, None) is kind
    needs_no_argument = code and (
        code.co_argcount == 1 or (code.co_varnames[1:2] == ("name",) and builder.name == kind.NAME)
    )
    # Advise `opbuild prebuild module:Class` only if that command could import the class and call it with no argument.
    can_be_prebuilt = is_importable and needs_no_argument and hasattr(builder, "_spec")
    terms = Terms.for_command(f"{kind.__module__}:{kind.__name__}") if can_be_prebuilt else Terms()
    return terms._replace(
        add_source="return them from sources()",
        add_header_folder="add its folder to include_paths() or CPATH",
        add_definition="add its file to sources(), or its library to extra_ldflags()",
        enable_intrinsics="put cpu_arch() or their -m flag in cxx_args(), and guard them with simd_width()'s macro",
        flags="cxx_args() and nvcc_args()",
    )


def _has_bf16(oldest: Version, *, before_ampere_too: bool) -> bool:
    """Return whether DeepSpeed would enable bf16.

    It does if every GPU that the op is built for is sm_80 or later. Newer DeepSpeed releases (`before_ampere_too`) also
    enable bf16 for older GPUs, given CUDA 12.2 or later.
    """
    from opbuild.toolchain.cuda import gpu

    cuda = torch_build.probe().cuda  # a CPU-only torch cannot build the op, so assume a recent CUDA
    if before_ampere_too and (not cuda or cuda >= (12, 2)):
        return True
    gpus = gpu.probe()
    capabilities = [*gpus.capabilities, *(arch.capability for arch in requirements.listed_archs(gpus))]
    oldest_built = max(min(capabilities, default=(0, 0)), oldest)
    return oldest_built >= (8, 0)


def _paths(builder: Any, method: str) -> tuple[Path, ...]:
    return specs.absolute_paths(builder.name, getattr(builder, method)(), builder.deepspeed_src_path)


def _inputs_of(builder: Any, query: FlagQuery, *, cuda: bool, bf16: bool) -> BuildInputs:
    """Call the builder's methods for the query's CPU target, and return the sources and flags that they give."""
    name, token = builder.name, query_in_progress.set(query)
    try:
        builder.enable_bf16 = bf16
        lists = [builder.nvcc_args() if cuda else (), builder.cxx_args(), builder.extra_ldflags()]
        nvcc, cxx, link = ([*map(Word, flag_words.words_of(name, each))] for each in lists)
        link += [Word(f"-l{library}") for library in getattr(builder, "libraries_args", list)() if library]
        sources, folders = _paths(builder, "sources"), _paths(builder, "include_paths")
    finally:
        query_in_progress.reset(token)
    if cuda and builder.enable_bf16:
        cxx.append(Word("-DBF16_AVAILABLE"))
        nvcc += map(Word, ("-DBF16_AVAILABLE", *_BF16_FLAGS))
    inputs = specs.inputs_from(name, sources, folders, cxx=cxx, nvcc=nvcc if cuda else None, link=link)
    # The plan supplies the target's flags itself, so remove those that came from cpu_arch() and simd_width().
    taken = query.flags_returned.intersection((*inputs.cpu_flags, *inputs.nvcc_cpu_flags))
    return inputs._replace(
        cpu_flags=tuple(flag for flag in inputs.cpu_flags if flag not in taken),
        nvcc_cpu_flags=tuple(flag for flag in inputs.nvcc_cpu_flags if flag not in taken),
        follows=tuple(sorted({"simd_width" if flag.startswith("-D") else "cpu_arch" for flag in taken})),
    )


@host.forks_postponed()
def spec_of(builder: Any, terms: Terms, *, cuda: bool, bf16_before_ampere: bool = True) -> OpSpec:
    """Return the builder's spec. A builder that uses cpu_arch() or simd_width() is queried for each portable level."""
    specs.require_valid_name(name := builder.name)
    cuda = specs.has_cuda(name, _paths(builder, "sources"), terms) or cuda
    oldest = (getattr(builder, "MIN_COMPUTE_CAPABILITY", None) or 0, 0)
    bf16 = cuda and _has_bf16(oldest, before_ampere_too=bf16_before_ampere)
    first = FlagQuery(requirements.best_level())
    for_the_best = _inputs_of(builder, first, cuda=cuda, bf16=bf16)

    def inputs_at(level: CpuTarget) -> BuildInputs:
        is_the_same = level == first.target or not first.flags_returned
        return for_the_best if is_the_same else _inputs_of(builder, FlagQuery(level), cuda=cuda, bf16=bf16)

    spec = specs.make(name, "builder", inputs_at, cuda=cuda, module=type(builder).__module__)
    overrides_load = sum("load" in vars(kind) for kind in type(builder).__mro__) > 1
    return spec._replace(oldest_gpu=oldest, terms=terms, opens_others_first=overrides_load)


def request_for(builder: Any, spec: OpSpec) -> OpRequest:
    """Return a request that calls the builder's `is_compatible` only if the op has to be built."""

    def check_buildable() -> None:
        with errors_reported_as_from(builder):
            if builder.is_compatible(True):
                return
        found = f"is_compatible() is false: {getattr(builder, 'error_log', None) or 'it gave no reason'}"
        raise OpBuildError(f"cannot build {spec.name}", found=found, fix="install what it asks for")

    return OpRequest(spec, check_buildable, builder.load if spec.opens_others_first else None)


@contextlib.contextmanager
def errors_reported_as_from(builder: Any) -> Iterator[None]:
    """Turn any exception from the builder's code into an OpBuildError that names the builder."""
    try:
        yield
    except OpBuildError:
        raise
    except Exception as error:
        found = f"{type(builder).__name__} raised {type(error).__name__}: {error}"
        fix = "install what it asks for, or correct the builder"
        raise OpBuildError(f"cannot build {builder.name}", found=found, fix=fix) from error


class _ComputeCapability(str):
    """A string such as "8.6" that also has `major` and `minor`. DeepSpeed releases pass either form to `filter_ccs`."""

    major: int
    minor: int
    suffix, ptx = "", False


def refused_gpus(builder: Any) -> tuple[str, ...]:
    """Return the architectures that the builder's `filter_ccs` drops."""
    quiet = copy.copy(builder)
    quiet.warning = lambda *_: None  # `filter_ccs` warns about each dropped GPU, though few are on this machine
    refused = []
    for gpu in _EVERY_GPU:
        capability = _ComputeCapability(dotted(gpu))
        capability.major, capability.minor = gpu
        refused += [] if quiet.filter_ccs([capability]) else [dotted(gpu)]
    return tuple(refused)
