"""The ways from a layer's residual stream to q and its caches: input norm, matmuls, QK-norm, rotation and write."""

import functools
from dataclasses import dataclass
from typing import Any

import jax

import jax_rope

from . import baselines
from .attention import Layer
from .inputs import Input, Noise, Zeros
from .shapes import BY_HIDDEN, Case
from .timing import Arrays, Function, on_hopper

CACHES = ("k_cache", "v_cache")
Results = tuple[jax.Array, ...]


@dataclass(frozen=True)
class Decoder(Layer):
    """A step returns q and the caches. Its inputs have a `layer` where the caches are stacked."""

    @classmethod
    def of(cls, hidden: int, batch: int, seq: int, rows: int, dtype: str) -> "Decoder":
        return cls(Case(BY_HIDDEN[hidden], batch, seq, dtype, norm=True, cache_rows=rows), hidden)

    def weights(self, seed: int = 1) -> dict[str, Input]:
        """Three, and a packed one too. They take four seeds."""
        packed = self.matrix(seed + 3, self.hidden, sum(self.widths.values()))
        return super().weights(seed) | {"qkv": packed, "input_weight": Noise((self.hidden,), "float32", seed)}

    def caches(self) -> dict[str, Input]:
        return dict.fromkeys(CACHES, Zeros(self.case.cache_shape, self.case.dtype))

    def steps(self) -> dict[str, Function]:
        """Each is under `jit`, so that many layers trace it once."""
        steps = {
            "ours": functools.partial(self._in_one_call, None),
            "ours packed": functools.partial(self._in_one_call, None, packed=True),
            "fused": functools.partial(self._in_one_call, True),
            "unfused": functools.partial(self._in_one_call, False),
            "jnp/merged": functools.partial(self._by_hand, "merged"),
            "jnp/apart": functools.partial(self._by_hand, "apart"),
            "jnp packed": functools.partial(self._by_hand, "packed"),
            "then cache": self._then_cache,
            "packed, then cache": self._packed_then_cache,
            "then store": self._then_store,
            "neither": lambda inputs: _store(inputs, *self._products("packed", inputs)),
            "matmul": lambda inputs: (inputs["x"] @ inputs["qkv"], *(inputs[name] for name in CACHES)),
        }
        can_fuse = on_hopper() and self.case.dtype != "float32"
        return {name: jax.jit(step) for name, step in steps.items() if can_fuse or name != "fused"}

    def _cache_options(self, inputs: Arrays) -> dict[str, Any]:
        options = self.options(inputs) | {name: inputs[name] for name in (*CACHES, "cache_index")}
        return options | ({"cache_layout": "lbshd", "layer": inputs["layer"]} if "layer" in inputs else {})

    def _in_one_call(self, fuse_matmul: bool | None, inputs: Arrays, *, packed: bool = False) -> Results:
        options = self._cache_options(inputs) | {"input_norm": jax_rope.RMSNorm(inputs["input_weight"])}
        options |= self.case.model.head_counts if packed else {}
        weights = inputs["qkv"] if packed else [inputs[name] for name in self.widths]
        return jax_rope.project_qkv_and_cache(inputs["x"], weights, fuse_matmul=fuse_matmul, **options)

    def _products(self, form: str, inputs: Arrays) -> Results:
        if form == "packed":
            return tuple(baselines.split_qkv(self.case.model, _normed(inputs) @ inputs["qkv"]))
        return self.multiply(None, {**inputs, "x": _normed(inputs)}, apart=form == "apart")

    def _by_hand(self, form: str, inputs: Arrays) -> Results:
        q, k, v = self._products(form, inputs)
        cos, sin = (inputs[name][:, :, None] for name in ("wide_cos", "wide_sin"))
        q, k = baselines.rms_norm(q, inputs["q_weight"]), baselines.rms_norm(k, inputs["k_weight"])
        return _store(inputs, baselines.rotate_half(q, cos, sin), baselines.rotate_half(k, cos, sin), v)

    def _then_cache(self, inputs: Arrays) -> Results:
        return jax_rope.apply_rope_and_cache(self._products("merged", inputs), **self._cache_options(inputs))

    def _packed_then_cache(self, inputs: Arrays) -> Results:
        options = self._cache_options(inputs) | self.case.model.head_counts
        return jax_rope.apply_rope_and_cache(_normed(inputs) @ inputs["qkv"], **options)

    def _then_store(self, inputs: Arrays) -> Results:
        return _store(inputs, *self.project(None, inputs, input_norm=jax_rope.RMSNorm(inputs["input_weight"])))


def _normed(inputs: Arrays) -> jax.Array:
    return baselines.rms_norm(inputs["x"], inputs["input_weight"])


def _store(inputs: Arrays, q: jax.Array, k: jax.Array, v: jax.Array) -> Results:
    def write(cache: jax.Array, rows: jax.Array) -> jax.Array:
        if "layer" in inputs:
            return jax.lax.dynamic_update_slice(cache, rows[None], (inputs["layer"], 0, inputs["cache_index"], 0, 0))
        return baselines.store(cache, inputs["cache_index"], rows)

    return q, write(inputs["k_cache"], k), write(inputs["v_cache"], v)
