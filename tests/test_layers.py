"""What import-linter cannot see: words."""

import re

from tests import support

PACKAGE = support.ROOT / "opbuild"
BUILDER = ("loader", "library", "objects", "store", "deps", "flags", "toolchain", "system", "targets", "diagnostics")


def files_with(pattern, *parts):
    files = [file for part in parts for file in PACKAGE.glob(part)]
    assert files
    return {str(file.relative_to(PACKAGE)) for file in files if re.search(pattern, file.read_text())}


def test_the_builder_knows_no_op():
    builder = [f"{package}/**/*.py" for package in BUILDER]
    assert not files_with("(?i)adam", *builder, "errors.py", "settings.py")


def test_one_module_starts_processes():
    assert files_with(r"posix_spawn|os\.(fork|system|popen|spawn)|Popen", "**/*.py") == {"system/children.py"}


def test_only_the_optimizers_and_the_hooks_for_setup_scripts_look_at_their_callers():
    readers = {"optim/accelerate_swap.py", "optim/wrappers.py", "deepspeed/optimizers.py"}
    readers |= {"system/site/sitecustomize.py", "packages/setup_py/gpus.py"}
    assert files_with(r"_getframe|walk_stack|inspect\.(stack|currentframe)", "**/*.py") == readers


def test_an_installed_package_named_tests_does_not_take_the_place_of_ours(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/__init__.py").touch()
    support.python("import tests.tiny", PYTHONPATH=f"{support.ROOT}:{tmp_path}")
