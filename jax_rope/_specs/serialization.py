"""Lets `jax.export` store a function that takes or returns a norm, `Tables`, a `QueryScale` or a `Rope`.

An artifact holds each one's static fields by name, as JSON. Fields added later then take their defaults.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence

import jax

from jax_rope import scaling
from jax_rope._specs.norms import AnyNorm, LayerNorm, RMSNorm
from jax_rope._specs.query_scale import QueryScale
from jax_rope._specs.rope import Rope
from jax_rope._specs.tables import Tables

_VERSION = 1


def _register(cls: type[AnyNorm | Tables | QueryScale | Rope], leaves: Sequence[str]) -> None:
    names = [field.name for field in dataclasses.fields(cls) if field.name not in leaves]

    def serialize(static: Rope | Sequence[object]) -> bytes:
        fields = static._fields() if isinstance(static, Rope) else dict(zip(names, static, strict=True))
        stored = {"version": _VERSION, "leaves": leaves, "fields": fields}
        return json.dumps(stored, default=_stored_schedule).encode()

    def rebuild(aux_data: bytes, children: Sequence[object]) -> object:
        stored = json.loads(aux_data, object_hook=_restored_schedule)
        if stored["version"] > _VERSION or not set(stored["fields"]) <= set(names):
            raise ValueError(f"This artifact's {cls.__name__} was stored by a later release. Upgrade jax_rope.")
        return cls(**dict(zip(stored["leaves"], children, strict=True)), **stored["fields"])  # type: ignore[arg-type]

    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jax_rope.{cls.__name__}",
        serialize_auxdata=serialize,
        deserialize_auxdata=bytes,
        from_children=rebuild,
    )


def _stored_schedule(schedule: scaling.Schedule) -> dict[str, object]:
    return {"schedule": type(schedule).__name__, **schedule._fields()}


def _restored_schedule(stored: dict[str, object]) -> Mapping[str, object] | scaling.Schedule:
    name = stored.pop("schedule", None)
    if name is None:
        return stored
    if name not in scaling.__all__:
        raise ValueError(f"This artifact's Rope has a schedule {name!r} that this release lacks. Upgrade jax_rope.")
    return getattr(scaling, str(name))(**stored)


_register(RMSNorm, ["weight"])
_register(LayerNorm, ["weight", "bias"])
_register(Tables, ["cos", "sin"])
_register(QueryScale, ["positions"])
_register(Rope, [])
