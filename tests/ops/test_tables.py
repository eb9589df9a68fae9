"""`apply_rope_tables`, on random tables in which no two entries are related."""

import numpy as np
import oracle
import pytest
from checks import check_tables, named
from helpers import PAIRINGS, assert_close, integers, normal, run, with_vjp

from jax_rope import apply_rope_tables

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

GRADIENTS = {
    "repeated and unread rows": ((6, 2), dict(per="pair", positions=np.int32([[0, 4, 4], [4, 1, 0]]))),
    "by channel": ((4, 4), dict(per="channel", scale=1.5)),
    "by token, shared by the batch": ((1, 3, 4), dict(per="channel", pairing="interleaved")),
    "partial": ((2, 3, 1), dict(per="pair", span="back")),
    "axes": ((2, 3, 4), dict(per="channel", axes=(0, 1, 1, 1), positions=integers((2, 2, 3), 0, 3))),
}


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("per", ["pair", "channel"])
def test_forms_and_pairings(implementation, per, pairing):
    check_tables(implementation, per=per, pairing=pairing, d=32, dtype="bfloat16")


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_tables(implementation, **case)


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
