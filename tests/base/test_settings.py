import os
import pickle
from pathlib import Path

import pytest

import opbuild
from opbuild import OpBuildError
from opbuild.base import settings

OPS = ("cpu_adam", "fused_adam")
READERS = {
    "OPBUILD_NO_COMPILE": settings.no_compile,
    "OPBUILD_NUM_THREADS": settings.num_threads,
    "OPBUILD_LOCK_TIMEOUT": settings.lock_timeout,
    "OPBUILD_PATH": settings.read_only_stores,
    "OPBUILD_CACHE_DIR": settings.chosen_cache,
    "OPBUILD_CPU_TARGET": lambda: (target := settings.cpu_target("x86_64")) and target.name,
    "OPBUILD_PREBUILD": lambda: settings.wheel_ops(OPS),
    "TORCH_CUDA_ARCH_LIST": lambda: " ".join(map(str, settings.cuda_archs())),
    "OPBUILD_CUDA_COMPILER": settings.cuda_compiler,
    "MAX_JOBS": settings.max_jobs,
    "CXX": lambda: settings.words("CXX"),
}


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *(("OPBUILD_NO_COMPILE", typed, True) for typed in ("1", " True\r", "YES", '"on"')),
        *(("OPBUILD_NO_COMPILE", typed, False) for typed in ("", "0", "False")),
        ("OPBUILD_NUM_THREADS", " 08 ", 8),
        ("OPBUILD_NUM_THREADS", "", None),
        ("OPBUILD_LOCK_TIMEOUT", "1.5s", 1.5),
        ("OPBUILD_PATH", ":/a b/: ~/c::/a b", (Path("/a b"), Path("/home/me/c"))),
        ("OPBUILD_CACHE_DIR", "~/$x/", Path("/home/me/$x")),
        ("OPBUILD_CACHE_DIR", " ", None),
        ("OPBUILD_CPU_TARGET", "AVX2", "x86-64-v3"),
        ("OPBUILD_PREBUILD", "true", None),
        ("OPBUILD_PREBUILD", "CPU-Adam, fused_adam,", OPS),
        ("TORCH_CUDA_ARCH_LIST", "'8.0;9.0+ptx;'", "8.0 9.0+PTX"),
        ("TORCH_CUDA_ARCH_LIST", "native", ""),
        ("TORCH_CUDA_ARCH_LIST", "All", ""),
        ("OPBUILD_CUDA_COMPILER", " NVRTC", "nvrtc"),
        ("CXX", "ccache '/a b/g++' -m64", ("ccache", "/a b/g++", "-m64")),
    ],
)
def test_settings_are_read_as_people_type_them(monkeypatch, name, typed, value):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv(name, typed)
    assert READERS[name]() == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("OPBUILD_NO_COMPILE", "maybe"),
        *(("OPBUILD_NUM_THREADS", typed) for typed in ("0", "-1", "2.5", "many", "9" * 5000)),
        *(("OPBUILD_LOCK_TIMEOUT", typed) for typed in ("-1", "nan", "inf", "5min")),
        ("OPBUILD_PATH", "/a:" * 1000),
        ("OPBUILD_CPU_TARGET", "native"),
        ("OPBUILD_PREBUILD", "cpu/lion"),
        ("TORCH_CUDA_ARCH_LIST", "8.x"),
        ("OPBUILD_CUDA_COMPILER", "clang"),
        ("MAX_JOBS", "all"),
        ("CXX", "g++ '"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_setting_is_refused_briefly_with_its_name_and_the_valid_values(monkeypatch, name, typed):
    monkeypatch.setenv(name, typed)
    with pytest.raises(OpBuildError, match=f"(?s){name}.*needed") as caught:
        READERS[name]()
    assert len(str(caught.value)) < 400


def test_a_misspelt_name_is_refused_and_a_module_systems_is_not(monkeypatch):
    for name in ("OPBUILD_ROOT", "OPBUILD_DIR", "OPBUILD_HOME", "OPBUILD_VERSION"):
        monkeypatch.setenv(name, "x")
    settings.refuse_misspelt_names()
    monkeypatch.setenv("OPBUILD_NOCOMPILE", "1")
    with pytest.raises(OpBuildError, match="use OPBUILD_NO_COMPILE"):
        settings.refuse_misspelt_names()


@pytest.mark.parametrize(
    ("variables", "ops"),
    [
        ({}, ()),
        ({"DS_BUILD_OPS": "1"}, None),
        ({"DS_BUILD_CPU_ADAM": "1"}, ("cpu_adam",)),
        ({"DS_BUILD_OPS": "1", "DS_BUILD_FUSED_ADAM": "0"}, ("cpu_adam",)),
        ({"DS_BUILD_OPS": "1", "OPBUILD_PREBUILD": "0"}, ()),
    ],
)
def test_deepspeeds_build_variables_are_honoured(monkeypatch, variables, ops):
    monkeypatch.setattr(os, "environ", variables)
    assert settings.wheel_ops(OPS) == ops


def test_an_error_has_the_usual_form_and_survives_pickling():
    error = pickle.loads(pickle.dumps(OpBuildError("cannot", "this", ["that", "more"], "do", "/log")))
    assert str(error) == "opbuild: cannot\n  needed  this\n  found   that\n          more\n  fix     do\n  log     /log"


def test_an_unknown_op_is_refused_with_the_known_ones():
    with pytest.raises(OpBuildError, match="one of cpu_adam, fused_adam"):
        opbuild.load("cpu-adam")
