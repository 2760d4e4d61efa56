"""Chooses a toolchain from a request: the C++ compiler, and for CUDA also nvcc with a host compiler, or NVRTC."""

from __future__ import annotations

import functools
import os
import shlex
from dataclasses import dataclass, replace

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import programs
from opbuild.errors import NoToolkit, Unsupported
from opbuild.toolchain import compiler, torch_build
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.compiler import Words
from opbuild.toolchain.cuda import cuda_choice, nvrtc, toolkit
from opbuild.toolchain.cuda.arch_mends import CudaCompiler
from opbuild.toolchain.cuda.cuda_choice import CudaChoice, CudaRequest
from opbuild.toolchain.cuda.toolkit import Toolkit
from opbuild.toolchain.flags import resolving


@dataclass(frozen=True)
class Request:
    """A description of the tools that a build needs. The defaults suit a package's build."""

    label: str  # the name of the op or the package, for messages
    uses_torch: bool = True
    cuda: CudaRequest | None = None
    cuda_compilers: tuple[str, ...] = ("nvcc",)  # the allowed CUDA compilers: "nvcc", "nvrtc" or both
    cuda_home: str = ""  # cpp_extension.CUDA_HOME, if the user's program has set it
    nvcc_host: Words = ()  # the host compiler that the op's own flags name
    exact_math: bool = False


def require_cuda_torch(label: str, alternative: str = "") -> None:
    """Raise unless torch is built for CUDA. `alternative` is advice for a user who stays with this torch."""
    torch, summary, needed = torch_build.probe(), f"cannot build {label}", "a CUDA build of torch"
    if torch.rocm:
        raise Unsupported(f"{summary}: ROCm is not supported", needed, torch.version, alternative)
    if not torch.cuda:
        fixes = ["install a CUDA build of torch, as building needs no GPU", alternative]
        raise NoToolkit(summary, needed, f"torch {torch.version}, CPU only", "; or ".join(filter(None, fixes)))


def choose(request: Request) -> Toolchain:
    """Return the toolchain for this request, or raise an error that says which tool is missing."""
    plain = Toolchain(compiler.require(request.label), torch_build.probe() if request.uses_torch else None)
    if not request.cuda:
        return plain
    choices, rejections = _cuda_choices(request, request.cuda, plain.cxx)
    refusals: list[Problem] = []  # why each nvcc has refused each host compiler
    for choice in choices:
        if not isinstance(choice.compiler, Toolkit):
            why = "OPBUILD_CUDA_COMPILER asks for it"
            if "nvcc" in request.cuda_compilers:
                why = f"no nvcc suits: {against[0]}" if (against := refusals or rejections) else "there is no nvcc"
            choice = replace(choice, notes=(f"NVRTC is used because {why}", *choice.notes))
            return replace(plain, cuda=choice, why_not_nvcc=why, passed_over=(*rejections, *refusals))
        if chosen := _with_host_compiler(plain, choice, request, refusals):
            return replace(chosen, passed_over=(*rejections, *refusals))
    first = refusals[0]
    if first.kind is Kind.UNEXPLAINED:
        first = first._replace(kind=Kind.HOST_COMPILER)
    raise first.error(f"cannot build {request.label}", found=[*refusals, *rejections])


def _cuda_choices(request: Request, wanted: CudaRequest, cxx: Words) -> tuple[list[CudaChoice], list[Problem]]:
    """Inspect each CUDA compiler. Return the suitable compilers, best first, and why the others were rejected."""
    compilers: list[CudaCompiler] = []
    if "nvcc" in request.cuda_compilers:
        compilers += [toolkit.inspect(candidate, cxx) for candidate in toolkit.candidates(request.cuda_home)]
    if "nvrtc" in request.cuda_compilers:
        compilers.append(nvrtc.inspect())
    wanted = replace(
        wanted,
        images_of=functools.cache(functools.partial(toolkit.images_of, request.label, cxx)),
        torch_cuda=torch_build.probe().cuda or (0, 0),
        must_match_torch=request.uses_torch,
    )
    return cuda_choice.choose(compilers, wanted)


def _with_host_compiler(
    plain: Toolchain, choice: CudaChoice, request: Request, refusals: list[Problem]
) -> Toolchain | None:
    """Return the toolchain with the first host compiler that this nvcc accepts. Append each refusal to `refusals`."""
    kit = choice.compiler
    assert isinstance(kit, Toolkit)
    from_variables = (*settings.words("NVCC_PREPEND_FLAGS"), *settings.words("NVCC_APPEND_FLAGS"))
    users = resolving.resolve_nvcc(request.label, from_variables, exact_math=request.exact_math)
    overruled = (*users.cpu_flags, *(word for option in users.gpu_flags for word in option))
    notes = [*users.notes, *(f"{flag} from NVCC's variables gives way to the plan's target" for flag in overruled)]
    named = _named_host(request.nvcc_host or users.host, uses_torch=request.uses_torch)
    asked_for = programs.located(named)
    for host in compiler.distinct([asked_for, plain.cxx, *compiler.alternatives()]):
        if problem := toolkit.why_not_host(kit, host, users.flags):
            refusals.append(problem.about(f"{kit} with {compiler.describe(host)}"))
            continue
        if named and host != asked_for:
            notes.append(f"nvcc calls {compiler.describe(host)}, as it cannot work with {shlex.join(named)}")
        return replace(
            plain,
            cxx=plain.cxx if host == asked_for else host,
            cuda=replace(choice, changes=(*choice.changes, *notes)),
            nvcc_host=host,
            nvcc_calls_clang="__clang__" in compiler.predefined(host),
            nvcc_flags=users.flags,
            wheels=tuple(toolkit.wheel_folders()),
        )
    return None


def _named_host(in_flags: Words, *, uses_torch: bool) -> Words:
    """Return the host compiler that the op's flags or else a variable names. CC counts, as torch gives it to nvcc."""
    variables = (*(["CC"] if uses_torch else []), "NVCC_CCBIN", "CUDAHOSTCXX")
    named = in_flags or next(filter(None, map(settings.words, variables)), ())
    return (os.path.join(named[0], "g++"),) if named and os.path.isdir(named[0]) else named  # -ccbin may be a folder
