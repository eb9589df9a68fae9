"""`Address`: a cache's layout, and where a call's tokens go in it."""

import functools
import re

from jax import Array

from jax_rope._base import checks
from jax_rope._canonical.layout import Layout, Tokens
from jax_rope._ops.plan import pytree, static

CacheLayout = tuple[str, ...]
"""A letter for each dimension, or two for a bracketed one."""


@pytree
class Address:
    index: Array
    layer: Array | None
    layout: CacheLayout = static()
    paged: bool = static()
    consecutive: bool = static()
    """Whether the index gives only each sequence's first row."""

    @property
    def layout_text(self) -> str:
        return "".join(dim if len(dim) == 1 else f"({dim})" for dim in self.layout)

    @property
    def holds_both(self) -> bool:
        """Whether one array holds k and v."""
        return "2" in self.layout_text

    def canonical_index(self, tokens: Tokens) -> Array:
        index = self.index
        if self.consecutive:
            return tokens.per_sequence(index, "cache_index")
        wanted = (tokens.batch, tokens.length) if tokens.batched else (tokens.length,)
        fits = index.shape == (tokens.batch, tokens.length) or (tokens.batch == 1 and index.shape == (tokens.length,))
        if self.paged and not fits:
            raise ValueError(
                f"slots has shape {index.shape}, but for {tokens} it must have shape {wanted}: one for each token."
            )
        return tokens.per_token(index, "slots" if self.paged else "cache_index")


def checked_address(
    cache_index: object, slots: object, cache_layout: object, layer: object, layout: Layout, *, heads: bool
) -> Address:
    if (cache_index is None) == (slots is None):
        raise ValueError(
            "Pass exactly one of cache_index, for a cache with rows for each sequence, and slots, for a paged cache. "
            "Positions do not say where a token is stored."
        )
    paged, batched = slots is not None, "b" in layout.letters
    if cache_layout is None:
        cache_layout = ("p" if paged else "b" * batched) + ("shd" if heads else "sd")
    if not isinstance(cache_layout, str):
        raise TypeError(f"cache_layout must be a string such as 'bhsd', got {type(cache_layout).__name__}.")
    dims = _parse(cache_layout, paged, batched, heads)
    if ("l" in dims) != (layer is not None):
        raise ValueError(
            f"layer is required exactly when cache_layout has an l, but it is "
            f"{'missing' if layer is None else 'given'} beside cache_layout={cache_layout!r}."
        )
    number = None if layer is None else checks.as_integers(layer, "layer")
    if number is not None and number.ndim:
        raise ValueError(f"layer must be a single integer, got shape {number.shape}.")
    index = checks.as_integers(slots, "slots") if paged else checks.as_integers(cache_index, "cache_index")
    consecutive = not paged and index.ndim < 1 + batched
    return Address(index=index, layer=number, layout=dims, paged=paged, consecutive=consecutive)


@functools.lru_cache
def _parse(text: str, paged: bool, batched: bool, heads: bool) -> CacheLayout:
    dims = tuple(dim.strip("()") for dim in re.findall(r"\(h2\)|\(2h\)|[lbpshd2]", text))
    letters = "".join(dims)
    parsed = len(letters) + 2 * sum(len(dim) > 1 for dim in dims)
    faults = {
        "it may hold only l, b, p, s, h, d, 2, (h2) and (2h)": parsed != len(text),
        "no letter may come twice": len(set(letters)) != len(letters),
        "it needs an s, and must end in d": "s" not in dims or dims[-1] != "d",
        "it needs an h": heads and "h" not in letters,
        "a latent cache has no h or 2": not heads and ("h" in letters or "2" in letters),
        "b goes with cache_index, and slots take p or s alone": paged and "b" in dims,
        "p goes with slots, not with cache_index": not paged and "p" in dims,
        "with cache_index, it has a b exactly when layout does": not paged and ("b" in dims) != batched,
    }
    for fault, found in faults.items():
        if found:
            raise ValueError(f"cache_layout={checks.shown(text)} is not possible: {fault}.")
    return dims
