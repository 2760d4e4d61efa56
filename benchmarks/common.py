"""Timing and reporting that the benchmarks share."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that they run from a checkout with nothing installed

Samples = dict[str, list[float]]
# With build_deepspeed_for_avx2, these make every contestant run as on a CPU that has no AVX-512.
ON_AVX2 = {"OPBUILD_CPU_TARGET": "x86-64-v3", "ATEN_CPU_CAPABILITY": "avx2"}


def interleave(
    contestants: Mapping[str, Callable[[], object]], rounds: int, burst: int, wait: Callable[[], object] = lambda: None
) -> Samples:
    """Seconds a call, one sample a round. Each burst follows an untimed call, and the order rotates."""
    samples: Samples = {name: [] for name in contestants}
    names = list(contestants)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            call = contestants[name]
            call()
            wait()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            wait()
            samples[name].append((time.perf_counter() - start) / burst)
    return samples


def summary(samples: Sequence[float]) -> dict[str, float]:
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive") if len(samples) > 1 else [samples[0]] * 3
    return {"median": statistics.median(samples), "q1": low, "q3": high}


def cell(result: Mapping[str, float] | None, unit: float = 1e-3) -> str:
    """The median, and half the interquartile range."""
    if not result:
        return "-"
    return f"{result['median'] / unit:.3g} ±{(result['q3'] - result['q1']) / 2 / result['median']:.0%}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def machine() -> dict[str, Any]:
    versions = {dist.name.lower(): dist.version for dist in importlib.metadata.distributions()}
    name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = {"cpu": name[0] if name else platform.machine(), "cpus": len(os.sched_getaffinity(0))}
    return cpu | {name: versions.get(name) for name in ("torch", "deepspeed")}


def environment(**more: object) -> dict[str, str]:
    """For children: this checkout, and this Python's own tools first, as DeepSpeed needs ninja on PATH."""
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return inherited | {"PYTHONPATH": str(ROOT), "PATH": path} | {name: str(value) for name, value in more.items()}


def checked_out(commit: str, folder: str) -> str:
    """Put the package as it was at this commit into `folder`, and return that."""
    Path(folder).mkdir(exist_ok=True)
    archive = subprocess.run(["git", "archive", commit, "opbuild", "csrc"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder


def build_deepspeed_for_avx2() -> None:
    """Under another name, so that it does not replace the build for this CPU."""
    from deepspeed.ops.op_builder import CPUAdamBuilder

    kind = type(CPUAdamBuilder())
    kind.NAME = "cpu_adam_avx2"
    kind.cpu_arch, kind.simd_width = lambda _: "-march=x86-64-v3", lambda _: "-D__AVX256__"


def torchrun(ranks: int) -> list[object]:
    """Python's arguments for starting a script on this many ranks."""
    return ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1"]


def results_of(command: Sequence[object], **variables: object) -> list[Any]:
    """Run Python, and return the JSON of each line that starts with RESULT."""
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=environment(**variables), capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]


def report(value: object) -> None:
    os.write(1, f"\nRESULT {json.dumps(value)}\n".encode())
