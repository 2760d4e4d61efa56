"""Lists the CPU features that opbuild can probe for, and the bit by which the hardware reports each feature.

A feature is left out if only an operating system uses it, or if its instructions are no-ops on CPUs that lack it.
Hypervisors often hide such features: sgx, pconfig, wbnoinvd, xsaves, hle, pku, shstk, mwaitx, rdpru, prfchw, cldemote.
"""

from __future__ import annotations

EAX, EBX, ECX, EDX = range(4)

# Maps a CPUID leaf, subleaf and register to the bit of each feature. The names are spelt as in -m<feature>.
X86: dict[tuple[int, int, int], dict[str, int]] = {
    (1, 0, ECX): {
        **{"sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22},
        **{"popcnt": 23, "aes": 25, "avx": 28, "f16c": 29, "rdrnd": 30},
        "xsave": 27,  # OSXSAVE: present, and enabled by the OS
    },
    (7, 0, EBX): {
        **{"fsgsbase": 0, "bmi": 3, "avx2": 5, "bmi2": 8, "rtm": 11, "avx512f": 16, "avx512dq": 17, "rdseed": 18},
        **{"adx": 19, "avx512ifma": 21, "clflushopt": 23, "clwb": 24, "avx512pf": 26, "avx512er": 27, "avx512cd": 28},
        **{"sha": 29, "avx512bw": 30, "avx512vl": 31},
    },
    (7, 0, ECX): {
        **{"prefetchwt1": 0, "avx512vbmi": 1, "waitpkg": 5, "avx512vbmi2": 6, "gfni": 8, "vaes": 9, "vpclmulqdq": 10},
        **{"avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14, "rdpid": 22, "movdiri": 27, "movdir64b": 28},
    },
    (7, 0, EDX): {
        **{"avx5124vnniw": 2, "avx5124fmaps": 3, "avx512vp2intersect": 8, "serialize": 14, "tsxldtrk": 16},
        **{"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    },
    (7, 1, EAX): {
        **{"sha512": 0, "sm3": 1, "sm4": 2, "raoint": 3, "avxvnni": 4, "avx512bf16": 5, "cmpccxadd": 7},
        **{"amx-fp16": 21, "avxifma": 23, "movrs": 31},
    },
    (7, 1, EDX): {"avxvnniint8": 4, "avxneconvert": 5, "amx-complex": 8, "avxvnniint16": 10, "apxf": 21},
    (0xD, 1, EAX): {"xsaveopt": 0, "xsavec": 1},
    (0x80000001, 0, ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
    (0x80000001, 0, EDX): {"3dnow": 31},
    (0x80000008, 0, EBX): {"clzero": 0},
}
# Maps a mask of XCR0 to prefixes of feature names. Those features work only if the OS has set every bit of the mask.
X86_STATE = {
    0x06: ("avx", "fma", "f16c", "xop", "vaes", "vpclmulqdq", "sha512", "sm3", "sm4"),
    0xE6: ("avx512",),
    0x60000: ("amx",),
    0x80000: ("apx",),
}

HWCAP, HWCAP2 = 16, 26  # AT_HWCAP and AT_HWCAP2, the keys for getauxval
# Maps the <name> of each macro __ARM_FEATURE_<name> to the feature, and to the word and bit where Linux reports it.
ARM: dict[str, tuple[str, int, int]] = {
    "AES": ("aes", HWCAP, 3),
    "CRYPTO": ("aes", HWCAP, 3),
    "SHA2": ("sha2", HWCAP, 6),
    "CRC32": ("crc", HWCAP, 7),
    "ATOMICS": ("lse", HWCAP, 8),
    "FP16_SCALAR_ARITHMETIC": ("fp16", HWCAP, 10),
    "FP16_VECTOR_ARITHMETIC": ("fp16", HWCAP, 10),
    "QRDMX": ("rdma", HWCAP, 12),
    "JCVT": ("jscvt", HWCAP, 13),
    "COMPLEX": ("fcma", HWCAP, 14),
    "RCPC": ("rcpc", HWCAP, 15),
    "SHA3": ("sha3", HWCAP, 17),
    "SM3": ("sm4", HWCAP, 19),
    "SM4": ("sm4", HWCAP, 19),
    "DOTPROD": ("dotprod", HWCAP, 20),
    "SHA512": ("sha512", HWCAP, 21),
    "SVE": ("sve", HWCAP, 22),
    "FP16_FML": ("fp16fml", HWCAP, 23),
    "SVE2": ("sve2", HWCAP2, 1),
    "SVE2_AES": ("sve2-aes", HWCAP2, 2),
    "SVE2_BITPERM": ("sve2-bitperm", HWCAP2, 4),
    "SVE2_SHA3": ("sve2-sha3", HWCAP2, 5),
    "SVE2_SM4": ("sve2-sm4", HWCAP2, 6),
    "FRINT": ("frintts", HWCAP2, 8),
    "SVE_MATMUL_INT8": ("sve-i8mm", HWCAP2, 9),
    "SVE_MATMUL_FP32": ("f32mm", HWCAP2, 10),
    "SVE_MATMUL_FP64": ("f64mm", HWCAP2, 11),
    "SVE_BF16": ("sve-bf16", HWCAP2, 12),
    "MATMUL_INT8": ("i8mm", HWCAP2, 13),
    "BF16": ("bf16", HWCAP2, 14),
    "BF16_SCALAR_ARITHMETIC": ("bf16", HWCAP2, 14),
    "BF16_VECTOR_ARITHMETIC": ("bf16", HWCAP2, 14),
    "RNG": ("rng", HWCAP2, 16),
    "MEMORY_TAGGING": ("memtag", HWCAP2, 18),
    "SME": ("sme", HWCAP2, 23),
}


def fixed_length_sve(bits: int | str) -> str:
    return f"fixed-length sve of {bits} bits"


OF_X86 = frozenset(name for bits in X86.values() for name in bits)
KNOWN = OF_X86 | {name for name, _, _ in ARM.values()} | {fixed_length_sve(128 << power) for power in range(5)}
