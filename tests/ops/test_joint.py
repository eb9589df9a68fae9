"""`apply_rope_joint`: several projections, one joined sequence."""

import jax
import numpy as np
import oracle
import pytest
from checks import Norm, Table, check_qkv, named
from helpers import DTYPES, assert_all_close, assert_same_bits, normal, run
from sampling import joint_case, seeds

import jax_rope
from jax_rope import RMSNorm

EACH = [Norm(), Norm()]
CASES = {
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


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_qkv(implementation, **{"s": (3, 5), **case})


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(implementation, dtype):
    check_qkv(implementation, s=(2, 3), dtype=dtype, norm=[Norm(dtype)] * 2)


@pytest.mark.parametrize(**seeds(native=12, xla=4))
def test_random_combinations(implementation, seed):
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
