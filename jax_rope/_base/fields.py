"""What the public frozen dataclasses share: checked plain-Python fields, a repr and a pickle format."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar

PICKLE_VERSION = 1
STATIC = {"static": True}  # The metadata of a field that is not a pytree leaf.

Check = Callable[[Any, str], object]
"""Takes a value and its name for errors, and returns the value as it is to be stored."""


def check_fields(instance: object, prefix: str, **checks: Check) -> None:
    """Replace each named field by what its check returns. Errors put `prefix` before the field's name."""
    for name, check in checks.items():
        object.__setattr__(instance, name, check(getattr(instance, name), prefix + name))


def optional(check: Check) -> Check:
    return lambda value, name: None if value is None else check(value, name)


class Record:
    """Base of frozen dataclasses whose repr is a constructor call and whose pickle is their named fields."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def _check_fields(self, **checks: Check) -> None:
        check_fields(self, f"{type(self).__name__}: ", **checks)

    def _fields(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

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
        return {"version": PICKLE_VERSION, "fields": self._fields()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise ValueError(
                f"this {type(self).__name__} was pickled in format {state['version']}, and this release "
                f"reads up to {PICKLE_VERSION}; upgrade jax_rope"
            )
        # Through the constructor, so that fields added since then take their defaults.
        type(self).__init__(self, **state["fields"])
