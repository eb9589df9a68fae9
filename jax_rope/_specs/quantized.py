"""`Quantized`: an 8-bit cache with a scale for each head that it holds."""

from typing import NamedTuple

import jax
from jax import Array


class Quantized(NamedTuple):
    """An int8 or float8_e4m3fn cache and its scales. It may stand for any cache, and comes back as one.

    Each head that is written gets the scale `max(abs(value)) / 127` (448 for float8), rounded to the dtype of `scales`
    and kept in its positive normal range. Its values are divided by that, so `values * scales` reads them back. A head
    that holds a NaN or an infinity gets a NaN scale.

    Example:
        ```python
        k_cache = Quantized(jnp.zeros((batch, rows, 8, 128), jnp.int8), jnp.zeros((batch, rows, 8, 1), jnp.bfloat16))
        ```
    """

    values: Array
    """The cache, in any `cache_layout`."""
    scales: Array
    """Shaped as `values`, with the last dimension left out or 1. Any float dtype of 16 bits or more."""


Quantized.__module__ = "jax_rope"  # Pickles name the class by this path, so private modules can move.
# So that a step that takes or returns one can be exported and stored.
jax.export.register_namedtuple_serialization(Quantized, serialized_name="jax_rope.Quantized")
