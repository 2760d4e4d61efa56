import json
import os
import re
import signal
import sys
import time

import pytest
import torch

from opbuild.cli import doctor
from tests import support
from tests.support import BEST, cli, cli_json

CPU_TORCH = not torch.version.cuda


def test_a_dry_run_prints_the_target_the_reasons_and_the_flags_and_writes_nothing(cache):
    text = cli("prebuild", "cpu_adam", "--dry-run").stdout
    assert re.search(rf"(?s)cpu_adam for {re.escape(BEST)}: planned\n  why .*run .*-march={re.escape(BEST)} -D__", text)
    assert not cache.exists()


@pytest.mark.slow
def test_a_bare_prebuild_builds_once_and_says_what_it_left_out(cache, driver):
    first, second = (cli_json("prebuild", **driver("")) for _ in range(2))
    assert [op["status"] for op in first["ops"] + second["ops"]] == ["built"] * 2 + ["already built"] * 2
    assert all("no GPU" in first["left_out"][op]["found"][0] for op in ("fused_adam", "fused_adam_8bit"))
    assert support.load(support.LOAD_ADAM, OPBUILD_NO_COMPILE=1) == (BEST, "cache")


def test_the_key_follows_the_compiler_and_its_environment_but_not_its_path(tmp_path):
    def key(**variables):
        return cli_json("prebuild", "cpu_adam", "--dry-run", **variables)["ops"][0]["key"]

    assert key(CXX="g++") == key(CXX=support.wrapper(tmp_path), MAX_JOBS=1, CFLAGS="-O0")
    assert len({key(CXX="g++"), key(CXX=support.need("clang++")), key(CXX="g++", CPATH="/x"), key(CXX="g++ -g")}) == 4


@pytest.mark.slow  # CI runs those with such a torch
@pytest.mark.skipif(not CPU_TORCH, reason="is about CPU-only torch")
def test_cpu_only_torch_is_told_what_fused_adam_needs():
    assert "a CUDA build of torch" in cli("prebuild", "fused_adam", "--cuda-arch", "9.0", ok=False).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prebuild --cpu-target avx3", "one of x86-64-v4"),
        ("prebuild --cuda-arch 8.x", "'8.x'"),
        ("prebuild --cuda-arch=", "is empty"),
        ("prebuild cpu_adam --cuda-arch 8.0", "does not apply"),
        ("prebuild fused_adam --cpu-target avx2", "does not apply"),
        ("prebuild cpu_adam --output /proc/nowhere", "cannot write to /proc/nowhere"),
        ("prebuild no.module:Builder", "No module named"),
        pytest.param("prebuild cpu_adamw", "did you mean cpu_adam?", marks=pytest.mark.slow),
        ("cache prune --older-than 30", "12h or 30d"),
        ("cache prune --max-size lots", "500M"),
        ("run", "needs a command"),
        ("run -- no-such-program", "cannot run"),
        ("", "required"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(arguments, message):
    text = cli(*arguments.split(), ok=False).stderr
    assert message in text
    assert "Traceback" not in text


@support.on_x86
@pytest.mark.slow
def test_list_says_what_runs_here(fill):
    fill("x86-64", "x86-64-v4")
    code = "import sys; from opbuild.cli.main import main; main(['cache', 'list'])"
    text = support.emulated("Haswell", code).stdout
    assert re.search(
        r"tiny +x86-64 +\w{8} +\d+ kB +\d+ \w+ +cache +yes .*\ntiny +x86-64-v4 .* no: this CPU or its OS lacks avx512",
        text,
    )


@support.on_x86
def test_prune_goes_by_age_and_then_by_size(fill, cache):
    libraries = fill("x86-64", "x86-64-v3", "x86-64-v4")
    for days, library in zip((40, 20, 1), libraries, strict=True):
        for path in (*library.parent.iterdir(), library.parent):
            os.utime(path, (time.time() - days * 86400,) * 2)
    assert len(cli_json("cache", "prune", "--older-than", "10d", "--dry-run")["removed"]) == 2
    assert not cli_json("cache", "prune")["removed"]
    cli("cache", "prune", "--older-than", "30 D")
    assert support.libraries(cache) == libraries[1:]
    cli("cache", "prune", "--max-size", support.run("du", "-sB1", libraries[2].parent).stdout.split()[0])
    assert support.libraries(cache) == libraries[2:]


def test_clear_removes_only_what_opbuild_wrote(fill, cache, tmp_path):
    [library] = fill(BEST)
    home, shelf, outside = cache / "opbuild-v1", library.parent.parent, tmp_path / "outside"
    theirs = [cache / "thesis.tex", cache / "opbuild-v2/x", home / "logs/mine.log", home / "staging/work/a"]
    theirs += [shelf / ("a" * 16) / "notes", home / "locks/cpu_adam-0123456789abcdef.lock", outside / "manifest.json"]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (shelf / ("b" * 16)).symlink_to(outside)
    (home / "staging/00000000-1-00000000").mkdir()  # another host's build, which may be alive
    assert [item["path"] for item in cli_json("cache", "clear")["removed"]] == [str(library.parent)]
    assert all(path.exists() for path in theirs)
    os.utime(home / "staging/00000000-1-00000000", (0, 0))
    assert [item["kind"] for item in cli_json("cache", "prune")["removed"]] == ["staging"]


def test_run_keeps_the_exit_code_signals_and_arguments():
    assert cli("run", "--", "sh", "-c", "exit 7", ok=False).returncode == 7
    assert cli("run", "--", "sh", "-c", "kill -PIPE $$", ok=False).returncode == -signal.SIGPIPE
    assert cli("run", "printf", "%s|", "$HOME", "--", "a b", "--help").stdout == "$HOME|--|a b|--help|"


def test_run_keeps_an_existing_sitecustomize_and_imports_nothing_itself(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("theirs = True")
    code = "import sys, sitecustomize; print(sitecustomize.theirs, 'opbuild' in sys.modules)"
    assert (
        cli("run", "--", sys.executable, "-c", code, PYTHONPATH=f"{support.ROOT}:{tmp_path}").stdout == "True False\n"
    )


@pytest.mark.slow
def test_the_doctor_steps_what_it_calls_ok_and_hides_the_home_folder(shared):
    done = cli(
        "doctor",
        "--json",
        HOME=shared,
        CUDA_HOME="/nowhere",
        OPBUILD_CUDA_COMPILER="nvcc",
        CUDA_VISIBLE_DEVICES="",
        SECRET="hunter2",
    )
    report = json.loads(done.stdout)
    assert {name: op["status"] for name, op in report["ops"].items()} == {
        "cpu_adam": "OK",
        "fused_adam": "not applicable",
    }
    assert report["ops"]["cpu_adam"]["path"].startswith("~/cache/")
    if report["deepspeed"]:
        assert report["deepspeed_ops"]["cpu_lion"] == ""
        assert "CUDA" in report["deepspeed_ops"]["fused_lamb"]
    assert "hunter2" not in done.stdout
    sections = "compilers cpu deepspeed deepspeed_ops driver gpus ok opbuild ops problems python report_format"
    sections += " settings stores threads"
    assert sorted(report) == f"{sections} toolkits torch warnings".split()


@pytest.mark.slow
def test_the_doctor_fails_where_a_plan_looks_fine_but_the_library_crashes(cache, tmp_path):
    (tmp_path / "trap.h").write_text("#define __builtin_sqrtf(x) (__builtin_trap(), 0)\n")
    compiler = support.wrapper(tmp_path, after=f"-include {tmp_path}/trap.h")
    text = cli("doctor", "cpu_adam", ok=False, CXX=compiler, CUDA_HOME="/nowhere", OPBUILD_CUDA_COMPILER="nvcc").stdout
    assert re.search("(?s)cpu_adam: FAILED\n  plan .*killed by SIG(ILL|TRAP)", text)


def test_the_doctor_works_when_torch_and_a_setting_are_broken(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    (tmp_path / "torch/version.py").write_text("__version__ = '2.9.0'")
    done = cli(
        "doctor", ok=False, PYTHONPATH=f"{tmp_path}:{support.ROOT}", OPBUILD_NUM_THREADS="x", OPBUILD_PATH="/nowhere"
    )
    assert "/nowhere (prebuilt, there is no such folder)" in done.stdout
    assert re.search(
        "(?s)compilers .*cannot be imported: OSError: libcudnn.*PROBLEM +OPBUILD_NUM_THREADS.*FAILED", done.stdout
    )
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-", "2>/dev/full >/dev/full"])
def test_a_stream_that_cannot_be_used_gives_no_traceback(cache, redirection):
    done = support.run("sh", "-c", f'"$0" -m opbuild cache list {redirection}', sys.executable, ok=None)
    assert ("Traceback" in done.stderr, "Exception ignored" in done.stderr) == (False, False)
    assert done.returncode == (0 if redirection == ">&-" else 1)


@pytest.mark.parametrize(
    "words", [("cache", "list"), ("cache", "clear"), ("prebuild", support.TINY, "--output", "closed/x")]
)
def test_a_folder_that_cannot_be_read_gives_no_traceback(tmp_path, words):
    (tmp_path / "closed").mkdir(mode=0)
    variables = {"OPBUILD_CACHE_DIR": tmp_path / "closed/cache", "OPBUILD_PATH": tmp_path / "closed/store"}
    done = support.without_roots_powers(sys.executable, "-m", "opbuild", *words, cwd=tmp_path, **variables)
    assert "Traceback" not in done.stderr
    assert "closed" in done.stdout + done.stderr or words[1] == "clear"


def test_the_report_hides_the_home_folder_within_flags_too(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    hidden = doctor._without_home("c++ -I/home/user/x -isystem/home/user --sysroot=/home/user /data/home/user")
    assert hidden == "c++ -I~/x -isystem~ --sysroot=~ /data/home/user"
