import pytest

from opbuild import OpBuildError
from opbuild.base.targets import cpu, macros
from opbuild.jit.loading import selection
from opbuild.toolchain.cpu import Cpu, decode_x86

V4, V3, BASE = cpu.levels_for("x86_64")

# CPUID as (highest leaf, leaf 1 ecx, leaf 7 ebx, leaf 0x80000001 ecx), and XCR0.
SKYLAKE_SERVER = (0x16, 0x7FFEFBFF, 0xD39FFFFB, 0x121)
HASWELL = (0x0D, 0x7FFAFBFF, 0x000027AB, 0x21)
MACHINES = {
    "Skylake server": (SKYLAKE_SERVER, 0xE7, "x86-64-v4"),
    "Skylake server, the OS saves no zmm": (SKYLAKE_SERVER, 0x07, "x86-64-v3"),
    "Knights Landing, AVX-512 without BW": ((0x0D, 0x7FF8F3BF, 0x1C0D23AB, 0x121), 0xE7, "x86-64-v3"),
    "Haswell": (HASWELL, 0x07, "x86-64-v3"),
    "Haswell, the OS saves no ymm": (HASWELL, 0x03, "x86-64"),
    "Haswell, FMA hidden": ((0x0D, 0x7FFAFBFF & ~(1 << 12), 0x27AB, 0x21), 0x07, "x86-64"),
    "Skylake server, F16C hidden": ((0x16, 0x7FFEFBFF & ~(1 << 29), 0xD39FFFFB, 0x121), 0xE7, "x86-64"),
    "leaf 7 is beyond the highest, and reads as junk": ((0x05, 0x7FFAFBFF, 0xFFFFFFFF, 0x21), 0xE7, "x86-64"),
    "Nehalem, where XGETBV is illegal": ((0x0B, 0x009CE3BD, 0, 0x01), None, "x86-64"),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_target_follows_the_features_and_the_os(name):
    (highest, one, seven, extended), state, best = MACHINES[name]
    leaves = {0: (highest,), 1: (0, 0, one), 7: (0, seven), 0x80000000: (0x80000008,), 0x80000001: (0, 0, extended)}

    def cpuid(leaf, subleaf):
        return (*leaves.get(leaf, ()), 0, 0, 0, 0)[:4]

    features = decode_x86(cpuid, lambda: state or pytest.fail("illegal instruction"))
    targets, reasons = selection.runnable_targets(Cpu("x86_64", features, (2, 36)))
    assert targets[0].name == best
    assert len(targets) + len(reasons) == 3


@pytest.mark.parametrize(
    ("machine", "features", "best"),
    [("aarch64", {"sve"}, "armv8-a+sve"), ("aarch64", (), "armv8-a"), ("ppc64le", (), "generic")],
)
def test_other_machines_get_their_own_targets(machine, features, best):
    assert selection.runnable_targets(Cpu(machine, frozenset(features), ()))[0][0].name == best


def test_an_override_can_lower_but_never_raise():
    haswell = Cpu("x86_64", V3.features, ())
    assert selection.runnable_targets(haswell, BASE)[0] == (BASE,)
    for beyond, reason in ((V4, "lacks avx512bw"), (cpu.TABLE[-1], "is for aarch64")):
        with pytest.raises(OpBuildError, match=reason):
            selection.runnable_targets(haswell, beyond)


@pytest.mark.parametrize(
    ("typed", "name"), [(" AVX2 ", "x86-64-v3"), ("x86_64_v4", "x86-64-v4"), ("SVE", "armv8-a+sve")]
)
def test_targets_are_read_as_people_type_them(typed, name):
    assert cpu.parse(typed, "x86_64", "test").name == name


def test_generic_is_held_to_the_baseline():
    forced = {"__x86_64__": "1", "__AVX2__": "1"}
    assert macros.why_not_honoured(cpu.generic("x86_64"), forced, exact_math=True) == "forces avx2, beyond generic"
    assert not macros.why_not_honoured(cpu.generic("ppc64le"), {"__powerpc64__": "1"}, exact_math=True)


def test_a_fixed_sve_length_is_not_portable_sve():
    defined = {"__aarch64__": "1", "__ARM_FEATURE_SVE": "1", "__ARM_FEATURE_SVE_BITS": "512"}
    assert "fixed-length" in macros.why_not_honoured(cpu.parse("sve", "", ""), defined, exact_math=True)
