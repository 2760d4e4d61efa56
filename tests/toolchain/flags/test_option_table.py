"""The table of the compilers' options."""

import pytest

from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama.cpp").mkdir()
    for name in ("a.s", "x.o", "start.asm", "f.F95"):
        (tmp_path / name).touch()


@pytest.mark.parametrize(
    "flags", ["-Wl,-Bsymbolic -B/usr/bin x.o", "-Wl,-rpath,llama.cpp", "-Xlinker -x x.o", "-T a.s", "-L llama.cpp"]
)
def test_ordinary_link_flags_can_be_tracked(files, flags):
    assert not options.why_untrackable(flags.split(), is_link=True)


@pytest.mark.parametrize("flags", ["-fprofile-use=folder", "-fmodules", "a.s", "f.F95", "-x assembler start.asm"])
def test_flags_that_read_unlisted_files_cannot_be_tracked(files, flags):
    assert options.why_untrackable(flags.split(), is_link=True)


def test_a_profile_that_is_named_by_its_file_can_be_tracked():
    assert not options.why_untrackable([f"-fprofile-use={__file__}"])


@pytest.mark.parametrize(
    ("flag", "holds_paths"), [("-Xcompiler=-O2,-g", True), ("-lineinfo", True), ("-gencode=arch=compute_80", False)]
)
def test_debug_flags_are_told_from_others_that_start_alike(flag, holds_paths):
    assert options.any_has(Trait.HOLDS_PATHS, [flag]) == holds_paths


def test_an_option_goes_with_its_value_and_one_for_another_tool_stays():
    words = ["-MMD", "-MF", "x.d", "-Xclang", "-MD", "--dependency-output=y.d", "-O2"]
    assert options.without(Trait.DEPFILE, words) == ("-Xclang", "-MD", "-O2")
