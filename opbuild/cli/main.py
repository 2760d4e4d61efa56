"""Parses the command line, and turns a user's mistake into a message and an exit code."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import opbuild
from opbuild.base.diagnostics import diagnose
from opbuild.base.system import host
from opbuild.cli import output
from opbuild.errors import OpBuildError, announce


def _command(commands: Any, name: str, summary: str, *examples: str, has_json: bool = True) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="examples:\n" + "\n".join(f"  opbuild {example}" for example in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if has_json:
        parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opbuild", description=opbuild.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"opbuild {opbuild.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    pip = _command(
        commands,
        "pip",
        "run pip, so that packages build against the installed torch, and are installed only if they load",
        "pip install torch-scatter",
        "pip install --cuda-arch 9.0 -r requirements.txt",
        "pip wheel --cuda-arch '8.0 9.0' --no-deps causal-conv1d",
        has_json=False,
    )
    pip.add_argument("words", nargs="*", metavar="install|wheel ARGS", help="pip's own arguments")
    uv = _command(
        commands,
        "uv",
        "run uv, so that packages build against the project's torch, and are built again when that changes",
        "uv add chamferdist",
        "uv sync --cuda-arch 9.0",
        "uv run train.py",
        "uv pip install -r requirements.txt",
        has_json=False,
    )
    uv.add_argument("words", nargs="*", metavar="ARGS", help="uv's own arguments")

    prebuild = _command(
        commands,
        "prebuild",
        "build ops now, for this machine or for others",
        "prebuild",
        "prebuild cpu_adam --cpu-target avx512,avx2 --dry-run",
        "prebuild fused_adam --cuda-arch '8.0 9.0+PTX'",
        "prebuild --portable --output /opt/ops",
        "prebuild --from ops.json --cuda-arch 9.0 --output /opt/ops",
        "prebuild --deepspeed",
    )
    prebuild.add_argument(
        "ops", nargs="*", metavar="OP", help="cpu_adam, fused_adam, either with _8bit, DeepSpeed's ops, or module:Class"
    )
    prebuild.add_argument(
        "--deepspeed", action="store_true", help="every op of DeepSpeed's that this machine can build"
    )
    prebuild.add_argument("--cpu-target", metavar="LIST", action="append", help="build each of these CPU targets")
    prebuild.add_argument("--cuda-arch", metavar="LIST", action="append", help="build exactly these GPU architectures")
    prebuild.add_argument("--portable", action="store_true", help="every CPU target, and GPUs in general")
    prebuild.add_argument("--output", metavar="DIR", help="a store for OPBUILD_PATH, instead of the cache")
    prebuild.add_argument("--dry-run", action="store_true", help="print the target, the reasons and the commands only")
    prebuild.add_argument("--compile-commands", metavar="FILE", help="write a compile_commands.json for clangd")

    summary = "show each decision, then really build, load and step"
    examples = ("doctor", "doctor --installed --fix", "doctor async_io my_package.ops:MyBuilder", "doctor --json")
    doctor = _command(commands, "doctor", summary, *examples)
    doctor.add_argument("--installed", action="store_true", help="check every installed package that has torch ops")
    doctor.add_argument("--fix", action="store_true", help="with --installed: build again what is broken or stale")
    about = "with --installed: judge for these GPUs, and not for the visible ones"
    doctor.add_argument("--cuda-arch", metavar="LIST", action="append", default=[], help=about)
    doctor.add_argument("ops", nargs="*", metavar="OP", help="try these, named as for prebuild, instead of ours")
    for reader in (prebuild, doctor):
        about = "the ops that a job has noted there, with OPBUILD_RECORD"
        reader.add_argument("--from", dest="recordings", metavar="FILE", action="append", default=[], help=about)

    cache = _command(commands, "cache", "look after the cache", "cache list", has_json=False)
    actions = cache.add_subparsers(dest="action", required=True, metavar="ACTION")
    _command(actions, "list", "list the entries of the cache and of the read-only stores", "cache list")
    prune = _command(
        actions,
        "prune",
        "remove damaged entries, abandoned builds, and what is too old or does not fit",
        "cache prune --older-than 30d --dry-run",
        "cache prune --max-size 2G",
    )
    prune.add_argument("--older-than", metavar="AGE", help="unused for this long: 90m, 12h, 30d, 8w")
    prune.add_argument("--max-size", metavar="SIZE", help="keep the most recently used that fit: 500M, 2G")
    clear = _command(actions, "clear", "remove cached entries, objects and logs", "cache clear", "cache clear my_op")
    clear.add_argument("ops", nargs="*", metavar="OP", help="only those of these ops")
    for removing in (prune, clear):
        removing.add_argument("--dry-run", action="store_true", help="only say what would go")

    run = _command(
        commands,
        "run",
        "run a command in which opbuild builds the ops of DeepSpeed, of torch's cpp_extension, and of each pip and uv",
        "run -- deepspeed train.py",
        "run -- torchrun --nproc-per-node 8 train.py",
        "run --cuda-arch 9.0 -- bash setup.sh",
        "run -- python setup.py build_ext --inplace",
        has_json=False,
    )
    about = "take over torch's load, load_inline and BuildExtension, and pip and uv; or leave them alone"
    run.add_argument("--cpp-extension", action=argparse.BooleanOptionalAction, default=True, help=about)
    for installer in (pip, uv, run):
        about = "build packages for these GPUs only; native means the visible ones"
        installer.add_argument("--cuda-arch", metavar="LIST", action="append", default=[], help=about)
        installer.add_argument("--no-check", action="store_true", help="build with the mends, and refuse nothing")
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    return parser


def _parse(words: Sequence[str]) -> argparse.Namespace:
    if words[:1] in (["pip"], ["uv"]) and words[1:] not in (["-h"], ["--help"]):  # argparse would reject their options
        return argparse.Namespace(command=words[0], words=words[1:], is_under_run=False)
    return _parser().parse_args(words)


def _run(arguments: argparse.Namespace) -> int:
    try:
        host.require_supported()
        return int(importlib.import_module(f"opbuild.cli.{arguments.command}").main(arguments))
    except OpBuildError as refusal:
        error = refusal
    except OSError as obstacle:
        if not obstacle.filename:  # an error on stdout or stderr, which `main` handles
            raise
        error = diagnose.from_os_error(obstacle, obstacle.filename).error(f"{arguments.command} cannot go on")
    announce(str(error).removeprefix("opbuild: "))
    if getattr(arguments, "json", False):
        output.print_json({"error": error})
    return 1


def _run_to_the_end(arguments: argparse.Namespace) -> int:
    if arguments.command not in ("run", "uv"):  # these pass their streams to the user's command unchanged
        output.prepare_streams()
    try:
        status = _run(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # otherwise Python's flush of stdout at exit fails again
        if isinstance(error, BrokenPipeError):
            return 141
        announce(f"{arguments.command} cannot write its output or go on: {error.strerror or error}")
        return 1
    return status


def run(*words: str) -> int:
    return _run_to_the_end(_parse(list(words)))


def stand_in_for(installer: str, *words: str) -> int:
    """Act as the pip or the uv that a command under `opbuild run` has started."""
    return _run_to_the_end(argparse.Namespace(command=installer, words=list(words), is_under_run=True))


def main(argv: Sequence[str] | None = None) -> int:
    return run(*(sys.argv[1:] if argv is None else argv))
