"""torch.utils.cpp_extension's `load` and `load_inline`, on opbuild's planner and store.

They have torch's signatures and return values. Each call checks the files that the build read, one cache serves unlike
CPUs, and an edit recompiles only the sources that it touches.
"""

from __future__ import annotations

import contextvars
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from opbuild import host
from opbuild.compat import answers, definition, handing_over, inline, target, torch_edits
from opbuild.compat.after_import import AfterImport
from opbuild.errors import OpBuildError, Unsupported, logger
from opbuild.ops import flag_words
from opbuild.ops.definition import BuildInputs, OpDefinition, Result
from opbuild.probe import torch_build
from opbuild.problems import Terms
from opbuild.targets.cpu import CpuTarget

__all__ = ["install", "load", "load_inline"]

_Path = str | os.PathLike[str]
_Flags = Sequence[str] | None
_TERMS = Terms(
    add_source="list them in `sources`",
    add_header_folder="add its folder to `extra_include_paths` or CPATH",
    add_definition="add its source, or add its library to `extra_ldflags`",
    enable_intrinsics="add their -m flag or -march=native to `extra_cflags`; for --portable, guard them with #ifdef",
    flags="`extra_cflags` and `extra_cuda_cflags`",
)
_FLAG_LISTS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
_is_torchs_turn = contextvars.ContextVar("is_torchs_turn", default=False)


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
    function: str = "load"
    use_pch: bool = False

    def sources(self) -> Sequence[_Path]:
        return self.files

    def include_paths(self) -> Sequence[_Path]:
        return self.folders or []

    def cxx_args(self) -> list[flag_words.Word]:
        return self._words(self.cflags)

    def nvcc_args(self) -> list[flag_words.Word]:
        return self._words(self.cuda_cflags)

    def extra_ldflags(self) -> list[flag_words.Word]:
        """torch's library lies in the build directory, so that is what $ORIGIN means."""
        words = self._words(self.ldflags)
        if not self.build_directory:
            return words
        origin = os.path.abspath(self.build_directory)
        return [flag_words.Word(re.sub(r"\$ORIGIN\b|\$\{ORIGIN\}", lambda _: origin, word)) for word in words]

    def is_compatible(self, verbose: bool) -> bool:
        return True

    def deepspeed_src_path(self, path: str) -> str:
        return path

    def _words(self, given: Iterable[str] | None) -> list[flag_words.Word]:
        return flag_words.as_a_shell_would(self.name, given)


def _refuse(name: str, **arguments: object) -> None:
    for argument, value in arguments.items():
        if value:
            fix = "call torch's own function for this op"
            raise Unsupported(f"cannot build {name}: {argument} is not supported", fix=fix)


def _link_into(folder: _Path, name: str, library: Path) -> None:
    """Callers open the library where torch leaves it. Anything else of that name there is stale."""
    link = Path(folder, f"{name}.so")
    if os.path.realpath(link) == os.path.realpath(library):
        return
    temporary = link.with_name(f".{name}.{os.urandom(4).hex()}")
    try:
        temporary.symlink_to(library)
        try:
            temporary.replace(link)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        report = logger.warning if link.exists() else logger.info
        report("opbuild: %s is not the %s that was loaded, and cannot be made so: %s", link, name, error.strerror)


def _with_note(defined: OpDefinition, note: str) -> OpDefinition:
    def inputs_for(cpu_target: CpuTarget) -> BuildInputs:
        inputs = defined.inputs_for(cpu_target)
        return inputs._replace(notes=(*inputs.notes, note))

    return defined._replace(inputs_for=inputs_for)


def as_torch_would(defined: OpDefinition, *, is_python_module: bool) -> OpDefinition:
    """With what sets a call of `load` apart from a builder."""
    return defined._replace(
        result=Result.MODULE if is_python_module else Result.LIBRARY,
        own_gpus_replace_the_list=torch_build.probe().release >= (2, 9),  # before that, torch built both
        terms=_TERMS,
    )


@host.forks_postponed()
def _load(arguments: _Arguments, *, with_cuda: bool | None, is_python_module: bool, verbose: bool) -> Any:
    name, folder = arguments.name, arguments.build_directory
    if folder and not os.path.isdir(folder):
        raise OpBuildError(
            f"cannot build {name}", "a build_directory that exists", str(folder), "make it, or leave it out"
        )
    start = os.fspath(folder or "")  # torch runs the compilers there
    defined = definition.of_builder(
        arguments, _TERMS, cuda=bool(with_cuda), kind=arguments.function, start=start, deepspeeds_bf16=False
    )
    if with_cuda is False and defined.cuda:
        raise Unsupported(f"cannot build {name}", "no CUDA source with with_cuda=False", fix="leave with_cuda out")
    inputs = defined.inputs_for(target.current_target())
    misleading = [flag for flag in arguments.nvcc_args() if "arch" in flag]
    if defined.cuda and misleading and not inputs.gpu_options and misleading != ["-arch=native"]:
        defined = _with_note(
            defined, f"it is built for the GPUs or the list, where {misleading[0]} makes torch name none"
        )
    defined = as_torch_would(defined, is_python_module=is_python_module)
    database = Path(folder, "compile_commands.json") if folder and os.access(folder, os.W_OK) else None
    op = definition.load_op(defined, verbose=verbose, compile_commands=database, precompiles=arguments.use_pch)
    if folder:
        _link_into(folder, name, op.info.path)
    if is_python_module:
        return op.handle
    import torch

    torch.ops.loaded_libraries.add(str(op.info.path))
    return str(op.info.path)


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

    The op is kept in opbuild's cache, and `build_directory` gets a link to it and a compile_commands.json.
    `keep_intermediates` concerns ROCm alone. SYCL and `is_standalone` raise OpBuildError, as every failure does.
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
    `no_implicit_headers` is set. `gil_not_used` declares the functions safe in free-threaded Python. `use_pch`
    precompiles the headers with which the C++ source opens, and keeps them in the cache.
    """
    _refuse(name, with_sycl=with_sycl, sycl_sources=sycl_sources, extra_sycl_cflags=any(extra_sycl_cflags or ()))
    definition.require_valid_name(name)
    module = inline.bindings(name, functions, translate_errors=with_pytorch_error_handling, gil_not_used=gil_not_used)
    with host.forks_postponed():
        files = inline.sources(name, cpp_sources, cuda_sources, module, implicit_headers=not no_implicit_headers)
    # torch writes the sources into the build directory, so they can include the caller's own files from there.
    folders = [*([build_directory] if build_directory else []), *answers.listed(name, extra_include_paths or [])]
    arguments = _Arguments(
        name, files, extra_cflags, extra_cuda_cflags, extra_ldflags, folders, build_directory, "load_inline", use_pch
    )
    return _load(arguments, with_cuda=with_cuda, is_python_module=is_python_module, verbose=verbose)


def _standing_in(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """A function with torch's signature, which hands to torch what `ours` cannot build. That is its `torchs_own`."""
    import inspect

    signature, known = inspect.signature(theirs), inspect.signature(ours).parameters

    @functools.wraps(theirs)
    def torchs_own(*arguments: Any, **named: Any) -> Any:
        token = _is_torchs_turn.set(True)  # its `load` calls `_jit_compile`, which is ours too
        try:
            return theirs(*arguments, **named)
        finally:
            _is_torchs_turn.reset(token)

    @functools.wraps(theirs)
    def stand_in(*arguments: Any, **named: Any) -> Any:
        try:
            given = signature.bind(*arguments, **named).arguments
        except TypeError:
            given = {}  # callers tell torch's versions apart by the words of its own TypeError
        if not given or _is_torchs_turn.get():
            return torchs_own(*arguments, **named)
        name = given["name"]
        try:
            _refuse(name, **{argument: value for argument, value in given.items() if argument not in known})
            flags = (str(flag) for kind in _FLAG_LISTS for flag in given.get(kind) or ())
            _refuse(name, **{f"a shell's expansion of {flag}": flag_words.needs_a_shell(flag) for flag in flags})
            return ours(**{argument: value for argument, value in given.items() if argument in known})
        except Unsupported as refusal:
            handing_over.announce_and_allow(name, "torch's own builder", refusal)
        return torchs_own(*arguments, **named)

    vars(stand_in)["torchs_own"] = torchs_own
    return stand_in


def _replace_in(module: ModuleType) -> None:
    for name, ours in (("load", load), ("load_inline", load_inline), ("_jit_compile", load)):
        if not hasattr(theirs := getattr(module, name), "torchs_own"):
            setattr(module, name, _standing_in(theirs, ours))
            vars(ours).setdefault("torchs_own", getattr(module, name).torchs_own)


_finder = AfterImport([torch_edits.MODULE], _replace_in)


def install() -> None:
    """From here on, torch.utils.cpp_extension's `load`, `load_inline` and `_jit_compile` go through opbuild.

    What opbuild cannot build is handed to torch, with one line that says why. Call this before you import the code
    that uses them, since `from ... import load` keeps what it got. It does not import that module itself, which would
    start CUDA.
    """
    if torch_edits.MODULE in sys.modules:
        _replace_in(sys.modules[torch_edits.MODULE])
    elif _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
