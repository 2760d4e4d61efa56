"""Hooks DeepSpeed, torch's cpp_extension, pip and uv in any process that imports them, and each build backend.

`opbuild run`, `opbuild pip` and `opbuild uv` put this folder first on PYTHONPATH. Every Python that the command starts
runs this file, so it imports little and keeps to the syntax of Python 3.6.
"""

import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


HERE = os.path.dirname(os.path.realpath(__file__))
# This entry on PYTHONPATH stands for --no-cpp-extension. Launchers forward PYTHONPATH, but drop unknown variables.
LEAVES_TORCH_ALONE = os.path.join(HERE, "no-cpp-extension")
RUN_OPTIONS, CHANNEL = "OPBUILD_RUN_OPTIONS", "OPBUILD_INSTALL_FOLDER"
# A Python that is started as `python -c CALL module function arguments...` calls that function of opbuild's.
# `python -c` puts the working directory on sys.path, where it could shadow our imports, so this code removes it.
CALL = "import sys; sys.path[:] = filter(None, sys.path); sys.modules['opbuild_site'].call(*sys.argv[1:])"


def _has_opbuild(prefers_the_lenders: bool = False) -> bool:
    return bool(_lending.has_opbuild(prefers_the_lenders))


def _ours(module: str) -> "Any":
    return importlib.import_module("opbuild." + module)


def call(module: str, function: str, *arguments: str) -> None:
    if not _has_opbuild(prefers_the_lenders=True):
        sys.exit("opbuild: cannot be imported in " + sys.executable)
    sys.exit(getattr(_ours(module), function)(*arguments))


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


def _after_pip(module: "Any", execute: "Any") -> None:
    """Put opbuild's gate in the place of pip's entry points, unless opbuild itself has started this pip."""
    execute(module)
    if "opbuild.packages.pip_seams" in sys.modules:
        return
    pips_own = {name: vars(module)[name] for name in ("main", "cli") if name in vars(module)}

    def enter(name: str, args: "Any" = None) -> "Any":
        words = sys.argv[1:] if args is None else args
        if not {"install", "wheel"}.intersection(words):
            return pips_own[name](args)
        if not _has_opbuild(prefers_the_lenders=True):
            sys.stderr.write("opbuild: pip runs by itself in " + sys.executable + ", where opbuild cannot run\n")
            return pips_own[name](args)
        if args is not None:  # a program uses pip as a library, and must not keep opbuild's patches
            return _ours("base.system.children").run_in_foreground([sys.executable, "-m", "pip", *args], os.environ)
        vars(module).update(pips_own)
        return _ours("cli.main").stand_in_for("pip", *words)

    vars(module).update({name: importlib.import_module("functools").partial(enter, name) for name in pips_own})


def _after_uv(module: "Any", execute: "Any") -> None:
    """Make `python -m uv` start opbuild's stand-in for uv."""
    execute(module)
    if hasattr(module, "find_uv_bin") and sys.argv[:1] == ["-m"]:
        os.environ["OPBUILD_RUN_UV"] = module.find_uv_bin()
        module.find_uv_bin = lambda: os.path.join(os.path.dirname(HERE), "bin", "uv")


def _start_a_backend() -> None:
    """Hand over to opbuild's backend.py if an installer has started this process for a hook of a build backend."""
    words = [*getattr(sys, "orig_argv", ())[1:]]
    is_for_uv = len(words) == 2 and words[0] == "-c" and " as backend\n" in words[1] and "UV" in os.environ
    is_for_pip = len(words) == 3 and words[0].endswith("_in_process.py")
    is_for_pip = is_for_pip and not (os.environ.get(CHANNEL) and "get_requires" in words[1])  # opbuild asks that itself
    is_opbuild_itself = os.path.exists("opbuild/build_backend.py")
    if (is_for_uv or is_for_pip) and not is_opbuild_itself:
        entry = ["for_uv", words[1]] if is_for_uv else ["for_pip", *words]
        os.execv(sys.executable, [sys.executable, "-c", CALL, "packages.backend", *entry])


def _start_a_setup_script() -> None:
    """Hand over to opbuild's backend.py if this process is a `python setup.py` that may run CMake."""
    words = [*getattr(sys, "orig_argv", ())[1:]]
    if words[:1] in (["setup.py"], ["./setup.py"]) and os.access("setup.py", os.R_OK):
        with open("setup.py", "rb") as script:
            if b"cmake" in script.read().lower():
                os.execv(sys.executable, [sys.executable, "-c", CALL, "packages.backend", "for_a_script", *words])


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
    sys.modules["opbuild_site"] = sys.modules[__name__]  # the shadowed sitecustomize takes this module's name
    _lending = importlib.import_module("opbuild_lending")
    actions = {"deepspeed": _around_deepspeed}
    if LEAVES_TORCH_ALONE not in sys.path:
        actions.update({"torch": _after_torch, "torch.utils.cpp_extension": _after_cpp_extension})
        sys.meta_path.append(_LastFinder())
    if os.environ.get(RUN_OPTIONS):
        actions.update({"pip._internal.cli.main": _after_pip, "uv": _after_uv})
    sys.meta_path.insert(0, importlib.import_module("opbuild_import_hook").ImportHook(actions))
    _run_the_shadowed_sitecustomize()
    if os.environ.get(CHANNEL) or os.environ.get(RUN_OPTIONS):
        _start_a_backend()
    if os.environ.get(RUN_OPTIONS) and not os.environ.get(CHANNEL):
        _start_a_setup_script()
