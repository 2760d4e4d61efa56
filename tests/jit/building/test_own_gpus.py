"""An op's own choice of GPUs, with a real nvcc and a stand-in driver: pytest -m nvcc."""

import os
from pathlib import Path

import pytest

from tests import cuda, layouts, support
from tests.support import python

pytestmark = pytest.mark.nvcc
HOPPER = "-gencode=arch=compute_90a,code=sm_90a"
KERNEL = """
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL) && defined(NEEDS_90A)
#error this kernel would be empty
#endif
__global__ void k(float* x) { *x = 1; }
"""


@pytest.fixture
def built(cache, tmp_path, driver):
    """Loads a CUDA op with these flags beside these GPUs. Gives its images, and what was said besides "building"."""

    def load(flags, gpus="", source=KERNEL, before="", ok=True, **variables):
        (tmp_path / "k.cu").write_text(source)
        call = f"load('k', 'k.cu', extra_cuda_cflags={flags!r}, is_python_module=False)"
        code = f"{before}\nfrom opbuild.cpp_extension import load\nprint({call})"
        done = python(code, cwd=tmp_path, ok=ok, **driver(gpus), **variables)
        said = [line for line in done.stderr.splitlines() if line.startswith("opbuild: k:")]
        return (cuda.images(done.stdout.strip()), said) if ok else done.stderr

    cuda.find_toolkit("pip")
    return load


@pytest.mark.parametrize(("gpus", "listed"), [("90", None), ("", "9.0"), ("90", "9.0")])
def test_a_suffix_is_never_lowered(built, gpus, listed):
    assert built([HOPPER, "-DNEEDS_90A"], gpus, TORCH_CUDA_ARCH_LIST=listed) == (["sm_90a"], [])


def test_the_ops_own_list_suffices_and_only_a_change_is_announced(built):
    own = ["-gencode", "arch=compute_80,code=sm_80"]
    assert built(own, TORCH_CUDA_ARCH_LIST="") == (["sm_80"], [])
    images, [line] = built(["-gencode", "arch=compute_70,code=sm_70", *own], TORCH_CUDA_ARCH_LIST="")
    assert (images, "code=sm_70 is left out" in line) == (["sm_80"], True)
    images, [line] = built(own, "80,120")
    assert (images, "sm_120 is added" in line) == (["sm_120", "sm_80"], True)


def test_what_a_visible_gpu_needs_is_not_dropped(built):
    oldest = os.environ.get("OLDEST_CUDA_HOME") or support.lacking("OLDEST_CUDA_HOME names no toolkit")
    assert "cannot build k" in built(["-arch=sm_100f"], "100", ok=False, CUDA_HOME=oldest)


def test_an_edit_of_torchs_nvcc_flags_counts_and_is_part_of_the_key(built):
    source = "#include <cuda_fp16.h>\n__global__ void k(half* x) { *x = *x + *x; }"
    edit = "import torch.utils.cpp_extension as e; e.COMMON_NVCC_FLAGS[:] = ['--expt-relaxed-constexpr']"
    assert built(["-arch=sm_80"], source=source, before=edit)[0] == ["compute_80", "sm_80"]
    assert 'no operator "+"' in built(["-arch=sm_80"], source=source, ok=False)


def test_an_edit_of_torchs_cuda_home_counts_and_is_part_of_the_key(built, tmp_path, cache):
    built(["-arch=sm_80"])
    home = cuda.wrapper_home(tmp_path / "home", cuda.find_toolkit("pip").nvcc, f'echo "$*" >>{tmp_path}/calls')
    built(["-arch=sm_80"], before=f"import torch.utils.cpp_extension as e; e.CUDA_HOME = {str(home)!r}")
    assert "-o unit0.o" in (tmp_path / "calls").read_text()


@pytest.mark.long
def test_random_changes_to_a_layout_with_a_cuda_source_give_what_a_fresh_compile_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(cuda.find_toolkit('pip').nvcc).parent}:{os.environ['PATH']}")
    counts, wrong = layouts.compare(tmp_path, 0, 4, "nvcc")
    assert not wrong
    assert counts["another number"] + counts["same number"]
