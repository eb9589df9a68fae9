"""Each compat function against a NumPy statement of the kernel it replaces, and its refusals in its own names."""

import dataclasses
import functools
from collections.abc import Callable

import compat_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import (
    assert_all_close,
    assert_close,
    assert_same_bits,
    compile_for,
    kernel_calls,
    normal,
    run,
    with_vjp,
)
from jax.test_util import check_grads

from jax_rope.compat import apex, boostr, llmc, wall_x


@dataclasses.dataclass(frozen=True)
class Port:
    """A function and its reference, both taking the arrays to turn and then the tables."""

    function: Callable
    reference: Callable
    x_shapes: list
    table_shapes: list

    def arrays(self, dtype="float32", table_dtype="float32", batch=()):
        xs = [normal((*batch, *shape), dtype) for shape in self.x_shapes]
        tables = [normal((*batch, *shape), table_dtype, 1 + i) for i, shape in enumerate(self.table_shapes)]
        return xs, tables

    def using(self, implementation):
        return functools.partial(self.function, implementation=implementation)


def inserting(function, index, *values, **keywords):
    """Fixes the arguments that are not float arrays, from position `index` on."""
    return lambda *args, **options: function(*args[:index], *values, *args[index:], **keywords, **options)


def multimodal(convention, sections=(2, 3, 3), q=(2, 3, 5, 16), k=(2, 1, 5, 16), table=(3, 2, 5, 16)):
    pair = wall_x.multimodal_rope, reference.multimodal_rope
    return Port(*(inserting(f, 4, sections, convention=convention) for f in pair), [q, k], [table] * 2)


def plain(t, table):
    return Port(apex.fused_apply_rotary_pos_emb, reference.apex_plain, [t], [table])


def cached(t, table):
    return Port(apex.fused_apply_rotary_pos_emb_cached, reference.apex_cached, [t], [table] * 2)


def thd(t, cu_seqlens, table):
    pair = apex.fused_apply_rotary_pos_emb_thd, reference.apex_thd
    return Port(*(inserting(f, 1, np.array(cu_seqlens, np.int32)) for f in pair), [t], [table])


def image(b, img_h, img_w, h, d, spare):
    pair = apex.fused_apply_rotary_pos_emb_2d, reference.apex_2d
    tables = [(1, side + spare, 1, d // 2) for side in (img_h, img_h, img_w, img_w)]
    return Port(*(inserting(f, 1, img_h, img_w) for f in pair), [(b, img_h * img_w, h, d)], tables)


def conjugate(x, freqs_cis, transpose=False):
    return reference.llmc_forward(x, freqs_cis, not transpose)


BOOSTR_SHAPES = [(2, 3, 5, 12)], [(7, 6), (7, 6)]
PORTS = {
    "wall_x": multimodal("wall_x"),
    "qwen2_vl": multimodal("qwen2_vl", table=(3, 1, 5, 16)),
    "apex": plain((5, 2, 3, 16), (7, 1, 1, 12)),
    "apex_cached": cached((5, 2, 3, 16), (7, 1, 1, 8)),
    "apex_thd": thd((9, 3, 16), [0, 0, 2, 2, 7, 7], (5, 1, 1, 12)),
    "apex_2d": image(2, 3, 4, 2, 16, spare=1),
    "llmc_forward": Port(llmc.rope_forward, reference.llmc_forward, [(2, 5, 3, 12)], [(7, 12)]),
    "llmc_backward": Port(llmc.rope_backward, conjugate, [(2, 5, 3, 12)], [(5, 6, 2)]),
    "boostr": Port(boostr.apply_rope, reference.boostr_half, *BOOSTR_SHAPES),
    "boostr_interleaved": Port(boostr.apply_rope_interleaved, reference.boostr_interleaved, *BOOSTR_SHAPES),
    "boostr_yarn": Port(
        inserting(boostr.apply_rope_yarn, 3, 1.3), inserting(reference.boostr_half, 3, 1.3), *BOOSTR_SHAPES
    ),
    "boostr_yarn_traced": Port(boostr.apply_rope_yarn, reference.boostr_half, [(2, 3, 5, 12)], [(7, 6), (7, 6), ()]),
}
every_port = pytest.mark.parametrize("port", PORTS.values(), ids=PORTS)


def check_value_and_transpose(port, implementation, dtype, table_dtype="float32"):
    xs, tables = port.arrays(dtype, table_dtype)
    cotangents = [normal(x.shape, dtype, seed=9) for x in xs]

    def both(xs, tables, cotangents):
        function = port.using(implementation)
        return with_vjp(lambda *xs: jax.tree.leaves(function(*xs, *tables)))(cotangents, *xs)

    ys, gradients = run(implementation, both, xs, tables, cotangents)
    assert {y.dtype for y in (*ys, *gradients)} == {jnp.dtype(dtype)}
    assert_all_close(ys, port.reference(*xs, *tables))
    assert_all_close(gradients, port.reference(*cotangents, *tables, transpose=True))


@every_port
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_value_and_gradient(port, dtype, implementation):
    check_value_and_transpose(port, implementation, dtype)


@pytest.mark.parametrize("name", ["wall_x", "apex_cached", "apex_2d", "llmc_backward", "boostr", "boostr_yarn_traced"])
def test_16_bit_tables_of_another_dtype_round_once(name, implementation):
    check_value_and_transpose(PORTS[name], implementation, "float16", "bfloat16")


@pytest.mark.parametrize("rows", [(3, 3, 4, 4), (3, 5, 9, 4), (12, 12, 12, 12)])
@pytest.mark.parametrize("dtypes", [("float32",) * 4, ("bfloat16", "float32", "float16", "bfloat16")])
def test_each_of_the_2d_tables_has_its_own_rows_and_dtype(rows, dtypes, implementation):
    port, x = PORTS["apex_2d"], normal((2, 12, 2, 16))
    tables = [normal((1, rows[i], 1, 8), dtypes[i], seed=i) for i in range(4)]
    assert_close(run(implementation, port.using(implementation), x, *tables), port.reference(x, *tables))


@pytest.mark.parametrize("name", ["apex", "apex_thd"])
def test_float32_angles_are_exact_for_float64_input(name, implementation, x64):
    check_value_and_transpose(PORTS[name], implementation, "float64")


APEX_SEQUENCES = [0, 400, 542, 711, 727, 752, 1270, 1426, 1450, 1954, 2044, 2048]


@pytest.mark.parametrize(
    ("port", "dtype", "table_dtype"),
    [
        (plain((128, 2, 64, 128), (128, 1, 1, 128)), "float32", "float32"),
        (plain((64, 2, 64, 256), (64, 1, 1, 128)), "float16", "float32"),
        (cached((128, 2, 64, 128), (128, 1, 1, 64)), "bfloat16", "bfloat16"),
        (cached((64, 2, 64, 256), (64, 1, 1, 256)), "float16", "float32"),
        (thd((2048, 8, 128), APEX_SEQUENCES, (518, 1, 1, 64)), "bfloat16", "float32"),
        (thd((2048, 4, 256), APEX_SEQUENCES, (2048, 1, 1, 256)), "float32", "float32"),
        (image(2, 32, 64, 4, 128, spare=3), "bfloat16", "bfloat16"),
        (image(1, 64, 32, 4, 256, spare=0), "float32", "float32"),
        (
            multimodal("wall_x", (16, 24, 24), (2, 16, 33, 128), (2, 2, 33, 128), (3, 2, 33, 128)),
            *["bfloat16"] * 2,
        ),
    ],
)
def test_the_originals_own_widths_and_lengths(port, dtype, table_dtype):
    check_value_and_transpose(port, "native", dtype, table_dtype)


@every_port
def test_table_gradients(port, implementation):
    xs, tables = port.arrays()
    cotangents = [normal(x.shape, seed=9) for x in xs]

    def loss(function, tables):
        ys = jax.tree.leaves(function(*xs, *tables))
        return sum((y * cotangent).sum() for y, cotangent in zip(ys, cotangents, strict=True))

    def nudged(i, table):
        return loss(port.reference, [*tables[:i], table, *tables[i + 1 :]])

    def value_and_gradient(tables):
        return jax.value_and_grad(functools.partial(loss, port.using(implementation)))(tables)

    _, gradients = run(implementation, value_and_gradient, tables)
    for i, gradient in enumerate(gradients):
        assert_close(gradient, oracle.numeric_gradient(functools.partial(nudged, i), tables[i]))


@pytest.mark.parametrize("name", ["wall_x", "apex_thd", "llmc_forward"])
def test_second_derivatives_in_both_modes(name):
    xs, tables = PORTS[name].arrays()
    with jax.numpy_dtype_promotion("standard"):
        check_grads(jax.jit(PORTS[name].using("native")), (*xs, *tables), order=2, eps=1e-2)


@every_port
def test_vmap_over_arrays_tables_or_both(port, implementation):
    xs, tables = port.arrays(batch=(2,))

    def pick(arrays, i):
        return [array[i] for array in arrays]

    def mapped(xs, tables):
        def function(xs, tables):
            return jax.tree.leaves(port.using(implementation)(*xs, *tables))

        every_pair = jax.vmap(jax.vmap(function, (None, 0)), (0, None))
        return every_pair(xs, tables), jax.vmap(function)(xs, tables)

    every_pair, in_step = run(implementation, mapped, xs, tables)
    for i, j in np.ndindex(2, 2):
        expected = port.reference(*pick(xs, i), *pick(tables, j))
        assert_all_close(pick(every_pair, (i, j)), expected)
        if i == j:
            assert_all_close(pick(in_step, i), expected)


@every_port
def test_eagerly_on_numpy_arrays(port):
    xs, tables = port.arrays()
    assert_all_close(port.function(*xs, *tables), port.reference(*xs, *tables))


@every_port
def test_one_kernel_passes_over_the_arrays(port):
    xs, tables = port.arrays()
    assert kernel_calls(compile_for(port.function, *xs, *tables)).count("jax_rope_rotate_v2") == 1


@pytest.mark.parametrize(
    "port",
    [
        multimodal("wall_x", q=(2, 3, 0, 16), k=(2, 1, 0, 16), table=(3, 2, 0, 16)),
        plain((0, 2, 3, 16), (0, 1, 1, 16)),
        cached((5, 0, 3, 16), (5, 1, 1, 16)),
        thd((0, 3, 16), [0], (4, 1, 1, 16)),
        image(2, 0, 4, 2, 16, spare=0),
        dataclasses.replace(PORTS["llmc_forward"], x_shapes=[(2, 0, 3, 12)]),
        dataclasses.replace(PORTS["boostr"], x_shapes=[(2, 0, 5, 12)]),
    ],
)
def test_empty_arrays(port, implementation):
    xs, tables = port.arrays()
    ys = jax.tree.leaves(port.using(implementation)(*xs, *tables))
    assert [y.shape for y in ys] == port.x_shapes


@pytest.mark.parametrize("sections", [[1, 1, 1], (1, 1, 1), np.ones(3, np.uint8)], ids=type)
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [-39, -48, -114, 28, 75, 108]), ({"convention": "qwen2_vl"}, [-39, -96, -171, 14, 50, 108])],
)
def test_section_conventions_by_hand(sections, options, expected, implementation):
    x = np.arange(1, 7, dtype=np.float32).reshape(1, 1, 1, 6)
    cos = np.repeat(np.float32([1, 2, 3]), 6).reshape(3, 1, 1, 6)
    for y in wall_x.multimodal_rope(x, x, cos, 10 * cos, sections, **options, implementation=implementation):
        assert y.ravel().tolist() == expected


GRIDS = [[1, 2, 4], [2, 6, 2], [0, 4, 4], [1, 4, 6]]


def test_patch_order_by_hand(implementation):
    angles = wall_x.rot_pos_emb(np.ones(1, np.float32), [[1, 2, 4]], 2, implementation=implementation)
    assert angles.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1], [0, 2], [0, 3], [1, 2], [1, 3]]


@pytest.mark.parametrize(("merge", "dtype"), [(1, "int32"), (2, "int64")])
def test_patch_angles(merge, dtype, implementation):
    inv_freq = normal((5,))
    angles = wall_x.rot_pos_emb(inv_freq, np.array(GRIDS, dtype), merge, implementation=implementation)
    assert_close(angles, reference.rot_pos_emb(inv_freq, GRIDS, merge), "float32", tolerance=0)


def test_traced_grids_are_floored_and_padded_in_one_launch(implementation):
    inv_freq, grids = normal((5,)), np.int32([[[1, 3, 5], [2, 2, 2]], [[1, 4, 4], [0, 0, 0]]])
    function = functools.partial(
        wall_x.rot_pos_emb, spatial_merge_size=2, total_tokens=20, implementation=implementation
    )
    assert len(kernel_calls(compile_for(function, inv_freq, grids[0]))) == (implementation == "native")
    mapped = run(implementation, jax.vmap(function, (None, 0)), inv_freq, grids)
    for angles, grid in zip(mapped, grids, strict=True):
        assert_close(angles, np.pad(reference.rot_pos_emb(inv_freq, grid, 2), ((0, 4), (0, 0))))


def test_patch_angles_have_derivatives(implementation):
    function = jax.jit(lambda inv_freq: wall_x.rot_pos_emb(inv_freq, GRIDS, 2, implementation=implementation))
    with jax.numpy_dtype_promotion("standard"):
        check_grads(function, (normal((3,)),), order=1, eps=1e-1)


def test_no_grids_give_no_angles(implementation):
    grids = np.zeros((0, 3), np.int32)
    assert wall_x.rot_pos_emb(normal((5,)), grids, 2, implementation=implementation).shape == (0, 10)


def test_transpose_output_memory_changes_no_value():
    for port in PORTS["apex"], PORTS["apex_cached"]:
        xs, tables = port.arrays()
        assert_same_bits(port.function(*xs, *tables, True), port.function(*xs, *tables))


def packed(implementation):
    return functools.partial(apex.fused_apply_rotary_pos_emb_thd, implementation=implementation)


def test_tokens_past_the_last_sequence_pass_through(implementation):
    t, cotangent, freqs = normal((6, 2, 8)), normal((6, 2, 8), seed=1), normal((2, 1, 1, 8))

    def both(cu_seqlens):
        return with_vjp(lambda t: packed(implementation)(t, cu_seqlens, freqs))(cotangent, t)

    y, (gradient,) = run(implementation, both, np.int32([0, 2, 4]))
    assert_close(y, reference.apex_thd(t, [0, 2, 4], freqs))
    assert_same_bits((y[4:], gradient[4:]), (t[4:], cotangent[4:]))


def test_a_traced_sequence_longer_than_the_table_gives_nan_in_the_span(implementation):
    t, freqs = normal((6, 2, 8)), normal((3, 1, 1, 4))
    y = run(implementation, packed(implementation), t, np.int32([0, 5, 6]), freqs)
    longer = np.concatenate([freqs, np.full((2, 1, 1, 4), np.nan)])
    assert_close(y, reference.apex_thd(t, [0, 5, 6], longer))


def test_nonsense_in_traced_cu_seqlens_reads_only_rows_of_the_table(implementation):
    t, freqs = normal((6, 1, 8)), normal((3, 1, 1, 8))
    nonsense = np.int32([[0, 5, 2], [-4, 2, 2**31 - 1], [3, 3, 1], [-(2**31), 0, 99]])
    ys = run(implementation, jax.vmap(packed(implementation), (None, 0, None)), t, nonsense, freqs)
    possible = np.stack([t, *(reference.turn(t, np.cos(row), np.sin(row)) for row in freqs)])
    for y in ys:
        assert np.all(np.isclose(y, possible, atol=1e-5).all(-1).any(0) | np.isnan(y).all(-1))


@pytest.mark.parametrize("use_scaled", [False, True])
def test_llmc_table(use_scaled):
    table = np.asarray(llmc.precompute_freqs_cis(128, 9000, 500_000.0, use_scaled))
    inv_freq = reference.llmc_frequencies(128, 500_000.0, use_scaled).astype(np.float32)
    expected = np.stack(oracle.cos_sin(np.arange(9000)[:, None], inv_freq), axis=-1)
    assert_close(table, expected.reshape(9000, 128), "float32", tolerance=2e-6)


def test_llmc_scaled_frequencies_by_hand():
    rows = np.array([1, 30, 2000, 100_000])  # where each pair has turned by about a radian
    table = np.asarray(llmc.precompute_freqs_cis(8, 100_001, 500_000.0, use_scaled=True))
    cos, sin = table.reshape(-1, 4, 2)[rows, range(4)].T
    expected = [1, 3.760603e-2, 5.248462e-4, 6.647870e-6]
    np.testing.assert_allclose(np.arctan2(sin, cos) / rows, expected, rtol=2e-6)
    assert llmc.precompute_freqs_cis(8, 0).shape == (0, 8)


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


X = ones(2, 3, 4, 8)
GOOD = {
    wall_x.multimodal_rope: {
        "q": X,
        "k": X,
        "cos": ones(3, 2, 4, 8),
        "sin": ones(3, 2, 4, 8),
        "mrope_section": [2, 1, 1],
    },
    wall_x.rot_pos_emb: {"inv_freq": ones(4), "grid_thw": [[1, 2, 4]], "spatial_merge_size": 2},
    apex.fused_apply_rotary_pos_emb: {"t": X, "freqs": ones(2, 1, 1, 8)},
    apex.fused_apply_rotary_pos_emb_cached: {"t": X, "cos_": ones(2, 1, 1, 8), "sin_": ones(2, 1, 1, 8)},
    apex.fused_apply_rotary_pos_emb_thd: {
        "t": ones(6, 2, 8),
        "cu_seqlens": [0, 2, 6],
        "freqs": ones(4, 1, 1, 8),
    },
    apex.fused_apply_rotary_pos_emb_2d: {
        "t": ones(1, 6, 2, 8),
        "img_h": 2,
        "img_w": 3,
        **dict.fromkeys(["cos_h", "sin_h", "cos_w", "sin_w"], ones(1, 3, 1, 4)),
    },
    llmc.precompute_freqs_cis: {"dim": 8, "end": 4},
    llmc.rope_forward: {"x": X, "freqs_cis": ones(3, 8)},
    llmc.rope_backward: {"dout": X, "freqs_cis": ones(3, 4, 2)},
    boostr.apply_rope: {"x": X, "cos_cache": ones(4, 4), "sin_cache": ones(4, 4)},
    boostr.apply_rope_interleaved: {"x": X, "cos_cache": ones(4, 4), "sin_cache": ones(4, 4)},
    boostr.apply_rope_yarn: {"x": X, "cos_cache": ones(4, 4), "sin_cache": ones(4, 4), "attn_scale": 2},
}
BAD = {
    wall_x.multimodal_rope: [
        ("q", X[0], r"q must have shape \[B, H, S, D\]"),
        ("k", ones(2, 3, 5, 8), r"k must have shape \[2, K, 4, 8\]"),
        ("cos", ones(3, 4, 8), "cos must have shape"),
        ("sin", ones(3, 2, 4, 4), "sin must have shape"),
        ("sin", ones(3, 5, 4, 8), "sin"),
        ("mrope_section", [4, 2, 2], "must sum to 4"),
        ("mrope_section", [2, 2], "three non-negative integers"),
        ("mrope_section", [5, -1, 0], "three non-negative integers"),
        ("mrope_section", [1.5, 1.5, 1], "three non-negative integers"),
        ("convention", "qwen", "'wall_x', 'qwen2_vl'"),
    ],
    wall_x.rot_pos_emb: [
        ("inv_freq", ones(2, 2), "inv_freq"),
        ("grid_thw", [[1, 3, 4]], "merge"),
        ("grid_thw", [[1, -2, 4]], "grid_thw"),
        ("grid_thw", [[2, 4]], "grid_thw"),
        ("spatial_merge_size", 0, "merge"),
        ("total_tokens", 7, "total_tokens"),
    ],
    apex.fused_apply_rotary_pos_emb: [
        ("t", X.astype(np.int32), "t must be float32"),
        ("freqs", ones(2, 8), r"freqs must have shape \[s, 1, 1, d2\]"),
        ("freqs", ones(2, 3, 1, 8), r"freqs must have shape \[s, 1, 1, d2\]"),
        ("freqs", ones(1, 1, 1, 8), "freqs has 1 rows, but 2"),
        ("freqs", ones(2, 1, 1, 10), "at most the head width"),
        ("freqs", ones(2, 1, 1, 3), "must be even"),
        ("freqs", ones(2, 1, 1, 8, dtype="bfloat16"), "compute freqs in float32"),
    ],
    apex.fused_apply_rotary_pos_emb_cached: [
        ("cos_", ones(1, 1, 1, 8), "cos_ has 1 rows, but 2"),
        ("sin_", ones(2, 1, 1, 4), "sin"),
    ],
    apex.fused_apply_rotary_pos_emb_thd: [
        ("t", X, r"t must have shape \[T, h, d\]"),
        ("cu_seqlens", [0, 1, 6], "freqs has 4 rows, but 5"),
        ("cu_seqlens", [0, 4, 2], "cu_seqlens"),
        ("cu_seqlens", [2, 4, 6], "cu_seqlens"),
        ("cu_seqlens", [0, 4, 7], "cu_seqlens"),
        ("cu_seqlens", [0.0, 2.0, 6.0], "cu_seqlens"),
    ],
    apex.fused_apply_rotary_pos_emb_2d: [
        ("img_h", 3, r"3 \* 3 tokens"),
        ("img_h", -2, "img_h must be at least 0"),
        ("img_w", 3.0, "img_w must be an int"),
        ("t", ones(1, 6, 2, 6), "multiple of 4"),
        ("sin_w", ones(1, 2, 1, 4), "sin_w has 2 rows, but 3"),
        ("cos_h", ones(1, 3, 1, 8), r"cos_h must have shape \[1, rows, 1, 4\]"),
    ],
    llmc.precompute_freqs_cis: [("dim", 7, "dim"), ("end", -1, "end"), ("end", 2.5, "end")],
    llmc.rope_forward: [
        ("x", ones(2, 3, 4, 7), "multiple of 2"),
        ("freqs_cis", ones(2, 8), "freqs_cis has 2 rows, but 3"),
        ("freqs_cis", ones(3, 4), r"freqs_cis must have shape \[end, 8\]"),
        ("freqs_cis", ones(3, 8, dtype="complex64"), "must be float32"),
    ],
    llmc.rope_backward: [("freqs_cis", ones(3, 2, 4), r"\[end, 4, 2\]"), ("dout", X[0], "dout must")],
    boostr.apply_rope: [
        ("x", X[0], r"x must have shape \[B, H, S, D\]"),
        ("x", ones(2, 3, 4, 7), "multiple of 2"),
        ("x", X.astype(np.int32), "must be float32"),
        ("x", X.astype(np.float64), "float32, float16 or bfloat16"),
        ("cos_cache", ones(4, 8), r"cos_cache must have shape \[rows, 4\]"),
    ],
    boostr.apply_rope_interleaved: [("sin_cache", ones(3, 4), "sin_cache has 3 rows, but 4")],
    boostr.apply_rope_yarn: [("attn_scale", ones(4), "attn_scale must be a real scalar")],
}


@pytest.mark.parametrize(
    ("function", "name", "value", "message"),
    [
        pytest.param(function, *row, id=f"{function.__name__}-{row[0]}")
        for function, rows in BAD.items()
        for row in rows
    ],
)
def test_one_bad_argument_is_refused_at_trace_time(function, name, value, message, x64):
    jax.eval_shape(lambda: function(**GOOD[function]))
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: function(**GOOD[function] | {name: value}))


@pytest.mark.parametrize(
    ("function", "name", "message"),
    [
        (wall_x.multimodal_rope, "mrope_section", "mrope_section must be static"),
        (wall_x.rot_pos_emb, "grid_thw", "total_tokens"),
        (apex.fused_apply_rotary_pos_emb_2d, "img_h", "img_h .* cannot be traced"),
    ],
)
def test_a_traced_argument_that_fixes_a_shape_is_refused(function, name, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda value: function(**GOOD[function] | {name: value}), GOOD[function][name])
