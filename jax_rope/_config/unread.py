"""Refuses a config whose keys may change the result and were not read.

`Config` records what is read, so nothing here knows any family's keys. A key is suspect if its name speaks of the rope
or of the attention step, or if it lies in a rope's block. It passes if it was read, if an override replaces what it is
about, if it only repeats what is done anyway, or if the caller has named it in `ignore`.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_rope._base import limits
from jax_rope._base.checks import shown
from jax_rope._config.family import ORIGINAL_LENGTH, LayerConfig, Step
from jax_rope._config.identify import Identified, why_unlisted
from jax_rope._config.keys import Json, hashable
from jax_rope._config.schedules import reader_of, unscaled
from jax_rope._specs.norms import LayerNorm
from jax_rope._specs.rope import Rope
from jax_rope.scaling import LongRope, YaRN

_POSITION = "pos(ition|itional)?"
_ENCODING = (
    rf"{_POSITION}_(emb|embed|embedding|enc|encoding)s?_type|^(use_)?{_POSITION}_(emb(ed|edding)?|enc(oding)?)s?$"
)
_ON_OR_OFF = rf"^((use|apply|enable|with|add|do|has)_)?(rope|rotary)(_{_POSITION}s?)?(_emb(ed|edding)?s?)?(_enabled?)?$"
_ABOUT_ROPE = (
    r"rope(?!r)|rotary|rotate_half|neox_style|theta|ntk|yarn|alibi|xpos|mscale|nope(?!_head_dim)|(?<![a-z])axes"
    rf"|base_freq|freq_base|inv_freq|wavelength|{_ENCODING}|compress_pos|{_POSITION}_(interp|scal)|beta_(fast|slow)"
    r"|(short|long|freq|attn|attention|extrapolation)_factor|^(base|interleaved|scale_base|scaling_factor)$"
)
_HEAD_WIDTH = r"^((attention|attn|qk|swa|global|local)_)?head_(dim|size)$|^(d|dim)_(head|kv)$"
_LAYER_ORDER = r"^sliding_window_pattern$|att(entio)?n_(every|interval)|^hybrid_layer_|^layers_block_type$"
# Other parts of a model, and choices of a kernel or of its precision.
_UNRELATED = re.compile(
    r"(?<![a-z])(vision|visual|audio|indexer|fused?(?![a-z])|fusion|flash|fp32|dtype|precision)"
    r"|^(index|vit|mm|mamba|cross)_|^(quantization|auto_map)"
)
_HOLDS_LAYER_KEYS = re.compile(r"att(entio)?n|^(per_layer|text|llm|language)_config$|^\d+$")
_MOST_SHOWN = 8


class Key(NamedTuple):
    path: str
    name: str
    value: Hashable
    written: object  # the value as the config has it
    in_block: bool = False  # whether it lies in rope_parameters or the like
    mend: str = ""  # how the caller can follow it, if at all

    def was_read(self, found: Identified) -> bool:
        return (self.name, self.value) in found.config.was_read

    def named_by(self, names: set[str]) -> set[str]:
        return names & {self.path, self.name, *self.path.split(".")}


# Each of these returns None if a key says what a layer's rope does anyway, and otherwise the arguments that follow it.


def _on_or_off(key: Key, layer: LayerConfig, rope: Rope) -> str | None:
    return None if key.value is True or re.match("rope|rotary", str(key.value).lower()) else ""


def _pairing(key: Key, layer: LayerConfig, rope: Rope) -> str | None:
    if key.value not in (True, False):
        return "pairing=..."
    pairing = "half" if key.value == bool(re.search("neox|half|hf", key.name)) else "interleaved"
    return None if pairing == rope.pairing else f'pairing="{pairing}"'


def _axes(key: Key, layer: LayerConfig, rope: Rope) -> str | None:
    if key.name == "interleaved" and not rope.axes:
        return _pairing(key, layer, rope)
    done = tuple(rope.axes or ())[:3] == (0, 1, 2) if "interleave" in key.name else rope.axes is not None
    return None if key.value == done else "axes=..., and frequencies=... if they restart on each axis"


def _axis_widths(key: Key, layer: LayerConfig, rope: Rope) -> str | None:
    return f"dim=, axes= and frequencies= as in Rope.axial({shown(key.value)}, theta={rope.theta})"


def _theta(key: Key, layer: LayerConfig, rope: Rope) -> str | None:
    is_theta = isinstance(key.value, int | float) and re.search("(theta|base|freq|wavelength)$", key.name.lower())
    # Layers with a theta of their own, as Gemma 3's local ones have, often differ in their schedule too.
    schedule = ", scaling=..." if rope.scaling and re.search("local|global|swa|sliding|compress", key.name) else ""
    return None if key.value == rope.theta else f"theta={shown(key.value) if is_theta else '...'}{schedule}"


def _rotary_width(key: Key, layer: LayerConfig, rope: Rope) -> str | None:
    dim = key.value
    if isinstance(dim, int | float) and 0 < dim <= 1:
        dim = (int(layer.head_dim() * dim) + 1) // 2 * 2
    return None if dim == rope.dim else f"dim={shown(dim) if isinstance(dim, int) and dim % 2 == 0 else '...'}"


def _head_width(key: Key, layer: LayerConfig, rope: Rope) -> str | None:
    return None if key.value == layer.head_dim() else f"dim={shown(key.value) if rope.span is None else '...'}"


def _schedule(key: Key, layer: LayerConfig, rope: Rope) -> str | None:
    schedule, name, value = rope.scaling, key.name, key.value
    if name in ("type", "rope_type"):
        repeats = reader_of(layer, str(value)) in (unscaled, reader_of(layer, layer.rope_type()))
    elif name == ORIGINAL_LENGTH:
        repeats = value == getattr(schedule, "original_length", value)
    elif name == "finetuned":  # Early YaRN files note whether the model was fine-tuned with it.
        repeats = True
    elif value is False:  # It switches off either part of this schedule, or another that is not there anyway.
        repeats = schedule is None or not (key.in_block or re.search("rope|rotary|yarn", name))
    elif schedule is None or re.search("(attn|attention|extrapolation)_factor", name):
        replaces_scale = name == "attention_factor" and isinstance(schedule, YaRN | LongRope)
        repeats = value == 1 and value is not True and not replaces_scale
    else:
        repeats = bool(re.search("(^|scal(e|ing)_|rope_)factor", name)) and value == getattr(schedule, "factor", None)
    return None if repeats else "scaling=..."


class Topic(NamedTuple):
    """What a key is about."""

    names: str  # a regular expression
    overrides: tuple[str, ...] = ()  # Any of these settles it. Names that share a string are needed together.
    mend: Callable[[Key, LayerConfig, Rope], str | None] = lambda key, layer, rope: ""
    false_matters: bool = False  # Otherwise false only switches off something that is not done anyway.

    def is_settled(self, key: Key, overrides: Json) -> bool:
        overridden = any(overrides.keys() >= set(names.split()) for names in self.overrides)
        return overridden or (key.value is False and not self.false_matters)


_THETA = Topic("theta|wavelength|(?<!scale_)base", ("theta", "frequencies"), _theta)
_SCHEDULE = Topic("scal|ntk|yarn|factor|^rope_type$", ("scaling", "frequencies"), _schedule, false_matters=True)
# The first that matches a name applies.
_TOPICS = (
    Topic(f"{_ON_OR_OFF}|{_ENCODING}", (), _on_or_off, false_matters=True),
    Topic(_HEAD_WIDTH, ("dim",), _head_width),
    Topic(_LAYER_ORDER),
    Topic("^interleaved$", ("axes", "pairing"), _axes, false_matters=True),
    Topic("mrope|axes|section|[23]d", ("axes",), _axes, false_matters=True),
    Topic("interleave|traditional|neox|rotate_half|hf_rope", ("pairing",), _pairing, false_matters=True),
    Topic("ratio", ("theta", *_SCHEDULE.overrides), lambda key, *_: None if key.value == 1 else "theta= or scaling="),
    _THETA,
    Topic("(?<!mscale_all_)dim|pct|percent|fraction|partial|rotary_emb$", ("dim",), _rotary_width),
    _SCHEDULE,
)


def _topic(key: Key) -> Topic:
    if "dim" in key.name and isinstance(key.written, list | tuple):
        return Topic("", ("axes frequencies",), _axis_widths)
    matches = (topic for topic in _TOPICS if re.search(topic.names, key.name.lower()))
    return next(matches, _SCHEDULE if key.in_block else Topic(""))


def _norm_names(step: Step) -> Collection[object]:
    if step.norm is None:
        return False, "", "none"
    kind = ("layer_norm", "layernorm") if isinstance(step.norm, LayerNorm) else ("rms", "rms_norm", "rmsnorm")
    return True, *kind, "per_head" if step.norm.over == "head" else "per_layer"


_QK_NORM = "(qk|q|k|query_key|query|key)_?(layer|rms|l2)?_?norm(alization)?s?"
# Keys about the attention step, with the values that say what a step does anyway. None allows any.
_STEP_TOPICS: dict[str, Callable[[Step], Collection[object] | None]] = {
    "norm_before_rope": lambda step: [not step.norm.after_rope] if step.norm else None,
    "norm_after_rope": lambda step: [step.norm.after_rope] if step.norm else None,
    f"{_QK_NORM}_eps(ilon)?$": lambda step: [step.norm.eps] if step.norm else None,
    "gemma_norm$|unit_offset$": lambda step: [step.norm.weight_offset] if step.norm else None,
    f"(^|_){_QK_NORM}(_type)?$|(^|_)norm(alize)?_qk$": _norm_names,
    "(^|_)(v|value)_norm$": lambda step: [step.norms_v],
    "att(entio)?n_output_gate$|^use_q_gate$": lambda step: [step.gate],
    "^n(um)?_((kv|key_value)_heads|(query|attention)_groups|head_kv)$": lambda step: [step.num_kv_heads],
    "^multi_query(_attention)?$": lambda step: [False, step.num_kv_heads == 1],
    "^(query|key|value)_multiplier$|^attention_value_scale$": lambda step: [1],
    "clip_qkv|qkv_clip|^use_cla$|kv_shared_layers|temperature_tuning|llama_4_scaling|(^|_)logn": lambda step: [False],
}
_ABOUT_STEP = re.compile("|".join(_STEP_TOPICS))


Ropes = Iterable[tuple[LayerConfig, Rope]]


def require_read(
    found: Identified, overrides: Json, ignore: set[str], layer: LayerConfig, ropes: Ropes | None, step: Step | None
) -> None:
    """`layer` is one that was asked for, and `step` its step, if that counts. `ropes` is None if RoPE is off."""

    def is_suspect(key: Key) -> bool:
        harmless = found.family.harmless.get(key.name)
        return not (key.was_read(found) or harmless is ... or hashable(harmless) == key.value or key.named_by(ignore))

    rope_keys = [] if ropes is None else list(_rope_keys(found))
    step_keys = list(_step_keys(found, layer)) if step else []
    suspects = [key for key in rope_keys if is_suspect(key) and not _topic(key).is_settled(key, overrides)]
    missing = [] if found.listed else _missing(layer, overrides, any(_topic(key) is _THETA for key in suspects))
    unread = _unexplained(found, suspects, ropes) if ropes and suspects else suspects
    unread += [key for key in step_keys if step and is_suspect(key) and not _repeats(key, step)]
    if missing:
        needed = f"{why_unlisted(found)}. If the model uses RoPE, look up in its code {'; '.join(missing)}"
        raise ValueError(f"{needed}. {_listing(unread)}" if unread else needed)
    if unread:
        raise ValueError(_listing(unread))

    keys = rope_keys + step_keys
    useful = {name for key in keys if not key.was_read(found) for name in key.named_by(ignore)}
    if followed := {name for key in keys for name in key.named_by(ignore)} - useful:
        raise ValueError(
            f"ignore= names {shown(min(followed))}, which this model's code does read. Leave it out of ignore=; to "
            "change the rope, pass an argument of Rope such as scaling=None"
        )


def _unexplained(found: Identified, keys: list[Key], ropes: Ropes) -> list[Key]:
    """The keys that no layer reads or agrees with. Each rope is built, and so reads its keys, only if some remain."""
    remaining = [(key, _topic(key)) for key in keys]
    for layer, rope in ropes:
        mends = [(key, topic, _mend(key, topic, layer, rope)) for key, topic in remaining if not key.was_read(found)]
        remaining = [(key._replace(mend=key.mend or mend), topic) for key, topic, mend in mends if mend is not None]
        if not remaining:
            break
    return [key for key, _ in remaining if not key.was_read(found)]


def _mend(key: Key, topic: Topic, layer: LayerConfig, rope: Rope) -> str | None:
    with contextlib.suppress(ValueError):  # The config may lack the sizes that it takes to tell.
        return topic.mend(key, layer, rope)
    return "dim=..."


def _repeats(key: Key, step: Step) -> bool:
    values = next(agreeing for names, agreeing in _STEP_TOPICS.items() if re.search(names, key.name))(step)
    return values is None or key.value in values


def _missing(layer: LayerConfig, overrides: Json, has_other_theta: bool) -> list[str]:
    """A family that is not listed has no defaults, so the caller states what its config does not."""
    config, missing = layer.config, []
    if "pairing" not in overrides:
        missing.append('how its attention pairs channels, and pass pairing="half" or pairing="interleaved"')
    has_theta = "rope_theta" in layer.parameters or layer.family.spellings("rope_theta") in config or has_other_theta
    if layer.has_rope and not (has_theta or overrides.keys() & {"theta", "frequencies"}):
        missing.append("its theta, since the config has no rope_theta, and pass theta=")
    if ("_class_name" in config or ("patch_size" in config and "vocab_size" not in config)) and "axes" not in overrides:
        missing.append(
            "its position axes, and pass axes=None for one. For a grid, build Rope.axial(widths, theta=..., "
            "pairing=...) and use that, or pass its axes= and frequencies="
        )
    return missing


def _rope_keys(found: Identified) -> Iterator[Key]:
    family, names = found.family, [_ABOUT_ROPE]
    width_keys = family.spellings("head_dim")
    if not (found.listed or family.latent) or (family.step and width_keys and width_keys not in found.config):
        names.append(_HEAD_WIDTH)  # Its head width is a guess.
    if family.pattern and family.spellings("layer_types") not in found.config:
        names.append(_LAYER_ORDER)  # So is the order of its layers.
    suspect = re.compile("|".join(names))

    def within(values: Json, path: str, in_block: bool) -> Iterator[Key]:
        for key, value in values.items():
            name = str(key)[: limits.MAX_NAME]
            about_rope, inner = in_block or bool(suspect.search(name.lower())), f"{path}{name}."
            if value is None or _UNRELATED.search(name) or _ABOUT_STEP.search(name) or inner in found.parts:
                continue
            if isinstance(value, Mapping) and path.count(".") < 2 * limits.MAX_NESTING:
                # A listed family's other objects are known to describe other parts of the model.
                if about_rope or not found.listed or _HOLDS_LAYER_KEYS.search(name):
                    yield from within(value, inner, about_rope)
            elif about_rope and hashable(value) != ():
                yield Key(path + name, name, hashable(value), value, in_block)

    for path, part in found.parts.items():
        yield from within(part, path, False)


def _step_keys(found: Identified, layer: LayerConfig) -> Iterator[Key]:
    *outer, _ = found.parts.values()
    for part in (*outer, layer.config.values, layer.config.block("attn_config").values, layer.parameters.values):
        for key, value in part.items():
            name = str(key)[: limits.MAX_NAME]
            if value is not None and _ABOUT_STEP.search(name) and not (_UNRELATED.search(name) or "linear" in name):
                yield Key(name, name, hashable(value), value, mend="ignore= too, and change the options by hand")


def _listing(keys: Sequence[Key]) -> str:
    first, more = keys[:_MOST_SHOWN], len(keys) - _MOST_SHOWN
    entries = (
        f"{key.path[-80:]}={shown(key.written)}" + (f" (to follow it, pass {key.mend})" if key.mend else "")
        for key in first
    )
    return (
        f"These keys of the config may change the result, and are not read: {', '.join(entries)}"
        f"{f' and {more} more' if more > 0 else ''}. Look up what the model's code does with them, and in which "
        f"layers. If nothing, pass ignore={list(dict.fromkeys(key.name for key in first))}"
    )
