"""torch's own NVRTC, real libraries, and a strict stand-in driver: pytest -m nvrtc, on any CUDA build of torch."""

import ctypes
import re
import shutil
import sys
import textwrap
import types

import pytest
import torch

from opbuild.optim.kernels import python_api
from tests import cuda, ptx, support
from tests.cuda import HIDE_EVERY_NVCC, LOAD
from tests.support import cli_json, python

pytestmark = pytest.mark.nvrtc
DRY_RUN = ("prebuild", "fused_adam", "--cuda-arch", "9.0", "--dry-run")
FIRST_USE = "from tests.optim.kernels import pretend_gpus as p; p.install(); p.device_kernel.kernel_for(0)"


@pytest.fixture(scope="module")
def strict_library(shared):
    def build(folder):
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC"]
        headers = [f"-I{support.ROOT}/csrc", f"-I{cuda.header_folder()}", f"-DOPBUILD_CUDA_MAJOR={cuda.major()}"]
        output = ["-o", folder / "libcuda.so.1"]
        support.run(support.need("g++"), *flags, *headers, support.NATIVE / "strict_driver.cpp", *output)

    return support.made_once(shared / "strict-driver", build) / "libcuda.so.1"


def _translated(library, folder):
    return ptx.compiled(cuda.embedded_image(library, "compute_90").decode(), folder / "program.so")


@pytest.fixture
def strict(strict_library, shared, library):
    """Makes the variables that give a process the strict driver with these devices."""
    folder = support.made_once(shared / "program", lambda folder: _translated(library, folder))
    variables = {"LD_LIBRARY_PATH": strict_library.parent, "FAKE_DRIVER": support.NEWEST_DRIVER}
    variables["FAKE_PROGRAM"] = folder / "program.so"
    return lambda devices: variables | {"FAKE_GPUS": devices}


@pytest.fixture(scope="module")
def store(shared):
    cuda.major()
    command = ("prebuild", "fused_adam", "--cuda-arch", "8.0 9.0+PTX", "--output")
    return support.made_once(
        shared / "nvrtc", lambda folder: support.cli(*command, folder, OPBUILD_CUDA_COMPILER="NVRTC")
    )


@pytest.fixture(scope="module")
def library(store):
    [path] = support.libraries(store)
    return path


def test_the_library_steps_three_devices_from_two_threads_to_cpu_adams_bits(store, strict, portable):
    script, slots = support.ROOT / "tests/optim/kernels/on_strict_driver.py", cuda.slots(cuda.major())
    # Or an nvcc, if there is one, would build a cubin for the sm_120, which is to get the PTX.
    only_stored = {"OPBUILD_PATH": f"{store}:{portable('cpu_adam')}", "OPBUILD_NO_COMPILE": 1}
    done = support.run(sys.executable, script, slots, **only_stored, **strict("90,86,120"))
    assert "all compared" in done.stdout


@pytest.fixture(scope="module")
def library_8bit(shared):
    def build(folder):
        command = ("prebuild", "fused_adam_8bit", "--cuda-arch", "8.0 9.0+PTX", "--output", folder / "store")
        [op] = cli_json(*command, OPBUILD_CUDA_COMPILER="nvrtc")["ops"]
        _translated(op["path"], folder)

    cuda.major()
    folder = support.made_once(shared / "nvrtc-8bit", build)
    [path] = support.libraries(folder / "store")
    return types.SimpleNamespace(path=path, store=folder / "store", program=folder / "program.so")


@pytest.mark.parametrize("name", ["graphs", "offload"])
def test_the_tests_for_a_real_gpu_pass_on_the_strict_driver(name, strict, library_8bit):
    if not python_api._describe_function():
        pytest.skip("this torch offers no DLPack function that the simulation could take over")
    variables = strict("90")
    variables["FAKE_PROGRAM"] = f"{library_8bit.program}:{variables['FAKE_PROGRAM']}"
    options = ("-m", "gpu", "-k", "nvrtc", "-p", "tests.optim.kernels.simulated_cuda", "-p", "no:cacheprovider")
    command = (sys.executable, "-m", "pytest", *options, f"tests/optim/kernels/test_gpu_{name}.py")
    assert re.search(r"= \d+ passed, \d+ deselected", support.run(*command, cwd=support.ROOT, **variables).stdout)


def test_8_bit_moments_get_the_cpus_bits_from_exact_code_that_does_not_spill(tmp_path, strict, library_8bit):
    cuda.assert_exact_arithmetic(cuda.embedded_image(library_8bit.path, "compute_90").decode(), kernels=11)
    for arch in ("sm_80", "sm_90"):
        (tmp_path / "image.cubin").write_bytes(cuda.embedded_image(library_8bit.path, arch))
        assert cuda.bytes_in_flight(tmp_path / "image.cubin", arch, None)["step_bf16_8bit"] >= 48 << 10
    code = """
        from tests.optim.kernels import on_any_launcher, pretend_gpus
        pretend_gpus.install()
        on_any_launcher.same_bits_with_8_bit_moments(ordinals=[0, 1])
    """
    variables = strict("90,86") | {"FAKE_PROGRAM": library_8bit.program}
    assert "building fused" not in python(code, OPBUILD_PATH=library_8bit.store, **variables).stderr


def test_the_library_links_nothing_of_cudas(library):
    needed = re.findall(r"(?:NEEDED|PATH).*\[(.*)\]", support.run(support.need("readelf"), "-d", library).stdout)
    assert needed == ["libc.so.6"]


def test_the_ptx_has_exact_arithmetic(library):
    cuda.assert_exact_arithmetic(cuda.embedded_image(library, "compute_90").decode())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_each_common_format_keeps_48_kb_in_flight_and_nothing_spills(library, tmp_path, arch):
    (tmp_path / "image.cubin").write_bytes(cuda.embedded_image(library, arch))
    cuda.assert_enough_in_flight(tmp_path / "image.cubin", arch)


def test_the_drivers_prototypes_are_those_of_cuda_h(tmp_path):
    (tmp_path / "check.cpp").write_text(
        textwrap.dedent("""
        #include <cuda.h>
        #include <type_traits>
        #include "cuda/driver_api.h"
        template <class T> using Plain = std::conditional_t<std::is_same_v<T, CUresult>, int, T>;
        template <class R, class... A> auto plain(R (*)(A...)) -> Plain<R> (*)(Plain<A>...);
        #define CHECK(R, name, ...) static_assert(std::is_same_v<decltype(plain(name)), R (*)(__VA_ARGS__)>, #name);
        OPBUILD_DRIVER_FUNCTIONS(CHECK)
        // cuda.h renames a function of which there is a newer version.
        #define TEXT(name) #name
        #define IS_NEWEST(R, name, ...) static_assert(sizeof #name == sizeof TEXT_OF(name), #name);
        #define TEXT_OF(name) TEXT(name)
        OPBUILD_DRIVER_FUNCTIONS(IS_NEWEST)
        """)
    )
    headers = (f"-I{support.ROOT}/csrc", f"-I{cuda.header_folder()}")
    support.run(support.need("g++"), "-std=c++17", "-fsyntax-only", *headers, tmp_path / "check.cpp")


def test_the_strict_driver_refuses_what_the_real_one_does(strict_library, library, monkeypatch):
    monkeypatch.setenv("FAKE_GPUS", "90,80")
    monkeypatch.setenv("FAKE_DRIVER", "13000")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    driver, image = ctypes.CDLL(str(strict_library)), cuda.embedded_image(library, "sm_90")
    contexts, module, function = [ctypes.c_void_p(), ctypes.c_void_p()], ctypes.c_void_p(), ctypes.c_void_p()

    def launch():
        return driver.cuLaunchKernel(function, 1, 1, 1, 256, 1, 1, 0, None, None, None)

    assert driver.cuModuleLoadData(ctypes.byref(module), image) == 3  # not initialised
    driver.cuInit(0)
    assert driver.cuModuleLoadData(ctypes.byref(module), image) == 201  # no current context
    for handle, context in enumerate(contexts, 100):
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle)
    driver.cuCtxPushCurrent_v2(contexts[0])
    assert driver.cuModuleLoadData(ctypes.byref(module), image) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, b"step_fp64") == 500  # not in the image
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, b"step_fp32") == 0
    assert launch() == 1  # no argument
    driver.cuCtxPushCurrent_v2(contexts[1])
    assert launch() == 400  # another device's module
    assert driver.cuModuleLoadData(ctypes.byref(module), image) == 209  # a wrong architecture


def test_the_first_use_catches_any_one_kernel_that_is_wrong(store, library, strict):
    kernels = re.findall(r"\.entry (\w+)", cuda.embedded_image(library, "compute_90").decode())
    code = f"""
        import os, pytest, opbuild
        for kernel in {kernels}:
            os.environ["FAKE_SPOILED"] = kernel
            with pytest.raises(opbuild.OpBuildError, match="computes wrong values"):
                {FIRST_USE}
        del os.environ["FAKE_SPOILED"]
        {FIRST_USE}
    """
    python(code, OPBUILD_PATH=store, **strict("90"))


def test_a_library_that_is_wrong_on_the_gpu_here_is_not_published(cache, strict):
    variables = strict("80") | {"FAKE_SPOILED": "step_fp16", "OPBUILD_CUDA_COMPILER": "nvrtc"}
    assert "computes wrong values" in python(LOAD, ok=False, **variables).stderr
    assert not support.libraries(cache)


def test_installed_elsewhere_with_every_nvcc_hidden_it_builds_and_steps_a_model(cache, strict, tmp_path):
    source, site = support.copy_of_project(tmp_path / "source"), tmp_path / "site"
    install = ("install", "--no-deps", "--no-build-isolation", "--target", site, source)
    support.run(sys.executable, "-m", "pip", *install, PYTHONPATH=None, cwd="/")
    shutil.copytree(support.ROOT / "tests", site / "tests")
    code = f"""
        import torch, opbuild
        from tests import adam
        from tests.optim.kernels import pretend_gpus
        assert opbuild.__file__.startswith({str(site)!r})
        pretend_gpus.install()
        results = []
        for move in (lambda params: pretend_gpus.on_gpu(params, 0), list):
            torch.manual_seed(0)
            model = torch.nn.TransformerEncoderLayer(32, 4, 300, dropout=0.0)
            model(torch.randn(5, 32)).sin().sum().backward()
            results.append(adam.after_steps(opbuild.FusedAdam(move(model.parameters()), weight_decay=0.1)))
        adam.assert_same_bits(*results)
        {LOAD}
    """
    options = {"cwd": "/", "PYTHONPATH": site, "CUDA_HOME": None, **strict("90")}
    done = python(HIDE_EVERY_NVCC + textwrap.dedent(code), **options)
    assert done.stdout.split() == ["sm_90", "built"]
    assert re.search(r"building fused_adam for sm_90 with NVRTC .*, because there is no nvcc\n", done.stderr)
    assert python(LOAD, **options, PATH="").stdout.split() == ["sm_90", "cache"]


def test_a_stale_cuda_home_means_nvrtc_unless_nvcc_is_forced():
    cuda.major()
    [op] = cli_json(*DRY_RUN, CUDA_HOME="/nowhere")["ops"]
    assert op["tools"].startswith(f"NVRTC {torch.version.cuda}")
    assert re.search(
        r"NVRTC is used because no nvcc suits: .*/nowhere/bin/nvcc\): is not a program", str(op["reasons"])
    )
    assert op["nvrtc_flags"][-1] == "--gpu-architecture=sm_90"
    assert f"driver {({12: 525, 13: 580})[cuda.major()]} or later" in str(op["reasons"])
    assert (
        "/nowhere"
        in cli_json(*DRY_RUN, ok=False, CUDA_HOME="/nowhere", OPBUILD_CUDA_COMPILER="nvcc")["error"]["found"][0]
    )


def test_a_forced_compiler_passes_over_what_the_other_built(store, cache, driver):
    variables = {"OPBUILD_PATH": store, "OPBUILD_NO_COMPILE": 1, **driver("90")}
    assert python(LOAD, OPBUILD_CUDA_COMPILER="nvrtc", **variables).stdout.split()[1] == "prebuilt"
    assert "nvrtc built it" in python(LOAD, ok=False, OPBUILD_CUDA_COMPILER="nvcc", **variables).stderr


@pytest.mark.parametrize("listed", ["All", "nonsense", "5.2 6.0 12.0+PTX"])
def test_no_list_keeps_a_stored_entry_from_the_gpu_that_it_fits(store, driver, listed):
    done = python(LOAD, OPBUILD_PATH=store, TORCH_CUDA_ARCH_LIST=listed, **driver("90"))
    assert done.stdout.split()[1] == "prebuilt"


def test_the_doctor_shows_nvrtc_and_builds_with_it(driver):
    cuda.major()
    text = support.cli("doctor", "fused_adam", CUDA_HOME="/nowhere", **driver("")).stdout
    assert re.search(r"(?s) NVRTC 1.*fused_adam: built, not run.*NVRTC is used because.*nvrtc +-std=c\+\+17", text)


def test_a_wheel_gets_fused_adam_with_no_toolkit(tmp_path):
    cuda.major()
    source = support.copy_of_project(tmp_path / "source")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source]
    variables = {"OPBUILD_PREBUILD": "fused_adam", "TORCH_CUDA_ARCH_LIST": "8.6", "CUDA_HOME": "/nowhere"}
    support.run(*command, cwd=tmp_path, PYTHONPATH=None, **variables)
    [wheel] = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    [fused] = support.libraries(tmp_path / "site/opbuild/prebuilt")
    assert not any(path.encode() in fused.read_bytes() for path in (str(tmp_path), sys.prefix, "opbuild-build"))
    assert python(LOAD, cwd=tmp_path / "site", PYTHONPATH=None, PATH="").stdout.split() == ["sm_86", "wheel"]
