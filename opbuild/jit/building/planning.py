"""Runs the probes that a plan needs, and passes their results to the pure functions in `plan`."""

from __future__ import annotations

from collections.abc import Sequence

from opbuild.base import settings
from opbuild.base.targets.cpu import CpuTarget
from opbuild.base.targets.gpu import CudaArch, Gpus
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.errors import OpBuildError
from opbuild.jit.building.plan import Plan, choose_target
from opbuild.jit.loading import requirements
from opbuild.jit.spec import OpRequest, OpSpec
from opbuild.toolchain import choosing, compiler
from opbuild.toolchain.compiler import Trial
from opbuild.toolchain.cpu import Cpu
from opbuild.toolchain.cuda.cuda_choice import CudaRequest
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

    If `gpus` is None, the build is for other machines, and an empty `archs` means the default list. If `cpu` is None,
    the result need not run on this machine.
    """
    spec = wanted.spec
    inputs = spec.inputs_for(targets[0])
    request = choosing.Request(
        spec.name,
        uses_torch=spec.uses_torch,
        cuda=_cuda_request(spec, inputs, gpus, archs) if spec.cuda else None,
        cuda_compilers=requirements.cuda_compilers_for(spec),
        cuda_home=inputs.cuda_home,
        nvcc_host=inputs.nvcc_host,
        exact_math=spec.exact_math,
    )
    toolchain = choosing.choose(request)
    wanted.check_buildable()

    def try_target(target: CpuTarget) -> Trial:
        inputs = spec.inputs_for(target)
        own = resolving.code_generation(inputs.cxx_flags)
        for_nvcc = resolving.code_generation(resolving.for_host_compiler(inputs.nvcc_flags))
        may_exceed = bool(resolving.features_turned_on((*own, *for_nvcc)))
        return compiler.try_target(toolchain.cxx, target, own, for_nvcc=for_nvcc, may_exceed=may_exceed)

    trial, better_targets = choose_target(spec, toolchain.cxx, map(try_target, targets), cpu)
    inputs = spec.inputs_for(trial.target)
    return Plan(
        spec=spec,
        inputs=inputs,
        source_digest=spec.sources(inputs).digest,
        toolchain=toolchain,
        trial=trial,
        search_paths=settings.compiler_search_paths(),
        rejections=(*better_targets, *toolchain.passed_over),
    )


def _cuda_request(spec: OpSpec, inputs: BuildInputs, gpus: Gpus | None, archs: tuple[CudaArch, ...]) -> CudaRequest:
    choosing.require_cuda_torch(spec.name, spec.instead_of_cuda)
    if gpus and not (gpus.devices or archs or inputs.gpu_flags or settings.wants_every_cuda_arch()):
        compiler.require(spec.name)  # if the compiler is missing too, report that first
        fix = "run on a GPU node, or name the GPUs that it is for, as `TORCH_CUDA_ARCH_LIST=9.0` does"
        raise OpBuildError(f"cannot build {spec.name}", "a GPU, or a list of architectures", str(gpus), fix)
    gpus = gpus if gpus and gpus.devices else Gpus()
    listed = requirements.beside_own_gpus(spec, archs)
    return CudaRequest(
        spec.name,
        gpus,
        listed=listed,
        required=requirements.archs_required(spec, gpus, listed),
        own=inputs.gpu_flags,
        spare=archs,
        oldest_gpu=spec.oldest_gpu,
        accepts_gpu=spec.runs_on,
    )
