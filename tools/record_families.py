"""Records what transformers does for every family that `Rope.from_config` accepts.

    python tools/record_families.py [MODEL_TYPE ...]

It needs torch, transformers and jax_rope, and no network. It rewrites tests/fixtures/families.jsonl, for the
named model types or for all, and then parents.json, patterns.jsonl and mrope.json beside it.
"""

import copy
import json
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from family_cases import DIFFERENT, OWN_VARIANTS, PATTERN_VARIANTS, SETUPS, SIZES, Setup, common_variants
from transformers.initialization import no_init_weights
from transformers_probe import modeling_module, rotations, run_tower, tiny_config

from jax_rope._config.families.composite import COMPOSITES
from jax_rope._config.families.transformers import FAMILIES

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
RELEVANT = (
    r".*(rope|rotary|theta|head_dim|attention_heads|max_position|position_embedding_type).*|(mlp_)?layer_types|"
    r"(hidden|embed)_(size|dim)|n_embd|d_model|n(um)?_heads?|kv_channels|n_positions|max_seq_len|model_type|"
    r"model_max_length|num_hidden_layers|sliding_window|per_layer_config|cross_attention_layers|"
    r"attn_layer_indices|(layers_)?block_types?"
)


def relevant(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    saved = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in saved.items() if re.fullmatch(RELEVANT, key)}


def record_family(name: str) -> Iterator[dict[str, Any]]:
    kind = transformers.CONFIG_MAPPING[name]
    tower = "axial" in FAMILIES[name].rope_types
    setup = SETUPS.get(name, Setup(run=run_tower) if tower else Setup())
    base = {"model_type": name} | SIZES | setup.config
    default = None
    variants = [("sparse", {})]
    for variant, changes in variants:
        config = {kind.attribute_map.get(key, key): value for key, value in base.items()} | changes
        try:
            loaded = tiny_config(config, setup.unrelated)
            saved = relevant(loaded)
            with no_init_weights():
                layers = rotations(loaded, setup.run, tower)
        except Exception as error:
            if variant == "sparse" or variant in OWN_VARIANTS.get(name, {}):
                raise
            print(f"  transformers rejects {name} {variant}: {type(error).__name__}")
            continue
        if default is None:
            default = tiny_config(config, setup.unrelated)
            variants += [*common_variants(default), *OWN_VARIANTS.get(name, {}).items()]
        types = getattr(loaded, "layer_types", None) or [None] * len(layers)
        seen = [layer for number, layer in enumerate(layers) if layer and layer not in layers[:number]]
        outcome = {
            "rotations": seen,
            "layers": [[type_, layer and seen.index(layer)] for type_, layer in zip(types, layers, strict=False)],
        }
        if name in DIFFERENT.get(variant, "").split():
            continue
        yield {"variant": variant, "config": config, **outcome}
        if variant == "sparse" or variant in OWN_VARIANTS.get(name, {}):
            yield {"variant": f"{variant}_saved", "config": saved, **outcome}


def record_patterns(name: str) -> Iterator[dict[str, Any]]:
    """The layer_types that transformers works out for a file that has none. No model is run, so it can be deep."""
    setup = SETUPS.get(name, Setup())
    unlisted = {key: value for key, value in setup.config.items() if not isinstance(value, list)}
    unrelated = {key: value for key, value in setup.unrelated.items() if key != "mlp_layer_types"}
    unrelated |= {"n_input_layers": 2, "n_output_layers": 2} if name == "dory" else {}
    for changes in [{}, *PATTERN_VARIANTS.get(name, [])]:
        config = SIZES | {"num_hidden_layers": 54 if name == "zamba2" else 14} | unlisted | changes
        loaded = tiny_config({"model_type": name} | config, unrelated)
        if types := getattr(loaded, "layer_types", None):
            yield {"config": config, "layer_types": types}


def write_cases(file: str, record: Callable[[str], Iterator[dict[str, Any]]], names: list[str]) -> None:
    """One line for each distinct config and outcome, with the families that share it."""
    path = FIXTURES / file
    groups = defaultdict(list)
    for line in path.read_text().splitlines() if path.exists() else []:
        case = json.loads(line)
        kept = [name for name in case.pop("families") if name not in names]
        groups[json.dumps(case)] += kept
    for name in names:
        print(name, flush=True)
        for case in record(name):
            case["config"] = {key: value for key, value in case["config"].items() if key != "model_type"}
            groups[json.dumps(case)].append(name)
    lines = (
        json.dumps({"families": sorted(members)} | json.loads(case), separators=(",", ":"))
        for case, members in groups.items()
        if members
    )
    path.write_text("\n".join(sorted(lines)) + "\n")


def write_parents() -> None:
    """Which text config transformers makes from a nested one that names no model_type, or from flat keys."""
    cases = []
    for name, composite in sorted(COMPOSITES.items()):
        family = FAMILIES.get(composite.text)
        if family is None:
            continue
        kind = transformers.CONFIG_MAPPING[name]
        default = kind().text_config.to_dict()
        sizes = {key: default[key] for key in ("hidden_size", "num_attention_heads")}
        text = {key: size for key, size in sizes.items() if size != family.nested_defaults.get(key)}
        if name.startswith("glm") and family.sections:
            text = {**text, "head_dim": 128, "partial_rotary_factor": 0.5}
        if name == "qwen3_omni_moe_thinker":  # Its default sizes give an odd head width.
            text = {**text, "head_dim": 128}
        configs = [{"text_config": text}]
        if composite.flat and not name.startswith(("glm", "ernie")):
            configs.append({**sizes, "rope_theta": 12345.0})
        for config in configs:
            made = kind(**copy.deepcopy(config)).text_config
            cases.append({"config": {"model_type": name, **config}, "text": relevant(made)})
    _write_list("parents.json", cases)


def write_mrope() -> None:
    """Runs each model's get_rope_index on padded prompts with images and videos."""
    images, videos = [[1, 4, 6], [1, 2, 2], [1, 8, 2]], [[11, 2, 2], [2, 4, 6]]
    cases = []
    for name, seconds in (("qwen2_vl", None), ("qwen2_5_vl", [0.35, 2.5]), ("qwen3_vl", None)):
        gap = [0] if name == "qwen3_vl" else []  # A timestamp precedes each frame.
        clips = [(gap + [2] * (height * width // 4)) * frames for frames, height, width in videos]
        rows = [[0, 0, *[1] * 6, 0, *clips[0], 0, 0], [1, 0, *[1] * 4, *clips[1]], [0, 0, 0]]
        length = max(map(len, rows)) + 1
        pads = [[0] * (length - len(row)) for row in rows]
        types = [rows[0] + pads[0], pads[1] + rows[1], pads[2] + rows[2]]
        mask = [
            [1] * len(rows[0]) + pads[0],
            *(pad + [1] * len(row) for pad, row in zip(pads[1:], rows[1:], strict=True)),
        ]
        config = transformers.CONFIG_MAPPING[name]()
        config.vision_config.tokens_per_second = 2
        kind = getattr(modeling_module(config), type(config).__name__.replace("Config", "Model"))
        model = SimpleNamespace(config=config, get_vision_position_ids=kind.get_vision_position_ids.__get__(object()))
        positions, deltas = kind.get_rope_index(
            model,
            torch.tensor(types),
            torch.tensor(types),
            image_grid_thw=torch.tensor(images),
            video_grid_thw=torch.tensor(videos),
            second_per_grid_ts=seconds and torch.tensor(seconds),
            attention_mask=torch.tensor(mask),
        )
        arguments = {
            "token_types": types,
            "image_grids": images,
            "video_grids": videos,
            "mask": mask,
            "time_steps": seconds and [2 * second for second in seconds],
            "split_frames": bool(gap),
        }
        cases.append(
            {
                "model_type": name,
                "arguments": arguments,
                "positions": positions.tolist(),
                "deltas": deltas[:, 0].tolist(),
            }
        )
    _write_list("mrope.json", cases)


def _write_list(name: str, cases: list[dict[str, Any]]) -> None:
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    (FIXTURES / name).write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    write_cases("families.jsonl", record_family, sys.argv[1:] or sorted(FAMILIES))
    write_cases("patterns.jsonl", record_patterns, sorted(FAMILIES))
    write_parents()
    write_mrope()
