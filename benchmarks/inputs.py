"""Descriptions of input arrays. They hold no data, so everything can be compiled before any is made."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope import Rope

from .shapes import Model

# Up to this many elements, a transfer from the host is cheaper than compiling a generator.
_HOST_ELEMENTS = 2**23
_HOST_OFFSETS = 4099


@dataclass(frozen=True)
class Noise:
    """Uniform random values of mean 0. Equal descriptions share one array."""

    shape: tuple[int, ...]
    dtype: str
    seed: int
    std: float = 1.0

    def prepare(self) -> Callable[[], object]:
        """The slow part of `make`, to run on another thread."""
        if math.prod(self.shape) <= _HOST_ELEMENTS:
            return functools.partial(_host_noise, self.dtype, self.std)
        return _generator(self.shape, self.dtype, jax.config.jax_default_device).compile

    def make(self) -> jax.Array:
        size = math.prod(self.shape)
        if size > _HOST_ELEMENTS:
            return self.prepare()()(np.uint32(self.seed), np.float32(self.std))
        start = self.seed * 131 % _HOST_OFFSETS
        values = _host_noise(self.dtype, self.std)[start : start + size]
        return jax.device_put(values.reshape(self.shape).copy())


@dataclass(frozen=True)
class Computed:
    """`function(*args)`, worked out on the host."""

    shape: tuple[int, ...]
    dtype: str
    function: Callable[..., np.ndarray]
    args: tuple[Hashable, ...]

    def prepare(self) -> Callable[[], object]:
        """The slow part of `make`, to run on another thread."""
        return functools.partial(_evaluate, self)

    def make(self) -> jax.Array:
        return jax.device_put(_evaluate(self))


@dataclass(frozen=True)
class Zeros:
    """An empty cache. It is made on the device, since each contender needs its own."""

    shape: tuple[int, ...]
    dtype: str

    def prepare(self) -> Callable[[], object]:
        return lambda: None

    def make(self) -> jax.Array:
        return jnp.zeros(self.shape, self.dtype)


Input = Noise | Computed | Zeros


def nbytes(*arrays: Input) -> int:
    return sum(math.prod(array.shape) * jnp.dtype(array.dtype).itemsize for array in arrays)


def constant(values: np.ndarray, dtype: str) -> Computed:
    return Computed(values.shape, dtype, np.array, (tuple(values.ravel().tolist()),))


@functools.cache
def rope_of(model: Model) -> Rope:
    fields = {"theta": model.theta, "pairing": model.pairing, "span": model.span}
    if model.sections:
        return Rope.multimodal(model.rotary_dim, model.sections, **fields)
    if model.axial:
        return Rope.axial(model.axial, **fields)
    return Rope(model.rotary_dim, **fields)


def frequencies(model: Model) -> Computed:
    return constant(_inv_freq(model), "float32")


def rope_inputs(model: Model, token_shape: tuple[int, int], dtype: str) -> dict[str, Input]:
    """Positions for jax_rope, and for the baselines ready-made tables.

    `cos` and `sin` have a float32 column for each pair; `wide_cos` and `wide_sin` have one for each
    channel, in the activations' dtype.
    """
    axes = model.sections or model.axial
    position_shape = (len(axes), *token_shape) if axes else token_shape
    inputs: dict[str, Input] = {"positions": Computed(position_shape, "int32", _positions, (position_shape,))}
    for name, function in (("cos", np.cos), ("sin", np.sin)):
        table = Computed((*token_shape, model.rotary_dim // 2), "float32", _table, (function, model, position_shape))
        inputs[name] = table
        inputs[f"wide_{name}"] = Computed((*token_shape, model.rotary_dim), dtype, _widen, (table, model))
    return inputs


@functools.cache
def _evaluate(array: Computed) -> np.ndarray:
    return array.function(*array.args).astype(jnp.dtype(array.dtype), copy=False).reshape(array.shape)


@functools.cache
def _inv_freq(model: Model) -> np.ndarray:
    return np.asarray(rope_of(model).inv_freq())


def _positions(shape: tuple[int, ...]) -> np.ndarray:
    counts = np.arange(1, shape[-2] * shape[-1] + 1).reshape(shape[-2:])
    return counts if len(shape) == 2 else np.stack([counts // (axis + 1) for axis in range(shape[0])])


def _table(function: np.ufunc, model: Model, position_shape: tuple[int, ...]) -> np.ndarray:
    positions = _positions(position_shape).astype(np.float32)
    axes = rope_of(model).axes
    per_pair = positions[..., None] if axes is None else np.moveaxis(positions, 0, -1)[..., list(axes)]
    return np.ascontiguousarray(function(per_pair * _inv_freq(model)))


def _widen(table: Computed, model: Model) -> np.ndarray:
    pairs = _evaluate(table)
    return np.concatenate([pairs, pairs], -1) if model.pairing == "half" else np.repeat(pairs, 2, -1)


@functools.cache
def _host_noise(dtype: str, std: float) -> np.ndarray:
    unit = np.random.default_rng(0).random(_HOST_ELEMENTS + _HOST_OFFSETS, np.float32)
    return ((unit - 0.5) * (std * math.sqrt(12))).astype(jnp.dtype(dtype))


@functools.cache
def _generator(shape: tuple[int, ...], dtype: str, device: jax.Device | None) -> jax.stages.Lowered:
    """An integer hash of the index: `jax.random` takes several times longer to compile, for every shape."""
    del device  # part of the cache key only

    def generate(seed: jax.Array, std: jax.Array) -> jax.Array:
        bits = seed
        for axis in range(len(shape)):
            bits = (bits + jax.lax.broadcasted_iota(np.uint32, shape, axis)) * np.uint32(0x9E3779B1)
            bits ^= bits >> 15
        unit = (bits * np.uint32(0x85EBCA6B)).astype(np.float32) / np.float32(2**32)
        return ((unit - 0.5) * (std * math.sqrt(12))).astype(dtype)

    return jax.jit(generate).lower(np.uint32(0), np.float32(1))
