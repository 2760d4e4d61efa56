"""Turns any builder with DeepSpeed's methods, a user's or DeepSpeed's own, into an op's definition."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from opbuild import host
from opbuild.compat import packages, torch_edits
from opbuild.compat.target import Question, considered, current_target
from opbuild.errors import OpBuildError, Unsupported, announce
from opbuild.jit import importable, load
from opbuild.jit.op import BuildOptions, LoadedOp
from opbuild.ops import flag_words, flags
from opbuild.ops.definition import BuildInputs, OpDefinition
from opbuild.probe import torch_build
from opbuild.problems import Terms
from opbuild.store import requirements
from opbuild.targets import cpu
from opbuild.targets.cpu import CpuTarget
from opbuild.targets.gpu import Version, dotted

_OTHER_LANGUAGES = (".s", ".S", ".sx", ".hip", ".m", ".mm", ".f", ".f90", ".F90", ".i", ".ii")
_BF16_FLAGS = tuple(f"-U__CUDA_NO_BFLOAT{part}__" for part in ("16_OPERATORS", "162_OPERATORS", "16_CONVERSIONS"))


def listed(op: str, paths: Any) -> list[str]:
    if isinstance(paths, (str, os.PathLike)):
        raise Unsupported(f"cannot build {op}", "a list of paths", repr(paths), "put it in a list")
    return [os.fspath(path) for path in paths if path]


def _paths(builder: Any, method: str) -> tuple[Path, ...]:
    paths = listed(builder.name, getattr(builder, method)())
    return tuple(Path(os.path.abspath(builder.deepspeed_src_path(path))) for path in paths)


def require_valid_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
        fix = "set a builder's NAME, or pass such a name"
        raise Unsupported("the op has no valid name", "a name of letters, digits and underscores", repr(name), fix)


class _Answers(NamedTuple):
    """What a builder's methods say for one CPU target."""

    inputs: BuildInputs
    # Its -march flags and their like, for each tool, less those that cpu_arch() and simd_width() gave.
    cpu_flags: tuple[str, ...]
    nvcc_cpu_flags: tuple[str, ...]
    follows: frozenset[str] = frozenset()  # those
    asks_for_the_target: bool = False  # so its lists may differ from one to the next


def _resolved(name: str, cxx_words: Sequence[str], nvcc_words: Sequence[str], link_words: Sequence[str]) -> _Answers:
    standard = torch_build.probe().cxx_standard
    cxx, nvcc = flags.resolve_cxx(name, cxx_words, standard), flags.resolve_nvcc(name, nvcc_words, standard=standard)
    link = flags.resolve_link(name, link_words)
    inputs = BuildInputs(
        sources=(),
        cxx_flags=cxx.flags,
        nvcc_flags=nvcc.flags,
        link_flags=(*link, *(flag for flag in cxx.flags if flag.startswith("-fopenmp") and flag not in link)),
        wants_simd_macro=any(flag.startswith("-D") for flag in cxx.cpu_flags),
        gpu_options=nvcc.gpu_options,
        nvcc_host=nvcc.host,
        notes=(*cxx.notes, *nvcc.notes),
    )
    return _Answers(inputs, cxx.cpu_flags, nvcc.cpu_flags)


def _ask(builder: Any, target: CpuTarget, *, start: str, cuda: bool, bf16: bool) -> _Answers:
    name, question = builder.name, Question(target)
    edits = torch_edits.find() if cuda else torch_edits.Edits()
    token = considered.set(question)
    try:
        builder.enable_bf16 = bf16
        lists = [builder.nvcc_args() if cuda else (), builder.cxx_args(), builder.extra_ldflags()]
        nvcc, cxx, link = ([*map(flag_words.Word, flag_words.words_of(name, each))] for each in lists)
        link += [flag_words.Word(f"-l{library}") for library in getattr(builder, "libraries_args", list)() if library]
        sources, folders = _paths(builder, "sources"), tuple(dict.fromkeys(_paths(builder, "include_paths")))
    finally:
        considered.reset(token)
    nvcc[:0] = flag_words.as_a_shell_would(name, edits.added_flags)
    if cuda and builder.enable_bf16:
        cxx.append(flag_words.Word("-DBF16_AVAILABLE"))
        nvcc += map(flag_words.Word, ("-DBF16_AVAILABLE", *_BF16_FLAGS))

    def resolved(lists: list[list[flag_words.Word]]) -> _Answers:
        answers = _resolved(name, *(flag_words.starting_at(start, words) if start else words for words in lists))
        return answers._replace(inputs=answers.inputs._replace(sources=sources, include_dirs=folders))

    given = [cxx, nvcc, link]
    expanded = [flag_words.with_response_files(name, words, start) for words in given]
    answers = resolved(expanded)
    inputs = answers.inputs._replace(
        torch_flags_removed=edits.removed_flags,
        cuda_home=edits.cuda_home,
        before_response_files=None if expanded == given else resolved(given).inputs,
    )
    follows = frozenset(question.answers.intersection((*answers.cpu_flags, *answers.nvcc_cpu_flags)))
    own, for_nvcc = (tuple(flag for flag in each if flag not in follows) for each in answers[1:3])
    return _Answers(inputs, own, for_nvcc, follows, asks_for_the_target=bool(question.answers))


def _features_named(inputs: BuildInputs) -> tuple[str, ...]:
    return flags.features_turned_on((*inputs.cxx_flags, *flags.for_host_compiler(inputs.nvcc_flags)))


def _asked_target(answers: _Answers, best: CpuTarget) -> CpuTarget | None:
    """None if the builder leaves the choice to cpu_arch() or simd_width(), and does not also say `native`."""
    asked = cpu.as_asked(best.machine, answers.cpu_flags, answers.nvcc_cpu_flags, _features_named(answers.inputs))
    if not asked.is_native:
        return None if answers.follows else asked
    asked = asked._replace(trial=best.trial)
    if f"-D{best.simd_macro}" in answers.follows:  # its code will take the instructions of that level for granted
        return asked._replace(simd_macro=best.simd_macro, features=best.features)
    return asked


def _for_a_level(answers: _Answers, level: CpuTarget) -> BuildInputs:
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
    builder: Any,
    terms: Terms,
    *,
    cuda: bool,
    start: str = "",
    deepspeeds_bf16: bool = True,
    bf16_before_ampere: bool = True,
) -> OpDefinition:
    """A relative path in a flag may begin at the folder `start`.

    `deepspeeds_bf16` adds the macros by which DeepSpeed's builders turn bf16 on.
    """
    host.require_supported()
    name = builder.name
    require_valid_name(name)
    sources = _paths(builder, "sources")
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
    ask_builder = functools.cache(functools.partial(_ask, builder, start=start, cuda=cuda, bf16=bf16))
    best = current_target()
    answers = ask_builder(best)

    def inputs_for(target: CpuTarget) -> BuildInputs:
        if target.is_as_asked:
            return answers.inputs
        return _for_a_level(ask_builder(target) if answers.asks_for_the_target else answers, target)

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
        inputs_for=inputs_for,
        tuned=any((answers.follows, answers.cpu_flags, answers.nvcc_cpu_flags, _features_named(answers.inputs))),
        cuda=cuda,
        asked_target=_asked_target(answers, best),
        terms=terms,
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
    if isinstance(op.handle, ModuleType) and vars(op.handle).get("__file__") == str(op.info.path):
        importable.offer(definition.name, op.handle)
    if verbose:
        announce(f"loaded {definition.name} for {op.info.target} from {op.info.path}")
    return op
