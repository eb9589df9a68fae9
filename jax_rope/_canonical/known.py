"""What is known of a call's positions before it runs."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jax_rope._base.checks import concrete


def known_positions(positions: Array | None, offset: Array | None, length: Callable[[], int]) -> np.ndarray | None:
    """Return the positions plus the offset, or None if either is traced. `length` gives the sequence's.

    Of the default positions, it returns only the first and the last.
    """
    if isinstance(positions, jax.core.Tracer):
        return None
    moves = np.zeros(1, np.int64) if offset is None else concrete(offset)
    if moves is None:
        return None
    if positions is not None:
        known = concrete(positions)
    else:
        known = None if jax.export.is_symbolic_dim(count := length()) else np.array([0, count - 1][:count])
    # An offset that does not fit the batch is refused later.
    if known is None or (moves.size != 1 and known.shape[-2:-1] not in ((), (1,), moves.shape)):
        return None
    return known + moves.astype(np.promote_types(moves.dtype, np.int64)).reshape(-1, 1)
