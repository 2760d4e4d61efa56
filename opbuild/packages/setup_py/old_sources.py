"""Mends the commands of sources that use what torch or CUDA has removed, and of links that need NVIDIA's driver."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind
from opbuild.base.system import scratch, tools
from opbuild.cache.deps.inputs import Words
from opbuild.cache.objects.command import take_apart
from opbuild.packages import project
from opbuild.toolchain import mends, torch_build
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.cuda import stubs
from opbuild.toolchain.flags import options

_WITH_OVERLOAD = Path(__file__).resolve().with_name("include")
_CODE = (*options.SOURCES, ".cu", ".cuh", ".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".in")
_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|(//[^\n]*|/\*.*?\*/)', re.DOTALL)  # a string may hold a comment's start
_TENSORS_TYPE = r"(?<!device\(\))(?:\.|->)\s*type\s*\(\s*\)"
# x.type() stands among a dispatch macro's first arguments, or is put into a variable.
_DISPATCHES_ON_TYPE = re.compile(rf'DISPATCH\w*\s*\([^;{{"]*?{_TENSORS_TYPE}\s*,|=[^;=\n]*{_TENSORS_TYPE}\s*;')
_OLD_NVTX = re.compile(r'[<"]nvToolsExt\w*\.h[>"]')
_ABSENT_LIBRARY = "-lopbuild-absent"  # stops a trial link as soon as the linker has looked for the libraries


def uses_torch(words: Words) -> bool:
    return any(word.rstrip("/").endswith("/torch/include") for word in words)


def _is_dispatch_on_type_in(text: str) -> bool:
    if "DISPATCH" not in text:
        return False
    return bool(_DISPATCHES_ON_TYPE.search(_COMMENT.sub(lambda found: " " if found[1] else found[0], text)))


class OldSources:
    """The mends that depend on what the code under `root` uses. None changes a program that compiles without it."""

    def __init__(self, root: Path, say: Callable[[str], None]) -> None:
        self._root, self._say = root, say

    @functools.cached_property
    def _uses(self) -> tuple[bool, bool]:
        """Return whether any file may dispatch on x.type(), and whether any names a header of the old NVTX."""
        dispatches_on_type = names_old_nvtx = False
        for path in project.files_in_checkout(self._root):
            if path.suffix in _CODE and os.path.isfile(path):
                with contextlib.suppress(OSError):
                    text = path.read_text(encoding="latin-1")
                    dispatches_on_type = dispatches_on_type or _is_dispatch_on_type_in(text)
                    names_old_nvtx = names_old_nvtx or bool(_OLD_NVTX.search(text))
        return dispatches_on_type, names_old_nvtx

    @functools.cached_property
    def _needs_overload(self) -> bool:
        dispatches_on_type, _ = self._uses
        header = torch_build.probe().folder / "include/ATen/Dispatch.h"
        return dispatches_on_type and "DeprecatedTypeProperties" not in header.read_text(encoding="latin-1")

    def with_overload(self, words: Words, toolchain: Toolchain) -> Words:
        """Put a Dispatch.h before torch's own, which adds the overload that `AT_DISPATCH_*(x.type(), ...)` needs."""
        if not (uses_torch(words) and self._needs_overload):
            return words
        self._say("its code seems to dispatch on x.type(), so the overload that this torch has removed is added")
        place = len(toolchain.compiler_in(words))
        return (*words[:place], f"-I{_WITH_OVERLOAD}", *words[place:])

    def with_nvtx_headers(self, commands: list[Words], folders: list[Path], toolchain: Toolchain) -> list[Words]:
        """Add nvtx3's folder to each compile that fails to preprocess for want of nvToolsExt.h.

        Any other compile must not see that folder, as a source may test for the header with __has_include.
        """
        _, names_old_nvtx = self._uses
        headers = stubs.header_folders(toolchain) if names_old_nvtx else []
        if not (nvtx3 := next(filter(os.path.isdir, (f"{folder}/nvtx3" for folder in headers)), None)):
            return commands
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            missed = list(pool.map(_nvtx_header_missed_by, commands, folders))
        for header in filter(None, missed):
            self._say(f"{header} comes from nvtx3, as this CUDA no longer has the old NVTX")
        added = mends.as_system_folders([nvtx3])
        return [(*words, *added) if header else words for words, header in zip(commands, missed, strict=True)]

    def with_libraries(self, words: Words, cwd: Path, toolchain: Toolchain) -> Words:
        """Replace -lcuda and -lnvToolsExt in a link whose linker does not find them."""
        if {"-c", "-dlink"}.intersection(words):
            return words
        if _is_missing("cuda", words, cwd) and (stub := stubs.driver_stub(toolchain)):
            self._say("-lcuda links to a stub, as the driver's library is not here; the result needs the driver to run")
            words = (*words, f"-L{stub.parent}")
        if _is_missing("nvToolsExt", words, cwd):
            self._say("-lnvToolsExt is left out, as this CUDA no longer has it, and nvtx3 needs no library")
            words = mends.with_libraries(words, {"nvToolsExt": "-ldl"})  # nvtx3 opens a profiler with dlopen
        return words


def _nvtx_header_missed_by(words: Words, cwd: Path) -> str:
    """Ask the preprocessor whether a compile fails for a header of the old NVTX. Return that header's name, or ""."""
    if not (written := take_apart(words, cwd)):
        return ""
    with scratch.private_folder() as folder:
        problem = tools.ask([*written.compiler, "-M", written.input, "-o", str(folder / "trial.d")], cwd=cwd).problem
    return problem.subject if problem and problem.kind is Kind.OLD_NVTX else ""


def _is_missing(library: str, link: Words, cwd: Path) -> bool:
    """Ask the linker whether the link names this library with -l, and fails to find it."""
    if library not in mends.libraries_in(link):
        return False
    # mold reports only the first library that it misses, so the trial names no other.
    alone = mends.with_libraries(link, {name: "-lc" for name in mends.libraries_in(link) if name != library})
    return library in diagnose.missing_libraries(tools.ask([*alone, _ABSENT_LIBRARY], cwd=cwd).output)
