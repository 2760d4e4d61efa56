"""Packages from PyPI that call torch's `load`, unedited, under `opbuild run`."""

import sys

import pytest

from tests import cuda, support
from tests.support import need


def under_run(requirement, folder, code, *before, **variables):
    """Run code that uses an unedited package from PyPI under `opbuild run`."""
    if not folder.exists():
        support.run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *requirement.split())
    launcher = ("run", "--", *before, sys.executable, "-c", code)
    return support.cli(*launcher, PYTHONPATH=f"{support.ROOT}:{folder}", **variables)


QUANTO = "optimum-quanto==0.2.7"


def use_quanto(site):
    # The rest of the package imports transformers, which takes minutes under qemu.
    return f"""if True:
        import sys, types, torch
        sys.modules["optimum.quanto"] = package = types.ModuleType("optimum.quanto")
        package.__path__ = [{str(site / "optimum/quanto")!r}]
        sys.modules["optimum.quanto.library"] = package = types.ModuleType("optimum.quanto.library")
        package.__path__ = [{str(site / "optimum/quanto/library")!r}]
        from optimum.quanto.library import unpack
        from optimum.quanto.library.extensions import cpp
        packed = torch.arange(256, dtype=torch.uint8).view(16, 16)
        for bits in (2, 4):
            expected = torch.cat([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)])
            assert torch.equal(torch.ops.quanto.unpack(packed, bits), expected)
        print(cpp.ext._lib.__file__)
    """


@pytest.mark.slow
@support.on_x86
@pytest.mark.long
def test_optimum_quantos_extension_gives_its_reference_result_on_this_cpu_and_an_older_one(
    cache, tmp_path, unoptimised
):
    package = (QUANTO, tmp_path / "site", use_quanto(tmp_path / "site"))
    assert under_run(*package).stdout.strip() == str(*support.libraries(cache))
    older = (need("qemu-x86_64"), "-cpu", "Nehalem")
    assert under_run(*package, *older, OPBUILD_NO_COMPILE=1, OPENBLAS_CORETYPE=None).stdout.startswith(str(cache))


# The rest of that package needs librosa.
BIGVGAN = """
import runpy, importlib.util
folder = importlib.util.find_spec("bigvgan").submodule_search_locations[0]
assert runpy.run_path(f"{folder}/alias_free_activation/cuda/load.py")["load"]().forward
"""
VARIABLES = {"RWKV_CUDA_ON": 1, "FAST_COMPILE": 1, "MAX_JOBS": 2}
CUDA_PACKAGES = {
    "rwkv==0.8.32": "import torch, rwkv.model as m; assert torch.ops.rwkv.wkv_forward and not m.DISABLE_CUBLAS_GEMM",
    "accelerated-scan==0.3.1": "import accelerated_scan.warp as warp; assert warp.module.warpscan_forward",
    "bigvgan==2.4.1": BIGVGAN,  # it blanks the list, and names sm_70 and sm_80
    "gsplat==1.5.3 rich jaxtyping wadler_lindig": "from gsplat.cuda._backend import _C; assert _C.intersect_tile",
}


@pytest.mark.packages
@pytest.mark.parametrize("requirement", CUDA_PACKAGES, ids=lambda requirement: requirement.partition("=")[0])
def test_packages_that_build_cuda_ops_compile_and_open_and_a_second_run_compiles_nothing(cache, tmp_path, requirement):
    cuda.major()
    for_packages = VARIABLES | {"TORCH_EXTENSIONS_DIR": tmp_path / "torchs"}
    for second_run in (None, 1):
        variables = {"TORCH_CUDA_ARCH_LIST": "8.0", "OPBUILD_NO_COMPILE": second_run, **for_packages}
        under_run(requirement, tmp_path / "site", CUDA_PACKAGES[requirement], timeout=10800, **variables)
    assert [set(cuda.images(library)) for library in support.libraries(cache)] == [{"sm_80"}]
    assert not list(tmp_path.rglob("build.ninja"))
