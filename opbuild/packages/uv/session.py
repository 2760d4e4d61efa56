"""Runs one command of uv's. uv has no place at which to stop it, so what it has installed is checked afterwards.

A build that fails or is refused still fails uv's command, which then leaves the environment as it was.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.base.system import children, scratch
from opbuild.errors import OpBuildError, announce
from opbuild.packages import hooking, outcome
from opbuild.packages.channel import Channel, InstallRequest
from opbuild.packages.check import scanning
from opbuild.packages.environments import Installed, folders_of
from opbuild.packages.uv.command import ENVIRONMENT, INDEX, PIP_COMMANDS, PLACE, SELECTION, Argument, UvCommand

_INSTALL = ("sync", "add", "remove", "run", "version", "upgrade", "pip install", "pip sync")
_CHANGES_NOTHING = ("--dry-run", "--check", "--no-sync", "--isolated")
_FOR_ANOTHER_MACHINE = ("--python-platform", "--python-version")
_ELSEWHERE = ("--target", "--prefix", *_FOR_ANOTHER_MACHINE)
_NAME_FILES = (
    "--requirements",
    "--constraints",
    "--overrides",
    "--excludes",
    "--build-constraints",
    "--with-requirements",
)
_NAMES_THE_PROGRAM = ("--module", "--script", "--gui-script")
_NEED_A_LOCK = {"--locked": "UV_LOCKED", "--frozen": "UV_FROZEN"}
_FOR_A_SECOND_SYNC = (*PLACE, *INDEX, *ENVIRONMENT, "--active", "--no-cache", "--quiet", "--config-setting")


class _Stale(NamedTuple):
    """Describes an installed package that must be built again."""

    why: str
    archs: str  # the --cuda-arch that keeps its GPU code
    turn: int  # lower numbers are built first


class _Environment:
    """The packages of one environment at one moment. There is no Python if the environment does not exist.

    Under --target or --prefix, the packages are those in `other_folders`, and torch may be the environment's.
    """

    def __init__(self, python: Path | None, command: UvCommand) -> None:
        self.python, self.other_folders, own = python, command.other_folders, folders_of(python) if python else []
        self.torch = Installed.torch_in([*self.other_folders, *own]) if python else None
        folders = self.other_folders if command.has("--target", "--prefix") else own
        statuses = {path: path.stat() for folder in folders for path in Path(folder).glob("*.dist-info")}
        self.packages = {(path, status.st_ino, status.st_ctime_ns) for path, status in statuses.items()}

    def new_since(self, earlier: _Environment) -> list[str]:
        return sorted(scanning.name_in(path.name) for path, *_ in self.packages - earlier.packages)


def _sync_of_the_script(run: UvCommand) -> UvCommand:
    """Return the command that prepares the environment in which this `uv run` starts its script."""
    ignored = {*_NAMES_THE_PROGRAM, *SELECTION, "--isolated", *(() if run.lock else _NEED_A_LOCK)}
    options = run.options({each.name for each in run.arguments} - ignored)
    options = [word for word in options if run.accepts("sync", word)]
    keeps_others = [] if run.has("--exact", "--inexact", "--no-exact") else ["--inexact"]
    return UvCommand(run.program, ["sync", f"--script={run.script}", *keeps_others, *options], run.variables, run.cwd)


class Session:
    """One command of uv's. Its temporary folder is removed when `stack` closes."""

    def __init__(self, command: UvCommand, options: hooking.Options, stack: contextlib.ExitStack) -> None:
        self._command, self._options = command, options
        self._channel = Channel(stack.enter_context(scratch.private_folder()))
        self._relay = self._channel.keep_relaying(stack)
        self._variables = hooking.for_an_installer(self._channel.folder)
        self._pin: list[str] = []  # the options that keep the installed torch

    def _file_with(self, data: bytes) -> str:
        (path := self._channel.folder / f"{os.urandom(4).hex()}.txt").write_bytes(data)
        if self._command.name != "run":
            return str(path)
        os.set_inheritable(descriptor := os.open(path, os.O_RDONLY), True)  # this process becomes the last `uv run`
        return f"/proc/{os.getpid()}/fd/{descriptor}"

    def _copy_pipes(self) -> None:
        """Replace each pipe among the command's files by a copy, as the builds read those files too."""
        command = self._command
        for place, (name, value) in enumerate(command.arguments):
            if value and (name in _NAME_FILES or (not name and command.name == "pip sync")):
                if value in ("-", "/dev/stdin"):
                    command.arguments[place] = Argument(name, self._file_with(sys.stdin.buffer.read()))
                elif command.path(value).is_fifo():
                    command.arguments[place] = Argument(name, self._file_with(command.path(value).read_bytes()))

    def _keep_torch(self, torch: Installed) -> None:
        """Stop `uv pip install` from replacing torch for a mere dependency."""
        from opbuild.packages.uv import wanted

        command = self._command
        if wanted.by(command).is_another_torch_than(torch, command):
            return
        pin = torch.pin(is_elsewhere=command.has(*_ELSEWHERE))
        if torch.url.endswith(".whl") and command.has("--reinstall", "--upgrade") and not command.has(*_ELSEWHERE):
            pin = f"torch @ {torch.url}"  # an index may have another build under the same version
        # uv ignores UV_CONSTRAINT once the option is given.
        users = [] if command.has("--constraints") else command.variables.get("UV_CONSTRAINT", "").split()
        self._pin = [f"--constraints={path}" for path in (*users, self._file_with(pin.encode()))]

    def _why_torch_would_change(self, torch: Installed) -> list[OpBuildError]:
        words = self._command.words(
            [*self._pin, "--dry-run", "--color=never"], without=("--dry-run", "--color", "--quiet")
        )
        said = " ".join(children.run(words, self._variables, timeout=float("inf")).output.split())
        if "No solution found" not in said or f"torch=={torch}" not in said.replace("===", "=="):
            return []
        return [torch.would_be_replaced(said[said.find("Because") :])]

    def _run(self, words: Sequence[str], cuda_arch: Sequence[str]) -> int:
        self._channel.request = InstallRequest(typed_archs=cuda_arch, no_check=self._options.no_check)
        return children.run_in_foreground(words, self._variables)

    def _words(self, more: Sequence[str] = ()) -> list[str]:
        """Return the user's command. For `uv run`, it only prepares the environment."""
        done = ("--reinstall",) if more else ()  # a second run reinstalls only the packages in `more`
        if self._command.name != "run":
            return self._command.words([*self._pin, *more], without=done)
        words = self._command.words(more, without=(*_NAMES_THE_PROGRAM, *done))
        return [*words[: -len(self._command.program_words)], "/bin/true"]

    def _words_to_reinstall(self, names: Sequence[str]) -> list[str]:
        command, again = self._command, [f"--reinstall-package={name}" for name in names]
        if command.name in ("sync", "run", *PIP_COMMANDS):
            return self._words(again)
        return [
            command.program,
            "sync",
            "--frozen",
            "--inexact",
            *command.options(_FOR_A_SECOND_SYNC),
            *command.selection,
            *again,
        ]

    def _look(self, step: str, before: _Environment, now: _Environment) -> int:
        """Run a function of `afterwards` in the environment's own Python, which has the environment's torch."""
        facts = {"new": now.new_since(before), "has_new_torch": now.torch != before.torch}
        facts |= {"is_project": bool(self._command.project), "other_folders": now.other_folders}
        self._channel.request = InstallRequest(typed_archs=self._options.cuda_arch, no_check=self._options.no_check)
        command = hooking.call_in(str(now.python), "packages.uv.afterwards", step, json.dumps(facts))
        search_path = os.pathsep.join([self._variables["PYTHONPATH"], *now.other_folders])
        return children.run_in_foreground(command, self._variables | {"PYTHONPATH": search_path}, cwd="/")

    def _stale(self, before: _Environment, now: _Environment) -> dict[str, _Stale]:
        """Return the packages to build again."""
        (path := self._channel.folder / "stale.json").unlink(missing_ok=True)
        self._look("find_stale", before, now)
        found = json.loads(path.read_bytes()) if path.exists() else {}
        return {name: _Stale(*fields) for name, fields in found.items()}

    def _build_again(self, stale: Mapping[str, _Stale], now: _Environment) -> int:
        """Have uv build these packages again, which also mends its cache. Return uv's status."""
        batches: dict[tuple[int, str], list[str]] = {}
        for name, each in stale.items():
            batches.setdefault((each.turn, each.archs), []).append(name)
        for (_, archs), names in sorted(batches.items()):
            for name in names:
                self._relay().wheels.pop(name, None)
            cuda_arch = [archs] if archs else self._options.cuda_arch
            status = self._run(self._words_to_reinstall(names), cuda_arch)
            # uv reinstalls only what the command asks for.
            reached = names if status else _Environment(now.python, self._command).new_since(now)
            for name in names:
                is_left = "and this command does not install it; mend it with `opbuild doctor --installed --fix`"
                announce(f"{name} {stale[name].why}, {'so it is built again' if name in reached else is_left}")
            if status:
                return status
            # uv keeps the wheel of a source archive that has not changed, until its cache forgets the package.
            if cached := [name for name in names if name in reached and name not in self._relay().wheels]:
                self._command.ask("cache", "clean", "--force", *cached)
                if status := self._run(self._words_to_reinstall(cached), cuda_arch):
                    return status
        return 0

    def _finish(self, status: int, result: str, errors: Sequence[OpBuildError] = ()) -> int:
        report = self._relay()
        if status:
            report.restore_checkouts()
        for text in () if status else report.warnings:
            announce(text)
        outcome.show_errors([*report.errors(has_failed=bool(status)), *errors], result, has_failed=bool(status))
        return status

    def _refuse(self, stale: Mapping[str, _Stale], now: _Environment) -> int:
        """Finish the command, with an error for each package that a second build has left stale."""
        if not stale or self._options.no_check:
            return self._finish(0, "")
        fix = "name that torch in this command, or install it in the environment first"
        errors = [OpBuildError(f"{name} {stale[name].why}", f"torch {now.torch}", fix=fix) for name in stale]
        return self._finish(1, "it is installed, as uv cannot be stopped before that", errors)

    def run(self) -> int:
        """Run the command, and return its exit status. For `uv run`, stop short of starting its program."""
        command = self._command
        if command.name == "run" and command.script and command.keeps_its_cache:
            if not command.lock:  # `uv sync` refuses these variables then, but an older `uv run` does not
                self._variables |= dict.fromkeys(_NEED_A_LOCK.values(), "0")
            command = self._command = _sync_of_the_script(command)
        elif command.name == "run" and not (command.program_words and command.project):
            return 0
        self._copy_pipes()
        before = _Environment(command.find_python(), command)
        if command.name == "pip install" and before.torch and not command.has("--python-platform"):
            self._keep_torch(before.torch)
        if status := self._run(self._words(), self._options.cuda_arch):
            may_conflict = self._pin and status == 1 and not self._relay().errors(has_failed=True)
            return self._finish(
                status, "", self._why_torch_would_change(before.torch) if before.torch and may_conflict else ()
            )
        installs = command.name == "sync" if command.script else command.name in _INSTALL
        return self._look_afterwards(before) if installs and not command.has(*_CHANGES_NOTHING) else self._finish(0, "")

    def _look_afterwards(self, before: _Environment) -> int:
        """Build each stale package again, check what is new, and return the exit status."""
        command = self._command
        now = _Environment(before.python or command.find_python(), command)
        has_stamps = any((path / scanning.STAMP).exists() for path, *_ in now.packages)
        is_foreign = command.has(*_FOR_ANOTHER_MACHINE)  # its libraries cannot be tried here, so only stamps tell
        if not now.torch or not (has_stamps or (now.packages - before.packages and not is_foreign)):
            return self._finish(0, "")
        if stale := self._stale(before, now):
            if status := self._build_again(stale, now):
                result = f"{', '.join(stale)} may not load until this command succeeds"
                if not self._relay().errors(has_failed=True):
                    announce(result)
                return self._finish(status, result)
            now = _Environment(now.python, command)
        if is_foreign:
            return self._refuse(stale and self._stale(before, now), now)
        self._finish(0, "")
        return self._look("check", before, now) if now.packages - before.packages else 0
