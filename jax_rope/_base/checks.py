"""Checks on single arguments, shared by the public functions."""

import math
import operator
import reprlib
import sys
from collections.abc import Callable, Collection
from typing import Literal, SupportsFloat, SupportsIndex, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._base import limits

T = TypeVar("T")
Choice = TypeVar("Choice", bound=str | None)

INT32 = np.iinfo(np.int32)
FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
Implementation = Literal["native", "xla"] | None


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 60, 80

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an int of thousands of digits.
        return repr(x) if x.bit_length() <= 80 else f"about {'-' * (x < 0)}1e{round(math.log10(abs(x)))}"


def shown(value: object) -> str:
    """Return a repr for an error message: short, however large or deep the value is."""
    return _ShortRepr().repr(value)[:120]


def is_symbolic(*sizes: object) -> bool:
    """Whether any of these is a symbolic dimension of `jax.export`."""
    return any(jax.export.is_symbolic_dim(cast(int, size)) for size in sizes)


def concrete(value: object) -> np.ndarray | None:
    """Return `value` on the host, or None where it is traced or lives in other processes."""
    if isinstance(value, jax.core.Tracer):
        return None
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    if not (value.is_fully_addressable or value.is_fully_replicated):
        return None
    with jax.transfer_guard_device_to_host("allow"):  # `jax.device_get` passes the guard too, but is five times slower.
        return np.asarray(value)


def concrete_positions(positions: object, offset: object, length: Callable[[], int]) -> np.ndarray | None:
    """Return the positions plus the offset, or None if either is traced. `length` gives the sequence length.

    Of the default positions, it returns only the first and the last.
    """
    if isinstance(positions, jax.core.Tracer):
        return None
    offsets = np.zeros(1, np.int64) if offset is None else concrete(offset)
    if offsets is None:
        return None
    if positions is not None:
        known = concrete(positions)
    else:
        known = None if is_symbolic(count := length()) else np.array([0, count - 1][:count])
    # An offset that does not fit the batch is refused later.
    if known is None or (offsets.size != 1 and known.shape[-2:-1] not in ((), (1,), offsets.shape)):
        return None
    return known + offsets.astype(np.promote_types(offsets.dtype, np.int64)).reshape(-1, 1)


def as_array(value: object, name: str) -> jax.Array:
    """Host values become NumPy arrays, so that checking them needs no transfer from a device."""
    if isinstance(value, jax.Ref):  # A traced one too.
        raise TypeError(
            f"{name} is a jax.Ref. Pass its value, ref[...], and for a cache write the result back: ref[...] = cache."
        )
    if isinstance(value, jax.Array):
        return value
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array; pad rows of different lengths.") from None
    if not (jnp.issubdtype(array.dtype, np.number) or array.dtype == bool):
        raise TypeError(f"{name} must be an array of numbers of at most 64 bits, got {shown(value)}.")
    return cast(jax.Array, array)


def as_floats(value: object, name: str) -> jax.Array:
    array = as_array(value, name)
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be float32, bfloat16, float16 or float64, got {array.dtype}. Cast it with astype."
        )
    return array


def as_wide_floats(value: object, name: str) -> jax.Array:
    array = as_array(value, name)
    if array.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"{name} must be float32 or float64, got {array.dtype}. Sixteen bits put the angle off by whole "
            f"turns at long range: compute {name} in float32 and keep it out of any cast of the model."
        )
    return array


def as_integers(value: object, name: str) -> jax.Array:
    """Return int32, or uint32 or int64 where traced values may need them."""
    array = as_array(value, name)
    if not jnp.issubdtype(array.dtype, np.integer):
        if isinstance(array, np.ndarray) and array.size == 0:  # NumPy reads [] as float64.
            return array.astype(np.int32)
        raise TypeError(f"{name} must hold integers, got {array.dtype}. Cast it to int32.")
    if array.dtype == np.int32:
        return array
    if jnp.iinfo(array.dtype).bits < 32:
        return _as_int32(array)
    known = concrete(array)
    if known is None:
        return jnp.minimum(array, np.uint64(2**62)).astype(np.int64) if array.dtype == np.uint64 else array
    if known.size:
        require_int32(int(known.min()), int(known.max()), name)
    return _as_int32(array)


def _as_int32(array: jax.Array) -> jax.Array:
    """Under `jit`, a cast of a concrete JAX array is traced, which would hide its values from later checks."""
    narrowed = array.astype(np.int32)
    known = concrete(array) if isinstance(narrowed, jax.core.Tracer) else None
    return narrowed if known is None else cast(jax.Array, known.astype(np.int32))


def as_positions(value: object, name: str) -> jax.Array:
    """Return integers as `as_integers` does, or float32 or float64."""
    if isinstance(value, int) and not isinstance(value, bool):
        require_int32(value, value, name)
    array = as_array(value, name)
    if jnp.issubdtype(array.dtype, np.integer):
        return as_integers(array, name)
    if array.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"{name} must be integers, float32 or float64, got {array.dtype}. Make them as int32 or float32 "
            "from the start: 16-bit floats cannot tell neighbouring positions apart."
        )
    narrowed = isinstance(array, np.ndarray) and array.dtype != jax.dtypes.canonicalize_dtype(array.dtype)
    if narrowed and 2**24 < np.abs(array).max(initial=0) < 2**53 and np.array_equal(array, np.rint(array)):
        return as_integers(array.astype(np.int64), name)  # Without x64, JAX would round these to float32.
    return array


def require_int32(lowest: int, highest: int, name: str) -> None:
    if lowest < INT32.min or highest > INT32.max:
        worst = lowest if lowest < INT32.min else highest
        raise ValueError(f"{name} reaches {shown(worst)}, beyond int32. Keep it within [{INT32.min}, {INT32.max}].")


def _untraced(value: object, name: str) -> object:
    """Refuse a tracer, and turn a NumPy or JAX scalar into a Python one."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is compiled into the program, so it cannot be traced. Pass a Python value.")
    return value.item() if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0 else value


def _require_range(number: float, name: str, minimum: float, maximum: float) -> None:
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {shown(number)}.")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {shown(number)}.")


def static_number(
    value: object, name: str, minimum: float = -sys.float_info.max, maximum: float = sys.float_info.max
) -> float:
    value = _untraced(value, name)
    if isinstance(value, bool) or not isinstance(value, SupportsFloat) or getattr(value, "ndim", 0) != 0:
        raise TypeError(f"{name} must be a number, got {shown(value)}.")
    number = value if isinstance(value, int) else float(value)  # An int may be too large for a float.
    if isinstance(number, float) and not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}.")
    _require_range(number, name, minimum, maximum)
    return float(number)


def static_positive(value: object, name: str) -> float:
    """Return a number, such as a theta, whose products and squares stay within float64."""
    if static_number(value, name) <= 0:
        raise ValueError(f"{name} must be greater than 0, got {shown(value)}.")
    return static_number(value, name, limits.SMALLEST_POSITIVE, limits.LARGEST_POSITIVE)


def static_integer(value: object, name: str, minimum: int = 0, maximum: int = limits.MAX_INTEGER) -> int:
    """Return a Python int. 128.0 counts as one, since some JSON writers save every number so."""
    value = _untraced(value, name)
    if isinstance(value, SupportsIndex) and not isinstance(value, bool | np.ndarray | jax.Array):
        number = operator.index(value)
    elif (real := static_number(value, name)).is_integer():
        number = int(real)
    else:
        raise ValueError(f"{name} must be a whole number, got {real}.")
    _require_range(number, name, minimum, maximum)
    return number


def static_count(value: object, name: str, minimum: int = 1) -> int:
    """Return a size of an array: a Python int, or a symbolic dimension of `jax.export`. As in JAX, never a float."""
    if is_symbolic(value):
        return cast(int, value)
    value = _untraced(value, name)
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an int, got {shown(value)}.")
    return static_integer(value, name, minimum)


def static_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {shown(value)}.")
    return bool(value)


def static_bit(value: object, name: str) -> bool:
    """Return a flag that may be written 0 or 1, as configs do."""
    value = _untraced(value, name)
    return static_flag(bool(value) if isinstance(value, int | float) and value in (0, 1) else value, name)


def static_tuple(values: object, name: str, *, item: Callable[..., T], **bounds: float) -> tuple[T, ...]:
    """Return a list, tuple, range or 1-D array as a tuple, each entry checked by `item`."""
    values = _untraced(values, name)
    if not isinstance(values, list | tuple | range | np.ndarray | jax.Array):
        raise TypeError(f"{name} must be a sequence, got {shown(values)}.")
    if len(values[: limits.MAX_ENTRIES + 1]) > limits.MAX_ENTRIES:  # len() of a whole range can overflow.
        raise ValueError(f"{name} must have at most {limits.MAX_ENTRIES} entries.")
    entries = np.asarray(values) if isinstance(values, jax.Array) else values
    return tuple(item(value, f"{name}[{index}]", **bounds) for index, value in enumerate(entries))


def one_of(value: object, name: str, choices: Collection[Choice]) -> Choice:
    if not (isinstance(value, str | None) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {shown(value)}.")
    # The choice itself, since a NumPy string or an enum would show in reprs and pickles.
    return next(choice for choice in choices if choice == value)


def known_implementation(value: object) -> str | None:
    return one_of(value, "implementation", (None, "native", "xla"))
