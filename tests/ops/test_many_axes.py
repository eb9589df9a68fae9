"""With many position axes, `jax.numpy` gives the right values from a program that does not grow with them."""

import jax
import numpy as np
import oracle
import pytest
from helpers import assert_all_close, assert_close, integers, normal, with_vjp
from jax.extend.core import subjaxprs

from jax_rope import Rope, Tables, apply_rope
from jax_rope._ops.rotation.lookup import sum_by_row

TOKENS, ROWS = 16, 3


def call(kind, count):
    """A function of x and of what else has a gradient, and those arguments. Each axis turns two pairs."""
    axes, positions = tuple(range(count))[::-1] * 2, integers((count, 1, TOKENS), high=ROWS)
    x = normal((1, TOKENS, 1, 4 * count))
    if kind == "rope":
        rope = Rope(4 * count, axes=axes)
        return lambda x, at: apply_rope(x, at, rope, implementation="xla"), (x, positions.astype(np.float32)), axes
    table = normal((count, ROWS, 2 * count) if kind == "rows" else (count, 1, TOKENS, 2 * count))

    def function(x, cos, sin):
        tables = Tables(cos, sin, per="pair", axes=axes)
        return apply_rope(x, positions if kind == "rows" else None, tables, implementation="xla")

    return function, (x, table, table * table), axes


def equations(jaxpr):
    return [*jaxpr.eqns, *(eqn for inner in subjaxprs(jaxpr) for eqn in equations(inner))]


@pytest.mark.parametrize("kind", ["rope", "rows", "tokens"])
def test_the_program_grows_no_faster_than_its_arguments(kind):
    counts = []
    for count in 64, 512:
        function, args, _ = call(kind, count)
        found = equations(jax.make_jaxpr(with_vjp(function))(args[0], *args).jaxpr)
        counts.append(len(found))
        # An exact angle is a sum of 12 products.
        assert max(var.aval.size for eqn in found for var in eqn.outvars) <= max(6 * args[0].size, args[1].size)
    assert counts[1] < 1.5 * counts[0]  # The ordered sum takes a step for each doubling.


@pytest.mark.parametrize("kind", ["rows", "tokens"])
def test_tables(kind):
    function, (x, cos, sin), axes = call(kind, 7)
    cotangent = normal(x.shape, seed=1)
    options = {
        "per": "pair",
        "axes": axes,
        "positions": integers((7, 1, TOKENS), high=ROWS) if kind == "rows" else None,
    }
    y, (_, *gradients) = jax.jit(with_vjp(function))(cotangent, x, cos, sin)
    assert_close(y, oracle.rotate_tables(x, cos, sin, **options))
    assert_all_close(gradients, oracle.tables_vjp(x, cotangent, cos.shape, **options))


def test_tables_of_one_column():
    x, table, positions = normal((1, TOKENS, 1, 2)), normal((7, ROWS, 1)), integers((7, 1, TOKENS), high=ROWS)
    y = apply_rope(x, positions, Tables(table, -table, per="pair", axes=(5,)), implementation="xla")
    assert_close(y, oracle.rotate_tables(x, table, -table, per="pair", axes=(5,), positions=positions))


def test_a_rope():
    function, (x, positions), axes = call("rope", 7)
    cotangent = normal(x.shape, seed=1)
    y, (_, gradient) = jax.jit(with_vjp(function))(cotangent, x, positions)
    assert_close(y, oracle.rotate(x, positions, axes=axes))
    numeric = oracle.numeric_gradient(lambda at: (oracle.rotate(x, at, axes=axes) * cotangent).sum(), positions)
    assert_close(gradient, numeric)


def test_the_ordered_sum_takes_a_row_for_each_column():
    """A GPU adds up a table's gradient this way."""
    values, rows = normal((1, TOKENS, 1, 5)), integers((1, TOKENS, 1, 5), high=ROWS)
    expected = np.stack([np.where(rows == row, values, 0).sum(1) for row in range(ROWS)], -2)
    assert_close(sum_by_row(values, rows, ROWS, -3), expected)
