"""Starts the build's child process, and keeps its log if it fails."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from opbuild.compile import diagnose, worker
from opbuild.compile.workspace import Workspace
from opbuild.plan import Plan
from opbuild.probe import tools


def _keep(log: str, op: str, folder: Path) -> str:
    """On a full disk the log may still fit in the temporary folder."""
    for place in (folder, None):
        path = None
        try:
            path = (place or Path(tempfile.gettempdir())) / f"{op}-{os.urandom(8).hex()}.log"
            path.parent.mkdir(exist_ok=True)
            path.write_text(log, errors="replace")
            return str(path)
        except OSError:
            with contextlib.suppress(OSError):
                if path:
                    path.unlink()
    return ""


def compile_in(folder: Path, plan: Plan, logs: Path) -> Path:
    workspace = Workspace(folder, plan)
    # The output goes to a pipe, which a full disk cannot cut short. In its own session, the child stops its
    # compilers when its stdin closes, however this process ends.
    with subprocess.Popen(
        [sys.executable, worker.__file__],
        cwd=folder,
        env=workspace.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as child:
        assert child.stdout
        output = workspace.real_paths(child.stdout.read().decode(errors="replace"))
        status = child.wait()
    library = folder / f"{plan.op}.so"
    if status == 0 and library.is_file():
        return library
    if status <= 0 or not output.strip():
        output += f"\nfatal: the build process {tools.ending(status)} and left no library\n"
    header = f"{plan.op} for {plan.label} with {plan.tools}\nbin/opbuild-c++ runs: {' '.join(plan.command)}\n\n"
    raise diagnose.build_failure(plan, output, _keep(header + output, plan.op, logs))
