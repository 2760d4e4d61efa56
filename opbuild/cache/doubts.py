"""Names the ways in which a stored result may differ from what a build would give today."""

import enum
from typing import NamedTuple


class Doubt(enum.Enum):
    """A kind of difference. `jit/loading/policy.py` says which kinds each situation accepts."""

    OTHER_SOURCES = "the op's own files or flags have changed"
    OTHER_FOLDERS = "a search folder is absent here, or this machine's folders shadow a system header"
    MISSING_BUILD_FILES = "a file that only a build needs is absent, or this machine's folders hold a new one"
    EARLIER_RELEASE = "an earlier release built it, and recorded too little to be sure"
    MISSING_SYSTEM_FILES = "a program, a header or an archive of the system has gone"
    OTHER_TOOLCHAIN = "another toolchain built it, or no record can show which one did"
    LIGHTER_HEADERS = "it was built with a shortcut of OPBUILD_FAST_BUILD's, which is not set now"


class Difference(NamedTuple):
    """One doubt, with the text that tells a user what was found."""

    doubt: Doubt
    text: str
