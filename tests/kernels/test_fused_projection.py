"""The two kernels that multiply too, on a Hopper GPU. `test_fused_host.py` has what needs none."""

import contextlib
import functools
import re
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import Norm, named
from helpers import (
    assert_all_close,
    assert_close,
    assert_same_bits,
    compile_for,
    integers,
    kernel_calls,
    normal,
    spec,
    with_vjp,
)
from projection_cases import (
    CASES,
    DIFFERENTIATED,
    FEATURES,
    KERNELS,
    LONG_HIDDEN,
    RAGGED,
    SMALL,
    TRANSFORMS,
    for_kernel,
    inputs,
    layer,
)
from projection_checks import FUSED, UNTUNED, check_projection, one_device
from sampling import Draw

from jax_rope import Rope
from jax_rope.scaling import LongRope

pytestmark = pytest.mark.hopper
each_kernel = pytest.mark.parametrize("kernel", KERNELS)


def inputs_for(kernel):
    return inputs(3, 2 if kernel == "split-K" else KERNELS[kernel])


@pytest.mark.parametrize(**named(CASES))
def test_results_and_gradients(case):
    with one_device():
        check_projection(**SMALL | case)


@pytest.mark.parametrize(**named({name: case for name, case in CASES.items() if "s" not in case}))
def test_results_for_few_tokens(case):
    positions = {"positions": case["positions"][:, :50]} if np.ndim(case.get("positions")) else {}
    check_projection(**SMALL | case | positions | dict(s=50, e=LONG_HIDDEN + 72, gradients=False))


@each_kernel
@pytest.mark.parametrize(**named(FEATURES))
def test_each_step_and_form_of_operand(case, kernel):
    check_projection(**for_kernel(kernel, case), repeats=1)


@pytest.mark.parametrize("concatenated", [False, True])
@each_kernel
@pytest.mark.parametrize(**named(DIFFERENTIATED))
def test_the_saved_products(case, kernel, concatenated):
    with one_device() if concatenated else contextlib.nullcontext():
        check_projection(**for_kernel(kernel, case) | dict(gradients=True))


@each_kernel
@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_frequencies_for_each_sequence(layout, kernel):
    x, weights, weight, positions = inputs_for(kernel)
    rope, lengths = Rope(64, scaling=LongRope([1.0] * 32, range(2, 34), 2000)), np.int32([1000, 9000, 1500])
    laid_out = x.swapaxes(0, 1) if layout == "sbhd" else x
    q, _, _ = layer(laid_out, weights, weight, positions, rope=rope, seq_len=lengths, layout=layout, scale=1.0)
    normed = oracle.rms_norm((oracle.f64(x) @ oracle.f64(weights[0])).reshape(3, -1, 4, 64), weight)
    for i, length in enumerate(lengths):
        wanted = oracle.rotate(normed, positions, inv_freq=rope.inv_freq(int(length)))
        assert_close(oracle.to_bshd(np.asarray(q), layout)[i], wanted[i])


@pytest.mark.parametrize(**named(RAGGED))
def test_ragged_tiles_on_a_ring_that_wraps(case):
    check_projection(**case)


SPANS = {
    "whole": {},
    "interleaved": dict(pairing="interleaved", dim=48, span="back", scale=0.7),
    "a quarter, by axes": dict(dim=16, span="front", axes=(0, 1, 2, 1) * 2, scale=1.3),
}


@each_kernel
@pytest.mark.parametrize("width", [64, 256])
@pytest.mark.parametrize(**named(SPANS))
def test_a_position_that_its_offset_takes_out_of_int32(case, width, kernel):
    offset = np.int32([2**31 - 500, -(2**31) + 500, 7])  # Positions are within 1000 of zero.
    case = case | dict(d=width, offset=offset)
    check_projection(**for_kernel(kernel, case), repeats=2)


def seeded_case(seed):
    draw = Draw(seed)
    d, kv_heads = draw.one(64, 128, 256), draw.one(1, 2, 3)
    dim = draw.one(d, d, d // 2, d // 4, 48, 12)
    return SMALL | dict(
        b=draw.one(1, 3),
        s=draw.one(1, 40, 130, 449, 449, 1100),
        e=draw.one(64, 320, 1024, 2048),
        heads=(kv_heads * draw.one(1, 2, 5), kv_heads),
        d=d,
        dim=dim,
        span=draw.one("front", "back"),
        pairing=draw.one("half", "half", "interleaved"),
        axes=draw.one(None, None, (0, 2) * (dim // 4)),
        dtype=draw.one("bfloat16", "float16"),
        packing=draw.one(None, None, "concat", "grouped"),
        bias=draw.one("", "qkv"),
        norm=draw.one(None, Norm(), Norm(shape="hd")),
        gradients=False,
    )


@pytest.mark.parametrize("seed", range(32))
def test_seeded_shapes(seed):
    check_projection(**seeded_case(seed))


@each_kernel
def test_a_layer_that_borrows_k_and_v(kernel):
    x, weights, weight, positions = inputs_for(kernel)
    q, k, v = layer(x, (weights[0], None, None), weight, positions, k_norm=None)
    assert k is v is None
    assert_same_bits(q, layer(x, weights, weight, positions)[0])


@each_kernel
def test_the_product_is_not_rounded_before_the_norm(kernel):
    hidden = LONG_HIDDEN if kernel == "split-K" else 512
    x = normal((3, KERNELS[kernel], hidden), "bfloat16")
    weights = [normal((hidden, 2, 128), "bfloat16", seed) for seed in range(3)]
    q, _, v = layer(x, weights, np.ones(128, np.float32))
    exact_q, _, exact_v = (np.tensordot(oracle.f64(x), oracle.f64(weight), 1) for weight in weights)
    assert_close(q, oracle.rotate(oracle.rms_norm(exact_q)))
    assert_close(v, exact_v)


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("frequency", [np.nan, np.inf, 2.0**41, 2.0**60])
@each_kernel
def test_an_angle_out_of_range_spoils_its_own_pair_alone(frequency, pairing, kernel):
    options = dict(inv_freq=np.float32([1] * 31 + [frequency]), rope=Rope(64, pairing=pairing))
    fused, unfused = (oracle.f64(layer(*inputs_for(kernel), fuse_matmul=flag, **options)[0]) for flag in (True, False))
    assert 0 < np.isnan(fused).mean() <= 1 / 32
    assert_close(fused, unfused, tolerance=2**-7)


def agree_with_xla(transform, *args, launches=1):
    programs = (transform(functools.partial(layer, fuse_matmul=flag)) for flag in (True, False))
    fused, unfused = (compile_for(program, *args, compiler_options=UNTUNED) for program in programs)
    assert kernel_calls(fused).count(FUSED) >= launches
    for got, wanted in zip(*map(jax.tree.leaves, (fused(*args), unfused(*args))), strict=True):
        assert_close(got, wanted, tolerance=2**-7)


@pytest.mark.parametrize(**named(TRANSFORMS))
@each_kernel
def test_transforms(case, kernel):
    agree_with_xla(case, *inputs_for(kernel))


def test_none_picks_it_and_the_backward_pass_is_one_kernel_and_two_matmuls():
    *floats, positions = inputs(4, 1024, 1024, (16, 8), 128)
    function = functools.partial(layer, positions=positions, fuse_matmul=None)
    with one_device():
        lowered = jax.jit(with_vjp(function)).lower(jax.eval_shape(function, *floats), *floats)
    assert re.findall(r"@(jax_rope_\w+_v\d)", lowered.as_text()) == [FUSED, "jax_rope_rotate_v2"]
    assert lowered.as_text().count("dot_general") == 2


def test_a_scan_that_stacks_its_results_for_the_backward_pass_runs_it_once():
    x, weights, weight, _ = inputs(2, 256, 256, (4, 2), 128)

    def gradient(fuse_matmul, xs):
        def body(total, x):
            q, k, v = layer(x, weights, weight, fuse_matmul=fuse_matmul)
            return total + jnp.sum(q[:, :, :2] * k * v, dtype=np.float32), None

        return jax.grad(lambda xs: jax.lax.scan(body, 0.0, xs)[0])(xs)

    xs = np.stack([x, -x, x[::-1]])
    fused, unfused = (compile_for(functools.partial(gradient, each), xs) for each in (True, False))
    assert kernel_calls(fused).count(FUSED) == 1
    assert_all_close(fused(xs), unfused(xs), tolerance=2**-5)


def test_none_leaves_a_packed_weight_to_xla_between_few_tokens_and_many():
    def is_fused(length):
        function = functools.partial(layer, fuse_matmul=None, num_heads=32, num_kv_heads=8)
        return FUSED in jax.jit(function).lower(spec(1, length, 4096), spec(4096, 6144), spec(128)).as_text()

    assert (is_fused(1), is_fused(200), is_fused(1024)) == (True, False, True)


@pytest.mark.parametrize("length", [2, 131, 4001], ids=["split-K", "one wave", "from the queue"])
def test_a_cuda_graph_replays_it_on_new_inputs(length):
    args = inputs(3, length)
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL"}
    captured = compile_for(layer, *args, compiler_options=options)
    for shift in range(4):
        moved = (np.roll(args[0], shift, 1), *args[1:3], args[3] + shift)
        assert_same_bits(captured(*moved), layer(*moved))


@pytest.mark.threads
@pytest.mark.parametrize("first_seed", [0, 8, 16])
def test_thousands_of_launches_beside_other_work_give_the_same_bits(first_seed):
    def launch_often(seed):
        draw = Draw(seed)
        length = integers((), 1, draw.one(200, 3000, 9000), seed=seed)
        hidden = 64 * integers((), 1, draw.one(8, 80), seed=seed + 1)
        args = inputs(1, int(length), int(hidden), (draw.one(3, 16), 1), draw.one(64, 128, 256))
        trains = draw.one(False, True)

        def call(x, weights, weight, positions):
            results, pullback = jax.vjp(lambda weight: layer(x, weights, weight, positions), weight)
            return (*results, *pullback(results)) if trains else results

        @functools.partial(jax.jit, compiler_options=UNTUNED)
        def count_changes(x, *rest):
            def again(_, count):
                results = call(jax.lax.optimization_barrier((x, count))[0], *rest)
                return count + sum((a != b).sum() for a, b in zip(results, first, strict=True))

            first = call(x, *rest)
            return jax.lax.fori_loop(0, 400, again, 0)

        return int(count_changes(*args))

    square = jnp.asarray(normal((2048, 2048), "bfloat16"))
    multiply = compile_for(jnp.matmul, square, square, compiler_options=UNTUNED)
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(launch_often, first_seed + i) for i in range(8)]
        while wait(jobs, timeout=0.002).not_done:
            multiply(square, square).block_until_ready()
    assert [job.result() for job in jobs] == [0] * 8
