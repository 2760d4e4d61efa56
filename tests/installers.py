"""Made-up torches, and packages whose number tells which torch has built them, for tests of whole installers.

Real torches take gigabytes each. These have only what opbuild looks at: a version, headers and a library.
"""

import json
import os
import sys
import sysconfig
from pathlib import Path

from tests import projects, support

PLATFORM = f"py3-none-linux_{os.uname().machine}"
_TORCH = """
import ctypes, os
from .version import __version__
class cuda: is_initialized = bool
ctypes.CDLL(os.path.join(os.path.dirname(__file__), "lib/libc10.so"), os.RTLD_GLOBAL)
"""
# It writes each wheel that it builds into the file that BUILDS names.
_BACKEND = """
import os, subprocess, sys, zipfile
import torch
NAME, REQUIRES = {name!r}, {requires!r}
INFO = NAME + "-1.dist-info"
METADATA = f"Metadata-Version: 2.1\\nName: {{NAME}}\\nVersion: 1\\n"
METADATA += "".join(f"Requires-Dist: {{r}}\\n" for r in REQUIRES)
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(f"{{folder}}/{{INFO}}")
    open(f"{{folder}}/{{INFO}}/METADATA", "w").write(METADATA)
    return INFO
def build_wheel(folder, config_settings=None, metadata_directory=None):
    {during}
    number = torch.__version__.split(".")[1]
    of_a_child = subprocess.check_output([sys.executable, "-c", "import torch; print(torch.__version__)"], text=True)
    assert of_a_child.strip() == torch.__version__
    subprocess.check_call(["g++", "-shared", "-fPIC", "-DNUMBER=" + number, "-I{headers}", "op.cpp", "-o", "op.so"])
    with open(os.environ["BUILDS"], "a") as builds:
        print(NAME, number, file=builds)
    files = {{
        NAME + "/__init__.py": "import torch\\nfrom .op import number",
        NAME + "/op.so": open("op.so", "rb").read(),
        INFO + "/METADATA": METADATA,
        INFO + "/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: false\\nTag: {tag}\\n",
    }}
    with zipfile.ZipFile(f"{{folder}}/{{NAME}}-1-{tag}.whl", "w") as wheel:
        for path, data in files.items():
            wheel.writestr(path, data)
        wheel.writestr(INFO + "/RECORD", "".join(path + ",,\\n" for path in (*files, INFO + "/RECORD")))
    return f"{{NAME}}-1-{tag}.whl"
"""


def torch_wheel(index, minor, *, cuda=None):
    """Write torch 2.MINOR.0. It defines a symbol that every torch has, and one that only this torch has."""
    (folder := index.parent / f"torch-{minor}").mkdir(parents=True)
    (folder / "c10.cpp").write_text(
        f"namespace at {{ int get_num_threads() {{ return 1; }} void only_{minor}() {{}} }}"
    )
    support.run("g++", "-shared", "-fPIC", "c10.cpp", "-o", "libc10.so", cwd=folder)
    files = {
        "torch/__init__.py": _TORCH,
        "torch/version.py": f"__version__, git_version, cuda = '2.{minor}.0', '{minor}', {cuda!r}",
        "torch/lib/libc10.so": (folder / "libc10.so").read_bytes(),
    }
    return projects.wheel(index, "torch", f"2.{minor}.0", files, tag=PLATFORM, requires=["torchs-need"])


def source(folder, name="demo", *, requires=(), to_build=(), during="pass", opening=projects.USES_TORCH):
    """Write a project that imports torch in every hook. Its `number` is the minor version of that torch."""
    folder.mkdir(parents=True)
    fields = {"name": name, "requires": list(requires), "during": during}
    (folder / "backend.py").write_text(_BACKEND.format(**fields, headers=sysconfig.get_path("include"), tag=PLATFORM))
    (folder / "op.cpp").write_text(projects.module("op", "NUMBER", opening))
    settings = f"requires = {json.dumps(list(to_build))}\nbuild-backend = 'backend'\nbackend-path = ['.']"
    (folder / "pyproject.toml").write_text(f"[build-system]\n{settings}\n")
    return folder


def uv():
    beside = Path(sys.executable).with_name("uv")
    return str(beside) if beside.exists() else support.need("uv")


def python_3_10():
    pythons = filter(None, os.environ.get("OTHER_PYTHONS", "").split(":"))
    found = (each for each in pythons if "3.10" in support.run(each, "-V").stdout)
    return next(found, None) or support.lacking("OTHER_PYTHONS has no Python 3.10")


class Workplace:
    """A user's folder, with an index that has two torches and the source of `demo`. No environment has opbuild."""

    def __init__(self, folder):
        self.index, self.folder, self._builds = folder / "index", folder / "my work", folder / "builds"
        self.folder.mkdir()
        self._builds.touch()
        for minor in (20, 21):
            torch_wheel(self.index, minor)
        projects.wheel(self.index, "torchs_need", "1", {"torchs_need.py": ""})
        self.publish("demo")
        self.variables = {
            **{name: None for name in os.environ if name.startswith(("UV_", "PIP_", "VIRTUAL_ENV", "CONDA_PREFIX"))},
            "PATH": f"{Path(uv()).parent}:{os.environ['PATH']}",
            "UV_CACHE_DIR": folder / "uv cache",
            "UV_PYTHON_DOWNLOADS": "never",
            "PIP_CACHE_DIR": folder / "pips",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": 1,
            "BUILDS": self._builds,
        }
        self.from_index = ("--no-index", "-f", self.index)

    def publish(self, name, **how):
        projects.sdist(source(self.index.parent / "sources" / name, name, **how), self.index, name)

    def write_project(self, *dependencies, more=""):
        (self.folder / "pyproject.toml").write_text(
            f"[project]\nname = 'work'\nversion = '1'\nrequires-python = '=={sysconfig.get_python_version()}.*'\n"
            f"dependencies = {json.dumps(dependencies)}\n{more}\n"
            "[tool.uv]\nno-index = true\nfind-links = ['../index']\n"
        )
        (self.folder / ".python-version").write_text(os.path.realpath(sys.executable))

    def make_venv(self, *packages, pip=None):
        """`pip` is a folder that holds a release of pip."""
        self.run(sys.executable, "-m", "venv", "--without-pip", ".venv")
        for path in pip.glob("pip*") if pip else ():
            (self.packages / path.name).symlink_to(path)
        if packages:
            self.run(uv(), "pip", "install", *self.from_index, *packages)

    def run(self, *words, **options):
        return support.run(*words, **{"cwd": self.folder, **self.variables, **options})

    def opbuild(self, *words, **options):
        return self.run(sys.executable, "-m", "opbuild", *words, **options)

    def uv(self, *words, **options):
        """Return what `opbuild uv` has said."""
        return self.opbuild("uv", *words, **options).stderr

    def script(self, text, *options, **more):
        """Return what a setup script has said under `opbuild run`. In it, $FROM names the index."""
        words = ("run", *options, "--", "bash", "-ec", text)
        return self.opbuild(*words, FROM=f"--no-index -f {self.index}", **more).stderr

    @property
    def python(self):
        return self.folder / ".venv/bin/python"

    @property
    def packages(self):
        return next(self.folder.glob(".venv/lib/*/site-packages"))

    def numbers(self, name="demo"):
        """Return the minor versions of the installed torch, and of the torch that has built the package."""
        code = f"import torch, {name}; print(torch.__version__.split('.')[1], {name}.number)"
        return tuple(map(int, self.run(self.python, "-c", code, cwd="/").stdout.split()))

    def builds(self):
        """Return the builds since the last call, each as the package's name and torch's minor version."""
        lines = self._builds.read_text().splitlines()
        self._builds.write_text("")
        return sorted(lines)
