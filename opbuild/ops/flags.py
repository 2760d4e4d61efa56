"""Sorts out flags that users wrote: which stay, and which give way to the plan's target."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from opbuild.errors import OpBuildError
from opbuild.targets.cpu import SIMD_MACROS

_PATH_OPTIONS = ("-I", "-L", "-isystem", "-iquote", "-idirafter", "-include")
_NVCC_ARCH = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
_NVCC_HOST = ("-ccbin", "--compiler-bindir")
_NVCC_THREADS = ("-t", "--threads")
_NVCC_TO_HOST = ("-Xcompiler", "--compiler-options")
_TAKES_VALUE = (*_PATH_OPTIONS, *_NVCC_ARCH, *_NVCC_HOST, *_NVCC_THREADS, *_NVCC_TO_HOST, "-D", "-U", "-l", "-std")
_MACHINE = re.compile(r"-m(?:arch|cpu)=.*|-mtune=native|-x[Hh]ost")
_FEATURE = re.compile(
    r"-m((?:avx|amx|apx|s?sse[34]|fma|bmi|sha|xsave).*|f16c|lzcnt|movbe|popcnt|cx16|v?aes|gfni|v?pclmul.*|adx|xop|tbm)"
)
_INEXACT = re.compile(r"--?(use_fast_math|ftz=true|prec-div=false|prec-sqrt=false)")


@dataclass(frozen=True)
class Resolved:
    """What is left of a list of flags, and what was taken out of it."""

    flags: tuple[str, ...]
    include_dirs: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    tuned: bool = False  # the flags said something about the CPU
    wants_simd_macro: bool = False
    features: frozenset[str] = frozenset()
    host: tuple[str, ...] = ()  # the host compiler that nvcc's flags named


def _words(op: str, flags: Iterable[object]) -> Iterator[str]:
    """Each flag is one argument. torch's shell let people put several in one string, so those are split."""
    if isinstance(flags, str):
        raise OpBuildError(f"cannot build {op}", "a list of flags", f"the string {flags!r}", "put it in a list")
    for item in flags:
        flag = str(item).strip()
        if re.search(r"[\n\r\0]", flag):
            raise OpBuildError(f"cannot build {op}", "flags of one line", repr(flag), "remove the line break")
        is_text = flag.startswith("-D") or os.path.exists(flag) or os.path.exists(flag[2:])
        for part in [flag] if is_text else re.split(r"\s+(?=-)", flag):
            option, _, value = part.partition(" ")
            yield from (option, value.strip()) if value and option in _TAKES_VALUE else [part] if part else []


def _options(op: str, flags: Iterable[object]) -> Iterator[tuple[str, str | None]]:
    """(option, value) for options that take a value, however it was attached; otherwise (flag, None)."""
    words = _words(op, flags)
    for word in words:
        name, equals, value = word.partition("=")
        if word in _TAKES_VALUE:
            yield word, next(words, "")
        elif equals and name in _TAKES_VALUE:
            yield name, value
        elif short := next((o for o in ("-isystem", "-I", "-L", "-D", "-U", "-l") if word.startswith(o)), None):
            yield (word, None) if word in ("-lineinfo", "-lib") else (short, word[len(short) :])
        else:
            yield word, None


def _render(option: str, value: str | None) -> tuple[str, ...]:
    """Builds run in another folder, so paths are made absolute."""
    if value is None:
        return (os.path.abspath(option) if option[0] != "-" and os.path.isfile(option) else option,)
    if option in _PATH_OPTIONS and (option != "-include" or os.path.isfile(value)):
        value = os.path.abspath(value)
    if option in ("-L", "-D", "-U", "-l"):
        return (option + value,)
    return (option, value) if option in _PATH_OPTIONS else (f"{option}={value}",)


def _too_old(option: str, value: str | None, standard: int) -> bool:
    year = re.fullmatch(r"(?:c|gnu)\+\+([0-2][0-9])", value or "") if option == "-std" else None
    return year is not None and int(year[1]) < standard


def resolve_cxx(op: str, flags: Iterable[object], expected: Iterable[str], standard: int) -> Resolved:
    """`expected` holds the target's own flags, which go without a note. torch's headers need C++`standard`."""
    kept: list[str] = []
    folders, notes, features, tuned, macro = [], [], set(), False, False
    for option, value in _options(op, flags):
        rendered = _render(option, value)
        is_macro = option == "-D" and (value or "").partition("=")[0] in SIMD_MACROS
        if is_macro or _MACHINE.fullmatch(option):
            tuned, macro = True, macro or is_macro
            if rendered[0] not in expected and not option.endswith("=native"):
                notes.append(f"{rendered[0]} gives way to the target; OPBUILD_CPU_TARGET chooses that")
        elif option == "-I":
            folders.append(Path(rendered[1]))
        elif not _too_old(option, value, standard):
            if feature := _FEATURE.fullmatch(option):
                features.add(feature[1].replace("sse4", "sse4.2") if feature[1] == "sse4" else feature[1])
            kept += rendered
    return Resolved(tuple(kept), tuple(folders), tuple(notes), tuned or bool(features), macro, frozenset(features))


def resolve_nvcc(op: str, flags: Iterable[object], exact_math: bool = False, standard: int = 0) -> Resolved:
    kept: list[str] = []
    folders, notes = [], []
    host: tuple[str, ...] = ()
    for option, value in _options(op, flags):
        rendered = _render(option, value)
        if re.search(r"[$`]", rendered[-1]) and option != "-I":
            needed = "nvcc flags without $ or `, which nvcc's own shell would expand"
            raise OpBuildError(f"cannot build {op}", needed, " ".join(rendered), "move that text into a header")
        if option in _NVCC_ARCH:
            notes.append(f"{rendered[0]} gives way to the GPUs found; TORCH_CUDA_ARCH_LIST names others")
        elif option in _NVCC_HOST:
            host = (value or "",)
        elif option == "-I":
            folders.append(Path(rendered[1]))
        elif exact_math and _INEXACT.fullmatch(option):
            notes.append(f"{option} is left out, as it would change results")
        elif option in _NVCC_TO_HOST:
            for part in re.findall(r"[^\s,'\"]+", value or ""):
                if _MACHINE.fullmatch(part) or _FEATURE.fullmatch(part):
                    notes.append(f"{option} {part} gives way to the CPU target")
                else:
                    kept.append(f"-Xcompiler={part}")
        elif option not in _NVCC_THREADS and not _too_old(option, value, standard):
            kept += rendered
    return Resolved(tuple(kept), tuple(folders), tuple(notes), host=host)


def resolve_link(op: str, flags: Iterable[object]) -> tuple[str, ...]:
    options = [(option, value) for option, value in _options(op, flags) if not _MACHINE.fullmatch(option)]
    return tuple(word for option, value in options for word in _render(option, value))


def code_generation(flags: Iterable[str]) -> tuple[str, ...]:
    """The flags that can change what a compiler emits, and so belong in a trial of it."""
    return tuple(flag for flag in flags if re.match(r"-m|-O|-f[\w-]*math", flag) and flag != "-mllvm")
