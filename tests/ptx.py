"""Translates PTX into C++ for native/ptx/machine.h, one statement for each instruction. It refuses all that it does
not know, so no result can rest on a guess."""

import re

from tests import support

_INTEGERS = ("u8", "s8", "u16", "s16", "u32", "s32", "u64", "s64")
_ANY_BITS = ("b16", "b32", "b64", "pred")
_FLOATS = ("f32", "f64")
_EVERY = (*_INTEGERS, *_ANY_BITS, *_FLOATS)
_COMPARISONS = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# By the instruction's name up to its type: the types that it may have, and its result. {w} is their width in bits.
_RESULTS = {
    **{name: (_INTEGERS, f"{{0}} {sign} {{1}}") for name, sign in (("add", "+"), ("sub", "-"), ("mul.lo", "*"))},
    **{
        f"{name}.rn": (_FLOATS, f"{{0}} {sign} {{1}}")
        for name, sign in zip(("add", "sub", "mul", "div"), "+-*/", strict=True)
    },
    **{name: (_ANY_BITS, f"{{0}} {sign} {{1}}") for name, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    "mad.lo": (_INTEGERS, "{0} * {1} + {2}"),
    "neg": ((*_INTEGERS, "f32"), "-{0}"),
    "abs": (("f32",), "__builtin_fabsf({0})"),
    "not": (_ANY_BITS, "~{0}"),
    "min": (_INTEGERS, "{0} < {1} ? {0} : {1}"),
    "max": ((*_INTEGERS, "f32"), "{0} > {1} || {1} != {1} ? {0} : {1}"),
    "sqrt.rn": (_FLOATS, "square_root({0})"),
    "cvta.to.global": (("u64",), "{0}"),
    "shf.r.wrap": (("b32",), "(u64({1}) << 32 | {0}) >> {2} % 32"),
    "prmt": (("b32",), "permuted({0}, {1}, {2})"),
}
# The same for those whose last operands are 32-bit counts, whatever their type.
_WITH_COUNTS = {
    "shl": (_ANY_BITS, 1, "{1} < {w} ? u64({0}) << {1} : 0"),
    "shr": (_INTEGERS, 1, "__int128({0}) >> ({1} < {w} ? {1} : {w})"),
    "bfi": (_ANY_BITS, 2, "inserted({0}, {1}, {2}, {3})"),
    "bfe": (("u32", "u64"), 1, "extracted({0}, {1}, {2})"),
}
_CONVERSIONS = {
    "f64.f32": "{}",
    "rn.f32.f64": "{}",
    "rn.f32.s32": "{}",
    "rn.f32.s64": "{}",
    "rzi.s64.f32": "truncated_wide({})",
    "rzi.s32.f32": "truncated({})",
    "f32.f16": "{}",
    "rn.f16.f32": "{}",
    "rz.f16.f32": "half_toward_zero({})",
    **{f"{to}.{source}": "{}" for to in _INTEGERS for source in _INTEGERS},
}
_SPECIAL = {"%tid.x": "lane.thread", "%ctaid.x": "lane.block", "%nctaid.x": "lane.blocks"}
# NVRTC declares a variable for each constant. An instruction that used one would be refused.
_HEADING = re.compile(r"^\.(?:version [\d.]+|target \w+|address_size 64|global .*;)$", re.MULTILINE)
_KERNEL = re.compile(
    r"\.visible \.entry (\w+)\(\s*\.param \.align \d+ \.b8 (\w+)\[(\d+)\]\s*\)"
    r"\s*(?:\.(?:maxntid|minnctapersm) [\d, ]+\s*)*\{(.*?)\n\}\s*(?=\.visible|\Z)",
    re.DOTALL,
)


class Unknown(Exception):
    """The PTX holds something that this translator does not know."""


def _width(kind):
    return 1 if kind == "pred" else int(kind[1:])


def _member(kind):
    return "u8" if kind == "pred" else kind.replace("b", "u")


class _Kernel:
    def __init__(self, parameter):
        self.parameter, self.registers, self.shuffles = parameter, {}, 0

    def register(self, name):
        if not re.fullmatch(r"%(?:p|r|rs|rd|f|fd)\d+", name):
            raise Unknown(name)
        return f"r[{self.registers.setdefault(name, len(self.registers))}]"

    def get(self, operand, kind):
        if number := re.fullmatch(r"(-?\d+|0x[0-9A-Fa-f]+)U?|0[fd]([0-9A-F]+)", operand):
            bits = number[1] or f"0x{number[2]}"
            return f"Register{{u64({bits}ULL)}}.as_{_member(kind)}"
        if operand == self.parameter:
            return "u64(lane.argument)"
        return _SPECIAL.get(operand) or f"{self.register(operand)}.as_{_member(kind)}"

    def set(self, operand, kind, value):
        if kind == "pred":
            return f"{self.register(operand)}.as_u64 = ({value}) & 1;"
        if kind.startswith("f"):
            return f"{self.register(operand)}.as_{kind} = {value}; CANONICAL_{kind}({self.register(operand)});"
        return f"{self.register(operand)}.as_u64 = {_member(kind)}({value});"

    def move(self, kind, to, source):
        """Either side may be a pair of halves."""
        bits, half = ("pred" if kind == "pred" else f"u{_width(kind)}"), _width(kind) // 2
        if len(to) == len(source) == 1:
            return self.set(to[0], bits, self.get(source[0], bits))
        if (len(to), len(source)) == (1, 2):
            low, high = (self.get(part, f"u{half}") for part in source)
            return self.set(to[0], bits, f"u64({high}) << {half} | {low}")
        [whole], [low, high] = source, to
        parts = [(low, self.get(whole, bits)), (high, f"{self.get(whole, bits)} >> {half}")]
        return " ".join(self.set(part, f"u{half}", value) for part, value in parts if part != "_")

    def access(self, name, kind, address, values):
        known = re.fullmatch(r"(ld\.param|ld\.global|st\.global)(?:\.v([24]))?", name)
        if not known or int(known[2] or 1) != len(values) or kind not in (*_EVERY, "b8"):
            raise Unknown(name)
        base, _, offset = address.strip("[]").partition("+")
        bits = kind if kind in _INTEGERS else f"u{_width(kind)}"
        how = {"ld.param": "kArgument", "ld.global": "kRead", "st.global": "kWrite"}[known[1]]
        checked = f"lane.check({self.get(base, 'u64')} + {offset or 0}, {_width(kind) // 8 * len(values)}, {how})"
        if how == "kWrite":
            moves = [f"at[{n}] = {self.get(value, bits)};" for n, value in enumerate(values)]
        else:
            moves = [self.set(value, bits, f"at[{n}]") for n, value in enumerate(values)]
        return f"{bits}* at = ({bits}*){checked}; {' '.join(moves)}"

    def shuffle(self, name, to, operands):
        """The thread stops here, and goes on once its whole warp has arrived."""
        self.shuffles += 1
        mode = {"shfl.sync.up": "kUp", "shfl.sync.bfly": "kButterfly"}[name]
        offer = ", ".join(self.get(operand, "u32") for operand in operands)
        value, _, flag = to.partition("|")
        taken = self.set(value, "u32", "lane.received") + (self.set(flag, "pred", "lane.is_in_range") if flag else "")
        return f"lane.offer = {{{mode}, {offer}}}; return {self.shuffles}; shuffle_{self.shuffles}: {taken}"

    def compare(self, how, kind, to, operands):
        a, b = (self.get(operand, kind) for operand in operands)
        results = {name: f"{a} {sign} {b}" for name, sign in _COMPARISONS.items()}
        results |= {"ne": f"{a} < {b} || {a} > {b}", "num": f"{a} == {a} && {b} == {b}"}
        results["nan"] = f"!({results['num']})"
        results |= {f"{name}u": f"{results[name]} || {results['nan']}" for name in (*_COMPARISONS, "ne")}
        return self.set(to, "pred", results[how])

    def statement(self, opcode, operands):
        if opcode == "ret":
            return "return 0;"
        if opcode in ("bra", "bra.uni"):
            return f"goto {operands[0].lstrip('$')};"
        name, _, kind = opcode.rpartition(".")
        lists = [operand.strip("{}").split(",") for operand in operands]
        to, *sources = operands
        if opcode.startswith("ld."):
            return self.access(name, kind, sources[0], lists[0])
        if opcode.startswith("st."):
            return self.access(name, kind, to, lists[1])
        if opcode.startswith("cvt."):
            value = _CONVERSIONS[opcode.removeprefix("cvt.")].format(self.get(sources[0], kind))
            return self.set(to, name.rpartition(".")[2], value)
        if kind not in _EVERY:
            raise Unknown(kind)
        if name == "mov":
            return self.move(kind, *lists)
        if name.startswith("shfl.") and kind == "b32":
            return self.shuffle(name, to, sources)
        if name.startswith("setp."):
            return self.compare(name.removeprefix("setp."), kind, to, sources)
        if name == "selp":
            yes, no = (self.move(kind, [to], [source]) for source in sources[:2])
            return f"if ({self.get(sources[2], 'pred')}) {{ {yes} }} else {{ {no} }}"
        if name == "mul.wide" and kind in _INTEGERS:
            wide = f"{kind[0]}{2 * _width(kind)}"
            return self.set(to, wide, " * ".join(f"{wide}({self.get(source, kind)})" for source in sources))
        kinds, typed, result = _WITH_COUNTS.get(name) or (_RESULTS[name][0], len(sources), _RESULTS[name][1])
        if kind not in kinds:
            raise Unknown(kind)
        values = [self.get(source, kind if n < typed else "u32") for n, source in enumerate(sources)]
        return self.set(to, kind, result.format(*values, w=_width(kind)))

    def line(self, text):
        if re.fullmatch(r'\.reg \.\w+\s+%\w+<\d+>;|\.pragma "[^"]*";', text):
            return ""
        if re.fullmatch(r"\$\w+:", text):
            return text[1:] + ";"
        try:
            negation, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(%p\d+) )?([a-z][\w.]*)\s*(.*);", text).groups()
            code = self.statement(opcode, re.findall(r"\{[^}]*\}|[^,]+", re.sub(r"\s", "", rest)))
        except (Unknown, AttributeError, KeyError, IndexError, ValueError):
            raise Unknown(text) from None
        return f"if ({negation}{self.get(guard, 'pred')}) {{ {code} }}" if guard else f"{{ {code} }}"


def translate(ptx):
    text = re.sub(r"//.*", "", ptx).rstrip("\0 \n")
    if rest := _HEADING.sub("", _KERNEL.sub("", text)).strip():
        raise Unknown(rest[:200])
    source, table = ['#include "ptx/program.h"'], []
    for name, parameter, size, body in _KERNEL.findall(text):
        kernel = _Kernel(parameter)
        lines = [kernel.line(line.strip()) for line in body.splitlines() if line.strip()]
        resumes = [f"if (lane.stopped_at == {n}) goto shuffle_{n};" for n in range(1, kernel.shuffles + 1)]
        source += [f"static int {name}(Lane& lane, Register* r) {{", *resumes, *lines, "return 0; }"]
        table.append(f'{{"{name}", {name}, {len(kernel.registers)}, {size}}},')
    return "\n".join([*source, 'extern "C" const Kernel ptx_kernels[] = {', *table, "{}};"])


def compiled(ptx, library):
    """Make a library whose `ptx_kernels` lists the translated kernels."""
    library.with_suffix(".cpp").write_text(translate(ptx))
    flags = ("-std=c++17", "-fwrapv", "-ffp-contract=off", "-shared", "-fPIC", f"-I{support.NATIVE}")
    support.run(support.need("g++"), *flags, library.with_suffix(".cpp"), "-o", library)
    return library
