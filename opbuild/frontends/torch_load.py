"""Makes an OpSpec from the arguments of torch's `load`, and loads the op as torch's `load` would.

`build_directory` is made if need be. `keep_intermediates` is accepted, and concerns ROCm alone. Lists of flags are
split as torch's shell would split them, with nothing expanded.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opbuild.base.diagnostics.problems import Terms
from opbuild.base.system import host
from opbuild.errors import MissingFile, Unsupported, logger
from opbuild.frontends import specs
from opbuild.jit.loading.loader import load_op
from opbuild.jit.spec import LoadResult, OpRequest, OpSpec
from opbuild.toolchain import torch_build
from opbuild.toolchain.flags import flag_words

AnyPath = str | os.PathLike[str]
Flags = Sequence[str] | None
_TERMS = Terms(
    add_source="list them in `sources`",
    add_header_folder="add its folder to `extra_include_paths` or CPATH",
    add_definition="add its source, or add its library to `extra_ldflags`",
    enable_intrinsics="add their -m flag or -march=native to `extra_cflags`; for --portable, guard them with #ifdef",
    flags="`extra_cflags` and `extra_cuda_cflags`",
)


class Call(NamedTuple):
    """The arguments that `load` and `load_inline` share."""

    name: str
    extra_cflags: Flags
    extra_cuda_cflags: Flags
    extra_ldflags: Flags
    extra_include_paths: Sequence[AnyPath] | None
    build_directory: AnyPath | None
    verbose: bool
    with_cuda: bool | None
    is_python_module: bool


def with_torchs_semantics(spec: OpSpec, *, is_python_module: bool) -> OpSpec:
    """Return the spec adjusted to torch's `load`: its return value, its -gencode rule and its argument names."""
    return spec._replace(
        result=LoadResult.MODULE if is_python_module else LoadResult.LIBRARY,
        # Before 2.9, torch built for the op's -gencode flags and also for TORCH_CUDA_ARCH_LIST.
        own_gpus_replace_the_list=torch_build.probe().release >= (2, 9),
        terms=_TERMS,
    )


def _spec_of(call: Call, files: Sequence[AnyPath], texts: Mapping[str, Sequence[str]]) -> OpSpec:
    name, folder = call.name, os.path.abspath(call.build_directory) if call.build_directory else ""
    specs.require_valid_name(name)
    try:
        if folder:
            os.makedirs(folder, exist_ok=True)
    except OSError as error:
        needed, found = "a build_directory that exists or can be made", f"{folder}: {error.strerror}"
        raise MissingFile(f"cannot build {name}", needed, found, "name another, or leave it out") from None
    sources = specs.absolute_paths(name, files)
    cuda = specs.has_cuda(name, sources, _TERMS) or bool(call.with_cuda)
    if cuda and call.with_cuda is False:
        raise Unsupported(f"cannot build {name}", "no CUDA source with with_cuda=False", fix="leave with_cuda out")

    folders = specs.absolute_paths(name, call.extra_include_paths or [])
    if folder and texts:  # torch writes inline sources into the build directory, so they can include files from there
        folders = (Path(folder), *folders)
    cxx, link = (flag_words.as_a_shell_would(name, flags) for flags in (call.extra_cflags, call.extra_ldflags))
    nvcc = flag_words.as_a_shell_would(name, call.extra_cuda_cflags) if cuda else None
    if folder:  # torch would put the library in the build directory, so $ORIGIN must mean that directory
        link = [flag_words.Word(re.sub(r"\$ORIGIN\b|\$\{ORIGIN\}", lambda _: folder, word)) for word in link]
    inputs = specs.inputs_from(name, sources, folders, cxx=cxx, nvcc=nvcc, link=link, build_directory=folder)

    # torch adds no -gencode flag if any nvcc flag contains "arch", even -march. opbuild does add them, and says so.
    misleading = [flag for flag in nvcc or () if "arch" in flag]
    if misleading and not inputs.gpu_flags and misleading != ["-arch=native"]:
        note = f"it is built for the GPUs or the list, where {misleading[0]} makes torch name none"
        inputs = inputs._replace(notes=(note,))
    spec = specs.make(name, "load_inline" if texts else "load", lambda _: inputs, cuda=cuda)._replace(texts=texts)
    return with_torchs_semantics(spec, is_python_module=call.is_python_module)


def _link_into(folder: AnyPath, name: str, library: Path) -> None:
    """Make `<folder>/<name>.so` a symlink to the library, because callers expect torch to leave the library there."""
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


@host.forks_postponed()
def load(
    call: Call, files: Sequence[AnyPath], texts: Mapping[str, Sequence[str]] = {}, *, use_pch: bool = False
) -> Any:
    """Return the op's module, or its library's path. For `load_inline`, `texts` holds the lines of each file."""
    op = load_op(OpRequest(_spec_of(call, files, texts), verbose=call.verbose, precompiles=use_pch))
    if call.build_directory:
        _link_into(call.build_directory, call.name, op.info.path)
    if call.is_python_module:
        return op.handle
    import torch

    torch.ops.loaded_libraries.add(str(op.info.path))
    return str(op.info.path)
