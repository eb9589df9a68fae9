"""Keys that may bear on the rotation and were not read.

The reading logs itself (`ReadLog`), so nothing here knows what a family reads. A key is a candidate if it lies in a
rope's block or its name speaks of RoPE, or of something else that the reading had to assume. It is cleared if it was
read, if an override replaces what it is about, or if it only repeats what the rope does anyway.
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
from jax_rope.scaling import LongRope, YaRN

_POSITION = "pos(ition|itional)?"
_ENCODING = (
    rf"{_POSITION}_(emb|embed|embedding|enc|encoding)s?_type|^(use_)?{_POSITION}_(emb(ed|edding)?|enc(oding)?)s?$"
)
_ABOUT_ROPE = (
    r"rope(?!r)|rotary|rotate_half|neox_style|theta|ntk|yarn|alibi|xpos|logn|mscale|nope(?!_head_dim)|(?<![a-z])axes"
    rf"|base_freq|freq_base|inv_freq|wavelength|{_ENCODING}|compress_pos|{_POSITION}_(interp|scal)|beta_(fast|slow)"
    r"|(short|long|freq|attn|attention|extrapolation)_factor|^(base|interleaved|scale_base|scaling_factor)$"
)
_HEAD_WIDTH = r"^((attention|attn|qk)_)?head_(dim|size)$|^(d|dim)_(head|kv)$"
_LAYER_ORDER = r"^sliding_window_pattern$|att(entio)?n_(every|interval)|^hybrid_layer_|^layers_block_type$"
_ABOUT_ANOTHER_PART = re.compile(r"(?<![a-z])(vision|visual|audio|indexer)|^(index|vit|mm)_|^(quantization|auto_map)")
_HOLDS_LAYER_KEYS = re.compile(r"att(entio)?n|^(per_layer|text|llm|language)_config$|^\d+$")
_MOST_SHOWN = 8


class Key(NamedTuple):
    path: str
    name: str
    value: object
    in_block: bool  # whether it lies in rope_parameters or the like


def _same_pairing(key: Key, settings: Settings, fields: Fields) -> bool:
    return same(key.value, (fields["pairing"] == "half") == bool(re.search("neox|half", key.name)))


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


def _same_head(key: Key, settings: Settings, fields: Fields) -> bool:
    return same(key.value, settings.head_dim())


def _same_schedule(key: Key, settings: Settings, fields: Fields) -> bool:
    schedule, value = fields["scaling"], key.value
    if key.name in ("type", "rope_type"):
        return isinstance(value, str) and reader_name(settings, value) in ("default", reader_name(settings))
    if key.name == ORIGINAL_LENGTH:
        return same(value, getattr(schedule, "original_length", value))
    if key.name == "finetuned":  # Early YaRN files note whether the model was fine-tuned with it.
        return True
    if value is False:  # It switches off either part of this schedule, or another that is not there anyway.
        return schedule is None or not (key.in_block or re.search("rope|rotary|yarn", key.name))
    if schedule is None or re.search("(attn|attention|extrapolation)_factor", key.name):
        replaces_scale = key.name == "attention_factor" and isinstance(schedule, YaRN | LongRope)
        return same(value, 1) and value is not True and not replaces_scale
    return bool(re.search("(^|scal(e|ing)_|rope_)factor", key.name)) and same(value, getattr(schedule, "factor", None))


def _says_rope_is_on(key: Key, settings: Settings, fields: Fields) -> bool:
    return key.value is True or (isinstance(key.value, str) and bool(re.match("rope|rotary", key.value.lower())))


class Topic(NamedTuple):
    names: str  # a regular expression
    overrides: tuple[str, ...]  # Any of these settles it. Names that share a string are needed together.
    repeats: Callable[[Key, Settings, Fields], bool]  # whether a key says what a layer's rope does
    false_is_news: bool = False  # Otherwise false only switches off something that is not done anyway.


_SWITCH = rf"^((use|apply|enable|with|add|do|has)_)?(rope|rotary)(_{_POSITION}s?)?(_emb(ed|edding)?s?)?(_enabled?)?$"
_SCHEDULE = Topic("scal|ntk|yarn|factor|^rope_type$", ("scaling", "frequencies"), _same_schedule, false_is_news=True)
_UNKNOWN = Topic("", (), lambda key, settings, fields: False)
# A width for each axis also restarts the frequencies on each.
_AXIAL = _UNKNOWN._replace(overrides=("axes frequencies",))
# The first that matches a name applies.
_TOPICS = (
    Topic(f"{_SWITCH}|{_ENCODING}", (), _says_rope_is_on, false_is_news=True),
    Topic(_HEAD_WIDTH, ("dim",), _same_head),
    _UNKNOWN._replace(names=_LAYER_ORDER),
    Topic("mrope|axes|section|[23]d|^interleaved$", ("axes",), _same_axes, false_is_news=True),
    Topic("interleave|traditional|neox|rotate_half", ("pairing",), _same_pairing, false_is_news=True),
    Topic("ratio", ("theta", "scaling", "frequencies"), lambda key, settings, fields: same(key.value, 1)),
    Topic("theta|wavelength|(?<!scale_)base", ("theta", "frequencies"), _same_theta),
    Topic("(?<!mscale_all_)dim|pct|percent|fraction|partial|rotary_emb$", ("dim",), _same_width),
    _SCHEDULE,
)


def _topic(key: Key) -> Topic:
    if "dim" in key.name and isinstance(key.value, list | tuple):
        return _AXIAL
    matches = (topic for topic in _TOPICS if re.search(topic.names, key.name.lower()))
    return next(matches, _SCHEDULE if key.in_block else _UNKNOWN)


def _names_that_count(model: Model) -> re.Pattern[str]:
    family, names = model.family, [_ABOUT_ROPE]
    if not (model.listed or family.latent):  # Its head width is a guess.
        names.append(_HEAD_WIDTH)
    if family.pattern and family.spellings("layer_types") not in model.config:  # So is the order of its layers.
        names.append(_LAYER_ORDER)
    return re.compile("|".join(names))


def _candidates(model: Model) -> Iterator[Key]:
    counts = _names_that_count(model)

    def within(values: Json, path: str, in_block: bool) -> Iterator[Key]:
        for key, value in values.items():
            name = str(key)[: limits.MAX_NAME]
            about_rope, inner = in_block or bool(counts.search(name.lower())), f"{path}{name}."
            if value is None or same(value, []) or _ABOUT_ANOTHER_PART.search(name) or inner in model.parts:
                continue
            if isinstance(value, Mapping) and path.count(".") < 2 * limits.MAX_NESTING:
                # A listed family's other objects are known to describe other parts of the model.
                if about_rope or not model.listed or _HOLDS_LAYER_KEYS.search(name):
                    yield from within(value, inner, about_rope)
            elif about_rope:
                yield Key(path + name, name, value, in_block)

    for path, part in model.parts.items():
        yield from within(part, path, False)


def unread_keys(model: Model, overrides: Json, layers: Iterable[tuple[Settings, Fields]]) -> list[Key]:
    """`layers` builds each layer in turn, which may read more keys. It is run only as far as needed."""

    def pending(key: Key) -> bool:
        topic, inert = _topic(key), model.family.inert.get(key.name)
        return not (
            model.config.log.has(key.name, key.value)
            or any(overrides.keys() >= set(names.split()) for names in topic.overrides)
            or (key.value is False and not topic.false_is_news)
            or inert is ...
            or same(inert, key.value)
        )

    def repeats(key: Key, settings: Settings, fields: Fields) -> bool:
        with contextlib.suppress(ValueError):  # The config may lack the sizes that it takes to tell.
            return _topic(key).repeats(key, settings, fields)
        return False

    keys = [key for key in _candidates(model) if pending(key)]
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
        advice = f" (settled by {overrides[0].replace(' ', '= and ')}=)" if overrides else ""
        entries.append(f"{key.path[-80:]}={shown(key.value)}{advice}")
    more = len(keys) - len(entries)
    return ", ".join(entries) + (f" and {more} more" if more else "")
