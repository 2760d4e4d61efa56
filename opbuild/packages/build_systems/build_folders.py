"""Keeps a build from using what CMake or Meson once remembered of another torch, toolkit or GPU.

A checkout may also hold its owner's own build folders. So a folder is only reset when this build is seen to use it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opbuild.base import settings
from opbuild.errors import OpBuildError
from opbuild.packages.build import PackageBuild
from opbuild.packages.build_systems import tool_folder

_CACHE = "CMakeCache.txt"
_MESONS_MEMORY, _MESONS_OPTIONS = "meson-private/coredata.dat", "meson-private/cmd_line.txt"
_KEPT = ".before-opbuild"  # ends the name of a file of settings that was set aside
_REMEMBERED_PROGRAM_OR_FOLDER = re.compile(r"(?m)^(?!SKBUILD)(?:\w+:FILEPATH|\w+_DIR:PATH)=(/[^;\n]*)$")
_LAUNCHER = re.compile(r"^(?:-D)?CMAKE_(?:C|CXX|CUDA)_COMPILER_LAUNCHER(?::\w+)?=(?=.)")
_NAMES_NO_BUILD_FOLDER = re.compile(r"-[EPN]|--?(?:install|version|help.*|find-package|preset.*)")


def containing(folder: Path) -> Path:
    """Return the top of the build folder in which a command runs."""
    tops = (each for each in (folder, *folder.parents) if (each / _CACHE).exists() or (each / "build.ninja").exists())
    return next(tops, folder)


def _text_in(folder: Path, *patterns: str) -> str:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return "\n".join(os.fsdecode(path.read_bytes()) for path in paths if os.path.isfile(path))


def _external_projects(folder: Path) -> list[Path]:
    """Return the configured folders below a build folder that its rules name, as those of ExternalProject do."""
    below = [cache.parent for cache in folder.glob(f"*/**/{_CACHE}")]
    rules = _text_in(folder, "build.ninja", "**/CMakeFiles/*.dir/build.make") if below else ""
    return [each for each in below if re.search(f'cd "?{re.escape(os.path.realpath(each))}"? && .*-configure', rules)]


def _value_of(option: str, words: Sequence[str]) -> str:
    """Return the last value of an option, which may be attached to the option or be the next word."""
    pairs = reversed([*itertools.pairwise((*words, ""))])
    return next((word.removeprefix(option) or after for word, after in pairs if word.startswith(option)), "")


class BuildFolders:
    """The build folders that one hook uses. `tools` is the hook's tool folder."""

    def __init__(self, build: PackageBuild, label: str, tools: Path) -> None:
        self._build, self._label, self._tools = build, label, tools
        self._started, self._is_watching = time.time(), False
        self._compilers = tool_folder.mesons_choice(settings.environment())
        self.used: list[Path] = []

    def _mark_of(self, folder: Path) -> Path | None:
        """Return the path of the file that says that a folder is configured for these tools, or None if unconfigured.

        The file lies among CMake's facts about the compilers, which CMake removes whenever it starts afresh.
        """
        parts = re.findall(r"(?m)^CMAKE_CACHE_(?:MAJOR|MINOR|PATCH)_VERSION:\w+=(.*)", _text_in(folder, _CACHE))
        version = ".".join(parts)
        facts = next(folder.glob(f"CMakeFiles/{version}*/CMakeSystem.cmake"), None) if version else None
        return facts and facts.with_name(f"opbuild-{self._tools.name}")

    def _is_for_other_tools(self, folder: Path) -> bool:
        """Return whether the folder was configured before this hook, and not for these tools."""
        if not (mark := self._mark_of(folder)):
            return (folder / _CACHE).is_file()
        is_new = mark.with_name("CMakeSystem.cmake").stat().st_mtime >= self._started
        return not (is_new or mark.exists())

    def _may_use_torch_or_cuda(self, folder: Path) -> bool:
        text = _text_in(folder, f"**/{_CACHE}", "build.ninja", "**/CMakeFiles/*.dir/flags.make")
        return bool(re.search("(?i)torch|cuda", text.replace(str(self._build.root), "")))

    def _set_aside(self, file: Path) -> None:
        """Rename a file of settings that opbuild has not made, as its owner may have chosen them by hand."""
        file.replace(kept := f"{file}{_KEPT}")
        self._build.channel.say(f"{self._label}: the options in {file.name} no longer apply; they are kept in {kept}")

    def _reset(self, folder: Path) -> None:
        """Remove the remembered settings and the objects. Downloads stay, and the object cache has the objects."""
        if (folder / _CACHE).is_file() and not any(folder.glob("CMakeFiles/*/opbuild-*")):
            self._set_aside(folder / _CACHE)
        if (options := _text_in(folder, _MESONS_OPTIONS)) and tool_folder.NATIVE_FILE not in options:
            self._set_aside(folder / _MESONS_OPTIONS)
        stale = [folder / name for name in (_CACHE, _MESONS_MEMORY, _MESONS_OPTIONS, ".ninja_log")]
        stale += [each / _CACHE for each in _external_projects(folder)]
        stamps = folder.glob("**/*-stamp/**/*-configure")  # without its stamp, an external project is configured again
        for path in (*stale, *stamps, *folder.glob("**/CMakeFiles/**/*.o")):
            path.unlink(missing_ok=True)

    def _before_cmake_configures(self, folder: Path) -> None:
        remembered = _REMEMBERED_PROGRAM_OR_FOLDER.findall(_text_in(folder, _CACHE))
        if self._is_for_other_tools(folder) or not all(map(os.path.exists, remembered)):
            self._build.channel.say(f"{self._label}: {folder} was configured with other tools, so it starts afresh")
            self._reset(folder)

    def _refuse_if_for_other_tools(self, folder: Path) -> None:
        if self._is_for_other_tools(folder) and self._may_use_torch_or_cuda(folder):
            self._reset(folder)
            needed = "a build folder that is configured for this torch and these GPUs"
            found, fix = f"{folder / _CACHE} from an earlier build; it is now removed", "run the command again"
            self._build.channel.fail(error := OpBuildError(f"cannot build {self._label}", needed, found, fix))
            raise OpBuildError(error.summary)

    def _before(self, arguments: list[Any], cwd: Path, variables: Mapping[str, str]) -> None:
        """Act on a command that is about to start. A change of `arguments` changes the command."""
        words = list(map(os.fsdecode, arguments))
        if not words or any(map(_NAMES_NO_BUILD_FOLDER.fullmatch, words[1:])):
            return
        names = [os.path.basename(word) for word in words[:3]]
        programs = {names[0], names[1 + (names[1] == "-m")]} if len(names) > 2 and "python" in names[0] else {names[0]}
        named = [cwd / word for word in words[1:] if not word.startswith("-")]
        if programs & {"meson", "meson.py", "mesonbuild.mesonmain"} and "setup" in words:
            # No variable names Meson's nvcc. These files come first, so that the project's own files win over them.
            of_script = dict(tool_folder.mesons_choice(variables).items() - self._compilers.items())
            files, place = tool_folder.native_files(self._tools, of_script), words.index("setup") + 1
            if not files:
                self._build.channel.say(f"{self._label} gets no mends and no cache, as {self._tools} is read-only")
            arguments[place:place] = [f"--native-file={file}" for file in files]
            for folder in (each for each in (*named, cwd) if each not in self.used):
                self.used.append(folder)
                if os.path.exists(folder / _MESONS_MEMORY):  # Meson would keep its compilers and its dependencies
                    self._reset(folder)
        elif programs & {"make", "gmake", "ninja"} or (programs & {"cmake", "cmake3"} and "--build" in words):
            self._refuse_if_for_other_tools(cwd / (_value_of("--build", words) or _value_of("-C", words)))
        elif programs & {"cmake", "cmake3"}:
            for place, word in enumerate(words):  # a launcher that the script names, such as ccache, goes behind ours
                arguments[place] = _LAUNCHER.sub(lambda start: f"{start[0]}{self._tools}/launch;", word)
            configured = (each for each in named if os.path.exists(each / _CACHE))
            folder = cwd / given if (given := _value_of("-B", words)) else next(configured, cwd)
            if folder not in self.used:
                self.used.append(folder)
                self._before_cmake_configures(folder)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_watching and event.startswith("subprocess."):
            _, words, cwd, given = arguments
            pairs = (settings.environment() if given is None else given).items()
            variables = {os.fsdecode(name): os.fsdecode(value) for name, value in pairs}
            self._before(words, Path(os.fsdecode(cwd or ".")).absolute(), variables)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """See each command that this process starts in the block, through Python's audit events."""
        for cache in self._build.root.glob(f"build/temp.*/{_CACHE}"):  # setuptools' folder, which a shell may configure
            self._before_cmake_configures(cache.parent)
        sys.addaudithook(self._audit)
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False

    def has_new_objects(self) -> bool:
        objects = (path for folder in self.used for path in folder.glob("**/CMakeFiles/*.dir/**/*.o"))
        return any(path.stat().st_mtime >= self._started for path in objects)

    def finish(self, output: str) -> None:
        """Mark the folders that CMake has configured. Raise if a shell script, which is not seen, used an old one."""
        named = map(Path, re.findall(r"(?m)^-- Build files have been written to: (.*)$", output))
        for folder in dict.fromkeys((*self.used, *named)):
            if mark := self._mark_of(folder):
                self._refuse_if_for_other_tools(folder)
                mark.touch()
