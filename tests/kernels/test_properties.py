"""Seeded property tests of the native kernels, over shapes, layouts, dtypes and options."""

import jax
import numpy as np
import oracle
from checks import Norm, check_cache, check_qkv, check_rope, check_tables
from helpers import DTYPES, LAYOUTS, PAIRINGS, assert_close, assert_same_bits, integers, normal, run, shape_in
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_rope import Rope, apply_rope, grid_positions, packed_positions

int32s = st.integers(-(2**31), 2**31 - 1)
norms = st.none() | st.builds(
    Norm,
    weight=st.sampled_from(["float32", "bfloat16", None]),
    eps=st.sampled_from([1e-6, 0.1]),
    weight_offset=st.sampled_from([0.0, 1.0]),
)


@st.composite
def geometries(draw, layouts=LAYOUTS):
    """Sizes, a layout, and where the pairs are."""
    pairing = draw(st.sampled_from(PAIRINGS))
    blocks = draw(st.integers(1, 3)) if pairing == "half" else 1
    dim = 2 * blocks * draw(st.sampled_from([2, 3, 4, 5, 8, 12, 16, 32]))
    rest = draw(st.sampled_from([0, 0, 1, 4, 8, 16]))
    return {
        "b": draw(st.integers(1, 3)),
        "s": draw(st.sampled_from([1, 2, 7, 33])),
        "d": dim + rest,
        "layout": draw(st.sampled_from(layouts)),
        "dim": dim,
        "pairing": pairing,
        "blocks": blocks,
        "span": draw(st.sampled_from(["front", "back"])) if rest else None,
    }


@st.composite
def cases(draw, layouts=LAYOUTS, columns_per_pair=1):
    """A geometry, with the options that every op takes."""
    case = draw(geometries(layouts))
    columns, axis_count = columns_per_pair * case["dim"] // 2, draw(st.integers(1, 3))
    if 1 < axis_count <= columns:
        case["axes"] = tuple(np.random.default_rng(columns).permutation(np.arange(columns) % axis_count).tolist())
    return case | {
        "dtype": draw(st.sampled_from(DTYPES)),
        "positions": draw(st.sampled_from(["batched", "one row", "shared", None])),
        "scale": draw(st.sampled_from([1.0, 0.3])),
    }


head_counts = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)
packed_cases = cases([layout for layout in LAYOUTS if "h" in layout])
grouped_heads = st.builds(lambda group, kv: (group * kv, kv), st.integers(1, 4), st.integers(1, 3))
packings = st.sampled_from(["concat", "grouped"])


@settings(max_examples=40)
@given(cases(), head_counts, norms, st.booleans(), st.integers(-500, 500))
def test_apply_rope_and_its_transpose_equal_the_oracle(case, heads, norm, inplace, offset):
    check_rope("native", heads=heads, norm=norm, inplace=inplace, offset=offset, **case)


@settings(max_examples=25)
@given(st.data(), st.sampled_from(["pair", "channel"]), head_counts, st.sampled_from(DTYPES), st.booleans())
def test_tables_and_their_transpose_equal_the_oracle(data, per, heads, table_dtype, inplace):
    case = data.draw(cases(columns_per_pair=1 if per == "pair" else 2))
    check_tables("native", per=per, heads=heads, rows=case["s"], table_dtype=table_dtype, inplace=inplace, **case)


@settings(max_examples=25)
@given(packed_cases, grouped_heads, packings, st.tuples(norms, norms))
def test_qkv_and_its_gradients_equal_the_oracle(case, heads, packing, norm):
    check_qkv("native", heads=heads, packing=packing, norm=norm, **case)


@settings(max_examples=25)
@given(
    cases(["bshd", "shd"]),
    grouped_heads,
    st.none() | packings,
    st.tuples(norms, norms),
    st.sampled_from([None, "bfloat16", "float32", "float8_e4m3fn"]),
    st.none() | st.integers(-1, 6),
)
def test_cache_equals_the_oracle(case, heads, packing, norm, cache_dtype, index):
    check_cache("native", heads=heads, packing=packing, norm=norm, cache_dtype=cache_dtype, cache_index=index, **case)


def array_and_rotation(geometry, seed=0):
    layout, sizes = geometry["layout"], {size: geometry[size] for size in "bsd"}
    rope = Rope(geometry["dim"], **{field: geometry[field] for field in ("pairing", "blocks", "span")})
    x = normal(shape_in(layout, **sizes), seed=seed)
    return x, lambda x, **options: apply_rope(x, rope=rope, layout=layout, **options)


@settings(max_examples=12)
@given(geometries(), int32s, st.sampled_from([1.0, 0.25, 3.0]))
def test_inverse_undoes(geometry, offset, scale):
    x, rotate = array_and_rotation(geometry)

    def there_and_back(x, offset):
        return rotate(rotate(x, offset=offset, scale=scale), offset=offset, scale=scale, inverse=True)

    assert_close(run("native", there_and_back, x, np.int32(offset), kernels=2), x, tolerance=1e-5)


@settings(max_examples=12)
@given(geometries(), int32s, int32s, int32s)
def test_scores_depend_on_distance_alone(geometry, q_position, k_position, shift):
    (q, rotate), (k, _) = array_and_rotation(geometry), array_and_rotation(geometry, seed=1)
    positions = [np.full(geometry["s"], position, np.int32) for position in (q_position, k_position)]
    program = jax.jit(lambda x, positions, shift: rotate(x, positions=positions, offset=shift))

    def scores(shift):
        turned = (oracle.f64(program(x, p, np.int32(shift))) for x, p in zip((q, k), positions, strict=True))
        return np.einsum("...d,...d", *turned)

    lengths = np.linalg.norm(q, axis=-1) * np.linalg.norm(k, axis=-1)
    assert np.all(np.abs(scores(shift) - scores(0)) <= 1e-5 * lengths)


@jax.jit
def both_packed(cu_seqlens, offsets):
    return [packed_positions(cu_seqlens, 300, offsets=offsets, implementation=i) for i in ("native", "xla")]


@jax.jit
def both_grids(grids):
    return [grid_positions(grids, 2, total_tokens=300, implementation=i) for i in ("native", "xla")]


@given(st.lists(st.integers(0, 50), min_size=6, max_size=6))
def test_packed_positions_equal_the_oracle(lengths):
    cu_seqlens, offsets = np.cumsum([0, *lengths], dtype=np.int32), integers((6,))
    expected = oracle.packed_positions(cu_seqlens, 300, offsets).astype(np.int32)
    assert_same_bits(both_packed(cu_seqlens, offsets), [expected] * 2)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 9)), min_size=3, max_size=3))
def test_grid_positions_equal_the_oracle(grids):
    assert_same_bits(both_grids(np.int32(grids)), [oracle.grid_positions(grids, 2, 300).astype(np.int32)] * 2)


nonsense = st.integers(-5, 400) | st.sampled_from([-(2**31), 2**16, 2**30, 2**31 - 1])


@given(st.lists(nonsense, min_size=9, max_size=9))
def test_nonsense_in_traced_operands_gives_a_repeatable_result(values):
    """What it gives is unspecified. The sanitizer builds show that no stray memory was touched."""
    cu_seqlens, offsets, grids = np.int32(values[:7]), integers((6,)), np.int32(values).reshape(3, 3)
    assert_same_bits(both_packed(cu_seqlens, offsets), both_packed(cu_seqlens, offsets))
    assert_same_bits(both_grids(grids), both_grids(grids))
