"""Loading a config from wherever it is, and reading its keys."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from jax_rope._base import limits
from jax_rope._base.checks import shown, static_integer

Config = Mapping[str, Any]


class ConfigObject(Protocol):
    """A transformers config."""

    def to_dict(self) -> dict[str, Any]: ...


ConfigSource = Config | str | os.PathLike[str] | ConfigObject

REQUIRED: Any = object()


def load(source: ConfigSource) -> Config:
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


def _read_file(path: Path) -> Config:
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Pass a model's config.json or its folder; for a model on the Hub, fetch "
            "it first with huggingface_hub.hf_hub_download(name, 'config.json')"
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


def find(config: Config, *keys: str) -> tuple[str, Any]:
    """The first of these dotted keys that is set and not null, with its value; else the first and None."""
    for key in keys:
        value: Any = config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if value is not None:
            return key, value
    return keys[0], None


def read(
    config: Config,
    keys: str | tuple[str, ...],
    convert: Callable[..., Any],
    default: Any = REQUIRED,
    **bounds: Any,
) -> Any:
    """The checked value of a key that may have several spellings. Null counts as absent."""
    key, value = find(config, *([keys] if isinstance(keys, str) else keys))
    if value is None:
        if default is REQUIRED:
            raise ValueError(f"the config has no {key!r}; add it, or build the Rope by hand")
        return default
    try:
        return convert(value, f"the config's {key}", **bounds)
    except TypeError as error:  # The argument has the right type; its content is what is wrong.
        raise ValueError(str(error)) from None


def mapping(value: Any, name: str) -> Config:
    if not isinstance(value, Mapping) and not hasattr(value, "to_dict"):
        raise ValueError(f"{name} must be a JSON object, got {shown(value)}")
    return load(value)


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, got {shown(value)}")
    if len(value) > limits.MAX_NAME:
        raise ValueError(f"{name} must have at most {limits.MAX_NAME} characters, got {shown(value)}")
    return value


def layer_count(value: object, name: str) -> int:
    return static_integer(value, name, maximum=limits.MAX_LAYERS)


def without_nulls(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}
