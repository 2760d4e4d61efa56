"""Sorts out flags that users wrote: which stay, and which give way to the plan's target."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from opbuild.errors import OpBuildError
from opbuild.ops.flag_words import NVCC_ARCH, NVCC_HOST, NVCC_THREADS, NVCC_TO_HOST, PATH_OPTIONS, options
from opbuild.targets.cpu import SIMD_MACROS

_MACHINE = r"-m(?:arch|cpu)=.*|-mtune=native|-x[Hh]ost"
_FEATURE = (
    r"-m((?:avx|amx|apx|s?sse[34]|fma|bmi|sha|xsave).*|f16c|lzcnt|movbe|popcnt|cx16|v?aes|gfni|v?pclmul.*|adx|xop|tbm)"
)
_INEXACT = r"--?(use_fast_math|ftz=true|prec-div=false|prec-sqrt=false)"


class Resolved:
    """What is left of a list of flags, and what was taken out of it."""

    def __init__(self) -> None:
        self.flags: tuple[str, ...] = ()
        self.include_dirs: tuple[Path, ...] = ()
        self.notes: tuple[str, ...] = ()
        self.features: frozenset[str] = frozenset()
        self.tuned = False  # the flags said something about the CPU
        self.wants_simd_macro = False
        self.host: tuple[str, ...] = ()  # the host compiler that nvcc's flags named

    def note_any_feature(self, flag: str) -> bool:
        """Whether the flag turns a CPU feature on."""
        if match := re.fullmatch(_FEATURE, flag):
            self.features |= {"sse4.2" if match[1] == "sse4" else match[1]}
            self.tuned = True
        return bool(match)


def _names_a_machine(flag: str) -> bool:
    return bool(re.fullmatch(_MACHINE, flag))


def _render(option: str, value: str | None) -> tuple[str, ...]:
    """The words for one option. Builds run in another folder, so paths are made absolute."""
    if value is None:
        if attached := re.fullmatch(r"(-iquote|-idirafter|-include)([^/-].*)", option):
            return _render(attached[1], attached[2])
        is_a_file = not option.startswith("-") and os.path.isfile(option)
        return (os.path.abspath(option) if is_a_file else option,)
    is_left_to_the_search = option == "-include" and not os.path.isfile(value)
    if option in PATH_OPTIONS and not is_left_to_the_search:
        value = os.path.abspath(value)
    if option in ("-L", "-D", "-U", "-l"):
        return (option + value,)
    return (option, value) if option in PATH_OPTIONS else (f"{option}={value}",)


def _is_too_old(option: str, value: str | None, standard: int) -> bool:
    if option != "-std":
        return False
    year = re.fullmatch(r"(?:c|gnu)\+\+([0-2][0-9])", value or "")
    return year is not None and int(year[1]) < standard


def resolve_cxx(op: str, flags: Iterable[object], expected: Iterable[str], standard: int) -> Resolved:
    """`expected` holds the target's own flags, which go without a note. torch's headers need C++`standard`."""
    resolved = Resolved()
    for option, value in options(op, flags):
        words = _render(option, value)
        is_simd_macro = option == "-D" and (value or "").partition("=")[0] in SIMD_MACROS
        if is_simd_macro or _names_a_machine(option):
            resolved.tuned = True
            resolved.wants_simd_macro |= is_simd_macro
            if words[0] not in expected and not option.endswith("=native"):
                resolved.notes += (f"{words[0]} gives way to the target; OPBUILD_CPU_TARGET chooses that",)
        elif option == "-I":
            resolved.include_dirs += (Path(words[1]),)
        elif not _is_too_old(option, value, standard):
            resolved.note_any_feature(option)
            resolved.flags += words
    return resolved


def _take_host_flags(resolved: Resolved, option: str, value: str) -> None:
    """Those about the CPU are left out: the target's own flag, which the host compiler gets too, turns them on."""
    for flag in re.findall(r"[^\s,'\"]+", value):
        if _names_a_machine(flag):
            resolved.tuned = True
            if not flag.endswith("=native"):
                resolved.notes += (f"{option} {flag} gives way to the CPU target",)
        elif not resolved.note_any_feature(flag):
            resolved.flags += (f"-Xcompiler={flag}",)


def resolve_nvcc(op: str, flags: Iterable[object], *, exact_math: bool = False, standard: int = 0) -> Resolved:
    resolved = Resolved()
    for option, value in options(op, flags):
        words = _render(option, value)
        if re.search(r"[$`]", words[-1]) and option != "-I":
            needed = "nvcc flags without $ or `, which nvcc's own shell would expand"
            raise OpBuildError(f"cannot build {op}", needed, " ".join(words), "move that text into a header")
        if option in NVCC_ARCH:
            resolved.notes += (f"{words[0]} gives way to the GPUs found; TORCH_CUDA_ARCH_LIST names others",)
        elif option in NVCC_HOST:
            resolved.host = (value or "",)
        elif option == "-I":
            resolved.include_dirs += (Path(words[1]),)
        elif exact_math and re.fullmatch(_INEXACT, option):
            resolved.notes += (f"{option} is left out, as it would change results",)
        elif option in NVCC_TO_HOST:
            _take_host_flags(resolved, option, value or "")
        elif option not in NVCC_THREADS and not _is_too_old(option, value, standard):
            resolved.flags += words
    return resolved


def resolve_link(op: str, flags: Iterable[object]) -> tuple[str, ...]:
    words: list[str] = []
    for option, value in options(op, flags):
        if not _names_a_machine(option):
            words += _render(option, value)
    return tuple(words)


def code_generation(flags: Iterable[str]) -> tuple[str, ...]:
    """The flags that can change what a compiler emits, and so belong in a trial of it."""
    return tuple(flag for flag in flags if re.match(r"-m|-O|-f[\w-]*math", flag) and flag != "-mllvm")
