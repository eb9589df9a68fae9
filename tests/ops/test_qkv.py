"""`apply_rope_qkv`, `apply_rope_joint`, which joins several projections, and `pack_qkv` and `unpack_qkv`."""

import jax
import numpy as np
import oracle
import pytest
from checks import Norm, Table, check_qkv, named
from helpers import DTYPES, assert_all_close, assert_refused, assert_same_bits, normal, run
from sampling import joint_case, qkv_case, seeds

import jax_rope
from jax_rope import RMSNorm, Rope, apply_rope, apply_rope_and_cache, apply_rope_qkv, pack_qkv, unpack_qkv

PACKINGS = ["concat", "grouped"]

CASES = {
    "flat": dict(flat=True),
    "flat, grouped": dict(flat=True, packing="grouped", heads=(6, 2), pairing="interleaved"),
    "flat, no batch": dict(flat=True, layout="shd", norm=Norm()),
    "one kv head": dict(heads=(5, 1), packing="grouped"),
    "as many kv heads as q heads": dict(heads=(3, 3), packing="grouped", inv_freq=normal((3, 8))),
    "scale and span leave v alone": dict(dim=8, span="back", scale=2.0),
    "default positions, offset": dict(positions=None, offset=np.int32([7, -2])),
    "axes and blocks": dict(axes=(0, 0, 0, 0, 1, 1, 1, 1), blocks=2, norm=Norm(None)),
    "only q normed": dict(norm=(Norm(weight_offset=1.0), None)),
    "only k normed": dict(norm=(None, Norm(eps=0.1)), packing="grouped", dim=4, span="front"),
    "identity": dict(identity=True, d=7, packing="grouped"),
    "identity with a norm": dict(identity=True, norm=Norm(), flat=True),
}


@pytest.mark.parametrize(("dtype", "packing"), list(zip(DTYPES, PACKINGS * 2, strict=True)))
def test_dtypes_with_a_norm(implementation, dtype, packing):
    check_qkv(implementation, d=32, dtype=dtype, packing=packing, norm=Norm(dtype))


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_qkv(implementation, **case)


def test_defaults_are_native_concat_with_as_many_kv_heads():
    qkv = normal((2, 5, 6, 8))
    q, k, v = oracle.split_qkv(qkv, 2, 2)
    result = run("native", lambda qkv: apply_rope_qkv(qkv, num_heads=2), qkv.reshape(2, 5, 48))
    assert_all_close(result, (oracle.rotate(q), oracle.rotate(k), v))


@pytest.mark.parametrize(
    ("packing", "order"),
    [("concat", [0, 1, 2, 3, 10, 11, 20, 21]), ("grouped", [0, 1, 10, 20, 2, 3, 11, 21])],
)
def test_order_of_packed_heads(packing, order):
    q, k, v = np.float32([0, 1, 2, 3]), np.float32([10, 11]), np.float32([20, 21])
    assert pack_qkv(q, k, v, num_heads=4, num_kv_heads=2, packing=packing).tolist() == order
    assert oracle.join_qkv(q[:, None], k[:, None], v[:, None], packing).ravel().tolist() == order


GATES_AND_FORMS = {
    "gate": dict(gate=True, norm=Norm(weight_offset=1.0), dim=4, span="front", scale=1.5),
    "gate, flat, grouped": dict(gate=True, flat=True, packing="grouped"),
    "gate, separate": dict(gate=True, packing=None, layout="bhsd", norm=Norm(shape="hd")),
    "gate, separate and flat": dict(gate=True, packing=None, flat=True, layout="shd"),
    "gate is no part of all heads": dict(gate=True, norm=Norm(over="all_heads", shape="(hd)"), q_multiplier=3.0),
    "multiplier reaches past the span": dict(q_multiplier=0.3, dim=8, span="back"),
    "multiplier comes after a late norm": dict(
        q_multiplier=-2.0, norm=Norm(centered=True, bias="float32", after_rope=True)
    ),
    "multiplier without a rope": dict(q_multiplier="batched", identity=True),
    "multiplier by token, B equal to S": dict(q_multiplier="batched", b=3, s=3, layout="sbhd", norm=Norm()),
    "multiplier by token, one row": dict(q_multiplier="one row", inv_freq=normal((8,)), learned=True),
    "multiplier by token, no batch": dict(q_multiplier="batched", layout="shd"),
    "separate": dict(packing=None, norm=Norm()),
    "separate, v of its own width": dict(packing=None, d=(24, 24, 16), dim=8, span="back"),
    "separate and flat, v of its own width": dict(packing=None, flat=True, d=(16, 16, 6)),
    "stacked": dict(stacked=True, heads=(4, 4), norm=Norm()),
    "stacked, three heads": dict(stacked=True, heads=(3, 3), s=3),
    "stacked, no batch": dict(stacked=True, heads=(2, 2), layout="shd"),
    "no tokens": dict(s=0, gate=True, q_multiplier="batched", v_norm=Norm()),
}


@pytest.mark.parametrize(**named(GATES_AND_FORMS))
def test_gates_multipliers_and_forms(implementation, case):
    check_qkv(implementation, **case)


@pytest.mark.parametrize("dtype", DTYPES)
def test_everything_at_once_in_each_dtype(implementation, dtype):
    check_qkv(implementation, dtype=dtype, gate=True, q_multiplier=0.3, norm=Norm(dtype), v_norm=Norm(dtype))


@pytest.mark.parametrize(**seeds(native=36, xla=10))
def test_random_combinations(implementation, seed):
    check_qkv(implementation, **qkv_case(seed))


Q, K, V = (normal((2, 5, heads, 8), seed=seed) for seed, heads in enumerate((4, 2, 2)))


def flat(x):
    return x.reshape(2, 5, -1)


SPELLINGS = {
    "a list": ([Q, K, V], {}),
    "counts that agree": ((Q, K, V), dict(num_heads=4, num_kv_heads=2, head_dim=8)),
    "flat, by head_dim": (tuple(map(flat, (Q, K, V))), dict(head_dim=8)),
    "some flat": ((flat(Q), K, flat(V)), dict(head_dim=8)),
    "packed, with head_dim": (flat(oracle.join_qkv(Q, K, V)), dict(num_heads=4, num_kv_heads=2, head_dim=8)),
}


@pytest.mark.parametrize(**named(SPELLINGS))
def test_ways_to_say_the_same(case):
    qkv, options = case
    found = run("native", lambda qkv: apply_rope_qkv(qkv, **options), qkv)
    assert_all_close(found, (oracle.rotate(Q), oracle.rotate(K), V))


def test_head_dim_is_not_doubled_by_a_gate():
    q, k, v, gate = apply_rope_qkv((flat(Q), flat(K), flat(V)), head_dim=8, gate=True)
    assert_all_close((q, k), (oracle.rotate(Q[:, :, 0::2]), oracle.rotate(K)))
    assert_same_bits((v, gate), (V, Q[:, :, 1::2]))


def test_a_traced_scalar_may_multiply_q(implementation):
    def op(qkv, factor):
        return apply_rope_qkv(qkv, q_multiplier=factor, implementation=implementation)

    assert_all_close(run(implementation, op, (Q, K, V), 0.5), (oracle.rotate(Q) / 2, oracle.rotate(K), V))


@pytest.mark.parametrize("used", range(4), ids=["q", "k", "v", "gate"])
def test_the_gradient_through_one_result_is_zero_for_the_rest(implementation, used):
    qkv, norm = normal((1, 3, 6, 16)), RMSNorm(over="all_heads")
    heads = [[0, 2], [4], [5], [1, 3]][used]
    cotangent = normal((1, 3, len(heads), 16), seed=1)

    def loss(qkv):
        options = dict(num_heads=2, num_kv_heads=1, gate=True, q_norm=norm, implementation=implementation)
        return (apply_rope_qkv(qkv, **options)[used] * cotangent).sum()

    turned = oracle.rotate(cotangent, transpose=True) if used < 2 else cotangent
    expected = np.zeros(qkv.shape)
    expected[:, :, heads] = oracle.rms_norm_vjp(qkv[:, :, heads], turned, over="all_heads")[0] if used == 0 else turned
    assert_all_close(run(implementation, jax.grad(loss), qkv, kernels=int(used < 2)), expected)


X = normal((1, 2, 3, 8))


def weights(*shape):
    return [normal(shape, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("counts", [{}, {"num_heads": 3}], ids=str)
def test_a_tuple_of_equal_shapes_is_q_k_and_v(implementation, counts):
    q, k, v = weights(*X.shape)
    found = run(implementation, lambda *qkv: apply_rope_qkv(qkv, implementation=implementation, **counts), q, k, v)
    assert_all_close(found, (oracle.rotate(q), oracle.rotate(k), v))


def test_head_dim_catches_a_wrong_head_count_under_a_partial_rope():
    qkv, rope, cache = normal((1, 2, 6 * 16)), Rope(4, span="front"), np.zeros((1, 2, 4, 8), np.float32)
    assert apply_rope_qkv(qkv, None, rope, num_heads=2, head_dim=16)[0].shape == (1, 2, 2, 16)
    wrong = dict(num_heads=4, head_dim=16)
    assert_refused(lambda: apply_rope_qkv(qkv, None, rope, **wrong), "head_dim", "num_heads")
    assert_refused(lambda: apply_rope_and_cache(qkv, cache, cache, None, rope, cache_index=0, **wrong), "head_dim")


@pytest.mark.parametrize(
    ("call", "mend"),
    [
        (lambda: apply_rope(X.reshape(1, 2, 24), None, Rope(8), layout="bsd"), "reshape"),
        (lambda: apply_rope(X.reshape(1, 2, 1, 24), None, Rope(8)), "reshape"),
        (lambda: apply_rope(np.concatenate([X, X], -1), None, Rope(8)), "gate"),
        (lambda: apply_rope_qkv((np.concatenate([X, X], -1), X, X), None, Rope(8)), "gate"),
        (lambda: apply_rope_qkv(normal((1, 2, 6 * 8)), None, Rope(8), num_heads=2, num_kv_heads=1), "gate"),
    ],
    ids=["flat", "flat, one head", "gated", "gated, separate", "gated, packed"],
)
def test_the_reshape_or_the_gate_is_named_before_span(call, mend):
    with pytest.raises(ValueError) as raised:
        call()
    assert mend in str(raised.value).lower().partition("span=")[0]


EACH = [Norm(), Norm()]
JOINT = {
    "no norm, default positions": dict(positions=None, offset=np.int32([2, 9])),
    "one norm for all": dict(norm=Norm("bfloat16"), dtype="bfloat16"),
    "a norm for each, on axes": dict(norm=EACH, axes=(0, 1, 2, 2) * 2, pairing="interleaved", flat=True),
    "a norm for the second alone": dict(norm=[None, Norm(over="all_heads")], v_norm=[Norm(), None]),
    "tables by token": dict(norm=EACH, table=Table("channel", "1s"), learned=True),
    "tables by row, default positions": dict(table=Table(), positions=None, learned=True),
    "gate and multiplier": dict(gate=True, q_multiplier="batched", packing="grouped"),
    "separate, heads first": dict(packing=None, layout="bhsd", d=(16, 16, 8)),
    "stacked, no batch": dict(stacked=True, heads=(2, 2), layout="shd"),
    "one input": dict(s=(4,), norm=[Norm()]),
    "five inputs, two of them empty": dict(s=(0, 3, 1, 0, 2), norm=[Norm()] * 5, layout="sbhd"),
}


@pytest.mark.parametrize(**named(JOINT))
def test_joint_options(implementation, case):
    check_qkv(implementation, **{"s": (3, 5), **case})


@pytest.mark.parametrize("dtype", DTYPES)
def test_joint_dtypes(implementation, dtype):
    check_qkv(implementation, s=(2, 3), dtype=dtype, norm=[Norm(dtype)] * 2)


@pytest.mark.parametrize(**seeds(native=12, xla=4))
def test_joint_random_combinations(implementation, seed):
    check_qkv(implementation, **joint_case(seed))


TEXT, IMAGE = normal((2, 3, 6, 16)), normal((2, 4, 6, 16))


def test_each_input_may_have_its_own_form(implementation):
    def op(text, image):
        qkvs = (text.reshape(2, 3, 96), tuple(image[:, :, i : i + 2] for i in (0, 2, 4)), text.reshape(2, 3, 3, 2, 16))
        return jax_rope.apply_rope_joint(qkvs, num_heads=2, implementation=implementation)

    q, k, v = oracle.split_qkv(np.concatenate([TEXT, IMAGE, TEXT], axis=1), 2, 2)
    assert_all_close(run(implementation, op, TEXT, IMAGE), (oracle.rotate(q), oracle.rotate(k), v))


def test_it_joins_what_a_call_for_each_input_gives(implementation):
    norms, options = [RMSNorm(normal((16,), seed=i)) for i in (0, 1)], dict(num_heads=2, implementation=implementation)
    text = jax_rope.apply_rope_qkv(TEXT, k_norm=norms[0], **options)
    image = jax_rope.apply_rope_qkv(IMAGE, k_norm=norms[1], offset=3, **options)
    joined = [np.concatenate(pair, axis=1) for pair in zip(text, image, strict=True)]
    assert_all_close(jax_rope.apply_rope_joint([TEXT, IMAGE], k_norm=norms, **options), joined, tolerance=2e-7)


def test_one_input_alone_may_be_mapped_and_differentiated(implementation):
    images, cotangent = normal((3, *IMAGE.shape)), normal((2, 7, 2, 16))

    def loss(image):
        q, _, v = jax_rope.apply_rope_joint([TEXT, image], num_heads=2, q_norm=RMSNorm(), implementation=implementation)
        return (q * cotangent).sum(), v

    gradients, v = run(implementation, jax.vmap(jax.grad(loss, has_aux=True)), images, kernels=2)
    turned = oracle.rotate(cotangent, transpose=True)[:, 3:]
    expected = np.zeros(images.shape)
    expected[..., :2, :] = [oracle.rms_norm_vjp(image[:, :, :2], turned)[0] for image in images]
    assert_all_close(gradients, expected)
    assert_same_bits(v, np.stack([np.concatenate([TEXT, image], axis=1)[:, :, 4:] for image in images]))


@pytest.mark.parametrize("leading", [(), (5,), (2, 5)], ids=["bias", "weight", "stacked weights"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_pack_and_unpack(packing, leading):
    packed = normal((*leading, 10, 4), "bfloat16")
    weights = [w.reshape(*leading, -1) for w in oracle.split_qkv(packed, 6, 2, packing)]
    options = {"num_heads": 6, "num_kv_heads": 2, "packing": packing}
    assert_same_bits(pack_qkv(*weights, **options), packed.reshape(*leading, 40))
    assert_same_bits(unpack_qkv(packed.reshape(*leading, 40), **options), weights)


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_packed_projection_equals_three_separate_ones(implementation, packing):
    x = normal((2, 5, 6))
    weights = [normal((6, heads * 8), seed=seed) for seed, heads in enumerate((4, 2, 2))]
    options = {"num_heads": 4, "num_kv_heads": 2, "packing": packing}
    qkv = x @ np.asarray(pack_qkv(*weights, **options))
    result = run(implementation, lambda x: apply_rope_qkv(x, implementation=implementation, **options), qkv)
    q, k, v = ((oracle.f64(x) @ weight).reshape(2, 5, -1, 8) for weight in weights)
    assert_all_close(result, (oracle.rotate(q), oracle.rotate(k), v))


@pytest.mark.parametrize("packing", ["concat", "grouped"])
def test_gated_weights_pack_and_unpack(packing):
    weights = (normal((5, 4 * 16)), normal((5, 2 * 8)), normal((5, 2 * 8), seed=1))
    options = dict(num_heads=4, num_kv_heads=2, packing=packing, gate=True)
    packed = pack_qkv(*weights, **options)
    assert_same_bits(unpack_qkv(packed, **options), weights)
    by_head = [w.reshape(5, heads, -1) for w, heads in zip(weights, (4, 2, 2), strict=True)]
    assert_same_bits(pack_qkv(*by_head, head_dim=8, **options), packed)
    found = apply_rope_qkv(packed, None, Rope.identity(), layout="shd", **options)
    assert_same_bits(found, (by_head[0][..., :8], *by_head[1:], by_head[0][..., 8:]))


@pytest.mark.parametrize("packing", ["concat", "grouped"])
@pytest.mark.parametrize("shape", [(5, 4, 8), (4, 4, 8), (4, 8), (2, 5, 4, 8)], ids=str)
def test_flax_kernels_are_packed_by_head_given_head_dim(shape, packing):
    packed = pack_qkv(*weights(*shape), num_heads=4, head_dim=8, packing=packing)
    assert_same_bits(packed, oracle.join_qkv(*weights(*shape), packing).reshape(*shape[:-2], -1))


@pytest.mark.parametrize("shape", [(5, 4, 8), (4, 8)], ids=str)
def test_weights_that_can_be_read_both_ways_need_head_dim(shape):
    assert_refused(lambda: pack_qkv(*weights(*shape), num_heads=4), "head_dim=8", "head_dim=2")
    packed = pack_qkv(*weights(*shape), num_heads=4, head_dim=2)
    assert_same_bits(packed, np.concatenate(weights(*shape), axis=-1))


@pytest.mark.parametrize(
    ("shape", "options"), [((5, 32), {}), ((32,), {}), ((4, 5, 32), {}), ((4, 32), {"head_dim": 8})]
)
def test_weights_with_one_reading_are_packed_flat(shape, options):
    packed = pack_qkv(*weights(*shape), num_heads=4, **options)
    assert_same_bits(packed, np.concatenate(weights(*shape), axis=-1))


def test_flax_kernels_of_unequal_heads_are_told_of_head_dim():
    kv = normal((5, 2, 8))
    assert_refused(lambda: pack_qkv(normal((5, 4, 8)), kv, kv, num_heads=4, num_kv_heads=2), "head_dim")
