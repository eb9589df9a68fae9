"""Families that ship their own code, and params.json. The expected ropes were read from that code."""

import json
import math

import pytest

from jax_rope import Rope
from jax_rope.scaling import Dynamic, Linear, Llama3, LongRope, YaRN

pytestmark = pytest.mark.filterwarnings("error")

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 1024}
CHATGLM = {"model_type": "chatglm", "kv_channels": 128, "original_rope": True}
NOMIC = {"model_type": "nomic_bert", "n_embd": 256, "n_head": 4, "rotary_emb_scale_base": None}
META = {"dim": 256, "n_heads": 4, "n_layers": 8, "multiple_of": 256}
MISTRAL = {"dim": 256, "n_heads": 4, "n_layers": 8, "head_dim": 128, "hidden_dim": 512}
YARN = {"factor": 16, "original_max_position_embeddings": 64, "beta": 8, "alpha": 2}
FACTORS = {"short_factor": [1] * 32, "long_factor": [2] * 32}
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


def interleaved(*arguments, **fields):
    return Rope(*arguments, pairing="interleaved", **fields)


def longrope(**fields):
    return Rope(64, scaling=LongRope([1] * 32, [2] * 32, 64, **fields))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (CHATGLM, interleaved(64, span="front")),
        (CHATGLM | {"rope_ratio": 500}, interleaved(64, 5e6, span="front")),
        (
            CHATGLM | {"rope_ratio": 16, "_name_or_path": "THUDM/chatglm2-6b-32k"},
            interleaved(64, span="front", scaling=Linear(16)),
        ),
        (CHATGLM | {"rope_ratio": 16, "_name_or_path": "my/glm-4-tuned"}, interleaved(64, 1.6e5, span="front")),
        (
            {"model_type": "internlm2", **SIZES, "rope_theta": 1e6, "rope_scaling": {"type": "dynamic", "factor": 2}},
            Rope(64, 1e6, scaling=Dynamic(2, 1024)),
        ),
        ({"model_type": "internlm3", **SIZES, "head_dim": 128, "rope_theta": 5e7}, Rope(128, 5e7)),
        (
            {"model_type": "exaone", **SIZES, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
            Rope(64, scaling=Llama3(8)),
        ),
        (
            {
                "model_type": "minicpm",
                **SIZES,
                "rope_scaling": FACTORS | {"rope_type": "longrope", "original_max_position_embeddings": 64},
            },
            longrope(factor=16),
        ),
        (
            {
                "model_type": "phi3_v",
                **SIZES,
                "original_max_position_embeddings": 64,
                "rope_scaling": FACTORS | {"type": "su"},
            },
            longrope(factor=16),
        ),
        (
            {
                "model_type": "phi3_v",
                **SIZES,
                "original_max_position_embeddings": 64,
                "rope_scaling": FACTORS | {"type": "yarn"},
            },
            longrope(attention_factor=1 + 0.1 * math.log(16)),
        ),
        (
            NOMIC | {"rotary_emb_base": 500, "rotary_emb_fraction": 0.5, "rotary_emb_interleaved": True},
            interleaved(32, 500, span="front"),
        ),
        (NOMIC | {"rotary_scaling_factor": 2, "max_trained_positions": 512}, Rope(64, 1e3, scaling=Dynamic(2, 512))),
        (NOMIC | {"rotary_scaling_factor": 2, "n_positions": 8192}, Rope(64, 1e3, scaling=Dynamic(2, 2048))),
        (META, interleaved(64)),
        (META | {"rope_theta": 5e5, "use_scaled_rope": False}, interleaved(64, 5e5)),
        (META | {"rope_theta": 5e5, "use_scaled_rope": True}, interleaved(64, 5e5, scaling=Llama3(8))),
        (META | {"use_scaled_rope": True, "rope_scaling_factor": 32}, interleaved(64, scaling=Llama3(32))),
        (META | {"use_scaled_rope": True, "moe_args": {"top_k": 1}}, interleaved(64, scaling=Llama3(16, 1, 1))),
        (MISTRAL, interleaved(128, 1e6)),
        (MISTRAL | {"sliding_window": 4096}, interleaved(128)),
        (MISTRAL | {"rope_theta": 1e9, "vision_encoder": {"rope_theta": 1e4}}, interleaved(128, 1e9)),
        (MISTRAL | {"yarn": YARN}, interleaved(128, 1e6, scaling=YaRN(16, 64, beta_fast=8, beta_slow=2))),
        (
            MISTRAL | {"yarn": YARN | {"apply_scale": False}},
            interleaved(128, 1e6, scaling=YaRN(16, 64, beta_fast=8, beta_slow=2, attention_factor=1)),
        ),
        (
            MISTRAL | {"qk_rope_head_dim": 32, "qk_nope_head_dim": 96, "yarn": YARN},
            interleaved(
                32, 1e6, span="back", scaling=YaRN(16, 64, beta_fast=8, beta_slow=2, mscale=1, mscale_all_dim=1)
            ),
        ),
    ],
)
def test_the_rope_is_that_of_the_models_own_code(config, expected):
    assert Rope.from_config(config) == expected


def test_llama_4s_params_skip_layers(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(META | {"nope_layer_interval": 4}))
    assert [Rope.from_config(tmp_path, layer=number).dim for number in range(8)] == [64, 64, 64, 0] * 2


def test_a_folder_with_both_files_gives_the_one_for_transformers(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(MISTRAL))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", **SIZES}))
    assert Rope.from_config(tmp_path).pairing == "half"


def test_a_ratio_that_either_chatglm_could_mean_is_not_guessed():
    with pytest.raises(ValueError, match=r"rope_ratio=16.*theta= or scaling="):
        Rope.from_config(CHATGLM | {"rope_ratio": 16})
    assert Rope.from_config(CHATGLM | {"rope_ratio": 16}, scaling=Linear(16)).theta == 1e4


def test_other_keys_in_a_params_file_are_named():
    with pytest.raises(ValueError, match=r"rope_factor=40.*yarn\.gamma=3"):
        Rope.from_config(MISTRAL | {"rope_factor": 40, "yarn": YARN | {"gamma": 3}})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "chatglm", "position_encoding_2d": True}, "position_encoding_2d.*Rope.axial"),
        (NOMIC | {"rotary_emb_scale_base": 512}, "rotary_emb_scale_base"),
        (MISTRAL | {"yarn": {"beta": 32}}, "no 'factor'"),
        (META | {"use_scaled_rope": "yes"}, "use_scaled_rope must be True or False"),
        (META | {"model_type": "distilbert"}, "'distilbert' is not known"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(ValueError, match=message):
        Rope.from_config(config)
