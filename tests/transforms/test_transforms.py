"""Every op under JAX's transformations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import SUM_TOLERANCE
from helpers import assert_all_close, assert_close, integers, normal, run, with_vjp
from jax.test_util import check_grads

from jax_rope import LayerNorm, RMSNorm, Rope, apply_rope, apply_rope_and_cache, apply_rope_qkv, apply_rope_tables

AXES = (0, 1, 1, 0)


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These tests are about tracing rules, and would spend half their time optimising tiny CPU loops."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@dataclass(frozen=True)
class Op:
    """`call(implementation, **operands)`, the same by the oracle, and a seeded maker for each operand."""

    call: Callable
    expected: Callable
    makers: dict

    def operands(self, seed=0):
        return {name: make(seed=100 * seed + i) for i, (name, make) in enumerate(self.makers.items())}


def floats(*shape):
    return partial(normal, shape)


def indices(*shape, high=20):
    return partial(integers, shape, 0, high)


def distinct_slots(seed):
    return np.random.default_rng(seed).permutation(np.arange(-1, 9, dtype=np.int32))[:6].reshape(2, 3)


def rope_call(implementation, q, k, **operands):
    return apply_rope((q, k), rope=Rope(4, span="back"), scale=1.5, implementation=implementation, **operands)


def rope_expected(q, k, **operands):
    return tuple(oracle.rotate(x, span="back", scale=1.5, **operands) for x in (q, k))


def norm_call(implementation, q, k, q_weight, k_weight, **operands):
    norm = (RMSNorm(q_weight), RMSNorm(k_weight, weight_offset=1.0))
    rope = Rope(8, axes=AXES, pairing="interleaved")
    return apply_rope((q, k), rope=rope, norm=norm, layout="bhsd", implementation=implementation, **operands)


def norm_expected(q, k, q_weight, k_weight, **operands):
    normed = (oracle.rms_norm(q, q_weight), oracle.rms_norm(k, k_weight, weight_offset=1.0))
    return tuple(oracle.rotate(x, axes=AXES, pairing="interleaved", layout="bhsd", **operands) for x in normed)


def tables_call(implementation, q, k, **operands):
    return apply_rope_tables((q, k), per="channel", implementation=implementation, **operands)


def tables_expected(q, k, **operands):
    return tuple(oracle.rotate_tables(x, per="channel", **operands) for x in (q, k))


def qkv_call(implementation, qkv, q_weight, **operands):
    split = {"num_heads": 4, "num_kv_heads": 2, "packing": "grouped"}
    return apply_rope_qkv(qkv, q_norm=RMSNorm(q_weight), implementation=implementation, **split, **operands)


def qkv_expected(qkv, q_weight, **operands):
    q, k, v = oracle.split_qkv(qkv.reshape(2, 3, 8, 4), 4, 2, "grouped")
    return (
        oracle.rotate(oracle.rms_norm(q, q_weight), **operands),
        oracle.rotate(k, **operands),
        oracle.f64(v),
    )


def cache_call(implementation, qkv, k_weight, **operands):
    norm = RMSNorm(k_weight)
    return apply_rope_and_cache(qkv, num_heads=2, k_norm=norm, implementation=implementation, **operands)


def cache_expected(qkv, k_cache, v_cache, positions, k_weight, **where):
    q, k, v = oracle.split_qkv(qkv, 2, 2)
    q, k = oracle.rotate(q, positions), oracle.rotate(oracle.rms_norm(k, k_weight), positions)
    return q, oracle.write_cache(k_cache, k, **where), oracle.write_cache(v_cache, v, **where)


def cache_op(*leading, **where):
    caches = dict.fromkeys(["k_cache", "v_cache"], floats(*leading, 2, 4))
    makers = dict(qkv=floats(2, 3, 6, 4), **caches, positions=indices(2, 3), k_weight=floats(4), **where)
    return Op(cache_call, cache_expected, makers)


DIFFERENTIABLE = {
    "rope": Op(
        rope_call,
        rope_expected,
        dict(
            q=floats(2, 3, 2, 6),
            k=floats(2, 3, 2, 4),
            positions=floats(2, 3),
            offset=indices(2, high=3),
            inv_freq=floats(2, 2),
        ),
    ),
    "norm": Op(
        norm_call,
        norm_expected,
        dict(
            q=floats(2, 2, 3, 8),
            k=floats(2, 1, 3, 8),
            q_weight=floats(8),
            k_weight=floats(8),
            positions=indices(2, 1, 3),
        ),
    ),
    "tables": Op(
        tables_call,
        tables_expected,
        dict(
            q=floats(2, 3, 2, 4),
            k=floats(2, 3, 1, 4),
            cos=floats(5, 4),
            sin=floats(5, 4),
            positions=indices(2, 3, high=5),
        ),
    ),
    "qkv": Op(
        qkv_call,
        qkv_expected,
        dict(qkv=floats(2, 3, 32), q_weight=floats(4), positions=floats(3), inv_freq=floats(2)),
    ),
}
OPS = DIFFERENTIABLE | {
    "contiguous": cache_op(2, 5, cache_index=indices(2, high=3)),
    "paged": cache_op(4, 2, slots=distinct_slots),
}


def split_floats(operands):
    """The operands that have gradients, and the rest."""
    floating = {name: x for name, x in operands.items() if jnp.issubdtype(x.dtype, np.floating)}
    return floating, {name: x for name, x in operands.items() if name not in floating}


def weighted_sum(outputs):
    """A loss for NumPy and JAX arrays alike, whose cotangents are random."""
    return sum((y * normal(y.shape, seed=i).astype(y.dtype)).sum() for i, y in enumerate(outputs))


def gradient_of(call, wrap=lambda function: function):
    def gradient(operands):
        floating, rest = split_floats(operands)
        return jax.grad(wrap(lambda floating: weighted_sum(call(**floating, **rest))))(floating)

    return gradient


def expected_gradient(op, operands):
    return {
        name: oracle.numeric_gradient(lambda x, n=name: weighted_sum(op.expected(**operands | {n: x})), x)
        for name, x in split_floats(operands)[0].items()
    }


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def mapped(op, names):
    """Three sets of operands that differ in `names`; the same stacked on assorted axes; and those axes."""
    base = op.operands()
    examples = [base | {name: op.operands(seed)[name] for name in names} for seed in (1, 2, 3)]
    axes = {name: (i + len(names)) % (base[name].ndim + 1) for i, name in enumerate(base) if name in names}
    stacked = {name: np.stack([example[name] for example in examples], axes[name]) for name in names}
    return examples, base | stacked, dict.fromkeys(base) | axes


@pytest.mark.parametrize("name", OPS)
def test_eager(implementation, name):
    op = OPS[name]
    assert_all_close(op.call(implementation, **op.operands()), op.expected(**op.operands()))


def test_with_jit_disabled(implementation):
    op = OPS["tables"]
    with jax.disable_jit():
        assert_all_close(op.call(implementation, **op.operands()), op.expected(**op.operands()))


def test_eager_gradient_and_eager_vmap():
    op = OPS["norm"]
    examples, stacked, axes = mapped(op, ["k", "q_weight"])
    call = partial(op.call, "native")
    gradients = gradient_of(call)(examples[0])
    assert_all_close(gradients, expected_gradient(op, examples[0]), tolerance=SUM_TOLERANCE)
    result = jax.vmap(lambda operands: call(**operands), (axes,))(stacked)
    assert_all_close(result, stack([op.expected(**example) for example in examples]))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_float_operand_gets_its_true_gradient(implementation, name):
    op = OPS[name]
    gradients = run(implementation, gradient_of(partial(op.call, implementation)), op.operands())
    assert_all_close(gradients, expected_gradient(op, op.operands()), tolerance=SUM_TOLERANCE)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient_through_scan_and_checkpoint(implementation, name):
    op = OPS[name]
    examples = [op.operands(seed) for seed in (1, 2)]
    floating, rest = split_floats(stack(examples))

    @jax.checkpoint
    def layer(total, operands):
        return total + weighted_sum(op.call(implementation, **operands)), None

    def loss(floating, rest):
        return jax.lax.scan(layer, np.float32(0), floating | rest)[0]

    expected = stack([expected_gradient(op, example) for example in examples])
    assert_all_close(run(implementation, jax.grad(loss), floating, rest), expected, tolerance=SUM_TOLERANCE)


@pytest.mark.parametrize(
    ("implementation", "name"),
    [*(("native", name) for name in DIFFERENTIABLE), ("xla", "tables"), ("xla", "qkv")],
)
def test_check_grads_at_order_two(implementation, x64, name):
    op = OPS[name]
    floating, rest = split_floats(op.operands())
    function = jax.jit(lambda floating: op.call(implementation, **floating, **rest))
    check_grads(function, (jax.tree.map(oracle.f64, floating),), order=2, eps=1e-6)


def test_check_grads_in_float32():
    """The default step of 1e-4 would leave a float32 difference with as much noise as the tolerance."""
    function = jax.jit(lambda x, weight: apply_rope(x, norm=RMSNorm(weight), implementation="native"))
    check_grads(function, (normal((1, 3, 2, 8)), normal((8,))), order=2, eps=2e-3)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_tangent_for_one_operand_at_a_time(implementation, name):
    op = OPS[name]
    operands, tangents = op.operands(), split_floats(op.operands(1))[0]

    def derivatives(operands, tangents):
        return {
            n: jax.jvp(lambda x, n=n: op.call(implementation, **operands | {n: x}), (operands[n],), (t,))[1]
            for n, t in tangents.items()
        }

    for n, actual in jax.jit(derivatives)(operands, tangents).items():
        step = 1e-6 * oracle.f64(tangents[n])
        ahead, behind = (op.expected(**operands | {n: operands[n] + nudge}) for nudge in (step, -step))
        expected = [(a - b) / 2e-6 for a, b in zip(ahead, behind, strict=True)]
        assert_all_close(actual, expected, tolerance=SUM_TOLERANCE)


def test_linear_transpose():
    x = normal((2, 3, 2, 8))
    (transposed,) = run("native", jax.linear_transpose(partial(apply_rope, offset=3), x), x)
    assert_close(transposed, oracle.rotate(x, offset=3, transpose=True))


def test_hessian_through_a_norm(implementation):
    x, weight = normal((1, 2, 1, 4)), normal((4,))

    def loss(x):
        return weighted_sum([apply_rope(x, offset=1, norm=RMSNorm(weight), implementation=implementation)])

    def gradient(x):
        return oracle.rms_norm_vjp(x, oracle.rotate(normal(x.shape), offset=1, transpose=True), weight)[0]

    rows = [oracle.numeric_gradient(lambda x, i=i: gradient(x)[i], x) for i in np.ndindex(x.shape)]
    hessian = jax.jit(jax.hessian(loss))(x)
    assert_close(hessian, np.reshape(rows, x.shape * 2), tolerance=SUM_TOLERANCE)


@pytest.mark.parametrize(("name", "used"), [("rope", 1), ("norm", 0), ("qkv", 0), ("qkv", 2)])
def test_gradient_when_one_output_is_used(implementation, name, used):
    whole = OPS[name]
    op = Op(
        lambda **operands: [whole.call(implementation, **operands)[used]],
        lambda **operands: [whole.expected(**operands)[used]],
        whole.makers,
    )
    gradients = run(implementation, gradient_of(op.call), op.operands(), kernels=0)
    assert_all_close(gradients, expected_gradient(op, op.operands()), tolerance=SUM_TOLERANCE)


@pytest.mark.parametrize("name", OPS)
def test_each_output_alone(name):
    op = OPS[name]
    for i, expected in enumerate(op.expected(**op.operands())):
        output = run("native", lambda operands, i=i: op.call("native", **operands)[i], op.operands(), kernels=0)
        assert_close(output, expected)


def assert_vmap_equals_a_loop(implementation, op, names):
    examples, stacked, axes = mapped(op, names)
    function = jax.vmap(lambda operands: op.call(implementation, **operands), (axes,))
    assert_all_close(run(implementation, function, stacked), stack([op.expected(**each) for each in examples]))


@pytest.mark.parametrize(("name", "operand"), [(name, operand) for name in OPS for operand in OPS[name].makers])
def test_vmap_of_one_operand(implementation, name, operand):
    assert_vmap_equals_a_loop(implementation, OPS[name], [operand])


@pytest.mark.parametrize("name", OPS)
def test_vmap_of_every_operand(implementation, name):
    assert_vmap_equals_a_loop(implementation, OPS[name], list(OPS[name].makers))


def test_vmap_of_float8_scales(implementation):
    qkv, cache = normal((1, 3, 6, 4)), np.zeros((1, 3, 2, 4), jnp.float8_e4m3fn)
    k_scales, v_scales = np.float32([[0.5, 2], [0.1, 3], [1, 7]]), np.float32([0.2, 0.3, 5])

    def op(k_scale, v_scale):
        options = {"cache_index": 0, "k_scale": k_scale, "v_scale": v_scale, "implementation": implementation}
        return apply_rope_and_cache(qkv, cache, cache, None, num_heads=2, **options)[1:]

    _, k, v = oracle.split_qkv(oracle.f64(qkv), 2, 2)
    expected = [(oracle.rotate(k) / a[:, None], v / b) for a, b in zip(k_scales, v_scales, strict=True)]
    assert_all_close(run(implementation, jax.vmap(op), k_scales, v_scales), stack(expected))


@pytest.mark.parametrize("name", OPS)
def test_nested_vmap_with_another_operand_at_each_level(implementation, name):
    op = OPS[name]
    names, versions = list(op.makers), [op.operands(seed) for seed in (1, 2)]

    def function(operands):
        return op.call(implementation, **operands)

    for level in reversed(names):
        function = jax.vmap(function, (dict.fromkeys(names) | {level: -1},))
    result = run(implementation, function, stack(versions, axis=-1))
    for index in np.ndindex((2,) * len(names)):
        operands = {n: versions[i][n] for n, i in zip(names, index, strict=True)}
        assert_all_close([y[index] for y in result], op.expected(**operands))


@pytest.mark.parametrize(
    ("implementation", "name", "names"),
    [
        ("native", "rope", ["q", "k"]),
        ("native", "rope", ["positions"]),
        ("native", "norm", ["q", "k", "positions"]),
        ("native", "norm", ["positions"]),
        ("native", "norm", ["k_weight"]),
        ("native", "tables", ["k", "positions"]),
        ("native", "tables", ["cos"]),
        ("native", "qkv", ["qkv"]),
        ("native", "qkv", ["q_weight", "inv_freq"]),
        ("xla", "rope", ["q", "offset"]),
        ("xla", "tables", ["sin", "positions"]),
        ("xla", "qkv", ["qkv", "positions"]),
    ],
    ids=str,
)
def test_vmap_and_grad_both_ways_round(implementation, name, names):
    op = OPS[name]
    examples, stacked, axes = mapped(op, names)
    call = partial(op.call, implementation)

    def summed(**operands):
        return [y.sum(axis=0) for y in jax.vmap(lambda operands: call(**operands), (axes,))(operands)]

    each = stack([expected_gradient(op, example) for example in examples])
    total = {n: np.moveaxis(g, 0, axes[n]) if n in names else g.sum(axis=0) for n, g in each.items()}
    vmap_of_grad = run(implementation, jax.vmap(gradient_of(call), (axes,)), stacked)
    assert_all_close(vmap_of_grad, each, tolerance=SUM_TOLERANCE)
    assert_all_close(run(implementation, gradient_of(summed), stacked), total, tolerance=SUM_TOLERANCE)


def test_one_pullback_mapped_over_cotangents(implementation):
    """What `jacrev` does: the saved input has no mapped axis, and the cotangent has one."""
    x, weight, cotangents = normal((2, 3, 2, 8)), normal((8,)), normal((4, 2, 3, 2, 8))
    both = with_vjp(lambda x, weight: apply_rope(x, norm=RMSNorm(weight), implementation=implementation))
    _, gradients = run(implementation, jax.vmap(both, (0, None, None)), cotangents, x, weight, kernels=2)
    expected = [oracle.rms_norm_vjp(x, oracle.rotate(c, transpose=True), weight) for c in cotangents]
    assert_all_close(gradients, stack(expected))


X, WEIGHT = normal((1, 2, 3, 8)), normal((8,))


def normed(implementation, x, weight):
    return apply_rope(x, norm=RMSNorm(weight), implementation=implementation)


def normed_by_oracle(x, weight):
    return oracle.rotate(oracle.rms_norm(x, weight))


def test_jacfwd_in_a_weight(implementation):
    jacobian = run(implementation, jax.jacfwd(lambda w: normed(implementation, X, w)), WEIGHT, kernels=0)
    assert_close(jacobian, np.stack([normed_by_oracle(X, unit) for unit in np.eye(8)], axis=-1))


def test_hessian_in_a_weight(implementation):
    hessian = run(implementation, jax.hessian(lambda w: (normed(implementation, X, w) ** 2).sum()), WEIGHT, kernels=0)
    assert_close(hessian, np.diag(2 * (oracle.rms_norm(X) ** 2).sum((0, 1, 2))), tolerance=SUM_TOLERANCE)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)], ids=["primal alone", "tangent alone"])
@pytest.mark.parametrize("operand", ["x", "weight", "bias", "inv_freq"])
def test_vmap_of_a_jvp_that_maps_one_side(operand, in_axes):
    operands = {"x": X, "weight": WEIGHT, "bias": normal((8,), seed=1), "inv_freq": normal((4,))}
    shape = operands[operand].shape
    args = [normal(shape if axis is None else (5, *shape), seed=2 + i) for i, axis in enumerate(in_axes)]

    def results(implementation):
        def op(value):
            x, weight, bias, inv_freq = (operands | {operand: value}).values()
            return apply_rope(x, norm=LayerNorm(weight, bias), inv_freq=inv_freq, implementation=implementation)

        return run(implementation, jax.vmap(lambda value, tangent: jax.jvp(op, (value,), (tangent,)), in_axes), *args)

    assert_all_close(results("native"), results("xla"))


@pytest.mark.parametrize("use", ["as it is", "scaled first", "in a scan"])
def test_per_example_gradients_of_a_shared_weight_keep_its_dtype(implementation, use):
    xs, weight, cotangent = normal((4, *X.shape)), WEIGHT.astype(jnp.bfloat16), normal(X.shape, seed=1)

    def loss(weight, x):
        def once(weight):
            return (normed(implementation, x, weight) * cotangent).sum()

        if use == "in a scan":
            return jax.lax.scan(lambda total, _: (total + once(weight), None), np.float32(0), length=2)[0] / 2
        return once(weight * 2) / 2 if use == "scaled first" else once(weight)

    gradients = run(implementation, jax.vmap(jax.grad(loss), (None, 0)), weight, xs)
    turned = oracle.rotate(cotangent, transpose=True)
    assert_close(gradients, [oracle.rms_norm_vjp(x, turned, weight)[1] for x in xs], "bfloat16")


@pytest.mark.parametrize("operand", ["positions", "inv_freq"])
def test_second_derivatives_of_the_angles_survive_a_scan(implementation, operand):
    """Differentiating a `scan` inlines a `custom_jvp` in its body, and the next derivative sees what lies inside."""
    operands = {"positions": normal((2,)), "inv_freq": normal((4,))}

    def once(value):
        return apply_rope(X, **operands | {operand: value}, implementation=implementation).sum()

    def scanned(value):
        return jax.lax.scan(lambda _, value: (None, once(value)), None, value[None])[1][0]

    def second(function):
        return run(
            implementation,
            jax.grad(lambda value: sum(map(jnp.sum, jax.value_and_grad(function)(value)))),
            operands[operand],
            kernels=0,
        )

    assert_close(second(scanned), second(once), tolerance=SUM_TOLERANCE)
