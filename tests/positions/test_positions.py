"""`packed_positions` and `grid_positions`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import named
from helpers import (
    assert_close,
    assert_same_bits,
    compile_for,
    integers,
    normal,
    run,
)

from jax_rope import (
    apply_rope,
    grid_positions,
    packed_positions,
)

LOWEST, HIGHEST = -(2**31), 2**31 - 1


def boundaries(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


MANY = boundaries(integers((3001,), 0, 40))

# cu_seqlens, total_tokens, offsets
PACKED = {
    "one sequence": (boundaries([7]), 7, None),
    "one token each": (boundaries([1] * 9), 9, None),
    "padding": (boundaries([3, 0, 4]), 12, None),
    "padding gets no offset": (boundaries([3, 0, 4]), 12, np.int32([10, 20, -30])),
    "only padding": (boundaries([0, 0]), 3, np.int32([4, 5])),
    "thousands of sequences": (MANY, int(MANY[-1]) + 1031, integers((3001,))),
    "uint8": (np.uint8([0, 100, 250]), 300, np.uint8([200, 255])),
}

# grid_thw, merge_size, total_tokens
GRIDS = {
    "one image": ([[1, 3, 5]], 1, 15),
    "merged": ([[1, 4, 6], [1, 2, 2]], 2, 28),
    "video": ([[3, 6, 3], [2, 3, 9]], 3, 108),
    "padding": ([[1, 2, 4], [2, 2, 2]], 2, 21),
    "empty grids": ([[0, 0, 0], [1, 2, 2], [0, 4, 4], [1, 0, 2], [1, 4, 2], [0, 0, 0]], 2, 14),
    "a large image": ([[1, 2, 2], [2, 146, 94]], 2, 27_500),
    "over a thousand images": (integers((1500, 3), 1, 4) * np.int32([1, 2, 2]), 2, 60_000),
}


@pytest.mark.parametrize(**named(PACKED))
def test_traced_packed_positions(implementation, case):
    cu_seqlens, total, offsets = case

    def op(cu_seqlens, offsets):
        return packed_positions(cu_seqlens, total, offsets=offsets, implementation=implementation)

    expected = oracle.packed_positions(cu_seqlens, total, offsets)
    assert_same_bits(run(implementation, op, cu_seqlens, offsets), expected.astype(np.int32))


@pytest.mark.parametrize(**named(GRIDS))
def test_traced_grid_positions(implementation, case):
    grids, merge_size, total = case

    def op(grids):
        return grid_positions(grids, merge_size, total_tokens=total, implementation=implementation)

    expected = oracle.grid_positions(grids, merge_size, total)
    assert_same_bits(run(implementation, op, np.int32(grids)), expected.astype(np.int32))


@pytest.mark.parametrize("as_given", [list, np.int64, jnp.asarray])
def test_concrete_arguments(implementation, as_given):
    packed = packed_positions(as_given([0, 2, 5]), 6, offsets=as_given([1, 0]), implementation=implementation)
    assert packed.tolist() == [1, 2, 0, 1, 2, 0]
    grid = grid_positions(as_given([[1, 2, 4]]), 2, implementation=implementation)
    assert grid.tolist() == [[0, 0, 1, 1, 0, 0, 1, 1], [0, 1, 0, 1, 2, 3, 2, 3]]


def test_traced_int64_arguments(implementation, x64):
    def op(cu_seqlens, grids):
        return (
            packed_positions(cu_seqlens, 5, implementation=implementation),
            grid_positions(grids, total_tokens=5, implementation=implementation),
        )

    packed, grid = run(implementation, op, np.int64([0, 2, 5]), np.int64([[1, 2, 2]]), kernels=2)
    assert (packed.tolist(), grid.tolist()) == ([0, 1, 0, 1, 2], [[0, 0, 1, 1, 0], [0, 1, 0, 1, 0]])


def test_a_traced_side_that_merge_size_does_not_divide_is_floored(implementation):
    grids = np.int32([[1, 5, 3], [1, 2, 2]])
    ids = run(implementation, lambda g: grid_positions(g, 2, total_tokens=19, implementation=implementation), grids)
    np.testing.assert_array_equal(ids, oracle.grid_positions([[1, 4, 2], [1, 2, 2]], 2, 19))


def test_traced_arguments_longer_than_total_tokens_are_cut(implementation):
    def op(cu_seqlens, grids):
        return (
            packed_positions(cu_seqlens, 5, implementation=implementation),
            grid_positions(grids, total_tokens=5, implementation=implementation),
        )

    packed, grid = run(implementation, op, np.int32([0, 2, HIGHEST]), np.int32([[9, 2, 300]]), kernels=2)
    assert (packed.tolist(), grid.tolist()) == ([0, 1, 0, 1, 2], [[0] * 5, [0, 1, 2, 3, 4]])


def test_vmap(implementation):
    cu_seqlens = np.int32([[0, 2, 5], [0, 0, 6], [0, 1, 2]])
    offsets = integers((4, 2))
    grids = np.int32([[[1, 2, 2], [1, 2, 4]], [[2, 2, 2], [0, 0, 0]], [[1, 4, 2], [1, 2, 2]]])

    def packed(cu_seqlens, offsets):
        return packed_positions(cu_seqlens, 6, offsets=offsets, implementation=implementation)

    def grid(grids):
        return grid_positions(grids, 2, total_tokens=13, implementation=implementation)

    nested = jax.vmap(jax.vmap(packed, (None, 0)), (1, None))
    expected = [[oracle.packed_positions(c, 6, o) for o in offsets] for c in cu_seqlens]
    np.testing.assert_array_equal(run(implementation, nested, cu_seqlens.T, offsets), expected)
    expected = [oracle.grid_positions(g, 2, 13) for g in grids]
    np.testing.assert_array_equal(run(implementation, jax.vmap(grid, 1), grids.swapaxes(0, 1)), expected)


def test_a_packed_batch_equals_its_sequences_one_by_one(implementation):
    x, cu_seqlens = normal((12, 3, 16)), boundaries([4, 1, 0, 7])

    def op(x, cu_seqlens):
        positions = packed_positions(cu_seqlens, len(x), implementation=implementation)
        return apply_rope(x, positions, layout="shd", implementation=implementation)

    expected = np.concatenate([oracle.rotate(part, layout="shd") for part in np.split(x, cu_seqlens[1:-1])])
    assert_close(run(implementation, op, x, cu_seqlens, kernels=2), expected)


def test_empty_positions(implementation):
    def program(cu_seqlens, grids):
        return [
            (
                packed_positions(cu_seqlens, total, implementation=implementation),
                grid_positions(grids, total_tokens=total, implementation=implementation),
            )
            for total in (0, 3)
        ]

    expected = [(np.zeros(total, np.int32), np.zeros((2, total), np.int32)) for total in (0, 3)]
    assert_same_bits(jax.jit(program)(np.int32([0]), np.zeros((0, 3), np.int32)), expected)


@pytest.mark.parametrize(
    **named(
        {
            "empty sequences": ([0, 1, 0, 1, 2], [0, 0, 2, 2, 5, 5], None),
            "offsets": ([5, 6, 9], [0, 2, 3], [5, 9]),
        }
    )
)
def test_packed_sequences(implementation, case):
    expected, cu_seqlens, offsets = case
    op = partial(packed_positions, total_tokens=len(expected), offsets=offsets, implementation=implementation)
    assert op(cu_seqlens).tolist() == expected
    assert run(implementation, op, np.int32(cu_seqlens)).tolist() == expected


def test_skewed_packing_needs_no_padded_grid(implementation):
    cu_seqlens = np.cumsum([0, 32768] + [16] * 2048, dtype=np.int32)
    compiled = compile_for(partial(packed_positions, total_tokens=65536, implementation=implementation), cu_seqlens)
    np.testing.assert_array_equal(compiled(cu_seqlens), oracle.packed_positions(cu_seqlens, 65536))
    assert compiled.memory_analysis().temp_size_in_bytes < 2049 * 32768 / 10
