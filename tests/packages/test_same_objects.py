"""An object is the one that a build with nothing cached would make, under a setup.py and at run time alike."""

import shutil
import sys
import time
from pathlib import Path

import pytest

from opbuild.toolchain import torch_build
from tests import support
from tests.projects import module, project

pytestmark = pytest.mark.slow

LOAD = "from opbuild.cpp_extension import load; print(load('demo', ['demo.cpp']).number)"
BUILDER = """
import opbuild
class Builder(opbuild.OpBuilder):
    def __init__(self): super().__init__("demo")
    def absolute_name(self): return "demo"
    def sources(self): return [__file__.replace("builder.py", "demo.cpp")]
"""


def built_in_place(folder, *names, **variables):
    """Build under `opbuild run`, and return the numbers of the modules."""
    support.cli("run", "--", sys.executable, "setup.py", "build_ext", "--inplace", cwd=folder, **variables)
    code = f"import torch, {', '.join(names)}; print({', '.join(f'{name}.number' for name in names)})"
    return list(map(int, support.python(code, cwd=folder, **variables).stdout.split()))


def with_linked_files(original, copy):
    """Make a folder of links to all that `original` holds."""
    copy.mkdir(parents=True)
    for path in original.iterdir():
        (copy / path.name).symlink_to(path)
    return copy


@pytest.fixture
def patchable_torch(tmp_path):
    """Variables for a torch with one header of its own, and that header."""
    real = torch_build.probe().folder
    torch = with_linked_files(real, tmp_path / "site/torch")
    (torch / "include").unlink()
    header = with_linked_files(real / "include", torch / "include") / "patched.h"
    header.write_text("#define N 1")
    return {"PYTHONPATH": f"{torch.parent}:{support.ROOT}"}, header


def test_a_patched_header_of_torchs_is_noticed_by_a_setup_script(tmp_path, cache, patchable_torch):
    variables, header = patchable_torch
    folder = project(tmp_path / "a", files={"demo.cpp": module("demo", "N", "#include <patched.h>")})
    assert built_in_place(folder, "demo", **variables) == [1]
    header.write_text("#define N 2")
    assert built_in_place(folder, "demo", **variables) == [2]


def test_a_patched_header_of_torchs_is_noticed_by_prebuild_and_by_a_load_that_builds(tmp_path, cache, patchable_torch):
    variables, header = patchable_torch
    variables["PYTHONPATH"] += f":{tmp_path}"
    (tmp_path / "demo.cpp").write_text(module("demo", "N", "#include <patched.h>"))
    (tmp_path / "builder.py").write_text(BUILDER)
    for number, is_built in ((1, True), (1, False), (2, True)):
        header.write_text(f"#define N {number}")
        assert ("building demo" in support.cli("prebuild", "builder:Builder", **variables).stderr) == is_built
        assert (
            support.python("import builder; print(builder.Builder().load().number)", **variables).stdout
            == f"{number}\n"
        )

    header.write_text("#define N 3")
    shutil.rmtree(cache / "opbuild-v1/ops")
    assert support.python("import builder; print(builder.Builder().load().number)", **variables).stdout == "3\n"


def test_an_upgrade_of_a_header_that_pip_has_put_among_pythons_is_noticed(tmp_path, cache):
    import sysconfig

    # Outside a venv, pip installs a package's headers there. A mount keeps this test out of the real folder.
    real = Path(sysconfig.get_path("include"))
    include = shutil.copytree(real, tmp_path / "include")
    (include / "helper").mkdir()
    folder = project(tmp_path / "a", files={"demo.cpp": module("demo", "N", "#include <helper/n.h>")})
    build = '"$0" -m opbuild run -- "$0" setup.py -q build_ext --inplace >/dev/null'
    show = """"$0" -c 'import torch, demo; print(demo.number)' && "$0" -c "$3" """
    for number in (1, 2):
        (include / "helper/n.h").write_text(f"#define N {number}")
        done = support.with_own_mounts(f'mount --bind "$1" "$2" && {build} && {show}', include, real, LOAD, cwd=folder)
        assert done.stdout.split() == [str(number)] * 2


WRAPS = {
    "its own method": """
        def build_extensions(self):
            build_one = self.build_extension
            self.build_extension = lambda extension: (configure(extension.name), build_one(extension))
            super().build_extensions()
    """,
    "another method": """
        def get_ext_fullpath(self, name):
            configure(name)
            return super().get_ext_fullpath(name)
    """,
}


@pytest.mark.parametrize("wrapped", WRAPS)
def test_a_header_that_the_script_rewrites_before_each_extension_reaches_each(tmp_path, cache, wrapped):
    configure = "def configure(name): open('config.h', 'w').write('#define N ' + name[-1])"
    before = f"{configure}\nclass Own(BuildExtension):{WRAPS[wrapped]}"
    files = {f"{name}.cpp": module(name, "N", '#include "config.h"') for name in ("m1", "m2")}
    extensions = "[CppExtension(name, [name + '.cpp']) for name in ('m1', 'm2')]"
    folder = project(tmp_path / "a", files=files, extensions=extensions, before=before, command="Own")
    assert built_in_place(folder, "m1", "m2") == [1, 2]


def test_a_source_that_reads_the_clock_gets_the_time_of_each_build(tmp_path, cache):
    seconds = "(__TIME__[3] * 10 + __TIME__[4]) * 60 + __TIME__[6] * 10 + __TIME__[7]"
    folder = project(tmp_path / "a", files={"demo.cpp": module("demo", seconds)})
    first = built_in_place(folder, "demo")
    time.sleep(1)
    assert built_in_place(folder, "demo") != first
    assert not list(cache.glob("*/objects/*/*/*/unit.o"))
