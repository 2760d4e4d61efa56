"""Finds the torch that a user's own requirements name, for the time before uv has resolved them."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement

from opbuild.packages.environments import Installed
from opbuild.packages.project import canonical_name, declared_in, parse_toml
from opbuild.packages.uv.command import INDEX, Argument, UvCommand

_TORCH_AND_ITS_COMPANY = ("torch", "torchvision", "torchaudio", "numpy")  # these limit torch, or setup.py imports them
_DEEPEST_INCLUDE = 20
_IS_TORCH = re.compile(r"(?i)\s*torch(?![\w.-])")


class Wanted(NamedTuple):
    """Holds the user's requirements on torch and its usual company, with the options of uv's that find them."""

    requirements: list[Requirement]
    index_options: list[str]

    @property
    def torch(self) -> list[Requirement]:
        return [each for each in self.requirements if canonical_name(each.name) == "torch"]

    def is_another_torch_than(self, installed: Installed | None, command: UvCommand) -> bool:
        """Return whether the user asks for a torch that is not the installed one."""
        if not (self.torch and installed):
            return bool(self.torch)
        is_typed = command.name == "pip install" and any(_IS_TORCH.match(word) for word in command.values(""))
        renewed = command.values("--upgrade-package", "--reinstall-package")
        if (is_typed and command.has("--upgrade", "--reinstall")) or any(map(_IS_TORCH.match, renewed)):
            return True  # a bare `torch` in a file does not ask for a new one
        return any(
            each.url.partition("#")[0] != installed.url
            if each.url
            else not each.specifier.contains(installed.version, True)
            for each in self.torch
        )


def _requirement(text: str, command: UvCommand) -> Requirement | None:
    if wheel := re.fullmatch(r"(?:[^@]*/)?(\w+)-[^/]+\.whl(?:#\S*)?", text):
        text = f"{wheel[1]} @ {text if '://' in text else command.path(text).as_uri()}"
    try:
        requirement = Requirement(text)
    except InvalidRequirement:  # a folder, a URL, or a mistake that uv reports
        return None
    applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
    return requirement if applies and canonical_name(requirement.name) in _TORCH_AND_ITS_COMPANY else None


def _source_of_torch(declared: Mapping[Path, Mapping[str, Any]]) -> Iterator[Argument]:
    """Yield what stands for torch's entry in [tool.uv.sources]. A member's folder comes before its workspace's."""
    settings = {folder: each.get("tool", {}).get("uv", {}) for folder, each in declared.items()}
    indexes = [(folder, index) for folder in settings for index in settings[folder].get("index", ())]
    for folder in settings:
        sources = {canonical_name(name): each for name, each in settings[folder].get("sources", {}).items()}.get(
            "torch", []
        )
        for source in [sources] if isinstance(sources, dict) else sources:
            if "marker" in source and not Marker(source["marker"]).evaluate():
                continue
            for base, index in [each for each in indexes if each[1].get("name") == source.get("index", "")][:1]:
                url = index["url"] if "://" in index["url"] else (base / index["url"]).resolve().as_uri()
                yield Argument("--index", f"{index['name']}={url}")  # the name selects the index's credentials
            if url := source.get("url") or ("path" in source and (folder / source["path"]).as_uri()):
                yield Argument("", f"torch @ {url}")
            return


def _in_pyproject(folder: Path, workspace: Path | None) -> Iterator[Argument]:
    """Yield a project's dependencies. If they lack torch, yield the first extra or group that has it."""
    declared = declared_in(folder)
    project = declared.get("project", {})
    lists = [project.get("dependencies", []), *project.get("optional-dependencies", {}).values()]
    for requirements in (*lists, *declared.get("dependency-groups", {}).values()):
        texts = [each for each in requirements if isinstance(each, str)]
        if any(map(_IS_TORCH.match, texts)):
            yield from (Argument("", text) for text in texts)
            yield from _source_of_torch({each: declared_in(each) for each in (folder, workspace or folder)})
            return


def _in_script(path: Path) -> Iterator[Argument]:
    """Yield the dependencies that a script declares in its comment block (PEP 723)."""
    block = re.findall(r"(?m)^# /// script\n((?:#.*\n)*?)# ///$", path.read_text("utf-8-sig"))[0]
    declared = parse_toml(re.sub(r"(?m)^# ?", "", block))
    yield from (Argument("", text) for text in declared.get("dependencies", ()))
    yield from _source_of_torch({path.parent: declared})


def _in_file(path: Path, command: UvCommand, depth: int = 0) -> Iterator[Argument]:
    """Yield the requirements and the options in a requirements file, and in the files that it includes."""
    if path.name == "pyproject.toml":
        yield from _in_pyproject(path.parent, command.project)
        return
    if path == command.script:
        yield from _in_script(path)
        return
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    for line in re.sub(r"\\\r?\n", " ", text).splitlines():
        if not (line := re.sub(r"(?:^|\s)#.*", "", line).strip()).startswith("-"):
            yield Argument("", line.partition(" --")[0].strip())
            continue
        for name, value in command.parse(iter(shlex.split(line)), "pip install"):
            beside = path.parent / (value or "")
            if name == "--requirements" and depth < _DEEPEST_INCLUDE and beside.is_file():
                yield from _in_file(beside, command, depth + 1)
            elif name:
                is_relative_path = name in ("--find-links", "--constraints") and beside.exists()
                yield Argument(name, str(beside) if is_relative_path else value)


def _in_files(paths: Iterable[Path], command: UvCommand) -> list[Argument]:
    arguments: list[Argument] = []
    for path in filter(Path.is_file, dict.fromkeys(paths)):
        with contextlib.suppress(OSError, ValueError, LookupError, AttributeError, TypeError):  # uv reports the fault
            arguments += _in_file(path, command)
    return arguments


def _members(command: UvCommand, workspace: Path) -> Iterator[Path]:
    """Yield the folders of the workspace's projects, the nearest first."""
    yield from (command.path((command.values("--project") or ["."])[-1]), workspace)
    yield from map(Path, command.ask("workspace", "list", "--paths").output.splitlines())


def _arguments(command: UvCommand) -> list[Argument]:
    typed = [each for each in command.arguments if each.name or command.name == "pip install"]
    if command.project:
        declared = (_in_files([folder / "pyproject.toml"], command) for folder in _members(command, command.project))
        return typed + next(filter(None, declared), [])
    typed += [Argument("", text) for text in command.values("--with")]
    named = command.values("--requirements", "--with-requirements")
    named += command.values("") if command.name != "pip install" else []
    return typed + _in_files([*filter(None, [command.script]), *map(command.path, named)], command)


def by(command: UvCommand) -> Wanted:
    arguments = _arguments(command)
    requirements = (_requirement(value, command) for name, value in arguments if value and not name)
    options = [each.word for each in arguments if each.name in (*INDEX, "--constraints")]
    return Wanted(list(filter(None, requirements)), list(dict.fromkeys(options)))
