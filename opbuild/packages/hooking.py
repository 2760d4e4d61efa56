"""Makes the environment variables that cause each Python process of a command to run opbuild's sitecustomize."""

from __future__ import annotations

import os
from pathlib import Path

from opbuild.base import settings
from opbuild.errors import OpBuildError

_SITE = str(Path(__file__).parent / "integrations" / "site")
_LEAVES_TORCH_ALONE = os.path.join(_SITE, "no-cpp-extension")  # on PYTHONPATH, it means --no-cpp-extension


def environment(*, cpp_extension: bool = True) -> dict[str, str]:
    if os.pathsep in _SITE:
        needed, fix = "a path without a colon", "install it elsewhere"
        raise OpBuildError("PYTHONPATH cannot hold opbuild's folder", needed, _SITE, fix)
    variables = settings.environment()
    existing = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    others = [entry for entry in existing if entry not in (_SITE, _LEAVES_TORCH_ALONE)]
    variables["PYTHONPATH"] = os.pathsep.join([_SITE, *([] if cpp_extension else [_LEAVES_TORCH_ALONE]), *others])
    if recording := settings.recording():
        variables["OPBUILD_RECORD"] = str(recording)  # the job may change its working directory
    for name in ("OPBUILD_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        if folder := settings.path(name):
            variables[name] = str(folder)  # made absolute, because pip runs each build in another directory
    return variables
