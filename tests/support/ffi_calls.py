"""What the tests that call the FFI targets directly share."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_all_close, integers, normal

import jax_rope  # noqa: F401  It registers the targets.

B, S, H, D, ROWS = 2, 5, 3, 16, 7
X = (1, B, S, H, 1, D)
ABSENT = -1
EPS = 1e-3
FREQUENCIES = normal((1, 1, 1, 1, 1, D // 2))
SEQUENCE_INDEX = np.arange(S).reshape(1, 1, S, 1, 1, 1)
REFUSAL = "INVALID_ARGUMENT: jax_rope: "


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, jnp.dtype(dtype))


def ints(*shape):
    return zeros(*shape, dtype="int32")


def present(values):
    return {name: value for name, value in values.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class Call:
    """Buffers have names, which stand in for their numbers. None leaves an entry out."""

    args: dict
    results: dict
    attributes: dict = dataclasses.field(default_factory=dict)
    aliases: dict = dataclasses.field(default_factory=dict)
    target: str = ""

    def but(self, **changes):
        """A copy with some entries of each field replaced."""
        return dataclasses.replace(self, **{name: getattr(self, name) | change for name, change in changes.items()})

    def number(self, buffer):
        for buffers in (self.args, self.results):
            if buffer in present(buffers):
                return list(present(buffers)).index(buffer)
        return ABSENT if isinstance(buffer, str) else buffer

    def all_attributes(self):
        return present(self.attributes)

    @functools.cached_property
    def program(self):
        call = jax.ffi.ffi_call(
            f"jax_rope_{self.target}",
            [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in present(self.results).values()],
            input_output_aliases={self.number(arg): self.number(to) for arg, to in present(self.aliases).items()},
        )
        return jax.jit(functools.partial(call, **self.all_attributes()))

    def __call__(self):
        results = jax.block_until_ready(self.program(*present(self.args).values()))
        return dict(zip(present(self.results), results, strict=True))


class Section(dict):
    """A dictionary among the attributes, which `jax.ffi.ffi_call` must be able to hash."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def arg(**arrays):
    return {"args": arrays}


def result(**arrays):
    return {"results": arrays}


def attribute(**values):
    return {"attributes": {name: np.int64(v) if type(v) is int else v for name, v in values.items()}}


def turned(x, cos, sin):
    a, b = np.split(np.float64(x), 2, axis=-1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def cos_sin(positions, frequencies):
    angles = np.float64(positions) * np.float64(frequencies)
    return np.cos(angles), np.sin(angles)


AXES = np.int32([0, 1, 1, 0, 0, 1, 0, 1])


# Each gives the buffers of a rotation, which either version of the target can describe, and the right results.


def with_frequencies():
    x, positions, offset = normal(X), integers((1, B, S, 1, 1, 1)), integers((1, B, 1, 1, 1, 1))
    args = {"x": x, "positions": positions, "offset": offset, "frequencies": FREQUENCIES}
    expected = turned(x, *cos_sin(positions + offset, FREQUENCIES))
    return Call(args, {"y": x}), {"y": expected}


def with_axes():
    x, positions = normal(X), integers((2, B, S, 1, 1, 1))
    args = {"x": x, "positions": positions, "frequencies": FREQUENCIES, "axes": AXES}
    expected = turned(x, *cos_sin(np.where(AXES, positions[1], positions[0]), FREQUENCIES))
    return Call(args, {"y": x}), {"y": expected}


def with_tables():
    x, positions = normal(X), integers((2, B, S, 1, 1, 1), 0, ROWS)
    cos, sin = normal((2, 2, 1, 1, 1, ROWS, D // 2))

    def read(table):
        by_axis = [table[axis, 0, 0, 0][positions[axis, ..., 0]] for axis in range(2)]
        return np.where(AXES, by_axis[1], by_axis[0])

    args = {"x": x, "positions": positions, "cos": cos, "sin": sin, "axes": AXES}
    return Call(args, {"y": x}), {"y": turned(x, read(cos), read(sin))}


def norm_backward():
    cotangent, x, weight = normal(X), normal(X, seed=1), normal((1, 1, 1, 1, 1, D))
    cos, sin = cos_sin(SEQUENCE_INDEX, FREQUENCIES)
    back = turned(cotangent, cos, -sin)
    inverse_rms = (np.mean(np.float64(x) ** 2, -1, keepdims=True) + EPS) ** -0.5
    unit, weighted = x * inverse_rms, back * (1 + np.float64(weight))
    expected = {
        "y": inverse_rms * (weighted - unit * np.mean(unit * weighted, -1, keepdims=True)),
        "total": np.sum(back * unit, (1, 2, 3), keepdims=True),
    }
    args = {"x": cotangent, "frequencies": FREQUENCIES, "weight": weight, "input": x}
    results = {"y": x, "sums": zeros(1, 1, 1, 1, 4, D), "total": weight}
    return Call(args, results), expected


def float8_write(cache_shape):
    """One packed operand: two q heads, then a v head, which goes unturned into a float8 cache."""
    x = np.float32(integers((1, B, S, H, 3, D), -8, 8))  # Float8 holds half of each of these exactly.
    cache, first_rows = zeros(*cache_shape, dtype="float8_e4m3fn"), [1, 4]
    written = np.zeros((1, B, ROWS, H, 1, D))
    for sequence, first in enumerate(first_rows):
        written[0, sequence, first : first + S] = x[0, sequence, : ROWS - first, :, 2:] / 2
    args = {
        "x": x,
        "frequencies": FREQUENCIES,
        "old": cache,
        "index": np.int32(first_rows).reshape(1, B, 1, 1, 1, 1),
        "divisor": zeros(1, 1, 1, H, 1, 1) + 2,
    }
    q = x[..., :2, :]
    call = Call(args, {"y": q, "cache": cache}, aliases={"old": "cache"})
    return call, {"y": turned(q, *cos_sin(SEQUENCE_INDEX, FREQUENCIES)), "cache": written.reshape(cache_shape)}


def assert_gives(call, expected):
    results = call()
    for name, wanted in expected.items():
        exact = results[name].dtype != np.float32
        (np.testing.assert_array_equal if exact else assert_all_close)(np.float32(results[name]), wanted)


def assert_names(call, words):
    """Asserts that the call is refused in these words, where " ... " stands for any text."""
    with pytest.raises(jax.errors.JaxRuntimeError, match=".*".join(map(re.escape, (REFUSAL, *words.split(" ... "))))):
        call()


def outcome(call):
    try:
        call()
    except jax.errors.JaxRuntimeError as error:
        assert REFUSAL in str(error)
        return "an error"
    return "a result"
