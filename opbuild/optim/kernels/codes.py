"""What each code of the 8-bit moments stands for. csrc/adam/codes.h gets the same numbers from a float's bits."""

from __future__ import annotations

import functools
import math

VERSION = 1
BLOCK = 64  # elements that share their two scales
TOP = 31 / 4096  # what the highest code of either moment stands for, times its scale
LOWEST_SQUARE_CODE = 16
LEAST_TOPS = (2.0**-72, 2.0**-92)  # a block's largest exp_avg and exp_avg_sq count as at least these
OVERFLOW = 2.0**118  # an element with such a moment starts again from zero


def _power(code: int, exponent: int) -> float:
    """About `code ** exponent`: the logarithm and its inverse are both drawn straight between powers of two."""
    if not code:
        return 0.0
    octave = code.bit_length() - 1
    fraction, whole = math.modf(exponent * (octave + code / 2**octave - 1))
    return math.ldexp(1 + fraction, int(whole))


@functools.cache
def of_exp_avg() -> tuple[float, ...]:
    """By the code's magnitude. No step writes a 128."""
    return tuple(_power(code, 4) * 2.0**-35 for code in range(129))


@functools.cache
def of_exp_avg_sq() -> tuple[float, ...]:
    return tuple(_power(code, 8) * 2.0**-71 for code in range(256))


def blocks_for(elements: int) -> int:
    return -(-elements // BLOCK)
