"""Asks a builder for its sources and flags, for one CPU target."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opbuild.compat import torch_edits
from opbuild.compat.target import Question, considered
from opbuild.errors import Unsupported
from opbuild.ops import flag_words, flags
from opbuild.ops.definition import BuildInputs
from opbuild.probe import torch_build
from opbuild.targets.cpu import CpuTarget

_BF16_FLAGS = tuple(f"-U__CUDA_NO_BFLOAT{part}__" for part in ("16_OPERATORS", "162_OPERATORS", "16_CONVERSIONS"))


def listed(op: str, paths: Any) -> list[str]:
    if isinstance(paths, (str, os.PathLike)):
        raise Unsupported(f"cannot build {op}", "a list of paths", repr(paths), "put it in a list")
    return [os.fspath(path) for path in paths if path]


def paths_of(builder: Any, method: str) -> tuple[Path, ...]:
    paths = listed(builder.name, getattr(builder, method)())
    return tuple(Path(os.path.abspath(builder.deepspeed_src_path(path))) for path in paths)


class Answers(NamedTuple):
    """What a builder's methods say for one CPU target."""

    inputs: BuildInputs
    # Its -march flags and their like, for each tool, less those that cpu_arch() and simd_width() gave.
    cpu_flags: tuple[str, ...]
    nvcc_cpu_flags: tuple[str, ...]
    follows: frozenset[str] = frozenset()  # those of the two whose flag it has used
    asks_for_the_target: bool = False  # so its lists may differ from one to the next


def _resolved(name: str, cxx_words: Sequence[str], nvcc_words: Sequence[str], link_words: Sequence[str]) -> Answers:
    cxx, nvcc = flags.resolve_cxx(name, cxx_words), flags.resolve_nvcc(name, nvcc_words)
    link = flags.resolve_link(name, link_words)
    inputs = BuildInputs(
        sources=(),
        cxx_flags=cxx.flags,
        nvcc_flags=nvcc.flags,
        link_flags=(*link, *(flag for flag in cxx.flags if flag.startswith("-fopenmp") and flag not in link)),
        wants_simd_macro=any(flag.startswith("-D") for flag in cxx.cpu_flags),
        gpu_options=nvcc.gpu_options,
        nvcc_host=nvcc.host,
        oldest_standard=torch_build.probe().cxx_standard,
    )
    return Answers(inputs, cxx.cpu_flags, nvcc.cpu_flags)


def ask(builder: Any, target: CpuTarget, *, start: str, cuda: bool, bf16: bool) -> Answers:
    name, question = builder.name, Question(target)
    edits = torch_edits.find() if cuda else torch_edits.Edits()
    token = considered.set(question)
    try:
        builder.enable_bf16 = bf16
        lists = [builder.nvcc_args() if cuda else (), builder.cxx_args(), builder.extra_ldflags()]
        nvcc, cxx, link = ([*map(flag_words.Word, flag_words.words_of(name, each))] for each in lists)
        link += [flag_words.Word(f"-l{library}") for library in getattr(builder, "libraries_args", list)() if library]
        sources, folders = paths_of(builder, "sources"), tuple(dict.fromkeys(paths_of(builder, "include_paths")))
    finally:
        considered.reset(token)
    nvcc[:0] = flag_words.as_a_shell_would(name, edits.added_flags)
    if cuda and builder.enable_bf16:
        cxx.append(flag_words.Word("-DBF16_AVAILABLE"))
        nvcc += map(flag_words.Word, ("-DBF16_AVAILABLE", *_BF16_FLAGS))

    def resolved(lists: list[list[flag_words.Word]]) -> Answers:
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
    taken = question.answers.intersection((*answers.cpu_flags, *answers.nvcc_cpu_flags))
    own, for_nvcc = (tuple(flag for flag in each if flag not in taken) for each in answers[1:3])
    follows = frozenset("simd_width" if flag.startswith("-D") else "cpu_arch" for flag in taken)
    return Answers(inputs, own, for_nvcc, follows, asks_for_the_target=bool(question.answers))
