"""`apply_rope_and_cache_latent`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import TypeVar, cast

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_rope._api.apply import same_container
from jax_rope._base.checks import Implementation, as_floats
from jax_rope._canonical import caches
from jax_rope._canonical.angles import checked_angles, plan_rotation
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.cache_address import Address, checked_address
from jax_rope._canonical.caches import Cache, Destination
from jax_rope._canonical.layout import Heads, Layout, Tokens, layout_with_heads, shared_tokens
from jax_rope._canonical.norms import plan_norm
from jax_rope._jax.operands import Operands, flatten
from jax_rope._jax.primitive import bind
from jax_rope._ops.cache.write import RotateAndCache
from jax_rope._ops.plan import HeadSlice, RotatePart
from jax_rope._specs import AnyNorm, Quantized, QueryScale, Rope, Tables

LatentCache = TypeVar("LatentCache", bound=ArrayLike | Quantized | Sequence[ArrayLike | Quantized])
_Scales = list[Array | None]


def apply_rope_and_cache_latent(
    q: ArrayLike,
    latent: ArrayLike,
    cache: LatentCache,
    positions: ArrayLike | None,
    rope: Rope | Tables,
    *,
    norm: AnyNorm | None = None,
    cache_scale: ArrayLike | None = None,
    cache_index: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    cache_layout: str | None = None,
    layer: ArrayLike | None = None,
    q_multiplier: ArrayLike | QueryScale | None = None,
    layout: str | None = None,
    offset: ArrayLike | None = None,
    inv_freq: ArrayLike | None = None,
    seq_len: ArrayLike | None = None,
    scale: float | None = None,
    implementation: Implementation = None,
) -> tuple[Array, LatentCache]:
    """The cache write of latent attention (DeepSeek, Kimi, GLM), in one kernel. For inference only.

    Arguments not listed are `apply_rope_and_cache`'s.

    Args:
        q: `[B, S, H, D]`. It turns where the rope's span says.
        latent: The down projection, `[B, S, C + R]`, or in general `layout` less `h`. Its last R channels turn.
        cache: One cache of width C + R, or a pair of widths C and R. A `Quantized` counts as one.
        rope: A `Rope` or `Tables`, which turns R channels.
        norm: For the latent's first C channels alone.
        cache_scale: A positive scalar, for an int8 or float8 array.
        cache_layout: It has no `h` or `2`. By default `"bsd"` with `cache_index`, and `"psd"` with `slots`.

    Returns:
        q, and the cache in the form in which it came.

    Example:
        ```python
        rope = Rope(64, pairing="interleaved", span="back")
        q, cache = apply_rope_and_cache_latent(q, x @ w_down, cache, positions, rope, norm=RMSNorm(w), slots=slots)
        ```
    """
    arrays, named = [as_floats(q, "q"), as_floats(latent, "latent")], layout_with_heads(layout)
    address = checked_address(cache_index, slots, cache_layout, layer, named, heads=False)
    is_pair = isinstance(cache, tuple | list) and not isinstance(cache, Quantized)
    given = _checked_pair(cast(Sequence[object], cache)) if is_pair else [caches.checked_cache(cache, "cache")]
    caches.require_layer_inside(address, given[0])
    angles = checked_angles(positions, rope, offset, inv_freq, seq_len, scale, lambda: _tokens(arrays, named).length)
    arguments = Arguments.checked(angles, q_multiplier, implementation, norm=norm)
    if norm and norm.after_rope:
        raise ValueError(
            "norm covers the latent's channels that do not turn, so after_rope has no meaning. Leave it out."
        )
    rotated, updated = _rotate_and_cache(arrays, given, _checked_scales(cache_scale, given), address, arguments, named)
    caches.require_valid_rows(address, given[0], Tokens.of(named, rotated.shape), arguments, offset)
    return rotated, cast(LatentCache, same_container(cache, updated) if is_pair else updated[0])


def _checked_pair(pair: Sequence[object]) -> list[Cache]:
    if len(pair) != 2:
        raise ValueError(f"cache must be one cache of width C + R, or a pair of widths C and R, got {len(pair)}.")
    return [caches.checked_cache(cache, f"cache[{i}]") for i, cache in enumerate(pair)]


def _checked_scales(scale: ArrayLike | None, given: Sequence[Cache]) -> _Scales:
    """In a pair, the scale is for whichever cache can take it."""
    any_takes = any(cache.takes_fixed_scale for cache in given)
    scales = [
        caches.checked_scale(None if any_takes and not cache.takes_fixed_scale else scale, cache, "cache_scale")
        for cache in given
    ]
    if shapes := [each.shape for each in scales if each is not None and each.ndim]:
        raise ValueError(f"cache_scale must be a scalar, got shape {shapes[0]}.")
    return scales


def _tokens(arrays: Sequence[Array], layout: Layout) -> Tokens:
    dims = [layout.letters, layout.dims(heads=())]
    return shared_tokens(layout, arrays, dims, "(q, latent), where latent has no heads,")


@partial(jax.jit, static_argnums=5)
def _rotate_and_cache(
    arrays: list[Array], given: list[Cache], scales: _Scales, address: Address, arguments: Arguments, layout: Layout
) -> tuple[Array, list[Array | Quantized]]:
    (q, latent), tokens, angles, [norm] = arrays, _tokens(arrays, layout), arguments.angles, arguments.norms["norm"]
    dim, width = angles.dim(q.shape[-1]), latent.shape[-1]
    if not 0 < dim < width:
        raise ValueError(
            f"latent has shape {latent.shape}, and rope turns {dim} channels. It must turn some, and the latent must "
            "hold its C channels before those."
        )
    rotation = plan_rotation(angles, tokens, [Heads(layout.size(q.shape, "h"), q.shape[-1]), Heads(1, dim)])
    q_slice = arguments.with_multiplier(HeadSlice(span=angles.span), tokens)
    q_part = layout.part(q, layout.letters, (q_slice,))

    widths = [width] if len(given) == 1 else [width - dim, dim]
    destinations = {
        i: Destination(cache, scale, "cache_scale", Heads(1, size))
        for i, (cache, scale, size) in enumerate(zip(given, scales, widths, strict=True))
    }
    part = caches.write_into(_latent_part(latent, width - dim, norm, layout, len(given)), destinations, address, tokens)
    caches.require_same_rows(address, given)
    rotated, *buffers = flatten(bind(RotateAndCache(arguments.implementation), Operands(rotation, (q_part, part))))
    return layout.from_canonical(rotated, layout.letters), caches.from_buffers(given, buffers)


def _latent_part(latent: Array, unturned: int, norm: AnyNorm | None, layout: Layout, outputs: int) -> RotatePart:
    norms = (plan_norm(norm, Heads(1, unturned), layout, "norm", [latent]),) if norm else ()
    number, dims = 0 if norm else None, layout.dims(heads=())
    if outputs == 1:
        narrowed = tuple(dataclasses.replace(each, width=unturned) for each in norms)
        return layout.part(latent, dims, (HeadSlice(span="back", norm=number),), narrowed)
    rotated = HeadSlice(output=1, channels=(unturned, latent.shape[-1]), span="back")
    return layout.part(latent, dims, (HeadSlice(channels=(0, unturned), norm=number), rotated), norms)
