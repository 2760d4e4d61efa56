"""Finds the folders that hold the torch which a command of uv's leaves in its environment, for one of its builds.

uv builds before it installs. So if the environment does not have that torch yet, uv links it into a private folder.
"""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opbuild.errors import OpBuildError
from opbuild.packages import project
from opbuild.packages.build import PackageBuild
from opbuild.packages.environments import Installed, folders_of
from opbuild.packages.uv import wanted
from opbuild.packages.uv.command import INDEX, UvCommand

# These variables would make uv refuse the private install, or do work that a build does not need.
_NOT_FOR_PRIVATE_INSTALLS = ("UV_LOCKED", "UV_NO_CACHE", "UV_COMPILE_BYTECODE", "UV_LINK_MODE", "UV_REQUIRE_HASHES")
_INDEX_VARIABLES = (
    *("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_INDEX_STRATEGY"),
    *("UV_CONFIG_FILE", "UV_NO_CONFIG", "UV_PROJECT"),
)
_BASE_PYTHON = f"--python={getattr(sys, '_base_executable', sys.executable)}"


class TorchSource:
    """The search for one build's torch. `venv` is the temporary environment that uv has made for the build, if any."""

    def __init__(self, build: PackageBuild, command: UvCommand, venv: Path | None) -> None:
        self._build, self._command, self._venv = build, command, venv
        self._variables = {
            name: each for name, each in command.variables.items() if name not in _NOT_FOR_PRIVATE_INSTALLS
        }
        # The venv lies in uv's cache, also in the temporary cache of --no-cache. Sharing that saves a second download.
        self._cache = [f"--cache-dir={venv.parents[1]}"] if venv and (venv.parents[1] / "CACHEDIR.TAG").exists() else []

    def _install(self, what: str, *words: str, **variables: str) -> str:
        answer = self._command.ask(*words, *self._cache, _BASE_PYTHON, variables=self._variables | variables)
        if answer.problem:
            found = [line.strip() for line in answer.output.splitlines() if line.strip()][-6:]
            raise OpBuildError(f"cannot fetch what the build of {self._build.label} requires", what, found)
        return answer.output

    def fetch(self, requirements: Sequence[str], folder: str = "") -> str:
        """Install these requirements into a folder, from the command's indexes, and return the folder."""
        folder = folder or tempfile.mkdtemp(prefix=project.FETCHED, dir=self._build.channel.folder)
        options = wanted.by(self._command).index_options
        self._install(", ".join(requirements), "pip", "install", f"--target={folder}", *options, *requirements)
        return folder

    def _say_that_it_comes_first(self, folders: Sequence[str]) -> None:
        self._build.channel.say(f"this command asks for torch {Installed.torch_in(folders)}, so the builds get that")

    def _locked(self, present: Installed | None) -> list[str] | None:
        """Return folders with the locked wheels, or None if the lock has no torch or the environment has its torch."""
        assert self._venv
        if present and self._command.has("--only-install-package"):
            return None
        prefix = self._venv / f"{project.FETCHED}locked"
        if not (prefix / "complete").exists():
            words = ["sync", "--frozen", "--no-build", *self._command.options({*INDEX} - {"--no-sources"})]
            if script := self._command.script:
                words += [f"--script={script}", "--active"]
            else:
                words += ["--no-install-workspace", *self._command.selection]
            place = {"VIRTUAL_ENV" if script else "UV_PROJECT_ENVIRONMENT": str(prefix)}
            while True:  # leave out each package that has no wheel, as uv names them
                plan = self._command.ask(
                    *words, *self._cache, _BASE_PYTHON, "--dry-run", variables=self._variables | place
                )
                unbuilt = re.search(r"Distribution `([\w.-]+)", plan.output) if plan.problem else None
                if not unbuilt or (option := f"--no-install-package={unbuilt[1]}") in words:
                    break
                words.append(option)
            torch = re.search(r"(?m)^ \+ torch(?:==| @ )(\S+)", plan.output)
            if not plan.problem and (not torch or (present and torch[1] in present)):
                return None
            self._install("the locked torch", *words, **place)
            (prefix / "complete").touch()
        return folders_of(prefix / "bin/python")

    def _named(self, present: Installed | None) -> list[str] | None:
        """Return a folder with the torch that the user names, or None if there is none or the environment has it."""
        assert self._venv
        asked = wanted.by(self._command)
        if not asked.is_another_torch_than(present, self._command):
            return None
        if not (folder := self._venv / f"{project.FETCHED}named").exists():
            self.fetch(list(map(str, asked.requirements)), str(folder))
        return [str(folder)]

    def folders(self, *, makes_a_wheel: bool) -> list[str]:
        """Return the folders of packages that the build should see, or [] if the user has no torch and names none."""
        python = self._command.find_python()
        own = folders_of(python) if python else []
        present = Installed.torch_in(own)
        if present and not makes_a_wheel:  # only metadata is wanted, and uv may not have chosen a torch yet
            return own
        is_locked = (lock := self._command.lock) and 'name = "torch"' in lock.read_text("utf-8")
        if not (private := self._locked(present) if is_locked else self._named(present)):
            return own if present else []
        if makes_a_wheel:
            self._say_that_it_comes_first(private)
        return private if present else [*private, *own]

    @property
    def origin(self) -> dict[str, Any]:
        """Return how to ask uv for this package again, from the same place. See Stamp.origin."""
        command = self._command
        if command.project:
            return {"project": str(command.project), "options": command.selection}
        options = [word for word in wanted.by(command).index_options if not word.startswith("--constraints")]
        variables = {name: project.without_secrets(command.variables.get(name, "")) for name in _INDEX_VARIABLES}
        options += command.options(("--config-file", "--no-config", "--project"))
        return {
            "cwd": str(command.path(".")),
            "options": list(map(project.without_secrets, options)),
            "variables": variables,
        }
