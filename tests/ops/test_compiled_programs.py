"""What the native ops cost, read from compiled programs: kernel calls, temporaries, residuals and copies.

The programs have a real model's shapes. They are compiled, never run.
"""

import jax
import jax.numpy as jnp
import pytest
from helpers import compile_for, instructions_of_size, kernel_calls, nbytes, shape_in, spec, temporary_bytes, with_vjp

from jax_rope import RMSNorm, Rope, apply_rope, apply_rope_and_cache, apply_rope_qkv, apply_rope_tables
from jax_rope.compat import apex, llmc


def qk(layout="bshd"):
    return tuple(spec(*shape_in(layout, 4, 4096, heads, 128)) for heads in (32, 8))


POSITIONS = spec(4, 4096, dtype="int32")
QKV = spec(4, 4096, 48 * 128)
WEIGHTS = (spec(128, dtype="float32"),) * 2
TABLES = (spec(4096, 128, dtype="float32"),) * 2
SPLIT = {"num_heads": 32, "num_kv_heads": 8}
MROPE = Rope.multimodal(128, (16, 24, 24))

# A function of (differentiated operands, other operands), then those two.
LINEAR = {
    "bshd": (apply_rope, qk(), POSITIONS),
    "bhsd": (lambda x, p: apply_rope(x, p, layout="bhsd"), qk("bhsd"), POSITIONS),
    "sbhd": (lambda x, p: apply_rope(x, p, layout="sbhd"), qk("sbhd"), POSITIONS),
    "partial": (lambda x, p: apply_rope(x, p, Rope(64, span="back", pairing="interleaved")), qk(), POSITIONS),
    "multimodal": (lambda x, p: apply_rope(x, p, MROPE), qk(), spec(3, 4, 4096, dtype="int32")),
    "tables": (
        lambda x, t: apply_rope_tables(x, *t[0], per="channel", positions=t[1]),
        qk(),
        (TABLES, POSITIONS),
    ),
    "qkv": (lambda x, p: apply_rope_qkv(x, p, **SPLIT), QKV, POSITIONS),
    "qkv, grouped": (lambda x, p: apply_rope_qkv(x, p, packing="grouped", **SPLIT), QKV, POSITIONS),
}
NORMED = {
    "norm": (lambda x, p: apply_rope(x[0], p, norm=tuple(map(RMSNorm, x[1]))), (qk(), WEIGHTS), POSITIONS),
    "qkv, norm": (
        lambda x, p: apply_rope_qkv(x[0], p, q_norm=RMSNorm(x[1][0]), k_norm=RMSNorm(x[1][1]), **SPLIT),
        (QKV, WEIGHTS),
        POSITIONS,
    ),
}
CALLS = LINEAR | NORMED


@pytest.mark.parametrize("name", CALLS)
def test_forward_is_one_kernel_and_no_temporary(name):
    function, x, rest = CALLS[name]
    compiled = compile_for(function, x, rest)
    assert len(kernel_calls(compiled)) == 1
    assert temporary_bytes(compiled) < nbytes(x) / 1000


@pytest.mark.parametrize("name", CALLS)
def test_backward_is_one_kernel_and_no_temporary_but_partial_sums(name):
    function, x, rest = CALLS[name]

    def backward(cotangent, x, rest):
        return with_vjp(lambda x: function(x, rest))(cotangent, x)[1]

    compiled = compile_for(backward, jax.eval_shape(function, x, rest), x, rest)
    assert len(kernel_calls(compiled)) == 1
    assert temporary_bytes(compiled) < nbytes(x) / (20 if name in NORMED else 1000)


@pytest.mark.parametrize("name", CALLS)
def test_backward_saves_no_activation_but_a_norms_input(name):
    function, x, rest = CALLS[name]
    residuals = jax.eval_shape(lambda x, rest: jax.vjp(lambda x: function(x, rest), x)[1], x, rest)
    allowed = nbytes(rest) + (nbytes(x) if name in NORMED else 0)
    assert nbytes(residuals) < allowed + nbytes(x) / 1000


@pytest.mark.parametrize("rows", [4096, 8192])
@pytest.mark.parametrize(
    ("port", "shape", "columns"),
    [
        (apex.fused_apply_rotary_pos_emb, (4096, 4, 32, 128), (1, 1, 128)),
        (
            lambda x, table: apex.fused_apply_rotary_pos_emb_2d(x, 64, 64, *[table[None]] * 4),
            (4, 4096, 32, 128),
            (1, 64),
        ),
        (llmc.rope_forward, (4, 4096, 32, 128), (128,)),
        (llmc.rope_backward, (4, 4096, 32, 128), (64, 2)),
    ],
)
def test_a_ports_table_is_read_as_it_is_stored(port, shape, columns, rows):
    x, table = spec(*shape), spec(rows, *columns, dtype="float32")
    compiled = compile_for(lambda g, x, table: with_vjp(lambda x: port(x, table))(g, x), x, x, table)
    assert len(kernel_calls(compiled)) == 2
    assert " fusion(" not in compiled.as_text()


def test_an_unused_array_is_not_rotated():
    compiled = compile_for(lambda x, p: apply_rope(x, p)[1], qk(), POSITIONS)
    assert len(kernel_calls(compiled)) == 1
    assert temporary_bytes(compiled) < nbytes(qk()) / 1000


def test_an_unused_result_calls_no_kernel():
    assert kernel_calls(compile_for(lambda x, p: (apply_rope(x, p), p)[1], qk(), POSITIONS)) == []


@pytest.mark.parametrize("name", ["bshd", "tables", "qkv, norm"])
def test_vmap_is_one_kernel_with_no_loop_and_no_broadcast(name):
    function, x, rest = CALLS[name]
    x = jax.tree.map(lambda leaf: spec(2, 3, *leaf.shape, dtype=leaf.dtype), x)
    compiled = compile_for(jax.vmap(jax.vmap(function, (0, None)), (0, None)), x, rest)
    assert len(kernel_calls(compiled)) == 1
    assert " while(" not in compiled.as_text()
    assert temporary_bytes(compiled) < nbytes(x) / 1000


def copies(array, compiled):
    """Whether the program copies an array of this size, however it was reshaped."""
    return "copy" in instructions_of_size(array.size, compiled)


def test_the_search_for_copies_finds_one():
    x = qk()[0]
    assert copies(x, compile_for(lambda x: x, x))


@pytest.mark.parametrize("name", ["rope", "tables"])
def test_in_place_reuses_donated_buffers(name):
    def function(x, tables):
        if name == "rope":
            return apply_rope(x, rope=Rope(64, span="back"), inplace=True)
        return apply_rope_tables(x, *tables, per="channel", inplace=True)

    compiled = compile_for(function, qk(), TABLES, donate_argnums=0)
    assert compiled.memory_analysis().alias_size_in_bytes >= nbytes(qk())
    assert temporary_bytes(compiled) < nbytes(qk()) / 1000
    assert not any(copies(x, compiled) for x in qk())


def once(step, state):
    return step(state)


def in_scan(step, state):
    return jax.lax.scan(lambda state, _: (step(state), None), state, length=7)[0]


def in_while_loop(step, state):
    return jax.lax.while_loop(lambda state: state[0][0, 0] < 100, step, state)


@pytest.mark.parametrize("loop", [once, in_scan, in_while_loop])
@pytest.mark.parametrize(
    ("cache", "where"),
    [(spec(4, 4096, 8, 128), "cache_index"), (spec(1024, 16, 8, 128, dtype="float8_e4m3fn"), "slots")],
    ids=["contiguous", "paged float8"],
)
def test_donated_caches_are_not_copied(cache, where, loop):
    def decode(caches, qkv, positions, weight):
        def step(state):
            positions, _, *caches = state
            options = {where: positions, "k_norm": RMSNorm(weight), **SPLIT}
            return positions + 1, *apply_rope_and_cache(qkv, *caches, positions, **options)

        return loop(step, (positions, jnp.zeros((4, 1, 32, 128), qkv.dtype), *caches))

    args = ((cache, cache), spec(4, 1, 48 * 128), spec(4, 1, dtype="int32"), WEIGHTS[0])
    compiled = compile_for(decode, *args, donate_argnums=0)
    assert len(kernel_calls(compiled)) == 1
    assert not copies(cache, compiled)
    assert compiled.memory_analysis().alias_size_in_bytes >= 2 * nbytes(cache)
    assert temporary_bytes(compiled) < nbytes(cache) / 20
