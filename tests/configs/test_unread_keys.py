"""A key that bears on the rotation is followed or refused, and the spare keys of released files are neither."""

import json
import re
import subprocess
import sys

import pytest

from jax_rope import Rope
from jax_rope.__main__ import main
from jax_rope.scaling import Linear, LongRope, YaRN

pytestmark = pytest.mark.filterwarnings("error")

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 256}
LLAMA = {"model_type": "llama", **SIZES}
NEW = {"model_type": "unheard_of", "rope_theta": 1e4, **SIZES}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG = {"type": "longrope", "short_factor": [1] * 32, "long_factor": [2] * 32, "original_max_position_embeddings": 64}
FULL, SLIDING = "full_attention", "sliding_attention"
SETTLED = {"pairing": "half", "theta": 5.0, "dim": 64, "scaling": None, "axes": (0,) * 32}


@pytest.mark.parametrize(
    ("config", "key", "override"),
    [
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved", "pairing"),
        (LLAMA | {"is_neox_style_rope": False}, "is_neox_style_rope", "pairing"),
        (LLAMA | {"model_type": "cohere", "rope_traditional": False}, "rope_traditional", "pairing"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor", "dim"),
        (LLAMA | {"rotary_dim": 16}, "rotary_dim", "dim"),
        (LLAMA | {"ropeTheta": 5e5}, "ropeTheta", "theta"),
        (LLAMA | {"attn_config": {"rope_theta": 5e5}}, "attn_config.rope_theta", "theta"),
        (LLAMA | {"rope_theta": 7, "rope_parameters": {"rope_theta": 5e5}}, "rope_theta", "theta"),
        (LLAMA | {"model_type": "gpt_neox", "rotary_emb_base": 7, "rope_theta": 9}, "rope_theta", "theta"),
        (LLAMA | {"rope_scaling": YARN | {"a_new_knob": 3}}, "rope_scaling.a_new_knob", "scaling"),
        (
            LLAMA | {"rope_scaling": YARN | {"extrapolation_factor": 0.5}},
            "rope_scaling.extrapolation_factor",
            "scaling",
        ),
        (
            LLAMA | {"rope_scaling": YARN | {"attention_factor": 2, "attn_factor": 3}},
            "rope_scaling.attn_factor",
            "scaling",
        ),
        (LLAMA | {"rope_scaling": YARN | {"type": "linear"}}, "rope_scaling.type", "scaling"),
        (
            LLAMA | {"rope_scaling": YARN | {"rope_type": "dynamic"}},
            "rope_scaling.original_max_position_embeddings",
            "scaling",
        ),
        (LLAMA | {"rope_scaling": {"rope_type": "default", "factor": 4}}, "rope_scaling.factor", "scaling"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2, "alpha": 9}}, "rope_scaling.alpha", "scaling"),
        (LLAMA | {"rope_parameters": YARN, "rope_scaling": YARN | {"factor": 2}}, "rope_parameters.factor", "scaling"),
        (LLAMA | {"rope_scaling": YARN | {"apply_scale": False}}, "rope_scaling.apply_scale", "scaling"),
        (LLAMA | {"rope_scaling": YARN, "use_rope_scaling": False}, "use_rope_scaling", "scaling"),
        (LLAMA | {"rope_scaling": YARN | {"mscale": 0.7}}, "rope_scaling.mscale", "scaling"),
        (LLAMA | {"rope_scaling": YARN | {"mscale_all_dim": 0.7}}, "rope_scaling.mscale_all_dim", "scaling"),
        (
            LLAMA | {"rope_scaling": {"type": "linear", "factor": 2, "attention_factor": 2}},
            "rope_scaling.attention_factor",
            "scaling",
        ),
        (LLAMA | {"rotate_half": False}, "rotate_half", "pairing"),
        (LLAMA | {"max_wavelength": 5e5}, "max_wavelength", "theta"),
        (LLAMA | {"text_config": {"rope_theta": 5e5}}, "text_config.rope_theta", "theta"),
        ({"model_type": "deepseek_v3", "partial_rotary_factor": 0.5}, "partial_rotary_factor", "dim"),
        (LLAMA | {"yarn": {"factor": 4}}, "yarn.factor", "scaling"),
        (LLAMA | {"use_dynamic_ntk": True}, "use_dynamic_ntk", "scaling"),
        (LLAMA | {"mrope_section": [8, 12, 12]}, "mrope_section", "axes"),
        ({"model_type": "llava", "text_config": LLAMA, "rope_theta": 5e5}, "rope_theta", "theta"),
        ({"model_type": "llava", "text_config": LLAMA, "rope_scaling": YARN}, "rope_scaling.rope_type", "scaling"),
        ({"model_type": "llava", "text_config": LLAMA | {"rope_pct": 0.5}}, "text_config.rope_pct", "dim"),
    ],
)
def test_an_unread_key_is_named_with_the_override_that_settles_it(config, key, override):
    with pytest.raises(ValueError, match=rf" {re.escape(key)}=[^(]*\(to follow it, pass {override}="):
        Rope.from_config(config)
    for other in SETTLED.keys() - {override}:
        with pytest.raises(ValueError, match=re.escape(key)):
            Rope.from_config(config, **{other: SETTLED[other]} if other != "axes" else {})
    Rope.from_config(config, **{override: SETTLED[override]})


def advice(config, **arguments):
    """The arguments that a refusal gives for following its keys, and those for ignoring them."""
    with pytest.raises(ValueError) as raised:
        Rope.from_config(config, **arguments)
    follow = ", ".join(re.findall(r"to follow it, pass (.*?)\)", str(raised.value)))
    return eval(f"dict({follow})"), eval(f"dict({str(raised.value).rpartition('pass ')[2]})")


@pytest.mark.parametrize(
    ("keys", "followed"),
    [
        ({"rope_interleaved": True}, Rope(64, pairing="interleaved")),
        ({"interleaved": True}, Rope(64, pairing="interleaved")),
        ({"is_neox_style_rope": False}, Rope(64, pairing="interleaved")),
        ({"partial_rotary_factor": 0.5}, Rope(32, span="front")),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, Rope(16, span="front")),
        ({"rotary_dim": 16, "rope_base": 500}, Rope(16, 500, span="front")),
        ({"attention_head_dim": 32}, Rope(32, span="front")),
        ({"attn_config": {"rope_theta": 5e5}}, Rope(64, 5e5)),
        ({"rope_theta": 7, "rope_parameters": {"rope_theta": 1e4}}, Rope(64, 7)),
    ],
)
def test_the_advice_leads_to_the_rope_that_the_key_asks_for_or_to_the_familys(keys, followed):
    follow, ignore = advice(LLAMA | keys)
    assert Rope.from_config(LLAMA | keys, **follow) == followed
    assert Rope.from_config(LLAMA | keys, **ignore) == Rope(64)


def test_the_advice_for_executorchs_params_leads_to_half_pairing():
    config = {"dim": 256, "n_heads": 4, "use_hf_rope": True, "partial_rotary_factor": 0.25, "qk_norm_before_rope": True}
    assert Rope.from_config(config, **advice(config)[0]) == Rope(16, span="front")


def test_the_advice_gives_no_value_that_the_key_does_not_state():
    assert advice(LLAMA | {"theta_rescale": 2, "rotary_percent": 25})[0] == {"theta": ..., "dim": ...}
    assert advice(LLAMA | {"rope_local_base_freq": 9, "rope_scaling": YARN})[0] == {"theta": 9, "scaling": ...}


@pytest.mark.parametrize(("flag", "order"), [(True, "interleaved"), (False, "chunked")])
def test_the_advice_for_sections_in_a_family_without_them_leads_to_each_order(flag, order):
    block = {"rope_type": "default", "mrope_section": [12, 10, 10]}
    with pytest.raises(ValueError, match=r'add "mrope_interleaved": false.*or true.*Ernie-VL, pass axes='):
        Rope.from_config(LLAMA | {"rope_scaling": block})
    found = Rope.from_config(LLAMA | {"rope_scaling": block | {"mrope_interleaved": flag}})
    assert found == Rope.multimodal(64, (12, 10, 10), order=order)
    assert Rope.from_config(LLAMA | {"rope_scaling": block}, axes=found.axes) == found


@pytest.mark.parametrize("ignore", ["gamma", ["yarn.gamma"], {"yarn"}, iter(["gamma", "not_in_the_file"])])
def test_a_key_is_ignored_by_its_name_its_path_or_its_object(ignore):
    assert Rope.from_config(LLAMA | {"yarn": {"gamma": 3}}, ignore=ignore) == Rope(64)


def test_ignore_covers_only_the_keys_that_it_names():
    with pytest.raises(ValueError, match=r"not read: rope_b=2\. "):
        Rope.from_config(LLAMA | {"rope_a": 1, "rope_b": 2}, ignore=["rope_a", "rope"])
    with pytest.raises(TypeError, match="ignore must hold the names"):
        Rope.from_config(LLAMA, ignore=True)


@pytest.mark.parametrize("name", ["rope_scaling", "factor", "rope_theta"])
def test_a_key_that_is_read_cannot_be_ignored(name):
    with pytest.raises(ValueError, match=f"ignore= names '{name}'.*scaling=None"):
        Rope.from_config(LLAMA | {"rope_theta": 7, "rope_scaling": YARN}, ignore=[name])


@pytest.mark.parametrize(
    "keys",
    [
        {"use_rope": False},
        {"rope_enabled": False},
        {"alibi": True},
        {"pos_emb": "alibi"},
        {"position_embedding_type": "absolute"},
        {"no_rope_layers": [1, 0]},
    ],
)
def test_a_key_that_no_override_settles_is_named_after_all_of_them(keys):
    with pytest.raises(ValueError, match=f"{next(iter(keys))}=.*ignore="):
        Rope.from_config(NEW | keys, **SETTLED)
    assert Rope.from_config(NEW | keys, pairing="half", ignore=keys) == Rope(64)


@pytest.mark.parametrize("part", ["llm_config", "decoder"])
def test_an_unlisted_familys_keys_are_named_in_any_object(part):
    config = {"model_type": "unheard_of", part: {"rope_theta": 1e6}, "vision_config": {"rope_theta": 100}}
    with pytest.raises(ValueError, match=rf": {part}\.rope_theta=1000000.0 \(to follow it, pass theta=1000000.0\)\. "):
        Rope.from_config(config, pairing="half", dim=64)


def test_an_unlisted_familys_own_name_for_the_head_width_is_named():
    with pytest.raises(ValueError, match=r"d_head=32 \(to follow it, pass dim=32\)"):
        Rope.from_config(NEW | {"d_head": 32}, pairing="half")
    assert Rope.from_config(NEW | {"d_head": 64}, pairing="half") == Rope(64)


@pytest.mark.parametrize("key", ["axes_dims_rope", "rope_dim_list", "rope_dim"])
def test_a_width_for_each_axis_is_settled_only_by_axes_and_frequencies_together(key):
    config, axial = NEW | {key: [16, 24, 24]}, Rope.axial((16, 24, 24))
    with pytest.raises(ValueError, match=rf"{key}=.*axes= and frequencies= as in Rope.axial\(\(16, 24, 24\)"):
        Rope.from_config(config, **SETTLED)
    assert Rope.from_config(config, pairing="half", axes=axial.axes, frequencies=axial.frequencies) == axial


def test_an_order_of_axes_that_the_family_does_not_have_is_named():
    with pytest.raises(ValueError, match="mrope_interleaved=False"):
        Rope.from_config({"model_type": "qwen3_vl_text", "rope_scaling": {"mrope_interleaved": False}})


def test_a_period_that_the_family_does_not_read_is_named_unless_the_layers_are_listed():
    config = LLAMA | {"model_type": "olmo3", "sliding_window_pattern": 2}
    with pytest.raises(ValueError, match="sliding_window_pattern=2"):
        Rope.from_config(config, layer=1)
    Rope.from_config(config | {"layer_types": [SLIDING, FULL]}, layer=1)


@pytest.mark.parametrize(
    ("config", "dims"),
    [
        ({"model_type": "gemma4_text", "sliding_window_pattern": 2}, [256, 512, 256, 512]),
        ({"model_type": "minimax", "head_dim": 128, "rotary_dim": 64, "attn_type_list": [0, 0, 1, 0]}, [0, 0, 64, 0]),
        (
            SIZES
            | {"model_type": "granitemoehybrid", "position_embedding_type": "rope"}
            | {"layers_block_type": ["mamba", "attention"] * 2},
            [0, 64, 0, 64],
        ),
    ],
)
def test_a_files_own_order_of_layers_is_followed(config, dims):
    assert [Rope.from_config(config, layer=number).dim for number in range(4)] == dims


def test_a_key_of_one_layer_type_is_read_whichever_is_asked_for():
    gemma = {"model_type": "gemma3_text", "rope_theta": 7, "rope_local_base_freq": 9, "rope_scaling": YARN}
    assert Rope.from_config(gemma, layer=0) == Rope(256, 9)
    with pytest.raises(ValueError, match="rope_theta=7"):
        Rope.from_config({"model_type": "gemma4_text", "rope_theta": 7}, layer=0)


def test_the_error_for_an_unknown_family_lists_what_its_advice_would_leave_unread():
    config = NEW | {"rope_theta": 7, "rope_scaling": YARN, "rope_ratio": 500, "use_scaled_rope": True}
    with pytest.raises(ValueError, match=r"pairing=.*not read: rope_ratio=500 .*, use_scaled_rope=True") as raised:
        Rope.from_config(config)
    assert "rope_theta" not in str(raised.value) and "rope_scaling" not in str(raised.value)
    with pytest.raises(ValueError, match=r"rope_ratio.*use_scaled_rope"):
        Rope.from_config(config, pairing="half", dim=32)
    with pytest.raises(ValueError, match=r'"interleaved"$'):
        Rope.from_config(NEW | {"rope_theta": 7})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"rope_traditional": True}, Rope(64, pairing="interleaved")),
        ({"rope_scaling": YARN | {"apply_yarn_scaling": False}}, Rope(64, scaling=YaRN(4, 64, attention_factor=1))),
        (
            {"rope_scaling": LONG | {"short_mscale": 1.25, "long_mscale": 1.25}},
            Rope(64, scaling=LongRope([1] * 32, [2] * 32, 64, attention_factor=1.25)),
        ),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": YARN},
            Rope(64, 1e6, scaling=YaRN(4, 64)),
        ),
        (
            {
                "model_type": "qwen2_vl_text",
                "rope_parameters": {"rope_theta": 7, "partial_rotary_factor": 1.0, "mrope_section": [8, 12, 12]},
                "rope_scaling": {"type": "linear", "factor": 2},
            },
            Rope.multimodal(64, (8, 12, 12), theta=7, scaling=Linear(2)),
        ),
    ],
)
def test_keys_whose_meaning_is_known_are_followed(keys, expected):
    assert Rope.from_config(LLAMA | keys) == expected


def test_attn_factor_multiplies_yarns_own_scale():
    rope = Rope.from_config(LLAMA | {"rope_scaling": YARN | {"attn_factor": 0.5}})
    assert rope.attention_factor == pytest.approx(0.5 * Rope(64, scaling=YaRN(4, 64)).attention_factor)


@pytest.mark.parametrize("pasted", [YARN, {FULL: YARN}])
def test_a_pasted_rope_scaling_keeps_each_layer_types_theta(pasted):
    thetas = {FULL: {"rope_type": "default", "rope_theta": 7}, SLIDING: {"rope_type": "default", "rope_theta": 9}}
    config = LLAMA | {"model_type": "olmo3", "rope_parameters": thetas, "rope_scaling": pasted}
    assert [Rope.from_config(config, layer=number) for number in (2, 3)] == [
        Rope(64, 9),
        Rope(64, 7, scaling=YaRN(4, 64)),
    ]


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_scales_that_a_rope_cannot_state_are_refused(family):
    with pytest.raises(ValueError, match=r"long_mscale.*differ"):
        Rope.from_config(LLAMA | {"model_type": family, "rope_scaling": LONG | {"short_mscale": 1, "long_mscale": 2}})


_MROPE = {"mrope_section": [8, 12, 12]}
_HUNYUAN = {"alpha": 1000.0, "beta_fast": 32, "beta_slow": 1, "factor": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"rope_interleaved": False, "rope_traditional": False, "partial_rotary_factor": 1.0}),
        ("llama", {"rope_scaling": YARN | {"type": "yarn", "finetuned": True, "extrapolation_factor": 1.0}}),
        ("llama", {"auto_map": {"AutoModel": "rope.Model"}, "quantization_config": {"rotary_emb": 8}, "properties": 1}),
        ("llama", {"rope_scaling": YARN | {"finetuned": False, "mscale": 1.0}, "use_dynamic_ntk": False}),
        ("llama", {"fuse_rope": True, "rope_full_precision": True, "flash_rotary": True}),
        ("lfm2", {"theta": 1e6, "use_pos_enc": True}),
        ("qwen2", {"use_mrope": False}),
        ("gptj", {"rotary": True, "rotary_dim": 64}),
        ("gpt_neox", {"rotary_emb_base": 7, "rope_theta": 7, "rotary_pct": 0.25, "partial_rotary_factor": 0.25}),
        ("stablelm", {"rope_pct": 0.25, "rotary_scaling_factor": 1.0}),
        ("bamba", {"attn_rotary_emb": 32}),
        ("cohere2", {"position_embedding_type": "rope_gptj", "rotary_pct": 1.0}),
        ("modernbert", {"position_embedding_type": "absolute"}),
        ("llama4_text", {"no_rope_layers": [], "no_rope_layer_interval": 4}),
        ("minimax_m2", {"rotary_dim": 64, "partial_rotary_factor": 0.5}),
        (
            "phi3",
            {"original_max_position_embeddings": 64, "rope_scaling": LONG | {"type": "su", "rope_type": "longrope"}},
        ),
        ("glm_moe_dsa", {"rope_interleave": True, "indexer_rope_interleave": True, "qk_nope_head_dim": 192}),
        ("hunyuan_v1_dense", {"use_rotary_pos_emb": True, "rope_scaling": _HUNYUAN | {"type": "dynamic"}}),
        ("ministral3", {"rope_parameters": YARN | {"type": "yarn", "llama_4_scaling_beta": 0.1}}),
        ("step3p5", {"yarn_only_types": [FULL], "use_rope_layers": []}),
        ("qwen3_omni_moe_text", {"rope_scaling": _MROPE | {"interleaved": True, "mrope_interleaved": True}}),
        ("paddleocr_vl", {"head_dim": 64, "use_3d_rope": True, "rope_is_neox_style": True, "rope_scaling": _MROPE}),
        (
            "qwen2_5_vl",
            {
                "rope_theta": 1e6,
                "rope_scaling": _MROPE | {"type": "mrope"},
                "text_config": SIZES
                | {"rope_theta": 1e6, "rope_scaling": _MROPE | {"type": "default", "rope_type": "default"}},
                "vision_config": {"rope_theta": 100},
            },
        ),
    ],
)
def test_the_spare_keys_of_released_files_are_accepted(family, keys):
    assert isinstance(Rope.from_config(SIZES | {"model_type": family} | keys, layer=0), Rope)


def test_the_command_refuses_an_unread_key_until_it_is_ignored(tmp_path, monkeypatch, capsys):
    config = LLAMA | {"model_type": "qwen3", "num_key_value_heads": 2, "rope_ratio": 5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(sys, "argv", ["jax_rope", str(tmp_path)])
    assert main() == 1
    printed = capsys.readouterr()
    assert not printed.out and "rope_ratio=5" in printed.err and "--ignore KEY" in printed.err
    command = [sys.executable, "-P", "-m", "jax_rope", tmp_path, "--ignore", "rope_ratio"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "num_kv_heads=2" in done.stdout and "q_norm=RMSNorm(weight=q_norm_weight, eps=1e-06)" in done.stdout
