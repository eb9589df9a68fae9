"""The Python blocks of the README and the manual run, and the recipes agree with the oracle."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from doc_pages import BLOCK, run_page
from flax import nnx
from helpers import assert_all_close, assert_close, normal
from oracle import f64
from paths import ROOT

import jax_rope

pytestmark = pytest.mark.standard_promotion

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_8_DEVICES = {"sharding.md"}
TOLERANCE = 2e-5  # float32 matmuls and a softmax lie between the op and the result.


@pytest.fixture(autouse=True)
def float32_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def recipes():
    return run_page(ROOT / "docs" / "recipes.md")


@pytest.fixture
def drop_in():
    return run_page(ROOT / "docs" / "drop-in.md")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))], ids=lambda p: p.name
)
def test_the_code_runs(page):
    if page.name in NEEDS_8_DEVICES and jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    run_page(page)


def test_the_reference_has_every_public_name():
    documented = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    public = [*jax_rope.__all__, *(f"compat.{name}" for name in jax_rope.compat.__all__)]
    assert sorted(documented) == sorted(f"jax_rope.{name}" for name in public)


def attend(q, k, v, *, causal, window=None):
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, f64(v)))
    weights = np.exp(np.einsum("bshd,bthd->bhst", q, k) / np.sqrt(q.shape[-1]))
    weights = np.tril(weights) if causal else weights
    weights = np.triu(weights, 1 - window) if window else weights
    return np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v)


def qwen3_layer(recipes, x, positions, window=None):
    params = recipes.params
    q, k, v = ((f64(x) @ f64(w)).reshape(*x.shape[:2], -1, 128) for w in params["qkv"])
    q = oracle.rotate(oracle.rms_norm(q, params["q_norm"]), positions, theta=1e6)
    k = oracle.rotate(oracle.rms_norm(k, params["k_norm"]), positions, theta=1e6)
    return attend(q, k, v, causal=True, window=window).reshape(*x.shape[:2], -1) @ f64(params["out"])


def test_the_qwen3_layer(recipes):
    x, positions = normal((2, 5, 32)), np.int32([3, 4, 9, 1000, 1001])
    found = recipes.qwen3_attention(recipes.params, x, positions)
    assert_close(found, qwen3_layer(recipes, x, positions), tolerance=TOLERANCE)


def test_the_decode_step_on_sequences_of_different_lengths(recipes):
    x, rows = normal((2, 5, 32)), np.arange(2)
    expected = qwen3_layer(recipes, x, None)
    caches = [jnp.asarray(normal((2, 8, 2, 128), seed=seed)) for seed in (0, 1)]  # Stale rows.
    for step in range(5):
        lengths = np.int32([step, step // 2])
        y, caches = recipes.decode_step(recipes.params, x[rows, lengths, None], caches, lengths)
        assert_close(y, expected[rows, lengths, None], tolerance=TOLERANCE)


def test_a_left_padded_batch_equals_each_prompt_alone(recipes):
    x, padding = normal((2, 7, 32)), [0, 3]
    caches = [jnp.asarray(normal((2, 8, 2, 128), seed=seed)) for seed in (0, 1)]
    valid, found = np.arange(8) >= np.int32(padding)[:, None], []
    for start, end in [(0, 5), (5, 6), (6, 7)]:
        y, caches = recipes.padded_step(recipes.params, x[:, start:end], caches, valid, start)
        found.append(y)
    for b, first in enumerate(padding):
        expected = qwen3_layer(recipes, x[b : b + 1, first:], None)
        assert_close(np.concatenate(found, axis=1)[b : b + 1, first:], expected, tolerance=TOLERANCE)
    # Attention cannot tell a shift of every position, but the cache can.
    first_key = oracle.rms_norm(
        (f64(x[1, 3]) @ f64(recipes.params["qkv"][1])).reshape(2, 128), recipes.params["k_norm"]
    )
    assert_close(caches[0][1, 3], first_key, tolerance=TOLERANCE)


def test_the_ring_cache_after_prompts_longer_and_shorter_than_the_window(recipes):
    x, rows, lengths = normal((2, 12, 32)), np.arange(2), np.int32([8, 1])
    expected = qwen3_layer(recipes, x, None, recipes.WINDOW)
    caches = [jnp.asarray(normal((2, recipes.WINDOW, 2, 128), seed=seed)) for seed in (0, 1)]
    y, caches = recipes.ring_prefill(recipes.params, x[:, :8], caches, lengths)
    assert_close(y, expected[:, :8], tolerance=TOLERANCE)
    for _ in range(recipes.WINDOW + 1):
        y, caches = recipes.ring_step(recipes.params, x[rows, lengths, None], caches, lengths)
        assert_close(y, expected[rows, lengths, None], tolerance=TOLERANCE)
        lengths = lengths + 1


def test_speculative_steps_give_the_tokens_of_plain_decoding(recipes):
    embedding, head = (f64(recipes.vocabulary[name]) for name in ("embedding", "head"))
    tokens = np.int32([[3], [7]])
    for _ in range(12):
        chosen = (qwen3_layer(recipes, embedding[tokens], None)[:, -1:] @ head).argmax(-1)
        tokens = np.concatenate([tokens, chosen], axis=1, dtype=np.int32)
    caches = [jnp.asarray(normal((2, 16, 2, 128), seed=seed)) for seed in (0, 1)]
    lengths = np.int32([0, 0])
    for right in [(3, 0), (1, 2), (0, 3), (2, 1)]:  # how many of each sequence's drafts come before a wrong one
        truth = np.take_along_axis(tokens, np.asarray(lengths)[:, None] + np.arange(5), axis=1)
        drafts = (truth[:, 1:4] + (np.arange(3) == np.int32(right)[:, None])) % len(embedding)
        arguments = recipes.params, recipes.vocabulary, truth[:, 0], drafts, caches, lengths
        chosen, count, caches, lengths = recipes.speculative_step(*arguments)
        for b, accepted in enumerate(right):
            np.testing.assert_array_equal(np.asarray(chosen)[b, : count[b]], truth[b, 1 : accepted + 2])
    np.testing.assert_array_equal(lengths, [10, 10])
    # Equal tokens could hide a stale row, but the keys cannot.
    keys = (embedding[tokens[:, :10]] @ f64(recipes.params["qkv"][1])).reshape(2, 10, 2, 128)
    keys = oracle.rotate(oracle.rms_norm(keys, recipes.params["k_norm"]), None, theta=1e6)
    assert_close(caches[0][:, :10], keys, tolerance=TOLERANCE)


def test_the_servers_step_mixes_prefill_decoding_and_padding(recipes):
    x, page_table, stale = normal((2, 7, 32)), np.int32([[4, 1], [2, 5]]), normal((3, 6, 4, 4, 128))
    expected, cache = qwen3_layer(recipes, x, None), jnp.asarray(stale.copy())
    steps = [([0] * 5 + [1, -1, -1], [0, 1, 2, 3, 4, 0, 0, 0]), ([1] * 5 + [0, -1, -1], [1, 2, 3, 4, 5, 5, 0, 0])]
    for sequences, positions in np.int32(steps):
        tokens = np.where(sequences[:, None] < 0, 9, x[sequences, positions])
        y, cache = recipes.server_step(recipes.params, tokens, cache, 2, page_table, sequences, positions)
        assert_close(y[:6], expected[sequences, positions][:6], tolerance=TOLERANCE)
    np.testing.assert_array_equal(cache[:2], stale[:2])


def deepseek_scores(q, k_content, k_shared, positions):
    # YaRN: pairs up to 10 turn over 32 times in 4096 tokens and stay; those from 23 turn under once and slow.
    slowed = np.clip((np.arange(32) - 10) / (23 - 10), 0, 1)
    inv_freq = (1e4 ** (-np.arange(32) / 32) * (1 - slowed + slowed / 40)).astype(np.float32)
    q_tail, k_tail = (
        oracle.rotate(x, positions, inv_freq=inv_freq, pairing="interleaved") for x in (q[..., 128:], k_shared)
    )
    content = np.einsum("bshd,bthd->bhst", f64(q[..., :128]), f64(k_content))
    rotary = np.einsum("bshd,btd->bhst", q_tail, k_tail[:, :, 0])
    return (content + rotary) * (0.1 * np.log(40) + 1) ** 2 / np.sqrt(192)


def test_latent_attention(recipes):
    args = normal((2, 5, 4, 192)), normal((2, 5, 4, 128)), normal((2, 5, 1, 64)), np.int32([0, 1, 70, 5000, 100_000])
    assert_close(recipes.mla_scores(*args), deepseek_scores(*args), tolerance=TOLERANCE)


def test_latent_decoding_equals_attention_over_expanded_heads(recipes):
    q, latent, mla = normal((2, 4, 4, 192)), normal((2, 4, 576)), recipes.mla
    normed = oracle.rms_norm(latent[..., :512], mla["norm"].weight)
    k, v = (np.einsum("btc,chd->bthd", normed, f64(mla[name])) for name in ("k_up", "v_up"))
    weights = np.tril(np.exp(deepseek_scores(q, k, latent[:, :, None, 512:], None)))
    expected = np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v)
    cache, rows = jnp.asarray(normal((2, 8, 576))), np.arange(2)
    for step in range(4):
        lengths = np.int32([step, step // 2])
        y, cache = recipes.mla_decode_step(mla, q[rows, lengths, None], latent[rows, lengths, None], cache, lengths)
        assert_close(y, expected[rows, lengths, None], tolerance=TOLERANCE)


def turn_axes(x, widths, ids):
    runs = np.split(x, np.cumsum(widths)[:-1], axis=-1)
    turned = [oracle.rotate(run, at, pairing="interleaved") for run, at in zip(runs, np.transpose(ids), strict=True)]
    return np.concatenate(turned, axis=-1)


def test_the_wan_block(recipes):
    x, wan, ids = normal((2, 12, 32)), recipes.wan, list(np.ndindex(2, 2, 3))
    q, k, v = (f64(x) @ f64(wan[name]) for name in "qkv")
    q, k = oracle.rms_norm(q, wan["norm_q"]), oracle.rms_norm(k, wan["norm_k"])
    q, k, v = (y.reshape(2, 12, 2, 128) for y in (q, k, v))
    expected = attend(turn_axes(q, (44, 42, 42), ids), turn_axes(k, (44, 42, 42), ids), v, causal=False)
    assert_close(recipes.wan_attention(wan, x, recipes.wan_positions), expected, tolerance=TOLERANCE)


def test_the_flux_block(recipes):
    text, image = normal((2, 4, 32)), normal((2, 8, 32))
    ids = [(0, 0, 0)] * 4 + list(np.ndindex(1, 2, 3)) + [(1, 0, 0), (1, 0, 1)]

    def project(x, stream):
        q, k, v = oracle.split_qkv((f64(x) @ f64(stream["qkv"])).reshape(2, -1, 6, 128), 2, 2)
        return oracle.rms_norm(q, stream["norm_q"]), oracle.rms_norm(k, stream["norm_k"]), v

    q, k, v = (np.concatenate(pair, axis=1) for pair in zip(*map(project, (text, image), recipes.streams), strict=True))
    expected = attend(turn_axes(q, (16, 56, 56), ids), turn_axes(k, (16, 56, 56), ids), v, causal=False)
    found = recipes.flux_attention(recipes.streams, text, image, recipes.flux_positions)
    assert_all_close(found, [expected[:, :4], expected[:, 4:]], tolerance=TOLERANCE)


def test_the_drop_in_changes_keep_the_results_to_float32_precision(drop_in):
    for before, after, args in [
        (drop_in.model.before, drop_in.model.after, (drop_in.x, drop_in.positions)),
        (drop_in.before, drop_in.after, (*drop_in.projected, drop_in.positions)),
        (drop_in.diffusers_before, drop_in.diffusers_after, drop_in.arguments),
    ]:
        assert_all_close(after(*args), before(*args), tolerance=TOLERANCE)


def test_the_changed_flax_model_keeps_every_parameters_gradient(drop_in):
    def gradients(method):
        def loss(model):
            return sum(jnp.vdot(y, normal(y.shape)) for y in method(model, drop_in.x, drop_in.positions))

        return jax.tree.leaves(nnx.jit(nnx.grad(loss))(drop_in.model))

    found = gradients(drop_in.Attention.after)
    assert len(found) == 5
    assert_all_close(found, gradients(drop_in.Attention.before), tolerance=TOLERANCE)


def test_the_scanned_layers_turn_by_their_own_ropes(drop_in):
    expected = [oracle.rotate(drop_in.q, drop_in.positions, theta=theta) for theta in (1e4, 1e6) * 2]
    for body, inputs in [(drop_in.by_frequencies, drop_in.frequencies), (drop_in.by_kind, np.int32([0, 1, 0, 1]))]:
        assert_close(jax.lax.scan(body, None, inputs)[1], np.stack(expected))
    np.testing.assert_array_equal(drop_in.by_frequencies(None, np.zeros(32, np.float32))[1], drop_in.q)
