"""The Python blocks of the README and the manual run, and the recipes agree with the oracle."""

import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from doc_pages import BLOCK, DOCS, run_page
from flax import nnx
from helpers import assert_all_close, assert_close, normal
from oracle import f64
from paths import ROOT

import jax_rope
from jax_rope import Rope, apply_rope, grid_positions, packed_positions, scaling
from jax_rope.compat import apex, boostr, llmc, wall_x

pytestmark = pytest.mark.standard_promotion

PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
NEEDS_8_DEVICES = {"sharding.md"}
TOLERANCE = 2e-5  # float32 matmuls and a softmax lie between the op and the result.


@pytest.fixture(autouse=True)
def float32_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def training():
    return run_page(DOCS / "training.md")


@pytest.fixture
def serving():
    return run_page(DOCS / "serving.md")


@pytest.fixture
def diffusion():
    return run_page(DOCS / "diffusion.md")


@pytest.fixture
def migrating():
    return run_page(DOCS / "migrating.md")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))], ids=lambda p: p.name
)
def test_the_code_runs(page):
    if page.name in NEEDS_8_DEVICES and jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    run_page(page)


def test_the_reference_has_every_public_name():
    documented = re.findall(r"^::: (\S+)", (DOCS / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    public = [*jax_rope.__all__, *(f"compat.{name}" for name in jax_rope.compat.__all__)]
    assert sorted(documented) == sorted(f"jax_rope.{name}" for name in public)


def test_the_lists_of_families_are_current():
    tool = runpy.run_path(str(ROOT / "tools" / "list_families.py"))
    page = tool["PAGE"].read_text(encoding="utf-8")
    assert tool["with_lists"](page.replace("`llama`,", "")) == page, "run `python tools/list_families.py`"


def test_the_version_is_the_same_everywhere():
    assert f'\nversion = "{jax_rope.__version__}"\n' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    assert f"\n## {jax_rope.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def attend(q, k, v, *, causal, window=None):
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, f64(v)))
    weights = np.exp(np.einsum("bshd,bthd->bhst", q, k) / np.sqrt(q.shape[-1]))
    weights = np.tril(weights) if causal else weights
    weights = np.triu(weights, 1 - window) if window else weights
    return np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v)


def projections(params, x):
    x = oracle.rms_norm(x, params["norm"]) if "norm" in params else f64(x)
    return [np.tensordot(x, f64(weight), 1) for weight in params["qkv"]]


def qwen3_layer(page, x, positions, window=None):
    params = page.params
    q, k, v = projections(params, x)
    q = oracle.rotate(oracle.rms_norm(q, params["q_norm"]), positions, theta=1e6)
    k = oracle.rotate(oracle.rms_norm(k, params["k_norm"]), positions, theta=1e6)
    return attend(q, k, v, causal=True, window=window).reshape(*x.shape[:2], -1) @ f64(params["out"])


def test_the_training_layer(training):
    x, positions = normal((2, 5, 32)), np.int32([3, 4, 9, 1000, 1001])
    found = jax.jit(training.layer)(training.params, x, positions)
    assert_close(found, qwen3_layer(training, x, positions), tolerance=TOLERANCE)


def test_the_training_layers_gradients_are_the_same_under_remat(training):
    def gradients(layer):
        return jax.jit(jax.grad(lambda params: layer(params, normal((2, 5, 32)), None).sum()))(training.params)

    assert_all_close(gradients(training.saving), gradients(training.layer), tolerance=TOLERANCE)


def test_the_decode_step_on_sequences_of_different_lengths(serving):
    x, rows = normal((2, 5, 32)), np.arange(2)
    expected = qwen3_layer(serving, x, None)
    caches = [jnp.asarray(normal((2, 8, 2, 128), seed=seed)) for seed in (0, 1)]  # Stale rows.
    for step in range(5):
        lengths = np.int32([step, step // 2])
        y, caches = serving.decode_step(serving.params, x[rows, lengths, None], caches, lengths)
        assert_close(y, expected[rows, lengths, None], tolerance=TOLERANCE)


def test_a_left_padded_batch_equals_each_prompt_alone(serving):
    x, padding = normal((2, 7, 32)), [0, 3]
    caches = [jnp.asarray(normal((2, 8, 2, 128), seed=seed)) for seed in (0, 1)]
    valid, found = np.arange(8) >= np.int32(padding)[:, None], []
    for start, end in [(0, 5), (5, 6), (6, 7)]:
        y, caches = serving.padded_step(serving.params, x[:, start:end], caches, valid, start)
        found.append(y)
    for b, first in enumerate(padding):
        expected = qwen3_layer(serving, x[b : b + 1, first:], None)
        assert_close(np.concatenate(found, axis=1)[b : b + 1, first:], expected, tolerance=TOLERANCE)
    # Attention cannot tell a shift of every position, but the cache can.
    first_key = oracle.rms_norm(projections(serving.params, x[1, 3])[1], serving.params["k_norm"])
    assert_close(caches[0][1, 3], first_key, tolerance=TOLERANCE)


def test_the_ring_cache_after_prompts_longer_and_shorter_than_the_window(serving):
    x, rows, lengths = normal((2, 12, 32)), np.arange(2), np.int32([8, 1])
    expected = qwen3_layer(serving, x, None, serving.WINDOW)
    caches = [jnp.asarray(normal((2, serving.WINDOW, 2, 128), seed=seed)) for seed in (0, 1)]
    y, caches = serving.ring_prefill(serving.params, x[:, :8], caches, lengths)
    assert_close(y, expected[:, :8], tolerance=TOLERANCE)
    for _ in range(serving.WINDOW + 1):
        y, caches = serving.ring_step(serving.params, x[rows, lengths, None], caches, lengths)
        assert_close(y, expected[rows, lengths, None], tolerance=TOLERANCE)
        lengths = lengths + 1


def test_speculative_steps_give_the_tokens_of_plain_decoding(serving):
    embedding, head = (f64(serving.params[name]) for name in ("embedding", "head"))
    tokens = np.int32([[3], [7]])
    for _ in range(12):
        chosen = (qwen3_layer(serving, embedding[tokens], None)[:, -1:] @ head).argmax(-1)
        tokens = np.concatenate([tokens, chosen], axis=1, dtype=np.int32)
    caches = [jnp.asarray(normal((2, 16, 2, 128), seed=seed)) for seed in (0, 1)]
    lengths = np.int32([0, 0])
    for right in [(3, 0), (1, 2), (0, 3), (2, 1)]:  # how many of each sequence's drafts come before a wrong one
        truth = np.take_along_axis(tokens, np.asarray(lengths)[:, None] + np.arange(5), axis=1)
        drafts = (truth[:, 1:4] + (np.arange(3) == np.int32(right)[:, None])) % len(embedding)
        arguments = serving.params, truth[:, 0], drafts, caches, lengths
        chosen, count, caches, lengths = serving.speculative_step(*arguments)
        for b, accepted in enumerate(right):
            np.testing.assert_array_equal(np.asarray(chosen)[b, : count[b]], truth[b, 1 : accepted + 2])
    np.testing.assert_array_equal(lengths, [10, 10])
    # Equal tokens could hide a stale row, but the keys cannot.
    keys = projections(serving.params, embedding[tokens[:, :10]])[1]
    keys = oracle.rotate(oracle.rms_norm(keys, serving.params["k_norm"]), None, theta=1e6)
    assert_close(caches[0][:, :10], keys, tolerance=TOLERANCE)


def test_the_servers_step_mixes_prefill_decoding_and_padding(serving):
    x, page_table, stale = normal((2, 7, 32)), np.int32([[4, 1], [2, 5]]), normal((3, 6, 4, 4, 128))
    expected, cache = qwen3_layer(serving, x, None), jnp.asarray(stale.copy())
    steps = [([0] * 5 + [1, -1, -1], [0, 1, 2, 3, 4, 0, 0, 0]), ([1] * 5 + [0, -1, -1], [1, 2, 3, 4, 5, 5, 0, 0])]
    for sequences, positions in np.int32(steps):
        tokens = np.where(sequences[:, None] < 0, 9, x[sequences, positions])
        y, cache = serving.server_step(serving.params, tokens, cache, 2, page_table, sequences, positions)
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


def test_latent_attention(serving):
    args = normal((2, 5, 4, 192)), normal((2, 5, 4, 128)), normal((2, 5, 1, 64)), np.int32([0, 1, 70, 5000, 100_000])
    assert_close(jax.jit(serving.mla_scores)(*args), deepseek_scores(*args), tolerance=TOLERANCE)


def test_latent_decoding_equals_attention_over_expanded_heads(serving):
    q, latent, mla = normal((2, 4, 4, 192)), normal((2, 4, 576)), serving.mla
    normed = oracle.rms_norm(latent[..., :512], mla["norm"].weight)
    k, v = (np.einsum("btc,chd->bthd", normed, f64(mla[name])) for name in ("k_up", "v_up"))
    weights = np.tril(np.exp(deepseek_scores(q, k, latent[:, :, None, 512:], None)))
    expected = np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v)
    cache, rows = jnp.asarray(normal((2, 8, 576))), np.arange(2)
    for step in range(4):
        lengths = np.int32([step, step // 2])
        y, cache = serving.mla_decode_step(mla, q[rows, lengths, None], latent[rows, lengths, None], cache, lengths)
        assert_close(y, expected[rows, lengths, None], tolerance=TOLERANCE)


def turn_axes(x, widths, ids):
    runs = np.split(x, np.cumsum(widths)[:-1], axis=-1)
    turned = [oracle.rotate(run, at, pairing="interleaved") for run, at in zip(runs, np.transpose(ids), strict=True)]
    return np.concatenate(turned, axis=-1)


def test_the_wan_block(diffusion):
    x, wan, ids = normal((2, 12, 32)), diffusion.wan, list(np.ndindex(2, 2, 3))
    q, k, v = (f64(x) @ f64(wan[name]) for name in "qkv")
    q, k = oracle.rms_norm(q, wan["norm_q"]), oracle.rms_norm(k, wan["norm_k"])
    q, k, v = (y.reshape(2, 12, 2, 128) for y in (q, k, v))
    expected = attend(turn_axes(q, (44, 42, 42), ids), turn_axes(k, (44, 42, 42), ids), v, causal=False)
    assert_close(diffusion.wan_attention(wan, x, diffusion.wan_positions), expected, tolerance=TOLERANCE)


def test_the_flux_block(diffusion):
    text, image = normal((2, 4, 32)), normal((2, 8, 32))
    ids = [(0, 0, 0)] * 4 + list(np.ndindex(1, 2, 3)) + [(1, 0, 0), (1, 0, 1)]

    def project(x, stream):
        q, k, v = oracle.split_qkv((f64(x) @ f64(stream["qkv"])).reshape(2, -1, 6, 128), 2, 2)
        return oracle.rms_norm(q, stream["norm_q"]), oracle.rms_norm(k, stream["norm_k"]), v

    q, k, v = (
        np.concatenate(pair, axis=1) for pair in zip(*map(project, (text, image), diffusion.streams), strict=True)
    )
    expected = attend(turn_axes(q, (16, 56, 56), ids), turn_axes(k, (16, 56, 56), ids), v, causal=False)
    found = diffusion.flux_attention(diffusion.streams, text, image, diffusion.flux_positions)
    assert_all_close(found, [expected[:, :4], expected[:, 4:]], tolerance=TOLERANCE)


def test_the_diffusers_port(migrating):
    q, k, v, w_q, w_k = migrating.q, migrating.k, migrating.v, normal((64,)), normal((64,), seed=1)
    cos, sin = (table.repeat(2, axis=-1) for table in Rope(64).cos_sin(np.arange(6)))
    turned = [oracle.rotate(oracle.rms_norm(x, w), None, pairing="interleaved") for x, w in ((q, w_q), (k, w_k))]
    assert_all_close(migrating.diffusers_after(q, k, v, w_q, w_k, cos, sin), (*turned, v), tolerance=TOLERANCE)


def test_the_idiomatic_calls_equal_the_compat_ones():
    def twice(table):
        return jnp.concatenate([table, table], axis=-1)

    @jax.jit
    def pairs(x, positions):
        front, cu_seqlens, grids = Rope(16, span="front"), np.int32([0, 5, 12]), np.int32([[1, 2, 4], [1, 2, 2]])
        freqs = twice(jnp.outer(jnp.arange(12.0), front.inv_freq()))[:, None, None]
        side = [twice(table)[None, :, None] for table in Rope(16).cos_sin(jnp.arange(4))]
        angles = wall_x.rot_pos_emb(Rope(16).inv_freq(), grids, 2)
        by_axis, heads_first = map(twice, Rope(32).cos_sin(positions)), x.swapaxes(1, 2)
        llama = Rope(32, 5e5, pairing="interleaved", scaling=scaling.Llama3(8.0))
        yarn = Rope(32, scaling=scaling.YaRN(4.0, 64))
        compat = (
            apex.fused_apply_rotary_pos_emb(x, freqs),
            apex.fused_apply_rotary_pos_emb_thd(x[0], cu_seqlens, freqs),
            apex.fused_apply_rotary_pos_emb_2d(x, 3, 4, *side, *side),
            wall_x.multimodal_rope(heads_first, heads_first, *by_axis, [4, 6, 6], convention="qwen2_vl")[0],
            jax_rope.apply_rope_tables(x[0], jnp.cos(angles), jnp.sin(angles), per="pair", layout="shd"),
            llmc.rope_forward(x, llmc.precompute_freqs_cis(32, 12, 5e5, use_scaled=True)),
            boostr.apply_rope_yarn(x, *yarn.cos_sin(jnp.arange(12)), yarn.attention_factor),
        )
        return compat, (
            apply_rope(x, rope=front, layout="sbhd"),
            apply_rope(x[0], packed_positions(cu_seqlens, 12), front, layout="shd"),
            apply_rope(x, grid_positions([[1, 3, 4]])[:, None], Rope.axial((16, 16), blocks=2)),
            apply_rope(heads_first, positions, Rope.multimodal(32, (4, 6, 6)), layout="bhsd"),
            apply_rope(x[0], grid_positions(grids, 2), Rope.axial((16, 16)), layout="shd"),
            apply_rope(x, rope=llama),
            apply_rope(x, rope=yarn, layout="bhsd"),
        )

    assert_all_close(*pairs(normal((2, 12, 4, 32)), np.arange(72).reshape(3, 2, 12) % 11), tolerance=TOLERANCE)


def test_the_changed_flax_model_keeps_every_parameters_gradient(migrating):
    def gradients(method):
        def loss(model):
            return sum(jnp.vdot(y, normal(y.shape)) for y in method(model, migrating.x, migrating.positions))

        return jax.tree.leaves(nnx.jit(nnx.grad(loss))(migrating.model))

    found = gradients(migrating.Attention.after)
    assert len(found) == 5
    assert_all_close(found, gradients(migrating.Attention.before), tolerance=TOLERANCE)


def test_the_scanned_layers_turn_by_their_own_ropes(training):
    expected = [oracle.rotate(training.q, training.positions, theta=theta) for theta in (1e4, 1e6) * 2]
    for body, inputs in [(training.by_frequencies, training.frequencies), (training.by_kind, np.int32([0, 1, 0, 1]))]:
        assert_close(jax.lax.scan(body, None, inputs)[1], np.stack(expected))
    np.testing.assert_array_equal(training.by_frequencies(None, np.zeros(32, np.float32))[1], training.q)
