"""A donated cache is written in place by one kernel, in any layout and any loop. The programs are never run."""

import jax
import jax.numpy as jnp
import pytest
from helpers import compile_for, instructions_of_size, kernel_calls, nbytes, spec, temporary_bytes

import jax_rope
from jax_rope import RMSNorm, Rope

LAYERS = 7
SIZES = {"l": LAYERS, "b": 4, "p": 12, "s": 1024, "h": 8, "2": 2, "x": 16, "d": 128}
# What may yield a whole cache without moving it.
FREE = {"parameter", "get-tuple-element", "bitcast", "custom-call"}


def cache_of(layout, dtype="bfloat16", d=128):
    shape = [SIZES[axis] for axis in layout.replace("(h2)", "x").replace("(2h)", "x")[:-1]]
    if dtype == "scaled":
        return jax_rope.Quantized(spec(*shape, d, dtype="int8"), spec(*shape, dtype="float32"))
    return spec(*shape, d, dtype=dtype)


def once(step, state):
    return step(jnp.int32(1), state)


def in_scan(step, state):
    return jax.lax.scan(lambda state, layer: (step(layer, state), None), state, jnp.arange(LAYERS))[0]


def in_while_loop(step, state):
    """Token after token, each a scan over the layers."""
    return jax.lax.while_loop(lambda state: state[0][0, 0] < 100, lambda state: in_scan(step, state), state)


def places(layout, positions, layer):
    where = {"cache_layout": layout, "cache_index" if "b" in layout else "slots": positions}
    return where | ({"layer": layer} if "l" in layout else {})


def assert_in_place(write, loop, caches, q, *inputs):
    def decode(caches, positions, inputs):
        def step(layer, state):
            positions, _, caches = state
            return positions + 1, *write(caches, positions, layer, *inputs)

        return loop(step, (positions, jnp.zeros(q.shape, q.dtype), caches))

    compiled = compile_for(decode, caches, spec(4, 1, dtype="int32"), inputs, donate_argnums=0)
    assert len(kernel_calls(compiled)) == 1
    assert compiled.memory_analysis().alias_size_in_bytes >= nbytes(caches)
    assert temporary_bytes(compiled) < nbytes(caches) / LAYERS / 20
    for array in jax.tree.leaves(caches):
        assert instructions_of_size(array.size, compiled) <= FREE
        assert array.size % LAYERS or not instructions_of_size(array.size // LAYERS, compiled)


@pytest.mark.parametrize(
    ("layout", "dtype", "loop"),
    [
        *((layout, "bfloat16", once) for layout in ["bhsd", "shbd", "ps(h2)d", "ps(2h)d", "psh2d", "hpsd", "p2hsd"]),
        *((layout, "bfloat16", loop) for layout in ["lbshd", "bl2shd"] for loop in (once, in_scan, in_while_loop)),
        ("lps(h2)d", "scaled", in_while_loop),
        ("hlpsd", "scaled", in_scan),
        ("lbhsd", "int8", in_scan),
    ],
)
@pytest.mark.parametrize("packing", ["concat", "grouped"])
def test_k_and_v(layout, dtype, loop, packing):
    def write(caches, positions, layer, qkv, weight):
        options = dict(num_heads=32, num_kv_heads=8, packing=packing, k_norm=RMSNorm(weight))
        options |= dict(k_scale=0.1, v_scale=0.1) if dtype == "int8" else {}
        q, *caches = jax_rope.apply_rope_and_cache(
            qkv, *caches, positions, **options, **places(layout, positions, layer)
        )
        return q, caches

    cache = cache_of(layout, dtype)
    caches = [cache, None if "2" in layout else cache]
    assert_in_place(write, loop, caches, spec(4, 1, 32, 128), spec(4, 1, 48 * 128), spec(128))


@pytest.mark.parametrize(
    ("layout", "dtype", "widths", "loop"),
    [
        ("psd", "bfloat16", [576], once),
        ("lbsd", "bfloat16", [512, 64], in_scan),
        ("lpsd", "scaled", [576], in_while_loop),
    ],
)
def test_latent(layout, dtype, widths, loop):
    def write(cache, positions, layer, q, latent, weight):
        options = dict(norm=RMSNorm(weight), **places(layout, positions, layer))
        return jax_rope.apply_rope_and_cache_latent(q, latent, cache, positions, Rope(64, span="back"), **options)

    caches, q = tuple(cache_of(layout, dtype, d) for d in widths), spec(4, 1, 20, 192)
    assert_in_place(write, loop, caches if len(caches) > 1 else caches[0], q, q, spec(4, 1, 576), spec(512))


def test_the_check_finds_a_layer_sliced_out_and_put_back():
    def write(caches, positions, layer, qkv):
        options = dict(cache_index=positions, num_heads=32, num_kv_heads=8)
        q, *written = jax_rope.apply_rope_and_cache(qkv, *(cache[layer] for cache in caches), positions, **options)
        return q, [cache.at[layer].set(new) for cache, new in zip(caches, written, strict=True)]

    with pytest.raises(AssertionError):
        assert_in_place(write, in_scan, [cache_of("lbshd")] * 2, spec(4, 1, 32, 128), spec(4, 1, 48 * 128))
