"""Offers torch.utils.cpp_extension's `load` and `load_inline`, on opbuild's planner and store.

They have torch's signatures and return values. Each call checks whether any file that the build read has changed, and
recompiles only the affected sources. Machines with different CPUs can share one cache. A setup.py can import
`BuildExtension`, `CppExtension` and `CUDAExtension` from here too.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from opbuild.base.system import host
from opbuild.errors import Unsupported
from opbuild.frontends import fallback, inline, specs, torch_load
from opbuild.frontends.torch_load import AnyPath as _Path
from opbuild.frontends.torch_load import Flags as _Flags
from opbuild.packages.integrations.site.opbuild_import_hook import ImportHook
from opbuild.toolchain import torch_build
from opbuild.toolchain.flags import flag_words

__all__ = ["install", "load", "load_inline"]
_FOR_SETUP_SCRIPTS = ("BuildExtension", "CppExtension", "CUDAExtension")  # not in __all__: they import torch

_FLAG_LISTS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
_for_good = contextlib.ExitStack()  # it is never closed, as `install` cannot be undone
_is_torchs_turn = contextvars.ContextVar("is_torchs_turn", default=False)


def _refuse(name: str, **arguments: object) -> None:
    for argument, value in arguments.items():
        if value:
            fix = "call torch's own function for this op"
            raise Unsupported(f"cannot build {name}: {argument} is not supported", fix=fix)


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
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags)
    call = torch_load.Call(name, *flags, extra_include_paths, build_directory, verbose, with_cuda, is_python_module)
    return torch_load.load(call, files)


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

    `functions` lists the functions to bind, or maps their names to docstrings. torch's headers come first, unless
    `no_implicit_headers` is set. `gil_not_used` declares the functions safe in free-threaded Python. `use_pch`
    precompiles the headers included at the top of the C++ source, and keeps them in the cache.
    """
    _refuse(name, with_sycl=with_sycl, sycl_sources=sycl_sources, extra_sycl_cflags=any(extra_sycl_cflags or ()))
    specs.require_valid_name(name)
    module = inline.bindings(name, functions, translate_errors=with_pytorch_error_handling, gil_not_used=gil_not_used)
    texts = inline.texts(name, cpp_sources, cuda_sources, module, implicit_headers=not no_implicit_headers)
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags)
    call = torch_load.Call(name, *flags, extra_include_paths, build_directory, verbose, with_cuda, is_python_module)
    with host.forks_postponed():
        from opbuild.cache.store import inline as inline_files  # `load` starts sooner without it

        return torch_load.load(call, inline_files.write(name, texts), texts, use_pch=use_pch)


def _standing_in(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `theirs` to call `ours` instead, unless the op is unsupported. The wrapper's `torchs_own` calls `theirs`."""
    import inspect

    signature, known = inspect.signature(theirs), inspect.signature(ours).parameters

    @functools.wraps(theirs)
    def torchs_own(*arguments: Any, **named: Any) -> Any:
        token = _is_torchs_turn.set(True)  # torch's `load` calls `_jit_compile`, which we have replaced too
        try:
            return theirs(*arguments, **named)
        finally:
            _is_torchs_turn.reset(token)

    @functools.wraps(theirs)
    def stand_in(*arguments: Any, **named: Any) -> Any:
        try:
            given = signature.bind(*arguments, **named).arguments
        except TypeError:
            given = {}  # let torch raise its own TypeError, whose text some callers inspect
        if not given or _is_torchs_turn.get():
            return torchs_own(*arguments, **named)
        name = given["name"]
        try:
            _refuse(name, **{argument: value for argument, value in given.items() if argument not in known})
            flags = (str(flag) for kind in _FLAG_LISTS for flag in given.get(kind) or ())
            _refuse(name, **{f"a shell's expansion of {flag}": flag_words.needs_a_shell(flag) for flag in flags})
            return ours(**{argument: value for argument, value in given.items() if argument in known})
        except Unsupported as refusal:
            fallback.announce_and_allow(name, "torch's own builder", refusal)
        return torchs_own(*arguments, **named)

    vars(stand_in)["torchs_own"] = torchs_own
    return stand_in


def _replace_in(module: ModuleType) -> None:
    from opbuild.packages.setup_py import patches

    patches.take_over(module, _for_good)
    for name, ours in (("load", load), ("load_inline", load_inline), ("_jit_compile", load)):
        if not hasattr(theirs := getattr(module, name), "torchs_own"):
            setattr(module, name, _standing_in(theirs, ours))
            vars(ours).setdefault("torchs_own", getattr(module, name).torchs_own)


def _replace_after_import(module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
    execute(module)
    _replace_in(module)


_finder = ImportHook({torch_build.CPP_EXTENSION: _replace_after_import})


def install() -> None:
    """From here on, torch.utils.cpp_extension's `load`, `load_inline` and `BuildExtension` go through opbuild.

    An op that opbuild cannot build is handed to torch, with one line that says why. Call `install` before any code runs
    `from ... import load`, which would keep torch's function. `install` does not import torch's cpp_extension, as that
    would start CUDA. Within a setup.py, it also begins the package's build, which chooses the CUDA toolkit.
    """
    from opbuild.packages.integrations.site.sitecustomize import is_in_a_setup_script

    if is_in_a_setup_script():
        from opbuild.packages.setup_py import patches

        patches.prepared_build()
    if torch_build.CPP_EXTENSION in sys.modules:
        _replace_in(sys.modules[torch_build.CPP_EXTENSION])
    elif _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def __getattr__(name: str) -> Any:
    """Return a stand-in for BuildExtension, CppExtension or CUDAExtension. torch is patched only once it is called."""
    if name not in _FOR_SETUP_SCRIPTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from opbuild.packages.setup_py import patches

    return globals().setdefault(name, patches.stand_in_for(name))
