"""`apply_rope_tables`, and `Tables` in place of a `Rope` in every op, on random tables with no two entries related."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import Norm, Table, check_cache, check_qkv, check_rope, check_tables, named
from helpers import (
    PAIRINGS,
    assert_all_close,
    assert_close,
    assert_same_bits,
    integers,
    normal,
    run,
    spec,
    with_vjp,
)

import jax_rope
from jax_rope import (
    RMSNorm,
    Rope,
    apply_rope,
    apply_rope_qkv,
    apply_rope_tables,
)
from jax_rope._ops.rotation.lookup import sum_by_row
from jax_rope.compat import apex

CASES = {
    "default positions, spare rows": dict(per="pair", positions=None),
    "shared positions": dict(per="channel", positions="shared", layout="bhsd"),
    "one row of positions": dict(per="pair", positions="one row", layout="sbhd"),
    "uint8 positions": dict(per="pair", rows=256, positions=np.uint8([0, 127, 128, 200, 255])),
    "tables by token": dict(per="channel", rows=(2, 5), layout="bhsd"),
    "tables by token, one row": dict(per="pair", rows=(1, 5), layout="sbhd"),
    "front span, scale": dict(per="channel", dim=8, span="front", scale=0.5),
    "back span, different widths": dict(per="pair", d=(24, 7), dim=6, span="back"),
    "blocks": dict(per="channel", blocks=2),
    "blocks, per pair": dict(per="pair", dim=12, span="front", blocks=3),
    "axes at positions": dict(per="pair", axes=(0, 1, 2, 0, 1, 2, 0, 0), pairing="interleaved"),
    "axes, default positions": dict(per="pair", axes=(0, 1) * 4, positions=None),
    "axes that split pairs": dict(per="channel", axes=(0,) * 4 + (1,) * 6 + (2,) * 6, b=3, rows=(3, 5)),
    "axes, no batch": dict(per="channel", axes=(0, 1, 1, 0) * 4, layout="shd"),
    "more axes than a Rope may have": dict(per="pair", axes=(0, 1024) * 4),
    "in place, partial": dict(per="channel", inplace=True, dim=8, span="back"),
    "bfloat16": dict(per="channel", dtype="bfloat16", table_dtype="bfloat16"),
    "float16 x, bfloat16 tables": dict(per="pair", dtype="float16", table_dtype="bfloat16"),
    "float16 tables, scale": dict(per="pair", table_dtype="float16", scale=1.1),
    "float64": dict(per="channel", dtype="float64", table_dtype="float64", scale=1.1),
    "float64 x, float32 tables": dict(per="pair", dtype="float64"),
    "float64 tables, bfloat16 x": dict(per="pair", dtype="bfloat16", table_dtype="float64"),
}


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("per", ["pair", "channel"])
def test_forms_and_pairings(implementation, per, pairing):
    check_tables(implementation, per=per, pairing=pairing, d=32, dtype="bfloat16")


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_tables(implementation, **case)


def tokens(values, b=1, s=1, dtype="float32"):
    """[B,S,1,D], with the same values in every token."""
    return np.tile(np.array(values, jnp.dtype(dtype)), (b, s, 1, 1))


@pytest.mark.parametrize(
    "options",
    [dict(per="pair", d=16), dict(per="channel", d=9, dim=6, span="back", dtype="bfloat16", inplace=True)],
    ids=["pair", "channel"],
)
def test_positions_past_the_table_give_nan_in_the_span(implementation, options):
    check_tables(implementation, s=4, rows=4, positions=np.int32([3, 4, -1, 2**31 - 1]), **options)


def test_one_axis_past_the_table_gives_nan_in_the_whole_span(implementation):
    positions = np.int32([[[3, 4, 0]], [[3, 0, -1]]])
    check_tables(implementation, per="pair", s=3, rows=4, axes=(0, 1) * 4, positions=positions)


def test_wide_positions_do_not_wrap_into_the_table(implementation):
    wide = np.int64([3, 2**32 + 1, -(2**32), 2**63 - 1])
    check_tables(implementation, per="pair", s=4, rows=4, positions=wide, table_dtype="float64")
    check_tables(implementation, per="pair", s=2, rows=4, positions=np.uint32([3, 2**32 - 1]))


def test_unequal_table_halves(implementation):
    def program(x, cos, sin):
        op = partial(apply_rope_tables, cos=cos, sin=sin, per="channel", implementation=implementation)
        return with_vjp(op)(jnp.ones_like(x), x)

    cos, sin = np.float32([[1, 2, 3, 4]]), np.float32([[5, 6, 7, 8]])
    y, (dx,) = run(implementation, program, tokens([1, 2, 3, 4]), cos, sin, kernels=2)
    assert (y.ravel().tolist(), dx.ravel().tolist()) == ([-14, -20, 16, 32], [8, 10, -2, -2])


ALIKE = dict(heads=(3, 3))
AS_ROPE = {
    "rows": dict(table=Table()),
    "rows, default positions, offset": dict(table=Table("channel"), positions=None, offset=np.int32([0, 6])),
    "rows, axes, normed": dict(table=Table(), axes=(0, 1, 2, 2) * 2, norm=Norm(), learned=True),
    "by token, scaled, partial": dict(table=Table("channel", "bs"), scale=0.5, dim=8, span="back", learned=True),
    "by token, norm after": dict(table=Table("channel", "1s"), norm=Norm(after_rope=True), learned=True),
    "by head": dict(ALIKE, table=Table("channel", "bsh"), pairing="interleaved", learned=True),
    "by head, heads first, H equal to S": dict(ALIKE, s=3, table=Table("pair", "1sh"), layout="bhsd", learned=True),
    "by head, norm over all heads": dict(ALIKE, table=Table("channel", "bsh"), norm=Norm(over="all_heads")),
    "one for all heads, 16 bits": dict(table=Table("pair", "bs1", "bfloat16"), dtype="bfloat16", learned=True),
}


@pytest.mark.parametrize(**named(AS_ROPE))
def test_apply_rope(implementation, case):
    check_rope(implementation, **case)


@pytest.mark.parametrize(
    "case",
    [
        dict(table=Table("channel", "1s"), norm=Norm(), flat=True, learned=True),
        dict(table=Table("pair", "bsh"), **ALIKE, packing="grouped", learned=True),
        dict(table=Table("channel", "1sh"), **ALIKE, gate=True, layout="sbhd"),
    ],
    ids=["by token", "by head, grouped", "by head, gated"],
)
def test_apply_rope_qkv(implementation, case):
    check_qkv(implementation, **case)


def test_apply_rope_and_cache(implementation):
    check_cache(implementation, table=Table(), offset=2, norm=Norm(), cache_index=1)


@pytest.mark.parametrize(
    "case",
    [dict(rows=(2, 5, 3), **ALIKE), dict(rows=(1, 5, 3), **ALIKE, layout="sbhd"), dict(rows=(2, 5, 1), layout="bhsd")],
    ids=["by head", "by head, one batch", "one for all heads"],
)
def test_apply_rope_tables_with_a_head_axis(implementation, case):
    check_tables(implementation, per="channel", **case)


def test_a_ropes_own_tables_stand_for_it(implementation):
    x, rope = normal((2, 5, 3, 16)), Rope(16, pairing="interleaved")
    tables = jax_rope.Tables(*rope.cos_sin(np.arange(9)), per="pair", pairing="interleaved")
    y = run(implementation, lambda x, t: apply_rope(x, None, t, offset=4, implementation=implementation), x, tables)
    assert_close(y, oracle.rotate(x, pairing="interleaved", offset=4))


def test_it_gives_the_bits_of_apply_rope_tables(implementation):
    x, cos, sin = normal((2, 5, 3, 16), "bfloat16"), normal((7, 8)), normal((7, 8), seed=1)
    fields, chosen = dict(per="channel", span="front", blocks=2), dict(implementation=implementation)
    y = apply_rope(x, None, jax_rope.Tables(cos, sin, **fields), **chosen)
    assert_same_bits(y, apply_rope_tables(x, cos, sin, **fields, **chosen))


def test_an_offset_past_the_table_gives_nan_in_the_span_alone(implementation):
    qkv, cos, sin = normal((2, 3, 3, 16)), normal((4, 4)), normal((4, 4), seed=1)
    offset, fields = np.int32([2, -1]), dict(per="pair", span="front")

    def op(qkv, tables, offset):
        options = dict(num_heads=1, q_norm=RMSNorm(), offset=offset, implementation=implementation)
        return apply_rope_qkv(qkv, None, tables, **options)

    q, k, v = oracle.split_qkv(qkv, 1, 1)
    turned = [oracle.rotate_tables(x, cos, sin, offset=offset, **fields) for x in (oracle.rms_norm(q), k)]
    assert np.isnan(turned[0]).sum() == 2 * 8
    assert_all_close(run(implementation, op, qkv, jax_rope.Tables(cos, sin, **fields), offset), (*turned, v))


def test_its_leaves_are_cos_and_sin():
    tables = jax_rope.Tables(normal((2, 5, 4)), normal((2, 5, 4), seed=1), per="pair", axes=[0, 1, 1, 0])
    assert_same_bits(jax.tree.leaves(tables), [tables.cos, tables.sin])
    shapes = jax.tree.map(np.ndim, tables)
    assert (shapes.cos, shapes.sin, shapes.per, tuple(shapes.axes)) == (3, 3, "pair", (0, 1, 1, 0))


GRADIENTS = {
    "repeated and unread rows": ((6, 2), dict(per="pair", positions=np.int32([[0, 4, 4], [4, 1, 0]]))),
    "by channel": ((4, 4), dict(per="channel", scale=1.5)),
    "by token, shared by the batch": ((1, 3, 4), dict(per="channel", pairing="interleaved")),
    "partial": ((2, 3, 1), dict(per="pair", span="back")),
    "axes": ((2, 3, 4), dict(per="channel", axes=(0, 1, 1, 1), positions=integers((2, 2, 3), 0, 3))),
}


@pytest.mark.parametrize(**named(GRADIENTS))
def test_tables_get_gradients(implementation, case):
    shape, options = case
    x, cotangent = normal((2, 3, 3, 4)), normal((2, 3, 3, 4), seed=1)
    cos, sin = normal(shape, seed=2), normal(shape, seed=3)

    def op(cos, sin):
        return apply_rope_tables((x[:, :, :2], x[:, :, 2:]), cos, sin, implementation=implementation, **options)

    def loss(cos, sin):
        return np.sum(oracle.rotate_tables(x, cos, sin, **options) * cotangent)

    _, (dcos, dsin) = run(implementation, with_vjp(op), (cotangent[:, :, :2], cotangent[:, :, 2:]), cos, sin)
    assert_close(dcos, oracle.numeric_gradient(lambda cos: loss(cos, sin), cos), "float32")
    assert_close(dsin, oracle.numeric_gradient(lambda sin: loss(cos, sin), sin), "float32")


def test_16_bit_tables_get_gradients_summed_in_float32(implementation):
    x = np.ones((1, 1000, 3, 2), np.float32)
    table = normal((1, 1), "bfloat16")

    def program(x, table, positions):
        def op(cos):
            return apply_rope_tables(x, cos, table, per="pair", positions=positions, implementation=implementation)

        return with_vjp(op)(x, table)

    _, (dcos,) = run(implementation, program, x, table, np.zeros(1000, np.int32))
    assert_close(dcos, [[6000]], "bfloat16")


BY_AXIS = {"per": "pair", "axes": (0,) * 8 + (1,) * 16 + (2,) * 16}


def shared_by_q_and_k(x, table, **options):
    return apply_rope_tables((x[:, :, :2], x[:, :, 2:]), table, 0 * table, per="channel", **options)


def shared_in_a_projection(x, table, **options):
    tables = jax_rope.Tables(table, 0 * table, per="channel")
    return jax_rope.apply_rope_qkv((x[:, :, :2], x[:, :, 2:], x[:, :, 2:]), None, tables, **options)


def shared_by_joined_inputs(x, table, **options):
    first, second = ((part, 0 * part, part) for part in (x[:, :, :2], x[:, :, 2:].repeat(2, axis=2) / 2))
    tables = jax_rope.Tables(table, 0 * table, per="channel")
    return jax_rope.apply_rope_joint([first, second], np.int32([0, 0]), tables, **options)


def shared_by_tokens(x, table, **options):
    x = x.swapaxes(1, 2)
    return apply_rope_tables(x, table, 0 * table, per="channel", positions=np.int32([0, 0, 0]), **options)


def shared_under_vmap(x, table, **options):
    return jax.vmap(lambda x: apply_rope_tables(x, table, 0 * table, per="channel", layout="bsd", **options), 2)(x)


@pytest.mark.parametrize(("dtype", "large"), [("bfloat16", 256), ("float16", 2048)])
@pytest.mark.parametrize(
    "op", [shared_by_q_and_k, shared_in_a_projection, shared_by_joined_inputs, shared_by_tokens, shared_under_vmap]
)
def test_a_16_bit_tables_gradient_is_summed_and_then_rounded(implementation, op, dtype, large):
    """`large + 1` rounds to `large`, so a rounded partial sum leaves 0."""
    x = np.broadcast_to(np.float32([large, 1, -large])[:, None], (1, 1, 3, 8)).astype(jnp.dtype(dtype))

    def gradient(x, table):
        results, pullback = jax.vjp(lambda table: op(x, table, implementation=implementation), table)
        return results, pullback(jax.tree.map(jnp.ones_like, results))[0]

    assert_close(run(implementation, gradient, x, np.ones((1, 8), x.dtype))[1], np.ones((1, 8)), dtype)


def test_so_is_that_of_a_table_that_a_row_of_patches_shares(implementation):
    """The first patch's two heads contribute 257, and the second's -256."""
    x = np.broadcast_to(np.float32([[256, 1], [-256, 0]])[..., None], (1, 2, 2, 8)).astype(jnp.bfloat16)
    table = np.ones((1, 2, 1, 4), x.dtype)

    def op(cos_h):
        return apex.fused_apply_rotary_pos_emb_2d(x, 1, 2, cos_h, table, table, table, implementation=implementation)

    _, (gradient,) = run(implementation, with_vjp(op), np.ones_like(x), table[:, :1])
    assert_close(gradient, np.ones((1, 1, 1, 4)), "bfloat16")


def test_the_gradient_of_tables_read_twice_is_the_same_on_every_run(implementation):
    """A scatter that adds with atomics, as XLA's does on a GPU, takes the repeats in any order."""
    xs, cotangents = (tuple(normal((1, 217, heads, 80), seed=seed) for heads in (4, 2, 1)) for seed in (0, 1))
    cos, sin = normal((3, 1722, 40)), normal((3, 1722, 40), seed=1)
    positions = integers((3, 1, 217), 0, 30) * 59

    def program(cotangents, xs, cos, sin, positions):
        def op(cos, sin):
            return apply_rope_tables(xs, cos, sin, positions=positions, implementation=implementation, **BY_AXIS)

        return with_vjp(op)(cotangents, cos, sin)

    _, gradients = run(implementation, program, cotangents, xs, cos, sin, positions, repeats=20)
    x, cotangent = np.concatenate(xs, 2), np.concatenate(cotangents, 2)
    assert_all_close(gradients, oracle.tables_vjp(x, cotangent, cos.shape, positions=positions, **BY_AXIS))


def test_so_is_that_of_tables_in_a_projection(implementation):
    check_qkv(implementation, b=3, s=217, d=64, table=Table("channel"), norm=Norm(), learned=True, repeats=20)


def test_no_scatter_adds_up_the_gradient_of_tables_on_a_gpu():
    """One scatter may be in order by itself, but XLA merges those of several arrays into one that is not."""
    xs, tables = [spec(1, 217, heads, 80) for heads in (4, 2, 1)], [spec(3, 1722, 40, dtype="float32")] * 2

    def program(xs, tables, positions):
        def op(cos, sin):
            return apply_rope_tables(tuple(xs), cos, sin, positions=positions, implementation="xla", **BY_AXIS)

        return with_vjp(op)(tuple(xs), *tables)

    traced = jax.jit(program).trace(xs, tables, spec(3, 1, 217, dtype="int32"))
    assert "stablehlo.scatter" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "stablehlo.scatter" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("tokens", [1, 2, 16, 217])
def test_the_sum_that_a_gpu_takes_instead_is_right(tokens):
    values, rows = normal((3, 2, tokens, 1, 1, 4)), integers((3, 2, tokens, 1, 1, 1), 0, 9)
    hits = rows == np.arange(11)[:, None]
    sums = jax.jit(lambda values, rows: sum_by_row(values, rows, 11, sequence_axis=-4))(values, rows)
    assert_close(sums, (oracle.f64(values) * hits).sum(2, keepdims=True))
