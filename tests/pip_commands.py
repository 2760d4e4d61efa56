"""Random commands over random made-up packages, each run with plain pip and with `opbuild pip`."""

import random
import shlex
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path
from typing import NamedTuple

from tests import projects, support

NAMES = ("opbuild_test_a", "opbuild_test_b", "opbuild_test_c", "opbuild_test_d")
_LEAKING = ("dry-run", "root", "target")
BROKEN_SIGN = b"since_removed"
# pip reads all of it at each start, which would take most of the time.
_OTHERS_METADATA = [
    each.name for each in Path(sysconfig.get_path("platlib")).glob("*-info") if "torch-" not in each.name
]


class Comparison(NamedTuple):
    kind: str  # what plain pip did: "installed", "failed", or "installed a broken one"
    difference: str


class World:
    """An index, an environment and one command, all in `folder`. The same seed gives the same world."""

    def __init__(self, seed, folder, pip, sound, broken):
        self.chance, self.folder, self.index = random.Random(seed), folder, folder / "index"
        self.env = projects.Environment(folder / "env", pip=pip, without=_OTHERS_METADATA)
        self.words, self.variables, self.settings, self.lines, self.paths = [], {}, {}, [], []
        self.command = self.chance.choice(["install"] * 5 + ["wheel"])
        self.has_build_requirements = False
        (folder / "work").mkdir()
        projects.wheel(self.index, "opbuild_test_helper", "1", {"opbuild_test_helper.py": ""})
        for number, name in enumerate(NAMES):
            has_ops = self.chance.random() < 0.35
            for version in self.chance.sample(["1", "2", "3rc1"], self.chance.randint(2, 3)):
                library = has_ops and (broken if self.chance.random() < 0.3 else sound)
                self.add_release(name, version, library, NAMES[number + 1 :], is_sound=library is not broken)
        self.choose_options()
        self.choose_requirements()

    def add_release(self, name, version, library, others, *, is_sound):
        chance = self.chance
        requires = [other + chance.choice(["", "", "", "", ">=2", "<2"]) for other in others if chance.random() < 0.3]

        def wheel(folder):
            if library:
                return projects.package_wheel(folder, {"op.so": library}, name=name, version=version, requires=requires)
            return projects.wheel(folder, name, version, {f"{name}.py": f"version = {version!r}"}, requires=requires)

        forms = chance.choice([["wheel"]] * 4 + [["source"], ["wheel", "source"]])
        if "wheel" in forms:
            self.paths.append(path := wheel(self.index))
            if is_sound and chance.random() < 0.25 and not list(self.env.packages.glob(f"{name}-*")):
                zipfile.ZipFile(path).extractall(self.env.packages)
        if "source" in forms:
            needs = ["opbuild_test_helper"] * (chance.random() < 0.25)
            self.has_build_requirements |= bool(needs)
            before = "".join(f"import {each}" for each in needs)
            source = projects.source_of(
                wheel(self.folder), self.folder / f"{name}-{version}", requires=needs, before=before
            )
            self.paths += [source, projects.sdist(source, self.index, name, version)]

    def give(self, option, value=None, *, short="", in_files=False):
        """Give one option in any of the ways that pip has."""
        ways = ["word", "word", "variable", "pip.conf", *["short"] * 2 * bool(short), *["file"] * 2 * in_files]
        # Plain pip lets these reach its isolated builds, which then lack their requirements. Ours have them.
        way = "word" if self.has_build_requirements and option in _LEAKING else self.chance.choice(ways)
        if way == "variable":
            self.variables[f"PIP_{option.upper().replace('-', '_')}"] = value or "1"
        elif way == "pip.conf":
            self.settings[option] = value or "true"
        elif way == "file":
            self.lines.append(f"--{option} {value or ''}")
        elif way == "short":
            self.words.append(self.chance.choice([[short + (value or "")], [short, *filter(None, [value])]]))
        else:
            spelt = f"--{option[:-1] if len(option) > 9 and self.chance.random() < 0.3 else option}"
            self.words.append(self.chance.choice([[f"{spelt}={value}"], [spelt, value]]) if value else [spelt])

    def choose_options(self):
        chance = self.chance
        self.variables["PIP_INDEX_URL"] = (self.folder / "no-index").as_uri()  # whatever else, no real index is asked
        self.give("no-index", in_files=True)
        self.give("find-links", chance.choice([str(self.index), "../index"]), short="-f", in_files=True)
        switches = {"no-deps": "", "pre": "", "prefer-binary": "", "no-build-isolation": "", "quiet": "-q"}
        if self.command == "install":
            switches |= {"upgrade": "-U", "force-reinstall": "", "ignore-installed": "-I", "dry-run": ""}
            if destination := chance.choice([None] * 4 + ["target", "prefix", "root"]):
                self.give(destination, "destination", short="-t" * (destination == "target"))
        else:
            self.give("wheel-dir", "destination", short="-w")
        for option, short in switches.items():
            if chance.random() < (0.45 if option == "upgrade" else 0.12):
                self.give(option, short=short, in_files=option in ("pre", "prefer-binary"))
        if chance.random() < 0.25:
            self.give(chance.choice(["no-binary", "only-binary"]), chance.choice([*NAMES, ":all:"]), in_files=True)
        if chance.random() < 0.2:
            (self.folder / "work/constraints.txt").write_text(f"{chance.choice(NAMES)}{chance.choice(['<2', '>=2'])}\n")
            self.give("constraint", "constraints.txt", short="-c")

    def choose_requirements(self):
        chance, wanted = self.chance, []
        for name in chance.sample(NAMES, chance.randint(1, 3)):
            spelt = chance.choice([name, name.replace("_", "-").upper()]) + chance.choice(
                ["", "", "", "", "==1", ">=2"]
            )
            by_path = str(chance.choice([path for path in self.paths if path.name.startswith(name)]))
            chance.choice([wanted, self.lines]).append(by_path if chance.random() < 0.2 else spelt)
        chance.shuffle(self.words)
        self.shell = ""
        if self.lines:
            text, way = chance.choice(["\n", "  # a remark\r\n"]).join([*self.lines, ""]), chance.randrange(4)
            (self.folder / "work/wanted.txt").write_text(text, "utf-16" if way == 3 else "utf-8", newline="")
            self.shell = ["-r wanted.txt", "-r <(cat wanted.txt)", "-r /dev/stdin", "--requirement=wanted.txt"][way]
        self.before = chance.choice([[], [], ["--cache-dir", "../cache"], ["--no-cache-dir"]])
        self.wanted = ["--"] * (chance.random() < 0.2) + wanted

    def run(self, *program):
        """Return the exit status, the files that matter, and the command with all that it printed."""
        section = self.chance.choice(["global", self.command])
        lines = [f"[{section}]", *(f"{name} = {value}" for name, value in self.settings.items())]
        (self.folder / "pip.conf").write_text("\n".join(lines))
        start = [str(self.env.python), "-m", *program, *self.before, self.command]
        words = [*start, *(word for option in self.words for word in option)]
        text = f"cat wanted.txt 2>/dev/null | {shlex.join(words)} {self.shell} {shlex.join(self.wanted)}"
        variables = self.env.variables | self.variables | {"PIP_CONFIG_FILE": self.folder / "pip.conf"}
        done = subprocess.run(
            ["bash", "-c", text], cwd=self.folder / "work", env=support.environment(**variables), capture_output=True
        )
        said = "\n".join([text, str(self.variables), *lines, *self.lines, (done.stdout + done.stderr).decode()])
        return done.returncode, self.files, said

    @property
    def files(self):
        """Those of the environment and the destination, less our stamps and the checksums of archives made just now."""
        found = projects.files_in(self.env.folder / "venv") | projects.files_in(self.folder / "work")
        for name, data in list(found.items()):
            if name.endswith(".whl"):
                with zipfile.ZipFile(self.folder / "work" / name) as archive:
                    found |= {f"{name}/{member}": archive.read(member) for member in archive.namelist()}
                del found[name]
            elif name.endswith("direct_url.json"):
                found[name] = data.replace(b'"url"', b"\0").rpartition(b"\0")[2]

        def without_stamp(data):
            lines = data.splitlines()
            return [
                line for line in lines if not any(each in line for each in (b"opbuild.json", b"direct_url", b".pyc"))
            ]

        kept = {name: data for name, data in found.items() if not name.endswith("opbuild.json")}
        return {name: without_stamp(data) if name.endswith("RECORD") else data for name, data in kept.items()}


def compare(seed, parent, pip, sound, broken):
    """Run one seed's command both ways, at the same paths. `sound` and `broken` are the bytes of two modules `op`."""
    results = []
    for program in (["pip"], ["opbuild", "pip"]):
        (folder := parent / "world").mkdir()
        world = World(seed, folder, pip, sound, broken)
        before = world.files
        results.append(world.run(*program))
        shutil.rmtree(folder)
    (status, files, said), (our_status, our_files, we_said) = results
    if any(isinstance(data, bytes) and BROKEN_SIGN in data for data in files.values()):
        kind, is_right = "installed a broken one", our_status != 0 and our_files == before
    else:
        kind, is_right = "failed" if status else "installed", (our_status, our_files) == (status, files)
    differing = sorted(name for name in {*files, *our_files} if files.get(name) != our_files.get(name))
    difference = f"seed {seed}: status {status} and {our_status}; {differing}\n{said}\n---- ours\n{we_said}"
    return Comparison(kind, "" if is_right else difference)
