"""From a layer's rope_parameters to a schedule: one reader for each rope_type."""

import dataclasses
from collections.abc import Callable

from jax_rope import scaling
from jax_rope._base.checks import static_bit, static_number, static_positive, static_tuple
from jax_rope._config._keys import same
from jax_rope._config._settings import Settings


def _stretch(settings: Settings) -> float:
    return settings.read("factor", static_positive, None) or settings.max_length() / settings.original_length()


def _linear(settings: Settings) -> scaling.Schedule:
    return scaling.Linear(settings.require("factor", static_number))


def _dynamic(settings: Settings) -> scaling.Schedule:
    return scaling.Dynamic(settings.require("factor", static_number), settings.max_length())


def _dynamic_from_original(settings: Settings) -> scaling.Schedule:
    return scaling.Dynamic(settings.require("factor", static_number), settings.original_length())


def _dynamic_or_alpha(settings: Settings) -> scaling.Schedule:
    alpha = settings.read("alpha", static_number, None)
    return scaling.NTK(alpha) if alpha else _dynamic(settings)


def _llama3(settings: Settings) -> scaling.Schedule:
    keys = ("factor", "low_freq_factor", "high_freq_factor")
    factor, low, high = (settings.require(key, static_number) for key in keys)
    return scaling.Llama3(factor, low, high, settings.original_length())


def _is_off(weight: object) -> bool:
    return weight is None or same(weight, 0)


def _yarn(settings: Settings, attention_factor: float | None = None) -> scaling.Schedule:
    # A null factor asks for it to be derived, whereas a missing one is a mistake.
    derived = settings.parameters is not None and settings.parameters.is_null("factor")
    # One of DeepSeek's two weights does nothing without the other, though it does in some code: it stays unread.
    mscale, all_dim = (settings.peek(key) for key in ("mscale", "mscale_all_dim"))
    lone_mscale = _is_off(all_dim) and not (_is_off(mscale) or same(mscale, 1))
    lone_all_dim = _is_off(mscale) and not (_is_off(all_dim) or settings.family.scales_softmax)
    schedule = scaling.YaRN(
        _stretch(settings) if derived else settings.require("factor", static_number),
        settings.original_length(),
        beta_fast=settings.read("beta_fast", static_number, None) or scaling.YaRN.beta_fast,
        beta_slow=settings.read("beta_slow", static_number, None) or scaling.YaRN.beta_slow,
        truncate=settings.read("truncate", static_bit, True),
        attention_factor=settings.read("attention_factor", static_number, attention_factor),
        mscale=None if lone_mscale else settings.read("mscale", static_number, None),
        mscale_all_dim=None if lone_all_dim else settings.read("mscale_all_dim", static_number, None),
    )
    if schedule.attention_factor is None:  # vLLM's two keys act on the computed scale.
        if not settings.read("apply_yarn_scaling", static_bit, True):
            schedule = dataclasses.replace(schedule, attention_factor=1.0, mscale=None, mscale_all_dim=None)
        if (multiplier := settings.read("attn_factor", static_positive, 1.0)) != 1:
            schedule = dataclasses.replace(schedule, attention_factor=schedule._attention_factor() * multiplier)
    if schedule.mscale_all_dim and not settings.family.scales_softmax:
        return dataclasses.replace(
            schedule, attention_factor=schedule._attention_factor(), mscale=None, mscale_all_dim=None
        )
    return schedule


def _unit_yarn(settings: Settings) -> scaling.Schedule:
    return _yarn(settings, attention_factor=1.0)


def _longrope(settings: Settings, attention_factor: float | None = None) -> scaling.Schedule:
    if settings.states("short_mscale", "long_mscale"):
        attention_factor = _one_mscale(settings)
    elif attention_factor is None:
        attention_factor = settings.read("attention_factor", static_number, None)
    stretch = _stretch(settings) if attention_factor is None or settings.states("factor") else 1.0
    return scaling.LongRope(
        settings.require("short_factor", static_tuple, item=static_number),
        settings.require("long_factor", static_tuple, item=static_number),
        settings.original_length(),
        factor=stretch if attention_factor is None else 1.0,
        attention_factor=attention_factor,
    )


def _one_mscale(settings: Settings) -> float:
    short, long = (settings.require(key, static_number) for key in ("short_mscale", "long_mscale"))
    if short != long:
        raise ValueError(
            f"the config's short_mscale ({short}) and long_mscale ({long}) differ, and a Rope has one scale; "
            "pass scaling=LongRope(...) here, and the scale for each call as scale="
        )
    return short


def _longrope_with_mscale(settings: Settings) -> scaling.Schedule:
    return _longrope(settings, _one_mscale(settings))


def _longrope_with_yarn_scale(settings: Settings) -> scaling.Schedule:
    return _longrope(settings, scaling.YaRN(_stretch(settings), settings.original_length())._attention_factor())


def _proportional(settings: Settings) -> scaling.Schedule:
    return scaling.Proportional(
        settings.read("partial_rotary_factor", static_number, 1.0), factor=settings.read("factor", static_number, 1.0)
    )


_STANDARD: dict[str, Callable[[Settings], scaling.Schedule | None]] = {
    "default": lambda settings: None,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
# A family's rope_types and own_scaling lead here.
_VARIANTS = {
    "dynamic_from_original": _dynamic_from_original,
    "dynamic_or_alpha": _dynamic_or_alpha,
    "longrope_with_mscale": _longrope_with_mscale,
    "longrope_with_yarn_scale": _longrope_with_yarn_scale,
    "unit_yarn": _unit_yarn,
}


def reader_name(settings: Settings, rope_type: str | None = None) -> str:
    """What the layer's rope_type, or this one, means in its family."""
    name = rope_type or settings.rope_type()
    return {"mrope": "default", **settings.family.rope_types}.get(name, name)


def read_schedule(settings: Settings) -> scaling.Schedule | None:
    name = reader_name(settings)
    reader = {**_STANDARD, **_VARIANTS}.get(name)
    if reader is None:
        raise ValueError(
            f"rope_type {name!r} is not known; the known ones are {', '.join(_STANDARD)}. To state the "
            "schedule yourself, pass scaling= (or scaling=None with frequencies=)"
        )
    if settings.states("factor", "long_factor") and not settings.states("rope_type", "type"):
        raise ValueError("the config's rope_parameters (or rope_scaling) has a factor but no 'rope_type'; add it")
    schedule = reader(settings)
    plain = schedule is None or isinstance(schedule, scaling.YaRN)
    if settings.family.scales_softmax and not plain and settings.read("mscale_all_dim", static_number, 0):
        raise ValueError(f"mscale_all_dim is supported with rope_type 'yarn', not {name!r}; pass scaling=")
    return schedule
