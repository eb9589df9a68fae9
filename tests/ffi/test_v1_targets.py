"""Calls the `_v1` targets directly. Whatever a call holds, it gives a result or an error, and the process lives.

The calls are written from `lib/ffi/rotate_v1.cc` and `lib/ffi/position_calls.h`, with none of the package's Python.
The checks that both versions of the rotation reach are in `test_rotate_v2.py`.
"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from ffi_calls import (
    ABSENT,
    EPS,
    ROWS,
    B,
    Call,
    D,
    H,
    arg,
    assert_gives,
    assert_names,
    attribute,
    float8_write,
    ints,
    norm_backward,
    outcome,
    present,
    result,
    with_axes,
    with_frequencies,
    with_tables,
    zeros,
)
from helpers import assert_same_bits

ANGLE_FIELDS = ("positions", "offset", "frequencies", "cos", "sin", "axes")
STREAM = {
    "source": "x",
    "source_head": 0,
    "target": "y",
    "target_head": 0,
    "heads": 1,
    "turns": 1,
    "normed": 0,
    "weight": ABSENT,
    "norm_input": ABSENT,
    "weight_gradient": ABSENT,
    "weight_total": ABSENT,
    "cache_index": ABSENT,
    "cache_scale": ABSENT,
}
SETTINGS = {
    "dim": np.int64(D),
    "half": np.int64(D // 2),
    "seq_row": np.int64(1),
    "head_row": np.int64(2),
    "scale": np.float64(1),
    **dict.fromkeys(("back", "transposed", "per_channel", "lookup", "paged", "consecutive"), False),
}


@dataclasses.dataclass(frozen=True)
class RotateV1(Call):
    """`streams` and `angles` name buffers too. A buffer that they name and the call lacks is absent."""

    target: str = "rotate_v1"
    streams: tuple = ()
    angles: dict = dataclasses.field(default_factory=dict)

    def but(self, stream=None, **changes):
        """`stream` changes the last stream."""
        call = super().but(**changes)
        return dataclasses.replace(call, streams=(*self.streams[:-1], self.streams[-1] | (stream or {})))

    def all_attributes(self):
        lists = {
            "angles": np.int64([self.number(self.angles.get(name, name)) for name in ANGLE_FIELDS]),
            "streams": np.int64([self.number(n) for each in self.streams for n in (STREAM | each).values()]),
            "norms": np.float64([EPS, 1.0] * len(self.streams)),
        }
        return present(SETTINGS | lists | self.attributes)


def v1(example, *streams, **attributes):
    call, expected = example
    return RotateV1(call.args, call.results, attributes, call.aliases, streams=streams or ({},)), expected


BACKWARD = dict(normed=1, weight="weight", norm_input="input", weight_gradient="sums", weight_total="total")
CACHED_V = dict(source_head=2, target="cache", turns=0, cache_index="index", cache_scale="divisor")


def packed():
    args = {"bounds": np.int32([[0, 2, 2, 5]]), "offsets": np.int32([[10, 20, 30]])}
    expected = np.int32([[10, 11, 30, 31, 32, 0]])
    return Call(args, {"y": expected}, target="packed_positions_v1"), {"y": expected}


PATCHES = np.int32([[0, 0, 1, 1, 0, 0, 1, 1, 0], [0, 1, 0, 1, 2, 3, 2, 3, 0]])


def grid():
    call = Call({"grids": np.int32([[1, 2, 4]])}, {"y": PATCHES}, {"merge": np.int64(2)}, target="grid_positions_v1")
    return call, {"y": PATCHES}


def grid_angles():
    frequencies = np.float32([[1, 0.5]])
    expected = np.concatenate(np.float32(PATCHES)[..., None] * frequencies, axis=-1)
    return grid()[0].but(args={"frequencies": frequencies}, results={"y": expected}), {"y": expected}


VALID = {
    "frequencies": v1(with_frequencies()),
    "axes": v1(with_axes()),
    "tables": v1(with_tables(), lookup=True),
    "norm": v1(norm_backward(), BACKWARD, transposed=True),
    "cache": v1(float8_write((1, B, ROWS, H, 1, D)), {"heads": 2}, CACHED_V, consecutive=True),
    "packed": packed(),
    "grid": grid(),
    "grid angles": grid_angles(),
}
CALLS = {kind: call for kind, (call, _) in VALID.items()}


@pytest.mark.parametrize("kind", VALID)
def test_a_valid_call_gives_the_right_values(kind):
    assert_gives(*VALID[kind])


def stream(**fields):
    return {"stream": fields}


def angles(**fields):
    return {"angles": fields}


def no_operands(kind):
    return arg(**dict.fromkeys(CALLS[kind].args)) | {"aliases": dict.fromkeys(CALLS[kind].aliases)}


# For each valid call: one fault, and the words that its error must hold. "..." stands for any text.
FAULTS = {
    "frequencies": [
        (no_operands("frequencies") | stream(source=0), "x is operand 0 of only 0"),
        (stream(source=2**32), "x is operand 4294967296"),
        (stream(target=ABSENT), "the result is result -1"),
        (stream(target_head=2**63 - 1), "the result ... from head 9223372036854775807"),
        (stream(weight=0), "without a norm takes no weight"),
        (stream(cache_scale=0), "a cache scale needs a cache index"),
        (angles(offset=-2), "offset is operand -2"),
        (attribute(angles=np.int64([1, 2, 3])), "'angles' must have 6 entries"),
        (attribute(streams=np.int64([0, 0, 0])), "'streams' must have 13 entries"),
        (attribute(norms=np.float64([0])), "and 'norms' 2"),
        (attribute(widened=np.int64([0])), "'widened' needs an entry for each buffer"),
        (attribute(widened=0), "'widened' ... wrong type"),
        (attribute(dim=np.int32(D)), "'dim' ... wrong type"),
        (attribute(scale=np.float32(1)), "'scale' ... wrong type"),
        (attribute(back="no"), "'back' ... wrong type"),
        (attribute(streams=np.zeros(13, np.int32)), "'streams' ... wrong type"),
        *((attribute(**{name: None}), f"'{name}' is missing") for name in CALLS["axes"].all_attributes()),
    ],
    "tables": [(attribute(per_channel=True), "cos ... end in 16")],
    "cache": [
        (
            result(cache=zeros(1, B - 1, ROWS, H, 1, D)) | {"aliases": {"old": None}},
            "cache ... does not match",
        ),
        (attribute(seq_row=0), "the cache ... does not match x"),
    ],
    "packed": [
        (no_operands("packed"), "cu_seqlens is operand 0 of only 0"),
        (arg(extra=ints(1, 3)), "expected one or two operands and one result"),
        (result(extra=ints(1, 3)), "expected one or two operands and one result"),
        (arg(bounds=ints(4)), "cu_seqlens [4] ... at least two dimensions"),
        (arg(bounds=ints(2, 4)), "cu_seqlens [2, 4] must have"),
        (arg(bounds=ints(1, 0)), "cu_seqlens [1, 0] must have"),
        (arg(bounds=zeros(1, 4)), "cu_seqlens ... unsupported element type"),
        (arg(offsets=ints(1, 2)), "offsets [1, 2] must have"),
        (arg(offsets=ints()), "offsets [] must have"),
        (result(y=ints(2, 1, 6)), "positions [2, 1, 6] must have"),
        (result(y=zeros(1, 6, dtype="int8")), "positions ... unsupported element type"),
    ],
    "grid": [
        (no_operands("grid"), "grid_thw is operand 0 of only 0"),
        (arg(grids=ints(1, 2)), "grid_thw [1, 2] must have"),
        (arg(grids=ints(2, 1, 3)), "the result [2, 9] must have"),
        (result(y=ints(1, 9)), "the result [1, 9] must have"),
        (result(y=ints()), "at least two dimensions"),
        (attribute(merge=None), "'merge' is missing"),
        (attribute(merge=2.0), "'merge' ... wrong type"),
        (attribute(merge=0), "merge must be positive"),
        (attribute(merge=2**16), "its square fit int32"),
    ],
    "grid angles": [
        (arg(frequencies=zeros(1, 1)), "inv_freq [1, 1] must have"),
        (arg(frequencies=ints(1, 2)), "inv_freq ... unsupported element type"),
        (result(y=zeros(9, 5)), "the result [9, 5] must have"),
        (result(y=ints(9, 4)), "the result ... unsupported element type"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "fault", "words"),
    [pytest.param(kind, *row, id=f"{kind}: {row[1]}") for kind, rows in FAULTS.items() for row in rows],
)
def test_a_fault_is_named_and_the_next_call_works(kind, fault, words):
    assert_names(CALLS[kind].but(**fault), words)
    assert_gives(*VALID[kind])


def mutated(call, rng):
    """The call with one flag, number or list entry changed, mostly to something plausible."""
    attributes = call.all_attributes() | {"widened": np.zeros(len(call.args) + len(call.results), np.int64)}
    name = rng.choice([*attributes, *["streams", "angles"] * 4])
    value = np.array(attributes[name])
    if value.dtype == bool:
        return call.but(attributes={name: not value})
    extremes = [np.nan, np.inf, -1e300] if value.dtype.kind == "f" else [2**31, -(2**63), 2**63 - 1]
    value.flat[rng.integers(value.size)] = rng.choice(extremes) if rng.random() < 0.2 else rng.integers(-1, 5)
    return call.but(attributes={name: value[()]})


@pytest.mark.parametrize("kind", [kind for kind, call in CALLS.items() if isinstance(call, RotateV1)])
def test_random_attributes_give_a_result_or_an_error(kind):
    """A stray access that does not crash shows under ASan or compute-sanitizer."""
    rng = np.random.default_rng(list(CALLS).index(kind))
    assert {outcome(mutated(mutated(CALLS[kind], rng), rng)) for _ in range(30)} == {"a result", "an error"}
    assert_gives(*VALID[kind])


@pytest.mark.threads
def test_errors_stay_in_their_own_threads():
    def alternate(kind):
        broken, first = CALLS[kind].but(results={"extra": zeros(3)}), CALLS[kind]()
        for _ in range(10):
            with pytest.raises(jax.errors.JaxRuntimeError, match="INVALID_ARGUMENT: jax_rope: "):
                broken()
            assert_same_bits(CALLS[kind](), first)
        assert_gives(*VALID[kind])

    with ThreadPoolExecutor(len(CALLS)) as pool:
        list(pool.map(alternate, CALLS))


def test_a_cache_that_xla_moved_keeps_its_other_rows():
    call, expected = VALID["cache"]
    call = call.but(args={"old": np.full_like(call.args["old"], 3)})
    kept = call()["cache"].astype(np.float32)
    assert (kept[0, :, 0] == 3).all()
    assert_gives(call.but(aliases={"old": None}), expected | {"cache": kept})
