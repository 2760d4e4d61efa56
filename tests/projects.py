"""Made-up packages that use torch but none of its slow headers, and environments to install them into."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import tarfile
import textwrap
import venv
import zipfile
from pathlib import Path

from tests import support

# A function of torch's, declared by hand.
USES_TORCH = "namespace at { int get_num_threads(); }\nint threads() { return at::get_num_threads(); }\n"
FROM_ANOTHER_TORCH = "namespace at { int since_removed(); }\nint threads() { return at::since_removed(); }\n"
KERNEL = "__global__ void k(float* x) { *x = 1; }\nvoid launch(float* x) { k<<<1, 1>>>(x); }\n"
SETUP = """
import os, torch
from setuptools import setup
from {origin} import BuildExtension, CppExtension, CUDAExtension
{before}
setup(name={name!r}, version={version!r}, py_modules=[], ext_modules={extensions}, cmdclass={{"build_ext": {command}}})
"""


def module(name, number=1, opening=USES_TORCH):
    return f"{opening}\n{support.c_module(name, number)}"


def project(
    folder,
    name="demo",
    *,
    version="1",
    files=(),
    extensions=None,
    command="BuildExtension",
    before="",
    requires=None,
    origin="torch.utils.cpp_extension",
):
    """Write a project whose one module has its name. `extensions`, `command` and `before` are code for its setup.py."""
    extensions = extensions or f"[CppExtension({name!r}, [{name + '.cpp'!r}])]"
    parts = {"extensions": extensions, "command": command, "before": textwrap.dedent(before), "origin": origin}
    texts = {"setup.py": SETUP.format(name=name, version=version, **parts), f"{name}.cpp": module(name), **dict(files)}
    if requires:
        texts["pyproject.toml"] = f"[build-system]\nrequires = {json.dumps(requires)}\n"
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def sdist(folder, index, name="demo", version="1"):
    (folder / "PKG-INFO").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    index.mkdir(exist_ok=True)
    with tarfile.open(path := index / f"{name}-{version}.tar.gz", "w:gz") as archive:
        archive.add(folder, f"{name}-{version}")
    return path


def wheel(index, name, version, files, *, tag="py3-none-any", requires=()):
    """Write a wheel by hand, with these files' bytes."""
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = {
        **files,
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    index.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := index / f"{name}-{version}-{tag}.whl", "w") as archive:
        for member, data in files.items():
            archive.writestr(member, data)
        archive.writestr(f"{info}/RECORD", "".join(f"{member},,\n" for member in (*files, f"{info}/RECORD")))
    return path


def library(folder, text, *flags, compiler="g++", ending=".cpp"):
    """The bytes of a module that is linked to torch."""
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    (source := folder / f"library{ending}").write_text(text)
    of_torch = (f"-L{Path(torch.__file__).parent}/lib", "-lc10", "-ltorch_cpu")
    headers = f"-I{sysconfig.get_path('include')}"
    support.run(compiler, "-shared", "-fPIC", headers, source, *flags, *of_torch, "-o", folder / "library.so")
    return (folder / "library.so").read_bytes()


def native_wheel(index, text, *flags, name="demo", version="1", platform="linux", requires=()):
    files = {f"{name}.so": library(index.parent / "native", text, *flags)}
    return wheel(index, name, version, files, tag=f"py3-none-{platform}_{os.uname().machine}", requires=requires)


def package_wheel(
    index, libraries, *, name="demo", version="1", code="from .op import number", platform="linux", **more
):
    """A wheel of one Python package, which imports torch and then runs `code`. `libraries` are bytes, by name."""
    files = {f"{name}/{path}": data for path, data in {"__init__.py": f"import torch\n{code}\n", **libraries}.items()}
    return wheel(index, name, version, files, tag=f"py3-none-{platform}_{os.uname().machine}", **more)


# A build backend that needs nothing, and copies out the wheel that lies in its project.
_COPYING_BACKEND = """
import glob, os, shutil
{before}
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    {during}
    return os.path.basename(shutil.copy(glob.glob("*.whl")[0], wheel_directory))
def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    import zipfile
    with zipfile.ZipFile(glob.glob("*.whl")[0]) as archive:
        [metadata] = (name for name in archive.namelist() if name.endswith("/METADATA"))
        archive.extract(metadata, metadata_directory)
    return os.path.dirname(metadata)
"""


def source_of(wheel, folder, *, requires=(), before="", during="pass", more_settings=""):
    """Write a project whose build gives this wheel at once. The wheel moves into it."""
    folder.mkdir(parents=True)
    wheel.rename(folder / wheel.name)
    (folder / "backend.py").write_text(_COPYING_BACKEND.format(before=before, during=during))
    settings = f"requires = {json.dumps(list(requires))}\nbuild-backend = 'backend'\nbackend-path = ['.']"
    (folder / "pyproject.toml").write_text(f"[build-system]\n{settings}\n{more_settings}")
    return folder


def files_in(folder):
    """The contents of each file, less bytecode, which any import writes."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if not name.endswith(".pyc"))
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_bytes() for path in paths
    }


PIPS = {"oldest pip": "pip==22.2.2", "newest pip": "pip"}


def fetch_pip(name, folder):
    support.run(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, PIPS[name])


class Environment:
    """A new venv that borrows this one's packages, but for those that start as in `without`. It cannot change them."""

    def __init__(self, folder, *, without=(), pip=None):
        """`pip` is a folder that holds another release of pip."""
        self.folder, self.python = folder, folder / "venv/bin/python"
        venv.create(folder / "venv", symlinks=True)
        self.packages = folder / f"venv/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
        (lent := folder / "lent").mkdir()
        for path in Path(sysconfig.get_path("platlib")).iterdir():
            if not path.name.startswith((*without, *["pip"] * bool(pip))):
                (lent / path.name).symlink_to(path)
        for path in pip.glob("pip*") if pip else ():
            (lent / path.name).symlink_to(path)
        at_startup = (lent / "distutils-precedence.pth").read_text()  # as in any environment that has setuptools
        (self.packages / "lent.pth").write_text(f"{lent}\n{at_startup}")
        self.variables = {
            "PIP_CACHE_DIR": folder.parent / "pips",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_FIND_LINKS": None,
        }
        self.variables["PIP_NO_WARN_CONFLICTS"] = 1  # which would read every package's metadata

    def run(self, *words, **options):
        return support.run(self.python, *words, **self.variables | options)

    def opbuild(self, *words, **options):
        return self.run("-m", "opbuild", *words, **options)

    def install(self, *words, **options):
        """Return what `opbuild pip install` has said, with no index."""
        return self.opbuild("pip", "install", "--no-index", *words, **options).stderr

    def number(self, name="demo", **options):
        return int(self.run("-c", f"import torch, {name}; print({name}.number)", cwd="/", **options).stdout)

    def start(self, *words, **variables):
        """Start `opbuild pip install` as a terminal would, in a process group of its own."""
        return subprocess.Popen(
            [self.python, "-m", "opbuild", "pip", "install", "--no-index", *words],
            env=support.environment(**self.variables | variables),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def add(self, *wheels):
        """Install with pip alone."""
        self.run("-m", "pip", "install", "--no-index", "--no-deps", *wheels)

    @property
    def files(self):
        return files_in(self.folder / "venv")

    @property
    def installed(self):
        return sorted(path.name.removesuffix(".dist-info") for path in self.packages.glob("*.dist-info"))


_PRETEND = """
for word; do case $last in -o) out=$word;; -MF|--dependency-output) list=$word;; esac
  case $word in *.cpp|*.cc|*.c|*.cu) source=$word;; esac; last=$word; done
case " $* " in *" --dryrun "*|*" -E "*|{spared}) ;; *" -c "*) case $out in *.o)
  [ -z "$list" ] || echo "$out: $source" >"$list"; exec {cp} {empty} "$out";; esac;; esac
"""


def logging_tools(folder, nvcc=None, *, compiles_only=None, more_flags=""):
    """Variables under which each run of a compiler or of nvcc adds its folder and its words to the returned file.

    With `compiles_only`, any source that matches none of these shell patterns gives an empty object at once.
    """
    folder.mkdir(parents=True)
    (log := folder / "commands").touch()
    first = f'(printf \'%s\\0\' "$PWD" "${{0##*/}}" "$@"; echo) | dd bs=1M iflag=fullblock status=none >>{log}'
    if compiles_only is not None:
        support.run("g++", "-c", "-x", "c++", os.devnull, "-o", folder / "empty.o")
        spared = "|".join(f"*{pattern}*" for pattern in ("tmpxft", *compiles_only))
        first += _PRETEND.format(spared=spared, cp=support.need("cp"), empty=folder / "empty.o")
    variables = {"TORCH_NO_COMPILER_WRAPPER": 1, "PATH": f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for name in ("gcc", "g++", "c++"):
        support.script(folder / name, f'{first}\nexec {shlex.quote(support.need(name))} "$@" {more_flags}')
    if nvcc:
        variables["CUDA_HOME"] = support.script(folder / "cuda/bin/nvcc", f'{first}\nexec {nvcc} "$@"').parent.parent
    return variables, log


def compiles_in(log):
    """The folder and the words of each compile of a package's source, by its name. It empties the log."""
    found = {}
    for line in log.read_text().splitlines():
        words = line.split("\0")[:-1]
        if {"-c", "-o"} <= {*words} and words[words.index("-o") + 1].endswith(".o") and "--dryrun" not in words:
            source = Path(words[words.index("-o") - 1])
            if source.suffix in (".c", ".cc", ".cpp", ".cu") and not re.match(r"tmpxft|test\.c$", source.name):
                found.setdefault(source.name, []).append(words)
    log.write_text("")
    return found


def comparable(compiles, mends="(?!)"):
    """The same, less the outputs, the lists of files read and the exact speed-ups and the `mends`."""

    def essence(words):
        source = words[words.index("-o") - 1]
        text = "\0".join(word for word in words if word not in (source, "-c", "-MD", "-MMD"))
        text = re.sub(r"\0(?:-o|-MF|--dependency-output)\0[^\0]*|\0-include\0[^\0]*/opening\.h", "", text)
        text = re.sub(r"\0(?:--generate-dependencies-with-compile|[^\0]*--param=ggc-min-heapsize=\d+)", "", text)
        text = re.sub(r"\0(?:-Xptxas=--options-file=[^\0]*/ptxas-[^\0]*|--threads[=\0]\d+)", "", text)
        text = re.sub(rf"\0(?:{mends})(?=\0|$)", "", f"{text}\0{source}")
        return re.sub(r"/pip-(?:install|wheel)-\w+/[\w.-]+|/(?:tools|env)-(?:ours|plain)", "/any", text).split("\0")

    return {name: sorted(map(essence, commands)) for name, commands in compiles.items()}
