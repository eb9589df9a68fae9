"""`apply_rope_and_cache`, in every layout and layer: what is stored, where, and that nothing else changes."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import Norm, Scaled, Table, check_cache, named
from helpers import DTYPES, assert_all_close, assert_close, assert_refused, assert_same_bits, normal, run
from sampling import cache_case, seeds

import jax_rope
from jax_rope import RMSNorm, apply_rope_and_cache

LOWEST, HIGHEST = -(2**31), 2**31 - 1
FLOAT8 = "float8_e4m3fn"

# Two sequences of five tokens. A contiguous cache has 8 rows, a paged one 16 slots.
PLACES = {
    "first row": dict(cache_index=2),
    "first row by sequence": dict(cache_index=np.int32([3, 0])),
    "every row": dict(cache_index=np.int32([[6, 7, 0, 1, 2], [4, 3, 2, 1, 0]])),
    "every row, B equal to S": dict(b=2, s=2, cache_index=np.int32([[4, 1], [0, 3]])),
    "rows past the end": dict(cache_index=np.int32([6, 8])),
    "negative first row": dict(cache_index=-1),
    "negative first row by sequence": dict(cache_index=np.int32([-2, 1])),
    "first rows at int32's ends": dict(cache_index=np.int32([HIGHEST, LOWEST])),
    "some rows outside": dict(cache_index=np.int32([[-1, 8, 0, HIGHEST, 7], [LOWEST, -8, 9, 1, -1]])),
    "uint8 first row does not wrap": dict(cache_index=np.uint8([254, 1])),
    "slots": dict(),
    "some slots outside": dict(slots=np.int32([[-1, 16, 0, HIGHEST, 15], [LOWEST, -16, 17, 6, -1]])),
    "uint32 slots": dict(slots=np.uint32([[2**32 - 1, 2**31, 0, 1, 15], [2**31 + 2, 3, 4, 5, 6]])),
    "pages of one": dict(pages=(11, 1)),
    "no batch, first row": dict(layout="shd", cache_index=1, flat=True),
    "no batch, slots": dict(layout="shd"),
}

CASES = {
    "flat, grouped, normed": dict(flat=True, packing="grouped", norm=Norm(), cache_index=1),
    "separate": dict(packing=None),
    "separate, normed": dict(packing=None, norm=(None, Norm()), cache_index=np.int32([0, 3])),
    "separate, v of another width": dict(packing=None, d=(24, 24, 16), dim=8, span="back"),
    "axes, scale, offset": dict(axes=(0, 1, 2, 2) * 2, scale=1.5, offset=np.int32([4, 9])),
    "default positions": dict(positions=None, offset=3, cache_index=1),
    "inv_freq": dict(inv_freq=normal((8,)), pairing="interleaved"),
    "identity": dict(identity=True, d=7),
    "one decoded token": dict(s=1, cache_index=np.int32([3, 1])),
    "narrower cache": dict(cache_dtype="bfloat16"),
    "wider cache": dict(dtype="bfloat16", cache_dtype="float32"),
    "a dtype for each cache": dict(dtype="bfloat16", cache_dtype=("float16", "bfloat16")),
    "float8, no scales": dict(cache_dtype=FLOAT8),
    "float8, scalar scales": dict(cache_dtype=FLOAT8, dtype="bfloat16", k_scale=0.03, v_scale=0.7, norm=Norm()),
    "float8, scales by head": dict(
        cache_dtype=FLOAT8, k_scale=np.float32([0.01, 3]), v_scale=np.float32([50, 0.1]), packing="grouped"
    ),
    "float8 saturates": dict(cache_dtype=FLOAT8, k_scale=1e-3, v_scale=2e-3, cache_index=0),
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(implementation, dtype):
    check_cache(implementation, d=32, dtype=dtype)


@pytest.mark.parametrize(**named(PLACES))
def test_where_tokens_are_stored(implementation, case):
    check_cache(implementation, **case)


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_cache(implementation, **case)


def store(implementation, qkv, k_cache, v_cache, **options):
    return apply_rope_and_cache(qkv, k_cache, v_cache, None, num_heads=1, implementation=implementation, **options)


def test_float8_rounds_every_value_to_nearest_even(implementation):
    v = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, -1, 1, 32)
    cache = np.zeros(v.shape, jnp.dtype(FLOAT8))
    qkv = np.concatenate([np.zeros_like(v), np.zeros_like(v), v], axis=2)
    _, _, stored = run(implementation, lambda *args: store(implementation, *args, cache_index=0), qkv, cache, cache)
    with np.errstate(invalid="ignore"):
        expected = np.clip(oracle.f64(v), -448, 448).astype(cache.dtype)
    np.testing.assert_array_equal(oracle.f64(stored), oracle.f64(expected))


def test_int64_slots_beyond_int32_write_nothing(implementation, x64):
    qkv, cache = normal((1, 3, 3, 8)), np.zeros((2, 2, 1, 8), np.float32)
    slots = np.int64([[2**32 + 1, 2, -(2**32)]])
    _, _, v_cache = run(
        implementation,
        lambda qkv, cache, s: store(implementation, qkv, cache, cache, slots=s, offset=0),
        qkv,
        cache,
        slots,
    )
    assert_close(v_cache, oracle.write_cache(cache, qkv[:, :, 2:], slots=slots))


def test_one_array_as_both_caches_is_left_unchanged(implementation):
    qkv, before = normal((2, 3, 3, 8)), normal((2, 4, 1, 8))
    cache = jnp.asarray(before.copy())
    q, k, v = oracle.split_qkv(qkv, 1, 1)
    written = [oracle.write_cache(before, values, cache_index=1) for values in (oracle.rotate(k), v)]
    assert_all_close(store(implementation, qkv, cache, cache, cache_index=1, offset=0), (oracle.rotate(q), *written))
    assert_same_bits(cache, before)


def test_decoding_token_by_token_equals_one_prefill(implementation):
    qkv, empty = normal((2, 6, 3, 16)), np.zeros((2, 6, 1, 16), np.float32)

    def decode(tokens, cache):
        def step(carry, token):
            index, *caches = carry
            q, *caches = store(implementation, token[:, None], *caches, cache_index=index, offset=index)
            return (index + 1, *caches), q[:, 0]

        (_, *caches), qs = jax.lax.scan(step, (0, cache, cache), tokens.swapaxes(0, 1))
        return qs.swapaxes(0, 1), *caches

    q, k, v = oracle.split_qkv(qkv, 1, 1)
    assert_all_close(run(implementation, decode, qkv, empty), (oracle.rotate(q), oracle.rotate(k), v))


ROWS = dict(cache_index=np.int32([3, 0]))
# Two sequences of five tokens. A contiguous cache has 8 rows, a paged one 16 slots, a stacked one 3 layers.
ROWS_OUTSIDE = dict(cache_index=np.int32([[-1, 8, 0, HIGHEST, 7], [LOWEST, -8, 9, 1, -1]]))
SLOTS_OUTSIDE = dict(slots=np.int32([[-1, 16, 0, HIGHEST, 15], [LOWEST, -16, 17, 6, -1]]))

LAYOUTS = {
    "bshd": ROWS,
    "bhsd": dict(cache_index=np.int32([6, -1])),
    "shbd": ROWS_OUTSIDE,
    "lbshd": dict(ROWS_OUTSIDE, layer=1),
    "bl2shd": dict(cache_index=5, layer=2),
    "ps(h2)d": SLOTS_OUTSIDE,
    "ps(2h)d": dict(packing="grouped"),
    "psh2d": dict(),
    "hpsd": SLOTS_OUTSIDE,
    "p2hsd": dict(packing=None),
    "shd": SLOTS_OUTSIDE,
    "(h2)slpd": dict(layer=0, packing="grouped"),
    "hsd": dict(layout="shd", cache_index=2),
    "2lsbhd": dict(ROWS, layer=1, layout="bhsd"),
}


@pytest.mark.parametrize("cache_layout", LAYOUTS)
def test_layouts(implementation, cache_layout):
    check_cache(implementation, cache_layout=cache_layout, **LAYOUTS[cache_layout])


STACKED = dict(cache_layout="lbshd", **ROWS)
LAYOUT_CASES = {
    "every size alike": dict(b=3, s=3, heads=(3, 3), cache_layout="hlbsd", cache_index=np.int32([0, 1, 3]), layer=1),
    "the layer after the last": dict(STACKED, layer=np.int32(3)),
    "layer -1 is not the last": dict(STACKED, layer=np.int32(-1), cache_dtype=Scaled()),
    "a layer whose offset wraps": dict(STACKED, layer=np.int32(2**30)),
    "the lowest layer": dict(cache_layout="pl2shd", layer=np.int32(LOWEST)),
    "a uint32 layer beyond int32": dict(STACKED, layer=np.uint32(2**32 - 1)),
    "an int64 layer beyond int32": dict(STACKED, layer=np.int64(2**32 + 1), dtype="float64"),
    "a uint8 layer": dict(STACKED, layer=np.uint8(2)),
    "v of its own width": dict(cache_layout="hpsd", packing=None, d=(16, 16, 8)),
    "norms of every kind": dict(
        cache_layout="psh2d",
        norm=(Norm(over="all_heads", shape="(hd)"), Norm(centered=True, bias="float32", after_rope=True, shape="hd")),
        v_norm=Norm(None),
    ),
    "gate, multiplier, tables": dict(cache_layout="ps(h2)d", gate=True, q_multiplier="batched", table=Table()),
    "stacked qkv": dict(stacked=True, heads=(2, 2)),
    "flat separate qkv": dict(packing=None, flat=True, **ROWS),
    "no tokens": dict(cache_layout="lp2shd", layer=1, s=0, cache_dtype=Scaled()),
}


@pytest.mark.parametrize(**named(LAYOUT_CASES))
def test_options_of_layouts(implementation, case):
    check_cache(implementation, **case)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_of_layouts(implementation, dtype):
    check_cache(implementation, dtype=dtype, cache_layout="lps(h2)d", layer=1, norm=Norm(dtype))


@pytest.mark.parametrize(**seeds(native=40, xla=12))
def test_random_combinations(implementation, seed):
    check_cache(implementation, **cache_case(seed))


def test_a_concrete_layer_outside_jit_leaves_the_callers_cache_alone(implementation):
    qkv, before = normal((2, 3, 3, 8)), normal((2, 2, 2, 3, 1, 8))
    cache = jnp.asarray(before.copy())
    options = dict(cache_layout="l2bshd", cache_index=0, layer=1, num_heads=1, implementation=implementation)
    _, after, none = apply_rope_and_cache(qkv, cache, None, None, **options)
    _, k, v = oracle.split_qkv(qkv, 1, 1)
    assert none is None
    assert_close(after, [before[0], [oracle.rotate(k), v]])
    assert_same_bits(cache, before)


def test_a_scan_over_layers_fills_each(implementation):
    qkvs, weights, empty = normal((3, 2, 4, 3, 16)), normal((3, 16)), np.zeros((3, 2, 4, 1, 16), np.float32)

    def model(qkvs, weights, cache):
        def block(caches, inputs):
            layer, qkv, weight = inputs
            options = dict(cache_layout="lbshd", cache_index=0, layer=layer, num_heads=1, k_norm=RMSNorm(weight))
            return apply_rope_and_cache(qkv, *caches, None, implementation=implementation, **options)[1:], None

        return jax.lax.scan(block, (cache, cache), (jnp.arange(3), qkvs, weights))[0]

    _, ks, vs = oracle.split_qkv(qkvs, 1, 1)
    keys = np.stack([oracle.rotate(oracle.rms_norm(k, weight)) for k, weight in zip(ks, weights, strict=True)])
    assert_all_close(run(implementation, model, qkvs, weights, empty), (keys, vs))


@pytest.mark.parametrize("mapped", ["qkv", "cache", "slots", "layer", "qkv cache slots layer"])
def test_vmap_equals_a_loop(implementation, mapped):
    """The cache is mapped along an inner axis, and its scales along another."""
    values = np.random.default_rng(0).integers(-127, 128, (2, 3, 3, 4, 4, 16)).astype(np.int8)
    operands = {
        "qkv": (normal((3, 1, 2, 8, 16)), 0),
        "cache": (jax_rope.Quantized(values, normal((3, 2, 3, 4, 4))), jax_rope.Quantized(1, 0)),
        "slots": (np.int32([[[0, 5]], [[11, -1]], [[7, 2]]]), 0),
        "layer": (np.int32([1, 0, 2]), 0),
    }

    def element(name, i):
        return jax.tree.map(lambda x, axis: np.take(x, i, axis), *operands[name])

    def op(qkv, cache, slots, layer):
        options = dict(cache_layout="lps(h2)d", slots=slots, layer=layer, num_heads=4, num_kv_heads=2)
        return apply_rope_and_cache(qkv, cache, None, None, offset=0, implementation=implementation, **options)

    args = [operands[name][0] if name in mapped else element(name, 0) for name in operands]
    in_axes = [operands[name][1] if name in mapped else None for name in operands]
    found = run(implementation, jax.vmap(op, in_axes), *args)
    for i in range(3):
        expected = jax.jit(op)(*(element(name, i if name in mapped else 0) for name in operands))
        assert_all_close(jax.tree.map(lambda x, i=i: x[i], found), expected)


@pytest.mark.gpu
@pytest.mark.huge
def test_stacked_caches_of_more_than_2_to_the_31_elements():
    """One test for every kind, so that parallel runs hold these gigabytes in one process only."""
    qkv, slots = normal((1, 3, 48, 128), "bfloat16"), np.int32([[0, 2**15, 2**16 - 1]])
    _, k, v = oracle.split_qkv(qkv, 32, 8)
    expected = np.stack([oracle.rotate(k), oracle.f64(v)], axis=3)[0].reshape(3, 16, 128)

    def write(cache, layer):
        options = dict(cache_layout="ls(h2)d", slots=slots, layer=layer, num_heads=32, num_kv_heads=8)
        return apply_rope_and_cache(qkv, cache, None, None, offset=0, implementation="native", **options)[1]

    @jax.jit
    def rows_in_use(cache):
        return jnp.any(cache != 0, axis=(2, 3)).sum(axis=1)

    write = jax.jit(write, donate_argnums=0)
    cache = write(jnp.zeros((17, 2**16, 16, 128), jnp.bfloat16), 16)
    assert rows_in_use(cache).tolist() == [0] * 16 + [3]
    assert_close(np.asarray(cache[16])[slots[0]], expected, "bfloat16")
    del cache

    shape = (33, 2**16, 16, 128)  # Past 2^32 too.
    values, scales = write(jax_rope.Quantized(jnp.zeros(shape, jnp.int8), jnp.zeros(shape[:-1], jnp.float32)), 32)
    assert rows_in_use(values).tolist() == rows_in_use(scales[..., None]).tolist() == [0] * 32 + [3]
    assert_close(np.asarray(values[32])[slots[0]], expected / np.asarray(scales[32])[slots[0], :, None], "int8")


def test_caches_that_scan_slices_and_stacks_keep_their_other_rows(implementation):
    """On a GPU, XLA fuses the kernel with those slices, and its result is then not its operand's memory."""
    qkv, caches = normal((3, 2, 1, 256)), [normal((3, 2, 8, 2, 32), seed=seed) for seed in (1, 2)]

    def layer(qkv, k_cache, v_cache):
        options = dict(num_heads=4, num_kv_heads=2, cache_index=5, offset=5, implementation=implementation)
        return apply_rope_and_cache(qkv, k_cache, v_cache, None, **options)

    scanned = run(implementation, lambda *arrays: jax.lax.map(lambda each: layer(*each), arrays), qkv, *caches)
    assert_all_close(scanned, run(implementation, jax.vmap(layer), qkv, *caches))
    for new, old in zip(scanned[1:], caches, strict=True):
        assert_same_bits(np.delete(new, 5, 2), np.delete(old, 5, 2))


X = normal((1, 2, 3, 8))


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "traced"])
def test_a_ref_as_a_cache_is_told_to_pass_its_value(wrap):
    def step(cache):
        return apply_rope_and_cache((X, X, X), cache, X, None, cache_index=0)

    assert_refused(lambda: wrap(step)(jax.new_ref(jnp.asarray(X))), "k_cache", "Ref", r"\w+\[\.\.\.\]")
