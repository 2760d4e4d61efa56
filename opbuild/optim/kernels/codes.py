"""Gives the value of each code of the 8-bit moments. csrc/adam/codes.h derives the same values from a float's bits.

The codes lie apart by 3 to 6% for a gradient that is up to 16 times smaller than its block's largest, by 6 to 12% up to
256 times, by 12 to 25% up to 4,096 times, and by 25 to 50% up to 65,536 times. Below that, exp_avg_sq is raised to
2^-32 of the block's largest. It is never stored below 2^-124, which acts like an eps of 2e-19.

Whether a moment is rounded up or down depends on the step count and on its place in the block. A NaN or an infinity
changes at most how its neighbours are rounded. Moments that restart at OVERFLOW get no new bias correction.
"""

from __future__ import annotations

import functools
import math

VERSION = 1
BLOCK = 64  # elements that share their two scales
TOP = 31 / 4096  # the unscaled value of the highest code, for either moment
LOWEST_SQUARE_CODE = 16
LEAST_TOPS = (2.0**-72, 2.0**-92)  # lower limits on a block's largest exp_avg and exp_avg_sq, when choosing scales
OVERFLOW = 2.0**118  # if either moment of an element reaches this size, both are reset to zero


def _power(code: int, exponent: int) -> float:
    """Approximate `code ** exponent`, with log2 and exp2 both interpolated linearly between powers of two."""
    if not code:
        return 0.0
    octave = code.bit_length() - 1
    fraction, whole = math.modf(exponent * (octave + code / 2**octave - 1))
    return math.ldexp(1 + fraction, int(whole))


@functools.cache
def of_exp_avg() -> tuple[float, ...]:
    """Return exp_avg's unscaled value for each magnitude of its signed code. No step writes the magnitude 128."""
    return tuple(_power(code, 4) * 2.0**-35 for code in range(129))


@functools.cache
def of_exp_avg_sq() -> tuple[float, ...]:
    """Return exp_avg_sq's unscaled value for each code."""
    return tuple(_power(code, 8) * 2.0**-71 for code in range(256))


def blocks_for(elements: int) -> int:
    return -(-elements // BLOCK)
