"""Times the whole optimizer.step() on the CPU, against DeepSpeed's CPUAdam, torch's fused AdamW and the memory limit.

python benchmarks/step.py [--only TEXT] [--table NAME] [--against COMMIT...] [--json FILE]
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import calls
import common
import step_resources
import step_work
import torch

import opbuild


def measure(table: str, only: str, rounds: int, releases: list[str]) -> list[dict[str, Any]]:
    """Each table gets fresh processes, as torch and DeepSpeed choose their vector code once."""
    if not any(only in case.name for case in step_work.TABLES[table]):
        return []
    launcher = common.torchrun(2) if table == "two ranks" else []
    variables = common.ON_AVX2 if table == "AVX2" else {}
    command = [*launcher, step_work.__file__, table, only, rounds, *releases]
    return common.results_of(command, DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", **variables)


def print_results(table: str, results: list[dict[str, Any]]) -> None:
    columns = ("opbuild", *step_work.PEERS, "limit")
    others = list(dict.fromkeys(name for r in results for name in r["over"]))
    rows = [
        [
            r["work"],
            *(common.cell(r["seconds"].get(name)) for name in columns),
            f"{r['speedup']:.2f}x",
            f"{r['of_limit']:.0%} ({r['of_limit_when_fast']:.0%})" if "of_limit" in r else "-",
            f"{r['over_plain']:.2f}" if "over_plain" in r else "-",
            *(f"{r['over'][name]:.2f}" if name in r["over"] else "-" for name in others),
        ]
        for r in results
    ]
    ratios = ("Against faster peer", "Of limit (when fast)", *(f"Time over {name}" for name in ("plain", *others)))
    common.print_table([f"{table.capitalize() if table.islower() else table}, in ms", *columns, *ratios], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the work whose name holds this text")
    parser.add_argument("--table", choices=step_work.TABLES, help="run only this table")
    parser.add_argument("--rounds", type=int, default=17)
    parser.add_argument("--against", nargs="+", default=[], metavar="COMMIT", help="also time these commits' opbuild")
    parser.add_argument("--json", metavar="FILE")
    arguments = parser.parse_args()
    about = common.machine() | {"threads": torch.get_num_threads(), "target": opbuild.load("cpu_adam").info.target}
    print(about)
    has_avx2 = about["target"] in ("x86-64-v3", "x86-64-v4")
    tables = {}
    with tempfile.TemporaryDirectory() as folder:
        releases = [common.checked_out(commit, f"{folder}/{commit}") for commit in arguments.against]
        for table in [arguments.table] if arguments.table else step_work.TABLES:
            if (has_avx2 or table != "AVX2") and (
                results := measure(table, arguments.only, arguments.rounds, releases)
            ):
                print_results(table, tables.setdefault(table, results))
    more = {} if arguments.only or arguments.table else {"calls": calls.measure(), **step_resources.measure()}
    if arguments.json:
        Path(arguments.json).write_text(json.dumps({"machine": about, "steps": tables, **more}, indent=1))


if __name__ == "__main__":
    main()
