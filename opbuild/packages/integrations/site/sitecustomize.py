"""Hooks DeepSpeed and torch's cpp_extension in any process that imports them, and the backends of `opbuild pip`.

`opbuild run` and `opbuild pip` put this folder first on PYTHONPATH. Every Python that the command starts runs this
file, so it imports little and keeps to the syntax of Python 3.6.
"""

import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


HERE = os.path.dirname(os.path.abspath(__file__))
# This entry on PYTHONPATH stands for --no-cpp-extension. Launchers forward PYTHONPATH, but drop unknown variables.
LEAVES_TORCH_ALONE = os.path.join(HERE, "no-cpp-extension")
# `python -c` puts the project's folder on sys.path, where it could shadow our imports, so this code removes it.
_BACKEND = "import sys; sys.path[:] = filter(None, sys.path); from opbuild.packages import backend; backend.main()"


def _has_opbuild() -> bool:
    try:
        importlib.import_module("opbuild")
    except ImportError:
        return False
    return True


def _ours(module: str) -> "Any":
    return importlib.import_module("opbuild." + module)


def is_in_a_setup_script() -> bool:
    """Return whether a setup.py is running, by itself or within a build backend."""
    frame: Any = sys._getframe()
    while frame:
        names = frame.f_globals
        if names.get("__name__") == "__main__" and os.path.basename(str(names.get("__file__"))) == "setup.py":
            return True
        frame = frame.f_back
    return False


def _around_deepspeed(module: "Any", execute: "Any") -> None:
    if is_in_a_setup_script() and os.path.abspath(module.__file__).startswith(os.getcwd() + "/deepspeed/"):
        execute(module)  # DeepSpeed itself is being built
        return
    if not _has_opbuild():
        # Not an ImportError, which many libraries would take for "DeepSpeed is not installed".
        sys.exit("opbuild: `opbuild run` started " + sys.executable + ", in which opbuild is not installed")
    with _ours("frontends.deepspeed_import").without_needing_a_toolkit():
        execute(module)
    _ours("deepspeed")


def _after_torch(module: "Any", execute: "Any") -> None:
    execute(module)
    if is_in_a_setup_script() and _has_opbuild():
        _ours("packages.setup_py.patches").prepared_build()


def _after_cpp_extension(module: "Any", execute: "Any") -> None:
    execute(module)
    if _has_opbuild():
        _ours("cpp_extension").install()
    else:
        sys.stderr.write("opbuild: torch builds by itself in " + sys.executable + ", where opbuild is not installed\n")


class _LastFinder:
    """Fetches pkg_resources or wheel for an old setup script that imports it, if no other finder has found it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name in ("pkg_resources", "wheel") and is_in_a_setup_script() and _has_opbuild():
            return _ours("packages.fetching").module_for_a_script(name)
        return None


def _start_a_backend() -> None:
    """Hand over to opbuild's backend.py if this process is pip's script for a build backend's hook."""
    words = [*getattr(sys, "orig_argv", ())[1:]]
    if len(words) == 3 and words[0].endswith("_in_process.py") and "get_requires" not in words[1] and _has_opbuild():
        os.execv(sys.executable, [sys.executable, "-c", _BACKEND, *words])


def _run_the_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) not in (HERE, LEAVES_TORCH_ALONE)]
    this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    actions = {"deepspeed": _around_deepspeed}
    if LEAVES_TORCH_ALONE not in sys.path:
        actions.update({"torch": _after_torch, "torch.utils.cpp_extension": _after_cpp_extension})
        sys.meta_path.append(_LastFinder())
    sys.meta_path.insert(0, importlib.import_module("opbuild_import_hook").ImportHook(actions))
    _run_the_shadowed_sitecustomize()
    if os.environ.get("OPBUILD_INSTALL_FOLDER"):
        _start_a_backend()
