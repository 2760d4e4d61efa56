"""Finds, among pip's arguments, our one option and the few of pip's that concern us. pip still gets all of its own."""

from __future__ import annotations

import argparse
import re
import shlex
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from opbuild import settings
from opbuild.errors import OpBuildError

COMMANDS = ("install", "wheel")
_CUDA_ARCH = "--cuda-arch"
# These say where packages come from, so they count for build requirements too.
_INDEX_OPTIONS = (
    *(("--index-url", "-i"), ("--extra-index-url",), ("--find-links", "-f"), ("--trusted-host",), ("--proxy",)),
    *(("--cert",), ("--client-cert",), ("--cache-dir",), ("--timeout",), ("--retries",)),
)
_INDEX_SWITCHES = ("--no-index", "--no-cache-dir", "--offline")
_OTHER_OPTIONS = (
    *(("--target", "-t"), ("--prefix",), ("--root",), ("--wheel-dir", "-w"), ("--python",), ("--only-binary",)),
    *(("--requirement", "-r"), ("--build-constraint",)),
)
_DEEPEST_FILE = 20


class Arguments(NamedTuple):
    """One command line."""

    command: str
    words: tuple[str, ...]  # pip's, less the command
    cuda_archs: str  # as typed; empty if the option is not given
    index_options: tuple[str, ...]
    destination: Path | None  # the folder for wheels, or for packages that do not go into this environment
    forbids_sources: bool


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        for names in (*_INDEX_OPTIONS, *_OTHER_OPTIONS):
            self.add_argument(*names, dest=names[0], action="append", default=[])
        for name in _INDEX_SWITCHES:
            self.add_argument(name, dest=name, action="store_true")

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _options_in(words: Sequence[str]) -> dict[str, list[str]]:
    try:
        return vars(_Parser().parse_known_args(words)[0])
    except ValueError:  # pip is about to say what is wrong with them
        return vars(_Parser().parse_args([]))


def _index_options(words: Sequence[str], folder: Path, depth: int = 0) -> Iterator[str]:
    """Yield those among the words, and those in the files of requirements that they name."""
    given = _options_in(words)
    yield from (name for name in _INDEX_SWITCHES if given[name])
    yield from (f"--constraint={path}" for path in given["--build-constraint"])
    for name, *_ in _INDEX_OPTIONS:
        for value in given[name]:
            is_beside = name == "--find-links" and (folder / value).exists()
            yield f"{name}={folder / value if is_beside else value}"
    for path in (folder / name for name in given["--requirement"] if depth < _DEEPEST_FILE):
        text = path.read_text("utf-8-sig", "replace").replace("\\\n", "") if path.is_file() else ""
        text = re.sub(r"\$\{(\w+)\}", lambda variable: settings.text(variable[1]) or variable[0], text)
        for line in re.findall(r"(?m)^[ \t]*(-[^e].*?)(?:\s+#.*)?$", text):
            try:
                yield from _index_options(shlex.split(line), path.parent, depth + 1)
            except ValueError:  # as above
                continue


def _destination(command: str, given: dict[str, list[str]]) -> Path | None:
    def folder(option: str) -> Path | None:
        variable = "PIP_" + option.strip("-").replace("-", "_").upper()
        return settings.as_path(given[option][-1]) if given[option] else settings.path(variable)

    if command == "wheel":
        return folder("--wheel-dir") or settings.as_path(".")
    target, prefix, root = map(folder, ("--target", "--prefix", "--root"))
    if target or not (prefix or root):
        return target
    packages = sysconfig.get_path("platlib", vars={"platbase": str(prefix)} if prefix else None)
    return Path(f"{root or ''}{packages}")


def parse(typed: Sequence[str]) -> Arguments:
    words, lists, remaining = [], [], iter(typed)
    for word in remaining:
        if word.partition("=")[0] == _CUDA_ARCH:
            lists.append(next(remaining, "") if word == _CUDA_ARCH else word.partition("=")[2])
        else:
            words.append(word)
    if not all(text.strip(" ,;") for text in lists):
        raise OpBuildError(f"{_CUDA_ARCH} is empty", fix="give it a list such as 9.0, or native; or leave it out")
    if (command := next((word for word in words if not word.startswith("-")), "")) not in COMMANDS:
        fix = "for example: opbuild pip install torch-scatter. For anything else, run pip itself"
        raise OpBuildError("pip needs a command", " or ".join(COMMANDS), shlex.join(words), fix)
    words.remove(command)
    given = _options_in(words)
    if given["--python"]:
        fix = "install opbuild beside that Python's torch, and run `THAT_PYTHON -m opbuild pip`"
        raise OpBuildError("--python is not supported", fix=fix)
    index_options = tuple(_index_options(words, settings.as_path(".")))
    forbids_sources = bool(given["--only-binary"] or settings.text("PIP_ONLY_BINARY"))
    return Arguments(
        command, tuple(words), " ".join(lists), index_options, _destination(command, given), forbids_sources
    )
