"""Norms, tables and caches that an earlier release pickled still open, and mean what they did."""

import pickle

import jax
import numpy as np
import oracle
import pytest
from helpers import assert_close, assert_same_bits, normal
from paths import FIXTURES

from jax_rope import LayerNorm, Quantized, RMSNorm, Tables, apply_rope

FIRST, SECOND = np.arange(16, dtype=np.float32).reshape(2, 2, 4) / 8

# tests/fixtures/pytrees_v1.pickle holds these. Never rewrite that file: every release must open it.
PYTREES = {
    "rms_norm": RMSNorm(FIRST, 0.5, 1.0, over="all_heads", after_rope=True),
    "bare_layer_norm": LayerNorm(),
    "layer_norm": LayerNorm(FIRST, SECOND, 0.25, -1.0, over="all_heads", after_rope=True),
    "bare_tables": Tables(FIRST, SECOND, per="pair"),
    "tables": Tables(
        FIRST[:, None], SECOND[:, None], per="channel", pairing="interleaved", span="back", blocks=2, axes=(0, 0, 1, 1)
    ),
    "quantized": Quantized(np.int8(8 * FIRST), SECOND[:, :1]),
}


@pytest.mark.parametrize("name", PYTREES)
def test_a_stored_pickle_has_the_same_settings_and_arrays(name):
    stored = pickle.loads((FIXTURES / "pytrees_v1.pickle").read_bytes())[name]
    assert jax.tree.structure(stored) == jax.tree.structure(PYTREES[name])
    assert_same_bits(stored, PYTREES[name])


def test_pickles_hold_no_private_name():
    assert b"jax_rope._" not in pickle.dumps(PYTREES)


def test_stored_pickles_still_open():
    """Never rewrite that file: every release must open it."""
    bare, weighted = pickle.loads((FIXTURES / "norms_v1.pickle").read_bytes())
    assert bare == RMSNorm()
    x, weight = normal((1, 2, 3, 4)), np.float32([1, 2, 3, 4])
    assert_close(apply_rope(x, norm=weighted), oracle.rotate(oracle.rms_norm(x, weight, 0.5, 1.0)))
