"""Checks caches, their layout and where tokens go in them, and attaches them to a part's slices."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base import checks
from jax_rope._canonical.angles import RopeArguments
from jax_rope._canonical.layout import Heads, Layout, Tokens
from jax_rope._canonical.multiplier import Multiplier
from jax_rope._ops.plan import CacheWrite, RotatePart, pytree, static
from jax_rope._specs import Quantized

CacheLayout = tuple[str, ...]
"""A letter for each dimension, or two for a bracketed one."""

_EIGHT_BITS = (np.dtype(np.int8), np.dtype(jnp.float8_e4m3fn))
_SMALLEST_SCALE, _LARGEST_SCALE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


@pytree
class Cache:
    values: Array
    scales: Array | None = None
    name: str = static()

    @property
    def buffers(self) -> tuple[Array, ...]:
        return (self.values,) if self.scales is None else (self.values, self.scales)


@pytree
class Address:
    """Where the tokens of a call go."""

    index: Array
    layer: Array | None
    layout: CacheLayout = static()
    paged: bool = static()
    consecutive: bool = static()
    """Whether the index gives only each sequence's first row."""

    @property
    def spelled(self) -> str:
        return "".join(dim if len(dim) == 1 else f"({dim})" for dim in self.layout)

    @property
    def combined(self) -> bool:
        """Whether one array holds k and v."""
        return "2" in self.spelled


class Destination(NamedTuple):
    cache: Cache
    fixed_scale: Array | None
    scale_name: str
    heads: Heads


def checked_cache(cache: object, name: str) -> Cache:
    if isinstance(cache, Quantized):
        values = checks.as_array(cache.values, f"The values of {name}")
        if values.dtype not in _EIGHT_BITS:
            raise TypeError(f"The values of {name} must be int8 or float8_e4m3fn, got {values.dtype}.")
        scales = checks.as_floats(cache.scales, f"The scales of {name}")
        if scales.shape not in (values.shape[:-1], (*values.shape[:-1], 1)):
            raise ValueError(
                f"The scales of {name} have shape {scales.shape}, but for values of shape {values.shape} they must "
                f"have shape {values.shape[:-1]} or {(*values.shape[:-1], 1)}."
            )
        return Cache(values=values, scales=scales, name=name)
    if isinstance(cache, tuple):
        raise TypeError(f"{name} must be an array, or Quantized(values, scales), got a tuple of {len(cache)}.")
    values = checks.as_array(cache, name)
    if values.dtype not in (*checks.FLOAT_DTYPES, *_EIGHT_BITS):
        raise TypeError(
            f"{name} must be float32, bfloat16, float16, float64, float8_e4m3fn or int8, got {values.dtype}."
        )
    return Cache(values=values, name=name)


def takes_fixed_scale(cache: Cache) -> bool:
    return cache.values.dtype in _EIGHT_BITS and cache.scales is None


def checked_scale(scale: object, cache: Cache, name: str) -> Array | None:
    if scale is None:
        if takes_fixed_scale(cache) and cache.values.dtype == np.int8:
            raise ValueError(
                f"{cache.name} is int8, so it needs {name} to divide by. Or pass Quantized(values, scales), which "
                "gives each head a scale of its own."
            )
        return None
    if not takes_fixed_scale(cache):
        held = "Quantized, and keeps its own scales" if cache.scales is not None else cache.values.dtype
        raise ValueError(f"{name} is for an int8 or float8_e4m3fn array, but {cache.name} is {held}. Leave it out.")
    array = checks.as_array(scale, name)
    known = checks.concrete(array)
    if known is not None and not all(_SMALLEST_SCALE <= each <= _LARGEST_SCALE for each in known.ravel().tolist()):
        raise ValueError(
            f"Values are divided by {name}, so it must be a positive, finite float32, got {known}. Pass the largest "
            "magnitude to be stored over 127, or over 448 for float8."
        )
    return array.astype(np.float32)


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
def _parse(spelled: str, paged: bool, batched: bool, heads: bool) -> CacheLayout:
    dims = tuple(dim.strip("()") for dim in re.findall(r"\(h2\)|\(2h\)|[lbpshd2]", spelled))
    letters = "".join(dims)
    faults = {
        "it may hold only l, b, p, s, h, d, 2, (h2) and (2h)": len(letters) + 2 * sum(len(dim) > 1 for dim in dims)
        != len(spelled),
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
            raise ValueError(f"cache_layout={checks.shown(spelled)} is not possible: {fault}.")
    return dims


def require_layer_inside(address: Address, cache: Cache) -> None:
    known = None if address.layer is None else checks.concrete(address.layer)
    if known is None or cache.values.ndim != len(address.layout):  # Another rank is refused later.
        return
    layers = cache.values.shape[address.layout.index("l")]
    if isinstance(layers, int) and not 0 <= known < layers:
        raise ValueError(f"layer is {known}, but {cache.name} holds {layers} layers, from 0 to {layers - 1}.")


def require_sound_rows(
    address: Address,
    cache: Cache,
    tokens: Tokens,
    angles: RopeArguments,
    multiplier: Multiplier,
    offset: ArrayLike | None,
) -> None:
    """Refuse tokens that would be lost, or be turned as if for other rows. `offset` is as the caller passed it.

    Call it outside `jit`, after the op: that has checked the shapes, and keeps the device busy while an index is read.
    """
    if address.consecutive:
        _require_room(address, cache, tokens.length)
    if offset is None and (angles.uses_default_positions(tokens.length) or multiplier.uses_default_positions(angles)):
        rows = None if address.paged else checks.concrete(address.index)
        if rows is None or rows.any():
            raise ValueError(
                "positions is None, so the tokens would count as positions 0 to S - 1 wherever "
                f"{'slots' if address.paged else 'cache_index'} stores them. Pass positions, or offset= with the "
                "position of each sequence's first token: often offset=cache_index, or offset=0 for a prompt's start."
            )


def _require_room(address: Address, cache: Cache, length: int) -> None:
    rows = cache.values.shape[address.layout.index("s")]
    if length == 0 or jax.export.is_symbolic_dim(rows) or jax.export.is_symbolic_dim(length):
        return
    known = checks.concrete(address.index)
    first = 0 if known is None else int(known.max(initial=0))
    if first + length > rows:
        raise ValueError(
            f"{length} consecutive tokens{f' from cache_index {first}' if first else ''} run past the end of "
            f"{cache.name}, which has {rows} rows. Make the cache longer. To drop padding or to wrap round, give "
            "cache_index a row for each token, with -1 for those to drop."
        )


def require_same_rows(address: Address, caches: Sequence[Cache]) -> None:
    shapes = [cache.values.shape for cache in caches]
    rows = {tuple(size for dim, size in zip(address.layout, shape, strict=True) if dim in "lps") for shape in shapes}
    if len(rows) > 1:
        names = " and ".join(cache.name for cache in caches)
        raise ValueError(f"{names} must have the same layers, pages and rows, got shapes {shapes}.")


def write_into(
    part: RotatePart, destinations: Mapping[int, Destination], address: Address, tokens: Tokens
) -> RotatePart:
    """Send these outputs of the part to caches. Two that go to one cache are its members 0 and 1."""
    index = _place_index(address, tokens)
    layer = None if address.layer is None else tokens.layout.place(address.layer, "")
    buffers: list[Array] = []
    writes: dict[int, CacheWrite] = {}
    for number, (output, destination) in enumerate(destinations.items()):
        cache, member = destination.cache, number if address.combined else 0
        _require_fit(cache, address, tokens, destination.heads)
        buffers += [] if member else cache.buffers
        values = len(buffers) - len(cache.buffers)
        writes[output] = CacheWrite(
            index=index,
            layer=layer,
            fixed_scale=_place_scale(destination, tokens.layout),
            layout=address.layout,
            consecutive=address.consecutive,
            values=values,
            scales=None if cache.scales is None else values + 1,
            member=member,
        )
    plan = part.parameters
    slices = tuple(dataclasses.replace(slice_, cache=writes.get(slice_.output)) for slice_ in plan.slices)
    return part._replace(parameters=dataclasses.replace(plan, slices=slices), buffers=tuple(buffers))


def updated(caches: Sequence[Cache], buffers: Sequence[Array]) -> list[Array | Quantized]:
    """Give the results the form in which the caches came."""
    results = iter(buffers)
    return [next(results) if cache.scales is None else Quantized(next(results), next(results)) for cache in caches]


def _place_index(address: Address, tokens: Tokens) -> Array:
    index = address.index
    if address.consecutive:
        return tokens.per_sequence(index, "cache_index")
    if address.paged and index.shape not in (
        (tokens.batch, tokens.length),
        (tokens.length,) if tokens.batch == 1 else None,
    ):
        wanted = (tokens.batch, tokens.length) if tokens.batched else (tokens.length,)
        raise ValueError(
            f"slots has shape {index.shape}, but for {tokens} it must have shape {wanted}: one for each token."
        )
    return tokens.per_token(index, "slots" if address.paged else "cache_index")


def _require_fit(cache: Cache, address: Address, tokens: Tokens, heads: Heads) -> None:
    sizes = {
        "b": tokens.batch,
        "h": heads.count,
        "h2": 2 * heads.count,
        "2h": 2 * heads.count,
        "2": 2,
        "d": heads.width,
    }
    free = {"l": "layers", "p": "pages", "s": "rows"}
    shape, dims = cache.values.shape, address.layout
    if len(shape) != len(dims) or any(size != sizes.get(dim, size) for dim, size in zip(dims, shape, strict=True)):
        wanted = ", ".join(str(free.get(dim) or sizes[dim]) for dim in dims)
        raise ValueError(
            f"{cache.name} has shape {shape}, but with cache_layout={address.spelled!r}, for {tokens}, it must have "
            f"shape [{wanted}]. If its dimensions are in another order, say so with cache_layout=."
        )


def _place_scale(destination: Destination, layout: Layout) -> Array | None:
    scale, heads = destination.fixed_scale, destination.heads
    if scale is None or scale.ndim == 0:
        return None if scale is None else layout.place(scale, "")
    if scale.shape != (heads.count,):
        raise ValueError(
            f"{destination.scale_name} has shape {scale.shape}, but must be a scalar or have shape ({heads.count},)."
        )
    return heads.place(layout, scale, ["hi"])
