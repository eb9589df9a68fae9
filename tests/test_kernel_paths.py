"""A short walk through every path of the native kernels, for the sanitizers. Each case is one program.

Widths choose the kernel: half a block of the span and the rest of the head are multiples of 16 bytes, of
8, of 4, or of none. Few tokens and many take different launch shapes, and the sizes divide no tile.
"""

import compat_reference
import jax
import numpy as np
import oracle
import pytest
from checks import SUM_TOLERANCE, Norm, check_cache, check_qkv, check_rope, check_tables, named
from helpers import assert_close, integers, normal, run, with_vjp

from jax_rope import RMSNorm, apply_rope, apply_rope_tables, grid_positions, packed_positions
from jax_rope.compat import apex

BF16 = dict(dtype="bfloat16")
MANY = dict(b=3, s=1031, heads=(7, 1), dtype="bfloat16")
FULL = dict(MANY, heads=(47, 7))  # Many waves of blocks on an H200.
INTERLEAVED = dict(pairing="interleaved")
FLOAT8 = dict(cache_dtype="float8_e4m3fn")
SECTIONS = (0,) * 16 + (1,) * 24 + (2,) * 24

ROPE = {
    "16 bytes, few": dict(BF16, d=128, heads=(7, 1), offset=np.int32([3, -5])),
    "16 bytes, few, float32, blocks": dict(d=64, blocks=2, layout="sbhd", heads=(3,), positions=None),
    "16 bytes, many": dict(MANY, d=128, axes=SECTIONS),
    "16 bytes, many, partial": dict(MANY, **INTERLEAVED, d=128, dim=64, span="front", layout="bhsd"),
    "16 bytes, many, in place": dict(MANY, d=(192, 64), dim=64, span="back", inplace=True, layout="sbhd"),
    "16 bytes, many, float32": dict(MANY, **INTERLEAVED, dtype="float32", d=64, positions=normal((1031,))),
    "16 bytes, many, batch among the heads": dict(MANY, d=128, layout="sbhd", positions=None),
    "16 bytes, many, few heads": dict(MANY, d=128, heads=(1, 1)),
    "16 bytes, many, few heads, partial": dict(
        MANY, **INTERLEAVED, dtype="float32", d=48, dim=32, span="back", heads=(3, 1)
    ),
    "16 bytes, many, few heads, batch among them": dict(MANY, b=19, d=64, heads=(2, 1), positions=None),
    "16 bytes, inv_freq by head": dict(dtype="float16", d=80, heads=(5, 5), inv_freq=normal((5, 40))),
    "8 bytes, few, in place": dict(BF16, d=96, dim=24, span="front", inplace=True, layout="bhsd"),
    "8 bytes, few, float32": dict(INTERLEAVED, d=22, dim=20, span="back", inverse=True, scale=2.0),
    "8 bytes, many": dict(MANY, dtype="float16", d=72, heads=(11, 2)),
    "4 bytes, few": dict(BF16, d=20),
    "4 bytes, many": dict(MANY, **INTERLEAVED, dtype="float16", d=102, dim=100, span="back"),
    "scalar, few, in place": dict(BF16, d=21, dim=6, span="back", inplace=True),
    "scalar, many": dict(MANY, **INTERLEAVED, dtype="float32", d=51, dim=50, span="front"),
    "float64": dict(dtype="float64", d=64, blocks=2, axes=(0,) * 16 + (1,) * 16),
    "very wide": dict(BF16, d=4096, heads=(2, 1)),
    "two dtypes": dict(dtype=("bfloat16", "float32"), d=64),
    "six arrays": dict(BF16, d=64, heads=(1, 2, 3, 4, 5, 6)),
}

NORM = {
    "16 bytes, few": dict(BF16, d=128, heads=(7, 1), norm=Norm("bfloat16", weight_offset=1.0)),
    "16 bytes, many": dict(MANY, d=128, layout="bhsd"),
    "16 bytes, several tiles a block": dict(BF16, b=1, s=2203, d=128, heads=(39, 8)),
    "16 bytes, many, batch among the heads": dict(MANY, d=64, layout="sbhd", positions=None),
    "16 bytes, many, few heads": dict(MANY, d=96, dim=32, span="front", heads=(1, 1)),
    "16 bytes, many, few heads, batch among them": dict(MANY, d=64, heads=(1, 1), layout="bhsd", positions=None),
    "16 bytes, many, 80 wide": dict(MANY, **INTERLEAVED, d=80, heads=(11, 2), norm=(Norm("float16"), None)),
    "16 bytes, 96 wide, partial": dict(dtype="float16", d=96, dim=32, span="front", norm=(None, Norm())),
    "16 bytes, 192 wide, in place": dict(BF16, d=(192, 64), dim=64, span="back", inplace=True),
    "16 bytes, float32, no weight": dict(d=256, blocks=2, layout="sbhd", norm=Norm(None)),
    "16 bytes, identity": dict(BF16, d=128, identity=True),
    "16 bytes, inv_freq by head": dict(d=64, heads=(3, 3), inv_freq=normal((3, 32))),
    "8 bytes, few": dict(BF16, **INTERLEAVED, d=72, layout="shd"),
    "8 bytes, layer norm": dict(BF16, d=72, norm=Norm(centered=True, bias="float32")),
    "16 bytes, float positions": dict(BF16, d=128, positions=normal((5,))),
    "8 bytes, many, partial": dict(MANY, d=96, dim=24, span="front"),
    "4 bytes": dict(BF16, d=22, dim=20, span="front"),
    "scalar, many": dict(MANY, dtype="float32", d=45, dim=6, span="back"),
    "scalar, identity, five arrays": dict(dtype="float16", d=7, identity=True, heads=(1, 2, 3, 4, 5)),
    "float64, in place": dict(dtype="float64", d=80, norm=Norm("float64"), inplace=True),
    "1040 wide": dict(BF16, d=1040),
    "4096 wide": dict(d=4096, dim=128, span="front"),
}

TABLES = {
    "16 bytes, many, by channel": dict(MANY, d=128, per="channel", rows=(3, 1031), axes=SECTIONS * 2),
    "16 bytes, few, by pair": dict(INTERLEAVED, d=64, per="pair", table_dtype="float16", rows=5, positions=None),
    "16 bytes, blocks": dict(BF16, d=64, per="channel", blocks=2, table_dtype="bfloat16", layout="bhsd"),
    "8 bytes, in place": dict(BF16, **INTERLEAVED, d=96, dim=24, span="back", per="channel", inplace=True),
    "scalar, float64": dict(dtype="float64", d=7, dim=6, span="front", per="channel", table_dtype="float64"),
}

QKV = {
    "16 bytes, many": dict(MANY, d=128, flat=True),
    "16 bytes, many, normed": dict(MANY, d=64, heads=(9, 3), packing="grouped", norm=Norm("bfloat16")),
    "16 bytes, few, normed": dict(INTERLEAVED, d=128, dim=64, span="front", layout="sbhd", norm=(None, Norm())),
    "16 bytes, identity": dict(BF16, d=64, identity=True, packing="grouped"),
    "8 bytes, normed": dict(dtype="float16", d=72, norm=Norm(), layout="bhsd"),
    "scalar, normed": dict(BF16, d=6, packing="grouped", norm=(Norm(), None)),
}

OUTSIDE = np.int32([[-1, 16, 0, 2**31 - 1, 15], [-(2**31), -16, 17, 6, -1]])
CACHE = {
    "16 bytes, few, slots outside": dict(BF16, d=128, norm=Norm(), slots=OUTSIDE),
    "16 bytes, many, past the end": dict(MANY, d=128, cache_index=np.int32([0, 9, -1])),
    "8 bytes, separate": dict(BF16, d=(96, 96, 72), dim=24, span="back", packing=None, cache_index=OUTSIDE - 10),
    "float8, few": dict(BF16, **FLOAT8, d=128, norm=Norm(), k_scale=np.float32([1e-3, 2]), v_scale=0.1),
    "float8, many": dict(MANY, **FLOAT8, **INTERLEAVED, d=80, packing="grouped", k_scale=0.5, v_scale=4e-3),
    "scalar, float8": dict(FLOAT8, d=10, k_scale=np.float32([1e-3, 2]), slots=OUTSIDE),
    "scalar, another dtype": dict(d=10, cache_dtype="float16", cache_index=6),
}


@pytest.mark.parametrize(**named(ROPE))
def test_rope(case):
    check_rope("native", **case)


@pytest.mark.parametrize(**named(NORM))
def test_norm(case):
    check_rope("native", **{"norm": Norm(), **case})


@pytest.mark.parametrize(**named(TABLES))
def test_tables(case):
    check_tables("native", **case)


@pytest.mark.parametrize(**named(QKV))
def test_qkv(case):
    check_qkv("native", **case)


@pytest.mark.parametrize(**named(CACHE))
def test_cache(case):
    check_cache("native", **case)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_launches_that_fill_the_gpu(layout):
    check_rope("native", **FULL, d=80, layout=layout)
    check_tables("native", **FULL | dict(dtype="float32"), d=48, per="pair", rows=(3, 1031), layout=layout)


@pytest.mark.gpu
def test_blocks_that_go_along_the_tokens():
    check_rope("native", **FULL | dict(b=1, s=4099, heads=(29, 4)), d=128, layout="bhsd", axes=SECTIONS)


def test_tables_of_a_grid():
    x, tables = normal((3, 35 * 31, 7, 64), "bfloat16"), [normal((1, 36, 1, 32), seed=seed) for seed in range(4)]
    y = run("native", lambda x, *tables: apex.fused_apply_rotary_pos_emb_2d(x, 35, 31, *tables), x, *tables)
    assert_close(y, compat_reference.apex_2d(x, 35, 31, *tables))


def test_positions_outside_a_table():
    positions = np.int32([3, 4, -1, 2**31 - 1, -(2**31)])
    check_tables("native", per="pair", d=(64, 35), dim=32, span="front", rows=4, positions=positions)


@pytest.mark.parametrize("d", [64, 6])
def test_norm_under_five_vmaps(d):
    """Levels alternate between operands, so no two neighbouring dimensions merge."""
    x, weight = normal((2, 3, 2, 2, 3, 2, d)), normal((2, 3, d))
    positions, cotangent = integers((2, 2, 2, 3)), normal((2, 2, 3, 3, 2, 2, 3, 2, d))

    def op(x, weight, positions):
        return apply_rope(x, positions, norm=RMSNorm(weight))

    for in_axes in [(0, None, 0), (0, None, None), (None, 0, None), (None, 0, 0), (0, None, None)]:
        op = jax.vmap(op, in_axes)

    def program(cotangent, x, weight, positions):
        return with_vjp(lambda x, weight: op(x, weight, positions))(cotangent, x, weight)

    y, (dx, dweight) = run("native", program, cotangent, x, weight, positions, kernels=2)
    expected_dx, expected_dweight = np.zeros(x.shape), np.zeros(weight.shape)
    for index in np.ndindex(y.shape[:5]):
        i, j, k, m, n = index
        assert_close(y[index], oracle.rotate(oracle.rms_norm(x[i, m, n], weight[j, k]), positions[j, n]))
        turned = oracle.rotate(cotangent[index], positions[j, n], transpose=True)
        gradients = oracle.rms_norm_vjp(x[i, m, n], turned, weight[j, k])
        expected_dx[i, m, n] += gradients[0]
        expected_dweight[j, k] += gradients[1]
    assert_close(dx, expected_dx)
    assert_close(dweight, expected_dweight, tolerance=SUM_TOLERANCE)


def test_tables_under_four_vmaps():
    x, cos, sin = normal((2, 2, 3, 2, 64), "bfloat16"), normal((3, 4, 32)), normal((2, 4, 32))
    positions = integers((3, 2, 3), 0, 4)

    def op(x, cos, sin, positions):
        return apply_rope_tables(x, cos, sin, per="pair", positions=positions)

    for level in reversed(range(4)):
        op = jax.vmap(op, tuple(0 if operand == level else None for operand in range(4)))
    y = run("native", op, x, cos, sin, positions)
    for i, j, k, m in np.ndindex(y.shape[:4]):
        assert_close(y[i, j, k, m], oracle.rotate_tables(x[i], cos[j], sin[k], per="pair", positions=positions[m]))


def test_positions():
    cu_seqlens, offsets = np.cumsum([0, *integers((1100,), 0, 9)], dtype=np.int32), integers((1100,))
    grids = integers((1100, 3), 0, 5)

    def program(cu_seqlens, offsets, grids):
        return packed_positions(cu_seqlens, 5003, offsets=offsets), grid_positions(grids, 2, total_tokens=9001)

    packed, grid = run("native", program, cu_seqlens, offsets, grids, kernels=2)
    np.testing.assert_array_equal(packed, oracle.packed_positions(cu_seqlens, 5003, offsets))
    np.testing.assert_array_equal(grid, oracle.grid_positions(grids, 2, 9001))


def test_positions_stay_inside_their_buffers_given_nonsense():
    """Only the well-formed first entries have a specified result."""
    cu_seqlens = np.int32([[0, 2, 2**31 - 1, 2**31 - 1], [7, -(2**31), 2**31 - 1, -3]])
    grids = np.int32([[[1, 2, 2], [2**31 - 1] * 3, [2**16] * 3], [[-1, 4, 4], [1, -2, -2], [-(2**31)] * 3]])

    def program(cu_seqlens, grids):
        return packed_positions(cu_seqlens, 37), grid_positions(grids, 2, total_tokens=37)

    packed, grid = run("native", jax.vmap(program), cu_seqlens, grids, kernels=2)
    assert (packed[0, :3].tolist(), grid[0, :, :4].tolist()) == ([0, 1, 0], [[0, 0, 1, 1], [0, 1, 0, 1]])
