from dataclasses import replace

import pytest

from opbuild import OpBuildError, plan_cuda
from opbuild.probe.toolkit import Toolkit, parse_capabilities
from opbuild.targets import gpu

_OLD = "sm_50 sm_52 sm_53 sm_60 sm_61 sm_62 sm_70 sm_72 sm_75 sm_80 sm_86 sm_87"
_LISTS = {
    (11, 5): f"sm_35 sm_37 {_OLD}",
    (12, 6): f"{_OLD} sm_89 sm_90",
    (12, 8): f"{_OLD} sm_89 sm_90 sm_100 sm_101 sm_120",
    (13, 0): "sm_75 sm_80 sm_86 sm_87 sm_88 sm_89 sm_90 sm_100 sm_110 sm_103 sm_120 sm_121",
}
KITS = {gpu.dotted(v): Toolkit("nvcc", "PATH", v, parse_capabilities(text)) for v, text in _LISTS.items()}
CARDS = {
    "T4": (7, 5),
    "V100": (7, 0),
    "RTX3090": (8, 6),
    "A100": (8, 0),
    "H100": (9, 0),
    "RTX5090": (12, 0),
    "RTX4090": (8, 9),
}


def choose(cards, driver, kits, asked="", **options):
    gpus = gpu.Gpus(tuple((name, CARDS[name]) for name in cards.split()), driver)
    toolkits = [replace(KITS[name.strip("!")], chosen_by_user="!" in name) for name in kits.split()]
    return plan_cuda.choose("fused_adam", toolkits, gpu.parse_list(asked, ""), gpus, **options)[0]


@pytest.mark.parametrize(
    ("cards", "driver", "kits", "asked", "version", "archs"),
    [
        ("T4", (11, 4), "13.0 12.6 11.5", "", "11.5", "sm_75"),
        ("V100", (13, 0), "13.0 12.6", "", "12.6", "sm_70"),
        ("RTX3090", (12, 2), "13.0 12.8", "", "12.8", "sm_86"),
        ("A100 H100 A100", (13, 0), "11.5 13.0", "", "13.0", "sm_80,sm_90"),
        ("H100", (12, 4), "11.5", "", "11.5", "sm_87+PTX"),
        ("RTX4090", (12, 4), "11.5", "", "11.5", "sm_86"),
        ("RTX5090", (12, 8), "11.5 12.6 12.8", "", "12.8", "sm_120"),
        ("RTX5090", (12, 8), "12.6 13.0", "", "12.6", "sm_90+PTX"),
        ("RTX5090", (13, 0), "12.6! 13.0", "", "12.6", "sm_90+PTX"),
        ("H100", (13, 0), "13.0", "8.0", "13.0", "sm_80,sm_90"),
        ("H100", (13, 0), "13.0", "9.0a", "13.0", "sm_90a"),
        ("", None, "12.8 13.0", "10.0f", "13.0", "sm_100f"),
        ("", None, "12.6", "", "12.6", "sm_70,sm_75,sm_80,sm_86,sm_89,sm_90+PTX"),
    ],
)
def test_the_toolkit_and_architectures_suit_the_machine(cards, driver, kits, asked, version, archs):
    choice = choose(cards, driver, kits, asked)
    assert (gpu.dotted(choice.toolkit.version), gpu.label(choice.archs)) == (version, archs)


def test_each_rejected_toolkit_has_its_reason():
    assert choose("V100", (12, 2), "13.0 12.6").reasons == ("not nvcc 13.0 (PATH: nvcc): builds sm_75 to sm_121",)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("V100", (13, 0), "13.0"), {}, r"V100 \(sm_70\).*up to 12.x.*builds sm_75 to sm_121"),
        (("A100", (12, 2), "13.0"), {}, r"up to 12.x \(for this driver\).*needs a newer driver"),
        (("RTX5090", (12, 4), "12.6"), {}, "12.8 or later.*PTX from CUDA 12.6 needs a newer driver"),
        (("", None, "11.5", "12.0"), {}, "12.8 or later.*cannot build 12.0; it builds sm_35 to sm_87"),
        (("A100", (12, 2), "13.0! 12.6"), {}, "unset PATH, which wins over nvcc 12.6"),
        (("A100", (13, 0), ""), {}, r"no nvcc.*\[cuda\] extra"),
        (("A100", (13, 0), "12.6"), {"torch_cuda": (13, 0)}, "does not match torch's CUDA 13.0"),
        (("T4", (13, 0), "13.0"), {"oldest": (8, 0)}, "compute capability 8.0 or later"),
    ],
)
def test_a_refusal_names_what_is_needed(arguments, options, message):
    with pytest.raises(OpBuildError, match=f"(?s){message}"):
        choose(*arguments, **options)
