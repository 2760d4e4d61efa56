"""docs/reference.md says what the code has, and all of it."""

import dataclasses
import inspect
import re

import torch

import opbuild
from opbuild import build_backend, cpp_extension
from opbuild.base import settings
from opbuild.cli import main
from tests import support

PAGE = (support.ROOT / "docs/reference.md").read_text()


def described(name, value):
    """The name, and for a function or a class its parameters without annotations."""
    if not callable(value):
        return name
    listed = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in listed])}"


def public_names():
    names = {f"opbuild.{name}": getattr(opbuild, name) for name in opbuild.__all__ if name != "DeepSpeedCPUAdam"}
    names |= {f"opbuild.cpp_extension.{name}": getattr(cpp_extension, name) for name in cpp_extension.__all__}
    return names | {"opbuild.build_backend.shipping": build_backend.shipping}


def test_it_has_the_signature_of_each_public_function_and_class():
    blocks = "".join(re.findall(r"(?s)```\n(.*?)```", PAGE)).replace("\n    ", " ")
    assert sorted(blocks.splitlines()) == sorted(described(*each) for each in public_names().items())


def test_it_has_each_member_that_a_public_class_adds():
    listed = re.findall(r"`(([A-Z]\w+)\.(\w+)[^`]*)`", PAGE)
    for text, class_name, member in listed:
        assert text == described(f"{class_name}.{member}", getattr(getattr(opbuild, class_name), member))
    classes = [kind for kind in public_names().values() if inspect.isclass(kind) and kind is not opbuild.OpBuildError]
    for kind in classes:
        members = {name for name in dir(kind) if name[0] != "_"} - {*dir(torch.optim.Optimizer), "defaults"}
        inherited = {member for _, class_name, member in listed if issubclass(kind, getattr(opbuild, class_name))}
        assert members <= inherited | {"adam_w_mode", "optim_bits"}, kind


def test_it_has_the_fields_of_the_exception_and_of_a_loaded_op():
    fields = [*vars(opbuild.OpBuildError("summary")), *dataclasses.asdict(opbuild.load("cpu_adam").info)]
    prose = PAGE.partition("## The keys")[0]
    assert [name for name in fields if f"`{name}`" not in prose] == []


def keys_of(row):
    [cell] = re.findall(rf"(?m)^\| (?:[^|]*, )?`?{re.escape(row)}`?(?:, [^|]*)? \| (.*) \|$", PAGE)
    shared = [key for other in re.findall(r"those of (an? \w+)", cell) for key in keys_of(other)]
    return {*re.findall(r"`(\w+)`", cell), *shared}


def test_it_has_the_keys_of_each_json_report(cache, driver, tmp_path):
    # A torch that is quick to fail lets the doctor fill in every section without the wait.
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise OSError")
    (tmp_path / "torch/version.py").write_text("__version__, cuda = '2.9.0', '12.8'")
    prebuild = support.cli_json("prebuild", support.TINY)
    listing = support.cli_json("cache", "list")
    variables = {"PYTHONPATH": f"{tmp_path}:{support.ROOT}", "CUDA_HOME": "/nowhere", **driver("90")}
    doctor = support.cli_json("doctor", "cpu_adam", ok=False, **variables)
    cleared = support.cli_json("cache", "clear")
    found = {
        "prebuild": prebuild,
        "prebuild.ops[]": prebuild["ops"][0],
        "a plan": doctor["ops"]["cpu_adam"]["plan"],
        "an error": support.cli_json("prebuild", "--cpu-target", "z80", ok=False)["error"],
        "cache list": listing,
        "cache list.entries[]": listing["entries"][0],
        "cache list.objects[]": listing["objects"][0],
        "cache prune": support.cli_json("cache", "prune"),
        "cache clear": cleared,
        "an item": cleared["removed"][0],
        "doctor": doctor,
        "doctor.ops.*": doctor["ops"]["cpu_adam"],
        "doctor.torch.nvrtc": doctor["torch"]["nvrtc"],
        **{f"doctor.{name}": doctor[name] for name in ("cpu", "driver", "torch", "threads")},
        **{f"doctor.{name}[]": doctor[name][0] for name in ("gpus", "compilers", "toolkits", "stores")},
    }
    assert {row: set(report) for row, report in found.items()} == {row: keys_of(row) for row in found}


def test_the_manual_names_each_setting_and_each_option_of_the_commands(capsys):
    manual = "".join(
        (support.ROOT / "docs" / page).read_text() for page in ("building.md", "cache.md", "installing.md")
    )
    options = set()
    for command in ("pip", "uv", "prebuild", "doctor", "run", "cache list", "cache prune", "cache clear"):
        try:
            main.main([*command.split(), "--help"])
        except SystemExit:
            options |= set(re.findall(r"(?m)^  (--[a-z-]+)", capsys.readouterr().out))
    assert len(options) >= 10
    assert [name for name in (*settings.OWN, *options) if name not in manual] == []
