"""A `seq_len` for each sequence gives each its own frequencies."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from gpu_plans import launches
from helpers import assert_all_close, assert_close, assert_refused, normal, run, spec, with_vjp

from jax_rope import (
    RMSNorm,
    Rope,
    apply_rope,
    apply_rope_and_cache,
    apply_rope_and_cache_latent,
    apply_rope_qkv,
    project_qkv,
    with_rope,
)
from jax_rope.scaling import Dynamic, LongRope

LONG = Rope(8, scaling=LongRope([1, 1.5, 2, 3], [2, 3, 4, 5], 6, factor=8))
DYNAMIC = Rope(8, scaling=Dynamic(2, 6))
# As many heads as sequences, so that taking one for the other would raise no error.
X, LENGTHS = normal((3, 5, 3, 8)), np.int32([5, 40, 7])


def each_alone(x, rope=LONG, lengths=LENGTHS, **options):
    rows = (
        oracle.rotate(row[None], inv_freq=rope.inv_freq(length), scale=rope.attention_factor, **options)
        for row, length in zip(x, lengths, strict=True)
    )
    return np.concatenate(list(rows))


@pytest.mark.parametrize("rope", [LONG, DYNAMIC], ids=["long", "dynamic"])
def test_it_reaches_every_op(rope, implementation):
    qkv, heads = normal((3, 5, 9, 8)), {"num_heads": 3, "num_kv_heads": 3}
    cache, identity = np.zeros_like(X), np.eye(72, dtype=np.float32)

    def keys(qkv, seq_len):
        options, k = {"seq_len": seq_len, "implementation": implementation}, qkv[:, :, 3:6]
        latent = k.reshape(3, 5, 24)
        with jax.default_matmul_precision("highest"):
            projected = project_qkv(qkv.reshape(3, 5, 72), identity, None, rope, **heads, **options)
        return (
            apply_rope(k, None, rope, **options),
            apply_rope(k.transpose(1, 0, 2, 3), None, rope, layout="sbhd", **options).transpose(1, 0, 2, 3),
            apply_rope_qkv(qkv, None, rope, **heads, **options)[1],
            apply_rope_and_cache(qkv, cache, cache, None, rope, cache_index=0, **heads, **options)[1],
            apply_rope_and_cache_latent(k, latent, latent, None, rope, cache_index=0, **options)[0],
            projected[1],
            with_rope(lambda q, k: k, rope, **options)(k, k),
        )

    for found in run(implementation, keys, qkv, LENGTHS, kernels=5):  # XLA merges calls that are the same.
        assert_close(found, each_alone(qkv[:, :, 3:6], rope))


@pytest.mark.parametrize("convert", [list, np.float32, jnp.asarray])
def test_concrete_lengths_give_the_frequencies_of_scalars(convert, implementation):
    """This far out, the last bit of a frequency would show."""
    lengths, offset = [10**6 + 5, 10**7, 2 * 10**6], 10**6
    found = apply_rope(X, None, DYNAMIC, offset=offset, seq_len=convert(lengths), implementation=implementation)
    assert_close(found, each_alone(X, DYNAMIC, lengths, offset=offset))


def test_it_differentiates_and_maps(implementation):
    def both(x, lengths):
        return with_vjp(lambda x: apply_rope(x, None, LONG, seq_len=lengths, implementation=implementation))(x, x)

    stacked = np.int32([[5, 40, 7], [9, 6, 5]])
    expected = [[each_alone(X, lengths=each, transpose=back) for each in stacked] for back in (False, True)]
    found = run(implementation, jax.vmap(both, (None, 0)), X, stacked, kernels=2)
    assert_all_close(found, tuple(map(np.stack, expected)))


def test_tables_and_several_batch_dimensions():
    cos, _ = LONG.cos_sin(np.arange(5)[None], LENGTHS)
    assert_close(cos, [oracle.cos_sin(np.arange(5)[:, None], LONG.inv_freq(length))[0] for length in LENGTHS])
    found = with_rope(lambda q, k: k, LONG, seq_len=LENGTHS[:, None])(X[:, None], X[:, None])
    assert_close(found[:, 0], each_alone(X))


def test_each_length_is_checked_against_its_own_positions():
    positions = np.int32([[0], [30], [2]]) + np.arange(5, dtype=np.int32)
    expected = apply_rope(X, positions, LONG, seq_len=LENGTHS)
    assert_close(apply_rope(X, None, LONG, offset=positions[:, 0], seq_len=LENGTHS), expected)
    short, words = np.int32([5, 40, 6]), ("seq_len is 6 for sequence 2", "reach 6")
    assert_refused(lambda: apply_rope(X, positions, LONG, seq_len=short), *words)
    assert_refused(lambda: apply_rope(X, None, LONG, offset=positions[:, 0], seq_len=short), *words)
    assert_refused(lambda: LONG.cos_sin(positions, short), *words)
    assert_refused(jax.jit(lambda: with_rope(lambda q, k: k, LONG, positions=positions, seq_len=short)(X, X)), *words)
    assert_refused(lambda: apply_rope(X, None, LONG, seq_len=[5, 4, 5]), "seq_len is 4 for sequence 1")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: apply_rope(X, None, LONG, seq_len=[9, 9]), r"shape \(3,\)"),
        (lambda: apply_rope(X[0], None, LONG, layout="shd", seq_len=LENGTHS), "no batch"),
        (lambda: apply_rope(X, None, LONG, seq_len=LENGTHS[:, None]), r"scalar or \[B\]"),
        (lambda: apply_rope(X, None, LONG, seq_len=[9, -1, 9]), "at least 0"),
        (lambda: apply_rope(X, None, LONG, seq_len=[9, np.nan, 9]), "finite"),
        (lambda: apply_rope(X, None, LONG, seq_len=LENGTHS > 0), "bool"),
        (lambda: LONG.inv_freq(LENGTHS), "to the op"),
        (lambda: LONG.cos_sin(np.arange(3), LENGTHS), r"\[3 or 1, S\]"),
        (lambda: with_rope(lambda q, k: k, LONG, seq_len=LENGTHS)(X[:, None], X[:, None]), r"\(3, 1\)"),
    ],
)
def test_bad_lengths_are_refused(call, words):
    assert_refused(call, "seq_len", words)


@pytest.mark.parametrize("tokens", [1, 512])
def test_a_cache_write_is_still_one_tiled_launch(tokens):
    @jax.jit
    def step(qkv, cache, index, weight):
        rope, norm = Rope(128, scaling=Dynamic(2, 4096)), RMSNorm(weight)
        options = {"num_heads": 32, "num_kv_heads": 8, "q_norm": norm, "k_norm": norm, "implementation": "native"}
        return apply_rope_and_cache(
            qkv, cache, cache, None, rope, offset=index, cache_index=index, seq_len=index + tokens, **options
        )

    types = spec(8, tokens, 48, 128), spec(8, 8192, 8, 128), spec(8, dtype="int32"), spec(128)
    assert [launch["kernel"] for launch in launches(lambda: step.lower(*types))] == [1]
