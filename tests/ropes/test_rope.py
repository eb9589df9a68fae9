"""`Rope` as a value (its fields, constructors, tables, repr and pickles), and its schedules against worked values.

test_families.py compares the schedules with transformers.
"""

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

from jax_rope import Rope, apply_rope, apply_rope_and_cache, apply_rope_qkv, apply_rope_tables, scaling
from jax_rope.scaling import NTK, Dynamic, Linear, Llama3, LongRope, Proportional, YaRN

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


LONG = LongRope([1, 2], [4, 8], 8, factor=4)


@pytest.mark.parametrize(
    ("rope", "seq_len", "expected"),
    [
        (Rope(4, scaling=Linear(4)), None, [0.25, 0.0025]),
        (Rope(4, frequencies=(-2, 1), scaling=Linear(4)), None, [-0.5, 0.25]),
        (Rope(8, scaling=NTK(8)), None, oracle.frequencies(8, 1e4 * 8 ** (8 / 6))),
        (Rope(2, scaling=NTK(8)), None, [1]),
        (Rope(4, scaling=Dynamic(2, 8)), 2, [1, 0.01]),
        (Rope(4, scaling=Dynamic(2, 8)), 8, [1, 0.01]),
        (Rope(4, scaling=Dynamic(2, 8)), 16, [1, 0.01 / 3]),
        (Rope(8, 5e5, scaling=Llama3(8)), None, [1, 3.760603e-2, 5.248462e-4, 6.647870e-6]),
        (Rope(4, scaling=Llama3(16, 1, 1, 64)), None, [1, 0.01 / 16]),
        (Rope(4, scaling=LONG), 8, [1, 0.005]),
        (Rope(4, scaling=LONG), 9, [0.25, 0.00125]),
        (Rope(8, scaling=Proportional(0.5)), None, [1, 0.1, 0, 0]),
    ],
    ids=str,
)
def test_frequencies(rope, seq_len, expected):
    traced = jax.jit(rope.inv_freq)(seq_len or 5)
    for found in (rope.inv_freq(seq_len), rope.inv_freq(np.int64(seq_len or 5)), traced):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, rtol=3e-7)


@pytest.mark.parametrize(("truncate", "expected"), [(False, 0.00679496), (True, 0.00701571)])
def test_yarn_bounds(truncate, expected):
    rope = Rope(64, 150_000, scaling=YaRN(32, 4096, truncate=truncate))
    assert rope.inv_freq()[12] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("schedule", "attention", "softmax"),
    [
        (None, 1, 1),
        (Linear(4), 1, 1),
        (YaRN(4, 64), 1.138629, 1),
        (YaRN(0.5, 64), 1, 1),
        (YaRN(4, 64, mscale=0.5), 1.138629, 1),
        (YaRN(4, 64, attention_factor=0.9), 0.9, 1),
        (YaRN(40, 4096, mscale=1, mscale_all_dim=1), 1, 1.873854),
        (LongRope([1, 1], [2, 2], 4096, factor=32), 1.190238, 1),
        (LongRope([1, 1], [2, 2], 4096), 1, 1),
    ],
    ids=str,
)
def test_scales(schedule, attention, softmax):
    rope = Rope(4, scaling=schedule)
    assert type(rope.attention_factor) is float
    assert (rope.attention_factor, rope.softmax_scale_factor) == pytest.approx((attention, softmax), rel=1e-6)


def test_a_dynamic_rope_remembers_nothing():
    rope = Rope(4, scaling=Dynamic(2, 8))
    assert [rope.inv_freq(length)[1] for length in (2, 16, 2)] == pytest.approx([0.01, 0.01 / 3, 0.01])


@pytest.mark.parametrize("schedule", [Dynamic(2, 300), LongRope([1, 2], [4, 8], 300)], ids=str)
def test_a_traced_length_may_be_mapped_and_narrow(schedule, x64):
    rope = Rope(4, scaling=schedule)
    for lengths in (np.uint8([3, 200]), np.int64([300, 301, 2**31])):
        found = jax.vmap(rope.inv_freq)(lengths)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, [rope.inv_freq(length) for length in lengths], rtol=1e-6)


@pytest.mark.parametrize("schedule", [YaRN(4, 8), Dynamic(2, 4), LongRope([1] * 4, [2, 3, 4, 5], 4, factor=8)], ids=str)
def test_a_schedule_reaches_every_op(schedule, implementation):
    rope, qkv, cache = Rope(8, scaling=schedule), normal((2, 5, 4, 8)), np.zeros((2, 5, 1, 8), np.float32)

    def keys(qkv, seq_len):
        options = {"seq_len": seq_len, "implementation": implementation}
        heads = {"num_heads": 2, "num_kv_heads": 1}
        return (
            apply_rope(qkv[:, :, 2:3], None, rope, **options),
            apply_rope_qkv(qkv, None, rope, **heads, **options)[1],
            apply_rope_and_cache(qkv, cache, cache, None, rope, cache_index=0, **heads, **options)[1],
        )

    expected = oracle.rotate(qkv[:, :, 2:3], inv_freq=rope.inv_freq(9), scale=rope.attention_factor)
    for found in run(implementation, keys, qkv, 9, kernels=3):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Linear(0), ValueError, "Linear: factor"),
        (lambda: Linear("2"), TypeError, "number"),
        (lambda: Linear(True), TypeError, "number"),
        (lambda: NTK(float("inf")), ValueError, "finite"),
        (lambda: Dynamic(2, 0), ValueError, "original_length"),
        (lambda: Dynamic(2, 8.5), ValueError, "whole number"),
        (lambda: Llama3(8, 4, 1), ValueError, "high_freq_factor must be at least 4"),
        (lambda: YaRN(4, 64, beta_fast=1, beta_slow=32), ValueError, "beta_fast"),
        (lambda: YaRN(4, 64, attention_factor=0), ValueError, "attention_factor"),
        (lambda: YaRN(4, 64, truncate="false"), TypeError, "truncate"),
        (lambda: Rope(8, 1, scaling=YaRN(4, 64)), ValueError, "theta greater than 1"),
        (lambda: LongRope([1, 2], [1], 8), ValueError, "2 and 1"),
        (lambda: LongRope([1, 0], [1, 1], 8), ValueError, r"short_factor\[1\]"),
        (lambda: Rope(8, scaling=LONG), ValueError, "dim=8 needs 4"),
        (lambda: Proportional(1.5), ValueError, "at most 1"),
        (lambda: Rope(4, scaling=LONG).inv_freq(), ValueError, "pass seq_len="),
        (lambda: Rope(4, scaling=LONG).inv_freq(-1), ValueError, "seq_len"),
        (lambda: Rope(4, scaling=LONG).inv_freq(np.array([1, 2])), ValueError, "scalar"),
        (
            lambda: apply_rope(normal((1, 2, 1, 4)), None, Rope(4, scaling=Dynamic(2, 8))),
            ValueError,
            "seq_len",
        ),
    ],
)
def test_bad_parameters_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
