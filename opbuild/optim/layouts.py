"""Notices parameters that may be copies of each other but lie in memory in different orders.

Random rounding and 8-bit blocks follow the order in memory, so such copies drift apart even with equal gradients.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor

from opbuild.errors import logger
from opbuild.optim import coded_state

# A living parameter of any optimizer in this process, by its shape and then by its order in memory.
_seen: dict[tuple[int, ...], dict[int, weakref.ref[Tensor]]] = {}


def warn_of_unlike_copies(params: Iterable[Tensor]) -> None:
    """Log one line if one of these parameters has the shape of another, but not its order in memory."""
    clash = None
    for param in params:
        order, of_shape = coded_state.order_of(param), _seen.setdefault(param.shape, {})
        if any(other != order and alive() is not None for other, alive in of_shape.items()):
            clash = tuple(param.shape)
        of_shape[order] = weakref.ref(param)
    if clash:
        logger.warning(
            "opbuild: two parameters of shape %s have different strides, so they are rounded differently. If one is a "
            "copy of the other, give both the same strides, or they will drift apart.",
            clash,
        )
