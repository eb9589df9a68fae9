"""Calls the `_v1` targets directly. Whatever a call holds, it gives a result or an error, and the process lives.

The calls are written from `lib/ffi/rotate_v1.cc` and `lib/ffi/position_calls.h`, with none of the package's Python.
"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from ffi_calls import (
    ABSENT,
    EPS,
    FREQUENCIES,
    ROWS,
    SEQUENCE_INDEX,
    B,
    Call,
    D,
    H,
    S,
    X,
    arg,
    assert_gives,
    assert_names,
    attribute,
    cos_sin,
    ints,
    outcome,
    present,
    result,
    turned,
    zeros,
)
from helpers import assert_same_bits, integers, normal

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


AXES = np.int32([0, 1, 1, 0, 0, 1, 0, 1])


def with_frequencies():
    x, positions, offset = normal(X), integers((1, B, S, 1, 1, 1)), integers((1, B, 1, 1, 1, 1))
    args = {"x": x, "positions": positions, "offset": offset, "frequencies": FREQUENCIES}
    expected = turned(x, *cos_sin(positions + offset, FREQUENCIES))
    return RotateV1(args, {"y": x}, streams=({},)), {"y": expected}


def with_axes():
    x, positions = normal(X), integers((2, B, S, 1, 1, 1))
    args = {"x": x, "positions": positions, "frequencies": FREQUENCIES, "axes": AXES}
    expected = turned(x, *cos_sin(np.where(AXES, positions[1], positions[0]), FREQUENCIES))
    return RotateV1(args, {"y": x}, streams=({},)), {"y": expected}


def with_tables():
    x, positions = normal(X), integers((2, B, S, 1, 1, 1), 0, ROWS)
    cos, sin = normal((2, 2, 1, 1, 1, ROWS, D // 2))

    def read(table):
        by_axis = [table[axis, 0, 0, 0][positions[axis, ..., 0]] for axis in range(2)]
        return np.where(AXES, by_axis[1], by_axis[0])

    args = {"x": x, "positions": positions, "cos": cos, "sin": sin, "axes": AXES}
    return RotateV1(args, {"y": x}, {"lookup": True}, streams=({},)), {"y": turned(x, read(cos), read(sin))}


def norm_backward():
    cotangent, x, weight = normal(X), normal(X, seed=1), normal((1, 1, 1, 1, 1, D))
    cos, sin = cos_sin(SEQUENCE_INDEX, FREQUENCIES)
    back = turned(cotangent, cos, -sin)
    inverse_rms = (np.mean(np.float64(x) ** 2, -1, keepdims=True) + EPS) ** -0.5
    unit, weighted = x * inverse_rms, back * (1 + np.float64(weight))
    expected = {
        "y": inverse_rms * (weighted - unit * np.mean(unit * weighted, -1, keepdims=True)),
        "total": np.sum(back * unit, (1, 2, 3), keepdims=True),
    }
    args = {"x": cotangent, "frequencies": FREQUENCIES, "weight": weight, "input": x}
    results = {"y": x, "sums": zeros(1, 1, 1, 1, 4, D), "total": weight}
    stream = dict(normed=1, weight="weight", norm_input="input", weight_gradient="sums", weight_total="total")
    return RotateV1(args, results, {"transposed": True}, streams=(stream,)), expected


def cache_write():
    """One packed operand: two q heads, then a v head, which goes unturned into a float8 cache."""
    x = np.float32(integers((1, B, S, H, 3, D), -8, 8))  # Float8 holds half of each of these exactly.
    cache, first_rows = zeros(1, B, ROWS, H, 1, D, dtype="float8_e4m3fn"), [1, 4]
    written = np.zeros(cache.shape)
    for sequence, first in enumerate(first_rows):
        written[0, sequence, first : first + S] = x[0, sequence, : ROWS - first, :, 2:] / 2
    args = {
        "x": x,
        "frequencies": FREQUENCIES,
        "old": cache,
        "index": np.int32(first_rows).reshape(1, B, 1, 1, 1, 1),
        "divisor": zeros(1, 1, 1, H, 1, 1) + 2,
    }
    q = x[..., :2, :]
    v = dict(source_head=2, target="cache", turns=0, cache_index="index", cache_scale="divisor")
    results, streams = {"y": q, "cache": cache}, ({"heads": 2}, v)
    call = RotateV1(args, results, {"consecutive": True}, streams=streams, aliases={"old": "cache"})
    return call, {"y": turned(q, *cos_sin(SEQUENCE_INDEX, FREQUENCIES)), "cache": written}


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
    "frequencies": with_frequencies(),
    "axes": with_axes(),
    "tables": with_tables(),
    "norm": norm_backward(),
    "cache": cache_write(),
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
        (arg(x=zeros()), "x [] must be"),
        (arg(x=zeros(B, S, H, D)), "x [2, 5, 3, 16] must be"),
        (arg(x=zeros(2, B, S, H, 1, D)), "x [2, 2, 5, 3, 1, 16] must be"),
        (arg(x=ints(*X)), "x ... unsupported element type"),
        (arg(x=zeros(1, B, 0, H, 1, D)), "the result ... does not match x"),
        (arg(positions=ints(B, S)), "positions [2, 5] must have the rank of x"),
        (arg(positions=ints(1, B, S - 1, 1, 1, 1)), "positions ... does not broadcast"),
        (arg(positions=ints(0, B, S, 1, 1, 1)), "positions ... is empty"),
        (arg(positions=ints(2, B, S, 1, 1, 1)), "several position axes need the operand axes"),
        (arg(positions=zeros(1, B, S, 1, 1, 1, dtype="int8")), "positions ... unsupported element type"),
        (arg(offset=ints(1, B + 1, 1, 1, 1, 1)), "offset ... does not broadcast"),
        (arg(frequencies=zeros(1, 1, 1, 1, 1, D // 2 - 1)), "frequencies ... end in 8"),
        (arg(frequencies=FREQUENCIES.astype(np.float16)), "frequencies ... unsupported element type"),
        (arg(frequencies=None, offset=None, positions=None), "cos is operand -1"),
        (result(y=zeros()), "the result [] must have the rank of x"),
        (result(y=zeros(1, B, S - 1, H, 1, D)), "the result ... does not match x"),
        (result(y=zeros(1, B, S, H, 1, D - 2)), "the result ... end in 16"),
        (result(y=zeros(1, B, S, H, 2, D)), "do not write all of the result"),
        (result(y=zeros(*X, dtype="bfloat16")), "the result ... unsupported element type"),
        (result(extra=zeros(3)), "do not write all of the result [3]"),
        (stream(source=4), "x is operand 4 of only 4"),
        (stream(source=2**32), "x is operand 4294967296"),
        (stream(target=1), "the result is result 1 of only 1"),
        (stream(target=ABSENT), "the result is result -1"),
        (stream(heads=0), "does not have 0 heads"),
        (stream(heads=2), "does not have 2 heads"),
        (stream(heads=2**63 - 1), "beyond int32"),
        (stream(source_head=-1), "x ... from head -1"),
        (stream(target_head=2**63 - 1), "the result ... from head 9223372036854775807"),
        (stream(weight=0), "without a norm takes no weight"),
        (stream(cache_scale=0), "a cache scale needs a cache index"),
        (angles(positions=4), "positions is operand 4 of only 4"),
        (angles(offset=-2), "offset is operand -2"),
        (angles(cos=0), "frequencies exclude tables"),
        (attribute(lookup=True), "frequencies exclude tables"),
        (attribute(dim=2 * D), "dim=32 does not fit x"),
        (attribute(dim=-D), "dim=-16"),
        (attribute(dim=2**32 + D), "dim=4294967312 does not fit x"),
        (attribute(half=0), "pairs that are 0 apart"),
        (attribute(half=3), "pairs that are 3 apart"),
        (attribute(half=2**62), "pairs that are 4611686018427387904 apart"),
        (attribute(seq_row=3), "the rows of the sequence and the heads"),
        (attribute(head_row=-1), "the rows of the sequence and the heads"),
        (attribute(head_row=1), "the rows of the sequence and the heads"),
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
    "axes": [
        (arg(axes=AXES[1:]), "axes [7] must end in 8"),
        (arg(axes=ints()), "axes [] must end in 8"),
        (arg(axes=ints(0, D // 2)), "axes [0, 8]"),
        (arg(axes=np.int8(AXES)), "axes ... unsupported element type"),
    ],
    "tables": [
        (arg(sin=None), "sin is operand -1"),
        (arg(sin=zeros(2, 1, 1, 1, ROWS - 1, D // 2)), "cos ... does not match angles.sin"),
        (arg(sin=zeros(1, 1, 1, 1, ROWS, D // 2)), "cos ... does not match angles.sin"),
        (arg(cos=zeros(2, 1, 1, 1, 0, D // 2)), "cos ... is empty"),
        (arg(cos=ints(2, 1, 1, 1, ROWS, D // 2)), "cos ... unsupported element type"),
        (arg(positions=ints(3, B, S, 1, 1, 1)), "differ in their axes"),
        (arg(positions=zeros(2, B, S, 1, 1, 1)), "positions ... unsupported element type"),
        (
            attribute(lookup=False) | arg(positions=None, offset=ints(1, 1, 1, 1, 1, 1)),
            "an offset ... only with lookup",
        ),
        (attribute(per_channel=True), "cos ... end in 16"),
        (attribute(lookup=False), "positions only with lookup"),
        (attribute(lookup=False) | arg(positions=None), "cos ... does not broadcast"),
    ],
    "norm": [
        (arg(weight=zeros(1, 1, 1, 1, 1, D - 1)), "norm.weight ... end in 16"),
        (arg(weight=zeros(1, 1, S, 1, 1, D)), "a weight ... along vmap dimensions only"),
        (arg(weight=zeros(1, 1, 1, H, 1, D)), "gradient ... must vary wherever a weight"),
        (arg(weight=None), "goes with its weight ... and a norm input"),
        (arg(input=zeros(1, 1, S, H, 1, D)), "the norm's input ... does not match x"),
        (arg(input=zeros(*X, dtype="float16")), "the norm's input ... unsupported element type"),
        (result(sums=None), "goes with its weight ... and a norm input"),
        (result(sums=zeros(1, 1, 1, 1, 0, D)), "needs tokens and slots"),
        (result(sums=zeros(1, 1, S - 1, 1, 4, D)), "the weight's gradient ... does not match x"),
        (result(sums=zeros(1, 1, 1, 1, 4, D, dtype="float16")), "gradient ... unsupported element type"),
        (result(sums=zeros(1, B, 1, 1, 4, D)), "is not the sum of"),
        (result(total=zeros(D)), "total gradient [16] must have the rank of the partial sums"),
        (stream(weight_gradient=3), "gradient is result 3 of only 3"),
        (stream(weight_total=ABSENT), "do not write all of"),
    ],
    "cache": [
        (
            result(cache=zeros(1, B - 1, ROWS, H, 1, D)) | {"aliases": {"old": None}},
            "cache ... does not match",
        ),
        (result(cache=zeros(1, B, ROWS, H, 1, D)) | {"aliases": {"old": None}}, "only a float8 or int8 cache"),
        (arg(index=zeros(1, B, 1, 1, 1, 1)), "cache.index ... unsupported element type"),
        (arg(index=ints(1, B, S + 1, 1, 1, 1)), "cache.index ... does not broadcast"),
        (arg(divisor=zeros(1, 1, 1, H - 1, 1, 1)), "cache.scale ... does not broadcast"),
        (stream(source_head=3), "x ... does not have 1 heads from head 3"),
        (stream(cache_index=5), "cache.index is operand 5 of only 5"),
        (stream(target="y", cache_index=ABSENT, cache_scale=ABSENT), "slices overlap in result 0"),
        (attribute(seq_row=0), "the cache ... does not match x"),
        (stream(normed=1, norm_input="x"), "a cache write is a forward pass"),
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


@pytest.mark.parametrize("kind", ["axes", "tables"])
def test_axes_out_of_range_mean_the_last_axis(kind):
    wild = np.where(AXES, np.int32([0, 2, -1, 0, 0, 2**31 - 1, 0, -(2**31)]), AXES)
    assert_gives(CALLS[kind].but(args={"axes": wild}), VALID[kind][1])


def test_streams_may_differ_in_their_tokens():
    """The ops never ask for this, but no check forbids it, so kernels must not take one stream's shape for all."""
    x, longer = normal(X), normal((1, B + 1, 4 * S, H, 1, D))
    args = {"x": x, "longer": longer, "frequencies": FREQUENCIES}
    call = RotateV1(args, {"y": x, "z": longer}, streams=({}, {"source": "longer", "target": "z"}))
    index = np.arange(4 * S).reshape(-1, 1, 1, 1)
    expected = {
        "y": turned(x, *cos_sin(index[:S], FREQUENCIES)),
        "z": turned(longer, *cos_sin(index, FREQUENCIES)),
    }
    assert_gives(call, expected)
    assert_gives(dataclasses.replace(call, streams=call.streams[::-1]), expected)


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
    call, expected = cache_write()
    call = call.but(args={"old": np.full_like(call.args["old"], 3)})
    kept = call()["cache"].astype(np.float32)
    assert (kept[0, :, 0] == 3).all()
    assert_gives(call.but(aliases={"old": None}), expected | {"cache": kept})
