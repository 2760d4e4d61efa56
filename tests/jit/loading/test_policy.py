"""Which situations accept a real entry that has one doubt about it."""

import shutil

import pytest

from opbuild.cache.doubts import Doubt
from opbuild.cache.store import manifest
from opbuild.jit.loading import loader
from opbuild.jit.loading.policy import Situation
from opbuild.jit.loading.search import Search
from opbuild.jit.spec import OpRequest
from tests import support, tiny

SHIPPED, CANNOT_BUILD, BUILD_FAILED = Situation.SHIPPED, Situation.CANNOT_BUILD, Situation.BUILD_FAILED


class Project:
    """A built op that reads one header of its own and one header of the system."""

    def __init__(self, folder):
        self.folder, self.header, self.system_header = folder, folder / "include/own.h", folder / "sysroot/system.h"
        source = folder / "src/k.cpp"  # any file below a source's folder would count as the op's own
        for file in (self.header, self.system_header, source):
            file.parent.mkdir()
            file.write_text(f"// {file.name}\n")
        source.write_text('#include <own.h>\n#include <system.h>\nextern "C" void f() {}')
        inputs = tiny.spec().inputs._replace(sources=(source,), include_paths=(self.header.parent,))
        self.spec = tiny.spec()._replace(name="k", inputs=inputs, levels={}, tuned=False, serves_any_toolchain=False)
        self.compiler = self.write_compiler()

    def write_compiler(self, flags=""):
        return support.wrapper(self.folder, before=f"-isystem {self.system_header.parent} {flags}")

    def edit_manifest(self, **fields):
        [file] = self.folder.rglob(manifest.FILE_NAME)
        file.write_text(manifest.dumps(manifest.read(file.parent)._replace(**fields)))


# For each doubt: a change that raises it, and the situations in which the entry must still be opened.
CASES = {
    None: (lambda project: None, set(Situation)),
    Doubt.OTHER_SOURCES: (lambda project: project.header.write_text("// edited\n"), set()),
    Doubt.LIGHTER_HEADERS: (lambda project: project.edit_manifest(shortcuts=(manifest.LIGHTER_HEADERS,)), {SHIPPED}),
    Doubt.MISSING_BUILD_FILES: (lambda project: project.header.unlink(), {SHIPPED}),
    Doubt.OTHER_TOOLCHAIN: (lambda project: project.write_compiler("-DOTHER"), {SHIPPED, CANNOT_BUILD}),
    Doubt.OTHER_FOLDERS: (lambda project: shutil.rmtree(project.header.parent), {SHIPPED, CANNOT_BUILD, BUILD_FAILED}),
    Doubt.MISSING_SYSTEM_FILES: (lambda project: project.system_header.unlink(), {SHIPPED, CANNOT_BUILD, BUILD_FAILED}),
    Doubt.EARLIER_RELEASE: (
        lambda project: project.edit_manifest(provenance=None, shortcuts=None),
        {SHIPPED, CANNOT_BUILD, BUILD_FAILED},
    ),
}


@pytest.mark.parametrize("doubt", [None, *Doubt])
def test_an_entry_with_one_doubt_opens_only_in_the_situations_that_accept_it(doubt, tmp_path, cache, monkeypatch):
    change, expected = CASES[doubt]
    project = Project(tmp_path)
    monkeypatch.setenv("CXX", str(project.compiler))
    monkeypatch.setattr(loader, "_versions", {})
    loader.load_op(OpRequest(project.spec))
    change(project)

    accepted = {each for each in set(Situation) - {SHIPPED} if Search(project.spec).open_best(each)}
    monkeypatch.setenv("OPBUILD_PATH", str(cache.rename(tmp_path / "shipped")))
    if Search(project.spec).open_best(Situation.CAN_BUILD):
        accepted.add(SHIPPED)
    assert accepted == expected
