"""Turns any builder with DeepSpeed's methods, a user's or DeepSpeed's own, into an op's definition."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from opbuild import host, settings
from opbuild.compat import packages
from opbuild.compat.answers import Answers, ask, paths_of
from opbuild.compat.target import current_target
from opbuild.errors import OpBuildError, Unsupported, announce
from opbuild.jit import importable, load
from opbuild.jit.op import BuildOptions, LoadedOp
from opbuild.ops import flags
from opbuild.ops.definition import BuildInputs, OpDefinition
from opbuild.probe import torch_build
from opbuild.problems import Terms
from opbuild.store import requirements
from opbuild.targets import cpu
from opbuild.targets.cpu import CpuTarget
from opbuild.targets.gpu import Version, dotted

_OTHER_LANGUAGES = (".s", ".S", ".sx", ".hip", ".m", ".mm", ".f", ".f90", ".F90", ".i", ".ii")


def require_valid_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
        fix = "set a builder's NAME, or pass such a name"
        raise Unsupported("the op has no valid name", "a name of letters, digits and underscores", repr(name), fix)


def _features_named(inputs: BuildInputs) -> tuple[str, ...]:
    return flags.features_turned_on((*inputs.cxx_flags, *flags.for_host_compiler(inputs.nvcc_flags)))


def _asked_target(answers: Answers, best: CpuTarget) -> CpuTarget | None:
    """None if the builder leaves the choice to cpu_arch() or simd_width(), and does not also say `native`."""
    asked = cpu.as_asked(best.machine, answers.cpu_flags, answers.nvcc_cpu_flags, _features_named(answers.inputs))
    if not asked.is_native:
        return None if answers.follows else asked
    asked = asked._replace(trial=best.trial)
    if "simd_width" in answers.follows:  # its code will take the instructions of that level for granted
        return asked._replace(simd_macro=best.simd_macro, features=best.features)
    return asked


def _for_a_level(answers: Answers, level: CpuTarget) -> BuildInputs:
    own = (flag for flag in (*answers.cpu_flags, *answers.nvcc_cpu_flags) if flag not in level.flags)
    notes = [f"{flag} gives way to the portable level {level.name}" for flag in own if flag != f"-D{level.simd_macro}"]
    return answers.inputs._replace(notes=(*answers.inputs.notes, *notes))


def builders_terms(builder: Any) -> Terms:
    """`prebuild` can make a builder whose class it can import and call with no argument."""
    kind = type(builder)
    module, code = sys.modules.get(kind.__module__), getattr(kind.__init__, "__code__", None)
    is_importable = kind.__module__ != "__main__" and getattr(module, kind.__name__, None) is kind
    takes_nothing = code and (
        code.co_argcount == 1 or (code.co_varnames[1:2] == ("name",) and builder.name == kind.NAME)
    )
    has_a_name = is_importable and takes_nothing and hasattr(builder, "_definition")
    terms = Terms.of_command(f"{kind.__module__}:{kind.__name__}") if has_a_name else Terms()
    return terms._replace(
        add_source="return them from sources()",
        add_header_folder="add its folder to include_paths() or CPATH",
        add_definition="add its file to sources(), or its library to extra_ldflags()",
        enable_intrinsics="put cpu_arch() or their -m flag in cxx_args(), and guard them with simd_width()'s macro",
        flags="cxx_args() and nvcc_args()",
    )


def _has_bf16(oldest: Version, *, before_ampere_too: bool) -> bool:
    """DeepSpeed's rule: with sm_80 or later throughout, and in its newer releases also from CUDA 12.2 on."""
    from opbuild.probe import gpu

    cuda = torch_build.probe().cuda  # with none, the op can only be one that was built elsewhere
    if before_ampere_too and (not cuda or cuda >= (12, 2)):
        return True
    gpus = gpu.probe()
    capabilities = [*gpus.capabilities, *(arch.capability for arch in requirements.listed_archs(gpus))]
    oldest_built = max(min(capabilities, default=(0, 0)), oldest)
    return oldest_built >= (8, 0)


def _overrides_load(builder: Any) -> bool:
    classes_with_load = [kind for kind in type(builder).__mro__ if "load" in vars(kind)]
    return len(classes_with_load) > 1


def of_answers(name: str, answers_for: Callable[[CpuTarget], Answers], terms: Terms, *, cuda: bool) -> OpDefinition:
    best = current_target()
    answers = answers_for(best)

    def inputs_for(target: CpuTarget) -> BuildInputs:
        return answers.inputs if target.is_as_asked else _for_a_level(answers_for(target), target)

    return OpDefinition(
        name,
        inputs_for=inputs_for,
        tuned=any((answers.follows, answers.cpu_flags, answers.nvcc_cpu_flags, _features_named(answers.inputs))),
        cuda=cuda,
        asked_target=_asked_target(answers, best),
        terms=terms,
    )


@host.forks_postponed()
def of_builder(
    builder: Any,
    terms: Terms,
    *,
    cuda: bool,
    kind: str = "builder",
    start: str = "",
    deepspeeds_bf16: bool = True,
    bf16_before_ampere: bool = True,
) -> OpDefinition:
    """`kind` is what a recording calls the interface. A relative path in a flag may begin at the folder `start`.

    `deepspeeds_bf16` adds the macros by which DeepSpeed's builders turn bf16 on.
    """
    host.require_supported()
    name = builder.name
    require_valid_name(name)
    sources = paths_of(builder, "sources")
    if not sources:
        raise OpBuildError(f"cannot build {name}", "at least one source file", fix=terms.add_source)
    for source in sources:
        if source.suffix in _OTHER_LANGUAGES:
            raise Unsupported(
                f"cannot build {name}: a {source.suffix} source is not supported", "C++ or CUDA", str(source)
            )
    cuda = cuda or any(source.suffix in (".cu", ".cuh") for source in sources)
    oldest = (getattr(builder, "MIN_COMPUTE_CAPABILITY", None) or 0, 0)
    bf16 = cuda and deepspeeds_bf16 and _has_bf16(oldest, before_ampere_too=bf16_before_ampere)
    ask_builder = functools.cache(functools.partial(ask, builder, start=start, cuda=cuda, bf16=bf16))
    for_the_best = ask_builder(current_target())

    def answers_for(target: CpuTarget) -> Answers:
        return ask_builder(target) if for_the_best.asks_for_the_target else for_the_best

    def describe(definition: OpDefinition) -> dict[str, Any]:
        from opbuild.compat import recorded

        return recorded.describe(definition, kind, answers_for)

    def check_buildable() -> None:
        with blamed_on(builder):
            compatible = builder.is_compatible(True)
        if not compatible:
            found = str(getattr(builder, "error_log", None) or "it gave no reason")
            raise OpBuildError(
                f"cannot build {name}", found=f"is_compatible() is false: {found}", fix="install what it asks for"
            )

    return of_answers(name, answers_for, terms, cuda=cuda)._replace(
        oldest_gpu=oldest,
        package_store=packages.store_for(name, sources[0], type(builder).__module__),
        describe=describe,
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


def load_op(
    definition: OpDefinition, *, verbose: bool, compile_commands: Path | None = None, precompiles: bool = False
) -> LoadedOp:
    op = load.load_current(definition, BuildOptions(verbose, compile_commands, precompiles))
    if definition.describe and (recording := settings.recording()):
        from opbuild.recording import file

        file.note(recording, definition.describe(definition))
    if isinstance(op.handle, ModuleType) and vars(op.handle).get("__file__") == str(op.info.path):
        importable.offer(definition.name, op.handle)
    if verbose:
        announce(f"loaded {definition.name} for {op.info.target} from {op.info.path}")
    return op
