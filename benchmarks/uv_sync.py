"""Times `opbuild uv sync` against `uv sync`, in a project that has torch and a built package, with nothing to do.

python benchmarks/uv_sync.py

It needs uv on PATH, and an index. uv fetches the torch that this Python has, if its cache lacks that.
"""

from __future__ import annotations

import importlib.metadata
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

PROJECT = """[project]
name = "work"
version = "1"
requires-python = "=={python}.*"
dependencies = ["torch=={torch}", "numpy", "chamferdist==1.0.3"]
"""
ROUNDS = 21


def main() -> None:
    torch, python = importlib.metadata.version("torch").partition("+")[0], "{}.{}".format(*sys.version_info)
    programs = {"opbuild uv": [sys.executable, "-m", "opbuild", "uv"], "uv": ["uv"]}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").write_text(PROJECT.format(python=python, torch=torch))

        def seconds_for(*command: str) -> float:
            started = time.perf_counter()
            variables = common.environment(UV_PYTHON=sys.executable)
            subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
            return time.perf_counter() - started

        seconds_for(*programs["opbuild uv"], "sync")
        for words in (["sync"], ["run", "true"]):
            rounds = [[seconds_for(*program, *words) for program in programs.values()] for _ in range(ROUNDS)]
            ours, plain = map(statistics.median, zip(*rounds, strict=True))
            rows.append([" ".join(words), f"{ours:.3f}", f"{plain:.3f}", f"{ours - plain:+.3f}"])
    print(common.machine())
    common.print_table(["Nothing to build, in s", *programs, "Difference"], rows)


if __name__ == "__main__":
    main()
