"""The ways people write RoPE in jax.numpy. XLA compiles them very differently, so each job tries several."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .inputs import rope_of
from .shapes import Case, Model
from .timing import Arrays, Function

Array = jax.Array
Spelling = Callable[[Array, Array, Array], Array]
MERGE = 2  # patches on each side of a vision token


# Tables with one column for each pair.


def split(x: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def flip(x: Array, cos: Array, sin: Array) -> Array:
    halves = x.reshape(*x.shape[:-1], 2, -1)
    turned = halves * cos[..., None, :] + jnp.flip(halves, -2) * jnp.stack([-sin, sin], -2)
    return turned.astype(x.dtype).reshape(x.shape)


def doubled_tables(x: Array, cos: Array, sin: Array) -> Array:
    return rotate_half(x, *(jnp.concatenate([table, table], -1).astype(x.dtype) for table in (cos, sin)))


def strided(x: Array, cos: Array, sin: Array) -> Array:
    a, b = x[..., 0::2], x[..., 1::2]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype).reshape(x.shape)


def pair_flip(x: Array, cos: Array, sin: Array) -> Array:
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    turned = pairs * cos[..., None] + jnp.flip(pairs, -1) * jnp.stack([-sin, sin], -1)
    return turned.astype(x.dtype).reshape(x.shape)


def complex_product(x: Array, cos: Array, sin: Array) -> Array:
    pairs = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, 2)
    turned = jax.lax.complex(pairs[..., 0], pairs[..., 1]) * jax.lax.complex(cos, sin)
    return jnp.stack([turned.real, turned.imag], -1).astype(x.dtype).reshape(x.shape)


# Tables with one column for each channel.


def rotate_half(x: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(x, 2, -1)
    return (x * cos + jnp.concatenate([-b, a], -1) * sin).astype(x.dtype)


def wide_split(x: Array, cos: Array, sin: Array) -> Array:
    (a, b), (cos_a, cos_b), (sin_a, sin_b) = (jnp.split(array, 2, -1) for array in (x, cos, sin))
    return jnp.concatenate([a * cos_a - b * sin_a, b * cos_b + a * sin_b], -1).astype(x.dtype)


def wide_flip(x: Array, cos: Array, sin: Array) -> Array:
    halves, cos, sin = (array.reshape(*array.shape[:-1], 2, -1) for array in (x, cos, sin))
    signs = np.array([[-1], [1]], x.dtype)
    return (halves * cos + jnp.flip(halves, -2) * signs * sin).astype(x.dtype).reshape(x.shape)


def wide_pair_flip(x: Array, cos: Array, sin: Array) -> Array:
    partners = jnp.flip(x.reshape(*x.shape[:-1], -1, 2), -1) * np.array([-1, 1], x.dtype)
    return (x * cos + partners.reshape(x.shape) * sin).astype(x.dtype)


PER_PAIR = {"half": (split, flip, doubled_tables), "interleaved": (strided, pair_flip, complex_product)}
PER_CHANNEL = {"half": (rotate_half, wide_flip, wide_split), "interleaved": (wide_pair_flip,)}


def within(turned: slice, spelling: Spelling, *, update: bool = False) -> Spelling:
    """Turn some channels of each head; put the head together by concatenation, or with `.at[].set`."""

    def partial(x: Array, cos: Array, sin: Array) -> Array:
        if turned.stop - turned.start == x.shape[-1]:
            return spelling(x, cos, sin)
        span = spelling(x[..., turned], cos, sin)
        if update:
            return x.at[..., turned].set(span)
        return jnp.concatenate([x[..., : turned.start], span, x[..., turned.stop :]], -1)

    return partial


def rms_norm(x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


def cos_sin(model: Model, positions: Array, inv_freq: Array) -> tuple[Array, Array]:
    """The usual float32 recipe."""
    axes = rope_of(model).axes
    per_pair = positions[..., None] if axes is None else jnp.moveaxis(positions, 0, -1)[..., jnp.array(axes)]
    angles = per_pair.astype(jnp.float32) * inv_freq
    return jnp.cos(angles), jnp.sin(angles)


def tables_of(model: Model, inputs: Arrays, dtype: str) -> dict[str, Array]:
    """The tables of `rope_inputs`, worked out in the program from its positions and `inv_freq`."""
    tables = dict(zip(("cos", "sin"), cos_sin(model, inputs["positions"], inputs["inv_freq"]), strict=True))
    for name, table in list(tables.items()):
        wide = jnp.concatenate([table, table], -1) if model.pairing == "half" else jnp.repeat(table, 2, -1)
        tables[f"wide_{name}"] = wide.astype(dtype)
    return tables


def packed_positions(cu_seqlens: Array, tokens: int) -> Array:
    index = jnp.arange(tokens)
    return index - cu_seqlens[jnp.searchsorted(cu_seqlens, index, side="right", method="scan_unrolled") - 1]


def grid_positions(grid_thw: Array, tokens: int, search: str = "scan_unrolled") -> Array:
    sizes = grid_thw.prod(-1)
    starts = jnp.cumsum(sizes) - sizes
    grid = jnp.searchsorted(starts, jnp.arange(tokens), side="right", method=search) - 1
    height, width = grid_thw[grid, 1], grid_thw[grid, 2]
    block, inner = jnp.divmod((jnp.arange(tokens) - starts[grid]) % (height * width), MERGE * MERGE)
    block_row, block_column = jnp.divmod(block, width // MERGE)
    return jnp.stack([block_row * MERGE + inner // MERGE, block_column * MERGE + inner % MERGE])


def split_qkv(model: Model, qkv: Array) -> list[Array]:
    heads = qkv.reshape(*qkv.shape[:2], -1, model.head_dim)
    return jnp.split(heads, [model.heads, model.heads + model.kv_heads], 2)


def store(cache: Array, rows: Array, token: Array) -> Array:
    """Write one token of each sequence, each at its own row; or any number, from one row for all."""
    if rows.ndim == 0:
        return jax.lax.dynamic_update_slice_in_dim(cache, token, rows, 1)
    hints = {"indices_are_sorted": True, "unique_indices": True, "mode": "promise_in_bounds"}
    return cache.at[jnp.arange(len(cache)), rows].set(token[:, 0], **hints)


def spell(case: Case, spelling: Spelling, tables: str, update: bool, inputs: Arrays) -> tuple[Array, ...]:
    """The whole of a case. `tables` is the prefix of ready-made tables."""
    model = case.model
    q, k, *v = split_qkv(model, inputs["qkv"]) if case.packed else (inputs["q"], inputs["k"])
    if case.norm:
        q, k = rms_norm(q, inputs["q_weight"]), rms_norm(k, inputs["k_weight"])
    cos, sin = (jnp.expand_dims(inputs[tables + name], case.layout.index("h")) for name in ("cos", "sin"))
    q, k = (within(model.turned(x.shape[-1]), spelling, update=update)(x, cos, sin) for x in (q, k))
    if not case.cache_rows:
        return q, k, *v
    return q, *(store(inputs[name], inputs["cache_index"], new) for name, new in (("k_cache", k), ("v_cache", *v)))


def choices(pairing: str, *, few: bool = False) -> list[tuple[Spelling, str]]:
    """Each spelling with the prefix of its tables; with `few`, the three that are most often fastest."""
    per_pair, per_channel = PER_PAIR[pairing][: 2 if few else 3], PER_CHANNEL[pairing][: 1 if few else 2]
    return [(spelling, "") for spelling in per_pair] + [(spelling, "wide_") for spelling in per_channel]


def spellings(case: Case, *, few: bool = False) -> dict[str, Function]:
    """Every spelling of a case by name."""
    updates = (False, True) if case.inplace and case.model.span else (False,)
    return {
        f"jnp/{spelling.__name__}{'+set' * update}": functools.partial(spell, case, spelling, tables, update)
        for spelling, tables in choices(case.model.pairing, few=few)
        for update in updates
    }
