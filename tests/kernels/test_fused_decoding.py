"""The step from the hidden state to q and the caches, on a Hopper GPU. `test_fused_host.py` has what needs none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import Norm, Scaled, named
from helpers import (
    assert_all_close,
    assert_close,
    assert_same_bits,
    compile_for,
    instructions_of_size,
    kernel_calls,
    nbytes,
    normal,
    temporary_bytes,
)
from projection_cases import (
    INPUT_NORMS,
    KERNELS,
    STEP,
    STEP_TRANSFORMS,
    STEPS,
    for_kernel,
    layers_in_a_scan,
    stacked_inputs,
    step,
    step_inputs,
)
from projection_checks import (
    FUSED,
    ROTATE,
    UNTUNED,
    check_projection,
    check_projection_and_cache,
    exact_inputs,
    exactly_normed,
)

from jax_rope import RMSNorm, Rope, project_qkv

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(**named(STEPS))
def test_a_step_is_one_kernel(case):
    check_projection_and_cache(**STEP | case)


@pytest.mark.parametrize("width", [64, 256])
def test_ragged_tiles_of_a_step(width):
    sizes = dict(b=3, s=7, e=392, heads=(3, 1), d=width, bias="k")
    check_projection_and_cache(**STEP | sizes | dict(cache_dtype=(Scaled(), "bfloat16")))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(**named(INPUT_NORMS))
def test_the_default_with_an_input_norm(case, kernel):
    fused = kernel == "split-K" or "packing" not in case  # At 393 tokens, XLA multiplies a packed weight faster.
    check_projection(**for_kernel(kernel, case) | dict(fuse_matmul=None, fused=fused))


def test_an_input_norm_in_the_kernel_at_any_number_of_tokens():
    check_projection(**for_kernel("large", INPUT_NORMS["float32"]), repeats=2)


DEFAULTS = {
    "few tokens": (dict(b=32, s=4), [FUSED]),
    "a prefill": (dict(s=131, gate=True), [FUSED, ROTATE]),
    "a prefill into another dtype": (dict(s=131, cache_dtype=Scaled()), [ROTATE]),
    "heads of 96": (dict(d=96), [ROTATE]),
}


@pytest.mark.parametrize(**named(DEFAULTS))
def test_the_default_serves_any_step(case):
    options, kernels = case
    check_projection_and_cache(**STEP | options | dict(fuse_matmul=None), kernels=kernels)


def project_normed(x, weights, norm):
    function = functools.partial(project_qkv, rope=Rope.identity(), fuse_matmul=True)
    results = jax.jit(lambda x, weights, norm: function(x, weights, input_norm=norm))(x, weights, norm)
    normed = oracle.rms_norm(x, norm.weight, norm.eps)
    return results, [np.tensordot(normed, oracle.f64(each), 1) for each in weights]


@pytest.mark.parametrize("gain", [2.0**7, 2.0**-10])
def test_float16_holds_x_times_the_input_norms_weight_at_any_size(gain):
    """The normed x is well within float16. Each token has a size of its own."""
    x, norm = exactly_normed((1, 6, 256), "float16", Norm(eps=0.0))
    x = (oracle.f64(x) * np.exp2([11, -22, 0, 9, -18, -9])[:, None]).astype(np.float16)
    weights = [(oracle.f64(exact_inputs((256, 1, 64), "float16", i, 16)) / gain).astype(np.float16) for i in range(3)]
    assert_all_close(*project_normed(x, weights, RMSNorm(norm.weight * np.float32(gain), eps=0.0)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_input_norm_of_any_values_costs_one_rounding_of_x(dtype):
    x, weights = normal((2, 9, 1024), dtype), [normal((1024, 2, 128), dtype, seed) for seed in range(3)]
    x[0, 0] = 0
    got, wanted = project_normed(x, weights, RMSNorm(normal((1024,))))
    assert_all_close(got, wanted, tolerance=float(jnp.finfo(x.dtype).eps) / 2)


def test_a_token_of_nans_spoils_no_other():
    x, *rest = step_inputs()
    spoiled = x.copy()
    spoiled[1, 2, 5] = np.nan
    q, clean = (oracle.f64(step(each, *rest)[0]) for each in (spoiled, x))
    clean[1, 2] = np.nan
    assert_close(q, clean)


@pytest.mark.parametrize(**named(STEP_TRANSFORMS))
def test_transforms(case):
    args = step_inputs()
    programs = (case(functools.partial(step, fuse_matmul=flag)) for flag in (True, False))
    fused, unfused = (compile_for(program, *args, compiler_options=UNTUNED) for program in programs)
    assert set(kernel_calls(fused)) == {FUSED}
    assert_all_close(fused(*args), unfused(*args), tolerance=2**-7)


def test_a_cuda_graph_replays_it_on_new_inputs():
    x, weights, weight, caches, lengths = args = step_inputs()
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL"}
    captured = compile_for(step, *args, compiler_options=options)
    for shift in range(4):
        moved = np.roll(x, shift, 1), weights, weight, caches, (lengths + shift) % 8
        assert_same_bits(captured(*moved), step(*moved))


@pytest.mark.parametrize("weight_layout", ["ehd", "hed", "hde"])
def test_a_scan_copies_neither_a_layers_weights_nor_the_cache(weight_layout):
    caches, _, weights, *_ = args = stacked_inputs(weight_layout, hidden=1024, rows=1000)

    def compiled(fuse_matmul):
        function = functools.partial(layers_in_a_scan, weight_layout=weight_layout, fuse_matmul=fuse_matmul)
        return compile_for(function, *args, donate_argnums=0, compiler_options=UNTUNED)

    fused = compiled(None)
    assert kernel_calls(fused) == [FUSED]
    assert fused.memory_analysis().alias_size_in_bytes >= nbytes(caches)
    assert temporary_bytes(fused) < min(weights[1][0].nbytes, caches[0][0].nbytes) / 2
    assert not {"copy", "copy-start", "transpose"} & instructions_of_size(caches[0].size, fused)
    assert_all_close(fused(*args), compiled(False)(*args), tolerance=2**-7)
