import sys
from pathlib import Path

import pytest

from tests import support


@pytest.mark.slow
@pytest.mark.parametrize(("cuda", "slots"), [(12, 56), (13, 256)])
def test_nvccs_source_gives_cpu_adams_bits_under_asan(tmp_path, driver, cuda, slots):
    preload, csrc = support.sanitizer_preload(), support.ROOT / "csrc"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = ["-x", "c++", csrc / "fused_adam_nvcc.cu", csrc / "python/entries.cpp"]
    headers = [f"-I{support.NATIVE}/emulator", f"-I{csrc}", f"-DOPBUILD_CUDA_MAJOR={cuda}", "-fno-strict-aliasing"]
    support.run("g++", *flags, *headers, *sources, "-o", tmp_path / "emulated.so")
    support.load(support.LOAD_ADAM)  # so that no compiler has to run under ASan
    script = Path(__file__).with_name("emulated_cuda.py")
    done = support.run(sys.executable, script, tmp_path / "emulated.so", slots, **preload, **driver("90,61"))
    assert "all compared" in done.stdout
