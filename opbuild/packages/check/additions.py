"""Adds opbuild's files to a wheel that has just been built."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from opbuild.base.system import digest, elf, scratch
from opbuild.cache.store.layout import HOME
from opbuild.packages.check import guard
from opbuild.packages.check.scanning import LIBRARY, name_in
from opbuild.toolchain import torch_build
from opbuild.toolchain.torch_libraries import is_torchs


def record_of(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    [record] = (each for each in archive.infolist() if re.fullmatch(r"[^/]+\.dist-info/RECORD", each.filename))
    return record


def add_files(archive: zipfile.ZipFile, files: Mapping[str, bytes]) -> None:
    """Add files, and their lines in RECORD. Only the archive's end is rewritten, as compressing a library is slow."""
    record = record_of(archive)
    tail = {each: archive.read(each) for each in archive.infolist() if each.header_offset >= record.header_offset}
    archive.filelist = [each for each in archive.filelist if each not in tail]
    archive.NameToInfo = {each.filename: each for each in archive.filelist}
    archive.start_dir = record.header_offset

    for name, data in files.items():
        member = zipfile.ZipInfo(name, record.date_time)
        member.external_attr = record.external_attr
        archive.writestr(member, data)
        checksum = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        tail[record] = f"{name},sha256={checksum},{len(data)}\n".encode() + tail[record]
    for each, contents in tail.items():
        archive.writestr(each, contents)


def _is_tied_to_one_torch(library: Path) -> bool:
    """Return whether the library imports C++ symbols of torch's. A library on the stable ABI imports only C."""
    with contextlib.suppress(OSError):  # the check reports a file that is not a library
        return any(name.startswith("_Z") and is_torchs(name) for name in elf.imports_of(library).unversioned)
    return False


def add_guard(wheel: Path) -> None:
    """Add the module `guard` and its .pth file, if the wheel has a library that serves only the installed torch."""
    with zipfile.ZipFile(wheel, "a") as archive, scratch.private_folder() as folder:
        # Each load checks opbuild's own prebuilt entries.
        members = [
            name for name in archive.namelist() if LIBRARY.search(name) and HOME not in PurePosixPath(name).parts
        ]
        if not any(_is_tied_to_one_torch(Path(archive.extract(name, folder))) for name in members):
            return
        package, torch = name_in(wheel.name), torch_build.probe()
        libraries = [re.sub(r"^[^/]+\.data/(?:pure|plat)lib/", "", name) for name in members]
        arguments = ascii((package, (torch.version, torch.commit), libraries))
        # A Python may see two builds of one package, as while the second is checked. Each needs a module of its own.
        module = f"__opbuild_guard_{package.replace('-', '_')}_{digest.for_value(arguments)[:8]}"
        start = f"import {module}; {module}.install{arguments}\n"
        add_files(archive, {f"{module}.py": Path(guard.__file__).read_bytes(), f"{module}.pth": start.encode()})
