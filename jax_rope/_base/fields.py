"""What `Rope` and the schedules share: checked plain-Python fields, a repr and a pickle format."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar

PICKLE_VERSION = 1


class Record:
    """Base of frozen dataclasses whose repr is a constructor call and whose pickle is their named fields."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def _normalise(self, name: str, convert: Callable[..., object], **bounds: object) -> None:
        value = convert(getattr(self, name), f"{type(self).__name__}: {name}", **bounds)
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
