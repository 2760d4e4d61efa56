"""A build's commands with real paths: as they ran, for a log, and as clangd wants them."""

from __future__ import annotations

import json
import os
import re
import shlex
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from opbuild.compile import workspace
from opbuild.compile.plan import Plan
from opbuild.compile.workspace import Workspace
from opbuild.probe import diagnose, torch_build

_COMMAND = re.compile(r"(?:\[[0-9]+/[0-9]+\] )?(bin/opbuild-\S+ .*)")
_NOISE = re.compile(r"FAILED: |ninja: |Using envvar MAX_JOBS|Emitting ninja|Building extension|Loading extension")
# What only serves opbuild's own records, with the number of words that follow each.
_BOOKKEEPING = {"-MD": 0, "-MMD": 0, "-MF": 1, "-Wl,-t,-t": 0, f">{workspace.LINKED}": 0}
_BOOKKEEPING |= {"--generate-dependencies-with-compile": 0, "--dependency-output": 1}


def _pasteable(layout: Workspace, words: list[str]) -> Iterator[str]:
    """The same command with the real compiler, the real sources and the real folders."""
    plan, folder, remaining = layout.plan, layout.folder, iter(words)
    host = [*plan.command, *(plan.isolation_flags if plan.definition.links_torch else ())]
    sources = {f"{folder}/{unit}": str(source) for unit, source in zip(layout.units, plan.sources, strict=True)}
    for word in remaining:
        option, path = (word[:2], word[2:]) if word.startswith(("-I", "-L")) else ("", word)
        if word in _BOOKKEEPING:
            for _ in range(_BOOKKEEPING[word]):
                next(remaining)
        elif word == "bin/opbuild-c++":
            yield from host
        elif word == "bin/opbuild-nvcc" and plan.toolkit:
            yield plan.toolkit.nvcc
        elif word == f"{folder}/bin/opbuild-c++":  # nvcc takes one word, and a launcher comes before its compiler
            yield [part for part in plan.command if not part.startswith("-")][-1]
        elif path == "cuda/lib64" and plan.toolkit:
            yield from (f"-L{each}" for each in plan.toolkit.library_dirs)
        elif re.fullmatch(r"(?:dir|system)[0-9]+", path):
            yield option + os.readlink(folder / path)
        elif (library := folder / "cuda" / "lib64" / f"lib{word[2:]}.so").is_symlink() and word.startswith("-l"):
            yield os.readlink(library)  # NVIDIA's wheels have only libx.so.N, which -lx does not find
        else:
            yield sources.get(word, word)


def transcript(layout: Workspace, printed: str, reused: Collection[str]) -> str:
    """What ninja printed, with each command as it could be pasted into a shell, in any one folder."""
    lines, last_command = [], None
    for line in printed.splitlines():
        if not (command := _COMMAND.fullmatch(line)):
            lines += [layout.real_paths(line)] if line.strip() and not _NOISE.match(line) else []
        elif command[1] != last_command:  # ninja repeats one that fails
            words, last_command = shlex.split(command[1]), command[1]
            is_reused = any(f"{layout.folder}/{unit}" in words for unit in reused)
            lines.append(
                shlex.join(_pasteable(layout, words)) + ("  # reused from an earlier build" if is_reused else "")
            )
    return "".join(f"{line}\n" for line in lines)


def _for_clangd(plan: Plan, source: Path) -> list[str]:
    """The host compiler's flags even for a .cu file, as clangd does not take nvcc's."""
    words = [*plan.command, *(f"-I{folder}" for folder in plan.inputs.include_dirs)]
    system = workspace.cuda_header_folders(plan, plan.toolkit) if plan.toolkit else []
    if plan.definition.links_torch:
        torch = torch_build.probe()
        words += [
            f"-DTORCH_EXTENSION_NAME={plan.op}",
            "-DTORCH_API_INCLUDE_EXTENSION_H",
            f"-std=c++{torch.cxx_standard}",
        ]
        system += [f"{torch.folder}/include", f"{torch.folder}/include/torch/csrc/api/include"]
        system.append(sysconfig.get_path("include", scheme="posix_prefix"))
    words += [word for folder in system for word in ("-isystem", folder)]
    if workspace.is_cuda(source):
        words += ["-xcuda", *(flag for flag in plan.nvcc_flags if flag.startswith(("-D", "-U")))]
    return [*words, "-fPIC", *plan.cxx_flags, "-c", str(source)]


def write_database(plans: Iterable[Plan], path: Path) -> None:
    """A compile_commands.json. It needs only a plan, so it is there even when the sources do not compile."""
    commands: dict[Path, object] = {}
    for plan in plans:
        for source in plan.sources:
            entry = {"directory": str(source.parent), "file": str(source), "arguments": _for_clangd(plan, source)}
            commands.setdefault(source, entry)
    try:
        path.write_text(json.dumps(list(commands.values()), indent=1) + "\n")
    except OSError as error:
        raise diagnose.of_os_error(error, path.parent).error(f"cannot write {path}") from None
