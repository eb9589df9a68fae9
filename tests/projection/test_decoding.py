"""`project_qkv_and_cache` with XLA's matmul, on every platform and on meshes."""

import functools

import jax
import numpy as np
import projection_cases
import pytest
from checks import Norm, Scaled, Table, named
from helpers import assert_all_close, assert_refused, assert_same_bits, kernel_calls, normal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from projection_cases import STEP, STEPS, step_inputs
from projection_checks import check_projection_and_cache, one_device
from sharding_cases import QUICK, collectives, make_mesh

from jax_rope import LayerNorm, RMSNorm, project_qkv, project_qkv_and_cache

step = functools.partial(projection_cases.step, fuse_matmul=None)

CASES = {
    "draft tokens": STEPS["draft tokens"],
    "k and v in one": dict(cache_layout="2lhpsd", layer=np.int32(1), cache_dtype=Scaled(), weight_layout="hed"),
    "what no kernel fuses": dict(dtype="float32", packing="grouped", gate=True, norm=Norm(over="all_heads"))
    | dict(table=Table(), q_multiplier="batched", cache_dtype="int8", k_scale=0.1, v_scale=0.2, bias="qkv"),
    "a width each": dict(flat=False, d=(16, 12, 6), dim=8, span="back", layout="bhsd", weight_layout="hde"),
    "no tokens": dict(s=0),
}


@pytest.mark.parametrize(**named(CASES))
def test_results(case, implementation):
    with one_device():
        check_projection_and_cache(implementation, **STEP | dict(fuse_matmul=False, d=16) | case | dict(e=24))


X, WEIGHTS, WEIGHT, CACHES, LENGTHS = ARGS = step_inputs(4, 2, 16, width=8, dtype="float32")


def test_a_layer_that_borrows_k_and_v_leaves_the_caches_alone():
    q, *caches = step(X, (WEIGHTS[0], None, None), *ARGS[2:], k_norm=None)
    assert_all_close(q, step(*ARGS)[0])
    assert_same_bits(caches, CACHES)


SLOTS = np.int32([[3, 9], [-1, 20], [31, 7], [12, 39]])
PLANS = {  # The options, the caches and their spec, q's spec, and whether each shard can write its own rows.
    "batch and heads": ({}, CACHES, P("data", None, "heads"), P("data", None, "heads"), True),
    "paged, by heads": (dict(slots=SLOTS), CACHES, P(None, None, "heads"), P(None, None, "heads"), True),
    "paged, by batch and pages": (dict(slots=SLOTS), CACHES, P("data", None, "heads"), P("data", None, "heads"), False),
    "more shards than k has heads": ({}, CACHES, P("data"), P("data", None, ("seq", "heads")), True),
}


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(**named(PLANS))
def test_out_sharding_moves_no_cache(case, mode):
    options, caches, cache_spec, q_spec, independent = case
    mesh, by_heads = make_mesh(mode), [P(None, spec[2] if len(spec) > 2 else None) for spec in (q_spec, cache_spec)]
    specs = P(q_spec[0]), (*by_heads, by_heads[1]), P(), (cache_spec,) * 2, P(q_spec[0])
    args = X, WEIGHTS, WEIGHT, caches, LENGTHS
    placed = jax.device_put(args, jax.tree.map(lambda each: NamedSharding(mesh, each), specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(functools.partial(step, out_sharding=q_spec, **options)).lower(*placed).compile(QUICK)
    results = compiled(*placed)
    assert kernel_calls(compiled)
    assert all(size <= (0 if independent else 4 * 2 * 2 * 8) for _, size in collectives(compiled))
    for result, spec in zip(results, (q_spec, cache_spec, cache_spec), strict=True):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_all_close(results, step(*args, **options), tolerance=2e-5)


CALL = dict(x=X, weights=WEIGHTS, k_cache=CACHES[0], v_cache=CACHES[1], positions=np.arange(2), head_dim=8)
AT_ONE = CALL | dict(cache_index=1)
MISTAKES = {
    "no place": (CALL, "cache_index", "slots"),
    "no positions": (AT_ONE | dict(positions=None), "positions", "offset=cache_index"),
    "no positions for q alone": (AT_ONE | dict(positions=None, weights=(WEIGHTS[0], None, None)), "positions"),
    "past the end": (CALL | dict(cache_index=9), "cache_index", "10 rows"),
    "no cache for v": (AT_ONE | dict(v_cache=None), "v_cache"),
    "too few heads": (AT_ONE | dict(k_cache=CACHES[0][:, :, :1]), "k_cache", "4, rows, 2, 8"),
    "float32 for one kernel": (AT_ONE | dict(fuse_matmul=True), "fuse_matmul", "float32"),
    "a layer norm for x": (AT_ONE | dict(input_norm=LayerNorm()), "input_norm", "LayerNorm"),
    "an array for a norm": (AT_ONE | dict(input_norm=normal((16,))), "input_norm", "RMSNorm"),
    "a head's norm for x": (AT_ONE | dict(input_norm=RMSNorm(WEIGHT)), "input_norm", r"\(16,\)"),
    "x's norm after the rotation": (AT_ONE | dict(input_norm=RMSNorm(after_rope=True)), "input_norm", "after_rope"),
}


@pytest.mark.parametrize(**named(MISTAKES))
def test_mistakes_are_named(case):
    arguments, *words = case
    assert_refused(lambda: jax.eval_shape(lambda: project_qkv_and_cache(**arguments)), *words)


@pytest.mark.parametrize("fuse_matmul", [True, False])
def test_it_has_no_derivative(fuse_matmul):
    x, *rest = step_inputs()
    gradient = jax.grad(lambda x: step(x, *rest, fuse_matmul=fuse_matmul)[0].astype(np.float32).sum())
    assert_refused(lambda: jax.eval_shape(gradient, x), "project_qkv_and_cache", "project_qkv")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_token_whose_squares_overflow_the_input_norm_is_nan_and_spoils_no_other(dtype):
    x, weights, *_ = step_inputs(dtype=dtype)
    x[1, 2] *= x.dtype.type(1e30)
    for result in project_qkv(x, weights, head_dim=64, input_norm=RMSNorm(), fuse_matmul=False):
        assert np.isnan(np.float32(result[1, 2])).all() and np.isnan(np.float32(result)).sum() == result[1, 2].size


def test_the_input_norm_of_float16_does_not_overflow():
    x, weights, *_ = step_inputs(dtype="float16")
    function = functools.partial(project_qkv, weights=weights, head_dim=64, input_norm=RMSNorm(np.full(64, 64.0)))
    assert_all_close(function(x * np.float16(2**11)), function(x), tolerance=2**-10)
