"""A `QueryScale` follows the positions and the offset of the op that it is given to."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, run
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_rope
from jax_rope import QueryScale, Rope, Tables, apply_rope_and_cache, apply_rope_qkv, qkv_options

LLAMA4 = {"model_type": "llama4_text", "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
X, W, CACHE = normal((2, 4, 8)), normal((8, 2, 8)), np.zeros((2, 12, 2, 8), np.float32)
Q = np.einsum("bse,ehd->bshd", X, W)
COUNTED, POSITIONS, OFFSETS = np.arange(4), np.int32([[-1, 0, 8190, 8191], [5, 16383, 7, 8]]), np.int32([90_000, 8189])


def options(**arguments):
    return qkv_options(LLAMA4, layer=3, **arguments)


def scaled(positions):
    return Q * (1 + 0.1 * np.log1p((np.maximum(positions, 0) + 1) // 8192))[..., None, None]


def latent(positions, q_multiplier, implementation, offset=None, **_):
    arguments = dict(q_multiplier=q_multiplier, offset=offset, implementation=implementation, cache_index=0)
    still = Rope(4, frequencies=(0, 0), span="back")
    return jax_rope.apply_rope_and_cache_latent(Q, X, CACHE[:, :, 0], positions, still, **arguments)


OPS = {
    "qkv": lambda at, **kw: apply_rope_qkv((Q, Q, Q), at, **kw),
    "joint": lambda at, **kw: jax_rope.apply_rope_joint([(Q[:, :1],) * 3, (Q[:, 1:],) * 3], at, **kw),
    "cache": lambda at, **kw: apply_rope_and_cache((Q, Q, Q), CACHE, CACHE, at, cache_index=0, **kw),
    "latent": latent,
    "project": lambda at, **kw: jax_rope.project_qkv(X, (W, W, W), at, **kw),
}


@pytest.mark.parametrize("op", OPS)
def test_every_op_adds_its_offset(op, implementation):
    def q(positions, offset):
        with jax.default_matmul_precision("highest"):
            return OPS[op](positions, offset=offset, implementation=implementation, **options(positions=positions))[0]

    np.testing.assert_allclose(jax.jit(q)(POSITIONS, OFFSETS), scaled(POSITIONS + OFFSETS[:, None]), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("own", "positions", "offset", "expected"),
    [
        (None, None, 0, COUNTED),
        (None, POSITIONS, 0, POSITIONS),
        (None, None, 90_000, COUNTED + 90_000),
        (COUNTED, None, 90_000, COUNTED + 90_000),
        (COUNTED + 90_000, None, 90_000, COUNTED + 90_000),
        (POSITIONS + 90_000, POSITIONS, 90_000, POSITIONS + 90_000),
        (POSITIONS, None, 0, POSITIONS),
    ],
)
def test_its_own_positions_serve_only_a_call_without_any(own, positions, offset, expected):
    assert_close(apply_rope_qkv((Q, Q, Q), positions, offset=offset, **options(positions=own))[0], scaled(expected))


def test_the_gradient_is_scaled_too(implementation):
    def loss(q):
        return (apply_rope_qkv((q, Q, Q), offset=OFFSETS, implementation=implementation, **options())[0] * Q).sum()

    assert_close(run(implementation, jax.grad(loss), Q), scaled(COUNTED + OFFSETS[:, None]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("a"), P("b"), P(None, "a")])
def test_positions_and_offsets_may_be_sharded_apart(kind, spec):
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu")[:4])):
        arrays = jax.device_put(Q, P("a")), jax.device_put(POSITIONS, spec), jax.device_put(OFFSETS, P("a"))
        found = jax.jit(lambda q, at, offset: apply_rope_qkv((q, q, q), at, offset=offset, **options())[0])(*arrays)
    assert_close(found, scaled(POSITIONS + OFFSETS[:, None]))


def test_positions_that_nothing_tells_are_refused():
    with pytest.raises(ValueError, match="positions is None"):
        apply_rope_and_cache((Q, Q, Q), CACHE, CACHE, None, cache_index=7, **options())
    found = apply_rope_and_cache((Q, Q, Q), CACHE, CACHE, None, cache_index=7, **options(positions=POSITIONS))[0]
    assert_close(found, scaled(POSITIONS))
    tables = Tables(*Rope(8).cos_sin(POSITIONS), per="pair")
    with pytest.raises(ValueError, match="Tables do not tell"):
        apply_rope_qkv((Q, Q, Q), **options() | {"rope": tables})
    with pytest.raises(ValueError, match=r"no positions.*at\(positions\)"):
        jnp.asarray(options()["q_multiplier"])


def test_with_positions_it_serves_as_an_array():
    def uses(positions):
        scale, q = options(positions=positions)["q_multiplier"], jnp.asarray(Q)
        assert (scale.shape, scale.dtype) == ((2, 4), np.float32)
        by_operators = (q.transpose(2, 3, 0, 1) * (2 * scale / 2)[None, None]).transpose(2, 3, 0, 1)
        by_reflection = q * (jnp.ones((2, 4)) * scale)[..., None, None]
        return q * scale[..., None, None], q * jnp.expand_dims(scale, (2, 3)), by_operators, by_reflection

    for found in (*uses(POSITIONS), *jax.jit(uses)(POSITIONS)):
        assert_close(found, scaled(POSITIONS))


def test_it_can_be_stored():
    scale = QueryScale(0.1, 8192, shift=1, positions=POSITIONS)
    stored = jax.export.export(jax.jit(lambda scale: Q * scale[..., None, None]))(scale).serialize()
    assert_close(jax.export.deserialize(stored).call(pickle.loads(pickle.dumps(scale))), scaled(POSITIONS))


@pytest.mark.parametrize(("arguments", "error"), [((0.1, 0), ValueError), (("0.1", 8), TypeError)])
def test_bad_settings(arguments, error):
    with pytest.raises(error, match="QueryScale's"):
        QueryScale(*arguments)
