"""`with_rope` in Flax's attention modules, the manual's NNX recipe, and `Rope` as a field of a module."""

import inspect
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from doc_pages import run_page
from flax import linen, nnx
from helpers import assert_all_close, assert_close, normal, run
from paths import ROOT

from jax_rope import Rope, apply_rope, with_rope
from jax_rope.scaling import YaRN

pytestmark = pytest.mark.standard_promotion

ROPE = Rope(8, 100.0, scaling=YaRN(4, 16))
X = normal((2, 5, 16))
CAUSAL = np.tril(np.ones((5, 5), bool))[None, None]

needs_input_positions = pytest.mark.skipif(
    "input_positions" not in inspect.signature(nnx.MultiHeadAttention.__call__).parameters,
    reason="this Flax does not pass positions on",
)


@pytest.fixture(autouse=True)
def float32_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


def turned(x, positions=None):
    return oracle.rotate(x, positions, inv_freq=ROPE.inv_freq(), scale=ROPE.attention_factor)


def causal_attention(weights, positions=None):
    """What both of Flax's modules compute from X, in float64."""
    q, k, v = (np.einsum("bsf,fhd->bshd", X, oracle.f64(weights[name]["kernel"])) for name in ("query", "key", "value"))
    scores = np.exp(np.einsum("bshd,bthd->bhst", turned(q, positions), turned(k, positions)) / 8**0.5) * CAUSAL
    attended = np.einsum("bhst,bthd->bshd", scores / scores.sum(-1, keepdims=True), v)
    return np.einsum("bshd,hdf->bsf", attended, oracle.f64(weights["out"]["kernel"]))


def nnx_layer(implementation):
    attention_fn = with_rope(nnx.dot_product_attention, ROPE, implementation=implementation)
    layer = nnx.MultiHeadAttention(2, 16, attention_fn=attention_fn, use_bias=False, rngs=nnx.Rngs(0))
    return layer, nnx.to_pure_dict(nnx.state(layer, nnx.Param))


@needs_input_positions
def test_nnx_attention_with_positions(implementation):
    layer, weights = nnx_layer(implementation)
    positions = np.int32([[0, 1, 2, 0, 1], [9, 4, 7, 7, 30]])
    found = run(implementation, lambda x, at: layer(x, mask=CAUSAL, decode=False, input_positions=at), X, positions)
    assert_close(found, causal_attention(weights, positions))


@pytest.mark.parametrize("start", [None, pytest.param(100, marks=needs_input_positions)])
def test_nnx_cached_decoding(implementation, start):
    layer, weights = nnx_layer(implementation)
    layer.init_cache((2, 7, 16))
    step = nnx.jit(lambda layer, x, options: layer(x, decode=True, **options))
    options = [{"input_positions": np.full((2, 1), start + t, np.int32)} if start else {} for t in range(5)]
    steps = [step(layer, X[:, t : t + 1], options[t]) for t in range(5)]
    assert_close(np.concatenate(steps, axis=1), causal_attention(weights))


def test_linen_attention_and_cached_decoding(implementation):
    attention_fn = with_rope(linen.dot_product_attention, ROPE, implementation=implementation)
    layer = linen.MultiHeadDotProductAttention(2, use_bias=False, attention_fn=attention_fn, decode=True)
    variables = jax.jit(layer.init)(jax.random.key(0), np.zeros((2, 7, 16), np.float32))
    expected = causal_attention(variables["params"])
    whole = layer.clone(decode=False)
    assert_close(run(implementation, lambda x: whole.apply(variables, x, mask=CAUSAL), X), expected)

    step = jax.jit(lambda variables, x: layer.apply(variables, x, mutable="cache"))
    for t in range(5):
        y, cache = step(variables, X[:, t : t + 1])
        variables = variables | cache
        assert_close(y, expected[:, t : t + 1])


def rotated(query, key, value=None, mask=None):
    """An attention function that shows what it was given."""
    return query, key


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_any_number_of_batch_axes_and_separate_key_positions(batch, implementation):
    q, k = normal((*batch, 2, 4, 8)), normal((*batch, 5, 2, 8))
    at = np.arange(2 * np.prod(batch, dtype=int), dtype=np.int32).reshape(*batch, 2) * 3
    attention = with_rope(rotated, ROPE, positions=at, key_positions=np.arange(5) + 7, implementation=implementation)
    found_q, found_k = run(implementation, attention, q, k, kernels=2)
    assert_close(found_q, turned(q.reshape(-1, 2, 4, 8), at.reshape(-1, 2)).reshape(q.shape))
    assert_close(found_k, turned(k.reshape(-1, 5, 2, 8), np.arange(5) + 7).reshape(k.shape))


def test_a_decode_step_finds_each_sequences_own_row():
    q, k = normal((2, 1, 2, 8)), normal((2, 5, 2, 8))
    mask = np.array([[0, 1, 1, 0, 0], [1, 1, 1, 1, 0]], bool)[:, None, None]
    found_q, found_k = jax.jit(with_rope(rotated, ROPE))(q, k, mask=mask)
    assert_close(found_q, turned(q, [[2], [3]]))
    assert_close(found_k, turned(k))


def test_the_softmax_factor_goes_into_the_query():
    rope, x = Rope(8, scaling=YaRN(40, 4096, mscale=1, mscale_all_dim=1)), normal((1, 3, 1, 8))
    q, k = jax.jit(with_rope(rotated, rope))(x, x)
    assert_close(q, 1.873854 * oracle.f64(k))


@pytest.mark.parametrize(("queries", "mask"), [(1, None), (2, np.ones((1, 1, 2, 5), bool))])
def test_unequal_lengths_need_positions(queries, mask):
    with pytest.raises(ValueError, match="key_positions="):
        with_rope(rotated, ROPE)(normal((1, queries, 2, 8)), normal((1, 5, 2, 8)), mask=mask)


def test_none_is_not_a_rope():
    with pytest.raises(TypeError, match=r"Rope.identity\(\)"):
        with_rope(rotated, None)


class Adapted(nnx.Module):
    """A projection that still shows its kernel, but rounds it and adds a low-rank term when it is called."""

    def __init__(self, linear):
        self.kernel = linear.kernel
        self.down, self.up = nnx.Param(normal((32, 2))), nnx.Param(normal((2, *linear.kernel.shape[1:])))

    def __call__(self, x):
        return jnp.tensordot(x, jnp.round(8 * self.kernel[...]) / 8 + jnp.tensordot(self.down[...], self.up[...], 1), 1)


def test_the_nnx_recipe_keeps_what_the_projections_do_and_trains_their_adapters():
    page = run_page(ROOT / "docs" / "migrating.md")
    model = page.Attention(nnx.Rngs(0))
    model.q, model.k, model.v = map(Adapted, (model.q, model.k, model.v))

    def results_and_gradients(method):
        def loss(model):
            results = method(model, page.x, page.positions)
            return sum(jnp.vdot(y, normal(y.shape)) for y in results), results

        return nnx.jit(nnx.grad(loss, has_aux=True))(model)

    gradients, _ = found = results_and_gradients(page.Attention.after)
    assert all(np.any(gradients[letter]["up"][...]) for letter in "qkv")
    assert_all_close(found, results_and_gradients(page.Attention.before), tolerance=2e-5)


@pytest.mark.parametrize(("layer", "x"), [("bfloat16", "float32"), ("float32", "bfloat16"), (None, "bfloat16")])
def test_the_nnx_recipe_keeps_the_layers_dtype(layer, x):
    page = run_page(ROOT / "docs" / "migrating.md")
    model, args = page.Attention(nnx.Rngs(0), layer), (page.x.astype(x), page.positions)
    assert jax.eval_shape(model.after, *args) == jax.eval_shape(model.before, *args)


def test_the_maxtext_recipe_reads_each_shards_own_q_k_and_v():
    page = run_page(ROOT / "docs" / "migrating.md")
    q, k, v = page.q, page.k, page.v
    fused = np.concatenate([each.reshape(2, 6, 2, -1, 64) for each in (q, k, v)], axis=3).reshape(2, 6, 8, 64)
    mesh, positions = jax.sharding.Mesh(jax.devices("cpu")[:2], ("tensor",)), np.asarray(page.positions)
    found = jax.jit(lambda qkv: page.after_fused(qkv, positions, mesh))(
        jax.device_put(fused, jax.NamedSharding(mesh, jax.P()))
    )
    expected = page.old_rope(q, positions, 1e4) / 8, page.old_rope(k, positions, 1e4), v
    assert_all_close(found, expected, tolerance=2e-5)


class NnxLayer(nnx.Module):
    def __init__(self):
        self.weight, self.rope = nnx.Param(jnp.ones(8)), ROPE


class EquinoxLayer(eqx.Module):
    weight: jax.Array
    rope: Rope


def loss(layer):
    return apply_rope(X.reshape(2, 5, 2, 8) * layer.weight[...], None, layer.rope).sum()


def train_nnx():
    layer = NnxLayer()
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param)
    nnx.jit(lambda layer, optimizer: optimizer.update(layer, nnx.grad(loss)(layer)))(layer, optimizer)
    return layer


@jax.jit
def train_equinox():
    layer, optimizer = EquinoxLayer(jnp.ones(8), ROPE), optax.adamw(0.1, weight_decay=0.5)
    updates, _ = optimizer.update(jax.grad(loss)(layer), optimizer.init(layer), layer)
    return eqx.apply_updates(layer, updates)


@pytest.mark.parametrize("train", [train_nnx, train_equinox], ids=["nnx", "equinox"])
def test_a_rope_field_survives_an_optimizer_step_a_cast_and_pickling(train):
    cast = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), train())
    layer = pickle.loads(pickle.dumps(cast))
    assert layer.weight[...].dtype == jnp.bfloat16 and np.all(layer.weight[...] != 1)
    assert layer.rope == ROPE
    np.testing.assert_array_equal(layer.rope.inv_freq(), ROPE.inv_freq(), strict=True)
