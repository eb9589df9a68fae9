"""Checks on single arguments, shared by the public functions."""

import math
import operator
from collections.abc import Collection
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

INT32 = np.iinfo(np.int32)
FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
Implementation = Literal["native", "xla"] | None


def concrete(value: Any) -> np.ndarray | None:
    """Return `value` on the host, or None where it is traced or lives in other processes."""
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated):
        return None
    return np.asarray(value)


def as_array(value: Any, name: str) -> Any:
    """Return a JAX or NumPy array. Host values stay on the host, where checking them is free."""
    if isinstance(value, jax.Array):
        return value
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if not (jnp.issubdtype(array.dtype, np.number) or array.dtype == bool):
        raise TypeError(f"{name} must be an array of numbers of at most 64 bits, got {value!r:.80}.")
    return array


def as_floats(value: Any, name: str) -> Any:
    array = as_array(value, name)
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be float32, bfloat16, float16 or float64, got {array.dtype}. Cast it with astype."
        )
    return array


def as_wide_floats(value: Any, name: str) -> Any:
    array = as_array(value, name)
    if array.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"{name} must be float32 or float64, got {array.dtype}. Sixteen bits put the angle off by whole "
            f"turns at long range: compute {name} in float32 and keep it out of any cast of the model."
        )
    return array


def as_integers(value: Any, name: str) -> Any:
    """Return int32, or uint32 or int64 where traced values may need them."""
    array = as_array(value, name)
    if not jnp.issubdtype(array.dtype, np.integer):
        if isinstance(array, np.ndarray) and array.size == 0:  # NumPy reads [] as float64.
            return array.astype(np.int32)
        raise TypeError(f"{name} must hold integers, got {array.dtype}. Cast it to int32.")
    if array.dtype == np.int32:
        return array
    if jnp.iinfo(array.dtype).bits < 32:
        return array.astype(np.int32)
    known = concrete(array)
    if known is None:
        return jnp.minimum(array, np.uint64(2**62)).astype(np.int64) if array.dtype == np.uint64 else array
    if known.size:
        require_int32(int(known.min()), int(known.max()), name)
    return array.astype(np.int32)


def as_positions(value: Any, name: str) -> Any:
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
        raise ValueError(f"{name} reaches {worst}, beyond int32. Keep it within [{INT32.min}, {INT32.max}].")


def static_count(value: Any, name: str, minimum: int = 1) -> Any:
    """Return a Python int, or a symbolic dimension of `jax.export`."""
    if jax.export.is_symbolic_dim(value):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} decides a shape, so it cannot be traced. Pass a Python int.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r}.")
    if operator.index(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return operator.index(value)


def static_number(value: Any, name: str) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is compiled into the kernel, so it cannot be traced. Pass a Python number.")
    if isinstance(value, str | bool) or value is None or np.ndim(value) != 0:
        raise TypeError(f"{name} must be a single number, got {value!r:.80}.")
    if not math.isfinite(float(value)):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(value)


def static_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r:.80}.")
    return bool(value)


def one_of(value: Any, name: str, choices: Collection[str | None]) -> Any:
    if not (isinstance(value, str | None) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r:.80}.")
    # The choice itself, since a NumPy string or an enum would show in reprs and pickles.
    return next(choice for choice in choices if choice == value)


def known_implementation(value: Any) -> str | None:
    return one_of(value, "implementation", (None, "native", "xla"))
