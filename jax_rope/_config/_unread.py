"""Keys that may bear on the rotation and were not read.

The reading logs itself (`ReadLog`), so nothing here knows what a family reads. A key is a candidate if it lies in a
rope's block or its name speaks of RoPE. It is cleared if it was read, if an override replaces what it is about, or if
it only repeats what the rope does anyway.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_rope._base import limits
from jax_rope._base.checks import shown
from jax_rope._config import _arrangements as arrangements
from jax_rope._config._family import Fields
from jax_rope._config._keys import same
from jax_rope._config._model import Model
from jax_rope._config._schedules import reader_name
from jax_rope._config._settings import ORIGINAL_LENGTH, Settings
from jax_rope._config._source import Json

_ABOUT_ROPE = re.compile(
    r"rope(?!r)|rotary|theta|ntk|yarn|alibi|xpos|logn|mscale|nope(?!_head_dim)|(?<![a-z])axes|base_freq|freq_base"
    r"|pos(ition|itional)?_(emb|embed|embedding|encoding)s?_type|compress_pos|pos(ition|itional)?_interp"
    r"|beta_(fast|slow)|(short|long|freq|attn|attention|extrapolation)_factor|^(base|interleaved|scaling_factor)$"
)
_ABOUT_ANOTHER_PART = re.compile(r"vision|visual|audio|indexer|^index_|^(vit|mm)_")
_HOLDS_LAYER_KEYS = re.compile(r"att(entio)?n|per_layer_config|^\d+$")
_MOST_SHOWN = 8


class Key(NamedTuple):
    path: str
    name: str
    value: object
    in_block: bool  # whether it lies in rope_parameters or the like


def _same_pairing(key: Key, settings: Settings, fields: Fields) -> bool:
    return same(key.value, (fields["pairing"] == "half") == ("neox" in key.name))


def _same_axes(key: Key, settings: Settings, fields: Fields) -> bool:
    if "interleave" in key.name:
        return same(key.value, settings.family.arrange is arrangements.interleaved)
    return same(key.value, fields.get("axes") is not None)


def _same_theta(key: Key, settings: Settings, fields: Fields) -> bool:
    return same(key.value, fields["theta"])


def _same_width(key: Key, settings: Settings, fields: Fields) -> bool:
    if isinstance(key.value, int | float) and 0 < key.value <= 1:
        turned = int(settings.head_dim() * key.value)
        return fields["dim"] == turned + turned % 2
    return same(key.value, fields["dim"])


def _same_schedule(key: Key, settings: Settings, fields: Fields) -> bool:
    schedule, value = fields["scaling"], key.value
    if key.name in ("type", "rope_type"):
        return isinstance(value, str) and reader_name(settings, value) in ("default", reader_name(settings))
    if key.name == ORIGINAL_LENGTH:
        return same(value, getattr(schedule, "original_length", value))
    if key.name in ("attn_factor", "extrapolation_factor") or schedule is None:
        return same(value, 1) and value is not True
    # Early YaRN files note whether the model was fine-tuned with it.
    return key.name == "finetuned" or ("factor" in key.name and same(value, getattr(schedule, "factor", None)))


def _says_rope_is_on(key: Key, settings: Settings, fields: Fields) -> bool:
    return key.value is True or (isinstance(key.value, str) and bool(re.match("rope|rotary", key.value.lower())))


class Topic(NamedTuple):
    names: str  # a regular expression
    overrides: tuple[str, ...]  # those that settle it
    repeats: Callable[[Key, Settings, Fields], bool]  # whether a key says what a layer's rope does
    false_is_news: bool = False  # Otherwise false only switches off something that is not done anyway.


_SWITCH = r"^((use|apply|enable|with)_)?(rope|rotary)(_(pos|positions?|positional))?(_emb(ed|edding)?s?)?$"
_SCHEDULE = Topic("scal|ntk|yarn|factor|^rope_type$", ("scaling", "frequencies"), _same_schedule)
_UNKNOWN = Topic("", (), lambda key, settings, fields: False)
# The first that matches a name applies.
_TOPICS = (
    Topic(f"{_SWITCH}|pos.*_type$", (), _says_rope_is_on, false_is_news=True),
    Topic("mrope|axes|section|[23]d|^interleaved$", ("axes",), _same_axes),
    Topic("interleave|traditional|neox", ("pairing",), _same_pairing, false_is_news=True),
    Topic("ratio", ("theta", "scaling", "frequencies"), lambda key, settings, fields: same(key.value, 1)),
    Topic("theta|(?<!scale_)base", ("theta", "frequencies"), _same_theta),
    Topic("dim|pct|percent|fraction|partial|rotary_emb$", ("dim",), _same_width),
    _SCHEDULE,
)


def _topic(key: Key) -> Topic:
    matches = (topic for topic in _TOPICS if re.search(topic.names, key.name.lower()))
    return next(matches, _SCHEDULE if key.in_block else _UNKNOWN)


def _candidates(values: Json, path: str, in_block: bool) -> Iterator[Key]:
    for key, value in values.items():
        name = str(key)[: limits.MAX_NAME]
        about_rope = in_block or bool(_ABOUT_ROPE.search(name.lower()))
        if value is None or same(value, []) or _ABOUT_ANOTHER_PART.search(name):
            continue
        if isinstance(value, Mapping) and path.count(".") < 2 * limits.MAX_NESTING:
            if about_rope or _HOLDS_LAYER_KEYS.search(name):
                yield from _candidates(value, f"{path}{name}.", about_rope)
        elif about_rope:
            yield Key(path + name, name, value, in_block)


def unread_keys(model: Model, overrides: Json, layers: Iterable[tuple[Settings, Fields]]) -> list[Key]:
    """`layers` builds each layer in turn, which may read more keys. It is run only as far as needed."""

    def pending(key: Key) -> bool:
        topic, inert = _topic(key), model.family.inert.get(key.name)
        return not (
            model.config.log.has(key.name, key.value)
            or overrides.keys() & topic.overrides
            or (key.value is False and not topic.false_is_news)
            or inert is ...
            or same(inert, key.value)
        )

    def repeats(key: Key, settings: Settings, fields: Fields) -> bool:
        with contextlib.suppress(ValueError):  # The config may lack the sizes that it takes to tell.
            return _topic(key).repeats(key, settings, fields)
        return False

    keys = [key for path, part in model.parts.items() for key in _candidates(part, path, False) if pending(key)]
    for settings, fields in layers if keys else ():
        keys = [key for key in keys if pending(key) and not repeats(key, settings, fields)]
        if not keys:
            break
    return [key for key in keys if pending(key)]


def listing(keys: Sequence[Key]) -> str:
    """The keys with their values, and the override that settles each."""
    entries = []
    for key in keys[:_MOST_SHOWN]:
        overrides = _topic(key).overrides
        advice = f" (settled by {overrides[0]}=)" if overrides else ""
        entries.append(f"{key.path[-80:]}={shown(key.value)}{advice}")
    more = len(keys) - len(entries)
    return ", ".join(entries) + (f" and {more} more" if more else "")
