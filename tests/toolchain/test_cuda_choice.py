from dataclasses import replace

import pytest

from opbuild import OpBuildError
from opbuild.base.targets import gpu
from opbuild.toolchain.cuda import cuda_choice
from opbuild.toolchain.cuda.nvrtc import Nvrtc
from opbuild.toolchain.cuda.toolkit import Toolkit, parse_capabilities

_OLD = "sm_50 sm_52 sm_53 sm_60 sm_61 sm_62 sm_70 sm_72 sm_75 sm_80 sm_86 sm_87"
_LISTS = {
    (11, 5): f"sm_35 sm_37 {_OLD}",
    (12, 6): f"{_OLD} sm_89 sm_90",
    (12, 8): f"{_OLD} sm_89 sm_90 sm_100 sm_101 sm_120",
    (13, 0): "sm_75 sm_80 sm_86 sm_87 sm_88 sm_89 sm_90 sm_100 sm_110 sm_103 sm_120 sm_121",
}
# "12.6" is that nvcc, "12.6!" the same as named by CUDA_HOME, and "rtc12.6" that NVRTC.
COMPILERS = {gpu.dotted(v): Toolkit("nvcc", "PATH", v, parse_capabilities(text)) for v, text in _LISTS.items()}
for name, kit in list(COMPILERS.items()):
    COMPILERS[f"{name}!"] = replace(kit, origin="CUDA_HOME", chosen_by_user=True)
    COMPILERS[f"rtc{name}"] = Nvrtc("libnvrtc", kit.version, kit.capabilities)
CARDS = {
    "P400": (6, 1),
    "V100": (7, 0),
    "T4": (7, 5),
    "A100": (8, 0),
    "RTX3090": (8, 6),
    "RTX4090": (8, 9),
    "H100": (9, 0),
    "RTX5090": (12, 0),
}
CONTAINER = "5.2 6.0 6.1 7.0 7.5 8.0 8.6 9.0+PTX"


def choose(cards, driver, compilers, listed="", **options):
    gpus = gpu.Gpus(tuple((name, CARDS[name]) for name in cards.split()), driver)
    request = cuda_choice.CudaRequest("fused_adam", gpus, gpu.parse_list(listed, ""), **options)
    choices, rejections = cuda_choice.choose([COMPILERS[name] for name in compilers.split()], request)
    return choices[0], rejections


@pytest.mark.parametrize(
    ("cards", "driver", "compilers", "listed", "chosen", "archs"),
    [
        ("T4", (11, 4), "13.0 12.6 11.5", "", "11.5", "sm_75"),
        ("V100", (13, 0), "13.0 12.6", "", "12.6", "sm_70"),
        ("RTX3090", (12, 2), "13.0 12.8", "", "12.8", "sm_86"),
        ("A100 H100 A100", (13, 0), "11.5 13.0", "", "13.0", "sm_80,sm_90"),
        ("H100", (12, 4), "11.5", "", "11.5", "sm_87+PTX"),
        ("RTX4090", (12, 4), "11.5", "", "11.5", "sm_86"),
        ("RTX5090", (12, 8), "11.5 12.6 12.8", "", "12.8", "sm_120"),
        ("RTX5090", (12, 8), "12.6 13.0", "", "12.6", "sm_90+PTX"),
        ("RTX5090", (13, 0), "12.6! 13.0", "", "12.6!", "sm_90+PTX"),
        ("H100", (13, 0), "13.0", "8.0", "13.0", "sm_80,sm_90"),
        ("H100", (13, 0), "13.0", "9.0a", "13.0", "sm_90a"),
        ("", None, "12.8 13.0", "10.0f", "13.0", "sm_100f"),
        ("", None, "12.6", "", "12.6", "sm_70,sm_75,sm_80,sm_86,sm_89,sm_90+PTX"),
        # nvcc comes first wherever it suits, and NVRTC wherever it does not.
        ("RTX4090", (12, 6), "11.5 rtc12.6", "", "11.5", "sm_86"),
        ("A100", (13, 0), "13.0 rtc12.6", CONTAINER, "13.0", "sm_80"),
        ("H100", (12, 2), "rtc12.6", "", "rtc12.6", "sm_90"),
        ("H100", (12, 2), "13.0 rtc12.6", "", "rtc12.6", "sm_90"),
        ("H100", (12, 2), "13.0! 12.8 rtc12.6", "", "rtc12.6", "sm_90"),
        ("RTX5090", (13, 0), "12.6 rtc13.0", "", "rtc13.0", "sm_120"),
        # A display card is covered if any compiler can, and left out if none.
        ("H100 P400", (13, 0), "13.0 rtc13.0", "", "13.0", "sm_90"),
        ("H100 P400", (13, 0), "13.0 rtc12.6", "", "rtc12.6", "sm_61,sm_90"),
    ],
)
def test_the_compiler_and_architectures_suit_the_machine(cards, driver, compilers, listed, chosen, archs):
    choice, _ = choose(cards, driver, compilers, listed)
    assert (choice.compiler, gpu.label(choice.archs)) == (COMPILERS[chosen], archs)


@pytest.mark.parametrize(
    ("compilers", "chosen", "driver"),
    [
        ("13.0 11.5 12.6 rtc12.6", "12.6", 525),
        ("13.0 rtc12.6", "rtc12.6", 525),
        ("13.0", "13.0", 580),
        ("13.0! 12.6 rtc12.6", "13.0!", 580),
    ],
)
def test_with_no_driver_known_torchs_major_version_wins_and_the_driver_is_named(compilers, chosen, driver):
    choice, _ = choose("", None, compilers, "8.0", torch_cuda=(12, 6))
    assert choice.compiler is COMPILERS[chosen]
    assert f"driver {driver} or later" in choice.notes[0]


def test_a_list_that_cannot_be_built_whole_keeps_only_what_a_gpu_needs():
    choice, _ = choose("H100", (13, 0), "13.0", "5.2 8.0 9.0a", required=gpu.parse_list("9.0a", ""))
    assert (gpu.label(choice.archs), gpu.label(choice.dropped)) == ("sm_90a", "sm_52,sm_80")


def test_each_compiler_that_is_passed_over_has_its_reason():
    assert list(map(str, choose("V100", (12, 2), "13.0 12.6")[1])) == ["nvcc 13.0 (PATH: nvcc): builds sm_75 to sm_121"]
    assert "nvcc 12.6 (PATH: nvcc): has only PTX" in choose("RTX5090", (13, 0), "12.6 rtc13.0")[1][0].text


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("V100", (13, 0), "13.0"), {}, r"V100 \(sm_70\).*up to 12.x.*builds sm_75 to sm_121"),
        (("A100", (12, 2), "13.0"), {}, r"up to 12.x \(for this driver\).*needs a newer driver"),
        (("RTX5090", (12, 4), "12.6"), {}, "12.8 or later.*PTX from CUDA 12.6 needs a newer driver"),
        (("", None, "11.5", "12.0"), {}, "12.8 or later.*cannot build 12.0; it builds sm_35 to sm_87.*take that entry"),
        (("A100", (12, 2), "13.0! 12.6"), {}, "unset CUDA_HOME, which wins over nvcc 12.6"),
        (("A100", (13, 0), "12.6"), {"torch_cuda": (13, 0), "must_match_torch": True}, "not match torch's CUDA 13.0"),
        (("V100", (13, 0), "13.0"), {"torch_cuda": (13, 0), "must_match_torch": True}, "and also 12.x or earlier"),
        (("T4", (13, 0), "13.0"), {"oldest_gpu": (8, 0)}, "compute capability 8.0 or later"),
    ],
)
def test_a_refusal_names_what_is_needed(arguments, options, message):
    with pytest.raises(OpBuildError, match=f"(?s){message}"):
        choose(*arguments, **options)


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "advice"),
    [((13, 0), (13, 0), "[cuda] extra"), ((12, 2), (12, 6), "cuda-nvcc=12"), ((13, 0), (12, 6), "cuda-nvcc=12")],
)
@pytest.mark.parametrize("must_match_torch", [False, True])
def test_the_advice_fits_this_torch_and_driver(driver, torch_cuda, advice, must_match_torch):
    with pytest.raises(OpBuildError, match="no nvcc") as caught:
        choose("A100", driver, "", torch_cuda=torch_cuda, must_match_torch=must_match_torch)
    assert advice in caught.value.fix
