import random
import sys

import pytest

from opbuild import OpBuildError
from opbuild.base.diagnostics import diagnose
from opbuild.base.system import tools
from opbuild.base.targets import gpu, macros
from opbuild.base.targets.cpu import TABLE
from opbuild.toolchain import cpu
from opbuild.toolchain.cuda import toolkit
from tests import support

GPUS = "from opbuild.toolchain.cuda import gpu; found = gpu.probe(); print(found, found.driver)"


def test_gpus_are_found_without_starting_cuda_in_this_process(driver):
    code = f"{GPUS}; import ctypes; print(ctypes.CDLL('libcuda.so.1').fake_is_initialised())"
    output = support.python(code, **driver("90,80,90", 12040)).stdout
    assert output == "Fake 90 (sm_90), Fake 80 (sm_80) (12, 4)\n0\n"


def test_hidden_gpus_and_a_crashing_driver_mean_no_gpu_with_a_reason(driver):
    assert "sees no device" in support.python(GPUS, **driver("90"), CUDA_VISIBLE_DEVICES="").stdout
    assert "killed by SIGABRT" in support.python(GPUS, **driver("crash")).stdout


@support.on_x86
def test_failing_cpu_probes_step_down_and_say_so(monkeypatch, caplog):
    def fail():
        raise OSError("denied")

    real = cpu.probe().features
    monkeypatch.setattr(cpu, "_ask_x86", fail)
    of_levels = {name for level in TABLE for name in level.features} & real
    found = cpu.probe.__wrapped__().features
    assert found & of_levels == {name for name in of_levels if not name.startswith("avx512")}
    monkeypatch.setattr(cpu, "_ask_py_cpuinfo", fail)
    assert cpu.probe.__wrapped__().features == frozenset()
    assert "py-cpuinfo probe failed (denied)" in caplog.text


def test_another_system_gets_a_clear_message(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(OpBuildError, match="Linux"):
        cpu.probe.__wrapped__()


def test_output_that_comes_after_a_tool_has_ended_is_kept(tmp_path):
    late = support.script(tmp_path / "tool", "(sleep 0.3; echo late) & echo early")
    assert tools.ask([str(late)]) == ("early\nlate\n", None)


SAMPLES = {
    toolkit.parse_version: ("Cuda compilation tools, release 12.6, V12.6.85\n", ((12, 6), "V12.6.85")),
    toolkit.parse_capabilities: ("sm_100\nsm_75\n", ((7, 5), (10, 0))),
    toolkit.parse_folders: (
        '#$ TOP=/a b\n#$ INCLUDES="-I/a b/t/include"  \n#$ LIBRARIES=  "-L/a b/t/lib/stubs" "-L/a b/t/lib"\n',
        (["/a b/t/include", "/a b/include"], ["/a b/t/lib", "/a b/lib64", "/a b/lib"]),
    ),
    macros.parse: ("#define __AVX2__ 1\n#define EMPTY\n", {"__AVX2__": "1", "EMPTY": ""}),
    (lambda text: diagnose.from_output(text, "").text): (
        "[1/3] c++ -Werror errors.cpp\nk.cpp:1: warning: no error\nk.cpp:2: error: x\nerror: y\n",
        "k.cpp:2: error: x",
    ),
}


@pytest.mark.parametrize("parse", SAMPLES)
def test_tool_output_is_read_through_a_wrappers_chatter(parse):
    text, expected = SAMPLES[parse]
    assert parse(f"Loading module gcc/12\n\n{text}bye\n") == expected


def test_no_mangled_text_crashes_a_parser():
    chance = random.Random(0)
    seeds = [text for text, _ in SAMPLES.values()] + ["8.0 9.0a;12.0+PTX Ampere sm_90"]
    for _ in range(3000):
        letters = list(chance.choice(seeds))
        for _ in range(chance.randint(1, 6)):
            at = chance.randrange(len(letters) + 1)
            letters[at : at + chance.randint(0, 3)] = chance.choice(("", "9" * 50, "\0", '"', "\n", ".", "\u0668", "+"))
        text = "".join(letters)
        for parse, (_, expected) in SAMPLES.items():
            assert isinstance(parse(text), (type(expected), type(None)))
        try:
            archs = gpu.parse_list(text, "")
        except OpBuildError:
            continue
        assert gpu.parse_list(gpu.label(archs), "") == archs
