"""Makes the lasting folder through which CMake and Meson reach the launcher and the chosen toolkit.

Build files keep these paths and outlive the command. So the folder lies in the cache, and its scripts work without
opbuild. Its name is a digest of all that a build folder must not outlive: the torch, the compilers and the GPUs.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from opbuild.base import settings
from opbuild.base.system import digest, programs, tools
from opbuild.cache.deps.inputs import Words
from opbuild.cache.store import layout, publish
from opbuild.cache.store.layout import SHORT, Store
from opbuild.toolchain import torch_build
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.cuda import stubs

DISPATCHER = "OPBUILD_DISPATCHER"  # names the program that takes compiles while a build runs
NATIVE_FILE = "meson/native.ini"
# The checks of a configure step run as they are: their answers describe the real compiler, and may be failures.
_LAUNCH = """#!/bin/sh
case $PWD/ in */CMakeFiles/CMakeScratch/*|*/CMakeFiles/CMakeTmp/*|*/meson-private/*) exec "$@";; esac
case " $* " in */testfile.*" -o "*/output.*) exec "$@";; esac
case " $* " in *" -c "*|*" -dc "*|*" -dlink "*|*/nvcc" "*-shared" "*) ;; *) exec "$@";; esac
[ ! -x "${dispatcher}" ] || exec "${dispatcher}" "$@"
[ -d {mends} ] && mended={mends}/$(printf '%s\\0' "$@" | sha256sum | cut -c-64) && [ -f $mended ] && . ./$mended
exec "$@"
"""
# CMake puts no launcher before a device link, nor before a compile of its old module FindCUDA. It asks nvcc where
# the toolkit lies, and takes the first answer. That must be this folder, which also has the headers of torch's wheels.
_NVCC = """#!/bin/sh
case " $* " in *" -dlink "*|*_generated_*) exec {launch} {nvcc} "$@";; esac
case " $* " in *" __cmake_determine_cuda "*) printf '#$ TOP=%s\\n' {top} >&2;; esac
exec {nvcc} "$@"
"""
_LIFE_OF_AN_ORPHAN = 30 * 24 * 3600  # seconds since the last build that used it
_TOOLKITS_PROGRAMS = ("ptxas", "nvlink", "fatbinary", "bin2c", "cuobjdump", "nvdisasm", "nvprune")


def mends_folder(folder: Path) -> str:
    """Return where, below a command's working directory, `launch` looks for the mended command when no build runs."""
    return f".opbuild-{folder.name}"


def _toolkit_links(toolchain: Toolchain) -> dict[str, str]:
    """Map each path of an ordinary toolkit to a file of the chosen toolkit, or of torch's wheels."""
    kit = toolchain.toolkit
    assert kit
    files = {f"lib64/lib{name}.so": library for name, library in toolchain.cuda_libraries().items()}
    for folder in (*kit.library_dirs, *(f"{wheel}/lib" for wheel in toolchain.wheels)):
        for pattern in ("libcu*", "libnv*", "libnccl*"):
            for library in Path(folder).glob(pattern):
                files.setdefault(f"lib64/{library.name}", str(library))
    for folder in toolchain.cuda_header_folders():
        for header in layout.children(Path(folder)):
            files.setdefault(f"include/{header.name}", str(header))
    files |= {name: f"{kit.home}/{name}" for name in ("nvvm", "extras", *(f"bin/{p}" for p in _TOOLKITS_PROGRAMS))}
    target = f"targets/{os.uname().machine.replace('aarch64', 'sbsa')}-linux"
    aliases = {"lib": "lib64", f"{target}/lib": "../../lib64", f"{target}/include": "../../include"}
    return {name: path for name, path in files.items() if os.path.exists(path)} | aliases


def _compilers() -> dict[str, Words]:
    found = {"c": programs.located(settings.words("CC") or ("cc",)), "cpp": programs.cxx()}
    return {name: command for name, command in found.items() if command}


def mesons_choice(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the command line that Meson would take from these variables for each language's compiler."""
    found = {}
    for language, name, usual in (("c", "CC", "cc"), ("cpp", "CXX", "c++")):
        program, space, flags = (variables.get(name, "").strip() or usual).partition(" ")
        path = shutil.which(program, path=variables.get("PATH"))
        found[language] = (shlex.quote(os.path.abspath(path)) if path else program) + space + flags
    return found


def native_files(folder: Path, of_script: Mapping[str, str]) -> list[Path]:
    """Return the files that send Meson's compiles to the launcher. `of_script` has the compilers that a script chose.

    A native file wins over CC, CXX and PATH, so a second file names those compilers. Meson reads it again later.
    """
    if not of_script:
        return [folder / NATIVE_FILE]
    lines = ["[binaries]"]
    for language, command in sorted(of_script.items()):
        words = (f"'''{word}'''" for word in (folder / "launch", *shlex.split(command)))
        lines.append(f"{language} = [{', '.join(words)}]")
    second = folder / f"meson/{digest.for_value(lines)[:SHORT]}.ini"
    try:
        if not second.exists():
            with tempfile.TemporaryDirectory(dir=second.parent) as staging:
                (staged := Path(staging, "native.ini")).write_bytes(os.fsencode("\n".join(lines)))
                staged.replace(second)
    except OSError:  # the folder may be another user's; Meson then builds by itself
        return []
    return [folder / NATIVE_FILE, second]


def _scripts(folder: Path, toolchain: Toolchain | None) -> dict[str, str]:
    launch, compilers = str(folder / "launch"), _compilers()
    scripts = {"launch": _LAUNCH.format(dispatcher=DISPATCHER, mends=mends_folder(folder))}
    if toolchain and (kit := toolchain.toolkit):
        paths = {"launch": launch, "nvcc": kit.nvcc, "top": str(folder)}
        scripts["bin/nvcc"] = _NVCC.format_map({name: shlex.quote(path) for name, path in paths.items()})
        compilers["cuda"] = (kit.nvcc,)
    # Meson has no setting for a launcher, so each of its compilers is a script.
    scripts |= {f"meson/{language}": tools.script_for([launch, *command]) for language, command in compilers.items()}
    entries = (f"{language} = '''{folder}/meson/{language}'''\n" for language in compilers)
    return scripts | {NATIVE_FILE: "".join(("[binaries]\n", *entries))}


def _fill(folder: Path, links: Mapping[str, str], scripts: Mapping[str, str], toolchain: Toolchain | None) -> None:
    for name in (*links, *scripts):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        (folder / name).symlink_to(target)
    for name, script in scripts.items():
        tools.write_program(folder / name, script)
    if toolchain and (stub := stubs.driver_stub(toolchain)):
        (folder / "lib64/stubs").mkdir()
        shutil.copy(stub, folder / "lib64/stubs")


def _remove_orphans(parent: Path) -> None:
    """Remove this user's old folders whose torch or toolkit is gone. A recent folder may serve another container."""
    for folder in layout.children(parent):
        with contextlib.suppress(OSError):
            status, links = folder.stat(), (folder / name for name in ("for-torch", "for-nvcc"))
            is_old = status.st_uid == os.geteuid() and time.time() - status.st_mtime > _LIFE_OF_AN_ORPHAN
            if is_old and any(link.is_symlink() and not link.exists() for link in links):
                shutil.rmtree(folder)


def provide(cache: Store, toolchain: Toolchain | None) -> Path:
    """Return the folder for the installed torch and this CUDA toolchain, which is made on first use."""
    torch, links = torch_build.probe(), dict[str, str]()
    if toolchain and toolchain.toolkit:
        links = _toolkit_links(toolchain) | {"for-nvcc": toolchain.toolkit.nvcc}
    links["for-torch"] = str(torch.folder)
    of_cuda = toolchain and [toolchain.archs, toolchain.nvcc_host, toolchain.toolkit and toolchain.toolkit.build]
    facts = [torch.abi, of_cuda, _compilers(), links, _scripts(Path(), toolchain)]
    folder = cache.home / "tools" / digest.for_value(facts)[:SHORT]
    if not folder.is_dir():
        _remove_orphans(folder.parent)
        folder.parent.mkdir(exist_ok=True)
        with publish.staging(cache) as staging:
            _fill(staging / "tools", links, _scripts(folder, toolchain), toolchain)
            try:
                (staging / "tools").rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another build has made it first
                    raise
    with contextlib.suppress(OSError):  # it may be another user's
        os.utime(folder)
    return folder
