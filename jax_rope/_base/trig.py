"""Cosine and sine of position times frequency, without rounding the product first.

A float32 product is off by 4e-3 rad at position 131,071. Here both factors are cut into short limbs whose
products are exact, so nothing depends on `jax_enable_x64` or on whether the compiler fuses multiply-adds.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

_LIMB_BITS = 12  # Two limbs multiply exactly in float32.
_LIMB_MASK = (1 << _LIMB_BITS) - 1
_TURNS_PER_RADIAN = (0x28B, 0xE60, 0xDB9, 0x391, 0x054, 0xA7F)  # 1 / 2π in base 4096.
_LARGEST_ANGLE = 2.0**50  # As in lib/math/pair_math.h.


def exact_cos_sin(
    positions: ArrayLike, frequencies: ArrayLike, offset: ArrayLike | None = None, shape: tuple | None = None
) -> tuple[Array, Array]:
    """Return cos and sin of `(positions + offset) * frequencies`, float64 if any of them has 64 bits.

    An angle of 2**50 radians or more gives NaN, as its whole turns cannot be removed.
    Broadcasting to `shape` in here makes each gradient a single sum, and so a single all-reduce on a mesh.
    """
    terms = (positions,) if offset is None else (positions, offset)
    arrays = [jnp.asarray(value) for value in (frequencies, *terms)]
    rank = max(array.ndim for array in arrays)
    arrays = [lax.expand_dims(array, range(rank - array.ndim)) for array in arrays]
    if any(array.dtype.itemsize == 8 for array in arrays):
        arrays = [array.astype(np.float64) for array in arrays]
    return _cos_sin(shape, arrays[0], tuple(arrays[1:]))


def _broadcast(array: Array, shape: tuple | None) -> Array:
    return array if shape is None else jnp.broadcast_to(array, shape)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cos_sin(shape: tuple | None, frequencies: Array, terms: tuple[Array, ...]) -> tuple[Array, Array]:
    if frequencies.dtype == np.float64:
        positions = sum(terms[1:], terms[0])
        cos, sin = _cos_sin_float64(frequencies, jnp.where(_in_range(frequencies, terms), positions, math.nan))
        return _broadcast(cos, shape), _broadcast(sin, shape)
    limbs = _turns_per_position(frequencies)
    phases = [_phase(_position_limbs(term), limbs) for term in terms]
    angle = sum(phases[1:], phases[0]).astype(np.float32) * (2 * math.pi / 2**32)
    angle = jnp.where(_in_range(frequencies, terms), angle, math.nan) + _zero_with_derivatives(frequencies, terms)
    return _broadcast(jnp.cos(angle), shape), _broadcast(jnp.sin(angle), shape)


@partial(_cos_sin.defjvp, symbolic_zeros=True)
def _cos_sin_jvp(
    shape: tuple | None, primals: tuple, tangents: tuple
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (frequencies, terms), (frequency_tangent, term_tangents) = primals, tangents
    cos, sin = _cos_sin(shape, frequencies, terms)
    dtype, zero = frequencies.dtype, jax.custom_derivatives.SymbolicZero
    rates = [_broadcast(tangent, shape) * frequencies for tangent in term_tangents if not isinstance(tangent, zero)]
    if not isinstance(frequency_tangent, zero):
        rates.append(sum(term.astype(dtype) for term in terms) * _broadcast(frequency_tangent, shape))
    rate = sum(rates[1:], rates[0])
    return (cos, sin), (-sin * rate, cos * rate)


def _zero_with_derivatives(frequencies: Array, terms: tuple[Array, ...]) -> Array:
    """Zero, but with the angle's derivatives: `scan` may drop the custom JVP, and the integer phase has none."""
    positions = [term.astype(np.float32) for term in terms]
    moved = sum(position - lax.stop_gradient(position) for position in positions) * frequencies
    return moved + sum(
        lax.stop_gradient(position) * (frequencies - lax.stop_gradient(frequencies)) for position in positions
    )


def _in_range(frequencies: Array, terms: tuple[Array, ...]) -> Array:
    """False too where an operand is not finite."""
    return jnp.abs(sum(term.astype(frequencies.dtype) for term in terms) * frequencies) < _LARGEST_ANGLE


def split_mantissa(value: Array) -> tuple[Array, Array]:
    """Split a float into two that each hold half of its significant bits."""
    bits, low_bits = (np.int64, 27) if value.dtype == np.float64 else (np.int32, _LIMB_BITS)
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(value, bits) & -(1 << low_bits), value.dtype)
    return high, value - high


def _cos_sin_float64(frequencies: Array, positions: Array) -> tuple[Array, Array]:
    (position_high, position_low), (high, low) = split_mantissa(positions), split_mantissa(frequencies)
    major, minor = position_high * high, position_high * low + position_low * frequencies
    cos, sin, minor_cos, minor_sin = jnp.cos(major), jnp.sin(major), jnp.cos(minor), jnp.sin(minor)
    return cos * minor_cos - sin * minor_sin, sin * minor_cos + cos * minor_sin


def _position_limbs(positions: Array) -> Array:
    """Stack float32 values of at most 12 significant bits that add up to `positions`."""
    if positions.dtype == np.float32:
        return jnp.stack(split_mantissa(positions), -1)
    masks = np.array([_LIMB_MASK, _LIMB_MASK << 12, 0xFF << 24], np.uint32).astype(positions.dtype)
    return jnp.stack([positions & mask for mask in masks], -1).astype(np.float32)


def _turns_per_position(frequencies: Array) -> Array:
    """Stack 12-bit float32 limbs that add up to `frequencies / 2π`, by long multiplication."""
    bits = lax.bitcast_convert_type(frequencies, np.int32)
    signed_power = lax.bitcast_convert_type(bits & -(1 << 23), np.float32)
    high, low = (bits >> _LIMB_BITS & 0x7FF) | 0x800, bits & _LIMB_MASK
    columns = [high * a + low * b for a, b in zip((*_TURNS_PER_RADIAN, 0), (0, *_TURNS_PER_RADIAN), strict=True)]
    limbs, carry = [], jnp.zeros_like(bits)
    for column in reversed(columns):
        limbs.append((column + carry) & _LIMB_MASK)
        carry = (column + carry) >> _LIMB_BITS
    limbs = [carry, *reversed(limbs)][: len(_TURNS_PER_RADIAN)]
    scaled = [limb.astype(np.float32) * 2.0 ** (-11 - _LIMB_BITS * i) for i, limb in enumerate(limbs)]
    return jnp.stack(scaled, -1) * signed_power[..., None]


def _phase(position_limbs: Array, frequency_limbs: Array) -> Array:
    """Return the angle in units of 2**-32 turns, so that int32 overflow drops the whole turns."""
    turns = position_limbs[..., :, None] * frequency_limbs[..., None, :]
    fraction = turns - lax.round(turns, lax.RoundingMethod.TO_NEAREST_EVEN)
    return (fraction * 2.0**31).astype(np.int32).sum((-2, -1), dtype=np.int32) * 2
