"""Makes seeded random sources on torch's interface, and compares their objects from the full and lighter headers."""

import collections
import random
import re
from pathlib import Path

from opbuild.cache.objects.fast import lighter
from opbuild.cache.objects.fast.job import write_files
from tests import fast_builds, same_program, support

PARAMETERS = "torch::Tensor x, torch::Tensor i, std::optional<torch::Tensor> o, std::ostream& out, int64_t n, float f"
# Arguments for a parameter, by a word in its type. The first word that fits decides.
ARGUMENTS = {
    "TensorIndex": [
        "{i}",
        "{0, i}",
        "{torch::indexing::Slice(), 1}",
        '{"...", i}',
        "{torch::indexing::None}",
        "{true}",
    ],
    "c10::List": ["{i}", "{o, i}", "c10::List<std::optional<at::Tensor>>{}"],
    "TensorList": ["{x, i}", "{x}", "std::vector<at::Tensor>{x}", "x.unbind(0)"],
    "TensorOptions": ["torch::kFloat", "torch::requires_grad()", "x.options()", "{}", "torch::dtype(torch::kInt)"],
    "Tensor": ["x", "i", "x", "i", "{}", "o", "x + 1"],
    "ArrayRef<double>": ["{1.5, 2.}", "{}"],
    "ArrayRef": ["{2, 3}", "{n}", "x.sizes()", "1", "{}", "{0}"],
    "ScalarType": ["torch::kFloat", "at::kHalf", "x.scalar_type()", "{}"],
    "Scalar": ["1", "2.5", "f", "true", "{1}", "c10::complex<double>(1, 2)"],
    "MemoryFormat": ["at::MemoryFormat::Contiguous", "{}"],
    "Device": ["torch::kCPU", "x.device()", '"cpu"', "{}"],
    "string_view": ['"none"', "{}"],
    "bool": ["true", "false", "0", "{}"],
    "double": ["0.5", "f", "abs(f)", "1", "{}"],
    "int64_t": ["0", "n", "{1}", "{}"],
    "SymInt": ["n", "x.sym_size(0)", "2"],
    "": ["{}", "std::nullopt"],
}
VALUES = [
    *("x", "x.sizes()", "x.device()", "x.dtype()", "x.scalar_type()", "x.options()", "x.layout()", "x.item()", "o"),
    *("x.sym_size(0)", "x.key_set()", "x.grad_fn()", "x.storage()", "c10::IValue(x)", "c10::Half(f)", "torch::kMean"),
    *("std::vector<int64_t>{n}", "std::vector<at::Tensor>{x}", "std::make_tuple(x, n)", "c10::complex<float>(f)"),
    *("std::optional<int>(1)", "at::MemoryFormat::Preserve", "at::indexing::Slice()", "c10::TensorType::get()"),
    *("abs(f)", "sqrt(f)", "pow(f, 2)", "round(f)", "std::abs(n)", "n", "f", '"text"', "at::Generator()"),
    *("std::map<int, float>{}", "std::unordered_map<std::string, at::Tensor>{}", "std::pair(n, f)", "std::set<int>{}"),
    *("std::function<int(int)>{}", "std::variant<int, at::Tensor>{}", "std::array<int, 2>{}", "std::complex<float>{}"),
    *("std::chrono::seconds{}", "std::queue<int>{}", "c10::Stream(c10::Stream::DEFAULT, x.device())"),
]
OPERATORS = ["+", "-", "*", "/", "%", "&", "|", "^", "==", "!=", "<", ">=", "<<", "+=", "*="]
OPENED = ["", "", "", "torch", "at", "c10", "std", "torch::indexing", "torch::autograd", "torch::special", "torch::jit"]
# Where functions are declared, and how a call of one may start.
FUNCTIONS = {
    "ATen/core/TensorBody.h": ["x.", "x.", "i.", "(x * 2)."],
    "ATen/ops/*[!s].h": ["at::", "torch::", "torch::", ""],
    "torch/csrc/autograd/generated/variable_factories.h": ["torch::", ""],
    "torch/csrc/api/include/torch/[fsu]*.h": ["torch::", "torch::fft::", "torch::special::", ""],
}
_DECLARATION = re.compile(r"(?m)^ *(?:inline |TORCH_API )?[\w:]+(?:<.*?>)? ?&? (\w+)\(([^;]*?)\)(?: const)?(?:;| \{)$")
# A compiler drops a cleanup if it happens to know by then that a callee cannot throw. These keep all, or none.
_SAME_CLEANUPS = {"g++": "-fnon-call-exceptions", "clang++": "-fignore-exceptions"}
# These become another program if single headers are cut from a set.
KNOWN = ["x.index({i}).add_(100);", "x.index_put_({i}, x);", "torch::fft::fftfreq(8, torch::requires_grad());"]


def _signatures():
    """For each kind of function, the ways to start a call, and each one's name with its parameters."""
    include = Path(fast_builds.torchs_folders()[0])
    for pattern, starts in FUNCTIONS.items():
        paths = (
            path for path in sorted(include.glob(pattern)) if not re.search("_(dispatch|native|meta).h", path.name)
        )
        found = (each for path in paths for each in _DECLARATION.findall(path.read_text()))
        yield starts, [(name, re.split(r",(?![^<]*>)", parameters)) for name, parameters in found if name[0] != "_"]


def _call(chance, starts, signatures):
    name, parameters = chance.choice(signatures)
    arguments = []
    for parameter in filter(str.strip, parameters):
        if "=" in parameter and chance.random() < 0.5:
            break
        fitting = next(values for word, values in ARGUMENTS.items() if word in parameter.partition("=")[0])
        arguments.append(chance.choice(fitting if chance.random() < 0.95 else VALUES))
    return f"{chance.choice(starts)}{name}({', '.join(arguments)});"


def statements(seed, count, *, with_pybind11):
    chance, kinds = random.Random(seed), list(_signatures())
    methods = kinds[0]
    indexing = [each for each in methods[1] if each[0].startswith("index")]

    def value():
        return chance.choice(VALUES)

    makers = [
        *(lambda kind=kind: _call(chance, *kind) for kind in (*kinds, methods, methods, kinds[1], kinds[1])),
        lambda: _call(chance, methods[0], indexing),
        lambda: ("out << {0}; " + chance.choice(["", "c10::str({0});", 'TORCH_CHECK(n, "is ", {0});'])).format(value()),
        lambda: f"(void)({chance.choice(['x', value()])} {chance.choice(OPERATORS)} {value()});",
    ]
    if with_pybind11:
        binding = "py::cpp_function([](const decltype({}) & a) {{ return {}; }});"
        makers.append(
            lambda: (
                binding.format(value(), chance.choice(["a", "1"])) if chance.random() < 0.3 else f"py::cast({value()});"
            )
        )
    yield from KNOWN
    for _ in range(count):
        opened = chance.choice(OPENED)
        yield f"using namespace {opened}; " * bool(opened) + chance.choice(makers)()


def _write(source, bodies):
    lines = (f"void f{number}({PARAMETERS}) {{ {body} }}" for number, body in enumerate(bodies))
    source.write_text("\n".join(["#include <torch/extension.h>", *lines, ""]))


def compared(folder, seed, count, *, set_name, compiler="clang++", flags=()):
    """Build what the set would be given of so many statements both ways. Return the counts and what differs."""
    (source := folder / "src/random.cpp").parent.mkdir()
    bodies = list(dict.fromkeys(statements(seed, count, with_pybind11=set_name == "casters")))
    counts = collections.Counter(made=len(bodies))
    _write(source, [])
    flags = ("-w", "-O0", "-ffunction-sections", "-fdata-sections", _SAME_CLEANUPS[compiler], *flags)
    job = fast_builds.job_on_torch(source, compiler, flags)
    light = lighter.LighterSet(job, set_name)
    everywhere = ":: ".join([PARAMETERS, *OPENED, "sparse", ""])  # a namespace that one statement names counts for all
    bodies = [body for body in bodies if not light.remaining[0].first_reached_by(f"{everywhere}; {body}")]
    counts["refused"] = counts["made"] - len(bodies)

    # What does not compile gets the full headers. A mistake inside a template is reported for its first use alone.
    write_files(job.workspace.folder, light.files)
    (job.workspace.folder / "all.h").write_text("#include <torch/extension.h>")
    command = (support.need("clang++"), *light.flags, *fast_builds.torchs_flags(), "-w", "-ferror-limit=0")
    support.run(
        *command, "-fpch-instantiate-templates", "-xc++-header", "all.h", "-o", "all.pch", cwd=job.workspace.folder
    )
    while True:
        _write(source, bodies)
        check = (*command, "-include-pch", "all.pch", "-fsyntax-only", "-ftemplate-backtrace-limit=0", source)
        errors = support.run(*check, ok=None, cwd=job.workspace.folder).stderr
        if not (wrong := {int(line) - 2 for line in re.findall(r"random\.cpp:(\d+):\d+: ", errors)}):
            break
        bodies = [body for number, body in enumerate(bodies) if number not in wrong]
    assert not errors, errors[:6000]
    assert set(KNOWN[:2]) <= set(bodies)
    counts["compared"] = len(bodies)

    references = []
    for is_lighter in (True, False):
        words = job.command.compiler[1:]
        workspace = fast_builds.workspace_for(
            [source],
            compiler,
            words,
            fast_builds.torchs_folders(),
            lighter_headers=fast_builds.TORCH if is_lighter else None,
        )
        result = fast_builds.core_for(workspace).make(workspace.commands[0])
        assert not result.problem, result.printed[:6000]
        assert (f"-Iunit0-{set_name}" in result.words, result.was_reused) == (is_lighter, False)
        references.append(same_program.references_in(workspace.folder / "unit0.o"))
    with_fewer, with_all = references
    counts["functions"] = len(with_fewer)
    different = []
    for name, versions in with_fewer.items():
        if not versions <= (expected := with_all.get(name, set())):
            statement = re.match(r"\.text\._Z\d+f(\d+)N", name)
            symbols = set().union(*versions) ^ set().union(*expected)
            different.append(f"{bodies[int(statement[1])] if statement else name}: {sorted(symbols)}")
    return counts, different
