"""Writes the compile_commands.json that clangd reads."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from opbuild.base.diagnostics import diagnose
from opbuild.cache.objects.command import Command
from opbuild.jit.building.commands import GCC_ONLY_FLAGS, Commands
from opbuild.toolchain.flags.options import Trait, having


def _as_clang_takes_it(commands: Commands, unit: Command) -> list[str]:
    """Return the unit's command without flags that clang rejects. For CUDA, keep only the preprocessor's flags."""
    # The symlinks and the stand-in file exist only in the build folder.
    real = commands.links | {f"-I{name}": f"-I{folder}" for name, folder in commands.links.items()}
    real |= {unit.input: str(unit.source)}
    command = [real.get(word, word) for word in unit.words]
    if not unit.is_cuda:
        return [word for word in command if word not in GCC_ONLY_FLAGS]
    kept = []
    words = iter(command)
    for word in words:
        if word in having(Trait.RESPELT | Trait.FOLDER) or word == "-include":
            kept += [word, next(words)]
        elif word.startswith(("-I", "-D", "-U", "-std=")):
            kept.append(word)
    return ["clang++", *kept, "-x", "cuda", "-c", str(unit.source)]


def write_database(builds: Iterable[Commands], path: Path) -> None:
    """Write compile_commands.json, with each source's first command. This works even if the sources do not compile."""
    entries: dict[Path, object] = {}
    for commands in builds:
        for unit in commands.units:
            if unit.source.is_absolute():  # a relative source is generated in the build folder
                arguments = _as_clang_takes_it(commands, unit)
                entry = {"directory": str(unit.source.parent), "file": str(unit.source), "arguments": arguments}
                entries.setdefault(unit.source, entry)
    try:
        path.write_text(json.dumps(list(entries.values()), indent=1) + "\n")
    except OSError as error:
        raise diagnose.from_os_error(error, path.parent).error(f"cannot write {path}") from None
