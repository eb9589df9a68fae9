"""A stored export may take or return norms, `Tables` and ropes."""

import dataclasses
import json

import jax
import pytest
from helpers import assert_all_close, integers, normal
from paths import FIXTURES

import jax_rope
from jax_rope import LayerNorm, RMSNorm, Rope, Tables, apply_rope, scaling
from jax_rope._specs import serialization

X, WEIGHT, TABLE = normal((2, 5, 3, 8)), normal((8,)), normal((2, 7, 2))
# tests/fixtures/arguments_v1.bin takes these. Never rewrite that file: every release must open it.
ARGUMENTS = (
    RMSNorm(WEIGHT, 0.1, 1.0, over="all_heads", axis_name=("data", "model")),
    LayerNorm(None, WEIGHT, after_rope=True, axis_name="model"),
    Tables(TABLE, TABLE, per="pair", pairing="interleaved", span="back", axes=(1, 0)),
    Rope.identity(),
    Rope.multimodal(8, (2, 1, 1), blocks=2, scaling=scaling.YaRN(4.0, 64)),
    Rope(4, frequencies=(0.1, -1 / 3), span="front", scaling=scaling.LongRope([1, 2], [3, 4], 8)),
)


def serialized(function, *args):
    return jax.export.export(jax.jit(function), disabled_checks=jax_rope.export_checks())(*args).serialize(1)


@pytest.mark.parametrize("rope", [ARGUMENTS[2], Rope(4, span="back", axes=(1, 0), scaling=scaling.Linear(3.0))])
def test_values_and_gradients(rope):
    def step(norms, rope):
        return apply_rope((X, X), integers((2, 1, 5), high=7), rope, norm=norms), norms[0]

    def both(function, *args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(results)

    args = (RMSNorm(WEIGHT, weight_offset=1.0), LayerNorm(bias=WEIGHT, over="all_heads")), rope
    loaded = jax.export.deserialize(serialized(step, *args))
    assert_all_close(both(loaded.call, *args), both(jax.jit(step), *args))
    with pytest.raises(ValueError, match="pytree structure"):
        loaded.call((dataclasses.replace(args[0][0], eps=0.5), args[0][1]), rope)


def test_a_stored_artifact_still_opens():
    stored = bytearray((FIXTURES / "arguments_v1.bin").read_bytes())
    assert jax.export.deserialize(stored).in_tree == jax.tree.structure((ARGUMENTS, {}))


def test_an_artifact_from_a_later_release_is_refused(monkeypatch):
    stored = serialized(lambda *_: 0.0, *ARGUMENTS)
    for name, unknown in ("after_rope", "after_norm"), ("YaRN", "WOOL"):
        with pytest.raises(ValueError, match="Upgrade"):
            jax.export.deserialize(stored.replace(json.dumps(name).encode(), json.dumps(unknown).encode()))
    monkeypatch.setattr(serialization, "_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        jax.export.deserialize(stored)
