"""Decides which torch a pip command builds for: the installed one, or another that the user's own words name.

The requirements that these functions take are pip's own objects, as `pip_seams` gets them.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opbuild.packages.environments import Installed
from opbuild.packages.project import canonical_name


def constraint(text: str) -> Any:
    from pip._internal.req.constructors import install_req_from_line

    return install_req_from_line(text, constraint=True)


def installed() -> Installed | None:
    return Installed.torch_in(sys.path)


def _on_torch(roots: Sequence[Any]) -> list[Any]:
    return [root for root in roots if root.name and canonical_name(root.name) == "torch" and root.match_markers()]


def is_another_named(roots: Sequence[Any], options: Any) -> bool:
    """Return whether the user's own requirements ask for a torch that is not the installed one."""
    named, torch = [root for root in _on_torch(roots) if not root.constraint], installed()
    if not (named and torch):
        return bool(named)
    renews = getattr(options, "upgrade", False) or getattr(options, "force_reinstall", False)
    if renews and any(not root.comes_from for root in named):  # a bare `torch` in a file does not ask for a new one
        return True
    return any(
        root.link.url_without_fragment != torch.url if root.link else not root.specifier.contains(torch.version, True)
        for root in _on_torch(roots)
    )


def is_a_failed_build(error: Exception) -> bool:
    names = ("MetadataGenerationFailed", "InstallationSubprocessError", "InstallWheelBuildError", "BackendUnavailable")
    return type(error).__name__ in names


def _needs_no_build(root: Any, finder: Any) -> bool:
    if root.constraint or root.link:
        return bool(root.constraint or root.link.is_wheel)
    best = root.name and finder.find_best_candidate(root.name, root.specifier).best_candidate
    return bool(best and best.link.is_wheel)


def resolve_alone(resolve: Callable[[list[Any]], Any], roots: Sequence[Any], finder: Any, preparer: Any) -> Any:
    """Resolve the user's torch with its dependencies, or return None if pip would keep the installed torch.

    The other ready wheels have a say, as torchvision does. Sources have none: their setup.py may need this torch.
    """
    own = [root for root in roots if root.constraint or root in _on_torch(roots)]
    try:
        chosen = resolve([root for root in roots if root in own or _needs_no_build(root, finder)]).requirements
    except Exception as error:
        if not is_a_failed_build(error):
            raise
        preparer.build_tracker.cleanup()  # or pip would hold that the failed build still runs
        chosen = {}
    pins = [constraint(f"{name}==={each.get_dist().version}") for name, each in chosen.items() if each.is_wheel]
    if chosen and "torch" not in chosen:
        return None
    # pip wants a hash for every requirement if one has it, and then all are pinned anyway.
    hashed = [root for root in roots if root.has_hash_options and root not in own and root.name in chosen]
    first = resolve([*own, *hashed, *([] if hashed else pins)])
    return first if "torch" in first.requirements else None


@contextlib.contextmanager
def conflicts_explained(roots: Sequence[Any], torch: Installed) -> Iterator[None]:
    """Turn a conflict with our pin on torch into an error that says which package wants another torch."""
    try:
        yield
    except Exception as error:
        conflicts = [
            each for each in getattr(error.__cause__, "causes", ()) if each.requirement.project_name == "torch"
        ]
        if not conflicts:
            raise
        wanting = (f"{each.parent.name} {each.parent.version}" if each.parent else "this command" for each in conflicts)
        found = [f"{who} wants {each.requirement}" for who, each in zip(wanting, conflicts, strict=True)]
        found += [f"a constraint wants {root.req}" for root in _on_torch(roots) if root.constraint]
        raise torch.would_be_replaced(found) from None
