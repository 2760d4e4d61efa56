"""A user's op as a recording has it: what its builder or its call of `load` said, so that no user's code runs again."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from opbuild.compat.answers import Answers
from opbuild.ops.definition import BuildInputs, OpDefinition, Result
from opbuild.probe import cpu as cpu_probe
from opbuild.probe import torch_build
from opbuild.recording.file import Op
from opbuild.targets import cpu
from opbuild.targets.cpu import CpuTarget
from opbuild.targets.gpu import dotted

# The GPUs that a builder's filter_ccs is asked about.
_MINORS = {5: (0, 2, 3), 6: (0, 1, 2), 7: (0, 2, 5), 8: (0, 6, 7, 8, 9), 9: (0,), 10: (0, 1, 3), 11: (0,), 12: (0, 1)}


def _fields(answers: Answers) -> dict[str, Any]:
    inputs = answers.inputs
    return {
        "sources": list(map(str, inputs.sources)),
        "include_paths": list(map(str, inputs.include_dirs)),
        "cxx_flags": inputs.cxx_flags,
        "cpu_flags": answers.cpu_flags,
        "follows": sorted(answers.follows),
        "has_simd_macro": inputs.wants_simd_macro,
        "nvcc_flags": inputs.nvcc_flags,
        "nvcc_cpu_flags": answers.nvcc_cpu_flags,
        "gpu_flags": inputs.gpu_options,
        "nvcc_host": inputs.nvcc_host,
        "torch_flags_removed": inputs.torch_flags_removed,
        "cuda_home": inputs.cuda_home,
        "link_flags": inputs.link_flags,
    }


def describe(definition: OpDefinition, kind: str, answers_for: Callable[[CpuTarget], Answers]) -> Op:
    """The same on every CPU of one family."""
    *higher, baseline = cpu.of_machine(cpu_probe.probe().machine)
    fields, levels = _fields(answers_for(baseline)), {}
    for level in higher:
        if differences := {name: value for name, value in _fields(answers_for(level)).items() if value != fields[name]}:
            levels[level.name] = differences
    gpus = [(major, minor) for major, minors in _MINORS.items() for minor in minors] if definition.cuda else []
    op = {
        "name": definition.name,
        "kind": kind,
        "cuda": definition.cuda,
        "is_library": definition.result is Result.LIBRARY,
        "opens_others_first": bool(definition.own_load),
        "oldest_gpu": definition.oldest_gpu[0],
        "refused_gpus": [dotted(gpu) for gpu in gpus if not definition.accepts_gpu(gpu)],
        **fields,
        "levels": levels,
    }
    if kind == "load_inline":
        op["texts"] = {Path(path).name: Path(path).read_bytes().decode().split("\n")[:-1] for path in fields["sources"]}
        del op["sources"]
    return {name: value for name, value in op.items() if value}


def answers_in(op: Op, target: CpuTarget) -> Answers:
    fields = op | op.get("levels", {}).get(target.name, {})

    def listed(name: str) -> tuple[Any, ...]:
        return tuple(fields.get(name, ()))

    cuda_home = fields.get("cuda_home", "")
    inputs = BuildInputs(
        sources=tuple(map(Path, listed("sources"))),
        include_dirs=tuple(map(Path, listed("include_paths"))),
        cxx_flags=listed("cxx_flags"),
        nvcc_flags=listed("nvcc_flags"),
        link_flags=listed("link_flags"),
        wants_simd_macro=fields.get("has_simd_macro", False),
        gpu_options=tuple(map(tuple, listed("gpu_flags"))),
        nvcc_host=listed("nvcc_host"),
        torch_flags_removed=listed("torch_flags_removed"),
        cuda_home=cuda_home if Path(cuda_home).is_dir() else "",  # the job chose among its own machine's toolkits
        oldest_standard=torch_build.probe().cxx_standard,
    )
    return Answers(inputs, listed("cpu_flags"), listed("nvcc_cpu_flags"), frozenset(listed("follows")))
