"""Reads one command line of uv's, and asks that uv further questions with the same options."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.base.system import children
from opbuild.base.system.children import Answer
from opbuild.packages import hooking

# The options that say where uv works, where packages come from, which environment it uses, and what a project needs.
PLACE = ("--directory", "--project", "--config-file", "--no-config", "--cache-dir", "--offline")
INDEX = (
    *("--index", "--default-index", "--index-url", "--extra-index-url", "--find-links", "--no-index", "--no-sources"),
    *("--index-strategy", "--keyring-provider", "--exclude-newer", "--prerelease", "--torch-backend"),
    *("--system-certs", "--native-tls", "--tls-ca-store", "--cert", "--allow-insecure-host"),
)
ENVIRONMENT = ("--python", "--system")
SELECTION = (
    *("--extra", "--all-extras", "--no-extra", "--dev", "--no-dev", "--only-dev", "--package", "--all-packages"),
    *("--group", "--no-group", "--only-group", "--all-groups", "--no-default-groups", "--no-install-package"),
)
PROJECT_COMMANDS = ("sync", "add", "remove", "run", "lock", "upgrade", "version", "export", "tree", "build")
OLDEST = (0, 10)
PIP_COMMANDS = ("pip install", "pip sync", "pip compile")
OURS = {"--cuda-arch": ("--cuda-arch", True), "--no-check": ("--no-check", False)}
_OPENS_THE_BLOCK = b"# /// script"  # in which a script declares its dependencies (PEP 723)
_LONG_NAMES = {
    "-U": "--upgrade",
    "-n": "--no-cache",
    "-q": "--quiet",
    "-h": "--help",
    "-m": "--module",
    "-s": "--script",
}
_LONG_NAMES |= {"--force-reinstall": "--reinstall"}


class Argument(NamedTuple):
    """One option with its value, or one positional argument, whose `name` is empty."""

    name: str  # the option's long name
    value: str | None

    @property
    def word(self) -> str:
        return "=".join(part for part in (self.name or None, self.value) if part is not None)


class UvCommand:
    """One run of uv. For `uv run`, `arguments` end where the program that it runs begins."""

    def __init__(self, program: str, words: Sequence[str], variables: Mapping[str, str], cwd: str) -> None:
        self.program, self.variables, self.cwd = program, hooking.without_run(variables), cwd
        self.name, self.arguments, self.program_words = "", list[Argument](), list[str]()
        self._meanings: dict[tuple[str, str], tuple[str, bool]] = {}
        remaining = iter(words)
        for argument in self.parse(remaining):
            if argument.name or argument.value is None:
                self.arguments.append(argument)
            elif self.name in ("", "pip"):
                self.name = f"{self.name} {argument.value}".strip()
                if not (self.is_served or self.name == "pip"):
                    break
            elif self.name == "run":
                self.program_words = [argument.value, *remaining]
            else:
                self.arguments.append(argument)

    @property
    def is_served(self) -> bool:
        """Return whether this subcommand builds for a project or an environment. The others' words are not read."""
        return self.name in (*PROJECT_COMMANDS, *PIP_COMMANDS)

    @property
    def why_too_old(self) -> str:
        """Return this uv's version if it lacks the commands and the records that opbuild relies on, or else ""."""
        said = children.run([self.program, "--version"], self.variables, cwd=Path(self.cwd)).output
        found = re.search(r"uv ([0-9]+)\.([0-9]+)\S*", said)
        return found[0] if found and (int(found[1]), int(found[2])) < OLDEST else ""

    def _meaning_of(self, spelling: str, subcommand: str) -> tuple[str, bool]:
        """Return an option's long name, and whether it takes a value. uv names such an option when it gets no value."""
        if (known := OURS.get(spelling) or self._meanings.get((subcommand, spelling))) is None:
            question = [self.program, *subcommand.split(), spelling, "--help"]
            said = children.run(question, self.variables | {"NO_COLOR": "1"}, cwd=Path(self.cwd))
            named = re.search(r"a value is required for '(--[\w-]+)", said.output) if said.problem else None
            known = (named[1], True) if named else (_LONG_NAMES.get(spelling, spelling), False)
        return self._meanings.setdefault((subcommand, spelling), known)

    def accepts(self, subcommand: str, word: str) -> bool:
        """Return whether another subcommand of this uv has the option in `word`."""
        return not children.run([self.program, subcommand, word, "--help"], self.variables, cwd=Path(self.cwd)).problem

    def parse(self, words: Iterator[str], subcommand: str = "") -> Iterator[Argument]:
        """Yield the arguments among these words, by the options of `subcommand` or else of this command."""
        for word in words:
            within = subcommand or self.name
            if word == "--":
                yield from (Argument("", rest) for rest in words)
            elif word.startswith("--"):
                spelling, has_value, value = word.partition("=")
                name, takes_a_value = self._meaning_of(spelling, within)
                yield Argument(name, value if has_value else next(words, None) if takes_a_value else None)
            elif word.startswith("-") and word != "-":
                for place, letter in enumerate(word[1:], 2):
                    name, takes_a_value = self._meaning_of(f"-{letter}", within)
                    if takes_a_value:
                        yield Argument(name, word[place:].removeprefix("=") or next(words, None))
                        break
                    yield Argument(name, None)
            else:
                yield Argument("", word)

    def has(self, *names: str) -> bool:
        return any(each.name in names for each in self.arguments)

    def values(self, *names: str) -> list[str]:
        return [each.value for each in self.arguments if each.name in names and each.value is not None]

    def options(self, names: Collection[str]) -> list[str]:
        """Return the words for those of the named options that the command has."""
        return [each.word for each in self.arguments if each.name in names]

    def words(self, more: Iterable[str] = (), without: Collection[str] = ()) -> list[str]:
        """Return the whole command for uv, which lacks opbuild's options, with `more` options added."""
        options = [each.word for each in self.arguments if each.name and each.name not in (*OURS, *without)]
        rest = self.program_words or self.values("")
        return [self.program, *self.name.split(), *options, *more, *(["--", *rest] if rest else [])]

    @property
    def selection(self) -> list[str]:
        """Return the options of `uv sync` that select what this command installs."""
        if self.name in ("add", "remove"):
            extras = (f"--extra={name}" for name in self.values("--optional") if self.name == "add")
            groups = ("--group",) if self.name == "add" else ()
            return [*self.options(("--package", "--no-install-package", *groups)), *extras]
        return self.options(SELECTION)

    def note_that_uv_has_moved(self) -> None:
        """Drop --directory, as `cwd` is that of the running uv, which has changed to that folder already."""
        self.arguments = [each for each in self.arguments if each.name != "--directory"]
        self.variables.pop("UV_WORKING_DIR", None)

    @property
    def other_folders(self) -> list[str]:
        """Return the folders that get the packages under --target or --prefix."""
        prefixes = (self.path(each).glob("lib*/python*/site-packages") for each in self.values("--prefix"))
        return list(
            map(str, [*map(self.path, self.values("--target")), *(each for found in prefixes for each in found)])
        )

    def path(self, given: str) -> Path:
        """Return the absolute form of a path in the command."""
        folder = (self.values("--directory") or [self.variables.get("UV_WORKING_DIR", "")])[-1]
        return Path(os.path.abspath(os.path.join(self.cwd, folder, given)))

    def ask(self, *words: str, variables: Mapping[str, str] | None = None) -> Answer:
        """Run another subcommand of this uv, in the same place, with its output captured."""
        given = {word.partition("=")[0] for word in words}
        command = [self.program, "--color=never", *self.options({*PLACE} - given), *words]
        return children.run(command, variables or self.variables, cwd=Path(self.cwd), timeout=float("inf"))

    @functools.cached_property
    def script(self) -> Path | None:
        """Return the script that the command concerns, if that script declares its own dependencies."""
        if self.name != "run":
            return next(map(self.path, self.values("--script")), None)
        script = self.path(self.program_words[0] if self.program_words else "")
        is_python = self.has("--script", "--gui-script") or script.suffix.lower() in (".py", ".pyw")
        lines = (
            script.read_bytes().splitlines() if is_python and script.is_file() and os.access(script, os.R_OK) else []
        )
        mentions = [line for line in lines if _OPENS_THE_BLOCK in line]
        return script if mentions[:1] == [_OPENS_THE_BLOCK] else None  # uv looks only at the first mention

    @property
    def lock(self) -> Path | None:
        """Return the lock file of the script or the project, if that file exists."""
        path = Path(f"{self.script}.lock") if self.script else self.project and self.project / "uv.lock"
        return path if path and path.exists() else None

    @property
    def keeps_its_cache(self) -> bool:
        is_set = self.variables.get("UV_NO_CACHE", "").lower() in ("1", "true", "t", "yes", "y", "on")
        return not (is_set or self.has("--no-cache"))

    @functools.cached_property
    def project(self) -> Path | None:
        """Return the root of the workspace, or None if the command concerns no project."""
        if self.name not in PROJECT_COMMANDS or self.has("--no-project") or self.script:
            return None
        answer = self.ask("workspace", "dir")
        return None if answer.problem else Path(answer.output.splitlines()[-1])

    def _python_of_the_script(self) -> Path | None:
        """Return the Python of the script's own environment. Until that exists, uv names a Python outside its cache."""
        answers = self.ask("python", "find", f"--script={self.script}"), self.ask("cache", "dir")
        python, cache = (self.path((answer.output.splitlines() or [""])[-1]) for answer in answers)
        return python if python.is_relative_to(cache) else None

    def find_python(self) -> Path | None:
        """Return the Python of the environment that the command installs into, if that environment exists."""
        active = self.variables.get("VIRTUAL_ENV") if self.has("--active") else None
        if self.script and active:
            return python if (python := self.path(active) / "bin/python").exists() else None
        if self.project:
            prefix = self.project / (active or self.variables.get("UV_PROJECT_ENVIRONMENT") or ".venv")
            return python if (python := prefix / "bin/python").exists() else None
        if self.script:
            return self._python_of_the_script()
        if self.name not in PIP_COMMANDS:
            return None
        variables = {name: value for name, value in self.variables.items() if name != "RUST_LOG"}
        said = self.ask("pip", "list", "--verbose", *self.options(ENVIRONMENT), variables=variables).output
        if not (found := re.search(r"Using Python ([0-9]+\.[0-9]+)\S* environment at: (.+)", said)):
            return None
        return self.path(found[2]) / f"bin/python{found[1]}"
