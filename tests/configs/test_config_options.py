"""`qkv_options`: its arguments, its choice of layers and its refusals. test_steps.py covers each family."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_all_close, assert_close, normal

from jax_rope import RMSNorm, Rope, apply_rope_qkv, qkv_options
from jax_rope._config.model import Model

pytestmark = pytest.mark.filterwarnings("error")

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 8}
W = np.ones(16, np.float32)
NORMS = {"q_norm_weight": W, "k_norm_weight": W}


def config(name, **keys):
    return {"model_type": name, **SIZES, **keys}


def test_a_model_without_norms():
    assert qkv_options(config("llama"), positions="ignored", theta=5e5) == {
        "rope": Rope(16, 5e5),
        "num_heads": 4,
        "num_kv_heads": 2,
        "head_dim": 16,
        "q_norm": None,
        "k_norm": None,
        "v_norm": None,
        "gate": False,
    }


def test_a_nested_config_may_omit_its_default_heads():
    options = qkv_options(
        {"model_type": "gemma3", "text_config": {"hidden_size": 2560}}, layer=0, **dict.fromkeys(NORMS, np.ones(256))
    )
    assert (options["num_heads"], options["num_kv_heads"], options["head_dim"]) == (8, 4, 256)


def test_no_layer_is_needed_where_those_with_attention_agree():
    assert qkv_options(config("qwen3_next"), **NORMS)["gate"] is True
    assert qkv_options(config("gemma3_text"), layer_type="full_attention", **NORMS)["rope"] == Rope(16, 1e6)


def test_a_flat_weight_for_each_head_gets_its_heads_back():
    weights = {"q_norm_weight": np.arange(64.0), "k_norm_weight": np.arange(32.0)}
    norm = qkv_options(config("cohere", use_qk_norm=True), **weights)["k_norm"]
    assert norm.over == "head"
    np.testing.assert_array_equal(norm.weight, np.arange(32.0).reshape(2, 16), strict=True)


def test_the_norms_get_the_axis_name():
    options = qkv_options(config("gemma4_text"), layer=0, axis_name="model", **NORMS)
    assert [options[f"{array}_norm"].axis_name for array in "qkv"] == ["model"] * 3
    assert qkv_options(config("llama"), axis_name="model")["q_norm"] is None


def test_a_norm_over_all_heads_covers_those_of_every_shard():
    weights = {"q_norm_weight": normal((64,)), "k_norm_weight": normal((32,))}
    qkv = tuple(normal((2, 1, 3, heads, 16), seed=heads) for heads in (2, 1, 1))

    def on_shard(qkv, halves):
        options = qkv_options(config("olmo2", num_attention_heads=2, num_key_value_heads=1), axis_name="x", **halves)
        return apply_rope_qkv(qkv, **options)

    def joined(shards):
        return [np.concatenate(list(each), axis=2) for each in shards]

    found = jax.pmap(on_shard, "x", devices=jax.devices("cpu")[:2])(
        qkv, jax.tree.map(lambda w: w.reshape(2, -1), weights)
    )
    expected = apply_rope_qkv(joined(qkv), **qkv_options(config("olmo2"), **weights))
    assert_all_close(tuple(joined(map(np.asarray, found))), expected)


def test_weights_may_be_traced_and_get_gradients():
    def total(weight):
        norm = qkv_options(config("qwen3"), q_norm_weight=weight, k_norm_weight=W)["q_norm"]
        assert isinstance(norm, RMSNorm)
        return (norm.weight**2).sum()

    assert_close(jax.jit(jax.grad(total))(W), 2 * W)


@pytest.mark.parametrize("shape", [(6,), (1, 6), (2, 3)])
def test_the_multiplier_follows_traced_positions(shape):
    positions = np.int32([-1, 0, 8190, 8191, 16383, 10**6]).reshape(shape)
    found = jax.jit(lambda at: qkv_options(config("llama4_text"), layer=3, positions=at)["q_multiplier"])(positions)
    assert_close(found.reshape(-1), 1 + 0.1 * np.log([1, 1, 1, 2, 3, 123]), jnp.float32)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (config("qwen3"), {}, r"has a q_norm_weight, of shape \[16\]"),
        (config("qwen3"), {"q_norm_weight": W}, "has a k_norm_weight"),
        (config("llama"), NORMS, "has no q_norm_weight"),
        (config("nanochat"), NORMS, "has no q_norm_weight"),
        (config("qwen3"), NORMS | {"k_norm_bias": W}, "has no k_norm_bias"),
        (config("gemma4_text"), NORMS | {"layer": 0, "v_norm_weight": W}, "has no v_norm_weight"),
        (config("persimmon"), NORMS, "has a q_norm_bias"),
        (config("olmo2"), NORMS, r"q_norm_weight must have shape \[4, 16\] or \[64\].*got \[16\]"),
        (config("qwen3"), NORMS | {"k_norm_weight": np.ones(32)}, r"k_norm_weight must have shape \[16\]"),
        (config("ministral3"), {"positions": np.zeros((3, 1, 4), np.int32)}, r"\[B or 1, S\]"),
        (config("llama4_text"), {}, "depends on the type of layer; pass layer="),
        (config("smollm3"), {}, "pass layer="),
        (config("qwen3_next"), {"layer": 0}, "linear_attention layer has no attention"),
        (config("lfm2", full_attn_idxs=[2]), {"layer": 1}, "conv layer has no attention"),
        (config("llama"), {"layer": 8}, "8 layers"),
        (config("llama", num_key_value_heads=3), {}, "4 heads.*3 key/value"),
        (config("olmo", clip_qkv=8.0), {}, "clip_qkv clips.*apply_rope_qkv"),
        (config("olmoe", clip_qkv=8.0), {}, "clip_qkv clips.*after the norm.*apply_rope,"),
        (config("dbrx", attn_config={"clip_qkv": 8}), {}, "clip_qkv clips"),
        (
            config("falcon_h1", key_multiplier=0.3),
            {},
            "constant multiplier, key_multiplier=0.3.*k's weight.*project_qkv",
        ),
        (config("mimo_v2_flash"), {"layer": 0}, "attention_value_scale=0.707"),
        (config("ergo", global_attention_scale=2.0), {"layer": 3}, "global_attention_scale"),
        (config("timesfm2_5"), {}, "learned multiplier on q.*project_qkv"),
        (config("zaya"), {"layer": 0}, "convolves q and k.*apply_rope_qkv"),
        (config("gemma3n_text", num_kv_shared_layers=2), {"layer_type": "sliding_attention"}, "pass layer="),
        (
            config("gemma3n_text", num_kv_shared_layers=2),
            {"layer": 6, "q_norm_weight": np.ones(16), "k_norm_weight": np.ones(16)},
            "this layer has no k_norm_weight",
        ),
        (config("mllama_text_model"), {"layer": 3}, "cross_attention_layers"),
        (config("zamba2", use_shared_attention_adapter=True), {"layer": 6}, "adapter"),
        (config("deepseek_v3"), {}, "latent attention.*apply_rope_and_cache_latent"),
        (config("unheard_of"), {}, "'unheard_of' has not been checked.*project_qkv.*Rope.from_config"),
        (config("unheard_of"), {"pairing": "half"}, "has not been checked"),
    ],
)
def test_refusals_name_the_cause_and_the_way_out(source, arguments, message):
    with pytest.raises(ValueError, match=message):
        qkv_options(source, **arguments)


def test_arguments_of_the_wrong_kind():
    with pytest.raises(TypeError, match="'q_weight' is not one of"):
        qkv_options(config("qwen3"), q_weight=W)
    with pytest.raises(TypeError, match="q_norm_weight must be float32"):
        qkv_options(config("qwen3"), q_norm_weight=np.ones(16, np.int8), k_norm_weight=W)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "use_qk_norm", True),
        ("llama", "qk_norm", True),
        ("llama", "qk_norm", "rms_norm"),
        ("llama", "qk_layernorm", True),
        ("llama", "qk_norm_type", "per_head"),
        ("llama", "attn_output_gate", True),
        ("llama", "clip_qkv", 8),
        ("llama", "num_kv_heads", 1),
        ("llama", "multi_query", True),
        ("llama", "use_logn_attn", True),
        ("llama", "num_kv_shared_layers", 2),
        ("llama", "key_multiplier", 0.5),
        ("llama", "attn_config", {"clip_qkv": 8}),
        ("mistral", "rope_parameters", {"llama_4_scaling_beta": 0.1}),
        ("qwen3", "use_qk_norm", False),
        ("qwen3", "qk_norm", "layer_norm"),
        ("qwen3", "qk_norm_type", "per_layer"),
        ("qwen3", "qk_norm_before_rope", False),
        ("qwen3", "qk_norm_eps", 1e-3),
        ("qwen3", "use_gemma_norm", True),
        ("qwen3", "use_v_norm", True),
        ("qwen3", "headwise_attn_output_gate", True),
        ("qwen3_next", "attn_output_gate", False),
    ],
)
def test_a_key_that_asks_for_another_step_stops_the_step_but_not_the_rope(family, key, value):
    plain, weights = config(family, num_key_value_heads=None), NORMS if family.startswith("qwen3") else {}
    changed, name = plain | {key: value}, next(iter(value)) if isinstance(value, dict) else key
    with pytest.raises(ValueError, match=rf"{name}=.*by hand.*ignore=\['{name}'\]"):
        qkv_options(changed, **weights)
    found, expected = qkv_options(changed, ignore=[name], **weights), qkv_options(plain, **weights)
    assert repr(found) == repr(expected)
    assert Rope.from_config(changed) == expected["rope"]


def test_such_a_key_counts_beside_the_text_config_too():
    with pytest.raises(ValueError, match="use_qk_norm=True"):
        qkv_options({"model_type": "llava", "use_qk_norm": True, "text_config": config("llama")})


def test_a_key_about_the_rope_stops_the_step_too():
    with pytest.raises(ValueError, match="rope_ratio=5"):
        qkv_options(config("llama", rope_ratio=5))
    assert qkv_options(config("llama", rope_ratio=5), theta=5e4)["rope"] == Rope(16, 5e4)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_5_text", {"attn_output_gate": True, "use_qk_norm": True, "clip_qkv": None}),
        ("minimax_m2", {"use_qk_norm": True, "qk_norm_type": "per_layer"}),
        ("minimax_m3_vl_text", {"qk_norm_type": "per_head", "use_gemma_norm": True, "attention_output_gate": False}),
        ("hunyuan_v1_dense", {"use_qk_norm": True, "use_cla": False, "cla_share_factor": 2}),
        ("apertus", {"qk_norm": True}),
        ("llama", {"qk_layer_norms": False, "num_query_groups": 2}),
        ("llama4_text", {"use_qk_norm": False, "attn_temperature_tuning": 4, "nope_layer_interval": 4}),
        ("falcon", {"new_decoder_architecture": True, "multi_query": True, "num_kv_heads": 2}),
        ("falcon", {"multi_query": True, "num_kv_heads": 4, "num_key_value_heads": None}),
    ],
)
def test_the_spare_keys_of_released_files_do_not_stop_the_step(family, keys):
    found = Model(config(family, **keys), {}).select_step(None, 2 if family == "llama4_text" else 3)
    assert found.num_heads == 4


@pytest.mark.parametrize("traced", [False, True])
def test_a_ref_is_refused_with_what_to_pass(traced):
    def options(ref):
        qkv_options(config("qwen3"), q_norm_weight=ref, k_norm_weight=W)

    with pytest.raises(TypeError, match=r"q_norm_weight is a jax.Ref.*ref\[\.\.\.\]"):
        (jax.jit(options) if traced else options)(jax.new_ref(jnp.ones(16)))
