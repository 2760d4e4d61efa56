"""torch.utils.cpp_extension's `load` and `load_inline`, on opbuild's planner and store.

They have torch's signatures and return values. Each call checks the files that the build read, one cache serves unlike
CPUs, and an edit recompiles only the sources that it touches.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from opbuild import host
from opbuild.compat import definition, inline, packages, target
from opbuild.compat.after_import import AfterImport
from opbuild.errors import OpBuildError
from opbuild.ops import flag_words
from opbuild.ops.definition import Result

__all__ = ["install", "load", "load_inline"]

_TORCHS = "torch.utils.cpp_extension"
_Path = str | os.PathLike[str]
_Flags = Sequence[str] | None


@dataclass
class _Arguments:
    """One call's arguments, with the methods of a builder, so that both go through the same code."""

    name: str
    files: Sequence[_Path]
    cflags: _Flags
    cuda_cflags: _Flags
    ldflags: _Flags
    folders: Sequence[_Path] | None
    build_directory: _Path | None

    def sources(self) -> Sequence[_Path]:
        return self.files

    def include_paths(self) -> Sequence[_Path]:
        return self.folders or []

    def cxx_args(self) -> list[flag_words.Word]:
        return self._words(self.cflags)

    def nvcc_args(self) -> list[flag_words.Word]:
        return self._words(self.cuda_cflags)

    def extra_ldflags(self) -> list[flag_words.Word]:
        return self._words(self.ldflags)

    def is_compatible(self, verbose: bool) -> bool:
        return True

    def deepspeed_src_path(self, path: str) -> str:
        return path

    def _words(self, given: Iterable[str] | None) -> list[flag_words.Word]:
        """torch runs the compilers in the build directory, so a relative path in a flag may start there."""
        words = flag_words.as_a_shell_would(self.name, given)
        return flag_words.starting_at(self.build_directory, words) if self.build_directory else words


def _refuse(name: str, **arguments: object) -> None:
    for argument, value in arguments.items():
        if value:
            fix = f"call torch's own function for this op; after install() it is {_TORCHS}.load.torchs_own"
            raise OpBuildError(f"cannot build {name}: {argument} is not supported", fix=fix)


@host.forks_postponed()
def _load(arguments: _Arguments, *, with_cuda: bool | None, is_python_module: bool, verbose: bool) -> Any:
    name, folder = arguments.name, arguments.build_directory
    if folder and not os.path.isdir(folder):
        raise OpBuildError(
            f"cannot build {name}", "a build_directory that exists", str(folder), "make it, or leave it out"
        )
    defined = definition.of_builder(arguments, cuda=bool(with_cuda), deepspeeds_bf16=False)
    if with_cuda is False and defined.cuda:
        raise OpBuildError(f"cannot build {name}", "no CUDA source with with_cuda=False", fix="leave with_cuda out")
    first_source = defined.inputs_for(target.current_target()).sources[0]
    result = Result.MODULE if is_python_module else Result.LIBRARY
    defined = defined._replace(result=result, package_store=packages.store_for(name, first_source))
    database = Path(folder, "compile_commands.json") if folder and os.access(folder, os.W_OK) else None
    op = definition.load_op(defined, verbose=verbose, compile_commands=database)
    if not is_python_module:
        import torch

        torch.ops.loaded_libraries.add(str(op.info.path))
        return str(op.info.path)
    # Some callers drop the result and import the module by its name. One that has that name already keeps it.
    known = sys.modules.get(name)
    if known is None or known is op.handle or getattr(known, "_built_by_opbuild", False):
        op.handle._built_by_opbuild = True
        sys.modules[name] = op.handle
    return op.handle


def load(
    name: str,
    sources: _Path | Sequence[_Path],
    extra_cflags: _Flags = None,
    extra_cuda_cflags: _Flags = None,
    extra_sycl_cflags: _Flags = None,
    extra_ldflags: _Flags = None,
    extra_include_paths: Sequence[_Path] | None = None,
    build_directory: _Path | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> Any:
    """Load the op made of these C++ and CUDA source files, building it first if no stored entry is current.

    Returns its module, or with `is_python_module=False` the path of its library, which is then open. Flags are split
    as a shell would split them, with nothing expanded. `verbose` shows a build's commands and warnings.

    The op is kept in opbuild's cache, and `build_directory` only gets a compile_commands.json. `keep_intermediates`
    concerns ROCm alone. SYCL and `is_standalone` raise OpBuildError, as every failure does.
    """
    _refuse(name, with_sycl=with_sycl, extra_sycl_cflags=any(extra_sycl_cflags or ()), is_standalone=is_standalone)
    files = [sources] if isinstance(sources, (str, os.PathLike)) else list(sources)
    _refuse(name, **{"a SYCL source": any(os.fspath(file).endswith(".sycl") for file in files)})
    arguments = _Arguments(
        name, files, extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths, build_directory
    )
    return _load(arguments, with_cuda=with_cuda, is_python_module=is_python_module, verbose=verbose)


def load_inline(
    name: str,
    cpp_sources: inline.Texts,
    cuda_sources: inline.Texts = None,
    sycl_sources: inline.Texts = None,
    functions: inline.Functions = None,
    extra_cflags: _Flags = None,
    extra_cuda_cflags: _Flags = None,
    extra_sycl_cflags: _Flags = None,
    extra_ldflags: _Flags = None,
    extra_include_paths: Sequence[_Path] | None = None,
    build_directory: _Path | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    gil_not_used: bool = False,
) -> Any:
    """As `load`, for sources that are given as strings.

    `functions` names those to bind, or maps each name to its docstring. torch's headers are included first, unless
    `no_implicit_headers` is set. `gil_not_used` declares the functions safe in free-threaded Python. `use_pch` only
    chooses how torch compiles, so it is accepted and changes nothing.
    """
    _refuse(name, with_sycl=with_sycl, sycl_sources=sycl_sources, extra_sycl_cflags=any(extra_sycl_cflags or ()))
    definition.require_valid_name(name)
    module = inline.bindings(name, functions, translate_errors=with_pytorch_error_handling, gil_not_used=gil_not_used)
    with host.forks_postponed():
        files = inline.sources(name, cpp_sources, cuda_sources, module, implicit_headers=not no_implicit_headers)
    # torch writes the sources into the build directory, so they can include the caller's own files from there.
    folders = [*([build_directory] if build_directory else []), *definition.listed(name, extra_include_paths or [])]
    arguments = _Arguments(name, files, extra_cflags, extra_cuda_cflags, extra_ldflags, folders, build_directory)
    return _load(arguments, with_cuda=with_cuda, is_python_module=is_python_module, verbose=verbose)


def _replace_in(module: ModuleType) -> None:
    for ours in (load, load_inline):
        if (theirs := getattr(module, ours.__name__)) is not ours:
            vars(ours)["torchs_own"] = theirs
            setattr(module, ours.__name__, ours)


_finder = AfterImport([_TORCHS], _replace_in)


def install() -> None:
    """From here on, torch.utils.cpp_extension's `load` and `load_inline` are these two.

    Call it before you import the code that uses them, since `from ... import load` keeps what it got. It does not
    import that module itself, which would start CUDA.
    """
    if _TORCHS in sys.modules:
        _replace_in(sys.modules[_TORCHS])
    elif _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
