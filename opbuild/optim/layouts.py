"""Notices parameters that may be copies of each other but lie in memory in different orders.

Random rounding and 8-bit blocks follow the order in memory, so such copies drift apart even with equal gradients.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor

from opbuild.errors import logger
from opbuild.optim import coded_state

# A living optimizer that has such a parameter, by the shape and then by the order in memory. A weak reference to the
# parameter itself would make torch refuse to swap it, as `Module.to` does with DTensors.
_seen: dict[tuple[int, ...], dict[int, weakref.ref[object]]] = {}


def warn_of_unlike_copies(optimizer: object, params: Iterable[Tensor]) -> None:
    """Log one line if one of these parameters has the shape of any optimizer's parameter, but not its order."""
    clash, owner = None, weakref.ref(optimizer)
    for param in params:
        order, of_shape = coded_state.order_of(param), _seen.setdefault(param.shape, {})
        if any(other != order and alive() is not None for other, alive in of_shape.items()):
            clash = tuple(param.shape)
        of_shape[order] = owner
    if clash:
        logger.warning(
            "opbuild: two parameters of shape %s have different strides, so they are rounded differently. If one is a "
            "copy of the other, give both the same strides, or they will drift apart.",
            clash,
        )
