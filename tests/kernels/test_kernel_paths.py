"""Every path of the native kernels. Each case is one program.

A short walk through them comes first, for the sanitizers. Then come real models' norms, gates, tables and caches at
their own sizes, by which the CUDA kernels choose a path. Those run three times, and must give the same bits.
"""

import compat_reference
import jax
import numpy as np
import oracle
import pytest
from checks import (
    SUM_TOLERANCE,
    Norm,
    Scaled,
    Table,
    check_cache,
    check_latent,
    check_qkv,
    check_rope,
    check_tables,
    named,
)
from helpers import assert_close, integers, normal, run, with_vjp
from kernel_cases import CACHE, FULL, INTERLEAVED, NORM, QKV, ROPE, SECTIONS, STEPS, TABLES, sized
from sampling import FLOAT8

from jax_rope import RMSNorm, apply_rope, apply_rope_tables, grid_positions, packed_positions
from jax_rope.compat import apex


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


gpu, model_sized = pytest.mark.gpu, pytest.mark.model_sized
TOKENS = {
    "3 tokens": (1, 3),
    "1 token": pytest.param((1, 1), marks=gpu),
    "64 tokens": pytest.param((64, 1), marks=gpu),
    "many tokens": pytest.param(None, marks=gpu),
}


@pytest.fixture(params=TOKENS.values(), ids=list(TOKENS))
def tokens(request):
    return request.param


@model_sized
@pytest.mark.parametrize(**named(STEPS))
def test_a_models_step(case, tokens):
    check_qkv("native", **sized(case, tokens))


@pytest.mark.gpu
@model_sized
def test_a_gate_with_enough_tokens_for_the_backward_pass_to_run_its_jobs_in_turn():
    check_qkv("native", **sized(STEPS["Qwen3.5"] | {"heads": (9, 1)}, (1, 4231)))


@model_sized
@pytest.mark.parametrize("table", [None, Table("channel", "1s")], ids=["rope", "tables"])
def test_text_and_image_joined(table, tokens):
    case = sized(dict(INTERLEAVED, heads=(24, 24), d=128, norm=[Norm("bfloat16")] * 2, table=table), tokens)
    check_qkv("native", **case | dict(s=(case["s"] // 8 + 1, case["s"])))


CACHES = {
    "bhsd": dict(cache_layout="bhsd", cache_index=2),
    "shbd, int8": dict(cache_layout="shbd", cache_index=1, cache_dtype="int8", k_scale=0.05, v_scale=0.03),
    "lbshd, scaled": dict(cache_layout="lbshd", cache_index=3, layer=1, cache_dtype=Scaled()),
    "bl2shd": dict(cache_layout="bl2shd", cache_index=0, layer=2),
    "ps(h2)d, scaled float8": dict(cache_layout="ps(h2)d", cache_dtype=Scaled(FLOAT8, "bfloat16", keepdims=True)),
    "psh2d, gated": dict(STEPS["Qwen3.5"], cache_layout="psh2d"),
    "hpsd, all heads, scaled": dict(STEPS["OLMo-2 32B"], cache_layout="hpsd", cache_dtype=Scaled()),
    "p2hsd, norm on v, scaled": dict(STEPS["Gemma-4"], cache_layout="p2hsd", cache_dtype=Scaled()),
    "80 wide, scaled": dict(d=80, dim=32, span="front", cache_dtype=Scaled()),
}


@model_sized
@pytest.mark.parametrize(**named(CACHES))
def test_a_servers_cache(case, tokens):
    check_cache("native", **sized({"heads": (32, 8), "d": 128, "norm": Norm(), **case}, tokens))


@model_sized
@pytest.mark.parametrize(
    "cache_dtype",
    [None, ("bfloat16",) * 2, Scaled(), (Scaled(FLOAT8), "bfloat16")],
    ids=["one", "pair", "scaled", "mixed"],
)
def test_deepseeks_latent_cache(cache_dtype, tokens):
    b, s = tokens or (2, 157)
    sizes = dict(b=b, s=s, heads=128, d=192, c=512, dim=64, dtype="bfloat16")
    check_latent("native", **sizes, **INTERLEAVED, norm=Norm("bfloat16"), cache_dtype=cache_dtype, repeats=2)


# Warps of q and of k exchange their sums side by side in shared memory, and these kinds have unequally many sums.
KINDS = {
    f"{'layer' if centered else 'RMS'} over {over}": Norm(centered=centered, over=over)
    for centered in (False, True)
    for over in ("head", "all_heads")
}
UNLIKE = {f"{q}, {k}": (KINDS[q], KINDS[k]) for q in KINDS for k in KINDS if q != k}


@model_sized
@gpu
@pytest.mark.parametrize(("heads", "d"), [((32, 8), 128), ((12, 12), 64), ((4, 2), 1024)])
@pytest.mark.parametrize(**named(UNLIKE))
def test_unlike_norms_side_by_side(case, heads, d):
    check_rope("native", b=1, s=1024 if d < 1024 else 256, heads=heads, d=d, dtype="bfloat16", norm=case, repeats=2)


@model_sized
@gpu
@pytest.mark.parametrize(**named(UNLIKE))
def test_unlike_norms_beside_a_cache_that_finds_its_scales(case):
    check_cache("native", b=1, s=256, d=1024, dtype="bfloat16", norm=case, cache_dtype=Scaled(), repeats=2)
