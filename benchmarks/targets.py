"""Speed targets, checked against a result's times.

Times are `times[phase][contender]`. Contenders named `jnp/split` and `jnp/flip` are both the rival `jnp`,
which is as fast as the faster of them in each phase.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Times = Mapping[str, Mapping[str, Mapping[str, Any]]]
Check = dict[str, Any]

FORWARD, BACKWARD = "forward", "backward"
BOTH = (FORWARD, BACKWARD)


def fastest(times: Times, phase: str, rival: str) -> Mapping[str, Any]:
    """The rival's best timing in a phase, or nothing if it has none."""
    timings = [timing for name, timing in times.get(phase, {}).items() if name.partition("/")[0] == rival]
    return min((timing for timing in timings if "us" in timing), key=lambda timing: timing["us"], default={})


def total_us(times: Times, phases: tuple[str, ...], rival: str) -> float | None:
    parts = [fastest(times, phase, rival).get("us") for phase in phases]
    return None if None in parts else sum(parts)


def verdict(target: str, phases: tuple[str, ...], measured: str | None, met: bool) -> Check:
    """A target that could not be measured is missed."""
    return {"target": target, "phase": "+".join(phases), "measured": measured or "nothing", "met": met}


@dataclass(frozen=True)
class Speedup:
    """The rival takes at least this many times as long as we do, over these phases together."""

    rival: str
    at_least: float
    phases: tuple[str, ...] = BOTH

    def check(self, times: Times) -> Check:
        ours, theirs = (total_us(times, self.phases, name) for name in ("ours", self.rival))
        share = self.rival == "copy"
        target = f"≥{self.at_least:.0%} of copy" if share else f"≥{self.at_least:g}x {self.rival}"
        if ours is None or theirs is None:
            return verdict(target, self.phases, None, False)
        ratio = theirs / ours
        return verdict(target, self.phases, f"{ratio:.1%}" if share else f"{ratio:.2f}x", ratio >= self.at_least)


@dataclass(frozen=True)
class Cost:
    """We take at most this many times as long as the rival, or at most `slack_us` longer."""

    rival: str
    at_most: float
    phases: tuple[str, ...] = BOTH
    slack_us: float = 0.0

    def check(self, times: Times) -> Check:
        ours, theirs = (total_us(times, self.phases, name) for name in ("ours", self.rival))
        target = f"≤{self.at_most:g}x time of {self.rival}" + f" or +{self.slack_us:g} µs" * bool(self.slack_us)
        if ours is None or theirs is None:
            return verdict(target, self.phases, None, False)
        met = ours <= max(self.at_most * theirs, theirs + self.slack_us)
        return verdict(target, self.phases, f"{ours / theirs:.2f}x", met)


@dataclass(frozen=True)
class Limit:
    """One of our counts, `kernels` or `temp_bytes`, stays within a bound in each of these phases."""

    field: str
    at_most: int
    phases: tuple[str, ...] = BOTH

    def check(self, times: Times) -> Check:
        counts = [fastest(times, phase, "ours").get(self.field) for phase in self.phases]
        target = f"≤{self.at_most} {self.field.replace('_', ' ')}"
        if None in counts:
            return verdict(target, self.phases, None, False)
        return verdict(target, self.phases, str(max(counts)), max(counts) <= self.at_most)


Target = Speedup | Cost | Limit


def each_direction(rival: str, at_least: float) -> tuple[Target, ...]:
    return tuple(Speedup(rival, at_least, (phase,)) for phase in BOTH)


def no_slower_than(rival: str, phase: str) -> Target:
    """With an allowance for the noise of a measurement."""
    return Cost(rival, 1.03, (phase,), slack_us=0.3)


def no_temporaries(phases: tuple[str, ...] = BOTH) -> Target:
    """XLA keeps a few bytes of pointers for a call with several results; no array fits in this."""
    return Limit("temp_bytes", 1024, phases)
