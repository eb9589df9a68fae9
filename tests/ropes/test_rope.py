"""`Rope` as a value: its fields, constructors, tables, repr and pickles."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_close, normal, run
from paths import FIXTURES

from jax_rope import Rope, apply_rope, apply_rope_tables, scaling

# tests/fixtures/ropes_v1.pickle holds these. Never rewrite that file: every release must open it.
ROPES = [
    Rope(8),
    Rope.identity(),
    Rope(8, 5e5, pairing="interleaved", span="back"),
    Rope(8, blocks=2, axes=(1, 1, 0, 0), frequencies=(1.0, -0.5, 0.25, 0.0)),
    Rope.multimodal(16, (2, 3, 3), theta=1e6),
    Rope.multimodal(16, (4, 2, 2), order="interleaved", span="front"),
    Rope.axial((2, 4, 4), theta=16.0, pairing="interleaved"),
    Rope(8, scaling=scaling.Linear(2)),
    Rope(8, scaling=scaling.NTK(3)),
    Rope(8, scaling=scaling.Dynamic(2, 8)),
    Rope(8, scaling=scaling.Llama3(8, 2, 3, 64)),
    Rope(
        8,
        scaling=scaling.YaRN(
            4, 64, beta_fast=8, beta_slow=2, truncate=False, attention_factor=1.5, mscale=1, mscale_all_dim=2
        ),
    ),
    Rope(4, scaling=scaling.LongRope([1, 2], [3, 4], 8, factor=4, attention_factor=1.25)),
    Rope(8, scaling=scaling.Proportional(0.5, factor=2)),
]


def test_frequencies_are_rounded_once_from_float64():
    found = Rope(128, 5e5).inv_freq()
    assert isinstance(found, np.ndarray) and found.dtype == np.float32
    np.testing.assert_array_equal(found, oracle.frequencies(128, 5e5))


def test_changing_the_returned_frequencies_leaves_the_rope_alone():
    rope = Rope(4)
    rope.inv_freq()[:] = 0
    np.testing.assert_array_equal(rope.inv_freq(), np.float32([1, 0.01]))


@pytest.mark.parametrize("sequence", [list, tuple, np.array, jnp.array])
def test_every_spelling_of_a_field_gives_one_rope(sequence):
    expected = Rope(4, axes=(0, 1), frequencies=(1.0, 0.5))
    rope = Rope(np.int64(4), 10_000, axes=sequence([0, 1]), frequencies=sequence([1, 0.5]))
    assert (rope, hash(rope), repr(rope)) == (expected, hash(expected), repr(expected))
    assert Rope.multimodal(8, sequence([2, 1, 1])) == Rope(8, axes=(0, 0, 1, 2))


def test_different_ropes_are_unequal():
    assert len(set(ROPES)) == len(ROPES)


def test_a_rope_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Rope(8).theta = 1.0


def test_multimodal_orders():
    assert Rope.multimodal(16, (4, 2, 2)).axes == (0, 0, 0, 0, 1, 1, 2, 2)
    assert Rope.multimodal(16, (4, 2, 2), order="interleaved").axes == (0, 1, 2, 0, 1, 2, 0, 0)


def test_axial_frequencies_restart_on_each_axis():
    rope = Rope.axial((2, 4, 4), theta=100)
    assert (rope.dim, rope.axes) == (10, (0, 1, 1, 2, 2))
    np.testing.assert_array_equal(rope.inv_freq(), np.float32([1, 1, 0.1, 1, 0.1]))


@pytest.mark.parametrize("rope", ROPES, ids=repr)
def test_a_rope_survives_repr_pickle_and_pytree_maps(rope):
    assert eval(repr(rope), {"Rope": Rope, **vars(scaling)}) == rope
    for other in (pickle.loads(pickle.dumps(rope)), copy.deepcopy(rope), jax.tree.map(abs, rope)):
        assert (other, hash(other)) == (rope, hash(rope))
    assert jax.tree.leaves(rope) == []


def test_reprs_are_short():
    assert repr(ROPES[4]) == "Rope.multimodal(16, (2, 3, 3), theta=1000000.0)"
    assert repr(Rope.axial((16, 56, 56))) == "Rope.axial((16, 56, 56))"


def test_stored_pickles_still_open():
    stored = (FIXTURES / "ropes_v1.pickle").read_bytes()
    assert pickle.loads(stored) == ROPES


def test_pickles_hold_no_private_name_and_no_cached_value():
    for rope in ROPES:
        hash(rope), rope.inv_freq(4)
    stored = pickle.dumps(ROPES)
    assert not [word for word in (b"jax_rope._", b"numpy", b"_hash") if word in stored]


def test_a_pickle_from_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jax_rope._base.fields.PICKLE_VERSION", 2)
        stored = pickle.dumps(Rope(8))
    with pytest.raises(ValueError, match="upgrade jax_rope"):
        pickle.loads(stored)


def test_first_use_under_a_trace_leaks_nothing():
    rope = Rope(8, 123.0, scaling=scaling.Linear(2))
    jax.eval_shape(rope.cos_sin, jnp.arange(3))
    cos, _ = rope.cos_sin(np.arange(3))
    assert_close(cos, np.cos(np.arange(3)[:, None] * oracle.f64(rope.inv_freq())))


def test_tables_are_exact_far_out_and_unscaled():
    rope, positions = Rope(8, scaling=scaling.YaRN(4, 64)), np.int32([[0, -3], [2**24 + 1, 2**31 - 1]])
    expected = oracle.cos_sin(oracle.f64(positions)[..., None], oracle.f64(rope.inv_freq()))
    np.testing.assert_allclose(jax.jit(rope.cos_sin)(positions), expected, rtol=0, atol=2e-6)


def test_tables_of_a_multimodal_rope_turn_as_the_rope_does(implementation):
    rope, x = Rope.multimodal(16, (4, 2, 2), order="interleaved"), normal((2, 5, 3, 16))
    positions = np.arange(30, dtype=np.int32).reshape(3, 2, 5) ** 2

    def both(x, positions):
        tables = apply_rope_tables(x, *rope.cos_sin(positions), per="pair", implementation=implementation)
        return tables, apply_rope(x, positions, rope, implementation=implementation)

    for found in run(implementation, both, x, positions, kernels=2):
        assert_close(found, oracle.rotate(x, positions, axes=rope.axes))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Rope(7), ValueError, "even.*7"),
        (lambda: Rope(0), ValueError, r"Rope.identity\(\)"),
        (lambda: Rope(-2), ValueError, "dim"),
        (lambda: Rope(4.5), ValueError, "whole number"),
        (lambda: Rope("8"), TypeError, "dim must be a number"),
        (lambda: Rope(8, 0), ValueError, "theta"),
        (lambda: Rope(8, float("nan")), ValueError, "finite"),
        (lambda: Rope(8, 1e-99), ValueError, "overflow"),
        (lambda: jax.jit(lambda theta: Rope(8, theta))(1e4), TypeError, "traced"),
        (lambda: Rope(8, pairing="neox"), ValueError, "'half', 'interleaved'"),
        (lambda: Rope(8, span="tail"), ValueError, "'front', 'back'"),
        (lambda: Rope(12, blocks=4), ValueError, "blocks=4"),
        (lambda: Rope(8, axes=(0, 1)), ValueError, "4 for dim=8, got 2"),
        (lambda: Rope(4, axes=(0, -1)), ValueError, r"axes\[1\]"),
        (lambda: Rope(4, frequencies=(1, 2, 3)), ValueError, "frequencies"),
        (lambda: Rope(4, frequencies=1.0), TypeError, "sequence"),
        (lambda: Rope(4, 5e5, frequencies=(1, 2)), ValueError, "only one"),
        (lambda: dataclasses.replace(Rope.axial((4, 4)), theta=100), ValueError, "only one"),
        (lambda: Rope(8, scaling={"type": "linear"}), TypeError, "from_config"),
        (lambda: Rope.axial((4, 4), scaling=scaling.NTK(2)), ValueError, "defined by theta"),
        (lambda: Rope.axial((3, 5)), ValueError, "even width"),
        (lambda: Rope.axial(()), ValueError, "dims"),
        (lambda: Rope.multimodal(128, (32, 48, 48)), ValueError, "count pairs.*64"),
        (lambda: Rope.multimodal(8, (2, 2), order="mixed"), ValueError, "order"),
        (lambda: Rope.axial((4, 4)).cos_sin(np.arange(3)), ValueError, r"\[2, ...\]"),
        (lambda: Rope(8).cos_sin(np.float16([1])), TypeError, "16-bit"),
        (lambda: Rope(8).cos_sin(np.array([2**31])), ValueError, "int32"),
    ],
)
def test_bad_input_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
