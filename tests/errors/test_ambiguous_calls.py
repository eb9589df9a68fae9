"""Calls whose meaning the library could only guess: each is refused, its mend is right, and its neighbours pass.

Most run under `eval_shape`, which treats the values that a call closes over as `jit` does, and compiles nothing.
"""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_all_close, assert_close, assert_refused, assert_same_bits, integers, normal
from recorded import by_family

import jax_rope
from jax_rope import Rope, Tables, apply_rope, apply_rope_joint, apply_rope_qkv, mrope_positions, project_qkv, with_rope
from jax_rope._config.families.diffusers import FAMILIES as DIFFUSERS
from jax_rope._config.families.transformers import FAMILIES
from jax_rope.compat import llmc
from jax_rope.scaling import Dynamic, Linear, LongRope

X, ROWS = normal((2, 4, 2, 8)), 6
FLAT = X.reshape(2, 4, 16)
ROPE = Rope(8)
SLOTS = np.int32([[0, 1, 2, 3], [6, 7, 8, 9]])


def write_kv(positions=None, rope=ROPE, *, rows=ROWS, dtype="float32", cache_scale=None, **options):
    cache, scales = np.zeros((2, rows, 2, 8), jnp.dtype(dtype)), {"k_scale": cache_scale, "v_scale": cache_scale}
    return jax_rope.apply_rope_and_cache((X, X, X), cache, cache, positions, rope, **scales, **options)[1]


def write_latent(positions=None, rope=ROPE, *, rows=ROWS, dtype="float32", **options):
    """The part of the cache that turns, shaped as one head."""
    cache = np.zeros((2, rows, 16), jnp.dtype(dtype))
    return jax_rope.apply_rope_and_cache_latent(X, FLAT, cache, positions, rope, **options)[1][:, :, None, 8:]


def assert_stored(cache, *, offset, **where):
    """The cache of either function above holds X's last head, turned from `offset` on."""
    turned = oracle.rotate(X[:, :, 1:], offset=offset)
    assert_close(cache[:, :, -1:], oracle.write_cache(np.zeros((2, cache.shape[1], 1, 8)), turned, **where))


def attend(positions, rope, **options):
    return with_rope(lambda q, k: k, rope, positions=positions, **options)(X, X)


@jax.default_matmul_precision("highest")
def project(positions, rope, **options):
    return project_qkv(FLAT, [np.eye(16, dtype=np.float32)] * 3, positions, rope, head_dim=8, **options)[1]


# Each takes positions and a rope.
OPS = {
    "apply_rope": lambda *angles, **options: apply_rope(X, *angles, **options),
    "qkv": lambda *angles, **options: apply_rope_qkv((X, X, X), *angles, **options)[1],
    "joint": lambda *angles, **options: apply_rope_joint([[X[:, :1]] * 3, [X[:, 1:]] * 3], *angles, **options)[1],
    "cache": lambda *angles, **options: write_kv(*angles, cache_index=0, rows=4, **options),
    "latent": lambda *angles, **options: write_latent(*angles, cache_index=0, rows=4, **options),
    "project_qkv": project,
    "with_rope": attend,
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
each_write = pytest.mark.parametrize("write", [write_kv, write_latent])
# Concrete values, on the host and on a device. Under `jit`, a cast of the last kind is traced.
each_kind = pytest.mark.parametrize("kind", [np.int32, jnp.int32, jnp.int16], ids=["numpy", "jax", "jax int16"])


def assert_traces(function, *traced):
    assert jax.tree.leaves(jax.eval_shape(function, *traced))


def assert_always_refused(function, *words):
    assert_refused(lambda: jax.eval_shape(function), *words)
    assert_refused(function, *words)


@each_write
@pytest.mark.parametrize(
    "where",
    [{"cache_index": 2}, {"cache_index": np.int32([0, 1])}, {"cache_index": SLOTS % ROWS}, {"slots": SLOTS}],
    ids=["first row", "first rows", "every row", "slots"],
)
def test_a_cache_write_needs_positions_or_an_offset(write, where):
    ((name, index),) = where.items()
    assert_always_refused(lambda: write(**where), "positions", "offset", name)
    assert_refused(lambda: jax.eval_shape(lambda index: write(**{name: index}), index), "positions")
    assert_stored(write(offset=2, **where), offset=2, **where)
    assert_stored(write(offset=0, **where), offset=0, **where)
    assert_traces(lambda: write(np.arange(4), **where))


@each_write
@each_kind
def test_only_a_concrete_first_row_of_0_goes_without_positions(write, kind):
    for zero in (kind(0), kind([0, 0])):
        assert_traces(lambda zero=zero: write(cache_index=zero))
        assert_refused(lambda zero=zero: jax.eval_shape(lambda row: write(cache_index=row), zero), "positions")


@each_write
def test_only_tables_for_each_token_go_without_positions(write):
    def tables(*shape, **fields):
        return Tables(normal((*shape, 4)), normal((*shape, 4)), per="pair", **fields)

    axes = (0, 0, 1, 1)
    for rope in (tables(2, 4), tables(1, 4, 1), tables(4), tables(2, 1, 4, axes=axes), tables(2, 4, axes=axes)):
        assert_traces(lambda rope=rope: write(None, rope, cache_index=2))
    for rope in (tables(9), tables(2, 9, axes=axes)):
        assert_refused(lambda rope=rope: jax.eval_shape(lambda: write(None, rope, cache_index=2)), "positions")
        assert_traces(lambda rope=rope: write(None, rope, cache_index=2, offset=2))


def test_a_layer_without_rope_goes_without_positions():
    assert_same_bits(write_kv(None, Rope.identity(), cache_index=2)[:, 2:], X)


@each_write
@each_kind
@pytest.mark.parametrize("first", [3, [0, 3], [-1, ROWS], 2**15 - 1], ids=str)
def test_tokens_may_not_run_from_a_concrete_row_past_the_end(write, kind, first):
    index = kind(first)
    assert_always_refused(lambda: write(cache_index=index, offset=0), "cache_index", "6 rows")


@each_write
def test_tokens_may_not_outnumber_the_rows(write):
    assert_refused(lambda: jax.eval_shape(lambda row: write(cache_index=row, offset=row, rows=3), 0), "4", "3 rows")


@each_write
@pytest.mark.parametrize(
    ("index", "rows"), [([2, -1], ROWS), ([[4, 5, 6, 7], [-1, 0, 1, 2]], ROWS), ([[-1, 0, 1, 2]] * 2, 3)], ids=str
)
def test_tokens_may_fill_the_cache_and_padding_is_dropped(write, index, rows):
    index = np.int32(index)
    assert_stored(write(cache_index=index, offset=0, rows=rows), offset=0, cache_index=index)


def test_the_rows_are_those_of_the_cache_layout():
    def write(cache, **options):
        return jax_rope.apply_rope_and_cache((X, X, X), cache, cache, None, offset=0, **options)

    cache = np.zeros((2, 2, ROWS, 8), np.float32)
    assert_traces(lambda: write(cache, cache_layout="bhsd", cache_index=2))
    assert_refused(lambda: jax.eval_shape(lambda: write(cache, cache_layout="bhsd", cache_index=3)), "6 rows")
    assert_refused(lambda: write(cache, cache_index=2), "cache_layout")


@each_write
@pytest.mark.parametrize("kind", [np.float32, jnp.float32, jnp.bfloat16], ids=["numpy", "jax", "jax bfloat16"])
def test_a_concrete_scale_must_be_positive_and_finite(write, kind):
    for scale in map(kind, (0.0, -0.5, np.inf, np.nan)):
        call = lambda scale=scale: write(cache_index=0, dtype="int8", cache_scale=scale)  # noqa: E731
        assert_always_refused(call, "(k|cache)_scale", "positive")
    scale = kind(0.5)
    assert_traces(lambda: write(cache_index=0, dtype="int8", cache_scale=scale))


def test_each_heads_scale_is_checked():
    assert_refused(lambda: write_kv(cache_index=0, dtype="int8", cache_scale=jnp.float32([1, 0])), "k_scale")


def test_values_on_a_device_are_read_only_where_a_check_needs_them(monkeypatch):
    positions, offset, slots = jnp.arange(4), jnp.int32(1), jnp.asarray(SLOTS)
    read, guard = [], jax.transfer_guard_device_to_host  # Each read enters it.
    monkeypatch.setattr(jax, "transfer_guard_device_to_host", lambda level: read.append(level) or guard(level))
    assert_traces(lambda: write_kv(positions, slots=slots, offset=offset, seq_len=9))
    assert_traces(lambda: write_kv(positions, cache_index=slots))
    assert_traces(lambda seq_len: apply_rope(X, positions, LONG, seq_len=seq_len), 9)
    assert not read
    assert_traces(lambda: apply_rope(X, positions, LONG, seq_len=9))
    assert len(read) == 1


LONG = Rope(8, scaling=LongRope([1] * 4, [2, 3, 4, 5], 3, attention_factor=1))
DYNAMIC = Rope(8, scaling=Dynamic(2, 3))


@each_op
@pytest.mark.parametrize("rope", [LONG, DYNAMIC], ids=["LongRope", "Dynamic"])
def test_seq_len_must_be_above_the_positions(op, rope):
    for positions in (None, np.arange(4), jnp.arange(4), jnp.arange(4, dtype=jnp.uint8), jnp.arange(4.0)):
        for seq_len in (3, jnp.int32(3)):
            call = lambda at=positions, seq_len=seq_len: op(at, rope, seq_len=seq_len)  # noqa: E731
            assert_always_refused(call, "seq_len is 3")
    assert_close(op(None, rope, seq_len=4)[:, :, -1], oracle.rotate(X, inv_freq=rope.inv_freq(4))[:, :, -1])


def test_seq_len_must_cover_each_sequences_offset():
    positions = np.int32([[0, 1, 2, 3], [5, 6, 7, 8]])
    assert_refused(lambda: apply_rope(X, None, LONG, offset=5, seq_len=8), "seq_len", "reach 8")
    assert_refused(lambda: apply_rope(X, positions, LONG, offset=np.int32([0, 9]), seq_len=17), "reach 17")
    assert_refused(lambda: apply_rope(X, None, LONG, offset=2**31 - 1, seq_len=9), f"reach {2**31 + 2}")
    assert_traces(lambda: apply_rope(X, positions, LONG, offset=np.int32([9, 0]), seq_len=13))
    assert_traces(lambda: apply_rope(X, positions, LONG, offset=-5.5, seq_len=3))


def test_seq_len_is_not_checked_where_it_is_not_read():
    assert_traces(lambda: apply_rope(X, None, Rope(8, scaling=Linear(2)), seq_len=1))
    assert_traces(lambda: apply_rope(X, None, LONG, inv_freq=LONG.inv_freq(1), seq_len=1))


def test_seq_len_must_be_above_the_positions_of_tables():
    positions = jnp.arange(4)
    assert_always_refused(lambda: LONG.cos_sin(positions, 3), "seq_len")
    assert_close(LONG.cos_sin(positions, 4)[0], np.cos(np.arange(4)[:, None] * oracle.f64(LONG.inv_freq(4))))


def test_seq_len_in_cached_decoding_covers_the_visible_rows_alone():
    def decode(seq_len, **options):
        return with_rope(lambda q, k, mask: k, LONG, seq_len=seq_len, **options)(X[:, :1], X, mask=np.arange(4) < 2)

    assert_close(decode(2)[:, :2], oracle.rotate(X[:, :2], inv_freq=LONG.inv_freq(2)))
    assert_refused(lambda: decode(1), "seq_len")
    assert_always_refused(lambda: decode(2, positions=np.int32([2])), "seq_len")


@each_op
def test_a_grids_rope_needs_positions(op):
    rope, positions = Rope.axial((4, 4)), integers((2, 1, 4))
    assert_always_refused(lambda: op(None, rope), "positions", "grid_positions")
    expected = oracle.rotate(X, positions, axes=rope.axes, inv_freq=rope.inv_freq())
    assert_close(op(positions, rope)[:, :, -1], expected[:, :, -1])
    assert_traces(lambda: op(None, Rope.multimodal(8, (2, 1, 1))))


def needs_positions(rope):
    x = jax.ShapeDtypeStruct((1, 1, 1, rope.dim), np.float32)
    try:
        jax.eval_shape(lambda x: apply_rope(x, None, rope, offset=1, implementation="native"), x)
    except ValueError as error:
        assert "grid" in str(error)
        return True
    return False


def test_grids_are_told_by_their_frequencies():
    for rope in (Rope.axial((2, 2)), Rope.axial((0, 4, 4), scaling=Linear(2)), Rope.axial((4, 4), theta=1)):
        assert all(map(needs_positions, (rope, pickle.loads(pickle.dumps(rope)))))
    assert not needs_positions(Rope.axial((8,)))
    assert not needs_positions(Rope.multimodal(8, (2, 1, 1), frequencies=(-1, -0.1, 0, 0)))


def test_every_family_with_several_axes_is_told_apart():
    """Only the families that share one run of frequencies out by sections, and NeoMME, turn text by its index."""
    recorded = by_family("families.jsonl", "model_type") | by_family("diffusers.jsonl", "_class_name")
    found = {}
    for name, family in (FAMILIES | DIFFUSERS).items():
        if family.arrange:
            case = min(recorded[name], key=lambda case: case.get("variant") != "sparse")
            rope = Rope.from_config(case["config"], layer=0 if name == "neomme" else None)
            if rope.axes:
                found[name] = needs_positions(rope)
                assert found[name] == (not family.sections and name != "neomme"), name
    assert found["pixtral"] and found["WanTransformer3DModel"] and not found["ernie4_5_vl_moe_text"]


@pytest.mark.parametrize(
    "op",
    [
        apply_rope_qkv,
        lambda qkv, **options: apply_rope_joint([qkv], **options),
        lambda qkv, **options: jax_rope.apply_rope_and_cache(
            qkv, *[np.zeros((1, 9, qkv[1].shape[1], 8), np.float32)] * 2, np.arange(4), slots=np.arange(4), **options
        ),
    ],
    ids=["qkv", "joint", "cache"],
)
@pytest.mark.parametrize("counts", [{}, {"num_heads": 1}], ids=str)
def test_three_arrays_that_end_in_head_dim_need_a_layout(op, counts):
    x = X[0, :, : counts.get("num_heads", 2)]
    assert_refused(lambda: op((x, x, x), head_dim=8, **counts), "layout='shd'", "layout='bshd'")
    assert_refused(lambda: op((np.tile(x, 2), x, x), head_dim=8, gate=True, **counts), "layout='shd'")
    assert_close(op((x, x, x), head_dim=8, layout="shd", **counts)[0], oracle.rotate(x, layout="shd"))


def test_flat_arrays_with_one_reading_need_no_layout():
    x = X[:, :, 0]
    for options in ({"layout": "bshd"}, {"num_heads": 1}, {"num_kv_heads": 1}):
        assert_close(apply_rope_qkv((x, x, x), head_dim=8, **options)[0], oracle.rotate(X[:, :, :1]))
    assert_traces(lambda: apply_rope_qkv((FLAT, x, x), head_dim=8))
    assert_traces(lambda: project_qkv(x, [normal((8, 8))] * 3, head_dim=8))


def test_grouped_packing_needs_a_packed_array():
    stacked, cache, grouped = np.stack([X] * 3, axis=2), np.zeros_like(X), {"packing": "grouped", "num_heads": 2}
    for qkv in (stacked, (X, X, X)):
        assert_refused(lambda qkv=qkv: apply_rope_qkv(qkv, **grouped), "packing")
        assert_refused(lambda qkv=qkv: apply_rope_joint([qkv, qkv], **grouped), "packing")
        assert_refused(
            lambda qkv=qkv: jax_rope.apply_rope_and_cache(qkv, cache, cache, None, cache_index=0, **grouped), "packing"
        )
    assert_refused(lambda: project(None, ROPE, **grouped), "packing")
    by_head = stacked.swapaxes(2, 3)
    assert_refused(lambda: apply_rope_qkv(by_head, **grouped), "Reshape")
    assert_all_close(apply_rope_qkv(by_head.reshape(2, 4, 6, 8), **grouped), (*[oracle.rotate(X)] * 2, X))
    assert_traces(lambda: apply_rope_joint([stacked, by_head.reshape(2, 4, 48)], **grouped))


FLAGS = {
    "inverse": lambda flag: apply_rope(X, inverse=flag),
    "inplace": lambda flag: jax_rope.apply_rope_tables(X, *ROPE.cos_sin(np.arange(4)), per="pair", inplace=flag),
    "split_frames": lambda flag: mrope_positions([[0]], split_frames=flag),
    "use_scaled": lambda flag: llmc.precompute_freqs_cis(8, 4, use_scaled=flag),
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_is_not_read_by_truthiness(name):
    # None is split_frames' default, which leaves the choice to a config.
    for value in ["False", 2] + [None] * (name != "split_frames"):
        assert_refused(lambda value=value: jax.eval_shape(lambda: FLAGS[name](value)), name, "True or False")
    assert_traces(lambda: FLAGS[name](np.True_))
