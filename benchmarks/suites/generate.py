"""The tokens a second of examples/generate.py, beside the same loop with its call of jax_rope written out."""

import functools
import importlib.util
import itertools
import re
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rope import RMSNorm, qkv_options

from .. import baselines
from ..clocks import Clock, describe, summarise
from ..inputs import Noise, rope_of
from ..results import INFERENCE, Row
from ..runner import Options
from ..shapes import BY_HIDDEN, Model


class Shape(NamedTuple):
    hidden: int
    layers: int
    mlp: int
    vocabulary: int


class Contender(NamedTuple):
    """A copy of the example, and its `Model` and `Weights`."""

    example: ModuleType
    model: tuple[object, ...]
    weights: tuple[object, ...]


QWEN3, TINY = Shape(1024, 28, 3072, 151_936), Shape(64, 2, 32, 16)
_ROUNDS = 5


def _load_example() -> ModuleType:
    spec = importlib.util.spec_from_file_location("generate", Path(__file__).parents[2] / "examples" / "generate.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _by_hand(
    heads: Model, _: object, w: Any, x: jax.Array, cache: jax.Array, index: jax.Array, start: int
) -> tuple[jax.Array, jax.Array]:
    """In place of the example's `project`. `w` is its `Layer`."""
    x = baselines.rms_norm(x, w.input_layernorm)
    if isinstance(w.qkv, tuple):
        q, k, v = ((x @ weight).reshape(*x.shape[:2], -1, heads.head_dim) for weight in w.qkv)
    else:
        q, k, v = baselines.split_qkv(heads, x @ w.qkv)
    tables = baselines.cos_sin(heads, start + jnp.arange(x.shape[1]), rope_of(heads).inv_freq())
    q, k = baselines.rms_norm(q, w.norms["q_norm"].weight), baselines.rms_norm(k, w.norms["k_norm"].weight)
    q, k = (baselines.doubled_tables(y, *(table[:, None] for table in tables)) for y in (q, k))
    return q, jax.lax.dynamic_update_slice(cache, jnp.stack([k, v], 1)[None], (index, 0, 0, start, 0, 0))


def contenders(shape: Shape, dtype: str) -> Mapping[str, Contender]:
    example, heads, hidden, seeds = _load_example(), BY_HIDDEN[shape.hidden], shape.hidden, itertools.count()

    def matrix(*dims: int) -> jax.Array:
        return Noise(dims, dtype, next(seeds), dims[-2] ** -0.5).make()

    def gain(*dims: int) -> jax.Array:
        return Noise(dims, dtype, next(seeds)).make()

    config = {"model_type": "qwen3", "num_attention_heads": heads.heads, "num_key_value_heads": heads.kv_heads}
    config |= {"head_dim": heads.head_dim, "rope_theta": heads.theta}
    options = dict(qkv_options(config, q_norm_weight=gain(heads.head_dim), k_norm_weight=gain(heads.head_dim)))
    norms = {name: RMSNorm(gain(shape.layers, heads.head_dim), options.pop(name).eps) for name in ("q_norm", "k_norm")}
    widths = [count * heads.head_dim for count in (heads.heads, heads.kv_heads, heads.kv_heads)]
    rest = [(widths[0], hidden), (hidden, shape.mlp), (hidden, shape.mlp), (shape.mlp, hidden)]
    layers = example.Layer(
        tuple(matrix(shape.layers, hidden, width) for width in widths),
        norms,
        *(matrix(shape.layers, *dims) for dims in rest),
        *(gain(shape.layers, hidden) for _ in range(2)),
    )
    model = example.Model(tuple(options.items()), 1e-6, stop_tokens=())
    weights = example.Weights(gain(shape.vocabulary, hidden), layers, gain(hidden), matrix(hidden, shape.vocabulary))
    packed = weights._replace(layers=layers._replace(qkv=jnp.concatenate(layers.qkv, -1)))
    written_out = _load_example()
    written_out.project = functools.partial(_by_hand, heads)
    return {
        "ours": Contender(example, model, weights),
        "jnp": Contender(written_out, model, weights),
        "jnp packed": Contender(written_out, model, packed),
    }


def run(options: Options) -> Iterator[Row]:
    if not options.wants("qwen3"):
        return
    shape, count = (TINY, 3) if options.smoke else (QWEN3, 256)
    wanted = {
        name: each
        for name, each in contenders(shape, options.size.dtype).items()
        if re.search(options.contenders, name)
    }
    clock, failures = Clock(), {}
    for _, (name, (example, model, weights)) in itertools.product(range(1 + _ROUNDS), wanted.items()):
        try:
            if name not in failures:
                tokens = example.generate(model, weights, [0], 1 + count)
                next(tokens)  # That of the prompt.
                clock.time(name, functools.partial(deque, tokens, 0))
        except Exception as error:
            failures[name] = {"error": describe(error)}
    # The first round also compiles.
    timings = {name: summarise(clock.samples[name][1:]) for name in wanted if name not in failures}
    times = {name: timing | {"us": round(timing["us"] / count, 1)} for name, timing in timings.items()} | failures
    yield {"job": "qwen3", "about": "Qwen3-0.6B's shape, batch 1", "times": {INFERENCE: times}}
