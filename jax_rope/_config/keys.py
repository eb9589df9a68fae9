"""Loads a config, and reads its keys: checked, and with a record of those that were read."""

import functools
import json
import os
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path
from typing import Protocol, Self, TypeVar, cast

import numpy as np

from jax_rope._base import limits
from jax_rope._base.checks import shown, static_integer, static_tuple

T = TypeVar("T")
D = TypeVar("D")
Json = Mapping[str, object]
Keys = str | tuple[str, ...]  # One key, or its spellings in order of precedence. Dots lead into objects.
Convert = Callable[[object, str], T]  # Checks a value, given the name by which an error should call it.


class TransformersConfig(Protocol):
    def to_dict(self) -> Json: ...


ConfigSource = Json | str | os.PathLike[str] | TransformersConfig

# A model's folder holds one of these: transformers', Meta's or Mistral's, or a diffusers pipeline's.
_FILE_NAMES = ("config.json", "params.json", "transformer/config.json")


def load(source: ConfigSource) -> Json:
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser())
    if isinstance(source, Mapping) or hasattr(source, "to_dict"):
        return as_object(source, "config")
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
    return as_object(config, str(path))


class Config:
    """A JSON object. Null counts as absent, and only `read`, `require` and `entry` count as reading a key."""

    def __init__(self, values: Json, parent: Self | None = None) -> None:
        self.values = values
        # All the objects of a file share these. A key that repeats one that was read, wherever it is, says nothing new.
        self.was_read: set[tuple[str, Hashable]] = parent.was_read if parent is not None else set()
        # Every layer may ask for the same long list. Each value is kept with its result, so that its id stays its own.
        self._converted: dict[Hashable, tuple[object, object]] = parent._converted if parent is not None else {}

    def __bool__(self) -> bool:
        return any(value is not None for value in self.values.values())

    def __contains__(self, keys: Keys) -> bool:
        return self.peek(keys) is not None

    def is_null(self, key: str) -> bool:
        """Whether the key is there as null, which for a few keys differs from absent."""
        return key in self.values and self.values[key] is None

    def peek(self, keys: Keys) -> object:
        return self._find(keys)[1]

    def read(self, keys: Keys, convert: Convert[T], default: D) -> T | D:
        return self.require(keys, convert) if keys in self else default

    def require(self, keys: Keys, convert: Convert[T]) -> T:
        key, value = self._find(keys)
        if value is None:
            raise ValueError(f"the config has no {key!r}; add it, or build the Rope by hand")
        if (call := (key, id(value), convert)) not in self._converted:
            self._converted[call] = value, _checked(value, key, convert)
            self.was_read.add((key.rpartition(".")[2], hashable(value)))
        return cast(T, self._converted[call][1])

    def entry(self, keys: Keys, number: int | None, convert: Convert[T]) -> T | None:
        """A layer's entry in a list with one for each layer. None if there is no list, or no known layer."""
        key, entries = self._find(keys)[0], self.read(keys, _entries, ())
        if not entries or number is None:
            return None
        if number >= len(entries):
            raise ValueError(f"the config's {key} has {len(entries)} entries, and none for layer {number}")
        return _checked(entries[number], f"{key}[{number}]", convert)

    def block(self, keys: Keys) -> "Config":
        """A nested object, empty if there is none."""
        key, value = self._find(keys)
        return Config({} if value is None else as_object(value, f"the config's {key}"), self)

    def with_defaults(self, defaults: Json) -> "Config":
        stated = {key: value for key, value in self.values.items() if value is not None}
        return Config({**self.values, **defaults, **stated}, self)

    def with_values(self, values: Json) -> "Config":
        """These values laid over the config's. It copies nothing, since each layer may need one."""
        return Config(ChainMap(cast(dict[str, object], values), cast(dict[str, object], self.values)), self)

    def only(self, keys: Collection[str]) -> "Config":
        return Config({key: self.values[key] for key in keys if key in self.values}, self)

    def without(self, keys: Collection[str]) -> "Config":
        return Config({key: value for key, value in self.values.items() if key not in keys}, self)

    def _find(self, keys: Keys) -> tuple[str, object]:
        spellings = (keys,) if isinstance(keys, str) else keys
        for key in spellings:
            value: object = self.values
            for part in key.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                return key, value
        return next(iter(spellings), ""), None


def _checked(value: object, key: str, convert: Convert[T]) -> T:
    try:
        return convert(value, f"the config's {key}")
    except TypeError as error:  # The caller's argument has the right type; its content is what is wrong.
        raise ValueError(str(error)) from None


def hashable(value: object, depth: int = 1) -> Hashable:
    """A value that compares as JSON does, whichever kind of sequence held it. Deeper ones compare by identity."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple) and depth:
        return tuple(hashable(entry, depth - 1) for entry in value)
    return value if isinstance(value, int | float | str | None) else ("id", id(value))


def as_object(value: object, name: str) -> Json:
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "to_dict"):
        return value.to_dict()
    raise ValueError(f"{name} must be a JSON object, got {shown(value)}")


def text(value: object, name: str) -> str:
    if not (isinstance(value, str) and len(value) <= limits.MAX_NAME):
        raise ValueError(f"{name} must be a string of at most {limits.MAX_NAME} characters, got {shown(value)}")
    return value


def count(value: object, name: str) -> int:
    return static_integer(value, name, minimum=1)


def width(value: object, name: str) -> int:
    return static_integer(value, name, minimum=1, maximum=limits.MAX_WIDTH)


def layer_count(value: object, name: str) -> int:
    return static_integer(value, name, maximum=limits.MAX_LAYERS)


@functools.cache  # `Config.require` knows a conversion by its function.
def list_of(item: Convert[T]) -> Convert[tuple[T, ...]]:
    return functools.partial(static_tuple, item=item)


def layer_numbers(values: object, name: str) -> frozenset[int]:
    return frozenset(static_tuple(values, name, item=static_integer))


def as_written(value: object, name: str) -> object:
    return value


_entries = list_of(as_written)
