"""Makes opbuild importable in a Python of another environment, such as a project's that does not list opbuild.

sitecustomize imports this by its bare name, in any Python. So it imports little and keeps to the syntax of Python 3.6.
"""

import os
import sys

VARIABLE = "OPBUILD_LENDER"  # holds the lender's sys.prefix and then its sys.path, with a line for each
# The modules that opbuild's builds and checks import, besides torch, setuptools and pip. None is tied to one Python.
_FIRST = ("opbuild", "filelock")  # an environment's own may be too old
_LAST = ("build", "cpuinfo", "elftools", "packaging", "psutil", "pyproject_hooks", "tomli")
_OPBUILD = os.path.realpath(os.path.join(os.path.dirname(__file__), "../../.."))
_LENT = "opbuild-lent-"


def is_borrowed() -> bool:
    return any(_LENT in entry for entry in sys.path)


def _is_for_a_newer_python(package: str) -> bool:
    import glob
    import re

    for path in glob.glob(glob.escape(package) + "-*.dist-info/METADATA"):
        with open(path, "rb") as metadata:
            oldest = re.search(rb"(?m)^Requires-Python: *>=3\.([0-9]+)", metadata.read())
        return bool(oldest and int(oldest.group(1)) > sys.version_info[1])
    return False


def _borrow(folders: "list[str]") -> None:
    """Put links to opbuild and its dependencies on sys.path. The lender's other packages stay out of sight."""
    import atexit
    import importlib.util
    import shutil
    import tempfile

    lent, owner = tempfile.mkdtemp(prefix=_LENT), os.getpid()
    atexit.register(lambda: shutil.rmtree(lent, ignore_errors=True) if os.getpid() == owner else None)
    for part, names in (("first", _FIRST), ("last", _LAST)):
        os.mkdir(os.path.join(lent, part))
        for name in names:
            paths = [_OPBUILD] if name == "opbuild" else [os.path.join(folder, name) for folder in folders]
            for path in [each for each in paths if os.path.isfile(os.path.join(each, "__init__.py"))][:1]:
                if part == "last" or not _is_for_a_newer_python(path):  # torch brings a filelock too
                    os.symlink(path, os.path.join(lent, part, name))
    sys.path.insert(1, os.path.join(lent, "first"))
    sys.path.append(os.path.join(lent, "last"))
    for name in [name for name in sys.modules if name.partition(".")[0] == "filelock"]:
        del sys.modules[name]
    # opbuild itself is imported by its real path, which commands and build files may keep.
    spec = importlib.util.spec_from_file_location("opbuild", os.path.join(_OPBUILD, "__init__.py"))
    assert spec
    assert spec.loader
    sys.modules["opbuild"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["opbuild"])


def has_opbuild(prefers_the_lenders: bool = False) -> bool:
    """Import opbuild, borrowed if this environment has none. Return False if that cannot be done.

    An installer and its builds must all run one version of opbuild, so they ask for the lender's.
    """
    import importlib.util

    prefix, *folders = os.environ.get(VARIABLE, sys.prefix).split("\n")
    may_borrow = prefix != sys.prefix and "opbuild" not in sys.modules and sys.hexversion >= 0x030A0000
    if may_borrow and (prefers_the_lenders or not importlib.util.find_spec("opbuild")):
        _borrow(folders)
    try:
        importlib.import_module("opbuild")
    except (ImportError, SyntaxError):
        return False
    return True
