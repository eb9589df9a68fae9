"""One call gives what transformers' and diffusers' own layers hand to attention. tools/record_layers.py recorded them.

Each function below is that model's row of the table in docs/layers.md, at the recording's sizes.
"""

import jax
import numpy as np
import pytest
from helpers import assert_all_close, run
from paths import FIXTURES

from jax_rope import LayerNorm, RMSNorm, Rope, Tables, apply_rope_joint, apply_rope_qkv
from jax_rope.scaling import Proportional

RECORDED = np.load(FIXTURES / "layers.npz")
PAIRS = dict(pairing="interleaved")


def norms(record, kind=RMSNorm, names=("q_norm", "k_norm"), **fields):
    return {f"{x}_norm": kind(record[f"{name}.weight"], **fields) for x, name in zip("qk", names, strict=True)}


def language_model(record, rope, head_dim=16, **options):
    qkv = record["q_proj"], record["k_proj"], record.get("v_proj", record["k_proj"])
    return apply_rope_qkv(qkv, record["positions"], rope, head_dim=head_dim, **options)


def olmo_2(record, **options):
    return language_model(record, Rope(16), **norms(record, eps=1e-5, over="all_heads"), **options)


def cohere(record, **options):
    return language_model(record, Rope(16, 5e5, **PAIRS), **norms(record, LayerNorm), **options)


def hunyuan(record, **options):
    options |= norms(record, names=("query_layernorm", "key_layernorm"), eps=1e-5, after_rope=True)
    return language_model(record, Rope(16), **options)


def gemma_4_sliding(record, **options):
    return language_model(record, Rope(16), **norms(record), v_norm=RMSNorm(), **options)


def gemma_4_global(record, **options):
    rope = Rope(32, 1e6, scaling=Proportional(0.25))
    return language_model(record, rope, 32, **norms(record), v_norm=RMSNorm(), **options)


def qwen3_5(record, **options):
    *qkv, gate = language_model(record, Rope(8, span="front"), **norms(record, weight_offset=1.0), gate=True, **options)
    return *qkv, jax.nn.sigmoid(gate).reshape(2, 5, -1)


def llama_4(record, **options):
    norm = RMSNorm(eps=1e-5, after_rope=True)
    return language_model(record, Rope(16, 5e5, **PAIRS), q_norm=norm, k_norm=norm, **options)


def llama_4_no_rope(record, **options):
    """transformers counts the tokens here, and does not read their positions."""
    temperature = np.float32(1 + 0.1 * np.log1p((np.arange(5) + 1) // 2))
    return language_model(record, Rope.identity(), q_multiplier=temperature[None], **options)


def video_model(record, positions, rope, eps, **options):
    options |= norms(record, names=("norm_q", "norm_k"), eps=eps, over="all_heads")
    return apply_rope_qkv([record[f"to_{x}"] for x in "qkv"], positions, rope, num_heads=4, **options)


def wan(record, **options):
    return video_model(record, np.indices((2, 2, 3)).reshape(3, 1, -1), Rope.axial((8, 4, 4), **PAIRS), 1e-6, **options)


def wan_tables(record, **options):
    return video_model(record, None, Tables(record["cos"], record["sin"], per="channel", **PAIRS), 1e-6, **options)


def ltx_video(record, **options):
    cos, sin = (record[name].reshape(2, 12, 4, 16) for name in ("cos", "sin"))
    return video_model(record, None, Tables(cos, sin, per="channel", **PAIRS), 1e-5, **options)


def double_stream(record, positions, rope, **options):
    qkvs = [[record[f"add_{x}_proj"] for x in "qkv"], [record[f"to_{x}"] for x in "qkv"]]
    for x in "qk":
        options[f"{x}_norm"] = [RMSNorm(record[f"norm_added_{x}.weight"]), RMSNorm(record[f"norm_{x}.weight"])]
    return apply_rope_joint(qkvs, positions, rope, head_dim=16, **options)


def flux(record, **options):
    return double_stream(record, record["ids"].T[:, None], Rope.axial((4, 6, 6), **PAIRS), **options)


def flux_tables(record, **options):
    return double_stream(record, None, Tables(record["cos"], record["sin"], per="channel", **PAIRS), **options)


STEPS = [
    ("olmo-2", olmo_2),
    ("cohere", cohere),
    ("hunyuan", hunyuan),
    ("gemma-4-sliding", gemma_4_sliding),
    ("gemma-4-global", gemma_4_global),
    ("qwen3.5", qwen3_5),
    ("llama-4", llama_4),
    ("llama-4-no-rope", llama_4_no_rope),
    ("wan", wan),
    ("wan", wan_tables),
    ("ltx-video", ltx_video),
    ("flux", flux),
    ("flux", flux_tables),
]


@pytest.mark.parametrize(("name", "step"), STEPS, ids=[step.__name__ for _, step in STEPS])
def test_one_call_gives_what_the_layer_hands_to_attention(implementation, name, step):
    record = {key.partition("/")[2]: RECORDED[key] for key in RECORDED if key.startswith(f"{name}/")}
    expected = [record.pop(key) for key in ("q", "k", "v", "sigmoid_of_gate") if key in record]
    assert_all_close(run(implementation, lambda record: step(record, implementation=implementation), record), expected)


def test_every_recorded_layer_is_matched():
    assert {key.partition("/")[0] for key in RECORDED} == {"versions", *(name for name, _ in STEPS)}
