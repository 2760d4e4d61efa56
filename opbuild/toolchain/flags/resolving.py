"""Normalises the flags that users wrote, and separates the flags that choose the CPU or the GPUs, for the plan."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from opbuild.base.targets import features
from opbuild.base.targets.cpu import SIMD_MACROS
from opbuild.errors import Unsupported
from opbuild.toolchain.flags import flag_paths
from opbuild.toolchain.flags.flag_words import options
from opbuild.toolchain.flags.options import Trait, for_architectures, having

_PATH_OPTIONS = (*having(Trait.FOLDER), *having(Trait.FILE))
_MACHINE = r"-m(?:arch|cpu)=.*|-mtune=native|-x[Hh]ost"
_FEATURE_FAMILIES = ("avx", "amx", "apx", "sse4")
_INEXACT = r"--?(use_fast_math|ftz=true|prec-div=false|prec-sqrt=false)"


class Resolved:
    """A normalised list of flags. `flags` has the ordinary flags, and the other fields have the separated flags."""

    def __init__(self) -> None:
        self.flags: tuple[str, ...] = ()
        self.cpu_flags: tuple[str, ...] = ()  # flags such as -march, and SIMD macros
        self.gpu_flags: tuple[tuple[str, ...], ...] = ()
        self.host: tuple[str, ...] = ()  # the host compiler that nvcc's flags named
        self.notes: tuple[str, ...] = ()

    def add(self, option: str, value: str | None) -> None:
        self.flags += _render(option, value)


def features_turned_on(flags: Iterable[str]) -> tuple[str, ...]:
    """Return the CPU features that -m flags name, without the features that those imply."""
    names = (flag.removeprefix("-m") for flag in flags if re.fullmatch(r"-m[\w.-]+", flag))
    return tuple(dict.fromkeys(name for name in names if name in features.OF_X86 or name.startswith(_FEATURE_FAMILIES)))


def for_host_compiler(nvcc_flags: Iterable[str]) -> tuple[str, ...]:
    return tuple(flag.removeprefix("-Xcompiler=") for flag in nvcc_flags if flag.startswith("-Xcompiler="))


def _names_a_machine(flag: str) -> bool:
    return bool(re.fullmatch(_MACHINE, flag))


def _render(option: str, value: str | None) -> tuple[str, ...]:
    """Return the words for one option. Builds run in another folder, so paths are made absolute."""
    if value is None:
        if attached := re.fullmatch(r"(-iquote|-idirafter|-include)([^/-].*)", option):
            return _render(attached[1], attached[2])
        is_a_file = not option.startswith("-") and os.path.isfile(option)
        return (flag_paths.absolute(option) if is_a_file else option,)
    is_left_to_the_search = option == "-include" and not os.path.isfile(value)
    if option in _PATH_OPTIONS and not is_left_to_the_search:
        value = flag_paths.absolute(value)
    if option in ("-L", "-D", "-U", "-l"):
        return (option + value,)
    return (option, value) if option in _PATH_OPTIONS else (f"{option}={value}",)


def resolve_cxx(op: str, flags: Iterable[object]) -> Resolved:
    resolved = Resolved()
    for option, value in options(op, flags):
        is_simd_macro = option == "-D" and (value or "").partition("=")[0] in SIMD_MACROS
        if is_simd_macro or _names_a_machine(option):
            resolved.cpu_flags += _render(option, value)
        else:
            resolved.add(option, value)
    resolved.flags = flag_paths.made_absolute(resolved.flags)
    return resolved


def resolve_nvcc(op: str, flags: Iterable[object], *, exact_math: bool = False) -> Resolved:
    resolved, for_gpus = Resolved(), list[str]()
    for option, value in options(op, flags):
        words = _render(option, value)
        if re.search(r"[$`]", words[-1]) and option != "-I":
            needed = "nvcc flags without $ or `, which nvcc's own shell would expand"
            raise Unsupported(f"cannot build {op}", needed, " ".join(words), "move that text into a header")
        if option in having(Trait.ARCH):
            for_gpus += words
        elif option in having(Trait.HOST):
            resolved.host = (value or "",)
        elif exact_math and re.fullmatch(_INEXACT, option):
            resolved.notes += (f"{option} is left out, as it would change results",)
        elif option in having(Trait.TO_HOST):
            for flag in re.findall(r"[^\s,'\"]+", value or ""):
                if _names_a_machine(flag):
                    resolved.cpu_flags += (flag,)
                else:
                    resolved.add("-Xcompiler", flag)
        elif option in ("-I", "-isystem") and value and not os.path.exists(value):  # nvcc allows -I a,b
            for folder in value.split(","):
                resolved.add(option, folder)
        elif option not in having(Trait.THREADS):
            resolved.add(option, value)
    resolved.flags = flag_paths.made_absolute(resolved.flags)
    # -arch=native means the visible GPUs, which every plan covers.
    named = (word for word in for_gpus if not word.endswith("=native"))
    resolved.gpu_flags = tuple(dict.fromkeys(for_architectures(named)))
    return resolved


def resolve_link(op: str, flags: Iterable[object]) -> tuple[str, ...]:
    words: list[str] = []
    for option, value in options(op, flags):
        if not _names_a_machine(option):
            words += _render(option, value)
    return flag_paths.made_absolute(words)


def code_generation(flags: Iterable[str]) -> tuple[str, ...]:
    """Return the flags that can change the generated code. A trial of the compiler must include these flags."""
    return tuple(flag for flag in flags if re.match(r"-m|-O|-f[\w-]*math", flag) and flag != "-mllvm")
