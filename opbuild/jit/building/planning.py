"""Runs the probes that a plan needs, and hands what they find to the pure planners."""

from __future__ import annotations

import functools
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import programs
from opbuild.base.targets.cpu import CpuTarget
from opbuild.base.targets.gpu import CudaArch, Gpus
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.errors import NoToolkit, OpBuildError, Unsupported
from opbuild.jit.building.plan import Plan, choose_target
from opbuild.jit.loading import requirements
from opbuild.jit.spec import OpRequest, OpSpec
from opbuild.toolchain import compiler, torch_build
from opbuild.toolchain.compiler import Trial, Words
from opbuild.toolchain.cpu import Cpu
from opbuild.toolchain.cuda import cuda_choice, nvrtc, toolkit
from opbuild.toolchain.cuda.cuda_choice import CudaChoice, CudaCompiler, CudaRequest
from opbuild.toolchain.cuda.nvrtc import Nvrtc
from opbuild.toolchain.flags import resolving


def make(
    wanted: OpRequest,
    targets: Sequence[CpuTarget],
    *,
    cpu: Cpu | None = None,
    gpus: Gpus | None = None,
    archs: tuple[CudaArch, ...] = (),
) -> Plan:
    """Plan the first of `targets` that can be built, for `archs` and every GPU in `gpus`.

    With `gpus` None, the build is for other machines, and an empty `archs` means the default list. With `cpu`
    None, the result need not run here.
    """
    spec = wanted.spec
    if spec.cuda:
        _require_cuda_torch(spec)
    command = compiler.require(spec.name)
    wanted.check_buildable()
    cuda, passed_over = None, list[Problem]()
    if spec.cuda:
        inputs = spec.inputs_for(targets[0])
        request = _cuda_request(spec, inputs, command, gpus, archs)
        cuda, command, passed_over = _choose_cuda(spec, inputs, command, request)

    def try_target(target: CpuTarget) -> Trial:
        inputs = spec.inputs_for(target)
        own, for_nvcc = map(
            resolving.code_generation, (inputs.cxx_flags, resolving.for_host_compiler(inputs.nvcc_flags))
        )
        may_exceed = bool(resolving.features_turned_on((*own, *for_nvcc)))
        return compiler.try_target(command, target, own, for_nvcc=for_nvcc, may_exceed=may_exceed)

    trial, better_targets = choose_target(spec, command, map(try_target, targets), cpu)
    inputs = spec.inputs_for(trial.target)
    return Plan(
        spec=spec,
        inputs=inputs,
        source_digest=spec.sources(inputs).digest,
        abi=torch.abi if (torch := requirements.torch_for(spec)) else "",
        command=command,
        trial=trial,
        cuda=cuda,
        search_paths=settings.compiler_search_paths(),
        rejections=(*better_targets, *passed_over),
    )


def cuda_for(spec: OpSpec, gpus: Gpus | None, archs: tuple[CudaArch, ...]) -> CudaChoice:
    """Choose the CUDA compiler and its host as `make` does, for a build whose commands somebody else writes."""
    _require_cuda_torch(spec)
    usual = compiler.require(spec.name)
    return _choose_cuda(spec, spec.inputs, usual, _cuda_request(spec, spec.inputs, usual, gpus, archs))[0]


def _require_cuda_torch(spec: OpSpec) -> None:
    torch, summary, needed = torch_build.probe(), f"cannot build {spec.name}", "a CUDA build of torch"
    if torch.rocm:
        raise Unsupported(f"{summary}: ROCm is not supported", needed, torch.version, spec.instead_of_cuda)
    if not torch.cuda:
        fixes = ["install a CUDA build of torch, as building needs no GPU", spec.instead_of_cuda]
        raise NoToolkit(summary, needed, f"torch {torch.version}, CPU only", "; or ".join(filter(None, fixes)))


def _cuda_request(
    spec: OpSpec, inputs: BuildInputs, host: Words, gpus: Gpus | None, archs: tuple[CudaArch, ...]
) -> CudaRequest:
    op = spec.name
    if gpus and not (gpus.devices or archs or inputs.gpu_flags or settings.wants_every_cuda_arch()):
        fix = "run on a GPU node, or name the GPUs that it is for, as `TORCH_CUDA_ARCH_LIST=9.0` does"
        raise OpBuildError(f"cannot build {op}", "a GPU, or a list of architectures", str(gpus), fix)
    gpus = gpus if gpus and gpus.devices else Gpus()
    listed = requirements.beside_own_gpus(spec, archs)
    return CudaRequest(
        op,
        gpus,
        listed=listed,
        required=requirements.archs_required(spec, gpus, listed),
        own=inputs.gpu_flags,
        images_of=functools.cache(functools.partial(toolkit.images_of, op, host)),
        spare=archs,
        oldest_gpu=spec.oldest_gpu,
        accepts_gpu=spec.runs_on,
        torch_cuda=torch_build.probe().cuda or (0, 0),
        must_match_torch=spec.uses_torch,
    )


def _named_host(spec: OpSpec, in_flags: Words) -> Words:
    """Return the host compiler that nvcc is told to use, if any. torch tells it CC, which the op's flags overrule."""
    variables = (*(["CC"] if spec.uses_torch else []), "NVCC_CCBIN", "CUDAHOSTCXX")
    named = in_flags or next(filter(None, map(settings.words, variables)), ())
    return (os.path.join(named[0], "g++"),) if named and os.path.isdir(named[0]) else named  # nvcc takes a folder too


def _host_compilers(*preferred: Words | None) -> list[Words]:
    """Return those that nvcc may be tried with, in order, each once."""
    hosts: dict[object, Words] = {}
    for host in filter(None, (*preferred, *compiler.alternatives())):
        hosts.setdefault((os.path.realpath(host[0]), host[1:]), host)
    return list(hosts.values())


def _choose_cuda(
    spec: OpSpec, inputs: BuildInputs, usual: Words, request: CudaRequest
) -> tuple[CudaChoice, Words, list[Problem]]:
    """Return the CUDA compiler, the C++ compiler that goes with it, and the reasons against those passed over."""
    allowed = requirements.cuda_compilers_for(spec)
    compilers: list[CudaCompiler] = []
    if "nvcc" in allowed:
        compilers += [toolkit.inspect(candidate, usual) for candidate in toolkit.candidates(inputs.cuda_home)]
    if "nvrtc" in allowed:
        compilers.append(nvrtc.inspect())
    choices, rejections = cuda_choice.choose(compilers, request)

    from_environment = (*settings.words("NVCC_PREPEND_FLAGS"), *settings.words("NVCC_APPEND_FLAGS"))
    refusals: list[Problem] = []  # against each pair of an nvcc and a host compiler
    for choice in choices:
        if isinstance(choice.compiler, Nvrtc):
            why = _why_not_nvcc([*refusals, *rejections], is_allowed="nvcc" in allowed)
            notes = (f"NVRTC is used because {why}", *choice.notes)
            return replace(choice, notes=notes, why_not_nvcc=why), usual, [*rejections, *refusals]
        user = resolving.resolve_nvcc(spec.name, from_environment, exact_math=spec.exact_math)
        overruled = (*user.cpu_flags, *(word for option in user.gpu_flags for word in option))
        notes = (*user.notes, *(f"{flag} from NVCC's variables gives way to the plan's target" for flag in overruled))
        named = _named_host(spec, inputs.nvcc_host or user.host)
        asked_for = programs.located(named)
        for host in _host_compilers(asked_for, usual):
            problem = toolkit.why_not_host(choice.compiler, host, user.flags)
            if not problem:
                if named and host != asked_for:
                    notes += (f"nvcc calls {compiler.describe(host)}, as it cannot work with {shlex.join(named)}",)
                chosen = replace(choice, changes=(*choice.changes, *notes), user_flags=user.flags, host=host)
                chosen = replace(chosen, has_clang_as_host=compiler.is_clang(host))
                return chosen, usual if host == asked_for else host, [*rejections, *refusals]
            refusals.append(problem.about(f"{choice.compiler} with {compiler.describe(host)}"))
    first = refusals[0]
    if first.kind is Kind.UNEXPLAINED:
        first = first._replace(kind=Kind.HOST_COMPILER)
    raise first.error(f"cannot build {spec.name}", found=[*refusals, *rejections])


def _why_not_nvcc(against_each: Sequence[Problem], *, is_allowed: bool) -> str:
    if not is_allowed:
        return "OPBUILD_CUDA_COMPILER asks for it"
    return f"no nvcc suits: {against_each[0]}" if against_each else "there is no nvcc"
