"""From a layer's rope_parameters to a schedule: one reader for each rope_type, and for each family's variant of one."""

import dataclasses
from collections.abc import Callable

from jax_rope._base.checks import static_bit, static_number, static_positive
from jax_rope._config.family import LayerConfig
from jax_rope._config.keys import hashable, list_of
from jax_rope.scaling import NTK, Dynamic, Linear, Llama3, LongRope, Proportional, Schedule, YaRN

Reader = Callable[[LayerConfig], Schedule | None]


def _stretch(layer: LayerConfig) -> float:
    factor = layer.read("factor", static_positive, None)
    return factor or layer.size("max_position_embeddings") / layer.original_length()


def unscaled(layer: LayerConfig) -> Schedule | None:
    return layer.family.own_scaling(layer.config) if layer.family.own_scaling else None


def linear(layer: LayerConfig) -> Schedule:
    return Linear(layer.require("factor", static_number))


def dynamic(layer: LayerConfig) -> Schedule:
    return Dynamic(layer.require("factor", static_number), layer.size("max_position_embeddings"))


def dynamic_or_alpha(layer: LayerConfig) -> Schedule:
    alpha = layer.read("alpha", static_number, None)
    return NTK(alpha) if alpha else dynamic(layer)


def llama3(layer: LayerConfig) -> Schedule:
    factor, low, high = (layer.require(key, static_number) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    return Llama3(factor, low, high, layer.original_length())


def yarn(layer: LayerConfig, attention_factor: float | None = None) -> Schedule:
    parameters, scales_softmax = layer.parameters, layer.family.scales_softmax
    if parameters.is_null("truncate"):
        raise ValueError("the config's truncate is null, which transformers takes for false; write true or false")
    # One of DeepSeek's two weights does nothing without the other, though it does in some code: it stays unread.
    mscale, all_dim = (hashable(parameters.peek(key)) for key in ("mscale", "mscale_all_dim"))
    lone_mscale, lone_all_dim = mscale not in (None, 0, 1) and not all_dim, all_dim and not (mscale or scales_softmax)
    schedule = YaRN(
        # A null factor asks for it to be derived, whereas a missing one is a mistake.
        _stretch(layer) if parameters.is_null("factor") else layer.require("factor", static_number),
        layer.original_length(),
        beta_fast=layer.read("beta_fast", static_number, None) or YaRN.beta_fast,
        beta_slow=layer.read("beta_slow", static_number, None) or YaRN.beta_slow,
        truncate=layer.read("truncate", static_bit, True),
        attention_factor=layer.read("attention_factor", static_number, attention_factor),
        mscale=None if lone_mscale else layer.read("mscale", static_number, None),
        mscale_all_dim=None if lone_all_dim else layer.read("mscale_all_dim", static_number, None),
    )
    if schedule.attention_factor is None:  # vLLM's two keys act on the computed scale.
        if not layer.read("apply_yarn_scaling", static_bit, True):
            schedule = dataclasses.replace(schedule, attention_factor=1.0, mscale=None, mscale_all_dim=None)
        if (multiplier := layer.read("attn_factor", static_positive, 1.0)) != 1:
            schedule = dataclasses.replace(schedule, attention_factor=schedule._attention_factor() * multiplier)
    if schedule.mscale_all_dim and not scales_softmax:
        scale = schedule._attention_factor()
        return dataclasses.replace(schedule, attention_factor=scale, mscale=None, mscale_all_dim=None)
    return schedule


def longrope(layer: LayerConfig, attention_factor: float | None = None) -> Schedule:
    if ("short_mscale", "long_mscale") in layer.parameters:
        attention_factor = _one_mscale(layer)
    elif attention_factor is None:
        attention_factor = layer.read("attention_factor", static_number, None)
    stretch = _stretch(layer) if attention_factor is None or "factor" in layer.parameters else 1.0
    short, long = (layer.require(key, list_of(static_number)) for key in ("short_factor", "long_factor"))
    factor = stretch if attention_factor is None else 1.0
    return LongRope(short, long, layer.original_length(), factor=factor, attention_factor=attention_factor)


def _one_mscale(layer: LayerConfig) -> float:
    short, long = (layer.require(key, static_number) for key in ("short_mscale", "long_mscale"))
    if short != long:
        raise ValueError(
            f"the config's short_mscale ({short}) and long_mscale ({long}) differ, and a Rope has one scale; "
            "pass scaling=LongRope(...) here, and the scale for each call as scale="
        )
    return short


def longrope_with_mscale(layer: LayerConfig) -> Schedule:
    return longrope(layer, _one_mscale(layer))


def longrope_with_yarn_scale(layer: LayerConfig) -> Schedule:
    return longrope(layer, YaRN(_stretch(layer), layer.original_length())._attention_factor())


def proportional(layer: LayerConfig) -> Schedule:
    fraction, factor = (layer.read(key, static_number, 1.0) for key in ("partial_rotary_factor", "factor"))
    return Proportional(fraction, factor=factor)


_READERS: dict[str, Reader] = {
    "default": unscaled,
    "mrope": unscaled,
    **{reader.__name__: reader for reader in (dynamic, linear, llama3, longrope, proportional, yarn)},
}


def reader_of(layer: LayerConfig, rope_type: str | None) -> Reader | None:
    """What this rope_type means in the layer's family, if anything."""
    return unscaled if rope_type is None else layer.family.rope_types.get(rope_type) or _READERS.get(rope_type)


def read_schedule(layer: LayerConfig) -> Schedule | None:
    name = layer.rope_type()
    reader = reader_of(layer, name)
    if reader is None:
        raise ValueError(
            f"rope_type {name!r} is not known; the known ones are {', '.join(_READERS)}. To state the "
            "schedule yourself, pass scaling= (or scaling=None with frequencies=)"
        )
    if name is None and ("factor", "long_factor") in layer.parameters:
        raise ValueError("the config's rope_parameters (or rope_scaling) has a factor but no 'rope_type'; add it")
    schedule = reader(layer)
    lacks_softmax_scale = layer.family.scales_softmax and not isinstance(schedule, YaRN | None)
    if lacks_softmax_scale and layer.read("mscale_all_dim", static_number, 0):
        raise ValueError(f"mscale_all_dim is supported with rope_type 'yarn', not {name!r}; pass scaling=")
    return schedule
