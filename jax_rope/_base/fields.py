"""What `Rope` and the schedules share: checked plain-Python fields, a repr and a pickle format."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np

T = TypeVar("T")

PICKLE_VERSION = 1


class Record:
    """Base of frozen dataclasses whose repr is a constructor call and whose pickle is their named fields."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def _normalise(self, name: str, convert: Callable[..., Any], **limits: Any) -> None:
        value = convert(getattr(self, name), f"{type(self).__name__}: {name}", **limits)
        object.__setattr__(self, name, value)

    def _options(self, skip: Collection[str] = ()) -> list[str]:
        """The fields that differ from their defaults, as `name=value`."""
        return [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if field.name not in skip and getattr(self, field.name) != field.default
        ]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._options())})"

    def __getstate__(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {"version": PICKLE_VERSION, "fields": fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise ValueError(
                f"this {type(self).__name__} was pickled in format {state['version']}, and this release "
                f"reads up to {PICKLE_VERSION}; upgrade jax_rope"
            )
        # Through the constructor, so that fields added since then take their defaults.
        type(self).__init__(self, **state["fields"])


def _plain(value: Any, name: str) -> Any:
    """NumPy and JAX values as Python numbers and lists."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be a static value, but it is traced. Pass a Python number, or give learned "
            "frequencies to the op as inv_freq="
        )
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def real(value: Any, name: str, *, above: float = -math.inf, at_least: float = -math.inf) -> float:
    value = _plain(value, name)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    if value <= above:
        raise ValueError(f"{name} must be greater than {above:g}, got {value}")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least:g}, got {value}")
    return float(value)


def whole(value: Any, name: str, *, at_least: int = 0) -> int:
    number = real(value, name, at_least=at_least)
    if not number.is_integer():
        raise ValueError(f"{name} must be a whole number, got {value}")
    return int(number)


def flag(value: Any, name: str) -> bool:
    value = _plain(value, name)
    if value not in (True, False):
        raise TypeError(f"{name} must be true or false, got {value!r}")
    return bool(value)


def each(values: Any, name: str, *, item: Callable[..., T], **limits: Any) -> tuple[T, ...]:
    values = _plain(values, name)
    if not isinstance(values, list | tuple | range):
        raise TypeError(f"{name} must be a sequence of numbers, got {values!r}")
    return tuple(item(value, f"{name}[{index}]", **limits) for index, value in enumerate(values))
