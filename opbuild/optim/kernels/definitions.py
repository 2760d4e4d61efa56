"""Holds the specs of opbuild's built-in ops."""

from __future__ import annotations

from pathlib import Path

from opbuild.base.diagnostics.problems import Terms
from opbuild.cache.deps.inputs import BuildInputs, NvrtcInputs
from opbuild.errors import OpBuildError
from opbuild.jit.spec import LoadResult, OpSpec

_PACKAGE = Path(__file__).parents[2]
# An installed package holds csrc; in a checkout csrc lies beside the package.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

# No C++ runtime is linked, so conda's older libstdc++ cannot matter. Fast-math is turned off for the link too,
# where it would add start-up code that flushes subnormals in the whole process.
_EXACT = ("-O2", "-fno-fast-math", "-fno-unsafe-math-optimizations")
_HOST = (
    *(*_EXACT, "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fvisibility=hidden"),
)
_CXX = ("-std=c++17", *_HOST)
_DEVICE = ("-std=c++17", "--ftz=false", "--fmad=false")
_LINK = (*_EXACT, "-Wl,--as-needed", "-Wl,-z,defs", "-Wl,--exclude-libs,ALL")
_GATHERER = CSRC / "python" / "entries.cpp"

_CPU_SOURCES = (CSRC / "cpu_adam.cpp", CSRC / "cpu_adam_extras.cpp", _GATHERER)
_CPU_ADAM = BuildInputs(_CPU_SOURCES, cxx_flags=_CXX, link_flags=_LINK, has_simd_macro=True)
_FUSED_ADAM = BuildInputs(
    (CSRC / "fused_adam_nvcc.cu", _GATHERER),
    cxx_flags=_CXX,
    nvcc_flags=(*_DEVICE, *(f"-Xcompiler={flag}" for flag in _HOST)),
    link_flags=(*_LINK, "-lcudart", "-ldl", "-lrt", "-lpthread"),
    nvrtc=NvrtcInputs(CSRC / "cuda" / "kernels.cuh", _DEVICE, (CSRC / "fused_adam_nvrtc.cpp", _GATHERER), _LINK),
)


def _with_8_bits(inputs: BuildInputs) -> BuildInputs:
    """Return the inputs for 8-bit moments. That code gets its own library, so that the usual build stays quick."""
    macro = "-DOPBUILD_8BIT"
    return inputs._replace(
        cxx_flags=(*inputs.cxx_flags, macro),
        nvcc_flags=inputs.nvcc_flags and (*inputs.nvcc_flags, macro),
        nvrtc=inputs.nvrtc and inputs.nvrtc._replace(flags=(*inputs.nvrtc.flags, macro)),
    )


def _kernel(name: str, inputs: BuildInputs, *, cuda: bool) -> OpSpec:
    return OpSpec(
        name,
        "opbuild",
        inputs,
        tuned=not cuda,
        cuda=cuda,
        uses_torch=False,
        static_cuda_runtime=True,
        may_need_exact_gpu=False,
        exact_math=True,
        verify="opbuild.optim.kernels.verification:check",
        serves_any_toolchain=True,
        recorded_as={"name": name, "kind": "opbuild"},
        instead_of_cuda="use FusedAdam on CPU tensors, or torch.optim.AdamW(fused=True)",
        result=LoadResult.LIBRARY,
        terms=Terms.for_command(name),
    )


BUILT_IN = {
    "cpu_adam": _kernel("cpu_adam", _CPU_ADAM, cuda=False),
    "fused_adam": _kernel("fused_adam", _FUSED_ADAM, cuda=True),
    "cpu_adam_8bit": _kernel("cpu_adam_8bit", _with_8_bits(_CPU_ADAM), cuda=False),
    "fused_adam_8bit": _kernel("fused_adam_8bit", _with_8_bits(_FUSED_ADAM), cuda=True),
}


def name_for(*, cuda: bool, optim_bits: int = 32) -> str:
    return ("fused_adam" if cuda else "cpu_adam") + ("_8bit" if optim_bits == 8 else "")


def named(name: str) -> OpSpec:
    if name not in BUILT_IN:
        fix = "for any other op, subclass opbuild.OpBuilder or import opbuild.deepspeed"
        raise OpBuildError(f"there is no op named {name!r}", f"one of {', '.join(BUILT_IN)}", fix=fix)
    return BUILT_IN[name]
