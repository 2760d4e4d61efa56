import pytest

from opbuild import cpp_extension
from opbuild.jit.loading import loader
from tests import support


@pytest.fixture
def number(tmp_path, cache, monkeypatch):
    """Writes some files, and gives the value of V in an op with this opening text and these arguments.

    A file whose text is None is deleted.
    """
    monkeypatch.setattr(loader, "_versions", {})
    monkeypatch.chdir(tmp_path)

    def loaded(opening, files=None, source="src/ops/k.cpp", more_sources=(), **arguments):
        for name, text in {source: f"{opening}\n{support.c_module('k', 'V')}", **(files or {})}.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(f"{text}\n")
        return cpp_extension.load("k", [source, *more_sources], **arguments).number

    return loaded
