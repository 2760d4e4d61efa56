"""Runs the probes that a plan needs, and hands what they find to the pure planners."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

from opbuild import settings
from opbuild.compile import cuda_choice
from opbuild.compile.cuda_choice import CudaChoice, CudaCompiler, CudaRequest
from opbuild.compile.plan import Plan, choose_target
from opbuild.errors import OpBuildError, Unsupported
from opbuild.ops import flags, sources
from opbuild.ops.definition import BuildInputs, OpDefinition
from opbuild.probe import compiler, nvrtc, toolkit, torch_build
from opbuild.probe.compiler import Command, Trial
from opbuild.probe.cpu import Cpu
from opbuild.probe.nvrtc import Nvrtc
from opbuild.problems import Kind, Problem
from opbuild.store import requirements
from opbuild.targets.cpu import CpuTarget
from opbuild.targets.gpu import CudaArch, Gpus


def make(
    definition: OpDefinition,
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
    if definition.cuda:
        _require_cuda_torch(definition)
    command = compiler.require(definition.name)
    definition.check_buildable()
    cuda, passed_over = None, list[Problem]()
    if definition.cuda:
        inputs = definition.inputs_for(targets[0])
        request = _cuda_request(definition, inputs, command, gpus, archs)
        cuda, command, passed_over = _choose_cuda(definition, inputs, command, request)

    def try_target(target: CpuTarget) -> Trial:
        inputs = definition.inputs_for(target)
        own, for_nvcc = map(flags.code_generation, (inputs.cxx_flags, flags.for_host_compiler(inputs.nvcc_flags)))
        may_exceed = bool(flags.features_turned_on((*own, *for_nvcc)))
        return compiler.try_target(command, target, own, for_nvcc=for_nvcc, may_exceed=may_exceed)

    trial, better_targets = choose_target(definition, command, map(try_target, targets), cpu)
    inputs = definition.inputs_for(trial.target)
    return Plan(
        definition=definition,
        inputs=inputs,
        source_digest=sources.Sources(definition, inputs).digest,
        abi=torch.abi if (torch := requirements.torch_for(definition)) else "",
        command=command,
        trial=trial,
        cuda=cuda,
        search_paths=settings.compiler_search_paths(),
        rejections=(*better_targets, *passed_over),
    )


def _require_cuda_torch(definition: OpDefinition) -> None:
    torch, summary, needed = torch_build.probe(), f"cannot build {definition.name}", "a CUDA build of torch"
    if torch.rocm:
        raise Unsupported(f"{summary}: ROCm is not supported", needed, torch.version, definition.instead_of_cuda)
    if not torch.cuda:
        fixes = ["install a CUDA build of torch, as building needs no GPU", definition.instead_of_cuda]
        raise OpBuildError(summary, needed, f"torch {torch.version}, CPU only", "; or ".join(filter(None, fixes)))


def _cuda_request(
    definition: OpDefinition, inputs: BuildInputs, host: Command, gpus: Gpus | None, archs: tuple[CudaArch, ...]
) -> CudaRequest:
    op = definition.name
    if gpus and not (gpus.devices or archs or inputs.gpu_options or settings.wants_every_cuda_arch()):
        fix = "run on a GPU node, or name the GPUs that it is for, as `TORCH_CUDA_ARCH_LIST=9.0` does"
        raise OpBuildError(f"cannot build {op}", "a GPU, or a list of architectures", str(gpus), fix)
    gpus = gpus if gpus and gpus.devices else Gpus()
    listed = requirements.beside_own_gpus(definition, archs)
    return CudaRequest(
        op,
        gpus,
        listed=listed,
        required=requirements.archs_required(definition, gpus, listed),
        own=inputs.gpu_options,
        images_of=functools.cache(functools.partial(toolkit.images_of, op, host)),
        spare=archs,
        oldest_gpu=definition.oldest_gpu,
        accepts_gpu=definition.accepts_gpu,
        torch_cuda=torch_build.probe().cuda or (0, 0),
        must_match_torch=definition.torch_headers,
    )


def _host_compilers(usual: Command, named_in_flags: Command) -> list[Command]:
    """Those that nvcc may be tried with, in order, each once."""
    named = settings.words("NVCC_CCBIN") or named_in_flags or settings.words("CUDAHOSTCXX")
    if named and os.path.isdir(named[0]):  # nvcc takes a folder too
        named = (os.path.join(named[0], "g++"),)
    hosts: dict[object, Command] = {}
    for host in (compiler.located(named), usual, *compiler.alternatives()):
        if host:
            hosts.setdefault((os.path.realpath(host[0]), host[1:]), host)
    return list(hosts.values())


def _choose_cuda(
    definition: OpDefinition, inputs: BuildInputs, usual: Command, request: CudaRequest
) -> tuple[CudaChoice, Command, list[Problem]]:
    """The CUDA compiler, the host compiler that goes with it, and the reasons against those passed over."""
    allowed = requirements.cuda_compilers_for(definition)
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
        user = flags.resolve_nvcc(definition.name, from_environment, exact_math=definition.exact_math)
        overruled = (*user.cpu_flags, *(word for option in user.gpu_options for word in option))
        notes = (*user.notes, *(f"{flag} from NVCC's variables gives way to the plan's target" for flag in overruled))
        for host in _host_compilers(usual, inputs.nvcc_host or user.host):
            problem = toolkit.why_not_host(choice.compiler, host, user.flags)
            if not problem:
                chosen = replace(choice, changes=(*choice.changes, *notes), user_flags=user.flags)
                return chosen, host, [*rejections, *refusals]
            refusals.append(problem.about(f"{choice.compiler} with {compiler.describe(host)}"))
    first = refusals[0]
    if first.kind is Kind.UNEXPLAINED:
        first = first._replace(kind=Kind.HOST_COMPILER)
    raise first.error(f"cannot build {definition.name}", found=[*refusals, *rejections])


def _why_not_nvcc(against_each: Sequence[Problem], *, is_allowed: bool) -> str:
    if not is_allowed:
        return "OPBUILD_CUDA_COMPILER asks for it"
    return f"no nvcc suits: {against_each[0]}" if against_each else "there is no nvcc"
