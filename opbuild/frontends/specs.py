"""Makes the spec of a user's op from its sources and flags, for every front end."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from opbuild.base import settings
from opbuild.base.diagnostics.problems import Terms
from opbuild.base.system import host
from opbuild.base.targets import cpu
from opbuild.base.targets.cpu import CpuTarget
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.cache.store.layout import HOME
from opbuild.errors import OpBuildError, Unsupported
from opbuild.frontends import torch_edits
from opbuild.jit.loading import requirements
from opbuild.jit.spec import OpSpec
from opbuild.toolchain import torch_build
from opbuild.toolchain.flags import flag_words, resolving
from opbuild.toolchain.flags.flag_words import Word

_OTHER_LANGUAGES = (".s", ".S", ".sx", ".hip", ".m", ".mm", ".f", ".f90", ".F90", ".i", ".ii")


def require_valid_name(name: object) -> None:
    host.require_supported()
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
        fix = "set a builder's NAME, or pass such a name"
        raise Unsupported("the op has no valid name", "a name of letters, digits and underscores", repr(name), fix)


def absolute_paths(op: str, paths: Any, locate: Callable[[str], str] = str) -> tuple[Path, ...]:
    if isinstance(paths, (str, os.PathLike)):
        raise Unsupported(f"cannot build {op}", "a list of paths", repr(paths), "put it in a list")
    return tuple(Path(os.path.abspath(locate(os.fspath(path)))) for path in paths if path)


def has_cuda(op: str, sources: Sequence[Path], terms: Terms) -> bool:
    """Return whether any source is CUDA. Raise if there are no sources, or if a source is in another language."""
    if not sources:
        raise OpBuildError(f"cannot build {op}", "at least one source file", fix=terms.add_source)
    for source in sources:
        if source.suffix in _OTHER_LANGUAGES:
            summary = f"cannot build {op}: a {source.suffix} source is not supported"
            raise Unsupported(summary, "C++ or CUDA", str(source))
    return any(source.suffix in (".cu", ".cuh") for source in sources)


def inputs_from(
    op: str,
    sources: tuple[Path, ...],
    folders: Iterable[Path],
    *,
    cxx: list[Word],
    nvcc: list[Word] | None,
    link: list[Word],
    build_directory: str = "",
) -> BuildInputs:
    """Parse an op's flags into BuildInputs. `nvcc` is None for a CPU op. Paths may be relative to `build_directory`."""
    edits = torch_edits.Edits() if nvcc is None else torch_edits.find()
    given = [cxx, [*flag_words.as_a_shell_would(op, edits.added_flags), *(nvcc or ())], link]
    expanded = [flag_words.with_response_files(op, words, build_directory) for words in given]
    cxx_words, nvcc_words, link_words = (
        flag_words.starting_at(build_directory, words) if build_directory else words for words in expanded
    )
    for_cxx, for_nvcc = resolving.resolve_cxx(op, cxx_words), resolving.resolve_nvcc(op, nvcc_words)
    for_link = resolving.resolve_link(op, link_words)
    openmp = (flag for flag in for_cxx.flags if flag.startswith("-fopenmp") and flag not in for_link)
    return BuildInputs(
        sources=sources,
        include_paths=tuple(dict.fromkeys(folders)),
        cxx_flags=for_cxx.flags,
        nvcc_flags=for_nvcc.flags,
        link_flags=(*for_link, *openmp),
        cpu_flags=for_cxx.cpu_flags,
        nvcc_cpu_flags=for_nvcc.cpu_flags,
        has_simd_macro=any(flag.startswith("-D") for flag in for_cxx.cpu_flags),
        gpu_flags=for_nvcc.gpu_flags,
        nvcc_host=for_nvcc.host,
        oldest_standard=torch_build.probe().cxx_standard,
        torch_flags_removed=edits.removed_flags,
        cuda_home=edits.cuda_home,
        build_directory=build_directory,
        flags_as_given=() if expanded == given else tuple(map(tuple, given)),
    )


def _with_torchs_variables(inputs: BuildInputs) -> BuildInputs:
    """Add the folders named by CUDNN_HOME, CUDNN_PATH and CUDA_INC_PATH, as torch's `load` does for a CUDA op."""
    cudnn, more_headers = settings.path("CUDNN_HOME") or settings.path("CUDNN_PATH"), settings.path("CUDA_INC_PATH")
    folders = (more_headers, cudnn and cudnn / "include")
    headers = [str(folder) for folder in folders if folder and str(folder) != "/usr/include"]
    libraries = [str(cudnn / name) for name in ("lib64", "lib") if (cudnn / name).is_dir()] if cudnn else []
    return inputs._replace(
        site_include_dirs=(*inputs.site_include_dirs, *headers),
        site_library_dirs=(*inputs.site_library_dirs, *libraries),
    )


def _asked_target(inputs: BuildInputs, features: tuple[str, ...], best: CpuTarget) -> CpuTarget | None:
    """Return the CPU target that the op's flags ask for, or None for a portable level from the builder's cpu_arch()."""
    asked = cpu.as_asked(best.machine, inputs.cpu_flags, inputs.nvcc_cpu_flags, features)
    if not asked.is_native:
        return None if inputs.follows else asked
    asked = asked._replace(trial=best.trial)
    if "simd_width" in inputs.follows:  # the macro lets the op's code use every instruction of the best level
        return asked._replace(simd_macro=best.simd_macro, features=best.features)
    return asked


def _folders_of(package: object) -> list[Path]:
    """Return a package's folders. A namespace package may have several, and a plain module has none."""
    if not issubclass(type(package), ModuleType):
        return []
    paths = object.__getattribute__(package, "__dict__").get("__path__")  # getattr would execute a lazy module
    return [Path(os.path.abspath(path)) for path in paths or () if isinstance(path, str)]


def _package_store(op: str, source: Path, module_name: str = "") -> Path | None:
    """Return the `prebuilt` folder of an imported top-level package that ships the op, or None.

    Prefer the package of the builder's module, then the package that holds the source. Only imported packages count,
    because their code is trusted already, whereas anyone may own a folder above the source.
    """
    top_level = [module for name, module in sys.modules.copy().items() if "." not in name]
    folders = [folder for module in top_level for folder in _folders_of(module)]
    holders = [folder for folder in folders if str(source).startswith(f"{folder}/")]
    for folder in (*_folders_of(sys.modules.get(module_name.partition(".")[0])), *holders, *folders):
        if os.path.isdir(f"{folder}/prebuilt/{HOME}/ops/{op}"):
            return folder / "prebuilt"
    return None


def make(
    name: str, kind: str, inputs_at: Callable[[CpuTarget], BuildInputs], *, cuda: bool, module: str = ""
) -> OpSpec:
    """Return an op's spec. `inputs_at` gives the inputs for a portable level; `module` names the builder's module."""
    best = requirements.best_level()
    levels = {level.name: inputs_at(level) for level in (*cpu.levels_for(best.machine), cpu.generic(best.machine))}
    if cuda:
        levels = {level: _with_torchs_variables(inputs) for level, inputs in levels.items()}
    inputs = levels[best.name]
    features = resolving.features_turned_on((*inputs.cxx_flags, *resolving.for_host_compiler(inputs.nvcc_flags)))
    return OpSpec(
        name,
        kind,
        inputs,
        levels if len(set(levels.values())) > 1 else {},
        tuned=any((inputs.follows, inputs.cpu_flags, inputs.nvcc_cpu_flags, features)),
        asked_target=_asked_target(inputs, features, best),
        cuda=cuda,
        package_store=_package_store(name, inputs.sources[0], module),
    )
