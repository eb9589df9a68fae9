"""`Config`: checked access to a config's keys, with a log of those that were read."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Self, TypeVar

import numpy as np

from jax_rope._base import limits
from jax_rope._base.checks import shown, static_integer, static_tuple
from jax_rope._config._source import Json

T = TypeVar("T")
D = TypeVar("D")
Keys = str | tuple[str, ...]  # One key, or its spellings in order of precedence. Dots lead into objects.
Bound = float | Callable[..., object]


class ReadLog:
    """The names and values that were read. A key that repeats both, wherever it stands, adds nothing new."""

    def __init__(self) -> None:
        self._values: dict[str, dict[int, object]] = defaultdict(dict)

    def add(self, name: str, value: object) -> None:
        self._values[name][id(value)] = value

    def has(self, name: str, value: object) -> bool:
        return any(same(value, seen) for seen in self._values[name].values())


class Config:
    """A JSON object. Null counts as absent, and only `read`, `require` and `entry` count as reading a key."""

    def __init__(self, values: Json, log: ReadLog) -> None:
        self.values, self.log = values, log

    def __iter__(self) -> Iterator[str]:
        return (key for key, value in self.values.items() if value is not None)

    def __bool__(self) -> bool:
        return any(True for _ in self)

    def __contains__(self, keys: Keys) -> bool:
        return self.peek(keys) is not None

    def is_null(self, key: str) -> bool:
        """Whether the key is there as null, which for a few keys differs from absent."""
        return key in self.values and self.values[key] is None

    def peek(self, keys: Keys) -> object:
        return self._find(keys)[1]

    def read(self, keys: Keys, convert: Callable[..., T], default: D, **bounds: Bound) -> T | D:
        return self.require(keys, convert, **bounds) if keys in self else default

    def require(self, keys: Keys, convert: Callable[..., T], **bounds: Bound) -> T:
        key, value = self._find(keys)
        if value is None:
            raise ValueError(f"the config has no {key!r}; add it, or build the Rope by hand")
        try:
            converted = convert(value, f"the config's {key}", **bounds)
        except TypeError as error:  # The argument has the right type; its content is what is wrong.
            raise ValueError(str(error)) from None
        self.log.add(key.rpartition(".")[2], value)
        return converted

    def entry(self, keys: Keys, number: int | None, item: Callable[..., T]) -> T | None:
        """A layer's entry in a list with one for each layer. None if there is no list, or no known layer."""

        def pick(values: object, name: str) -> T | None:
            entries = values if isinstance(values, list | tuple) else static_tuple(values, name, item=item)
            if not entries or number is None:
                return None
            if number >= len(entries):
                raise ValueError(f"{name} has {len(entries)} entries, and none for layer {number}")
            return item(entries[number], f"{name}[{number}]")

        return self.read(keys, pick, None)

    def block(self, keys: Keys) -> Self:
        """A nested object, empty if there is none."""
        key, value = self._find(keys)
        return self.sibling({} if value is None else as_object(value, f"the config's {key}"))

    def sibling(self, values: Json) -> Self:
        return type(self)(values, self.log)

    def over(self, defaults: Json) -> Self:
        """This config, with `defaults` where it is silent."""
        return self.sibling({**self.values, **defaults, **{key: self.values[key] for key in self}})

    def only(self, keys: Collection[str]) -> Self:
        return self.sibling({key: value for key, value in self.values.items() if key in keys})

    def without(self, keys: Collection[str]) -> Self:
        return self.sibling({key: value for key, value in self.values.items() if key not in keys})

    def _find(self, keys: Keys) -> tuple[str, object]:
        spellings = (keys,) if isinstance(keys, str) else keys
        for key in spellings:
            value: object = self.values
            for part in key.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                return key, value
        return next(iter(spellings), ""), None


def same(a: object, b: object) -> bool:
    """Equality, whichever kinds of sequence hold the values."""

    def plain(value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray) else list(value) if isinstance(value, tuple) else value

    return a is b or (plain(a) == plain(b)) is True


def as_object(value: object, name: str) -> Json:
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "to_dict"):
        return value.to_dict()
    raise ValueError(f"{name} must be a JSON object, got {shown(value)}")


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, got {shown(value)}")
    if len(value) > limits.MAX_NAME:
        raise ValueError(f"{name} must have at most {limits.MAX_NAME} characters, got {shown(value)}")
    return value


def count(value: object, name: str) -> int:
    return static_integer(value, name, minimum=1)


def width(value: object, name: str) -> int:
    return static_integer(value, name, minimum=1, maximum=limits.MAX_WIDTH)


def layer_count(value: object, name: str) -> int:
    return static_integer(value, name, maximum=limits.MAX_LAYERS)


def layer_list(values: object, name: str, *, item: Callable[..., T]) -> tuple[T, ...]:
    if isinstance(values, list | tuple):
        layer_count(len(values), f"the length of {name}")
    return static_tuple(values, name, item=item)
