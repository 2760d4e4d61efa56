"""The functions that a build's worker process runs, which are all that calls cpp_extension.

cpp_extension reads globals, remembers failed builds and can initialise CUDA, so it stays out of the user's process.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import shlex
import traceback
from collections.abc import Iterator
from typing import Any

from opbuild import diagnose
from opbuild.compile.adapter import outline
from opbuild.errors import OpBuildError
from opbuild.problems import Kind, Problem

_CPP_EXTENSION = "torch.utils.cpp_extension"
_NO_TOOLKIT = "/opbuild-supplies-the-toolkit"
_SUMMARY = "torch's cpp_extension cannot run a build"


class NeedsAllOfTorch(OpBuildError):
    """cpp_extension has asked the outline of torch for more than it has."""


class _Written(Exception):
    """Stops cpp_extension just before it writes its build file, and carries what it would write."""


def prepare(*, all_of_torch: bool) -> None:
    """Import cpp_extension."""
    gc.disable()  # a fifth of the time that the imports take
    try:
        if not all_of_torch:
            outline.install()
        importlib.import_module(_CPP_EXTENSION)
    except Exception as error:
        found = f"{type(error).__name__}: {error}"
        if not all_of_torch:
            raise NeedsAllOfTorch(found) from None
        problem = diagnose.of_output(found, os.getcwd())
        is_torchs_fault = problem.kind in (Kind.UNEXPLAINED, Kind.SHARED_LIBRARY, Kind.SYMBOL)
        raise (Problem(Kind.BROKEN_TORCH, found) if is_torchs_fault else problem).error(_SUMMARY) from None


@contextlib.contextmanager
def _patched(**patches: object) -> Iterator[Any]:
    """Gives torch's own `load`, with these names of its module replaced."""
    extension = importlib.import_module(_CPP_EXTENSION)
    for name in patches:
        if not hasattr(extension, name):  # a patch of a name that torch has changed would do nothing, and in silence
            raise Problem(Kind.CHANGED_TORCH, f"{extension.__file__} has no {name}", name).error(_SUMMARY)
    originals = {name: getattr(extension, name) for name in patches}
    vars(extension).update(patches)
    try:
        yield getattr(extension.load, "torchs_own", extension.load)  # a site may have installed ours in every process
    except (AttributeError, ImportError) as error:
        if outline.is_installed():
            raise NeedsAllOfTorch(f"{type(error).__name__}: {error}") from None
        raise
    finally:
        vars(extension).update(originals)


def _stop(**to_be_written: Any) -> None:
    raise _Written(to_be_written)


def _without_toolkit(words: list[str]) -> tuple[str, ...]:
    kept: list[str] = []
    for word in words:
        if _NO_TOOLKIT not in word:
            kept.append(word)
        elif kept[-1:] == ["-isystem"]:
            kept.pop()
    return tuple(kept)


def torchs_flags(name: str, *, with_cuda: bool) -> tuple[tuple[str, ...], ...]:
    """The words that `load` would give the C++ compiler, nvcc and the link, less a toolkit and architectures."""
    with open("empty.cpp", "w"):
        pass
    patches: dict[str, object] = {
        "CUDA_HOME": _NO_TOOLKIT,
        "CUDNN_HOME": None,
        "_get_cuda_arch_flags": lambda *_, **__: [],
        "_write_ninja_file": _stop,
    }
    try:
        with _patched(**patches) as load:
            load(name=name, sources=["empty.cpp"], build_directory=os.getcwd(), with_cuda=with_cuda)
    except _Written as written:
        [found] = written.args
    # The compilers' flags are shell text. The link's are not quoted, even where torch's path has a space.
    cxx, nvcc = (shlex.split(" ".join(found[kind] or [])) for kind in ("cflags", "cuda_cflags"))
    link = [word for word in found["ldflags"] if word != "-shared"]
    return tuple(map(_without_toolkit, (cxx, nvcc, link)))


def run_compilers(name: str, sources: list[str]) -> bool:
    """Have `load` call CXX for each source and then for the link, and say whether all succeeded."""
    outline.answer_unused_questions()
    write: Any = getattr(importlib.import_module(_CPP_EXTENSION), "_write_ninja_file", None)

    def write_without_flags(**arguments: Any) -> None:
        """CXX has them already, and ninja would stop at a `$` in torch's own path."""
        write(**arguments | {"cflags": [], "ldflags": []})

    with _patched(_write_ninja_file=write_without_flags, _import_module_from_library=lambda *_, **__: None) as load:
        try:
            load(name=name, sources=sources, build_directory=os.getcwd(), verbose=True, is_python_module=False)
        except (RuntimeError, OSError) as error:
            if not str(error).startswith("Error building extension"):  # else the compiler has already spoken
                traceback.print_exc()
            return False
    return True
