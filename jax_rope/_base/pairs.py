"""The standard frequencies of a rope's pairs, and ways to share the pairs out among position axes."""

from collections.abc import Sequence

DEFAULT_THETA = 10_000.0


def axial_frequencies(pairs: Sequence[int], theta: float) -> tuple[float, ...]:
    return tuple(theta ** (-pair / count) for count in pairs for pair in range(count))


def chunked_axes(sections: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def interleaved_axes(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    round_robin = (divmod(pair, len(sections)) for pair in range(pairs))
    return tuple(axis if earlier < sections[axis] else 0 for earlier, axis in round_robin)
