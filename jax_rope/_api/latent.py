"""`apply_rope_and_cache_latent`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import TypeVar, cast

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_rope._base.checks import Implementation, as_floats, known_implementation
from jax_rope._canonical import caches
from jax_rope._canonical.angles import RopeArguments, plan_rotation, rope_arguments
from jax_rope._canonical.caches import Address, Cache, Destination
from jax_rope._canonical.layout import Heads, Layout, Tokens, layout_with_heads, shared_tokens
from jax_rope._canonical.multiplier import Multiplier, checked_multiplier
from jax_rope._canonical.norms import checked_norm, plan_norm
from jax_rope._jax.operands import Operands, Part, flatten
from jax_rope._jax.primitive import bind
from jax_rope._ops.cache.write import RotateAndCache
from jax_rope._ops.plan import HeadSlice, PartPlan, RotatePart, SliceNorm
from jax_rope._specs import AnyNorm, Quantized, QueryScale, Rope, Tables

LatentCache = TypeVar("LatentCache", bound=ArrayLike | Quantized | Sequence[ArrayLike | Quantized])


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
    address = caches.checked_address(cache_index, slots, cache_layout, layer, named, heads=False)
    is_pair = isinstance(cache, tuple | list) and not isinstance(cache, Quantized)
    given = _checked_pair(cast(Sequence[object], cache)) if is_pair else [caches.checked_cache(cache, "cache")]
    caches.require_layer_inside(address, given[0])
    checked = checked_norm(norm, "norm")
    if checked and checked.after_rope:
        raise ValueError(
            "norm covers the latent's channels that do not turn, so after_rope has no meaning. Leave it out."
        )
    arguments = rope_arguments(positions, rope, offset, inv_freq, seq_len, scale, lambda: _tokens(arrays, named).length)
    multiplier = checked_multiplier(q_multiplier)
    operands = given, _checked_scales(cache_scale, given), address, arguments, checked, multiplier
    rotated, updated = _rotate_and_cache(arrays, *operands, named, known_implementation(implementation))
    tokens = Tokens.of(named, rotated.shape, named.letters)
    caches.require_sound_rows(address, given[0], tokens, arguments, multiplier, offset)
    if not isinstance(cache, tuple | list) or not is_pair:
        return rotated, cast(LatentCache, updated[0])
    return rotated, cast(LatentCache, getattr(type(cache), "_make", type(cache))(updated))


def _checked_pair(pair: Sequence[object]) -> list[Cache]:
    if len(pair) != 2:
        raise ValueError(f"cache must be one cache of width C + R, or a pair of widths C and R, got {len(pair)}.")
    return [caches.checked_cache(cache, f"cache[{i}]") for i, cache in enumerate(pair)]


def _checked_scales(scale: ArrayLike | None, given: Sequence[Cache]) -> list[Array | None]:
    """In a pair, the scale is for whichever cache can take it."""
    any_takes = any(map(caches.takes_fixed_scale, given))
    scales = [
        caches.checked_scale(None if any_takes and not caches.takes_fixed_scale(cache) else scale, cache, "cache_scale")
        for cache in given
    ]
    if shapes := [each.shape for each in scales if each is not None and each.ndim]:
        raise ValueError(f"cache_scale must be a scalar, got shape {shapes[0]}.")
    return scales


def _tokens(arrays: Sequence[Array], layout: Layout) -> Tokens:
    return shared_tokens(
        layout, arrays, [layout.letters, layout.dims(heads=())], "(q, latent), where latent has no heads,"
    )


@partial(jax.jit, static_argnums=(7, 8))
def _rotate_and_cache(
    arrays: list[Array],
    given: list[Cache],
    scales: list[Array | None],
    address: Address,
    arguments: RopeArguments,
    norm: AnyNorm | None,
    multiplier: Multiplier,
    layout: Layout,
    implementation: str | None,
) -> tuple[Array, list[Array | Quantized]]:
    (q, latent), tokens = arrays, _tokens(arrays, layout)
    dim, width = arguments.dim(q.shape[-1]), latent.shape[-1]
    if not 0 < dim < width:
        raise ValueError(
            f"latent has shape {latent.shape}, and rope turns {dim} channels. It must turn some, and the latent must "
            "hold its C channels before those."
        )
    rotation = plan_rotation(
        arguments, tokens, [Heads.apart(layout.size(q.shape, "h"), q.shape[-1]), Heads.apart(1, dim)]
    )
    form, q_slice = (
        layout.form(layout.letters),
        multiplier.applied_to(HeadSlice(span=arguments.span), tokens, arguments),
    )
    q_part = Part((layout.place(q, layout.letters),), PartPlan(slices=(q_slice,), input_maps=(form,), output_map=form))

    widths = [width] if len(given) == 1 else [width - dim, dim]
    destinations = {
        i: Destination(cache, scale, "cache_scale", Heads.apart(1, own))
        for i, (cache, scale, own) in enumerate(zip(given, scales, widths, strict=True))
    }
    part = caches.write_into(_latent_part(latent, width - dim, norm, layout, len(given)), destinations, address, tokens)
    caches.require_same_rows(address, given)
    rotated, *buffers = flatten(bind(RotateAndCache(implementation), Operands(rotation, (q_part, part))))
    return layout.restore(rotated, layout.letters), caches.updated(given, buffers)


def _latent_part(latent: Array, unturned: int, norm: AnyNorm | None, layout: Layout, outputs: int) -> RotatePart:
    norms: tuple[SliceNorm, ...] = (
        (plan_norm(norm, Heads.apart(1, unturned), layout, "norm", [latent]),) if norm else ()
    )
    number, dims = 0 if norm else None, layout.dims(heads=())
    slices: tuple[HeadSlice, ...]
    if outputs == 1:
        slices = (HeadSlice(span="back", norm=number),)
        norms = tuple(dataclasses.replace(each, width=unturned) for each in norms)
    else:
        slices = (
            HeadSlice(channels=(0, unturned), norm=number),
            HeadSlice(output=1, channels=(unturned, latent.shape[-1]), span="back"),
        )
    plan = PartPlan(slices=slices, norms=norms, input_maps=(layout.form(dims),), output_map=layout.form(dims))
    return Part((layout.place(latent, dims),), plan)
