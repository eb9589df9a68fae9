"""Clocks that time single calls. No framework is imported here: JAX and PyTorch are timed by the same code.

Starting a profiler costs far more than a kernel, so one session covers many calls. Each timed call runs
alone between two marker kernels, and owns exactly the device activity between them.
"""

import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

WALL = "wall time"
RUN_LENGTH = 3  # calls in a row before the next contender's turn, so the median call finds warm caches
WARM_UPS = 2
_NAME_LENGTH = 70


class Kernel(NamedTuple):
    name: str
    start_us: float
    end_us: float


Sample = list[Kernel]  # one call
Profile = Callable[[], AbstractContextManager[list[Kernel]]]  # the list is filled on exit


class AttributionError(RuntimeError):
    """The profile does not match the calls that were made, so none of its times can be trusted."""


class Clock:
    """Times calls on the host. Every call must wait for its own result."""

    def __init__(self) -> None:
        self.samples: dict[Hashable, list[Sample]] = defaultdict(list)

    @contextmanager
    def session(self) -> Iterator[None]:
        """`samples` is complete once this ends."""
        yield

    def time(self, key: Hashable, call: Callable[[], object]) -> None:
        start = time.perf_counter_ns()
        call()
        elapsed_us = (time.perf_counter_ns() - start) / 1e3
        self.samples[key].append([Kernel(WALL, 0.0, elapsed_us)])


class DeviceClock(Clock):
    """Times calls by their kernels. `begin` and `end` each wait for a kernel that no timed call runs."""

    def __init__(self, profile: Profile, begin: Callable[[], object], end: Callable[[], object]) -> None:
        super().__init__()
        self._profile, self._begin, self._end = profile, begin, end
        self._keys: list[Hashable | None] = []

    @contextmanager
    def session(self) -> Iterator[None]:
        with self._profile() as kernels:
            # Profilers drop activity that their clocks place outside the session.
            self._end()
            time.sleep(0.02)
            yield
            self.time(None, lambda: None)
            time.sleep(0.02)
        for key, sample in zip(self._keys, split_calls(kernels, len(self._keys)), strict=True):
            if key is not None:
                self.samples[key].append(sample)

    def time(self, key: Hashable | None, call: Callable[[], object]) -> None:
        self._keys.append(None)
        self._begin()
        try:
            call()
            self._keys[-1] = key
        finally:
            self._end()


def split_calls(kernels: Iterable[Kernel], calls: int) -> list[Sample]:
    """Cut a profile at its markers. The last call is empty, which reveals the markers' names."""
    ordered = sorted(kernels, key=lambda kernel: kernel.start_us)
    if len(ordered) < 2 or ordered[-2].name == ordered[-1].name:
        raise AttributionError(f"the profile does not end in two markers: {ordered[-2:]}")
    begin, end = ordered[-2].name, ordered[-1].name
    samples: list[Sample] = []
    inside = False
    for kernel in ordered:
        if kernel.name == begin:
            if inside:
                raise AttributionError(f"call {len(samples)} has no end marker {end!r}")
            samples.append([])
            inside = True
        elif kernel.name == end:
            if samples and not inside:
                raise AttributionError(f"call {len(samples) + 1} has no begin marker {begin!r}")
            inside = False
        elif inside:
            samples[-1].append(kernel)
    if len(samples) != calls:
        raise AttributionError(f"{calls} calls were made, but {begin!r} and {end!r} mark {len(samples)}")
    return samples


def busy_us(sample: Iterable[Kernel]) -> float:
    """The time in which at least one kernel ran: gaps are left out, and overlaps count once."""
    total, reached = 0.0, float("-inf")
    for kernel in sorted(sample, key=lambda kernel: kernel.start_us):
        total += max(0.0, kernel.end_us - max(kernel.start_us, reached))
        reached = max(reached, kernel.end_us)
    return total


def complete(samples: list[Sample]) -> list[Sample]:
    """The samples with the usual number of kernels: one that lost a record would look too fast."""
    counts = Counter(map(len, samples))
    usual, agreeing = counts.most_common(1)[0]
    if usual == 0 or 3 * agreeing < 2 * len(samples):
        raise AttributionError(f"repeats of one call ran these numbers of kernels: {dict(counts)}")
    return [sample for sample in samples if len(sample) == usual]


def summarise(samples: list[Sample]) -> dict[str, Any]:
    """The median time, the interquartile range as a share of it, and on a device the kernels a call."""
    samples = complete(samples)
    low, median, high = statistics.quantiles(map(busy_us, samples), n=4, method="inclusive")
    timing = {"us": round(median, 3), "spread": round((high - low) / median, 3)}
    if samples[0][0].name != WALL:
        timing["kernels"] = len(samples[0])
    return timing


def list_kernels(sample: Sample, repeats: int = 1) -> str:
    """Each kernel's launches in one of a call's `repeats`, and its mean time. XLA's numbered fusions go together."""
    durations = defaultdict(list)
    for kernel in sample:
        name = re.sub(r"^void |\(anonymous namespace\)::|[_.]\d+$", "", kernel.name).partition("(")[0]
        durations[name[:_NAME_LENGTH]].append(kernel.end_us - kernel.start_us)
    return "; ".join(f"{len(us) / repeats:.3g} x {name} {statistics.mean(us):.1f}" for name, us in durations.items())


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
