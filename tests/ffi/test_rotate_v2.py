"""Calls `jax_rope_rotate_v2` directly. What it does not know, it refuses, and the process lives.

The calls are written from `lib/ffi/spec_reader.cc`, with none of the package's Python.
"""

import dataclasses

import numpy as np
import pytest
from ffi_calls import (
    ABSENT,
    AXES,
    EPS,
    FREQUENCIES,
    ROWS,
    SEQUENCE_INDEX,
    B,
    Call,
    D,
    H,
    S,
    Section,
    X,
    arg,
    assert_gives,
    assert_names,
    attribute,
    cos_sin,
    float8_write,
    ints,
    norm_backward,
    outcome,
    present,
    result,
    turned,
    with_axes,
    with_frequencies,
    with_tables,
    zeros,
)
from helpers import integers, normal


@dataclasses.dataclass(frozen=True)
class RotateV2(Call):
    """An attribute's name is its path through the nested dictionaries, such as "slices.0.heads"."""

    target: str = "rotate_v2"

    def encoded(self, value):
        if isinstance(value, str) and value in self.args | self.results:
            value = self.number(value)
        return {int: np.int64, float: np.float64}.get(type(value), lambda value: value)(value)

    def all_attributes(self):
        top = Section()
        for path, value in present(self.attributes).items():
            *names, last = path.split(".")
            section = top
            for name in names:
                section = section.setdefault(name, Section())
            section[last] = self.encoded(value)
        return top


def under(path, **values):
    return {f"{path}.{name}": value for name, value in values.items()}


def head_slice(number, source, target, **options):
    path = f"slices.{number}"
    return {f"{path}.source.buffer": source, f"{path}.target.buffer": target} | under(path, heads=1, **options)


ROTATION = under("rotation", dim=D, pair_distance=D // 2, sequence_row=1, head_row=2, frequencies="frequencies")
ANGLES = cos_sin(SEQUENCE_INDEX, FREQUENCIES)


def standardised(x, axes=-1):
    x = np.float64(x) - np.float64(x).mean(axes, keepdims=True)
    inverse_rms = (np.mean(x**2, axes, keepdims=True) + EPS) ** -0.5
    return x * inverse_rms, inverse_rms


def counted(*lists):
    return np.int64([number for numbers in lists for number in (len(numbers), *numbers)])


def reshaped():
    """x is passed as [B, H, S, D], and the frequencies flat."""
    x = normal(X)
    args = {"x": x[0, ..., 0, :].swapaxes(1, 2), "frequencies": FREQUENCIES.ravel()}
    forms = {"shapes": counted(X, FREQUENCIES.shape, ()), "orders": counted((0, 1, 3, 2, 4, 5), (), ())}
    return RotateV2(args, {"y": x}, ROTATION | head_slice(0, "x", "y", rotates=True) | forms), {"y": turned(x, *ANGLES)}


def gated():
    """q alternates with its gate, and has a layer norm over all heads and a multiplier."""
    x, multiplier = normal((1, B, S, H, 4, D)), normal((1, B, S, 1, 1, 1))
    weight, bias = normal((1, 1, 1, H, 2, D)), normal((1, 1, 1, 1, 1, D))
    q, gate = x[..., ::2, :], x[..., 1::2, :]
    args = {"x": x, "frequencies": FREQUENCIES, "weight": weight, "bias": bias, "multiplier": multiplier}
    attributes = (
        ROTATION
        | head_slice(0, "x", "q", rotates=True, multiplier="multiplier", constant_multiplier=0.5)
        | under("slices.0.norm", eps=EPS, centered=True, all_heads=True, weight="weight", bias="bias")
        | head_slice(1, "x", "gate")
        | {"slices.0.heads": 2, "slices.0.source.head_step": 2}
        | {"slices.1.heads": 2, "slices.1.source.head_step": 2, "slices.1.source.first_head": 1}
    )
    normed = standardised(q, (3, 4, 5))[0] * weight + bias
    expected = {"q": turned(normed, *ANGLES) * multiplier / 2, "gate": gate}
    return RotateV2(args, {"q": q, "gate": gate}, attributes), expected


def joined():
    x = normal(X)
    args = {"text": x[:, :, :2], "image": x[:, :, 2:], "frequencies": FREQUENCIES}
    slices = head_slice(0, "text", "y", rotates=True) | head_slice(1, "image", "y", rotates=True, follows=0)
    return RotateV2(args, {"y": x}, ROTATION | slices), {"y": turned(x, *ANGLES)}


def grid():
    """Tokens fill rows of three cells, and the tables by column have a row to spare."""
    x, half = normal(X), D // 2
    rows = {"cos": 2, "sin": 2, "column_cos": 4, "column_sin": 4}
    tables = {name: normal((count, half // 2), seed=seed) for seed, (name, count) in enumerate(rows.items())}
    row, column = np.divmod(SEQUENCE_INDEX[..., 0], 3)
    by_row = turned(x[..., :half], tables["cos"][row], tables["sin"][row])
    by_column = turned(x[..., half:], tables["column_cos"][column], tables["column_sin"][column])
    args = {"x": x} | {name: np.tile(table, 2)[None, None, None, None] for name, table in tables.items()}
    options = dict(pair_distance=half // 2, frequencies=None, per_channel=True, lookup=True, grid_width=3)
    attributes = ROTATION | under("rotation", **options, **{name: name for name in tables})
    call = RotateV2(args, {"y": x}, attributes | head_slice(0, "x", "y", rotates=True))
    return call, {"y": np.concatenate([by_row, by_column], -1)}


def backward():
    cotangent, x, weight = normal(X), normal(X, seed=1), normal((1, 1, 1, 1, 1, D))
    back = turned(cotangent, ANGLES[0], -ANGLES[1])
    (unit, inverse_rms), weighted = standardised(x), back * weight
    pulled = weighted - weighted.mean(-1, keepdims=True) - unit * np.mean(unit * weighted, -1, keepdims=True)
    expected = {
        "y": inverse_rms * pulled,
        "weight_total": np.sum(back * unit, (1, 2, 3), keepdims=True),
        "bias_total": np.sum(back, (1, 2, 3), keepdims=True),
    }
    args = {"x": cotangent, "frequencies": FREQUENCIES, "weight": weight, "bias": weight, "input": x}
    sums = {"weight_sums": zeros(1, 1, 1, 1, 4, D), "bias_sums": zeros(1, 1, 1, 1, 4, D)}
    attributes = (
        ROTATION
        | {"rotation.transposed": True}
        | head_slice(0, "x", "y", rotates=True)
        | under("slices.0.norm", eps=EPS, centered=True, **{name: name for name in ("weight", "bias", "input", *sums)})
        | under("totals.0", sums="weight_sums", total="weight_total")
        | under("totals.1", sums="bias_sums", total="bias_total")
    )
    return RotateV2(args, {"y": x, **sums, "weight_total": weight, "bias_total": weight}, attributes), expected


CACHE = (3, B, 2, H, ROWS, D)


def cache_write():
    """The last D channels of each head go into v's half of one layer of an int8 cache, with a scale for each."""
    x = np.float32(integers((1, B, S, H, 1, 2 * D), -127, 128))
    x[..., -1] = 127  # So that the values are stored as they are.
    cache, scales = zeros(*CACHE, dtype="int8"), zeros(*CACHE[:-1], 1)
    expected = {"cache": np.float32(cache), "scales": scales.copy()}
    expected["cache"][2, :, 1, :, 1 : 1 + S] = x[0, ..., 0, D:].swapaxes(1, 2)
    expected["scales"][2, :, 1, :, 1 : 1 + S] = 4
    one = ints(1, 1, 1, 1, 1, 1) + 1
    args = {"old": cache, "old_scales": scales, "x": 4 * x, "frequencies": FREQUENCIES, "index": one, "layer": 2 * one}
    attributes = (
        ROTATION
        | head_slice(0, "x", "cache", width=D)
        | under("slices.0.cache", layout="lb2hsd", member=1, consecutive=True, index="index", layer="layer")
        | {"slices.0.cache.scales": "scales", "slices.0.source.first_channel": D, "updated": np.int64([0, 1])}
    )
    aliases = {"old": "cache", "old_scales": "scales"}
    return RotateV2(args, {"cache": cache, "scales": scales}, attributes, aliases), expected


def v2(example, attributes=None):
    """One turned slice, and the angles' operands by their own names."""
    call, expected = example
    angles = {name: name if name in call.args else None for name in ANGLE_OPERANDS}
    attributes = ROTATION | under("rotation", **angles) | head_slice(0, "x", "y", rotates=True) | (attributes or {})
    return RotateV2(call.args, call.results, present(attributes), call.aliases), expected


ANGLE_OPERANDS = ("positions", "offset", "frequencies", "cos", "sin", "axes")
BACKWARD = (
    {"rotation.transposed": True}
    | under("slices.0.norm", eps=EPS, weight_offset=1.0, weight="weight", input="input", weight_sums="sums")
    | under("totals.0", sums="sums", total="total")
)
CACHED_V = (
    head_slice(1, "x", "cache")
    | under("slices.1.cache", layout="bshd", consecutive=True, index="index", fixed_scale="divisor")
    | {"slices.0.heads": 2, "slices.1.source.first_head": 2, "updated": np.int64([2])}
)

VALID = {
    "frequencies": v2(with_frequencies()),
    "axes": v2(with_axes()),
    "tables": v2(with_tables(), {"rotation.lookup": True}),
    "norm": v2(norm_backward(), BACKWARD),
    "cache": v2(float8_write((B, ROWS, H, D)), CACHED_V),
    **{make.__name__: make() for make in (reshaped, gated, joined, grid, backward, cache_write)},
}
CALLS = {kind: call for kind, (call, _) in VALID.items()}


@pytest.mark.parametrize("kind", VALID)
def test_a_valid_call_gives_the_right_values(kind):
    assert_gives(*VALID[kind])


def at(path, value):
    return attribute(**{path: value})


def without(kind, prefix, **added):
    return attribute(**{path: None for path in CALLS[kind].attributes if path.startswith(prefix)}, **added)


UNALIASED = {"aliases": {"old": None, "old_scales": None}}

# For each valid call: one fault, and the words that its error must hold. "..." stands for any text.
FAULTS = {
    "frequencies": [
        (arg(**dict.fromkeys(CALLS["frequencies"].args)) | at("slices.0.source.buffer", 0), "x is operand 0 of only 0"),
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
        (at("slices.0.source.buffer", 3) | arg(x=None), "x is operand 3 of only 3"),
        (at("slices.0.source.buffer", 2**32) | arg(x=None), "x is operand 4294967296"),
        (at("slices.0.target.buffer", 1), "the result is result 1 of only 1"),
        (at("slices.0.target.buffer", ABSENT), "the result is result -1"),
        (at("slices.0.heads", 0), "does not have 0 heads"),
        (at("slices.0.heads", 2), "does not have 2 heads"),
        (at("slices.0.heads", 2**63 - 1), "beyond int32"),
        (at("slices.0.source.first_head", -1), "x ... from head -1"),
        (at("slices.0.target.first_head", 2**63 - 1), "the result ... from head 9223372036854775807"),
        (at("rotation.positions", 3) | arg(positions=None), "positions is operand 3 of only 3"),
        (at("rotation.offset", -2) | arg(offset=None), "offset is operand -2"),
        (at("rotation.cos", 0), "frequencies exclude tables"),
        (at("rotation.lookup", True), "frequencies exclude tables"),
        (at("rotation.dim", 2 * D), "dim=32 does not fit x"),
        (at("rotation.dim", -D), "dim=-16"),
        (at("rotation.dim", 2**32 + D), "dim=4294967312 does not fit x"),
        (at("rotation.pair_distance", 0), "pairs that are 0 apart"),
        (at("rotation.pair_distance", 3), "pairs that are 3 apart"),
        (at("rotation.pair_distance", 2**62), "pairs that are 4611686018427387904 apart"),
        (at("rotation.sequence_row", 3), "the rows of the sequence and the heads"),
        (at("rotation.head_row", -1), "the rows of the sequence and the heads"),
        (at("rotation.head_row", 1), "the rows of the sequence and the heads"),
        (attribute(widened=np.int64([0])), "'widened' needs an entry for each buffer"),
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
            attribute(**under("rotation", lookup=False, offset="offset"))
            | arg(positions=None, offset=ints(1, 1, 1, 1, 1, 1)),
            "an offset ... only with lookup",
        ),
        (at("rotation.per_channel", True), "cos ... end in 16"),
        (at("rotation.lookup", False), "positions only with lookup"),
        (at("rotation.lookup", False) | arg(positions=None), "cos ... does not broadcast"),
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
        (at("slices.0.norm.weight_sums", 3), "gradient is result 3 of only 3"),
        (without("norm", "totals"), "do not write all of"),
    ],
    "cache": [
        (
            result(cache=zeros(B - 1, ROWS, H, D)) | {"aliases": {"old": None}},
            "cache ... does not match",
        ),
        (result(cache=zeros(B, ROWS, H, D)) | {"aliases": {"old": None}}, "only a float8 or int8 cache"),
        (arg(index=zeros(1, B, 1, 1, 1, 1)), "cache.index ... unsupported element type"),
        (arg(index=ints(1, B, S + 1, 1, 1, 1)), "cache.index ... does not broadcast"),
        (arg(divisor=zeros(1, 1, 1, H - 1, 1, 1)), "cache.scale ... does not broadcast"),
        (at("slices.1.source.first_head", 3), "x ... does not have 1 heads from head 3"),
        (at("slices.1.cache.index", 5) | arg(index=None), "cache.index is operand 5 of only 4"),
        (
            without("cache", "slices.1.cache", **{"slices.1.target.buffer": "y", "updated": np.int64([2, 3, 4])}),
            "slices overlap in result 0",
        ),
        (at("rotation.sequence_row", 0), "the cache ... does not match x"),
        (attribute(**under("slices.1.norm", eps=EPS, input="x")), "a cache write is a forward pass"),
    ],
    "reshaped": [
        (at("shapes", counted(X, FREQUENCIES.shape)), "'shapes' needs an entry for each buffer"),
        (at("shapes", np.int64([-1])), "'shapes' needs an entry"),
        (at("shapes", counted(X, FREQUENCIES.shape, (), ())), "'shapes' has more entries"),
        (at("shapes", counted((*X[:-1], 2 * D), FREQUENCIES.shape, ())), "x ... does not hold the 960 elements"),
        (at("shapes", counted((-1, -B, *X[2:]), FREQUENCIES.shape, ())), "'shapes' has a bad size"),
        (at("shapes", counted((2**62, *X[1:]), FREQUENCIES.shape, ())), "'shapes' has a bad size"),
        (at("shapes", None), "'orders' must list each dimension of x"),
        (at("orders", counted((0, 1, 2, 2, 4, 5), (), ())), "'orders' must list each dimension of x"),
        (at("orders", counted((0, 1, 2, 3, 5, 4), (), ())), "the last one last"),
        (without("reshaped", "rotation"), "'rotation' is missing"),
        (without("reshaped", "slices", updated=np.int64([0])), "there are no slices"),
        (without("reshaped", "slices.0.target"), "the result is result -1"),
        (at("rotation.dim", None), "'dim' is missing"),
        (at("slices.0.heads", None), "'heads' is missing"),
        (at("slices.0.rotates", 1), "'rotates' ... wrong type"),
        (at("slices.0.norm", True), "'norm' ... wrong type"),
        (at("rotation.positions", 2), "positions is operand 2 of only 2"),
    ],
    "gated": [
        (arg(extra=zeros(3)), "no attribute names operand 5"),
        (at("slices.0.multiplier", None), "no attribute names operand 4"),
        (at("slices.0.norm.bias", None), "no attribute names operand 3"),
        (result(extra=zeros(3)), "do not write all of the result [3]"),
        (at("slices.3.heads", 1), "does not know the attribute '3'"),
        (arg(multiplier=zeros(1, B, S - 1, 1, 1, 1)), "multiplier ... does not broadcast"),
        (arg(multiplier=zeros(1, B, S, H, 1, 1)), "multiplier ... must not vary by head"),
        (arg(bias=zeros(1, 1, 1, 1, 1, D - 1)), "norm.bias ... end in 16"),
        (arg(bias=zeros(1, B, 1, 1, 1, D)), "along vmap dimensions only"),
        (arg(weight=zeros(1, 1, 1, H, 4, D)), "norm.weight ... does not broadcast"),
        (at("slices.0.norm.moments", "multiplier"), "norm.moments ... end in 5"),
        (at("slices.0.norm.width", D // 2), "a norm over part of a head"),
        (at("slices.1.source.head_step", 3), "x ... does not have 2 heads from head 1"),
        (at("slices.1.source.head_step", 0), "x ... does not have 2 heads"),
        (at("slices.1.target.buffer", "q"), "slices overlap in result 0"),
    ],
    "joined": [
        (at("slices.0.follows", 0), "can only follow an earlier one"),
        (at("slices.1.follows", None), "the result ... does not match x"),
        (result(y=zeros(1, B, S - 1, H, 1, D)), "the result ... does not match x"),
        (result(y=zeros(1, B, S + 1, H, 1, D)), "do not write all of the result"),
        (arg(image=zeros(1, *X)), "must have the rank of x"),
    ],
    "grid": [
        (at("rotation.grid_width", 5), "column_cos ... a row for each of the grid's 5 columns"),
        (at("rotation.grid_width", -1), "grid_width must be positive"),
        (at("rotation.grid_width", 2**31), "within int32"),
        (at("rotation.grid_width", None), "cos ... end in 16"),
        (at("rotation.pair_distance", D // 2), "a grid's tables ... whole pairs"),
        (arg(column_sin=zeros(1, 1, 1, 1, 4, D)), "column_sin ... end in 8"),
        (arg(column_sin=zeros(1, 1, 1, 1, 4, D // 2, dtype="float16")), "column_sin ... unsupported element type"),
        (arg(column_cos=zeros(1, 1, 1, H, 4, D // 2)), "column_cos ... must not vary by head"),
    ],
    "backward": [
        (at("slices.0.norm.bias_sums", None), "goes with its weight or bias"),
        (result(bias_sums=zeros(1, 1, 1, 1, 2, D)), "does not match the weight's"),
        (result(bias_total=zeros(1, 1, 1, 1, 2, D)), "is not the sum of"),
        (without("backward", "totals.1"), "do not write all of"),
        (at("totals.1.total", None), "'total' is missing"),
    ],
    "cache_write": [
        (at("updated", None), "no attribute names operand 0"),
        (at("slices.0.cache.layout", "lb2gsd"), "'lb2gsd' has a letter that this build does not know"),
        (at("slices.0.cache.layout", "lb2shd"), "the cache ... in layout 'lb2shd' does not match x"),
        (at("slices.0.cache.layout", "lbbhsd"), "does not match x"),
        (at("slices.0.cache.layout", "b2hsd"), "does not match x"),
        (at("slices.0.cache.layout", "pb2hsd"), "does not match x"),
        (at("slices.0.cache.member", 2), "does not match x"),
        (at("slices.0.cache.fixed_scale", "index"), "takes a scale, and only one"),
        (at("slices.0.target.first_head", 1), "whole heads at a time"),
        (at("slices.0.source.first_channel", D + 1), "x ... does not have 16 channels from channel 17"),
        (at("slices.0.width", -2), "too wide"),
        (arg(layer=zeros(1, 1, 1, 1, 1, 1)), "cache.layer ... unsupported element type"),
        (result(scales=zeros(*CACHE[:-2], ROWS - 1, 1)) | UNALIASED, "the cache's scales ... does not match the cache"),
        (result(scales=zeros(*CACHE)) | UNALIASED, "the cache's scales ... does not match x"),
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


def test_slices_may_differ_in_their_tokens():
    """The ops never ask for this, but no check forbids it, so kernels must not take one slice's shape for all."""
    x, longer = normal(X), normal((1, B + 1, 4 * S, H, 1, D))
    args = {"x": x, "longer": longer, "frequencies": FREQUENCIES}
    index = np.arange(4 * S).reshape(-1, 1, 1, 1)
    expected = {
        "y": turned(x, *cos_sin(index[:S], FREQUENCIES)),
        "z": turned(longer, *cos_sin(index, FREQUENCIES)),
    }
    for first, second in (0, 1), (1, 0):
        slices = head_slice(first, "x", "y", rotates=True) | head_slice(second, "longer", "z", rotates=True)
        assert_gives(RotateV2(args, {"y": x, "z": longer}, ROTATION | slices), expected)


SECTIONS = {path[: path.rfind(".") + 1]: kind for kind, call in CALLS.items() for path in call.attributes}


@pytest.mark.parametrize("section", SECTIONS)
def test_an_option_from_a_later_release_is_refused_at_any_depth(section):
    call = CALLS[SECTIONS[section]].but(**at(f"{section}novelty", True))
    assert_names(call, "does not know the attribute 'novelty' ... upgrade jax_rope")


def test_so_is_an_operand_from_a_later_release():
    call = CALLS["gated"].but(**arg(sink=zeros(3)), **at("slices.0.sink", "sink"))
    assert_names(call, "does not know the attribute 'sink'")


def mutated(call, rng):
    """The call with one flag or number changed, mostly to something plausible."""
    values = {path: np.array(call.encoded(value)) for path, value in call.attributes.items()}
    path = rng.choice([path for path, value in values.items() if value.dtype.kind != "U"])
    value = values[path]
    if value.dtype == bool:
        return call.but(attributes={path: not value})
    extremes = [np.nan, np.inf, -1e300] if value.dtype.kind == "f" else [2**31, -(2**63), 2**63 - 1]
    value.flat[rng.integers(value.size)] = rng.choice(extremes) if rng.random() < 0.2 else rng.integers(-1, 4)
    return call.but(attributes={path: value[()]})


def test_random_attributes_give_a_result_or_an_error():
    """A stray access that does not crash shows under ASan or compute-sanitizer."""
    rng = np.random.default_rng(0)
    assert {outcome(mutated(call, rng)) for call in CALLS.values() for _ in range(25)} == {"a result", "an error"}
    for valid in VALID.values():
        assert_gives(*valid)


def test_a_cache_that_xla_moved_keeps_its_other_rows():
    call, expected = VALID["cache_write"]
    old = {"old": zeros(*CACHE, dtype="int8") + 5, "old_scales": zeros(*CACHE[:-1], 1) + 7}
    written = expected["scales"] != 0
    kept = {"cache": np.where(written, expected["cache"], 5), "scales": np.where(written, expected["scales"], 7)}
    assert_gives(call.but(args=old, aliases=dict.fromkeys(old)), kept)
