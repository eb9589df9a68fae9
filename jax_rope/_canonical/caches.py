"""Checks caches and their scales, and attaches them to a part's slices."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rope._base import checks
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.cache_address import Address
from jax_rope._canonical.layout import Heads, Layout, Tokens
from jax_rope._ops.plan import CacheWrite, RotatePart, pytree, static
from jax_rope._specs import Quantized

_EIGHT_BITS = (np.dtype(np.int8), np.dtype(jnp.float8_e4m3fn))
_SMALLEST_SCALE, _LARGEST_SCALE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


@pytree
class Cache:
    values: Array
    scales: Array | None = None
    name: str = static()

    @property
    def takes_fixed_scale(self) -> bool:
        return self.values.dtype in _EIGHT_BITS and self.scales is None

    @property
    def buffers(self) -> tuple[Array, ...]:
        return (self.values,) if self.scales is None else (self.values, self.scales)


class Destination(NamedTuple):
    """The cache that one output goes to."""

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


def checked_scale(scale: object, cache: Cache, name: str) -> Array | None:
    if scale is None:
        if cache.takes_fixed_scale and cache.values.dtype == np.int8:
            raise ValueError(
                f"{cache.name} is int8, so it needs {name} to divide by. Or pass Quantized(values, scales), which "
                "gives each head a scale of its own."
            )
        return None
    if not cache.takes_fixed_scale:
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


def require_layer_inside(address: Address, cache: Cache) -> None:
    known = None if address.layer is None else checks.concrete(address.layer)
    if known is None or cache.values.ndim != len(address.layout):  # Another rank is refused later.
        return
    layers = cache.values.shape[address.layout.index("l")]
    if isinstance(layers, int) and not 0 <= known < layers:
        raise ValueError(f"layer is {known}, but {cache.name} holds {layers} layers, from 0 to {layers - 1}.")


def require_valid_rows(address: Address, cache: Cache, tokens: Tokens, arguments: Arguments, offset: object) -> None:
    """Refuse tokens that would be lost, or be rotated for positions that may not be theirs.

    `offset` is the caller's. Call this outside `jit` and after the op, which has checked the shapes, and keeps the
    device busy while an index is read.
    """
    if address.consecutive:
        _require_room(address, cache, tokens.length)
    require_positions(address, tokens.length, arguments, offset)


def require_positions(address: Address, length: int, arguments: Arguments, offset: object) -> None:
    if offset is None and arguments.uses_default_positions(length):
        rows = None if address.paged else checks.concrete(address.index)
        if rows is None or rows.any():
            raise ValueError(
                "positions is None, so the tokens would count as positions 0 to S - 1 wherever "
                f"{'slots' if address.paged else 'cache_index'} stores them. Pass positions, or offset= with the "
                "position of each sequence's first token: often offset=cache_index, or offset=0 for a prompt's start."
            )


def _require_room(address: Address, cache: Cache, length: int) -> None:
    rows = cache.values.shape[address.layout.index("s")]
    if length == 0 or checks.is_symbolic(rows, length):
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


def write_into(part: RotatePart, by_output: Mapping[int, Destination], address: Address, tokens: Tokens) -> RotatePart:
    """Send these outputs of the part to caches. Where k and v share one, k's comes first."""
    index = address.canonical_index(tokens)
    layer = None if address.layer is None else tokens.layout.to_canonical(address.layer, "")
    buffers: list[Array] = []
    writes: dict[int, CacheWrite] = {}
    for number, (output, destination) in enumerate(by_output.items()):
        cache, member = destination.cache, number if address.holds_both else 0
        require_fit(cache, address, tokens, destination.heads)
        buffers += [] if member else cache.buffers
        values = len(buffers) - len(cache.buffers)
        writes[output] = CacheWrite(
            index=index,
            layer=layer,
            fixed_scale=_canonical_scale(destination, tokens.layout),
            layout=address.layout,
            consecutive=address.consecutive,
            values=values,
            scales=None if cache.scales is None else values + 1,
            member=member,
        )
    plan = part.parameters
    slices = tuple(dataclasses.replace(slice_, cache=writes.get(slice_.output)) for slice_ in plan.slices)
    return part._replace(parameters=dataclasses.replace(plan, slices=slices), buffers=tuple(buffers))


def from_buffers(caches: Sequence[Cache], buffers: Sequence[Array]) -> list[Array | Quantized]:
    """Return each cache as an array or a `Quantized`, as it came."""
    results = iter(buffers)
    return [next(results) if cache.scales is None else Quantized(next(results), next(results)) for cache in caches]


def require_fit(cache: Cache, address: Address, tokens: Tokens, heads: Heads) -> None:
    sizes = {"b": tokens.batch, "h": heads.count, "2": 2, "d": heads.width}
    sizes |= dict.fromkeys(("h2", "2h"), 2 * heads.count)
    free = {"l": "layers", "p": "pages", "s": "rows"}
    shape, dims = cache.values.shape, address.layout
    if len(shape) != len(dims) or any(size != sizes.get(dim, size) for dim, size in zip(dims, shape, strict=True)):
        wanted = ", ".join(str(free.get(dim) or sizes[dim]) for dim in dims)
        raise ValueError(
            f"{cache.name} has shape {shape}, but with cache_layout={address.layout_text!r}, for {tokens}, it must "
            f"have shape [{wanted}]. If its dimensions are in another order, say so with cache_layout=."
        )


def _canonical_scale(destination: Destination, layout: Layout) -> Array | None:
    scale, heads = destination.fixed_scale, destination.heads
    if scale is None or scale.ndim == 0:
        return None if scale is None else layout.to_canonical(scale, "")
    if scale.shape != (heads.count,):
        raise ValueError(
            f"{destination.scale_name} has shape {scale.shape}, but must be a scalar or have shape ({heads.count},)."
        )
    return heads.to_canonical(layout, scale, ["hi"])
