"""Mends each compile that CMake or Meson starts, and sends its launcher on to a server of the object cache.

The dispatcher is a thread of the backend's process, where the package's build lives. A server is a child process, which
starts with the first compile. So a hook that compiles nothing starts no process.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import shlex
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.system import children, scratch, tools
from opbuild.base.targets import gpu
from opbuild.cache.deps.inputs import Words
from opbuild.cache.objects import launcher, server, service
from opbuild.cache.objects.command import CommandResult
from opbuild.cache.objects.progress import Progress
from opbuild.cache.objects.scheduler import job_count
from opbuild.cache.objects.workspace import CheckoutUse, Workspace
from opbuild.cache.store import places
from opbuild.errors import OpBuildError
from opbuild.packages.build import PackageBuild
from opbuild.packages.build_systems import build_folders, tool_folder
from opbuild.packages.setup_py import steps
from opbuild.packages.setup_py.mending import Mender
from opbuild.toolchain import identity, mends, torch_build
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.cuda.toolkit import Toolkit
from opbuild.toolchain.flags import flag_paths, flag_words, options
from opbuild.toolchain.flags.options import Trait

_READY, _STOP = "scratch/ready", "scratch/stop"  # files in a server's folder
_POLL_INTERVAL = 0.005  # seconds


@dataclass(frozen=True)
class _Workspace(Workspace):
    """A workspace whose objects also serve other build folders, as those often have random names."""

    def movable_folders(self, named: Sequence[str]) -> Sequence[str]:
        return (*super().movable_folders(named), str(build_folders.containing(self.cwd)))

    @property
    def home_of_paths(self) -> Path | None:
        """Return CMake's build folder if it lies in the checkout: it then lasts, and __FILE__ may name its files."""
        folder = build_folders.containing(self.cwd)
        lasts = self.checkout and folder.is_relative_to(self.checkout) and (folder / "CMakeCache.txt").exists()
        return folder if lasts else self.checkout


class Work(NamedTuple):
    """What one server has done."""

    were_reused: list[bool]
    failures: list[CommandResult]
    cpu_features: set[str]


def _serve_until_stopped(serving: server.Server) -> Work:
    with serving.serving(job_count(serving.workspace.toolchain.cxx) + 2):
        Path(_READY).touch()
        while not os.path.exists(_STOP):
            time.sleep(_POLL_INTERVAL)
    failures = [result for result in serving.results.values() if result.problem]
    workspace = replace(serving.workspace, commands=[command for command, _ in serving.made])
    return Work([was_reused for _, was_reused in serving.made], failures, steps.cpu_features_of(workspace))


class _ServerProcess:
    """A server whose compilers get these variables."""

    def __init__(self, build: PackageBuild, workspace: Workspace, variables: Mapping[str, str]) -> None:
        self._build, self.folder = build, workspace.folder
        (self.folder / "scratch").mkdir(parents=True)
        pool = ThreadPoolExecutor(1)
        self._work = pool.submit(self._run, workspace, variables)
        pool.shutdown(wait=False)
        while not (self.folder / _READY).exists():
            if self._work.done():
                self._work.result()  # raises the reason
            time.sleep(_POLL_INTERVAL)

    def _relay(self, level: int, message: str) -> None:
        if level >= logging.WARNING:
            self._build.channel.say(message.removeprefix("opbuild: "))

    def _run(self, workspace: Workspace, variables: Mapping[str, str]) -> Work:
        shown = Progress(workspace.label, 0, self._build.channel.say)
        try:
            with children.Python(variables, own_folder=self.folder) as child:
                return service.run(child, workspace, _serve_until_stopped, shown, log=self._relay)
        except children.ChildFailed as failure:
            raise failure.problem.about("the build process").error(f"cannot build {workspace.label}") from None

    def stop(self) -> Work:
        (self.folder / _STOP).touch()
        return self._work.result()


def _variables_for_compilers(of_launcher: Mapping[str, str]) -> dict[str, str]:
    """Return the compilers' usual environment, with the changes that the build's scripts and tools have made."""
    ours = settings.environment()
    changed = {name: value for name, value in of_launcher.items() if ours.get(name) != value}
    gone = {*ours.keys() - of_launcher.keys(), tool_folder.DISPATCHER}
    return {name: value for name, value in (tools.environment() | changed).items() if name not in gone}


class Dispatcher:
    """Takes the compiles of one hook. `tools` is the hook's tool folder, and `cuda` the toolchain in that folder."""

    def __init__(self, build: PackageBuild, label: str, tools: Path, cuda: Toolchain | None, use: CheckoutUse) -> None:
        self._build, self._label, self._tools, self._cuda, self._use = build, label, tools, cuda, use
        self._mender, self._servers = Mender(build, label), dict[str, _ServerProcess]()
        self._toolchain = cuda or self._mender.toolchain
        self.errors: list[OpBuildError] = []
        self.work: list[Work] = []

    def _with_real_folders(self, words: Words, kit: Toolkit) -> Words:
        """Name the toolkit's include folders by their own paths, as an object's key knows how those can move."""
        merged = os.path.realpath(self._tools / "include")

        def real(path: flag_paths.NamedPath) -> str:
            there = os.path.realpath(path) if os.path.isabs(path) else path
            is_the_toolkits = path.startswith(f"{self._tools}/") or there in kit.include_dirs
            return kit.include_dirs[0] if there == merged else there if is_the_toolkits else path

        return tuple(flag_paths.rewritten(words, real))

    def _mended(self, words: Words, cwd: Path) -> Words:
        if not (self._cuda and (kit := self._cuda.toolkit)):
            return self._mender.mended([(words, cwd)])[0]
        words, others = tuple(kit.nvcc if word == str(self._tools / "bin/nvcc") else word for word in words), []
        words = tuple(map(str, flag_words.with_response_files(self._label, words, cwd)))
        if self._cuda.is_nvcc(words):
            # CMake writes -isystem=FOLDER for nvcc. The cache does not read it so, as gcc gives it another meaning.
            split = (word.split("=", 1) if word.startswith("-isystem=") else [word] for word in words)
            words = tuple(part for parts in split for part in parts)
            # Meson leaves quotes within an include folder that has a space. Only those around our folder are removed.
            words = tuple(word.replace("'", "") if f"'{self._tools}/" in word else word for word in words)
            # The package's other commands are not known. This stands for them, so a source for sm_90a alone stays so.
            plain = [arch._replace(suffix="") for arch in self._build.request.cuda_archs or self._cuda.archs[:1]]
            others = [(("nvcc", "-ccbin", self._cuda.nvcc_host[-1], *gpu.gencode(plain)), cwd)]
        elif {*flag_paths.paths_in(self._with_real_folders(words, kit))}.intersection(kit.include_dirs):
            words += mends.as_system_folders(self._cuda.cuda_header_folders())
        return self._with_real_folders(self._mender.mended([(words, cwd), *others])[0], kit)

    def _leave_for_rebuilds(self, words: Words, mended: Words, cwd: Path) -> None:
        """Write the mended command where the launcher finds it later, when an editable install rebuilds by itself."""
        has_response_file = options.any_has(Trait.RESPONSE, words) or any(word.startswith("@") for word in words)
        if self._use is CheckoutUse.IN_USE and mended != words and not has_response_file:
            name = hashlib.sha256(b"".join(os.fsencode(word) + b"\0" for word in words)).hexdigest()
            (folder := cwd / tool_folder.mends_folder(self._tools)).mkdir(exist_ok=True)
            (folder / name).write_bytes(os.fsencode(f"exec {shlex.join(mended)}\n"))

    def _server_for(self, variables: Mapping[str, str], parent: Path) -> _ServerProcess:
        if (key := repr(identity.read_by_compilers(variables, search_paths=True))) not in self._servers:
            torch = torch_build.probe()
            workspace = _Workspace(
                parent / os.urandom(4).hex(),
                self._label,
                self._toolchain,
                places.writable(),
                torch.header_folders,
                checkout=self._build.root,
                checkout_use=self._use,
                lighter_headers=torch.folder if settings.fast_build() else None,
                keeps_going=True,  # the build system decides when to stop, and may have been given -k
            )
            self._servers[key] = _ServerProcess(self._build, workspace, variables)
        return self._servers[key]

    def _answer(self, folder: Path, cwd: str, words: Words, of_launcher: Mapping[str, str]) -> server.Answer:
        try:
            mended, variables = self._mended(words, Path(cwd)), _variables_for_compilers(of_launcher)
            self._leave_for_rebuilds(words, mended, Path(cwd))
            return server.referral(self._server_for(variables, folder).folder, mended, variables)
        except OpBuildError as error:
            self.errors.append(error)
        except OSError as error:
            self.errors.append(diagnose.from_os_error(error, cwd).error(f"cannot build {self._label}"))
        return 1, os.fsencode(f"opbuild: {self.errors[-1].summary}\n")

    def _stop_servers(self) -> None:
        for each in self._servers.values():
            try:
                self.work.append(each.stop())
            except OpBuildError as error:
                self.errors.append(error)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Answer the launchers during the block. Afterwards, `work` and `errors` are complete."""
        with scratch.private_folder() as folder, socket.socket(socket.AF_UNIX) as listener:
            (folder / "scratch").mkdir()
            tools.write_program(folder / "dispatch", tools.script_for(server.launcher_command(folder)))
            settings.export(**{tool_folder.DISPATCHER: str(folder / "dispatch")})
            with contextlib.ExitStack() as stack:  # a socket's whole path may not be longer than 108 bytes
                stack.callback(os.chdir, os.getcwd())
                os.chdir(folder)
                listener.bind(launcher.SOCKET)
            listener.listen(socket.SOMAXCONN)
            answer = functools.partial(self._answer, folder)
            (thread := threading.Thread(target=server.answer_launchers, args=(listener, answer), daemon=True)).start()
            try:
                yield
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join()
                self._stop_servers()
