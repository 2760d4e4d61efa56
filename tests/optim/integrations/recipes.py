"""The recipes of docs/switching.md, read from that page."""

import re

from tests import support


def block(title, language="python"):
    section = (support.ROOT / "docs/switching.md").read_text().split(f"\n### {title}\n")[1].split("\n##")[0]
    return re.search(f"(?s)```{language}\n(.*?)```", section)[1]


def run(title, *, with_torch=False, **given):
    """The variables that the recipe leaves. `with_torch` switches its one word back."""
    code = block(title)
    exec(code.replace("opbuild.AdamW", "__import__('torch').optim.AdamW") if with_torch else code, given)
    return given
