"""Schedules that stretch a `Rope` to longer contexts.

A schedule only changes the frequencies and the scale, so it works in every op at no cost.

Example:
    ```python
    from jax_rope import Rope, scaling

    rope = Rope(128, 500_000.0, scaling=scaling.Llama3(8.0))
    ```
"""

import abc
import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope._base import limits
from jax_rope._base.checks import static_bit, static_integer, static_number, static_positive, static_tuple
from jax_rope._base.fields import Check, Record, optional

__all__ = ["NTK", "Dynamic", "Linear", "Llama3", "LongRope", "Proportional", "Schedule", "YaRN"]

_Length = float | np.ndarray | jax.Array
_length = partial(static_integer, minimum=1)


def _at_least(minimum: float) -> Check:
    return partial(static_number, minimum=minimum, maximum=limits.LARGEST_POSITIVE)


class Schedule(Record, abc.ABC):
    """The base class of the schedules, for annotations and `isinstance`."""

    _needs_seq_len: ClassVar[bool] = False
    # Whether the schedule is only defined for the frequencies theta ** (-2j / R).
    _needs_theta: ClassVar[bool] = False

    @abc.abstractmethod
    def _rescale(self, frequencies: np.ndarray, theta: float, seq_len: _Length) -> np.ndarray | jax.Array:
        """New frequencies: float64 NumPy, or float32 JAX where `seq_len` is a float32 tracer."""

    def _check(self, pairs: int, theta: float) -> None:
        """Raises if the schedule does not fit a rope of this size."""

    def _attention_factor(self) -> float:
        return 1.0

    def _softmax_scale_factor(self) -> float:
        return 1.0


def _ntk_exponents(pairs: int) -> np.ndarray:
    """Multiplying theta by alpha ** (R / (R - 2)) multiplies each frequency by alpha to these powers."""
    return -np.arange(pairs) / max(pairs - 1, 1)


@dataclasses.dataclass(frozen=True, repr=False)
class Linear(Schedule):
    """Position interpolation: every frequency is divided by `factor`.

    Args:
        factor: How many times longer the context becomes.
    """

    factor: float

    def __post_init__(self) -> None:
        self._check_fields(factor=static_positive)

    def _rescale(self, frequencies: np.ndarray, theta: float, seq_len: _Length) -> np.ndarray:
        return frequencies / self.factor


@dataclasses.dataclass(frozen=True, repr=False)
class NTK(Schedule):
    """Static NTK-aware scaling: theta becomes `theta * alpha ** (R / (R - 2))`.

    Args:
        alpha: What the lowest frequency is divided by. The highest is unchanged.
    """

    alpha: float

    _needs_theta = True

    def __post_init__(self) -> None:
        self._check_fields(alpha=static_positive)

    def _rescale(self, frequencies: np.ndarray, theta: float, seq_len: _Length) -> np.ndarray:
        return frequencies * self.alpha ** _ntk_exponents(len(frequencies))


@dataclasses.dataclass(frozen=True, repr=False)
class Dynamic(Schedule):
    """`NTK` with `alpha = 1 + factor * (seq_len / original_length - 1)` beyond the original length.

    Every call needs `seq_len`, which may be traced. Nothing is remembered between calls.

    Args:
        factor: How fast alpha grows.
        original_length: Up to this `seq_len` the frequencies are unchanged.
    """

    factor: float
    original_length: int

    _needs_seq_len = True
    _needs_theta = True

    def __post_init__(self) -> None:
        self._check_fields(factor=static_positive, original_length=_length)

    def _rescale(self, frequencies: np.ndarray, theta: float, seq_len: _Length) -> np.ndarray | jax.Array:
        xp, dtype = (jnp, np.float32) if isinstance(seq_len, jax.Array) else (np, np.float64)
        excess = xp.maximum(seq_len - self.original_length, 0)
        alpha = 1 + excess * (self.factor / self.original_length)
        return frequencies.astype(dtype) * alpha ** _ntk_exponents(len(frequencies)).astype(dtype)


@dataclasses.dataclass(frozen=True, repr=False)
class Llama3(Schedule):
    """Llama 3.1's schedule: slow pairs are divided by `factor`, fast ones kept, the rest blended.

    Args:
        factor: What the low frequencies are divided by.
        low_freq_factor: Pairs that make fewer turns than this over the original length are divided.
        high_freq_factor: Pairs that make more turns than this are kept. May equal `low_freq_factor`.
        original_length: The context length before scaling.
    """

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_length: int = 8192

    def __post_init__(self) -> None:
        self._check_fields(factor=static_positive, low_freq_factor=static_positive)
        self._check_fields(high_freq_factor=_at_least(self.low_freq_factor), original_length=_length)

    def _rescale(self, frequencies: np.ndarray, theta: float, seq_len: _Length) -> np.ndarray:
        turns = np.abs(frequencies) * self.original_length / (2 * math.pi)
        low, high = self.low_freq_factor, self.high_freq_factor
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
        return frequencies * (kept + (1 - kept) / self.factor)


@dataclasses.dataclass(frozen=True, repr=False)
class YaRN(Schedule):
    """YaRN: a ramp from kept to divided frequencies, and a scale on the rotated channels.

    With `m(w) = 0.1 * w * ln(factor) + 1`, the rope's `attention_factor` is the one given here, else
    `m(mscale) / m(mscale_all_dim)` if both are non-zero, else `m(1)`.

    Args:
        factor: What the low frequencies are divided by.
        original_length: The context length before scaling.
        beta_fast: Pairs that make more turns than this over the original length are kept.
        beta_slow: Pairs that make fewer turns than this are divided.
        truncate: Round the ends of the ramp outwards to whole pairs.
        attention_factor: The scale on cos and sin, in place of the computed one.
        mscale: DeepSeek's weight for the rotated channels.
        mscale_all_dim: DeepSeek's weight for the whole head. It makes the rope's `softmax_scale_factor`
            `m(mscale_all_dim) ** 2`, which the caller multiplies into the attention's scale.
    """

    factor: float
    original_length: int
    _: dataclasses.KW_ONLY
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    _needs_theta = True

    def __post_init__(self) -> None:
        self._check_fields(factor=static_positive, original_length=_length, beta_slow=static_positive)
        self._check_fields(beta_fast=_at_least(self.beta_slow), truncate=static_bit)
        weight = optional(_at_least(0))
        self._check_fields(attention_factor=optional(static_positive), mscale=weight, mscale_all_dim=weight)

    def _check(self, pairs: int, theta: float) -> None:
        if theta <= 1:
            raise ValueError(f"YaRN needs a theta greater than 1, got {theta}")

    def _rescale(self, frequencies: np.ndarray, theta: float, seq_len: _Length) -> np.ndarray:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        # The bound is R - 1 rather than R/2 - 1 in the paper's code, and so in every trained model.
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        divided = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return frequencies * (1 - divided + divided / self.factor)

    def _magnitude(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    def _attention_factor(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)
        return self._magnitude(1)

    def _softmax_scale_factor(self) -> float:
        return self._magnitude(self.mscale_all_dim or 0) ** 2


@dataclasses.dataclass(frozen=True, repr=False)
class LongRope(Schedule):
    """LongRoPE (Phi-3): one divisor for each pair, from one list for short contexts and one for long.

    Every call needs `seq_len`, which may be traced. The scale is the same in both regimes.

    Args:
        short_factor: R/2 divisors, used while `seq_len <= original_length`.
        long_factor: R/2 divisors, used beyond that.
        original_length: The context length before scaling.
        factor: The longest context over the original one. It only sets the scale, to
            `sqrt(1 + ln(factor) / ln(original_length))`.
        attention_factor: The scale on cos and sin, in place of the computed one.
    """

    short_factor: Sequence[float]
    long_factor: Sequence[float]
    original_length: int
    _: dataclasses.KW_ONLY
    factor: float = 1.0
    attention_factor: float | None = None

    _needs_seq_len = True

    def __post_init__(self) -> None:
        divisors, length = partial(static_tuple, item=static_positive), partial(static_integer, minimum=2)
        self._check_fields(short_factor=divisors, long_factor=divisors, original_length=length)
        self._check_fields(factor=static_positive, attention_factor=optional(static_positive))
        if len(self.short_factor) != len(self.long_factor) or not self.short_factor:
            raise ValueError(
                "LongRope: short_factor and long_factor must both have one entry for each pair, got "
                f"{len(self.short_factor)} and {len(self.long_factor)}"
            )

    def _check(self, pairs: int, theta: float) -> None:
        if len(self.short_factor) != pairs:
            raise ValueError(
                f"LongRope: short_factor and long_factor have {len(self.short_factor)} entries, but "
                f"dim={2 * pairs} needs {pairs}, one for each pair"
            )

    def _rescale(self, frequencies: np.ndarray, theta: float, seq_len: _Length) -> np.ndarray | jax.Array:
        xp, dtype = (jnp, np.float32) if isinstance(seq_len, jax.Array) else (np, np.float64)
        short, long = (frequencies / np.array([self.short_factor, self.long_factor])).astype(dtype)
        return xp.where(seq_len > self.original_length, long, short)

    def _attention_factor(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor, 1), self.original_length))


@dataclasses.dataclass(frozen=True, repr=False)
class Proportional(Schedule):
    """Gemma-4's p-RoPE: only the fastest pairs turn, and the rest get frequency zero.

    Unlike a partial span, the pairing and the exponent are those of the full width.

    Args:
        fraction: The share of pairs that turn, from 0 to 1.
        factor: What the remaining frequencies are divided by.
    """

    fraction: float
    _: dataclasses.KW_ONLY
    factor: float = 1.0

    def __post_init__(self) -> None:
        self._check_fields(fraction=partial(static_number, minimum=0, maximum=1), factor=static_positive)

    def _rescale(self, frequencies: np.ndarray, theta: float, seq_len: _Length) -> np.ndarray:
        turning = np.arange(len(frequencies)) < int(self.fraction * len(frequencies))
        return np.where(turning, frequencies / self.factor, 0.0)
