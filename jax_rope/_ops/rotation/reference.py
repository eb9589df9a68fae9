"""The norm and the rotation in plain `jax.numpy`, on canonical operands."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_rope._base.trig import computed_once, exact_cos_sin
from jax_rope._jax.hints import transposed_as
from jax_rope._ops.plan import IN_GROUP, HeadSlice, PartPlan, Rotation, SliceNorm, compute_dtype
from jax_rope._ops.rotation.lookup import by_column, read_rows

CosSin = tuple[Array, Array]
Guard = Callable[[Array], Array]
"""Makes an infinite mean square NaN, or the values would silently become zeros."""


def sequence_index(rotation: Rotation, like: Array) -> Array:
    shape = [1] * like.ndim
    shape[rotation.sequence_axis] = like.shape[rotation.sequence_axis]
    return lax.broadcasted_iota(np.int32, shape, like.ndim + rotation.sequence_axis)


def with_rows_read(rotation: Rotation, like: Array) -> Rotation:
    """Return the rotation with tables that have one row for each token."""
    if not rotation.lookup:
        return rotation
    # Slicing the first rows would spread a sharded sequence over the whole table, and exchange rows.
    positions = sequence_index(rotation, like) if rotation.positions is None else rotation.positions

    def read(at: Array, *tables: Array | None) -> list[Array]:
        options = rotation.offset, rotation.sequence_axis, rotation.axes
        return [read_rows(table, at, *options) for table in tables if table is not None]

    read_already = dataclasses.replace(rotation, positions=None, offset=None, axes=None, lookup=False)
    if rotation.holds_angles:
        padding = positions == -1 - (0 if rotation.offset is None else rotation.offset)
        return dataclasses.replace(read_already, cos=jnp.where(padding, 0, read(positions, rotation.cos)[0]))
    if rotation.grid_width:
        rows, columns = jnp.divmod(positions, rotation.grid_width)
        halves = read(rows, rotation.cos, rotation.sin), read(columns, rotation.column_cos, rotation.column_sin)
        cos, sin = (jnp.concatenate(jnp.broadcast_arrays(*both), -1) for both in zip(*halves, strict=True))
    else:
        cos, sin = read(positions, rotation.cos, rotation.sin)
    return dataclasses.replace(read_already, cos=cos, sin=sin, column_cos=None, column_sin=None, grid_width=None)


# So that derivatives save the operands alone, and not cos, sin and the normed heads in float32 for each head.
@partial(jax.checkpoint, prevent_cse=False)
def transform(rotation: Rotation, plan: PartPlan, x: Array) -> list[Array]:
    """Return a result for each slice, all of which are from `x`."""
    angles = _cos_sin(rotation, x) if rotation.dim and any(slice_.span for slice_ in plan.slices) else None
    results = []
    for slice_, heads in zip(plan.slices, split_heads(x, plan.slices), strict=True):
        norm, multiplier = plan.norm_of(slice_), _multiplier(slice_, x.dtype)
        if norm or multiplier is not None:  # Otherwise the channels outside the span keep their bits.
            heads = heads.astype(compute_dtype(x.dtype))
        if norm and not norm.after_rope:
            heads = _normalise(rotation, norm, heads)
        heads = _rotate(rotation, slice_, heads, angles, alone=not norm and len(plan.slices) == 1)
        if norm and norm.after_rope:
            heads = _normalise(rotation, norm, heads)
        results.append((heads if multiplier is None else heads * multiplier).astype(x.dtype))
    return results


def split_heads(x: Array, slices: Sequence[HeadSlice]) -> list[Array]:
    if slices[0].channels:
        return [x[..., slice(*slice_.channels or ())] for slice_ in slices]
    # The gradient of `lax.split` is a concatenation, which keeps its bits, where that of indexing is a sum.
    runs = sorted(
        (slice_ for slice_ in slices if slice_.first_head % slice_.head_step == 0), key=lambda run: run.first_head
    )
    found: dict[int, Array] = {}
    for run, heads in zip(
        runs, lax.split(x, [run.heads * run.head_step for run in runs], x.ndim + IN_GROUP), strict=True
    ):
        alternating = heads.reshape(*heads.shape[:IN_GROUP], run.heads, run.head_step, heads.shape[-1])
        members = jnp.unstack(alternating, axis=IN_GROUP) if run.head_step > 1 else [heads]
        found.update(enumerate(members, run.first_head))
    return [found[slice_.first_head] for slice_ in slices]


def moments(rotation: Rotation, slice_: HeadSlice, norm: SliceNorm, heads: Array, cotangent: Array | None) -> Array:
    """Stack the statistics of a norm, in the order of `Moments` in `lib/math/`. Only the last two need `cotangent`."""
    dtype = compute_dtype(heads.dtype)
    angles = _cos_sin(rotation, heads) if rotation.dim and slice_.span else None
    d = heads[..., : norm.width].astype(dtype)
    d = _rotate(rotation, slice_, d, angles) if norm.after_rope else d

    mean = _Mean.of(rotation, norm)
    zero = jnp.zeros_like(mean(d))
    pivot = mean(d) if norm.centered else zero
    d -= pivot
    forward = [pivot, mean(d) if norm.centered else zero, mean(d * d)]
    if cotangent is None:
        return jnp.concatenate([*forward, zero, zero], -1)
    g, multiplier = cotangent.astype(dtype), _multiplier(slice_, dtype)
    g = g if multiplier is None else g * multiplier
    g = g if norm.after_rope else _rotate(transposed(rotation), slice_, g, angles)
    g = _times_weight(norm, g)
    return jnp.concatenate([*forward, mean(g) if norm.centered else zero, mean(g * d)], -1)


def transposed(rotation: Rotation) -> Rotation:
    return dataclasses.replace(rotation, transposed=not rotation.transposed)


def _multiplier(slice_: HeadSlice, dtype: DTypeLike) -> Array | float | None:
    if slice_.multiplier is not None:
        return slice_.multiplier.astype(compute_dtype(dtype)) * slice_.constant_multiplier
    return None if slice_.constant_multiplier == 1 else slice_.constant_multiplier


def _cos_sin(rotation: Rotation, x: Array) -> CosSin:
    dtype, frequencies, positions = compute_dtype(x.dtype), rotation.frequencies, rotation.positions
    if frequencies is None:
        by_token = with_rows_read(rotation, x)
        tables = [by_column(table, by_token.axes) for table in (by_token.cos, by_token.sin) if table is not None]
        cos, sin = computed_once(jnp.cos(*tables), jnp.sin(*tables)) if rotation.holds_angles else tables
    else:
        positions = sequence_index(rotation, x) if positions is None else by_column(positions, rotation.axes)
        frequencies = frequencies.astype(dtype) if dtype == np.float64 else frequencies
        cos, sin = exact_cos_sin(positions, frequencies, rotation.offset, (*x.shape[:-2], *frequencies.shape[-2:]))
    return cos.astype(dtype) * rotation.scale, sin.astype(dtype) * rotation.scale


@dataclasses.dataclass(frozen=True)
class _Mean:
    """The mean over the channels that one norm covers."""

    dims: tuple[int, ...]
    mapped_axes: tuple[str, ...]

    @classmethod
    def of(cls, rotation: Rotation, norm: SliceNorm) -> Self:
        return cls((rotation.head_axis, IN_GROUP, -1) if norm.all_heads else (-1,), norm.mapped_axes)

    def __call__(self, values: Array) -> Array:
        local = jnp.mean(values, self.dims, keepdims=True)
        return lax.pmean(local, self.mapped_axes) if self.mapped_axes else local


def _nan_by_select(square: Array) -> Array:
    return jnp.where((square > 0) & (square < math.inf), square, math.nan)


def _nan_by_remainder(square: Array) -> Array:
    """It reads `square` once, so on a GPU a whole norm is one kernel. Before a rotation, that would write float32."""
    return lax.rem(square, np.finfo(square.dtype).max)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _rms_normalise(mean: _Mean, eps: float, guard: Guard, values: Array) -> tuple[Array, Array]:
    """Return the values over their root mean square, and its inverse."""
    inverse = lax.rsqrt(guard(mean(values * values) + eps))
    return values * inverse, inverse


@_rms_normalise.defjvp
def _rms_normalise_jvp(
    mean: _Mean, eps: float, guard: Guard, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The rule of `rsqrt` cubes the inverse, which leaves float32's range long before the squares do."""
    (values,), (tangent,) = primals, tangents
    unit, inverse = _rms_normalise(mean, eps, guard, values)
    scaled = tangent * inverse
    radial = mean(unit * scaled)
    # The second form has less range, but its transpose sums over a head in the same pass as the squares.
    along = transposed_as(unit * radial, values * (inverse * (inverse * mean(values * scaled))))
    return (unit, inverse), (scaled - along, -inverse * radial)


def _times_weight(norm: SliceNorm, values: Array) -> Array:
    return values if norm.weight is None else values * (norm.weight.astype(values.dtype) + norm.weight_offset)


def rms_norm(norm: SliceNorm, values: Array) -> Array:
    """Over the last dimension alone."""
    return _times_weight(norm, _rms_normalise(_Mean((-1,), ()), norm.eps, _nan_by_remainder, values)[0])


def _normalise(rotation: Rotation, norm: SliceNorm, heads: Array) -> Array:
    if norm.width is not None:
        covered = _normalise(rotation, dataclasses.replace(norm, width=None), heads[..., : norm.width])
        return jnp.concatenate([covered, heads[..., norm.width :]], -1)
    mean = _Mean.of(rotation, norm)
    if norm.centered:  # The second step takes off what rounding left of a large mean.
        heads -= lax.stop_gradient(mean(heads))
        heads -= mean(heads)
    unit, _ = _rms_normalise(mean, norm.eps, _nan_by_select, heads)
    heads = _times_weight(norm, unit)
    return heads if norm.bias is None else heads + norm.bias.astype(heads.dtype)


def _rotate(
    rotation: Rotation, slice_: HeadSlice, heads: Array, angles: CosSin | None, *, alone: bool = False
) -> Array:
    """The result keeps the dtype of `heads`. `alone` says that no norm or packing shares its loop."""
    if angles is None or slice_.span is None:
        return heads
    rest = heads.shape[-1] - rotation.dim
    by_flipping, by_stacking = partial(_turn_by_flipping, rotation), partial(_turn_by_stacking, rotation)
    # The spelling that each compiler does best. Only a CPU gains by stacking: on a TPU, it changes the layout.
    on_tpu = partial(_turn_halves, rotation, -1) if 2 * rotation.pair_distance == rotation.dim else by_flipping
    # On a GPU, a concatenation is the fastest way to end a loop, but slow inside a sum or another concatenation.
    on_gpu = on_tpu if alone and rest == 0 else by_flipping

    def turn(span: Array) -> Array:
        x = span.astype(angles[0].dtype)
        turned = lax.platform_dependent(x, *angles, cpu=by_stacking, cuda=on_gpu, rocm=on_gpu, default=on_tpu)
        return turned.astype(span.dtype)

    if rest == 0:
        return turn(heads)
    front, back = jnp.split(heads, [rest if slice_.span == "back" else rotation.dim], -1)
    return jnp.concatenate([front, turn(back)] if slice_.span == "back" else [turn(front), back], -1)


def _turn_halves(rotation: Rotation, axis: int, x: Array, cos: Array, sin: Array) -> Array:
    """The pairs' first channels are the first half along `axis`."""
    a, b = jnp.split(x, 2, axis)
    (cos_a, cos_b), (sin_a, sin_b) = (jnp.split(t, 2, axis) if rotation.per_channel else (t, t) for t in (cos, sin))
    if rotation.transposed:
        sin_a, sin_b = -sin_b, -sin_a
    return jnp.concatenate([a * cos_a - b * sin_a, b * cos_b + a * sin_b], axis)


def _paired(rotation: Rotation, array: Array) -> Array:
    """To `[..., blocks, 2, pair_distance]`, or with 1 in place of 2 for a table with a column for each pair."""
    blocks = rotation.dim // (2 * rotation.pair_distance)
    return array.reshape(*array.shape[:-1], blocks, 2 * array.shape[-1] // rotation.dim, rotation.pair_distance)


def _turn_by_stacking(rotation: Rotation, x: Array, cos: Array, sin: Array) -> Array:
    # Broadcast first, so that the tables' gradients are summed at x's rank. At rank 8, jaxlib 0.10.2 gets sums wrong.
    full = (jnp.broadcast_to(array, (*x.shape[:-1], array.shape[-1])) for array in (x, cos, sin))
    return _turn_halves(rotation, -2, *(_paired(rotation, array) for array in full)).reshape(x.shape)


def _turn_by_flipping(rotation: Rotation, x: Array, cos: Array, sin: Array) -> Array:
    def by_channel(array: Array) -> Array:
        *lead, blocks, _, distance = array.shape
        return jnp.broadcast_to(array, (*lead, blocks, 2, distance)).reshape(*lead, rotation.dim)

    partners, cos, sin = jnp.flip(_paired(rotation, x), -2), _paired(rotation, cos), _paired(rotation, sin)
    sign = np.array([[-1], [1]], sin.dtype, ndmin=sin.ndim)
    sin, sign = (jnp.flip(sin, -2), -sign) if rotation.transposed else (sin, sign)
    # The sign comes last, or XLA would give sin a kernel apart from that of cos.
    return x * by_channel(cos) + by_channel(partners * sin * sign)
