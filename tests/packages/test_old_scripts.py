"""Setup scripts and sources that were written for an older torch, an older CUDA, or a machine with a GPU."""

import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from opbuild.base.system import elf
from opbuild.base.targets import gpu
from opbuild.packages.setup_py import pretend_gpus
from opbuild.packages.setup_py.old_sources import OldSources
from opbuild.toolchain import torch_build
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.cuda import arch_mends, cuda_choice, stubs, toolkit
from tests import cuda, projects, support
from tests.projects import KERNEL, project

SETUP = (sys.executable, "setup.py", "build_ext", "--inplace")
QUICK = {"CFLAGS": "-O0 -g0", "CXXFLAGS": "-O0 -g0"}


def build(folder, *options, **variables):
    return support.cli("run", *options, "--", *SETUP, cwd=folder, **QUICK | variables).stderr


def number(folder, **variables):
    return int(support.python("import torch, demo; print(demo.number)", cwd=folder, **variables).stdout)


def images(folder, name="demo"):
    return {*cuda.images(*folder.glob(f"{name}*.so"))}


def with_kernel(folder, kernel=KERNEL, flags=(), **options):
    extensions = f"[CUDAExtension('demo', ['k.cu'], extra_compile_args={{'nvcc': {list(flags)}}})]"
    return project(folder, files={"k.cu": kernel}, extensions=extensions, **options)


ASKS_ABOUT_THE_GPU = """
properties = torch.cuda.get_device_properties(torch.device("cuda:0"))
for name in dir(torch._C._CudaDeviceProperties):
    name.startswith("_") or getattr(properties, name)
torch.cuda.init(), torch.cuda.set_device(0), torch.cuda.synchronize(), torch.cuda.empty_cache()
with torch.cuda.device(0):
    assert torch.cuda.mem_get_info()[1] == properties.total_memory
assert torch.cuda.get_arch_list() and torch.cuda.get_device_name() and torch.cuda.memory_allocated() == 0
assert not torch.cuda.is_bf16_supported(including_emulation=False)
open("count.h", "w").write(f"#define COUNT {properties.multi_processor_count}")
"""


@pytest.mark.slow
@pytest.mark.every_torch
def test_a_script_may_ask_anything_about_a_named_gpu(env, tmp_path):
    if not torch_build.probe().cuda:
        pytest.skip("needs a CUDA build of torch")
    files = {"demo.cpp": projects.module("demo", "COUNT", f'#include "count.h"\n{projects.USES_TORCH}')}
    said = env.install(project(tmp_path / "a", files=files, before=ASKS_ABOUT_THE_GPU), "--cuda-arch", "7.5")
    line = f"multi_processor_count under --cuda-arch, and may compile in the made-up value {env.number()}\n"
    assert said.count(line) == 1


def test_a_figure_that_is_true_of_every_such_gpu_is_not_announced():
    said = []
    properties = pretend_gpus.answers(gpu.parse_list("9.0 8.6", ""), said.append)["get_device_properties"]
    assert (properties().minor, properties("cuda:1").major, properties(1).warp_size, said) == (6, 9, 32, [])


@pytest.mark.parametrize(
    ("dropped", "built", "heirs"),
    [
        ("-gencode=arch=compute_50,code=compute_50", "7.5 9.0", "compute_75"),
        ("-gencode arch=compute_50,code=[sm_50,compute_50]", "8.0", "compute_80"),
        ("--generate-code arch=compute_50,code=sm_50", "7.5", ""),
        ("-gencode code=sm_50,arch=compute_50", "7.5", ""),
        ("-arch=sm_60", "7.5", "compute_75"),
        ("-arch compute_60 -code sm_60", "7.5", ""),
        ("-arch=sm_60", "7.5+PTX 9.0", ""),
        ("-arch=sm_60", "9.0a", ""),
        ("-arch=sm_120", "8.0 9.0", "compute_90"),
    ],
)
def test_only_ptx_that_is_lost_finds_an_heir(dropped, built, heirs):
    assert gpu.label(arch_mends.heirs_of_ptx([tuple(dropped.split())], gpu.parse_list(built, ""))) == heirs


@pytest.mark.nvcc
@pytest.mark.parametrize("is_in_the_variable", [True, False])
def test_the_ptx_of_a_dropped_architecture_moves_to_what_is_kept(tmp_path, cache, is_in_the_variable):
    listed = "5.0+PTX;6.1;7.5"
    folder = with_kernel(tmp_path / "a", flags=() if is_in_the_variable else gpu.gencode(gpu.parse_list(listed, "")))
    said = build(folder, TORCH_CUDA_ARCH_LIST=listed if is_in_the_variable else None)
    assert (images(folder), said.count("moves to compute_75")) == ({"sm_75", "compute_75"}, 1)


@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_architectures_below_a_kernels_need_are_too_old(seed):
    choose, known = random.Random(seed), gpu.parse_list("7.0 7.5 8.0 8.6 9.0 12.0+PTX", "")
    listed, need = sorted(choose.sample(known, choose.randint(1, 6))), choose.choice(known[2:]).capability
    below = [arch for arch in listed if arch.capability < need]
    can_be_shown = need <= max(listed[-1].capability, (8, 0))
    found = below and arch_mends.too_old(listed, lambda archs: archs[0].capability >= need)
    assert found == (below if can_be_shown else [])


NEEDS_SM_80 = '__global__ void k() { asm volatile("cp.async.commit_group;"); }'
TWO_EXTENSIONS = "[CUDAExtension('plain', ['plain.cu']), CUDAExtension('demo', ['k.cu'])]"
TWO_KERNELS = {"plain.cu": KERNEL, "k.cu": NEEDS_SM_80}
ONE_AT_A_TIME = """
class OneAtATime(BuildExtension):
    def build_extension(self, extension):
        super().build_extension(extension)
"""


@pytest.mark.nvcc
def test_a_kernel_for_sm_80_takes_sm_75_out_of_the_default_list_for_every_extension(tmp_path, cache):
    said = build(folder := project(tmp_path / "a", files=TWO_KERNELS, extensions=TWO_EXTENSIONS))
    assert said.count("sm_75 is left out of the default list, as k.cu") == 1
    newer = {"sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "compute_120"}
    assert images(folder) == images(folder, "plain") == newer


@pytest.mark.nvcc
def test_the_default_list_stays_whole_once_an_extension_has_been_built_for_it(tmp_path, cache):
    options = {"extensions": TWO_EXTENSIONS, "before": ONE_AT_A_TIME, "command": "OneAtATime"}
    said = build(project(tmp_path / "a", files=TWO_KERNELS, **options), ok=False)
    assert "name only GPUs that are newer than 7.5, with `--cuda-arch LIST`" in said


@pytest.mark.nvcc
def test_the_error_names_the_entry_of_a_users_list_that_is_too_old(env, tmp_path):
    folder = with_kernel(tmp_path / "a", NEEDS_SM_80)
    said = build(folder, TORCH_CUDA_ARCH_LIST="7.5 8.0 9.0", ok=False)
    assert "in TORCH_CUDA_ARCH_LIST, name only GPUs newer than 7.5\n" in said
    assert "in --cuda-arch, name only GPUs newer than 7.5\n" in env.install(folder, "--cuda-arch=7.5", ok=False)


@pytest.mark.nvcc
def test_an_error_that_only_mentions_sm_80_costs_one_trial_and_blames_no_architecture(tmp_path, cache):
    said = build(with_kernel(tmp_path / "a", "#error Feature 'cp.async' requires .target sm_80 or higher"), ok=False)
    assert (said.count("fails, and is tried for"), "left out" in said, "correct that error" in said) == (1, False, True)


CALLS_THE_DRIVER = "#include <cuda.h>\nint version() { int found = 0; cuDriverGetVersion(&found); return found; }"


@pytest.mark.nvcc
def test_lcuda_links_without_a_driver_and_finds_the_real_one_when_it_runs(tmp_path, cache, driver):
    flags = "libraries=['cuda'], extra_link_args=['-Wl,--as-needed']"
    files = {"demo.cpp": projects.module("demo", "version()", CALLS_THE_DRIVER)}
    folder = project(tmp_path / "a", files=files, extensions=f"[CUDAExtension('demo', ['demo.cpp'], {flags})]")
    assert build(folder).count("-lcuda links to a stub") == 1
    dynamic = support.run("readelf", "-d", *folder.glob("demo*.so")).stdout
    assert ("[libcuda.so.1]" in dynamic, "opbuild-build" in dynamic) == (True, False)
    assert number(folder, **driver("90", 13010)) == 13010


@pytest.mark.nvcc
def test_a_generated_stub_has_every_name_that_the_header_may_choose():
    cuda.header_folder()
    names = elf.dynamic_names(stubs.driver_stub(Toolchain(("g++",))))
    assert all(name in names for name in ("libcuda.so.1", "cuInit", "cuMemAlloc_v2", "cuLaunchKernel_ptsz"))


def test_the_toolkits_own_stub_is_preferred_and_comes_without_its_neighbours(tmp_path):
    (tmp_path / "stubs").mkdir()
    for name in ("libcuda.so", "libcublas.so"):
        (tmp_path / "stubs" / name).write_text(name)
    kit = replace(toolkit.Toolkit("nvcc", "PATH"), library_dirs=(str(tmp_path),))
    stub = stubs.driver_stub(Toolchain(("g++",), cuda=cuda_choice.CudaChoice(kit, ())))
    assert [path.read_text() for path in stub.parent.iterdir()] == ["libcuda.so"]


@pytest.mark.parametrize("linker", ["bfd", "lld", "mold"])
def test_a_library_is_replaced_only_if_the_linker_misses_it(tmp_path, linker):
    support.need(f"ld.{linker}")
    link = ("g++", f"-fuse-ld={linker}", "-shared", "-L.", "-lalso_missing", "-Wl,-lnvToolsExt", "-o", "a.so")
    old_sources, toolchain = OldSources(tmp_path, lambda _: None), Toolchain(("g++",))
    assert "-Wl,-ldl" in old_sources.with_libraries(link, tmp_path, toolchain)
    support.run("g++", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "libnvToolsExt.so")
    assert old_sources.with_libraries(link, tmp_path, toolchain) == link


MARKS = '#include <nvToolsExt.h>\nvoid mark_{}() {{ nvtxRangePushA("a"); nvtxRangePop(); }}'
LOOKS_FOR_NVTX = "#if __has_include(<nvToolsExt.h>)\n#define FOUND 1\n#else\n#define FOUND 0\n#endif"


@pytest.mark.nvcc
def test_the_old_nvtx_becomes_nvtx3_only_in_sources_that_would_fail(tmp_path, cache):
    files = {"k.cu": MARKS.format("k"), "m.cpp": MARKS.format("m")}
    files["demo.cpp"] = projects.module("demo", "FOUND", LOOKS_FOR_NVTX)
    extensions = f"[CUDAExtension('demo', {list(files)}, libraries=['nvToolsExt'])]"
    said = build(folder := project(tmp_path / "a", files=files, extensions=extensions), TORCH_CUDA_ARCH_LIST="8.0")
    assert (said.count("comes from nvtx3"), said.count("-lnvToolsExt is left out"), number(folder)) == (1, 1, 0)


DISPATCHES = """
#include <ATen/Dispatch.h>
#include <ATen/core/DeprecatedTypeProperties.h>
{}
struct Tensor {{
  at::DeprecatedTypeProperties properties{{at::Backend::CPU, at::kDouble}};
  at::DeprecatedTypeProperties& type() {{ return properties; }}
}} x;
int size() {{ return AT_DISPATCH_FLOATING_TYPES(x.type(), "size", [] {{ return sizeof(scalar_t); }}); }}
"""
OWN_OVERLOAD = "namespace detail { template <class T> at::ScalarType scalar_type(const T&) { return at::kFloat; } }"


@pytest.mark.slow
@pytest.mark.every_torch
@pytest.mark.parametrize(("own", "size"), [("", 8), (OWN_OVERLOAD, 4)], ids=["no overload", "its own overload"])
def test_a_dispatch_on_a_tensors_type_builds_unedited_and_keeps_its_meaning(tmp_path, cache, own, size):
    files = {"demo.cpp": projects.module("demo", "size()", DISPATCHES.format(own))}
    said = build(folder := project(tmp_path / "a", files=files))
    assert (said.count("the overload that this torch has removed is added"), number(folder)) == (1, size)
    assert "1 of 1 objects came from the cache" in build(folder)


@pytest.mark.nvcc
def test_nvcc_takes_a_dispatch_on_a_tensors_type(tmp_path, cache):
    build(folder := with_kernel(tmp_path / "a", DISPATCHES.format(KERNEL)), TORCH_CUDA_ARCH_LIST="8.0")
    assert images(folder) == {"sm_80"}


@pytest.mark.parametrize(
    ("code", "is_added"),
    [
        ('AT_DISPATCH_FLOATING_TYPES_AND2(kHalf, kBFloat16,\n  inputs[0].type(), "f", f);', True),
        ('auto& kind = x->type();\nMY_DISPATCH(kind, "f", f);', True),
        ('puts("//"); AT_DISPATCH_ALL_TYPES(x.type(), "f", f);', True),
        ('// AT_DISPATCH_ALL_TYPES(x.type(), "f", f);', False),
        ('AT_DISPATCH_ALL_TYPES(x.type().scalarType(), "f", [] { g(x.type(), 1); });', False),
        ("DISPATCH_DEVICE(x.device().type(), f);", False),
    ],
)
def test_the_overload_is_added_only_for_code_that_may_need_it(tmp_path, code, is_added):
    (tmp_path / "a.cuh").write_text(code)
    words = ("g++", f"-I{torch_build.probe().header_folders[0]}", "-c", "a.cpp")
    mended = OldSources(tmp_path, lambda _: None).with_overload(words, Toolchain(("g++",)))
    assert Path(mended[1].removeprefix("-I"), "ATen/Dispatch.h").is_file()
    assert (mended != words) == is_added


@pytest.mark.slow
def test_the_advice_for_an_empty_submodule_can_be_followed(tmp_path, cache):
    def git(*words, cwd=tmp_path):
        settings = ("user.name=a", "user.email=a@example.org", "protocol.file.allow=always")
        support.run(support.need("git"), *(word for each in settings for word in ("-c", each)), *words, cwd=cwd)

    def commit(folder):
        git("add", ".", cwd=folder)
        git("commit", "-m", "Add the files", cwd=folder)

    files = {"demo.cpp": projects.module("demo", "SEVEN", "#include <glm/seven.h>")}
    extensions = "[CppExtension('demo', ['demo.cpp'], include_dirs=[os.path.abspath('third party/include')])]"
    git("init", library := project(tmp_path / "library", files={"include/glm/seven.h": "#define SEVEN 7"}))
    commit(library)
    git("init", origin := project(tmp_path / "origin", files=files, extensions=extensions))
    git("submodule", "add", library, "third party", cwd=origin)
    commit(origin)
    git("clone", origin, clone := tmp_path / "clone")

    said = build(clone, ok=False)
    assert "the git submodule third party, which is empty" in said
    git(*said.partition("run `git ")[2].partition("`")[0].split(), cwd=clone)
    build(clone)
    assert number(clone) == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "advice"), [("lib/a.h", "git clone --recursive"), ("other/a.h", "install the package that has it")]
)
def test_an_archive_is_told_of_a_submodule_only_if_the_header_belongs_there(tmp_path, cache, header, advice):
    files = {"demo.cpp": f'#include "{header}"', ".gitmodules": '[submodule "lib"]\n\tpath = lib\n'}
    assert advice in build(project(tmp_path / "a", files=files), ok=False)
