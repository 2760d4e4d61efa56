import random

import pytest

from opbuild import OpBuildError
from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch, Fit


def parse(text):
    return gpu.parse_list(text, "LIST")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("12.0+PTX;8.0 9.0a", "8.0 9.0a 12.0+PTX"),
        ("10.0f, 10.0 ;", "10.0 10.0f"),
        ("ampere", "8.0 8.6+PTX"),
        ("sm_90 SM90a 90 compute_120", "9.0 9.0a 12.0+PTX"),
        ("8.6 8.6 + ptx 8.6", "8.6+PTX"),
        (" ", ""),
    ],
)
def test_lists_come_out_in_numeric_order_without_repeats(text, expected):
    assert " ".join(map(str, parse(text))) == expected


@pytest.mark.parametrize(
    "entry", ["8", "8.10", "8.0a", "9.0f", "9.0b", "Amper", "8.0+", "gfx90a", "12", "$(id)", "\u0668.\u0660"]
)
def test_a_bad_entry_is_named(entry):
    with pytest.raises(OpBuildError, match="LIST") as caught:
        parse(f"7.5;{entry}")
    assert entry in caught.value.found[0]


def test_a_huge_list_is_refused():
    with pytest.raises(OpBuildError, match="at most 1024"):
        parse("8.0 " * 100_000)


def test_any_list_survives_printing_and_renders_each_gencode_once():
    chance = random.Random(0)
    for _ in range(300):
        archs = [
            CudaArch(
                (major, chance.randrange(4)), chance.choice(["", "a", "f"]) if major > 9 else "", chance.random() < 0.3
            )
            for major in chance.choices((7, 8, 10, 12), k=chance.randint(1, 9))
        ]
        parsed = parse(chance.choice((";", " ", ", ")).join(map(str, archs)))
        assert parsed == gpu.merged(archs) == parse(gpu.label(parsed))
        wanted = {("sm", a.number) for a in archs} | {("compute", a.number) for a in archs if a.ptx}
        assert sorted(gpu.gencode(parsed)) == sorted(f"-gencode=arch=compute_{n},code={kind}_{n}" for kind, n in wanted)


@pytest.mark.parametrize(
    ("archs", "toolkit", "device", "driver", "fit"),
    [
        ("8.0", (12, 6), (8, 0), (12, 0), Fit.EXACT),
        ("8.0", (12, 6), (8, 9), (12, 0), Fit.COMPATIBLE),
        ("8.6", (12, 6), (8, 0), (12, 6), Fit.NONE),
        ("8.0", (12, 6), (8, 7), (12, 6), Fit.NONE),
        ("8.0", (13, 2), (8, 7), (13, 2), Fit.COMPATIBLE),
        ("8.7", (13, 2), (8, 9), (13, 2), Fit.NONE),
        ("8.0+PTX", (12, 6), (8, 7), (12, 6), Fit.PTX),
        ("8.0", (13, 0), (8, 0), (12, 8), Fit.NONE),
        ("8.0", (12, 6), (9, 0), (12, 6), Fit.NONE),
        ("8.0+PTX", (12, 6), (12, 0), (12, 8), Fit.PTX),
        ("8.0+PTX", (12, 6), (9, 0), (12, 4), Fit.NONE),
        ("9.0a", (12, 6), (9, 0), (12, 6), Fit.EXACT),
        ("9.0a+PTX", (12, 6), (10, 0), (13, 0), Fit.NONE),
        ("10.0a", (13, 0), (10, 3), (13, 0), Fit.NONE),
        ("10.0f", (13, 0), (10, 3), (13, 0), Fit.COMPATIBLE),
        ("10.0f+PTX", (13, 0), (12, 0), (13, 0), Fit.NONE),
    ],
)
def test_the_runs_on_rule(archs, toolkit, device, driver, fit):
    assert gpu.fit(parse(archs), toolkit, device, driver) is fit


@pytest.mark.parametrize(
    ("archs", "device", "image"),
    [
        ("8.0 8.6 9.0+PTX", (8, 9), "sm_86"),
        ("7.5+PTX 8.0 9.0+PTX", (8, 6), "sm_80"),
        ("7.5+PTX 8.0 9.0+PTX", (12, 0), "compute_90"),
        ("9.0 9.0a", (9, 0), "sm_90a"),
        ("8.0+PTX 9.0a+PTX", (10, 0), "compute_80"),
        ("8.0 9.0+PTX", (7, 5), None),
    ],
)
def test_a_device_gets_the_closest_image_that_runs_on_it(archs, device, image):
    assert gpu.best_image(parse(archs), (13, 0), device, (13, 0)) == image


def test_rubin_means_what_it_does_for_torch():
    assert gpu.parse_list("Rubin", "the list") == gpu.parse_list("10.7+PTX", "the list")
