"""A whole decode loop by the wall clock, which counts the gaps between kernels too.

The layers' weights and caches are stacked under a `scan`. The yardstick is the same loop with no norm and no RoPE.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

import jax_rope

from .. import baselines
from ..inputs import Input, Noise, frequencies, rope_of
from ..jobs import Job
from ..shapes import Model, Size
from ..timing import Arrays, current_device

Array = jax.Array
Caches = tuple[Array, Array]
# From the model, the arrays of one layer and token, and the caches, to q and the caches.
Write = Callable[[Model, Arrays, Caches], tuple[Array, ...]]


@dataclass(frozen=True)
class Decoder:
    model: Model
    hidden: int
    batch: int
    layers: int = 16
    tokens: int = 64
    rows: int = 512
    dtype: str = "bfloat16"


DECODERS = {
    "0.6b-batch-1": Decoder(Model(16, 8, 128, 1e6), 1024, 1),
    "0.6b-batch-32": Decoder(Model(16, 8, 128, 1e6), 1024, 32),
    "8b-batch-8": Decoder(Model(32, 8, 128, 1e6), 4096, 8),
}
TINY = Decoder(Model(4, 2, 16), 32, 2, layers=2, tokens=3, rows=4, dtype="float32")


def _ours(model: Model, now: Arrays, caches: Caches) -> tuple[Array, ...]:
    norm = jax_rope.RMSNorm(now["norm"])
    return jax_rope.apply_rope_and_cache(
        now["projected"],
        *caches,
        now["positions"],
        rope_of(model),
        cache_layout="lbshd",
        layer=now["layer"],
        cache_index=now["token"],
        num_heads=model.heads,
        num_kv_heads=model.kv_heads,
        q_norm=norm,
        k_norm=norm,
        implementation="native",
    )


def _by_hand(spelling: baselines.Spelling | None, model: Model, now: Arrays, caches: Caches) -> tuple[Array, ...]:
    q, k, v = baselines.split_qkv(model, now["projected"])
    if spelling:
        cos, sin = (table[:, :, None] for table in baselines.cos_sin(model, now["positions"], now["inv_freq"]))
        q, k = (spelling(baselines.rms_norm(x, now["norm"]), cos, sin) for x in (q, k))
    at = (now["layer"], 0, now["token"], 0, 0)
    return q, *(jax.lax.dynamic_update_slice(cache, x[None], at) for cache, x in zip(caches, (k, v), strict=True))


def _generate(decoder: Decoder, write: Write, inputs: Arrays) -> tuple[Array, ...]:
    attention = "cudnn" if current_device().platform == "gpu" and decoder.dtype != "float32" else "xla"
    stacked = {name: inputs[name] for name in ("qkv", "out", "up", "down", "norm")}

    def step(token: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        positions = jnp.full((decoder.batch, 1), token)

        def block(state: tuple[Array, ...], layer: Arrays) -> tuple[tuple[Array, ...], None]:
            x, k_cache, v_cache = state
            now = {"token": token, "positions": positions, "inv_freq": inputs["inv_freq"], **layer}
            now["projected"] = baselines.rms_norm(x, 1.0) @ layer["qkv"]
            q, *caches = write(decoder.model, now, (k_cache, v_cache))
            k, v = (cache[layer["layer"]] for cache in caches)
            y = jax.nn.dot_product_attention(
                q, k, v, key_value_seq_lengths=positions[:, 0] + 1, implementation=attention
            )
            x += y.reshape(decoder.batch, 1, -1) @ layer["out"]
            gate, up = jnp.split(baselines.rms_norm(x, 1.0) @ layer["up"], 2, -1)
            return (x + (jax.nn.silu(gate) * up) @ layer["down"], *caches), None

        (x, *caches), _ = jax.lax.scan(block, state, stacked | {"layer": jnp.arange(decoder.layers)})
        return baselines.rms_norm(x, 1.0), *caches

    return jax.lax.fori_loop(0, decoder.tokens, step, (inputs["x"], inputs["k_cache"], inputs["v_cache"]))


def decoder_job(name: str, decoder: Decoder) -> Job:
    model, hidden, dtype = decoder.model, decoder.hidden, decoder.dtype
    matrices = {
        "qkv": (hidden, (model.heads + 2 * model.kv_heads) * model.head_dim),
        "out": (model.heads * model.head_dim, hidden),
        "up": (hidden, 6 * hidden),
        "down": (3 * hidden, hidden),
    }
    arrays: dict[str, Input] = {
        key: Noise((decoder.layers, *shape), dtype, seed, shape[0] ** -0.5)
        for seed, (key, shape) in enumerate(matrices.items())
    }
    cache = Noise((decoder.layers, decoder.batch, decoder.rows, model.kv_heads, model.head_dim), dtype, 4)
    arrays |= {"k_cache": cache, "v_cache": cache, "x": Noise((decoder.batch, 1, hidden), dtype, 5)}
    arrays["norm"] = Noise((decoder.layers, model.head_dim), "float32", 6)
    arrays["inv_freq"] = frequencies(model)
    writes = {"ours": _ours, "neither": functools.partial(_by_hand, None)}
    writes |= {f"jnp/{f.__name__}": functools.partial(_by_hand, f) for f in (baselines.split, baselines.doubled_tables)}
    loops = {key: functools.partial(_generate, decoder, write) for key, write in writes.items()}
    about = f"hidden {hidden}, batch {decoder.batch}"
    return Job(name, about, arrays, loops, donated=("k_cache", "v_cache"), rounds=3, by_wall=True)


def jobs(size: Size) -> list[Job]:
    return [decoder_job(name, decoder) for name, decoder in ({"tiny": TINY} if size.smoke else DECODERS).items()]
