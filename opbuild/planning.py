"""Runs the probes that a plan needs, and hands what they find to the pure planner."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from opbuild import digest, flags, plan_cuda, settings
from opbuild.errors import OpBuildError
from opbuild.loader import abi_of
from opbuild.plan import CudaChoice, Plan, choose_target
from opbuild.probe import compiler, toolkit, torch_build
from opbuild.probe.compiler import Command
from opbuild.spec import Recipe
from opbuild.targets.cpu import CpuTarget
from opbuild.targets.gpu import CudaArch, Gpus


def make(recipe: Recipe, targets: Sequence[CpuTarget], gpus: Gpus | None, archs: tuple[CudaArch, ...]) -> Plan:
    """Plan the first of `targets` that can be built, for `archs` and every GPU in `gpus`.

    With `gpus` None, the build is for other machines, and an empty `archs` means the default list.
    """
    if recipe.cuda:
        require_cuda_torch(recipe.name)
    command = compiler.require(recipe.name)
    recipe.check_buildable()
    cuda = None
    if recipe.cuda:
        if gpus and not gpus.devices and not archs:
            fix = f"run on a GPU node, set TORCH_CUDA_ARCH_LIST, or run `python -m opbuild prebuild {recipe.name}`"
            raise OpBuildError(f"cannot build {recipe.name}", "a GPU, or a list of architectures", str(gpus), fix)
        cuda, command = _choose_cuda(recipe, command, gpus or Gpus(), archs)
    trials = (compiler.try_target(command, t, flags.code_generation(recipe.spec_for(t).cxx_flags)) for t in targets)
    trial, reasons = choose_target(recipe, command, trials)
    spec = recipe.spec_for(trial.target)
    return Plan(
        recipe.name,
        spec,
        digest.of_spec(recipe.name, spec),
        abi_of(recipe),
        command,
        trial,
        cuda,
        settings.compiler_search_paths(),
        (*reasons, *(cuda.reasons if cuda else ())),
    )


def require_cuda_torch(op: str) -> None:
    torch = torch_build.probe()
    if torch.rocm:
        fix = "use cpu_adam or torch.optim.AdamW(fused=True)"
        raise OpBuildError(f"cannot build {op}: ROCm is not supported", "a CUDA build of torch", torch.version, fix)
    if not torch.cuda:
        fix = "install a CUDA build of torch; building needs no GPU. FusedAdam on CPU tensors needs neither"
        raise OpBuildError(f"cannot build {op}", "a CUDA build of torch", f"torch {torch.version}, CPU only", fix)


def _choose_cuda(recipe: Recipe, usual: Command, gpus: Gpus, archs: tuple[CudaArch, ...]) -> tuple[CudaChoice, Command]:
    from_environment = (*settings.words("NVCC_PREPEND_FLAGS"), *settings.words("NVCC_APPEND_FLAGS"))
    user = flags.resolve_nvcc(recipe.name, from_environment, exact_math=not recipe.uses_torch)
    named = settings.words("NVCC_CCBIN") or user.host or settings.words("CUDAHOSTCXX")
    if named and os.path.isdir(named[0]):  # nvcc takes a folder too
        named = (os.path.join(named[0], "g++"),)
    hosts: dict[object, Command] = {}
    for host in (compiler.located(named), usual, *compiler.alternatives()):
        if host:
            hosts.setdefault((os.path.realpath(host[0]), host[1:]), host)
    toolkits = [toolkit.inspect(candidate, usual) for candidate in toolkit.candidates()]
    torch_cuda = torch_build.probe().cuda if recipe.uses_torch else None
    refusals: list[str] = []
    for choice in plan_cuda.choose(recipe.name, toolkits, archs, gpus, recipe.oldest_gpu, torch_cuda):
        for host in hosts.values():
            if not (problem := toolkit.why_not_host(choice.toolkit, host, user.flags)):
                reasons = (*choice.reasons, *(f"not {text}" for text in refusals), *user.notes)
                return replace(choice, reasons=reasons, user_flags=user.flags), host
            refusals.append(f"{choice.toolkit} with {compiler.describe(host)}: {problem}")
    fix = "install a gcc of a version named above and set CXX to it, or use a newer toolkit"
    raise OpBuildError(f"cannot build {recipe.name}", "a host compiler that nvcc accepts", refusals, fix)
