"""What import-linter cannot see: words."""

import re

from tests import support

PACKAGE = support.ROOT / "opbuild"
BUILDER = ("base", "toolchain", "cache", "jit")


def files_with(pattern, *parts):
    files = [file for part in parts for file in PACKAGE.glob(part)]
    assert files
    return {str(file.relative_to(PACKAGE)) for file in files if re.search(pattern, file.read_text())}


def test_the_builder_knows_no_op():
    builder = [f"{package}/**/*.py" for package in BUILDER]
    assert not files_with("(?i)adam", *builder, "errors.py")


def test_one_module_starts_processes():
    assert files_with(r"posix_spawn|os\.(fork|system|popen|spawn)|Popen", "**/*.py") == {"base/system/children.py"}


def test_only_the_integrations_look_at_a_callers_frame_or_at_the_heap():
    readers = files_with(r"_getframe|walk_stack|\bf_back|inspect\.(stack|currentframe)|gc\.get_", "**/*.py")
    assert readers
    assert not {file for file in readers if "/integrations/" not in file}


def test_the_package_has_at_most_ten_folders_and_the_tests_mirror_them():
    def folders(root):
        return {file.relative_to(root).parts[0] for file in root.glob("*/**/*.py")}

    assert len(folders(PACKAGE)) <= 10
    assert folders(support.ROOT / "tests") == folders(PACKAGE)


def test_an_installed_package_named_tests_does_not_take_the_place_of_ours(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/__init__.py").touch()
    support.python("import tests.tiny", PYTHONPATH=f"{support.ROOT}:{tmp_path}")
