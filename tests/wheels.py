"""Helpers for tests that build wheels and install them outside the checkout."""

import shutil
import sys
import zipfile

from tests.support import run

PIP = (sys.executable, "-m", "pip")
OUTSIDE = {"PYTHONPATH": None, "cwd": "/"}


def wheel_of(source, *options, ok=True, **variables):
    shutil.rmtree(out := source.with_name(f"{source.name}-dist"), ignore_errors=True)
    done = run(*PIP, "wheel", "--no-deps", "-w", out, *options, source, ok=ok, **OUTSIDE | variables)
    return next(out.glob("*.whl")) if ok else done.stdout + done.stderr


def prebuilt_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "/prebuilt/" in name}


def requirements_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        [name] = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        lines = archive.read(name).decode().splitlines()
    return [line.removeprefix("Requires-Dist: ") for line in lines if line.startswith("Requires-Dist: ")]


def auditwheel(*arguments, **options):
    return run(sys.executable, "-m", "auditwheel", *arguments, **options)
