"""The Python blocks of the README and the manual run, and the recipes agree with the oracle."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_close, normal
from oracle import f64

import jax_rope

pytestmark = pytest.mark.standard_promotion

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block that cannot run is fenced as `py`.
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NEEDS_8_DEVICES = {"sharding.md"}
TOLERANCE = 2e-5  # float32 matmuls and a softmax lie between the op and the result.


@functools.cache
def run_page(page):
    """Runs the blocks in order in one namespace, which it returns. Tracebacks give the page's own lines."""
    text, names = page.read_text(encoding="utf-8"), {"__name__": page.stem}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), names)
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def float32_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def recipes():
    return run_page(ROOT / "docs" / "recipes.md")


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


def attend(q, k, v, *, causal):
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, f64(v)))
    weights = np.exp(np.einsum("bshd,bthd->bhst", q, k) / np.sqrt(q.shape[-1]))
    weights = np.tril(weights) if causal else weights
    return np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v)


def qwen3_layer(recipes, x, positions):
    """From the three separate weights, so that the recipe's packing is checked too."""
    params = recipes.params
    q, k, v = ((f64(x) @ f64(w)).reshape(*x.shape[:2], -1, 128) for w in (recipes.w_q, recipes.w_k, recipes.w_v))
    q = oracle.rotate(oracle.rms_norm(q, params["q_norm"].weight), positions, theta=1e6)
    k = oracle.rotate(oracle.rms_norm(k, params["k_norm"].weight), positions, theta=1e6)
    return attend(q, k, v, causal=True).reshape(*x.shape[:2], -1) @ f64(params["out"])


def test_the_qwen3_layer(recipes):
    x, positions = normal((2, 5, 32)), np.int32([3, 4, 9, 1000, 1001])
    found = recipes.qwen3_attention(recipes.params, x, positions)
    assert_close(found, qwen3_layer(recipes, x, positions), tolerance=TOLERANCE)


def test_the_decode_step_on_sequences_of_different_lengths(recipes):
    x, rows = normal((2, 5, 32)), np.arange(2)
    expected = qwen3_layer(recipes, x, None)
    caches = tuple(jnp.asarray(normal((2, 8, 2, 128), seed=seed)) for seed in (0, 1))  # Stale rows.
    for step in range(5):
        lengths = np.int32([step, step // 2])
        y, caches = recipes.decode_step(recipes.params, x[rows, lengths, None], caches, lengths)
        assert_close(y, expected[rows, lengths, None], tolerance=TOLERANCE)


def test_latent_attention(recipes):
    q, k_content, k_shared = normal((2, 5, 4, 192)), normal((2, 5, 4, 128)), normal((2, 5, 1, 64))
    positions = np.int32([0, 1, 70, 5000, 100_000])
    # YaRN: pairs up to 10 turn over 32 times in 4096 tokens and stay; those from 23 turn under once and slow.
    slowed = np.clip((np.arange(32) - 10) / (23 - 10), 0, 1)
    inv_freq = (1e4 ** (-np.arange(32) / 32) * (1 - slowed + slowed / 40)).astype(np.float32)
    q_tail, k_tail = (
        oracle.rotate(x, positions, inv_freq=inv_freq, pairing="interleaved") for x in (q[..., 128:], k_shared)
    )
    content = np.einsum("bshd,bthd->bhst", f64(q[..., :128]), f64(k_content))
    rotary = np.einsum("bshd,btd->bhst", q_tail, k_tail[:, :, 0])
    expected = (content + rotary) * (0.1 * np.log(40) + 1) ** 2 / np.sqrt(192)
    assert_close(recipes.mla_scores(q, k_content, k_shared, positions), expected, tolerance=TOLERANCE)


def test_the_flux_layer(recipes):
    qkv, q_weight, k_weight = normal((1, 10, 6, 128)), normal((128,)), normal((128,), seed=1)
    ids = np.array([(0, 0, 0)] * 4 + [(0, row, column) for row in range(2) for column in range(3)])

    def turn(x, weight):
        runs = np.split(oracle.rms_norm(x, weight), [16, 72], axis=-1)
        turned = [oracle.rotate(run, at, pairing="interleaved") for run, at in zip(runs, ids.T, strict=True)]
        return np.concatenate(turned, axis=-1)

    q, k, v = oracle.split_qkv(qkv, 2, 2)
    found = recipes.flux_attention(qkv.reshape(1, 10, -1), recipes.flux_positions(4, 2, 3), q_weight, k_weight)
    assert_close(found, attend(turn(q, q_weight), turn(k, k_weight), v, causal=False), tolerance=TOLERANCE)
