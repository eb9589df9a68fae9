"""Every op turns alike, forward and backward: known values, awkward sizes, and replay in a CUDA graph.

E at position p gives [cos p, sin p], and [1,2,3,4] at position 1 gives V.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import Norm, check_cache, check_qkv, check_rope, check_tables, named
from helpers import (
    LAYOUTS,
    allowing,
    assert_all_close,
    assert_close,
    compile_for,
    integers,
    kernel_calls,
    normal,
    run,
)

from jax_rope import (
    RMSNorm,
    Rope,
    apply_rope,
    apply_rope_and_cache,
    apply_rope_qkv,
    apply_rope_tables,
    grid_positions,
    packed_positions,
)
from jax_rope.scaling import Proportional, YaRN

E = [1, 0]
V = [-1.984111, 1.959901, 2.462378, 4.019800]
EIGHT = [1, 2, 3, 4, 5, 6, 7, 8]


def unit_circle(*angles):
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def tokens(values, b=1, s=1, dtype="float32"):
    """[B,S,1,D], with the same values in every token."""
    return np.tile(np.array(values, jnp.dtype(dtype)), (b, s, 1, 1))


# A route is one way to have the package rotate x [B,S,H,D]: `route(x, positions, rope, **options)`.


def by_apply_rope(x, positions, rope, **options):
    return apply_rope(x, positions, rope, **options)


def by_norm(x, positions, rope, **options):
    """This eps drowns the mean square, and the weight cancels it, so the norm changes nothing."""
    norm = RMSNorm(np.full(x.shape[-1], 2.0**30, np.float32), eps=2.0**60)
    return apply_rope(x, positions, rope, norm=norm, **options)


def by_tables(x, positions, rope, offset=0, **options):
    tables = rope.cos_sin(positions.astype(np.int32) + offset if offset else positions)
    fields = {"pairing": rope.pairing, "span": rope.span, "blocks": rope.blocks}
    return apply_rope_tables(x, *tables, per="pair", **{"scale": rope.attention_factor, **fields, **options})


def by_qkv(x, positions, rope, **options):
    qkv = jnp.concatenate([x, x[:, :, :1], x[:, :, :1]], axis=2)
    return apply_rope_qkv(qkv, positions, rope, num_heads=x.shape[2], num_kv_heads=1, **options)[0]


def by_cache(x, positions, rope, **options):
    empty = jnp.zeros_like(x)
    return apply_rope_and_cache((x, x, x), empty, empty, positions, rope, cache_index=0, **options)[1]


def backward(route):
    """The backward pass of a rope with negated frequencies is the rope's own rotation."""

    def by_pullback(x, positions, rope, **options):
        mirrored = Rope(
            rope.dim,
            frequencies=-np.asarray(rope.inv_freq()),
            **{field: getattr(rope, field) for field in ("pairing", "span", "blocks", "axes")},
        )
        options = {"scale": rope.attention_factor, **options}
        return jax.vjp(lambda x: route(x, positions, mirrored, **options), x)[1](x)[0]

    return by_pullback


DIFFERENTIABLE = {"apply_rope": by_apply_rope, "norm": by_norm, "tables": by_tables, "qkv": by_qkv}
FORWARD = DIFFERENTIABLE | {"cache": by_cache}
ROUTES = FORWARD | {f"{name} backward": backward(route) for name, route in DIFFERENTIABLE.items()}


def assert_each_close(results, expected, dtype="float32"):
    for name, result in results.items():
        try:
            assert_close(result, np.reshape(expected, result.shape), dtype)
        except AssertionError as error:
            error.add_note(f"by way of {name}")
            raise


def assert_every_route_gives(expected, implementation, x, positions, rope=None, **options):
    rope = rope or Rope(x.shape[-1])

    def program(x, positions):
        options["implementation"] = implementation
        return {name: route(x, positions, rope, **options) for name, route in ROUTES.items()}

    positions = np.int32(positions) if isinstance(positions, list) else positions
    with allowing(positions.dtype):
        results = run(implementation, program, x, positions, kernels=len(ROUTES))
    assert_each_close(results, expected, x.dtype)


# The right result, then x, the positions and the rope.
KNOWN_VALUES = {
    "batched positions": (unit_circle(1, 2), tokens(E, b=2), [[1], [2]]),
    "TF32 or fast-math angles": (
        [[0.776572, 0.630028], [-0.817983, -0.575242], [0.626323, -0.779564], [0.994384, 0.105833]],
        tokens(E, s=4),
        [[2049, 131_071, 2**24, 2**24 + 1]],
    ),
    "low-precision position": (unit_circle(256, 257), tokens(E, s=2, dtype="bfloat16"), [[256, 257]]),
    "low-precision frequency": (
        [0, -0.994056, 0, -0.108887],
        tokens([0, 1, 0, 0], dtype="bfloat16"),
        [[4095]],
    ),
    "bfloat16 arithmetic": ([10.3125, -141], tokens([100, 100], dtype="bfloat16"), [[4]]),
    "tables widen the result": ([0.5390625, 0.83984375], tokens(E, dtype="bfloat16"), [[1]]),
    "int64 positions": (unit_circle(1, 2), tokens(E, s=2), np.int64([[1, 2]])),
    "uint8 positions": (unit_circle(1, 2, 255), tokens(E, s=3), np.uint8([[1, 2, 255]])),
    "pairing ignored with sections": (
        [-1.142640, 1.922076, 2.616289, 4.260872, 4.961116, 6.032191],
        tokens([1, 2, 3, 4, 5, 6]),
        [[[1]], [[2]], [[3]]],
        Rope.multimodal(6, [1, 1, 1], pairing="interleaved"),
    ),
    "partial": ([*V, 5, 6, 7, 8], tokens(EIGHT), [[1]], Rope(4, span="front")),
    "proportional": (
        [-3.667053, 1.391008, 3, 4, 3.542983, 6.169692, 7, 8],
        tokens(EIGHT),
        [[1]],
        Rope(8, scaling=Proportional(0.5)),
    ),
    "MLA tail": (
        [1, 2, 3, 4, -3.188785, 5.919701, 7.989471, 8.059599],
        tokens(EIGHT),
        [[1]],
        Rope(4, span="back"),
    ),
}


@pytest.mark.parametrize(**named(KNOWN_VALUES))
def test_known_values(implementation, case):
    expected, *arguments = case
    assert_every_route_gives(expected, implementation, *arguments)


def test_negative_positions(implementation):
    assert_every_route_gives(unit_circle(-1, 0, 1), implementation, tokens(E, s=3), [[0, 1, 2]], offset=-1)


def test_interleaved_sections(implementation):
    rope = Rope.multimodal(16, [4, 2, 2], order="interleaved")
    x, positions = normal((3, 2, 1, 16)), integers((3, 3, 2))
    expected = oracle.rotate(x, positions, axes=[0, 1, 2, 0, 1, 2, 0, 0])
    assert_every_route_gives(expected, implementation, x, positions, rope)


def test_mla_tail_beside_a_narrower_k(implementation):
    q, k, rope = tokens(EIGHT), tokens([1, 2, 3, 4]), Rope(4, span="back")

    def program(q, k, positions):
        options = {"implementation": implementation}
        tables = rope.cos_sin(positions)
        return (
            apply_rope((q, k), positions, rope, **options),
            apply_rope_tables((q, k), *tables, per="pair", span="back", **options),
            apply_rope_and_cache((q, k, k), 0 * k, 0 * k, positions, rope, cache_index=0, **options)[:2],
        )

    expected = (tokens(KNOWN_VALUES["MLA tail"][0]), tokens(V))
    assert_all_close(run(implementation, program, q, k, np.int32([[1]]), kernels=3), [expected] * 3)


def test_the_attention_factor_is_applied_once(implementation):
    rope, x = Rope(8, scaling=YaRN(4.0, 64)), normal((1, 1, 2, 8))

    def program(x, first, second):
        routes = {name: partial(route, rope=rope, implementation=implementation) for name, route in ROUTES.items()}
        return {name: route(route(x, first), second, scale=1.0) for name, route in routes.items()}

    results = run(implementation, program, x, np.int32([[5]]), np.int32([[-2]]), kernels=2 * len(ROUTES))
    assert_each_close(results, oracle.rotate(x, [3], inv_freq=rope.inv_freq(), scale=1 + 0.1 * np.log(4)))


def check_every_op(implementation, *, heads, **case):
    check_rope(implementation, heads=heads, **case)
    check_tables(implementation, heads=heads, per="channel", rows=case.get("s", 5), positions=None, **case)
    if "h" in case.get("layout", "bshd"):
        check_qkv(implementation, heads=heads, packing="grouped", norm=(Norm(), None), **case)
        check_cache(implementation, heads=heads, **case)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_when_every_size_is_equal(implementation, layout):
    check_every_op(implementation, b=4, s=4, heads=(4, 4), d=4, layout=layout)


@pytest.mark.parametrize(
    ("d", "heads"), [(2, 200), (6, 7), (20, 1), (72, 200), (80, 7), (96, 1), (576, 7)], ids=lambda size: size
)
def test_odd_sizes(d, heads):
    check_every_op("native", heads=(heads, 1), d=d, dtype="bfloat16")


@pytest.mark.parametrize("d", [2, 6])
def test_odd_sizes_in_jax_numpy(d):
    check_every_op("xla", heads=(7, 1), d=d)


@pytest.mark.parametrize("d", [8, 2], ids=["vectors", "scalars"])
@pytest.mark.parametrize("axis", "bsh")
def test_sizes_beyond_a_cuda_grid(axis, d):
    b, s, h = (65537 if axis == name else 1 for name in "bsh")
    x, positions = normal((b, s, h, d)), integers((b, s))
    assert_every_route_gives(oracle.rotate(x, positions), "native", x, positions)


@pytest.mark.parametrize(**named({"B": dict(b=0), "S": dict(s=0), "H": dict(heads=(0, 0)), "K": dict(heads=(3, 0))}))
def test_empty_arrays(implementation, case):
    check_rope(implementation, **case)
    check_rope(implementation, norm=Norm(), **case)
    check_tables(implementation, per="channel", **case)
    if "heads" not in case:
        check_qkv(implementation, norm=Norm(), flat=True, **case)
        check_cache(implementation, cache_index=0, **case)
        check_cache(implementation, **case)


@pytest.mark.parametrize("shape", [(0, 2, 3, 2, 4), (3, 0, 3, 2, 4), (3, 2, 0, 2, 4)], ids=str)
def test_empty_arrays_under_vmap(implementation, shape):
    def program(x, positions):
        return {name: route(x, positions, Rope(4), implementation=implementation) for name, route in ROUTES.items()}

    results = jax.jit(jax.vmap(program))(np.ones(shape, np.float32), np.ones(shape[:3], np.int32))
    assert {result.shape for result in results.values()} == {shape}


@pytest.mark.parametrize("name", FORWARD)
def test_bad_widths_are_refused_while_tracing(implementation, name):
    def trace(dim, span):
        route = partial(FORWARD[name], rope=Rope(dim, span=span), implementation=implementation)
        return jax.eval_shape(route, tokens([1, 2, 3, 4]), np.int32([[1]]))

    for dim, span in [(3, "front"), (6, "front"), (6, None)]:
        with pytest.raises(ValueError, match=str(dim)):
            trace(dim, span)


def test_packed_padding_is_defined_in_output_and_gradient(implementation):
    x = normal((1, 6, 2, 4))
    op = partial(packed_positions, total_tokens=6, implementation=implementation)
    positions = run(implementation, op, np.int32([0, 2, 4]))
    assert_every_route_gives(oracle.rotate(x, [0, 1, 0, 1, 0, 0]), implementation, x, positions[None])


def test_frequencies_and_positions_get_no_silent_zero_gradient(implementation):
    def program(inv_freq, positions):
        def loss(route, inv_freq, positions):
            given = {} if route is by_tables else {"inv_freq": inv_freq}
            return route(tokens(E), positions, Rope(2), implementation=implementation, **given).sum()

        return {name: jax.grad(loss, (1, 2))(route, inv_freq, positions) for name, route in DIFFERENTIABLE.items()}

    gradients = run(implementation, program, np.float32([1]), np.float32([[3]]), kernels=0)
    assert_each_close({name: g[0] for name, g in gradients.items() if name != "tables"}, -3.393338)
    assert_each_close({name: g[1] for name, g in gradients.items()}, -3.393338 / 3)


@pytest.mark.parametrize("name", FORWARD)
def test_a_rope_first_used_while_tracing_keeps_no_tracer(implementation, name):
    # A theta of its own, so that no cache has seen this rope.
    theta = 777.0 + 2 * list(FORWARD).index(name) + (implementation == "xla")
    x, positions = normal((1, 2, 1, 4)), integers((1, 2))
    route = partial(FORWARD[name], rope=Rope(4, theta), implementation=implementation)
    jax.eval_shape(route, x, positions)
    jax.jit(route).lower(x, positions)
    assert_close(route(x, positions), oracle.rotate(x, positions, theta=theta))


def chain_of_eight(name, x, positions):
    for _ in range(8):
        x = ROUTES[name](x, positions, Rope(2), implementation="native")
    return x


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROUTES)
def test_replay_inside_a_cuda_graph(name, tmp_path):
    x = tokens(E)
    compiled = compile_with_graphs(tmp_path, partial(chain_of_eight, name), x, np.int32([[1]]))
    assert len(kernel_calls(compiled)) == 8
    for position in (1, 1, 2, 2, 1):
        assert_close(compiled(x, np.int32([[position]])).ravel(), unit_circle(8 * position)[0], tolerance=4e-5)
    assert_custom_calls_are_captured(tmp_path)


@pytest.mark.gpu
def test_positions_replay_inside_a_cuda_graph(tmp_path):
    def program(cu_seqlens, grids):
        return [(packed_positions(cu_seqlens, n), grid_positions(grids, total_tokens=n)) for n in range(6, 10)]

    examples = [(np.int32([0, n, 6]), np.int32([[1, n, 2]])) for n in (1, 1, 2, 3, 1)]
    compiled = compile_with_graphs(tmp_path, program, *examples[0])
    for cu_seqlens, grids in examples:
        packed, grid = compiled(cu_seqlens, grids)[0]
        np.testing.assert_array_equal(packed, oracle.packed_positions(cu_seqlens, 6))
        np.testing.assert_array_equal(grid, oracle.grid_positions(grids, 1, 6))
    assert_custom_calls_are_captured(tmp_path)


def compile_with_graphs(dump, function, *args):
    options = {"xla_dump_to": str(dump), "xla_gpu_graph_min_graph_size": 1}
    return compile_for(function, *args, compiler_options=options)


def assert_custom_calls_are_captured(dump):
    """XLA lists a program's steps in this file, and indents those inside a command buffer."""
    listings = list(dump.glob("*thunk_sequence_after_thunk_passes*.txt"))
    assert listings, f"XLA formed no command buffer: {sorted(path.name for path in dump.iterdir())}"
    steps = listings[0].read_text()
    assert "kCommandBuffer" in steps, steps
    assert not re.search(r"^(\d+: )?kCustomCall", steps, re.MULTILINE), steps


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_2_to_the_31_elements():
    """One test for every op, so that parallel runs hold these gigabytes in one process only."""
    x = jnp.ones((1, 524289, 32, 128), jnp.bfloat16)

    @jax.jit
    def first_token_and_mismatches(y):
        return y[:, :1], jnp.any(y != y[:, :1], axis=(0, 2, 3))

    # Each route has its own position, or a row left unwritten could hold the last route's right answer.
    for position, (name, route) in enumerate(ROUTES.items(), start=1):
        positions = np.full(x.shape[:2], position, np.int32)
        program = jax.jit(partial(route, rope=Rope(128), implementation="native"))
        first, mismatches = jax.device_get(first_token_and_mismatches(program(x, positions)))
        assert_each_close({name: first}, oracle.rotate(np.ones(first.shape), [position]), "bfloat16")
        assert np.flatnonzero(mismatches).tolist()[:5] == [], name
