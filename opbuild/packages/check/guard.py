"""Stops a package's libraries from opening beside any torch but the one that they were built for.

uv and poetry reuse a wheel from their caches with any torch. So opbuild copies this module into the wheels that it
builds for them, with a .pth file that calls `install`. It runs where opbuild is absent, and imports little.
"""

import os
import sys

FIX = (
    "run `opbuild uv sync` in a uv project, `opbuild uv run` for a script, or `opbuild doctor --installed --fix`"
    " in another environment; for `uv run --with`, give `opbuild uv` the option --no-cache"
)


def _installed_torch() -> "tuple[str, str] | None":
    """Return the version and the commit of the torch that an import would find, without importing it."""
    from importlib.util import find_spec

    facts: dict[str, str] = {}
    try:
        folder = os.path.dirname(getattr(find_spec("torch"), "origin", ""))
        with open(os.path.join(folder or os.devnull, "version.py"), "rb") as version:
            exec(version.read(), facts)
    except (ImportError, OSError, TypeError, ValueError):  # there is no torch, or a test has put a mock in its place
        return None
    return str(facts.get("__version__")), str(facts.get("git_version"))


class _Guard:
    """A finder for `sys.meta_path` that finds nothing. It compares the torches when torch or the package is imported.

    Only if they differ does it add an audit hook, which slows all of Python a little.
    """

    def __init__(self, package: str, built_for: "tuple[str, str]", libraries: "list[str]") -> None:
        self._package, self._built_for = package, built_for
        self._libraries = [os.path.join(os.path.dirname(__file__), name) for name in libraries]
        self._watched = {"torch", *(name.partition("/")[0].partition(".")[0] for name in libraries)}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in self._watched:
            return
        watched, self._watched = self._watched, set()  # the search for torch comes here too
        if not (installed := _installed_torch()):
            self._watched = watched - {name}  # or each guard's search would start all the other guards' again
        elif installed != self._built_for:
            self._refuse_libraries(installed)

    def _refuse_libraries(self, installed: "tuple[str, str]") -> None:
        old, new = (f"torch {version} ({commit[:10]})" for version, commit in (self._built_for, installed))
        message = f"opbuild: {self._package} was built for another torch\n  needed  {old}\n  found   {new}\n"
        message += f"  fix     {FIX}"
        real_paths = set(map(os.path.realpath, self._libraries))

        def audit(event: str, arguments: "tuple[str, ...]") -> None:
            path = arguments[1] if event == "import" else arguments[0] if event == "ctypes.dlopen" else None
            if path and os.path.realpath(os.fsdecode(path)) in real_paths:
                if event == "ctypes.dlopen" and sys.stderr:  # torch.ops.load_library turns any error into an OSError
                    print(message, file=sys.stderr)
                # Not an ImportError or an OSError, after which many packages would go on without their ops.
                raise RuntimeError(message)

        sys.addaudithook(audit)


def install(package: str, built_for: "tuple[str, str]", libraries: "list[str]") -> None:
    """Guard these libraries, whose paths are relative to this module's folder."""
    sys.meta_path.insert(0, _Guard(package, built_for, libraries))
