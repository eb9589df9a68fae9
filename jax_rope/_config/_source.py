"""Loading a config from wherever it is."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from jax_rope._base import limits

Json = Mapping[str, object]


class ConfigObject(Protocol):
    """A transformers config."""

    def to_dict(self) -> Json: ...


ConfigSource = Json | str | os.PathLike[str] | ConfigObject

# A model's folder holds one of these: transformers', Meta's or Mistral's, or a diffusers pipeline's.
_FILE_NAMES = ("config.json", "params.json", "transformer/config.json")


def load(source: ConfigSource) -> Json:
    """A mapping, a file, a folder or a transformers config object, as a mapping."""
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser())
    if isinstance(source, Mapping):
        return source
    if hasattr(source, "to_dict"):
        return source.to_dict()
    raise TypeError(
        "config must be a mapping, a path to config.json or its folder, or a transformers config object, "
        f"got {type(source).__name__}"
    )


def _read_file(path: Path) -> Json:
    if os.path.isdir(path):  # Unlike Path's methods, it takes text that is too long for a path.
        path = next((path / name for name in _FILE_NAMES if (path / name).is_file()), path / _FILE_NAMES[0])
    if not os.path.exists(path):
        raise FileNotFoundError(
            f"{str(path)[-200:]} does not exist. Pass a model's config.json, its folder or its parsed JSON; for a "
            "model on the Hub, fetch it first with huggingface_hub.hf_hub_download(name, 'config.json')"
        )
    if path.stat().st_size > limits.MAX_FILE_BYTES:
        raise ValueError(f"{path} is too large to be a config; pass the model's config.json")
    data = path.read_bytes()
    try:
        # Every key that matters is ASCII, so text in a legacy encoding elsewhere does no harm.
        config = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold one JSON object, got a {type(config).__name__}")
    return config
