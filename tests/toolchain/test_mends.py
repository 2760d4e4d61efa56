import pytest

from opbuild.base.targets import gpu
from opbuild.toolchain import mends, torch_libraries
from opbuild.toolchain.cuda import arch_mends
from opbuild.toolchain.cuda.toolkit import Toolkit

NVCC_13 = Toolkit("nvcc", "PATH", (13, 0), ((7, 5), (8, 0), (8, 6), (9, 0), (12, 0)))


@pytest.mark.parametrize(
    ("given", "mended"),
    [
        ("-std=c++17", "-std=c++20"),
        ("--std gnu++1y", "--std gnu++20"),
        ("-Xcompiler=-O2,-std=c++98", "-Xcompiler=-O2,-std=c++20"),
        ("-std=c++23", "-std=c++23"),
        ("-std=c++2b", "-std=c++2b"),
        ("-DFLAGS=-std=c++11", "-DFLAGS=-std=c++11"),
        ("-std=c11 c++11", "-std=c11 c++11"),
    ],
)
def test_only_a_standard_that_is_too_old_is_raised(given, mended):
    words, raised = mends.with_standard(given.split(), 20)
    assert (words, bool(raised)) == (tuple(mended.split()), given != mended)


def test_a_library_gets_its_path_in_any_spelling_that_reaches_the_linker():
    words = mends.with_libraries(["-lcublas", "-Wl,-lcublas,-lm", "-lcublasLt", "a-lcublas"], {"cublas": "/x.so.13"})
    assert words == ("/x.so.13", "-Wl,/x.so.13,-lm", "-lcublasLt", "a-lcublas")


def test_the_closest_option_serves_each_named_gpu_and_a_missing_gpu_is_added():
    own = {(f"-arch={name}",): gpu.parse_list(name, "") for name in ("sm_75", "sm_80", "sm_90")}
    kept, added = arch_mends.for_named_gpus(NVCC_13, own, gpu.parse_list("8.6 12.0", ""))
    assert (kept, gpu.label(added)) == ([("-arch=sm_80",)], "sm_120")


@pytest.mark.parametrize(
    ("name", "is_torchs"),
    [
        ("libc10.so", True),
        ("libtorch_cuda.so", True),  # also where this torch lacks it
        ("libtorch_cuda_tools.so", False),
        ("libtorchvision.so", False),
        ("_ZN3c106detail14torchCheckFailEPKcS2_jS2_", True),
        ("aoti_torch_get_dim", True),
        ("_Z4minePN2at6TensorE", False),  # only its argument is torch's
    ],
)
def test_a_symbol_or_a_library_is_told_as_torchs(name, is_torchs):
    assert torch_libraries.is_torchs(name) == is_torchs
