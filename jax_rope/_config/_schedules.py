"""From a layer's rope_parameters to a schedule: one reader for each rope_type."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_rope import scaling
from jax_rope._base.checks import (
    static_bit,
    static_integer,
    static_number,
    static_positive,
    static_tuple,
)
from jax_rope._config._family import Family
from jax_rope._config._source import REQUIRED, Config, find, read, text


@dataclasses.dataclass(frozen=True)
class _Settings:
    config: Config
    family: Family
    parameters: Config

    def get(self, key: str, convert: Callable[..., Any] = static_number, default: Any = REQUIRED, **bounds: Any) -> Any:
        if default is REQUIRED and self.parameters.get(key) is None:
            raise ValueError(
                f"rope_type {self.parameters['rope_type']!r} needs {key!r} in the config's rope_parameters "
                "(or rope_scaling); add it, or pass scaling="
            )
        return read(self.parameters, key, convert, default, **bounds)

    def max_length(self) -> int:
        return read(self.config, self.family.spellings("max_position_embeddings"), static_integer, minimum=1)

    def original_length(self) -> int:
        length = self.get("original_max_position_embeddings", static_integer, self.family.original_length, minimum=1)
        return length or self.max_length()

    def stretch(self) -> float:
        return self.get("factor", static_positive, None) or self.max_length() / self.original_length()


def _linear(settings: _Settings) -> scaling.Schedule:
    return scaling.Linear(settings.get("factor"))


def _dynamic(settings: _Settings) -> scaling.Schedule:
    return scaling.Dynamic(settings.get("factor"), settings.max_length())


def _dynamic_or_alpha(settings: _Settings) -> scaling.Schedule:
    alpha = settings.get("alpha", default=None)
    return scaling.NTK(alpha) if alpha else _dynamic(settings)


def _llama3(settings: _Settings) -> scaling.Schedule:
    factor, low, high = map(settings.get, ("factor", "low_freq_factor", "high_freq_factor"))
    return scaling.Llama3(factor, low, high, settings.original_length())


def _yarn(settings: _Settings, attention_factor: float | None = None) -> scaling.Schedule:
    schedule = scaling.YaRN(
        settings.stretch() if "factor" in settings.parameters else settings.get("factor"),
        settings.original_length(),
        beta_fast=settings.get("beta_fast", default=None) or scaling.YaRN.beta_fast,
        beta_slow=settings.get("beta_slow", default=None) or scaling.YaRN.beta_slow,
        truncate=settings.get("truncate", static_bit, True),
        attention_factor=settings.get("attention_factor", default=attention_factor),
        mscale=settings.get("mscale", default=None),
        mscale_all_dim=settings.get("mscale_all_dim", default=None),
    )
    if schedule.mscale_all_dim and not settings.family.scales_softmax:
        return dataclasses.replace(
            schedule, attention_factor=schedule._attention_factor(), mscale=None, mscale_all_dim=None
        )
    return schedule


def _unit_yarn(settings: _Settings) -> scaling.Schedule:
    return _yarn(settings, attention_factor=1.0)


def _longrope(settings: _Settings, attention_factor: float | None = None) -> scaling.Schedule:
    if attention_factor is None:
        attention_factor = settings.get("attention_factor", default=None)
    return scaling.LongRope(
        settings.get("short_factor", static_tuple, item=static_number),
        settings.get("long_factor", static_tuple, item=static_number),
        settings.original_length(),
        factor=settings.stretch() if attention_factor is None else 1.0,
        attention_factor=attention_factor,
    )


def _longrope_with_mscale(settings: _Settings) -> scaling.Schedule:
    short, long = settings.get("short_mscale"), settings.get("long_mscale")
    if short != long:
        raise ValueError(
            f"the config's short_mscale ({short}) and long_mscale ({long}) differ, and a Rope has one scale; "
            "pass scaling=LongRope(...) here, and the scale for each call as scale="
        )
    return _longrope(settings, attention_factor=short)


def _proportional(settings: _Settings) -> scaling.Schedule:
    return scaling.Proportional(
        settings.get("partial_rotary_factor", default=1.0), factor=settings.get("factor", default=1.0)
    )


_STANDARD: dict[str, Callable[[_Settings], scaling.Schedule | None]] = {
    "default": lambda settings: None,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
# A family's rope_types lead here.
_VARIANTS = {
    "dynamic_or_alpha": _dynamic_or_alpha,
    "longrope_with_mscale": _longrope_with_mscale,
    "unit_yarn": _unit_yarn,
}


def rope_type(family: Family, parameters: Config) -> str:
    name = read(parameters, "rope_type", text, "default")
    return {"mrope": "default", **family.rope_types}.get(name, name)


def read_schedule(config: Config, family: Family, parameters: Config) -> scaling.Schedule | None:
    name = rope_type(family, parameters)
    reader = {**_STANDARD, **_VARIANTS}.get(name)
    if reader is None:
        raise ValueError(
            f"rope_type {name!r} is not known; the known ones are {', '.join(_STANDARD)}. To state the "
            "schedule yourself, pass scaling= (or scaling=None with frequencies=)"
        )
    if "rope_type" not in parameters and find(parameters, "factor", "long_factor")[1] is not None:
        raise ValueError("the config's rope_parameters (or rope_scaling) has a factor but no 'rope_type'; add it")
    schedule = reader(_Settings(config, family, parameters))
    if (
        family.scales_softmax
        and schedule
        and not isinstance(schedule, scaling.YaRN)
        and parameters.get("mscale_all_dim")
    ):
        raise ValueError(f"mscale_all_dim is supported with rope_type 'yarn', not {name!r}; pass scaling=")
    return schedule
