import sys
from pathlib import Path

import pytest

from tests import support


@pytest.mark.parametrize(("cuda", "slots"), [(12060, 62), pytest.param(13000, 256, marks=pytest.mark.slow)])
def test_the_device_source_gives_cpu_adams_bits_under_asan(tmp_path, cuda, slots):
    preload, csrc = support.sanitizer_preload(), support.ROOT / "csrc"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = ["-x", "c++", csrc / "fused_adam.cu", csrc / "python/entries.cpp"]
    headers = [f"-I{support.NATIVE}/emulator", f"-DCUDART_VERSION={cuda}"]
    support.run("g++", *flags, *headers, *sources, "-o", tmp_path / "emulated.so")
    support.load()  # so that no compiler has to run under ASan
    script = Path(__file__).with_name("emulated_cuda.py")
    assert "all compared" in support.run(sys.executable, script, tmp_path / "emulated.so", slots, **preload).stdout
