"""The oracle's own gradients agree with central differences, and its cache layouts with their definitions."""

import numpy as np
import oracle
import pytest
from helpers import assert_close, integers, normal

X, COTANGENT = (normal((2, 3, 2, 8), "float64", seed) for seed in (0, 1))


def assert_gradient(gradient, function, at):
    expected = oracle.numeric_gradient(lambda value: np.sum(function(value) * COTANGENT), at)
    assert_close(gradient, expected, tolerance=1e-7)


@pytest.mark.parametrize("over", ["head", "all_heads"])
@pytest.mark.parametrize("shape", [(8,), (2, 8), (16,)])
def test_norm_gradients(over, shape):
    weight, bias, settings = normal(shape, seed=2), normal(shape, seed=3), (0.1, 1.0, over)
    dx, dweight, dbias = oracle.layer_norm_vjp(X, COTANGENT, weight, bias, *settings)
    assert_gradient(dx, lambda x: oracle.layer_norm(x, weight, bias, *settings), X)
    assert_gradient(dweight, lambda weight: oracle.layer_norm(X, weight, bias, *settings), weight)
    assert_gradient(dbias, lambda bias: oracle.layer_norm(X, weight, bias, *settings), bias)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 4), dict(per="pair", positions=integers((2, 3), 0, 3), offset=np.int32([0, 2]), scale=2.0)),
        ((2, 4, 4), dict(per="channel", positions=integers((2, 1, 3), 0, 4), axes=(0, 1, 1, 0), span="back")),
        ((1, 3, 2, 8), dict(per="channel", blocks=2)),
        ((2, 3, 8), dict(per="channel", pairing="interleaved")),
    ],
)
def test_table_gradients(shape, options):
    cos, sin = normal(shape, seed=2), normal(shape, seed=3)
    dcos, dsin = oracle.tables_vjp(X, COTANGENT, shape, **options)
    assert_gradient(dcos, lambda cos: oracle.rotate_tables(X, cos, sin, **options), cos)
    assert_gradient(dsin, lambda sin: oracle.rotate_tables(X, cos, sin, **options), sin)


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_frequency_gradients(shape):
    options = dict(positions=integers((2, 2, 3), 0, 9), axes=(0, 1, 0), span="front", offset=2, scale=1.5)
    gradient = oracle.inv_freq_vjp(X, COTANGENT, inv_freq=normal(shape), **options)
    assert_gradient(gradient, lambda inv_freq: oracle.rotate(X, inv_freq=inv_freq, **options), normal(shape))


def test_cache_layouts():
    cache = normal((1, 2, 3, 4, 5, 6))
    k, v = cache[0]
    expected = {
        "ps(h2)d": np.stack([k, v], axis=3).reshape(3, 4, 10, 6),
        "ps(2h)d": np.concatenate([k, v], axis=2),
        "p2hsd": np.stack([k, v], axis=1).swapaxes(2, 3),
    }
    for layout, wanted in expected.items():
        np.testing.assert_array_equal(oracle.to_cache_layout(cache, layout), wanted)
        np.testing.assert_array_equal(oracle.from_cache_layout(wanted, layout), cache)
