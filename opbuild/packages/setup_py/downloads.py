"""Checks each prebuilt wheel that a setup.py downloads with urllib in place of compiling."""

from __future__ import annotations

import email.message
import shutil
import urllib.error
import urllib.parse
import urllib.response
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opbuild.base.system import scratch
from opbuild.base.targets import gpu
from opbuild.packages.build import PackageBuild
from opbuild.packages.channel import InstallRequest
from opbuild.packages.check import scanning
from opbuild.toolchain import torch_build


def _why_unfit(wheel: Path, request: InstallRequest) -> str:
    """Return why this prebuilt wheel cannot work here, or "" if it may be used."""
    from opbuild.packages.check import checker, stamp

    for verdict in checker.of_wheels([wheel], [wheel], request) if request.destination else ():
        if verdict.faults and verdict.faults[0].is_beyond_other_packages:
            return f"{verdict.faults[0].cause.value} ({verdict.faults[0].evidence})"
        gpus, toolkit = stamp.gpus_for(request.cuda_archs), torch_build.probe().cuda or (0, 0)
        if verdict.gpu_code and (reason := gpu.why_not_runnable(verdict.gpu_code, toolkit, gpus)):
            return f"was built for another GPU ({reason})"
    return ""


def checking(open_url: Callable[..., Any], build: PackageBuild) -> Callable[..., Any]:
    """Wrap urllib's `open` to raise HTTP 404 for an unfit or unreachable wheel, which makes a setup.py compile."""

    def open_if_it_fits(opener: Any, request: Any, *arguments: Any, **named: Any) -> Any:
        url = getattr(request, "full_url", request)
        name = urllib.parse.unquote(urllib.parse.urlsplit(url).path).rpartition("/")[2]
        if not name.endswith(".whl") or getattr(request, "method", None) == "HEAD":
            return open_url(opener, request, *arguments, **named)
        (wheel := scratch.lasting_name() / name).parent.mkdir()
        try:
            with open_url(opener, request, *arguments, **named) as response, open(wheel, "wb") as file:
                shutil.copyfileobj(response, file)
            if not (why := scanning.may_have_ops(wheel) and _why_unfit(wheel, build.request)):
                build.downloaded_wheels.append(wheel)
                return urllib.response.addinfourl(open(wheel, "rb"), response.headers, url, 200)
        except urllib.error.HTTPError:
            raise
        except (OSError, zipfile.BadZipFile) as error:
            why = f"cannot be downloaded ({error})"
        build.channel.say(f"the ready wheel of {build.label} {why}, so its source is built")
        raise urllib.error.HTTPError(url, 404, "Not Found", email.message.Message(), None)

    return open_if_it_fits
