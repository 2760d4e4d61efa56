"""Runs the core on bare commands whose sources include torch's headers, real or made up."""

import itertools
import sysconfig
from pathlib import Path

from opbuild.cache.deps.recorder import Files
from opbuild.cache.deps.scanner import Scanner
from opbuild.cache.objects.command import Command
from opbuild.cache.objects.core import Core
from opbuild.cache.objects.fast.job import HeaderJob
from opbuild.cache.objects.scheduler import Scheduler, job_count
from opbuild.cache.objects.workspace import Workspace
from opbuild.cache.store import places
from opbuild.toolchain import torch_build
from opbuild.toolchain.chosen import Toolchain
from tests import support

TORCH = torch_build.probe().folder
_numbers = itertools.count()


def torchs_folders():
    include = TORCH / "include"
    return str(include), f"{include}/torch/csrc/api/include", sysconfig.get_path("include")


def torchs_flags():
    folders = torchs_folders()
    standard = "c++20" if "202002L" in Path(folders[1], "torch/all.h").read_text() else "c++17"
    headers = [word for folder in folders for word in ("-isystem", folder)]
    return "-DTORCH_API_INCLUDE_EXTENSION_H", *headers, "-fPIC", f"-std={standard}"


def workspace_for(sources, compiler, flags, folders, label="op", **options):
    """A new workspace beside the first source, with a command for each. `folders` are those that are not the op's."""
    (folder := sources[0].parent.with_name(f"work{next(_numbers)}")).mkdir()
    (folder / "scratch").mkdir()
    host = (support.need(str(compiler)),)
    commands = [Command((*host, *flags), str(path), f"unit{n}.o", path) for n, path in enumerate(sources)]
    toolchain = Toolchain(host)
    return Workspace(folder, label, toolchain, places.writable(), [*map(str, folders)], commands=commands, **options)


def core_for(workspace):
    return Core(workspace, Scheduler(job_count()))


def job_on_torch(source, compiler="clang++", flags=()):
    workspace = workspace_for([source], compiler, (*torchs_flags(), *flags), torchs_folders(), lighter_headers=TORCH)
    return HeaderJob(workspace, workspace.commands[0], Files(Scanner(), workspace.owners, ()))
