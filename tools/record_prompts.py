"""Records what `get_rope_index` returns, for every model type that `mrope_positions` accepts as a config.

    python tools/record_prompts.py [MODEL_TYPE ...]

It needs what record_families.py does, and rewrites tests/fixtures/prompts.jsonl. The models are built on the meta
device. Where a processor decides the number or the order of the tokens, it is asked.
"""

import copy
import importlib
import re
import sys
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from record_families import write_cases
from transformers_probe import modeling_module

TEXT, IMAGE, VIDEO, AUDIO = range(4)
# Each frame of a video follows a timestamp.
STAMPED = "cosmos3_edge cosmos3_omni glm46v glm4v glm4v_moe glm_ocr glmga qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe"
STAMPED += " qwen4 qwen4_exp qwen4_moe"
OMNI = "qwen2_5_omni qwen2_5_omni_talker qwen2_5_omni_thinker qwen3_omni_moe qwen3_omni_moe_thinker"
OMNI += " qwen3_omni_moe_talker"
TIMED = f"qwen2_5_vl {OMNI}"
NAMES = f"ernie4_5_vl_moe glm_image hy_v4_vl paddleocr_vl qwen2_vl {STAMPED} {TIMED}".split()

# A token is a letter: text, the start and end of vision and of audio, and then an image, video or audio token.
LETTERS = {
    "<": ("image_start_token_id", "vision_start_token_id"),
    ">": ("image_end_token_id", "vision_end_token_id"),
    "(": ("audio_start_token_id",),
    ")": ("audio_end_token_id",),
    "i": ("image_token_id",),
    "v": ("video_token_id",),
    "a": ("audio_token_id",),
}
TYPES = {"i": IMAGE, "v": VIDEO, "a": AUDIO}


class Part(NamedTuple):
    grid: tuple[int, int, int] | None = None  # in tokens
    seconds: float | None = None  # from one frame to the next, in a video
    audio: int = 0  # frames of its spectrogram


SILENT = [
    [3, Part((1, 2, 3)), 1, Part((11, 1, 1), 0.35), 2],
    [Part((1, 1, 1)), Part((2, 5, 1)), Part((2, 3, 1), 2.5)],
    [3],
    [1, Part((7, 1, 2), 2 / 3), Part((1, 1, 3), 1.0), 1],
]
HEARD = [
    [2, Part(audio=21), Part((1, 3, 2)), 1, Part((3, 1, 2), 1.0, audio=230), 2],
    [Part((5, 2, 1), 0.9, audio=50), Part(audio=9), Part((2, 1, 3), 6.5, audio=30), 1],
    [1, Part((1, 1, 9), 0.3, audio=5), 2],
]


def rope_owner(name: str, config: dict[str, Any]) -> torch.nn.Module:
    """The model that has `get_rope_index`."""
    if name == "qwen3_omni_moe_talker":  # It has no entry in transformers' table.
        loaded = transformers.Qwen3OmniMoeTalkerConfig(**copy.deepcopy(config))
        loaded.text_config.shared_expert_intermediate_size = 8
        loaded.audio_config = transformers.Qwen3OmniMoeAudioEncoderConfig()  # get_rope_index reads the thinker's.
    else:
        loaded = transformers.CONFIG_MAPPING[name](**copy.deepcopy(config))
    loaded = getattr(loaded, "thinker_config", loaded)
    loaded.get_text_config().num_hidden_layers = 1
    for key in ("vision_start_token_id", "vision_end_token_id"):  # The released files have these.
        if getattr(loaded, key, None) is None:
            setattr(loaded, key, 50 + len(key))
    with torch.device("meta"):
        if name in OMNI.split():
            kind = type(loaded).__name__.replace("Config", "ForConditionalGeneration")
            return getattr(modeling_module(loaded), kind)(loaded)
        return transformers.AutoModel.from_config(loaded)


def audio_tokens(model: torch.nn.Module, frames: int) -> int:
    if lengths := getattr(modeling_module(model.config), "_get_feat_extract_output_lengths", None):
        return int(lengths(torch.tensor(frames), model.config.audio_config.n_window))
    return ((frames - 1) // 2 - 1) // 2 + 1


def with_sound(model: torch.nn.Module, part: Part) -> str:
    """The processor's order for the tokens of a video and its audio."""
    module = importlib.import_module(type(model).__module__.replace(".modeling_", ".processing_"))
    processor = object.__new__(next(kind for name, kind in vars(module).items() if re.match("Qwen.*Processor$", name)))
    tokens = {"audio_bos_token": "(", "audio_eos_token": ")", "video_token": "v", "audio_token": "a"}
    vars(processor).update(tokens, video_processor=SimpleNamespace(merge_size=1))
    clock = {key: getattr(model.config, key, None) for key in ("position_id_per_seconds", "seconds_per_chunk")}
    video = {"video_grid_thw": [part.grid], "video_second_per_grid": [part.seconds]}
    audio = {"num_audio_tokens": [audio_tokens(model, part.audio)]}
    return processor.replace_video_with_audio_token(video, 0, audio, 0, **clock)


def spell(name: str, model: torch.nn.Module, part: Part | int) -> str:
    if isinstance(part, int):
        return "t" * part
    if part.grid is None:
        return f"({'a' * audio_tokens(model, part.audio)})"
    if part.audio:
        return f"<{with_sound(model, part)}>"
    frames, rows, columns = part.grid
    frame = ("v" if part.seconds else "i") * rows * (columns + (name == "hy_v4_vl"))
    return f"tt<{frame}>" * frames if part.seconds and name in STAMPED.split() else f"<{frame * frames}>"


def record_batch(name: str, config: dict[str, Any], merge: int, frames: int, batch: list) -> dict[str, Any]:
    model = rope_owner(name, config)
    prompts = ["".join(spell(name, model, part) for part in parts) for parts in batch]
    length = max(map(len, prompts)) + 1
    rows = [(str.rjust if number % 2 else str.ljust)(row, length, "_") for number, row in enumerate(prompts)]
    ids = {
        letter: next((getattr(model.config, key) for key in keys if hasattr(model.config, key)), 0)
        for letter, keys in LETTERS.items()
    }
    parts = [part for each in batch for part in each if isinstance(part, Part)]
    images, videos = ([part for part in parts if part.grid and bool(part.seconds) == timed] for timed in (False, True))
    arguments = {
        "image_grids": [[t, h * merge, w * merge] for (t, h, w), _, _ in images],
        "video_grids": [[t * frames, h * merge, w * merge] for (t, h, w), _, _ in videos],
    } | ({"seconds_per_grid": [part.seconds for part in videos]} if name in TIMED.split() else {})

    mask = torch.tensor([[letter != "_" for letter in row] for row in rows]).long()
    inputs = {
        "input_ids": torch.tensor([[ids.get(letter, 0) for letter in row] for row in rows]),
        "image_grid_thw": torch.tensor(arguments["image_grids"]),
        "video_grid_thw": torch.tensor(arguments["video_grids"]),
        "attention_mask": mask,
    }
    seconds = torch.tensor([part.seconds for part in videos])
    if name in OMNI.split():
        heard = [part.audio for part in parts if part.audio]
        inputs |= {"use_audio_in_video": bool(heard), "audio_seqlens": torch.tensor(heard), "second_per_grids": seconds}
    else:
        inputs["mm_token_type_ids"] = torch.tensor([[TYPES.get(letter, TEXT) for letter in row] for row in rows])
        inputs["second_per_grid_ts"] = seconds
        inputs["images_per_sample"] = torch.tensor([row.count("<") for row in rows])
    positions, deltas = model.get_rope_index(**inputs)
    if name == "glm_image":  # Its deltas are always 0 and unused, so the next token's position stands in for them.
        inputs |= {
            key: torch.nn.functional.pad(inputs[key], (0, 1), value=1) for key in ("input_ids", "attention_mask")
        }
        deltas = model.get_rope_index(**inputs)[0][0, :, -1] - mask.sum(-1)
    kept = positions[:, mask.bool()]  # Models differ in what they give to padding.
    return {
        "config": config,
        "prompts": rows,
        "arguments": arguments,
        "positions": _short(kept),
        "deltas": _short(deltas.flatten()),
    }


def _short(values: torch.Tensor) -> list:
    return values.double().round(decimals=6).tolist() if values.is_floating_point() else values.tolist()


def record_model(name: str) -> Iterator[dict[str, Any]]:
    changed: dict[str, Any] = {"vision_config": {"spatial_merge_size": 3}}
    default, frames = {}, (1, 1)
    if name == "ernie4_5_vl_moe":
        changed["vision_config"]["temporal_merge_size"], frames = 3, (2, 3)
    elif name == "qwen2_5_vl":
        changed["vision_config"]["tokens_per_second"] = 7
    elif name.endswith("talker"):
        changed = {"spatial_merge_size": 3}
        default = {"spatial_merge_size": 2} if name.startswith("qwen3") else {}
    if name in OMNI.split():
        changed |= {"position_id_per_seconds": 13} | ({"seconds_per_chunk": 1} if name.startswith("qwen2") else {})
    if name in ("qwen2_5_omni", "qwen3_omni_moe"):
        changed = {"thinker_config": changed}

    batches, merges = [SILENT, HEARD] if name in OMNI.split() else [SILENT], (2, 3)
    if name == "glm_image":  # It has no video, and its grids count tokens.
        batches, merges = [[[3, Part((1, 2, 3)), 2], [Part((1, 1, 1)), Part((1, 5, 1)), 1], [3]]], (1, 1)
    for config, merge, merged_frames in zip((default, changed), merges, frames, strict=True):
        for batch in batches:
            yield record_batch(name, config, merge, merged_frames, batch)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    write_cases("prompts.jsonl", record_model, sys.argv[1:] or sorted(NAMES))
