"""Runs one build through torch.utils.cpp_extension, in a process of its own.

cpp_extension reads globals, remembers failed builds and can initialise CUDA, so it stays out of the user's process.
The worker imports it while its parent still plans, then reads one job from stdin and prints one result.
"""

from __future__ import annotations

import contextlib
import copy
import gc
import importlib
import json
import os
import queue
import shutil
import signal
import sys
import sysconfig
import threading
import time
import traceback
from types import ModuleType, SimpleNamespace
from typing import Any

from opbuild.compile import images, torch_outline
from opbuild.probe.nvrtc_library import NvrtcError
from opbuild.problems import Kind, Problem

_CPP_EXTENSION = "torch.utils.cpp_extension"
RESULT = "opbuild-result "  # starts the last line. Then comes JSON: whether it built, and any problem that it knows.


class _Refused(Exception):
    """Carries a problem whose kind is known here."""


def _serve_parent(jobs: queue.SimpleQueue[dict[str, Any]]) -> None:
    """Passes on the job. Anything after it, or the parent's death, ends the build and removes its folder."""
    if line := sys.stdin.readline().strip():
        jobs.put(json.loads(line))
        sys.stdin.readline()
    os.killpg(0, signal.SIGTERM)  # ninja then ends its compilers
    folder = os.getcwd()
    for _ in range(50):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            break
        time.sleep(0.1)
    os._exit(0)  # torch takes a while to tear down


def _with_all_of_torch(because: Exception) -> ModuleType:
    print(f"note: this cpp_extension needs all of torch ({because})")
    torch_outline.remove()
    try:
        return importlib.import_module(_CPP_EXTENSION)
    except Exception as error:
        traceback.print_exc()
        raise _Refused(Problem(Kind.BROKEN_TORCH, f"{type(error).__name__}: {error}")) from None


def _import_cpp_extension() -> ModuleType:
    try:
        torch_outline.install()
        return importlib.import_module(_CPP_EXTENSION)
    except Exception as error:
        return _with_all_of_torch(because=error)


def _existing(extension: ModuleType, name: str) -> Any:
    if not hasattr(extension, name):
        raise _Refused(Problem(Kind.CHANGED_TORCH, f"{extension.__file__} has no {name}", name))
    return getattr(extension, name)


def _alias(path: str) -> str:
    """cpp_extension pastes paths into ninja's file and a shell line, so it only ever sees plain names."""
    name = f"system{sum(name.startswith('system') for name in os.listdir())}"
    os.symlink(path, name)
    return name


def _patch(extension: ModuleType, *, links_torch: bool) -> None:
    """Each name must exist: a patch of one that torch has renamed would do nothing, and in silence."""
    headers, libraries = [], "lib"  # empty stand-ins, so nothing of torch is linked
    if links_torch:
        folders = [*_existing(extension, "include_paths")(), sysconfig.get_path("include", scheme="posix_prefix")]
        headers, libraries = list(map(_alias, folders)), _alias(_existing(extension, "TORCH_LIB_PATH"))
    patches = {
        "include_paths": lambda *_, **__: list(headers),
        "sysconfig": SimpleNamespace(get_path=lambda *_, **__: None),  # Python's headers are among `headers`
        "TORCH_LIB_PATH": libraries,
        "CUDA_HOME": "cuda",
        "CUDNN_HOME": None,
        "_get_cuda_arch_flags": lambda *_, **__: [],  # before 2.9 it adds its own list to ours
        # A standalone build would not be loaded either, but it gets a RUNPATH into torch's folder.
        "_import_module_from_library": lambda *_, **__: None,
    }
    for name, value in patches.items():
        _existing(extension, name)
        setattr(extension, name, value)


def _compile(extension: ModuleType, job: dict[str, Any]) -> None:
    _patch(extension, links_torch=job["links_torch"])
    load = getattr(extension.load, "torchs_own", extension.load)  # a site may have installed ours in every process
    load(**copy.deepcopy(job["arguments"]), verbose=True, is_python_module=False)


def _build(jobs: queue.SimpleQueue[dict[str, Any]]) -> None:
    extension = _import_cpp_extension()
    job = jobs.get()
    if job["nvrtc"]:
        images.build(job["nvrtc"], int(os.environ["MAX_JOBS"]))
    if not job["links_torch"]:
        torch_outline.answer_for_plain_c()
    try:
        _compile(extension, job)
    except (AttributeError, ImportError) as error:
        if not torch_outline.is_installed():
            raise
        _compile(_with_all_of_torch(because=error), job)


def _report(*, built: bool, problem: Problem | None = None) -> None:
    known = problem and [problem.kind.name, problem.text, problem.subject]
    with contextlib.suppress(OSError):  # the parent may be gone
        sys.stderr.flush()
        print(f"\n{RESULT}{json.dumps([built, known])}", flush=True)


def main() -> None:
    gc.disable()  # a fifth of the time that importing torch takes
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, as a parent may leave it, ninja would always succeed
    signal.signal(signal.SIGTERM, lambda *_: None)  # this process outlives its compilers, to clean up after them
    jobs: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_serve_parent, args=(jobs,)).start()
    try:
        _build(jobs)
    except _Refused as refusal:
        _report(built=False, problem=refusal.args[0])
    except Exception as error:
        with contextlib.suppress(OSError):
            if isinstance(error, NvrtcError):
                print(error)
            elif not str(error).startswith("Error building extension"):  # else the compiler has already spoken
                traceback.print_exc()
        _report(built=False)
    else:
        _report(built=True)
