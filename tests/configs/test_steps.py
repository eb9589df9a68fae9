"""`qkv_options` for every family, against what transformers' layers handed to attention (tools/record_steps.py)."""

import dataclasses
import inspect

import jax
import numpy as np
import oracle
import pytest
from helpers import run
from paths import ROOT
from recorded import by_family, digest

from jax_rope import LayerNorm, apply_rope_qkv, qkv_options
from jax_rope._api.describe import describe
from jax_rope._config.families.transformers import FAMILIES
from jax_rope._config.family import Refusal, Step
from jax_rope._config.model import Model

pytestmark = pytest.mark.filterwarnings("error")

STEPS = [name for name, family in FAMILIES.items() if isinstance(family.step, Step)]
UNSTATED = [name for name, family in FAMILIES.items() if isinstance(family.step, Refusal)]
RECORDS = by_family("steps.jsonl")
CASES = {name: {case["variant"]: case for case in cases if "steps" in case} for name, cases in RECORDS.items()}

# These repeat tools/record_steps.py.
TOKEN_SIZES = np.array([1.0, 3e-3, 2e-5, 1e-6])
POSITIONS = np.arange(4, dtype=np.int32)[None]


def projections(seen):
    """q, k and v, each `[1, S, heads * D]`, or q alone. A layer with no v of its own takes k's projection."""
    flat = {
        name: np.random.default_rng(ord(name)).normal(0.5, 1, (1, 4, size)) * TOKEN_SIZES[:, None]
        for name, size in seen["widths"].items()
    }
    return (flat["q"], flat["k"], flat.get("v", flat["k"])) if "k" in flat else (flat["q"],)


def parameters(seen):
    return {
        name: np.random.default_rng(list(name.encode())).normal(0.5, 0.5, shape).astype(np.float32)
        for name, shape in seen["norms"].items()
    }


def normed(x, norm):
    axes = (-1,) if norm.over == "head" else (-2, -1)
    centred = isinstance(norm, LayerNorm)
    x = x - x.mean(axes, keepdims=True) if centred else x
    x = x / np.sqrt((x**2).mean(axes, keepdims=True) + norm.eps)
    if norm.weight is not None:
        x = x * (norm.weight_offset + oracle.f64(norm.weight).reshape(-1, x.shape[-1]))
    return x + oracle.f64(norm.bias).reshape(-1, x.shape[-1]) if centred and norm.bias is not None else x


def positions_for(rope):
    return np.stack([POSITIONS] * (max(rope.axes) + 1)) if rope.axes else POSITIONS


def by_numpy(qkv, options):
    rope, results = options["rope"], []
    fields = {name: getattr(rope, name) for name in ("dim", "pairing", "span", "axes")}
    for name, flat in zip("qkv", qkv, strict=False):
        x = flat.reshape(1, 4, options["num_heads" if name == "q" else "num_kv_heads"], -1)
        norm = options[f"{name}_norm"]
        if name == "q" and options["gate"]:
            x = np.split(x, 2, axis=-1)[0]
        if norm and not norm.after_rope:
            x = normed(x, norm)
        if name != "v" and rope.dim:
            scale = options.get("scale", rope.attention_factor)
            x = oracle.rotate(x, positions_for(rope), inv_freq=rope.inv_freq(4), scale=scale, **fields)
        results.append(normed(x, norm) if norm and norm.after_rope else x)
    results[0] = results[0] * oracle.f64(options.get("q_multiplier", 1))[..., None, None]
    return results


def assert_as_recorded(family, seen, options, step=by_numpy):
    assert [options[name] for name in ("num_heads", "num_kv_heads", "head_dim")] == seen["heads"]
    found = dict(zip("qkv", map(oracle.f64, step(projections(seen), options)), strict=False))
    assert "k" in found or options.get("k_norm") is options.get("v_norm") is None
    if family == "diffllama":  # Its attention takes the halves of v's heads in turn.
        found["v"] = np.tile(np.split(found["v"], 2, axis=2)[0], (1, 1, 2, 1))
    for name, x in found.items():
        rows = x.reshape(4, -1) / np.array(seen[name]["sizes"])[:, None]
        np.testing.assert_allclose(np.abs(rows).max(axis=1), 1, rtol=2e-5, err_msg=name)
        np.testing.assert_allclose(digest(rows).ravel(), seen[name]["digest"], atol=1e-5, err_msg=name)


def layers_of(case):
    for number, index in case["layers"].items():
        yield int(number), case["steps"][index]


def options_for(case, number, seen):
    return qkv_options(case["config"], layer=number, positions=POSITIONS, **parameters(seen))


def test_every_family_is_recorded_or_has_a_reason_not_to_be():
    assert set(CASES) == set(STEPS)
    others = {name for name, family in FAMILIES.items() if not family.latent and "axial" not in family.rope_types}
    assert others - {*STEPS, *UNSTATED} == {"moonshine", "moonshine_streaming"}


@pytest.mark.parametrize("family", sorted(CASES))
def test_each_layer_hands_attention_what_it_does_in_transformers(family):
    for variant, case in CASES[family].items():
        checked = []
        for number, seen in layers_of(case):
            if (family, number) == ("kolibri1_1", 4):
                with pytest.raises(ValueError, match="borrow"):
                    options_for(case, number, seen)
                continue
            options = options_for(case, number, seen)
            key = seen, jax.tree.structure(options), options["rope"], options["num_heads"], options["num_kv_heads"]
            if key not in checked:
                try:
                    assert_as_recorded(family, seen, options)
                except (AssertionError, ValueError) as error:
                    error.add_note(f"{variant}, layer {number}: {case['config']}")
                    raise
                checked.append(key)


@pytest.mark.parametrize("family", sorted(name for name in CASES if len(RECORDS[name]) > len(CASES[name])))
def test_a_config_without_num_key_value_heads_has_the_default_of_transformers(family):
    (default,) = (case["kv_heads"] for case in RECORDS[family] if "kv_heads" in case)
    case = CASES[family]["default"]
    config = {
        key: value
        for key, value in case["config"].items()
        if key not in ("num_key_value_heads", "num_attention_groups")
    }
    config |= {"num_attention_heads": 160, "hidden_size": case["config"]["hidden_size"] * 40}
    step = Model(config, {}).select_step(None, next(layers_of(case))[0])
    assert step.num_kv_heads == (default or 160)


@pytest.mark.parametrize(
    ("family", "variant", "number"),
    [
        ("chameleon", "default", 0),
        ("esm", "default", 0),
        ("gemma4_text", "global_heads", 5),
        ("muse_glimmer_text", "scaled", 0),
        ("openai_privacy_filter", "default", 0),
        ("hunyuan_v1_dense", "yarn", 0),
        ("llama4_text", "tuned", 3),
        ("mimo_v2_flash", "default", 1),
        ("ministral3", "scaled", 0),
        ("olmo2", "default_eps", 0),
        ("qwen3_5_text", "default", 3),
        ("stablelm", "normed", 0),
    ],
)
def test_the_ops_take_the_options(family, variant, number, implementation):
    def by_op(qkv, options):
        def step(qkv):
            return apply_rope_qkv(qkv, positions_for(options["rope"]), **options, implementation=implementation)

        return run(implementation, step, tuple(x.astype(np.float32) for x in qkv))

    case = CASES[family][variant]
    seen = dict(layers_of(case))[number]
    assert_as_recorded(family, seen, options_for(case, number, seen), by_op)


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("gpt_neox", "default"),
        ("persimmon", "default"),
        *(("falcon", name) for name in ("default", "grouped", "ungrouped")),
    ],
)
def test_grouped_packing_reads_a_fused_projection_as_it_is(family, variant):
    def by_op(qkv, options):  # The order in which the recorder filled query_key_value's output.
        fused = np.concatenate([x.reshape(1, 4, options["num_kv_heads"], -1) for x in qkv], -1).reshape(1, 4, -1)
        return apply_rope_qkv(fused.astype(np.float32), POSITIONS, packing="grouped", **options)

    case = CASES[family][variant]
    number, seen = next(layers_of(case))
    assert_as_recorded(family, seen, options_for(case, number, seen), by_op)


@pytest.mark.parametrize(
    ("family", "variant", "wrong"),
    [
        ("gemma3_text", "default", {"weight_offset": 0.0}),
        ("hunyuan_v1_dense", "default", {"after_rope": False}),
        ("nanochat", "yarn", {"after_rope": False}),
        ("olmo2", "default", {"over": "head"}),
        ("qwen3", "default", {"eps": 1e-5}),
        ("ergo", "default", {"eps": 1e-11}),
        ("chameleon", "default_eps", {"eps": 3e-4}),
        ("persimmon", "default", {"bias": None}),
    ],
)
def test_the_records_tell_a_wrong_norm_from_the_right_one(family, variant, wrong):
    case = CASES[family][variant]
    number, seen = next(layers_of(case))
    options = options_for(case, number, seen)
    with pytest.raises(AssertionError):
        assert_as_recorded(family, seen, options | {"k_norm": dataclasses.replace(options["k_norm"], **wrong)})


@pytest.mark.parametrize(
    ("family", "variant", "number", "function"),
    [
        ("llama", "default", 0, "options"),
        ("qwen3_5_text", "default", 3, "full_attention_options"),
        ("olmo2", "default_eps", 0, "options"),
        ("chameleon", "default", 0, "options"),
        ("stablelm", "normed", 0, "options"),
        ("gemma4_text", "global_heads", 5, "full_attention_options"),
        ("llama4_text", "tuned", 0, "chunked_attention_options"),
        ("llama4_text", "tuned", 3, "full_attention_options"),
        ("ministral3", "scaled", 0, "options"),
        ("beam", "default", 5, "full_attention_options"),
        ("gemma3n_text", "shared", 5, "full_attention_5_options"),
        ("muse_spark_text", "default", 0, "sliding_attention_options"),
        ("openai_privacy_filter", "default", 0, "options"),
        ("smollm3", "default", 3, "options_3"),
    ],
)
def test_the_printed_step_is_that_of_transformers(family, variant, number, function):
    case, namespace = CASES[family][variant], {}
    seen = dict(layers_of(case))[number]
    exec(describe(case["config"]), namespace)
    arguments = parameters(seen)
    if "positions" in inspect.signature(namespace[function]).parameters:
        arguments["positions"] = POSITIONS
    absent = {"q_norm": None, "k_norm": None, "v_norm": None, "gate": False}
    assert_as_recorded(family, seen, absent | namespace[function](**arguments))


@pytest.mark.parametrize("family", ["ministral3", "llama4_text", "beam"])
def test_the_printed_multiplier_is_that_of_qkv_options_for_padding_too(family):
    config = {"model_type": family, "num_attention_heads": 8, "num_hidden_layers": 12}
    namespace, positions = {}, np.int32([-1, -70_000, 0, 16_383, 16_384, 90_000])
    exec(describe(config), namespace)
    function = namespace.get("options") or namespace["full_attention_options"]
    weights = {name: np.ones(128) for name in inspect.signature(function).parameters if name != "positions"}
    printed = np.asarray(function(**weights, positions=positions)["q_multiplier"])
    expected = qkv_options(config, layer=11, positions=positions, **weights)["q_multiplier"]
    np.testing.assert_array_equal(printed, expected)
    assert printed[0] == printed[1] == printed[2] < printed[-1]


def test_the_docs_name_the_families_that_are_refused():
    page = (ROOT / "docs" / "families.md").read_text()
    section = page.partition("## Attention steps")[2].partition("\n## ")[0]
    assert not [name for name in UNSTATED if f"`{name}`" not in section]
