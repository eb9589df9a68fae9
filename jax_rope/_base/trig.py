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


def computed_once(cos: Array, sin: Array) -> tuple[Array, Array]:
    """Keep XLA from working these out again for each head that reads them.

    On a GPU it weighs that cost itself, and saves a small call a kernel. On a CPU, JAX 0.10 heeds the stack alone.
    """

    def stored(both: tuple[Array, Array]) -> tuple[Array, ...]:
        return tuple(jnp.unstack(lax.optimization_barrier(jnp.stack(both))))

    return lax.platform_dependent((cos, sin), cuda=tuple, rocm=tuple, default=stored)


def _broadcast(array: Array, shape: tuple | None) -> Array:
    return array if shape is None else jnp.broadcast_to(array, shape)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cos_sin(shape: tuple | None, frequencies: Array, terms: tuple[Array, ...]) -> tuple[Array, Array]:
    cos, sin = computed_once(
        *(_cos_sin_float64 if frequencies.dtype == np.float64 else _cos_sin_float32)(frequencies, terms)
    )
    return _broadcast(cos, shape), _broadcast(sin, shape)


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


def _cos_sin_float32(frequencies: Array, terms: tuple[Array, ...]) -> tuple[Array, Array]:
    limbs = _turns_per_position(frequencies)
    phases = [(_float_phase if term.dtype == np.float32 else _integer_phase)(term, limbs) for term in terms]
    angle = sum(phases[1:], phases[0]).astype(np.float32) * (2 * math.pi / 2**32)
    angle = jnp.where(_in_range(frequencies, terms), angle, math.nan) + _zero_with_derivatives(frequencies, terms)
    return jnp.cos(angle), jnp.sin(angle)


def _cos_sin_float64(frequencies: Array, terms: tuple[Array, ...]) -> tuple[Array, Array]:
    positions = jnp.where(_in_range(frequencies, terms), sum(terms[1:], terms[0]), math.nan)
    (position_high, position_low), (high, low) = split_mantissa(positions), split_mantissa(frequencies)
    major, minor = position_high * high, position_high * low + position_low * frequencies
    cos, sin, minor_cos, minor_sin = jnp.cos(major), jnp.sin(major), jnp.cos(minor), jnp.sin(minor)
    return cos * minor_cos - sin * minor_sin, sin * minor_cos + cos * minor_sin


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


def _split_turns(turns: Array) -> tuple[Array, Array]:
    """Return a *phase*, in units of 2**-32 turns so that int32 overflow drops whole turns, and the units left over."""
    halved = (turns - lax.round(turns, lax.RoundingMethod.TO_NEAREST_EVEN)) * 2.0**31
    whole = halved.astype(np.int32)
    return whole * 2, (halved - whole.astype(np.float32)) * 2


def _float_phase(positions: Array, limbs: Array) -> Array:
    high, low = (_split_turns(half[..., None] * limbs)[0] for half in split_mantissa(positions))
    return (high + low).sum(-1, dtype=np.int32)


def _integer_phase(positions: Array, limbs: Array) -> Array:
    """Each half of a position counts steps. The phase of a step is worked out once for all positions."""

    def of_steps(count: Array, step: float) -> Array:
        phase, left_over = (part.sum(-1, dtype=part.dtype) for part in _split_turns(limbs * step))
        return count.astype(np.int32) * phase + (count.astype(np.float32) * left_over).astype(np.int32)

    return of_steps(positions >> 16, 2.0**16) + of_steps(positions & 0xFFFF, 1.0)
