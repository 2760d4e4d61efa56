"""Packages from PyPI, fetched now and never edited. Each installs with torch's own commands, and gives known values."""

import json
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests import cuda, installers, projects, support

WHEELS_HEADERS = r"-isystem\0[^\0]*/nvidia/[^\0]*"
STANDARD = r"-std=c\+\+(?:17|20)"
ARCHITECTURES = r"-gencode[=\0][^\0]*"


class Case(NamedTuple):
    code: str  # runs after `import torch`
    for_gpu: str = ""  # a value for --cuda-arch
    mends: tuple[str, ...] = ()  # the words in which its commands may differ from torch's
    variables: dict = {}  # noqa: RUF012
    beside: tuple[str, ...] = ()  # packages that its code needs


SPLINE = """
vars(torch.jit).setdefault("script", lambda function: function)  # it needs this name, which torch 2.16 has removed
from torch_spline_conv import spline_basis
basis, index = spline_basis(torch.tensor([[0.25]]), torch.tensor([2]), torch.tensor([1], dtype=torch.uint8), 1)
assert (basis.tolist(), index.tolist()) == ([[0.75, 0.25]], [[0, 1]])
"""
CHAMFER = """
from chamferdist import ChamferDistance
a, b = torch.randn(1, 20, 3), torch.randn(1, 30, 3)
torch.testing.assert_close(ChamferDistance()(a, b), torch.cdist(a, b).square().min(2).values.sum())
"""
CORRELATION = """
from spatial_correlation_sampler import spatial_correlation_sample
a, b = torch.randn(2, 1, 4, 5, 5)
torch.testing.assert_close(spatial_correlation_sample(a, b)[0, 0, 0], (a * b).sum(1)[0])
"""
IN_CI = {
    "torch-spline-conv==1.2.2": Case(SPLINE),
    "chamferdist==1.0.3": Case(CHAMFER, mends=(STANDARD,)),
    "spatial-correlation-sampler==0.5.0": Case(CORRELATION, "8.0", (STANDARD,)),
}

SCATTER = """
from torch_scatter import scatter_max
values, places = scatter_max(torch.tensor([1.0, 5, 2]), torch.tensor([0, 0, 1]))
assert (values.tolist(), places.tolist()) == ([5, 2], [1, 2])
"""
NMS = """
from mmcv import _ext
boxes, scores = torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9], [20, 20, 30, 30]]), torch.tensor([0.5, 0.9, 0.1])
assert _ext.nms(boxes, scores, iou_threshold=0.5, offset=0).tolist() == [1, 2]
"""
CPU_ADAM = """
from deepspeed.ops.adam import DeepSpeedCPUAdam, cpu_adam_op
weight = torch.nn.Parameter(torch.zeros(100))
weight.grad, optimizer = torch.ones(100), DeepSpeedCPUAdam([weight], lr=0.5)
optimizer.step()
assert optimizer.ds_opt_adam is cpu_adam_op and abs(weight[0] + 0.5) < 1e-6
"""
SOFT_RANK = """
import torchsort, torchsort.isotonic_cuda
assert torchsort.soft_rank(torch.tensor([[8.0, 0, 5]]), regularization_strength=0.01).tolist() == [[3, 1, 2]]
"""
CUMSUM = """
import torch_discounted_cumsum_cuda
from torch_discounted_cumsum import discounted_cumsum_right
assert discounted_cumsum_right(torch.ones(1, 3), 0.5).tolist() == [[1.75, 1.5, 1]]
"""
ASSIGNMENT = """
from torch_linear_assignment import batch_linear_assignment
assert batch_linear_assignment(torch.tensor([[[9.0, 1], [1, 9]]])).tolist() == [[1, 0]]
"""
OPEN = "torch.ops.load_library(*__import__('glob').glob(sys.prefix + '/lib/*/site-packages/{}/_C*.so'))"
ONCE = {
    "mmcv==2.2.0": Case(NMS, mends=(STANDARD,), beside=("mmengine", "opencv-python-headless")),
    "torch-scatter==2.1.2": Case(SCATTER),
    "causal-conv1d==1.7.0": Case("from causal_conv1d_cuda import causal_conv1d_fwd", "9.0", (ARCHITECTURES,)),
    "sam2==1.1.0": Case(OPEN.format("sam2"), "8.0"),
    "deepspeed==0.20.4": Case(CPU_ADAM, mends=(STANDARD,), variables={"DS_BUILD_CPU_ADAM": 1}),
    "torchsort==0.1.10": Case(SOFT_RANK, "8.0"),
    "torch-discounted-cumsum==1.1.0": Case(CUMSUM, "8.0"),
    "torch-linear-assignment==0.0.6": Case(ASSIGNMENT, beside=("scipy",)),
    "warp-rnnt==0.7.0": Case(OPEN.format("warp_rnnt"), "8.0", beside=("pybind11",)),
    "diso==0.1.4": Case(OPEN.format("diso"), "8.0"),
}
# Their kernels take hours, so all but one are left empty.
IN_PART = {
    "flash-attn==2.8.3.post2": ("flash_api.cpp", "flash_fwd_hdim32_fp16_sm80.cu"),
    "mamba-ssm==2.3.2.post1": ("selective_scan.cpp", "selective_scan_fwd_fp32.cu"),
}
PRETEND_TO_SEE_A_GPU = "import torch; torch.cuda.is_available = lambda: True"


def torchs_own_compiles(requirement, case, folder):
    """What plain pip runs for each source, once it has been given all that it needs. Nothing is really compiled."""
    env, nvcc = projects.Environment(folder / "env-plain"), cuda.find_toolkit("pip").nvcc
    variables, log = projects.logging_tools(folder / "tools-plain", nvcc, compiles_only=())
    needs = ["setuptools<81"] * requirement.startswith("mmcv")
    if needs := [*needs, *case.beside[:1] * requirement.startswith("warp")]:
        env.run("-m", "pip", "install", "--no-deps", *needs)
    if case.for_gpu:
        variables |= {"TORCH_CUDA_ARCH_LIST": case.for_gpu, "FORCE_CUDA": 1}
        (env.packages / "see.pth").write_text(PRETEND_TO_SEE_A_GPU * requirement.startswith("warp"))
    variables |= {f"{name}_FORCE_BUILD": "TRUE" for name in ("CAUSAL_CONV1D", "MAMBA", "FLASH_ATTENTION")}
    (folder / "libcudart.so").symlink_to(*Path(nvcc).parent.parent.glob("lib/libcudart.so.*"))
    words = ("wheel", "--no-build-isolation", "--no-deps", "--no-cache-dir", "-w", folder, requirement)
    env.run("-m", "pip", *words, "--no-binary", ":all:", LIBRARY_PATH=folder, **variables, **case.variables)
    return projects.compiles_in(log)


def install(requirement, case, folder, *, ok=True, **how):
    """Return the environment and what opbuild said, once its commands have been compared with torch's."""
    name = requirement.partition("=")[0]
    env = projects.Environment(folder / "env-ours", without=[name.replace("-", "_")])
    variables, log = projects.logging_tools(folder / "tools-ours", cuda.find_toolkit("pip").nvcc, **how)
    words = [requirement, "--no-deps", "--no-binary", name, *["--cuda-arch", case.for_gpu] * bool(case.for_gpu)]
    said = env.opbuild("pip", "install", *words, ok=ok, timeout=7200, **variables, **case.variables).stderr
    print(said)
    mends = "|".join((WHEELS_HEADERS, *case.mends))
    ours, torchs = projects.compiles_in(log), torchs_own_compiles(requirement, case, folder)
    assert ours
    assert projects.comparable(ours, mends) == projects.comparable(torchs, mends)
    return env, said


def assert_it_works(env, said, case):
    import torch

    ending = "; checked|No module named .*|import torch first.*"  # it was installed without its requirements
    if case.code is SPLINE and not hasattr(torch.jit, "script"):
        ending = "but `import torch_spline_conv` fails with AttributeError: .*'script'"
    assert re.search(rf"built \d+ librar.*({ending})$", said)
    if case.for_gpu:
        found = {image for library in env.packages.rglob("*.so") for image in cuda.images(library)}
        assert found == {f"sm_{case.for_gpu.replace('.', '')}"}
    if case.beside:
        env.run("-m", "pip", "install", *case.beside)
    report = json.loads(env.opbuild("doctor", "--installed", "--json").stdout)
    loading = {each["name"] for each in report["packages"] if each["status"] == "loads"}
    assert said.splitlines()[-1].split()[1] in loading
    env.run("-c", f"import sys, torch\n{case.code}", cwd="/", **case.variables)


@pytest.mark.nvcc
@pytest.mark.parametrize("requirement", IN_CI)
def test_a_package_that_plain_pip_cannot_install_computes_known_values(requirement, tmp_path, cache):
    env, said = install(requirement, IN_CI[requirement], tmp_path, more_flags="-O0 -g0")  # for CI's sake
    assert_it_works(env, said, IN_CI[requirement])


@pytest.mark.packages
@pytest.mark.parametrize("requirement", ONCE)
def test_a_package_installs_whole(requirement, tmp_path, cache):
    assert_it_works(*install(requirement, ONCE[requirement], tmp_path), ONCE[requirement])


@pytest.mark.packages
@pytest.mark.parametrize("requirement", IN_PART)
def test_a_large_package_configures_and_its_cpp_source_and_one_kernel_compile(requirement, tmp_path, cache):
    case = Case("", "8.0", (STANDARD, ARCHITECTURES))
    _, said = install(requirement, case, tmp_path, ok=False, compiles_only=IN_PART[requirement])
    assert "was built, but cannot run here" in said  # the other kernels are missing
    real = [path for path in cache.glob("*/objects/*/*/*/unit.o") if path.stat().st_size > 100_000]
    assert sorted(map(cuda.images, real)) == [[], ["sm_80"]]


def install_with_uv(requirement, case, folder, *, ok=True, **how):
    """Return the environment and what opbuild said. uv isolates the build, and no package gets a setting."""
    name = requirement.partition("=")[0]
    env = projects.Environment(folder / "env", without=[name.replace("-", "_")])
    variables, _ = projects.logging_tools(folder / "tools", cuda.find_toolkit("pip").nvcc, more_flags="-O0 -g0", **how)
    words = [requirement, "--no-deps", "--no-binary", name, *["--cuda-arch", case.for_gpu] * bool(case.for_gpu)]
    words += ["--python", env.python, "--reinstall-package", name]
    said = support.cli("uv", "pip", "install", *words, ok=ok, timeout=7200, **variables, **case.variables).stderr
    print(said)
    return env, said


UNDER_UV_IN_PART = IN_PART | {"mmcv==2.2.0": ("/nms.cpp",), "gsplat==1.5.3": ("ext.cpp", "QuatScaleToCovarCUDA.cu")}


@pytest.mark.packages
@pytest.mark.parametrize("requirement", [each for each in IN_CI | ONCE if each not in UNDER_UV_IN_PART])
def test_a_package_installs_whole_under_uv(requirement, tmp_path, cache):
    case = (IN_CI | ONCE)[requirement]
    assert_it_works(*install_with_uv(requirement, case, tmp_path), case)


@pytest.mark.packages
@pytest.mark.parametrize("requirement", UNDER_UV_IN_PART)
def test_a_large_package_configures_under_uv_and_some_of_its_sources_compile(requirement, tmp_path, cache):
    case, sources = Case("", "" if "mmcv" in requirement else "8.0"), UNDER_UV_IN_PART[requirement]
    _, said = install_with_uv(requirement, case, tmp_path, ok=None, compiles_only=sources)
    assert re.search("cannot run here|built 1 library(?!.*; checked)", said)  # the other sources are missing
    real = [path for path in cache.glob("*/objects/*/*/*/unit.o") if path.stat().st_size > 100_000]
    assert ["sm_80"] * bool(case.for_gpu) in list(map(cuda.images, real))


@pytest.mark.slow
def test_chamferdist_in_a_uv_project_from_add_to_a_fresh_clone_to_another_torch(tmp_path, cache):
    """The project has another Python than opbuild. uv keeps its usual cache, which spares gigabytes of downloads."""
    (first := tmp_path / "first").mkdir()
    settings = "name = 'work'\nversion = '1'\nrequires-python = '==3.10.*'\ndependencies = ['torch==2.7.1', 'numpy']"
    (first / "pyproject.toml").write_text(f"[project]\n{settings}\n")
    quick, _ = projects.logging_tools(tmp_path / "tools", more_flags="-O0 -g0")
    variables = quick | {"UV_PYTHON": installers.python_3_10(), "VIRTUAL_ENV": None, "CUDA_VISIBLE_DEVICES": ""}

    def uv(*words, cwd, before=(sys.executable, "-m", "opbuild", "uv")):
        return support.run(*before, *words, cwd=cwd, **variables).stderr

    def assert_plain_uv_builds_nothing_and_it_computes(folder):
        assert "Building" not in uv(
            "run", "python", "-c", f"import torch\n{CHAMFER}", cwd=folder, before=[installers.uv()]
        )

    uv("cache", "clean", "--force", "chamferdist", cwd=first)
    assert re.search(
        r"built 1 library for the CPU and torch 2.7.1.*; checked\n$", uv("add", "chamferdist==1.0.3", cwd=first)
    )
    assert_plain_uv_builds_nothing_and_it_computes(first)

    shutil.copytree(first, clone := tmp_path / "clone", ignore=shutil.ignore_patterns(".venv"))
    uv("cache", "clean", "--force", "chamferdist", cwd=first)
    assert "2 of 2 objects from the cache; checked" in uv("sync", "--locked", cwd=clone)
    assert_plain_uv_builds_nothing_and_it_computes(clone)

    assert re.search(r"built 1 library for the CPU and torch 2.7.0.*; checked\n$", uv("add", "torch==2.7.0", cwd=clone))
    shutil.rmtree(clone / ".venv")
    assert_plain_uv_builds_nothing_and_it_computes(clone)
    assert '"torch": "2.7.0' in next(clone.glob(".venv/lib/*/*/chamferdist-*/opbuild.json")).read_text()
    for folder in (first, clone):
        shutil.rmtree(folder / ".venv")
