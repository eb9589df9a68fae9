"""`Rope.from_config`: sources, spellings, layers, overrides and refusals. See also test_families.py."""

import copy
import json
from types import MappingProxyType, SimpleNamespace

import pytest

from jax_rope import Rope
from jax_rope._api.describe import describe
from jax_rope.scaling import Linear, Llama3, LongRope, YaRN

SIZES = {"hidden_size": 256, "num_attention_heads": 4}
PLAIN = {"model_type": "llama", **SIZES}
SCALING = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
LLAMA = PLAIN | {"rope_theta": 500000, "rope_scaling": SCALING, "_name_or_path": "modèle"}
LLAMA_ROPE = Rope(64, 5e5, scaling=Llama3(8))
GEMMA = {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8}}
FULL, SLIDING = "full_attention", "sliding_attention"

pytestmark = pytest.mark.filterwarnings("error")


def test_every_kind_of_source(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    as_object = SimpleNamespace(to_dict=lambda: LLAMA)
    nested = {"model_type": "llava", "text_config": as_object}
    for source in (MappingProxyType(LLAMA), tmp_path, str(tmp_path / "config.json"), as_object, nested):
        assert Rope.from_config(source) == LLAMA_ROPE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = json.dumps(LLAMA, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert Rope.from_config(tmp_path) == LLAMA_ROPE


@pytest.mark.parametrize(
    "config",
    [
        json.loads(json.dumps(LLAMA), parse_int=float),
        LLAMA | dict.fromkeys(["head_dim", "rope_parameters", "partial_rotary_factor", "text_config", "layer_types"]),
        LLAMA | {"rope_scaling": SCALING | {"rope_theta": None, "type": None}, "extra": {"a": 1}},
        PLAIN | {"rope_parameters": SCALING | {"rope_theta": 5e5}, "rope_scaling": None, "rope_theta": 500000},
        {"model_type": "llava", "hidden_size": 7, "text_config": LLAMA},
    ],
    ids=["floats", "nulls", "extra keys", "current keys", "nested"],
)
def test_spellings_give_equal_ropes_and_are_left_unchanged(config):
    before = copy.deepcopy(config)
    assert Rope.from_config(config) == LLAMA_ROPE
    assert config == before


def test_a_nested_config_may_omit_its_default_sizes():
    assert Rope.from_config({"model_type": "llava", "text_config": {"model_type": "llama"}}) == Rope(128)


def test_a_thinker_is_nested_twice():
    thinker = {
        "model_type": "qwen2_5_omni_thinker",
        "text_config": {"hidden_size": 512, "num_attention_heads": 4},
    }
    rope = Rope.from_config({"model_type": "qwen2_5_omni", "thinker_config": thinker})
    assert rope == Rope.multimodal(128, (16, 24, 24), theta=1e6)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_vision_config_that_carries_its_parents_model_type(name):
    config = {"model_type": name, "depth": 2, "hidden_size": 1280, "num_heads": 16}
    assert Rope.from_config(config) == Rope.axial((40, 40))


def test_layers_by_type_and_by_index():
    config = GEMMA | {"layer_types": [SLIDING, FULL]}
    for number, rope in enumerate([Rope(256), Rope(256, 1e6, scaling=Linear(8))]):
        assert Rope.from_config(GEMMA, layer_type=config["layer_types"][number]) == rope
        assert Rope.from_config(config, layer=number) == rope


@pytest.mark.parametrize(
    ("config", "ropes"),
    [
        (GEMMA | {"_sliding_window_pattern": 2}, [Rope(256), Rope(256, 1e6, scaling=Linear(8)), Rope(256)]),
        (
            {"model_type": "gemma3", "text_config": GEMMA | {"sliding_window_pattern": 2}},
            [Rope(256), Rope(256, 1e6, scaling=Linear(8))],
        ),
        (
            {"model_type": "mimo_v2_flash", "rope_theta": 7, "swa_rope_theta": 9, "hybrid_layer_pattern": [1, 0]},
            [Rope(64, 9, span="front"), Rope(64, 7, span="front")],
        ),
        ({"model_type": "exaone4", **SIZES, "sliding_window_pattern": "LG"}, [Rope(64), Rope.identity(), Rope(64)]),
        ({"model_type": "minimax", **SIZES, "attn_type_list": [0, 1]}, [Rope.identity(), Rope(64, 1e6)]),
        (
            {"model_type": "zamba2", **SIZES, "use_mem_rope": True, "layers_block_type": ["mamba", "hybrid"]},
            [Rope.identity(), Rope(128)],
        ),
    ],
)
def test_layers_by_a_list_or_period_that_only_released_files_have(config, ropes):
    assert [Rope.from_config(config, layer=number) for number in range(len(ropes))] == ropes


def test_a_stated_layer_type_beats_a_pattern_but_not_a_list():
    assert Rope.from_config(GEMMA, layer=0, layer_type=FULL) == Rope.from_config(GEMMA, layer_type=FULL)
    assert Rope.from_config(GEMMA | {"sliding_window_pattern": 1, "layer_types": [SLIDING]}, layer=0) == Rope(256)


def test_no_layer_type_is_needed_where_layers_agree():
    assert Rope.from_config({"model_type": "olmo3", **SIZES}) == Rope(64, 5e5)
    assert Rope.from_config(PLAIN, layer_type=SLIDING) == Rope(64)


@pytest.mark.parametrize(
    ("config", "skipping"),
    [
        ({"model_type": "cohere2", **SIZES}, {"layer_type": FULL}),
        ({"model_type": "llama4_text", "no_rope_layers": []}, {"layer_type": FULL}),
        ({"model_type": "smollm3", **SIZES}, {"layer": 3}),
        ({"model_type": "qwen3_next"}, {"layer_type": "linear_attention"}),
    ],
)
def test_layers_that_skip_the_models_one_rope(config, skipping):
    assert Rope.from_config(config).dim > 0
    assert Rope.from_config(config, **skipping) == Rope.identity()


def test_overrides():
    assert Rope.from_config(LLAMA, theta=1e6, scaling=None, pairing="interleaved") == Rope(
        64, 1e6, pairing="interleaved"
    )
    assert Rope.from_config({"model_type": "llama"}, dim=32) == Rope(32, span="front")
    assert Rope.from_config(PLAIN | {"rope_scaling": {"type": "new"}}, scaling=Linear(2)) == Rope(64, scaling=Linear(2))
    assert Rope.from_config({"model_type": "qwen3_vl_vision", **SIZES}, theta=100) == Rope.axial((32, 32), theta=100)
    assert Rope.from_config(LLAMA, scaling=None, frequencies=[1] * 32) == Rope(64, frequencies=[1] * 32)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"n_embd": 256, "n_head": 4, "rotary_dim": 16, "rope_base": 10_000}, Rope(16, span="front")),
        ({"kv_channels": 64, "rotary_pct": 0.5, "rotary_emb_base": 100}, Rope(32, 100, span="front")),
        ({"qk_rope_head_dim": 32, "head_dim": 192, "rope_theta": 1e4}, Rope(32, span="back")),
    ],
)
def test_a_stated_pairing_admits_an_unknown_family(config, expected):
    assert Rope.from_config({"model_type": "unheard_of", **config}, pairing="half") == expected


def test_an_unknown_family_has_no_default_theta():
    config = {"model_type": "unheard_of", **SIZES}
    with pytest.raises(ValueError, match="no rope_theta, and pass theta="):
        Rope.from_config(config, pairing="half")
    assert Rope.from_config(config, pairing="half", theta=7) == Rope(64, 7)
    assert Rope.from_config(config, pairing="half", frequencies=[1] * 32) == Rope(64, frequencies=[1] * 32)


def test_files_as_their_authors_released_them():
    ernie = {"model_type": "ernie4_5_moe_vl", "hidden_size": 2560, "num_attention_heads": 20, "rope_3d": True}
    assert Rope.from_config(ernie) == Rope(128, 5e5, pairing="interleaved", axes=(1, 2) * 22 + (0,) * 20)
    dots = {"model_type": "dots3_note", "qk_rope_head_dim": 32, "rope_theta": 7, "swa_rope_theta": 9}
    assert Rope.from_config(dots, layer=0) == Rope(32, 7, pairing="interleaved", span="back")
    assert Rope.from_config({"model_type": "unlimited_ocr", "language_config": SIZES}) == Rope(64)
    deepseek = {"model_type": "deepseek_ref", "compress_ratios": [0, 4], "rope_scaling": UNTRUNCATED}
    assert Rope.from_config(deepseek, layer=1).scaling == YaRN(4, 64, truncate=False, attention_factor=1)
    mimo = {"model_type": "mimo_v2_flash", "swa_head_dim": 96}
    assert Rope.from_config(mimo, layer_type=SLIDING) == Rope(32, span="front")


LONG = {
    "type": "longrope",
    "short_factor": [1] * 32,
    "long_factor": [2] * 32,
    "original_max_position_embeddings": 64,
}
UNTRUNCATED = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "truncate": False}


@pytest.mark.parametrize(
    ("config", "layer_type", "expected"),
    [
        (
            {"model_type": "phimoe", "rope_scaling": LONG | {"short_mscale": 1.2, "long_mscale": 1.2}},
            None,
            Rope(64, 1e6, scaling=LongRope([1] * 32, [2] * 32, 64, attention_factor=1.2)),
        ),
        (
            {"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 8}},
            FULL,
            Rope(256, 1e6, scaling=Linear(8)),
        ),
        ({"model_type": "olmo3", "rope_theta": 123}, SLIDING, Rope(64, 123)),
        (
            {"model_type": "olmo3", "rope_parameters": {FULL: UNTRUNCATED}},
            FULL,
            Rope(64, 5e5, scaling=YaRN(4, 64, truncate=False)),
        ),
        ({"model_type": "gpt_neox", "rope_theta": 123}, None, Rope(16, 123, span="front")),
        ({"model_type": "dbrx", "attn_config": {"rope_theta": 5e5}}, None, Rope(64, 5e5)),
        ({"model_type": "apertus", "rope_theta": 123}, None, Rope(64, 123, scaling=Llama3(8))),
    ],
)
def test_the_config_is_followed_where_transformers_ignores_it(config, layer_type, expected):
    assert Rope.from_config(SIZES | config, layer_type=layer_type) == expected


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (SIZES, {}, "no 'model_type'.*pairing="),
        (PLAIN | {"model_type": "lama"}, {}, "'lama' is not known.*'llama'.*pairing="),
        (PLAIN | {"model_type": ["llama"]}, {}, "model_type must be a string"),
        ({"model_type": "llava", "text_config": {"model_type": "unheard_of"}}, {}, "unheard_of"),
        ({"model_type": "llava"}, {}, "text_config"),
        ({"model_type": "dia", "decoder_config": {"model_type": "dia_decoder"}}, {}, "decoder_config"),
        ({"model_type": "vjepa2"}, {}, 'per="channel"'),
        ({"model_type": "vjepa2", **SIZES}, {"pairing": "half"}, 'per="channel"'),
        ({"model_type": "hunyuan_vl", "text_config": PLAIN}, {}, 'per="channel"'),
        ({"model_type": "mistral_large4", "text_config": {}}, {}, "inv_freq="),
        ({"model_type": "falcon", "alibi": True}, {}, "does not use RoPE.*alibi"),
        ({"model_type": "esm"}, {}, "position_embedding_type='rotary'"),
        ({"model_type": "olmo_hybrid", "rope_parameters": {"rope_theta": None}}, {}, "does not use RoPE"),
        ({"model_type": "llama", "hidden_size": 64}, {}, "no 'num_attention_heads'"),
        (PLAIN | {"num_attention_heads": 0}, {}, "num_attention_heads must be at least 1"),
        (PLAIN | {"head_dim": 7}, {}, "7 channels"),
        (PLAIN | {"head_dim": 64.5}, {}, "head_dim must be a whole number"),
        (PLAIN | {"rope_theta": "1e4"}, {}, "rope_theta must be a number"),
        (PLAIN | {"rope_theta": -1}, {}, "rope_theta must be greater than 0"),
        (PLAIN | {"rope_scaling": "linear"}, {}, "rope_scaling must be a JSON object"),
        (PLAIN | {"rope_scaling": {"type": "cubic"}}, {}, "'cubic' is not known.*yarn.*scaling="),
        (PLAIN | {"rope_scaling": {"type": "linear"}}, {}, "needs 'factor'"),
        (PLAIN | {"rope_scaling": {"rope_type": ""}}, {}, "rope_type=''.*scaling="),
        (PLAIN | {"rope_scaling": {"rope_type": "", "factor": 2}}, {}, "no 'rope_type'"),
        (PLAIN | {"rope_scaling": {"rope_type": "", "type": "linear", "factor": 2}}, {}, "rope_type=''"),
        (PLAIN | {"rope_scaling": UNTRUNCATED | {"truncate": None}}, {}, "truncate is null"),
        ({"model_type": "deepseek_v3", "rope_interleave": None}, {}, "rope_interleave is null"),
        (PLAIN | {"rope_scaling": {"factor": 2}}, {}, "no 'rope_type'"),
        (PLAIN | {"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "max_position_embeddings"),
        (
            PLAIN
            | {
                "rope_scaling": {"type": "yarn", "original_max_position_embeddings": 8},
                "max_position_embeddings": 64,
            },
            {},
            "needs 'factor'",
        ),
        (PLAIN | {"rope_scaling": {"mrope_section": [8, 12, 12]}}, {}, "axes="),
        (PLAIN | {"model_type": "phi", "partial_rotary_factor": 2}, {}, "128 channels of a head of 64"),
        (PLAIN | {"model_type": "qwen2_vl"}, {}, "mrope_section.*add up to 32"),
        (
            PLAIN | {"model_type": "phimoe", "rope_scaling": LONG | {"short_mscale": 1, "long_mscale": 2}},
            {},
            "one scale",
        ),
        ({"model_type": "gemma4_text", "rope_scaling": SCALING}, {"layer_type": FULL}, "each layer type"),
        (GEMMA, {}, "layer_type=.*'full_attention', 'sliding_attention'"),
        (PLAIN | {"rope_parameters": {FULL: SCALING, SLIDING: {"rope_theta": 9}}}, {"layer": 0}, "pass layer_type="),
        (GEMMA, {"layer_type": "global"}, "'full_attention', 'sliding_attention', got 'global'"),
        (GEMMA | {"layer_types": [FULL]}, {"layer": 1}, "1 layers"),
        (GEMMA | {"layer_types": [FULL]}, {"layer": 0, "layer_type": SLIDING}, "layer 0 has type"),
        ({"model_type": "beam"}, {}, "layer_type="),
        (GEMMA | {"sliding_window_pattern": 0}, {"layer": 1}, "sliding_window_pattern must be at least 1"),
        (PLAIN | {"model_type": "exaone4", "sliding_window_pattern": "LXG"}, {"layer": 1}, "'LLLG'"),
        (
            {"model_type": "deepseek_v4", "num_hidden_layers": 4, "compress_ratios": [0]},
            {"layer": 2},
            "none for layer 2",
        ),
        (PLAIN | {"model_type": "granite_swa", "layer_rope_theta": [1e4, 1e6]}, {}, "layer="),
        (PLAIN | {"model_type": "smollm3"}, {"layer_type": FULL}, "layer="),
        ({"model_type": "molmo2_text", "rope_scaling": SCALING, "rope_scaling_layers": [0]}, {}, "layer="),
    ],
)
def test_refusals_name_the_cause_and_the_way_out(config, arguments, message):
    with pytest.raises(ValueError, match=message):
        Rope.from_config(config, **arguments)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{\n"a": 1,}', "line 2"),
        (b"\x80\x04\x95\xff", "not valid JSON"),
        (b"[]", "object"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        Rope.from_config(tmp_path)


def test_wrong_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist"):
        Rope.from_config(tmp_path)
    with pytest.raises(TypeError, match="mapping"):
        Rope.from_config(None)
    with pytest.raises(TypeError, match="'rope_theta' is not one of"):
        Rope.from_config(LLAMA, rope_theta=1.0)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA, {"rope": LLAMA_ROPE}),
        (GEMMA, {FULL: Rope(256, 1e6, scaling=Linear(8)), SLIDING: Rope(256)}),
        (
            PLAIN | {"model_type": "smollm3", "num_hidden_layers": 5},
            {"rope_0": Rope(64, 2e6), "rope_3": Rope.identity()},
        ),
    ],
)
def test_describe_gives_code_that_runs(config, expected):
    namespace = {}
    exec(describe(config), namespace)
    assert {name: value for name, value in namespace.items() if isinstance(value, Rope)} == expected
