"""`Tables` in place of a `Rope` in every op, and tables with a row for each head."""

import jax
import numpy as np
import oracle
import pytest
from checks import Norm, Table, check_cache, check_qkv, check_rope, check_tables, named
from helpers import assert_all_close, assert_close, assert_same_bits, normal, run

import jax_rope
from jax_rope import RMSNorm, Rope, apply_rope, apply_rope_qkv, apply_rope_tables

ALIKE = dict(heads=(3, 3))
CASES = {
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


@pytest.mark.parametrize(**named(CASES))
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
