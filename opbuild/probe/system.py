"""The operating system: whether it is supported, and what must wait until that is known."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from opbuild.errors import OpBuildError


def require_supported() -> None:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        raise OpBuildError("this system is not supported", "64-bit Linux", sys.platform, "use Linux, or WSL 2")


def after_fork(action: Callable[[], object]) -> None:
    """Run `action` in each forked child. opbuild must still import where there is no fork, to give its message."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
