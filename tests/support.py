"""Helpers for tests that need real tools and real processes."""

import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import filelock
import pytest

from opbuild.jit.loading import selection
from opbuild.toolchain import cpu as cpu_probe

ROOT = Path(__file__).resolve().parent.parent
NATIVE = ROOT / "tests" / "native"
RUNNABLE = [target.name for target in selection.runnable_targets(cpu_probe.probe())[0]]
BEST = RUNNABLE[0]
NEWEST_DRIVER = 13090  # the CUDA version of a stand-in driver that takes the PTX of every compiler here
TINY = "tests.tiny:Builder"  # its name for the commands
# Each prints the target and the origin.
LOAD = "from tests import tiny; i = tiny.load().info; print(i.target, i.origin)"
LOAD_ADAM = "import opbuild; i = opbuild.load('cpu_adam').info; print(i.target, i.origin)"
# Prints the target, the origin and a sum of the result's bits. An optimizer would import torch._dynamo, slow in qemu.
STEP = """
import torch, opbuild
module, p = opbuild.CPUAdamBuilder().load(), torch.arange(1003) / 64
module.create_adam(0)
module.adam_update(0, 1, 0.5, 0.9, 0.99, 1e-8, 0.0, True, p, p - 3, torch.zeros(1003), torch.zeros(1003))
assert abs(p[0] - 0.5) < 1e-6
print(module.info.target, module.info.origin, p.view(torch.int32).sum().item())
"""

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="is about x86-64")


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(program):
    return shutil.which(program) or lacking(f"{program} is not installed")


def need_module(name):
    if not importlib.util.find_spec(name):
        lacking(f"the Python package {name} is not installed")


def environment(**changes):
    """The tests' environment with this checkout importable. None removes a variable."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": None, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, ok=True, cwd=None, timeout=900, **variables):
    done = subprocess.run(
        list(map(str, command)), env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert ok is None or (done.returncode == 0) == ok, (
        f"exit {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
    )
    return done


def python(code, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def cli(*arguments, **options):
    return run(sys.executable, "-m", "opbuild", *arguments, **options)


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def load(code=LOAD, **options):
    """The target and the origin of an op in a new process."""
    return tuple(python(code, **options).stdout.split())


def start(code=LOAD, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, env=environment(**variables), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def emulated(cpu, code, python=sys.executable, **options):
    return run(need("qemu-x86_64"), "-cpu", cpu, python, "-c", textwrap.dedent(code), OPENBLAS_CORETYPE=None, **options)


def torchrun(script, *arguments, ranks=2, before=(), **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--nnodes", 1]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return run(*before, *launcher, *loopback, script, *arguments, GLOO_SOCKET_IFNAME="lo", **options)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def wrapper(folder, before="", after="", first="", compiler="g++"):
    """A site's compiler wrapper: runs the shell text `first`, then the compiler with flags around ours."""
    return script(folder / "site-c++", f'{first}\nexec {shlex.quote(need(compiler))} {before} "$@" {after}')


def c_module(name, number):
    """The source of a module whose `number` is this C expression. It builds far quicker than one with pybind11."""
    return f"""
#include <Python.h>
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}", nullptr, -1}};
PyMODINIT_FUNC PyInit_{name}() {{
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "number", {number});
  return module;
}}
"""


def when_compiling(action):
    """Shell text for a wrapper that acts on the real build, and lets the probes pass."""
    return f'case "$*" in *"-o unit0.o"*) {action};; esac'


def variables_advised_in(message):
    """Those that the last "fix" line says to set."""
    return dict(word.split("=", 1) for word in shlex.split(re.findall(r"(?m)^  fix .*set `(.*?)`", message)[-1]))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def with_own_mounts(shell, *arguments, **options):
    """Run shell text in a mount namespace of its own. It gets this Python as $0, and then the arguments."""
    if run(need("unshare"), "-rm", "true", ok=None).returncode:
        lacking("mount namespaces are not allowed")
    return run("unshare", "-rm", "sh", "-c", shell, sys.executable, *arguments, **options)


def without_roots_powers(*command, **options):
    """Run a command for which the modes of files count, even as root."""
    powers = "-dac_override,-dac_read_search"
    before = [need("setpriv"), f"--bounding-set={powers}", f"--inh-caps={powers}"] if os.geteuid() == 0 else []
    return run(*before, *command, ok=None, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def made_once(folder, make):
    """`folder`, which the first of all the run's workers to need it fills by calling `make` on it."""
    with filelock.FileLock(f"{folder}.lock"):
        if not (done := Path(f"{folder}.done")).exists():
            folder.mkdir(exist_ok=True)
            make(folder)
            done.touch()
    return folder


def libraries(root, op="*"):
    return sorted(Path(root).glob(f"opbuild-v1/ops/{op}/*/*/*/*.so"))


def registers(library):
    """The widest kind of vector register that the binary really uses."""
    text = run(need("objdump"), "-d", library).stdout
    return next(kind for kind in ("zmm", "ymm", "xmm") if f"%{kind}" in text)


def tree(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in Path(folder).rglob("*")}


def sanitizer_preload():
    """For a Python that opens a sanitized library. ASan must find the C++ runtime at start to wrap its throws."""
    paths = [run(need("g++"), f"-print-file-name={name}").stdout.strip() for name in ("libasan.so", "libstdc++.so")]
    if not all(map(os.path.isabs, paths)):
        lacking("gcc's AddressSanitizer is not installed")
    return {"LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0"}


def copy_of_project(folder):
    """What a fresh clone would hold for a build, so that builds leave nothing in the checkout."""
    for name in ("opbuild", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "prebuilt"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder
