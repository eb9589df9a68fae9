"""Checks the hidden state, weights and biases of `project_qkv`, and reads the heads from them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax import Array

from jax_rope._base.checks import as_floats, one_of
from jax_rope._canonical.layout import Layout
from jax_rope._canonical.packing import HeadOptions
from jax_rope._canonical.qkv_input import QKV, QkvInput, read_input
from jax_rope._jax import mesh
from jax_rope._ops.projection.xla_matmul import Linear

WeightLayout = Literal["ehd", "hed", "hde"]
_SHAPES = {"ehd": "[E, heads * D] or [E, heads, D]", "hed": "[heads, E, D]", "hde": "[heads * D, E] or [heads, D, E]"}


def checked_linear(x: object, weights: object, bias: object, layout: Layout, weight_layout: object) -> Linear:
    order = "ehd" if weight_layout is None else one_of(weight_layout, "weight_layout", tuple(_SHAPES))
    hidden, tokens = as_floats(x, "x"), layout.letters[:-1].replace("h", "")
    if hidden.ndim != len(tokens) + 1:
        raise ValueError(
            f"x has shape {hidden.shape}, but in layout {layout.letters!r} it must be "
            f"[{', '.join(tokens.upper())}, E]. Without a batch, pass layout='shd'; for more dimensions, use jax.vmap."
        )
    if not isinstance(weights, tuple | list):
        if isinstance(bias, tuple | list):
            raise TypeError("weights is one packed array, so bias must be too. Join the three with pack_qkv.")
        packed = _checked_weight(weights, "weights", hidden, order)
        return Linear(x=hidden, weights=(packed,), biases=(_checked_bias(bias, "weights", packed),))
    if len(weights) != len(QKV):
        raise ValueError(f"weights must be one packed array or the three (wq, wk, wv), got {len(weights)} arrays.")
    biases = [None] * len(QKV) if bias is None else bias
    if not isinstance(biases, tuple | list) or len(biases) != len(QKV):
        raise TypeError("weights is (wq, wk, wv), so bias must be a tuple of three as well, of which any may be None.")
    borrows = borrows_kv(weights)
    if borrows and jax.tree.leaves(biases[1:]):
        raise ValueError("weights is (wq, None, None), so k and v can have no bias. Pass bias=(bq, None, None).")
    names = [f"w{letter} of weights" for letter in ("q" if borrows else QKV)]
    own = tuple(_checked_weight(each, name, hidden, order) for each, name in zip(weights, names, strict=False))
    return Linear(x=hidden, weights=own, biases=tuple(map(_checked_bias, biases, names, own)))


def borrows_kv(weights: object) -> bool:
    return isinstance(weights, tuple | list) and all(each is None for each in weights[1:])


def _checked_weight(value: object, name: str, x: Array, order: str) -> Array:
    """The result has E first."""
    weight = as_floats(value, name)
    hidden_dims = {2: {"ehd": 0, "hde": 1}, 3: {each: each.index("e") for each in _SHAPES}}.get(weight.ndim, {})
    fitting = [each for each, dim in hidden_dims.items() if weight.shape[dim] == x.shape[-1]]
    if order not in fitting:
        raise ValueError(
            f"{name} has shape {weight.shape}, but with weight_layout={order!r} must be {_SHAPES[order]}, where x of "
            f"shape {x.shape} makes E {x.shape[-1]}."
            + "".join(f" It would fit weight_layout={each!r}." for each in fitting)
        )
    dtypes = [jax.dtypes.canonicalize_dtype(array.dtype) for array in (x, weight)]
    if dtypes[0] != dtypes[1]:
        raise TypeError(f"x has dtype {dtypes[0]}, but {name} has {dtypes[1]}. Cast them to one with astype.")
    return weight if order == "ehd" else jnp.moveaxis(weight, hidden_dims[order], 0)


def _checked_bias(value: object, name: str, weight: Array) -> Array | None:
    bias = None if value is None else as_floats(value, f"The bias for {name}")
    if bias is not None and bias.shape != weight.shape[1:]:
        raise ValueError(
            f"The bias for {name} has shape {bias.shape}, but must have shape {weight.shape[1:]}: that of its weight, "
            "less E."
        )
    return bias


def in_layout_order(layout: Layout, tokens: Sequence[int], rest: Sequence[int]) -> list[int]:
    """Order a product's dimensions, those of x's tokens and then those of the weight, as the layout has them."""
    place = layout.letters.index("h") if len(rest) > 1 else len(tokens)
    return [*tokens[:place], *rest[:-1], *tokens[place:], rest[-1]]


def read_heads(linear: Linear, options: HeadOptions, layout: Layout) -> QkvInput:
    shapes = [in_layout_order(layout, linear.x.shape[:-1], weight.shape[1:]) for weight in linear.weights]
    products = [cast(Array, jax.ShapeDtypeStruct(shape, linear.x.dtype)) for shape in shapes]
    heads = read_input(products, options, layout, "x @ weights")
    if len(set(heads.counts[1:])) > 1:
        raise ValueError(
            f"wk and wv must have equally many heads, but weights has shapes {[w.shape for w in linear.weights]}."
        )
    return heads


def as_matrices(linear: Linear, options: HeadOptions, layout: Layout) -> tuple[Linear, HeadOptions]:
    """Flatten the weights' heads, so that no layout needs a transpose, and return options that state their heads."""
    heads = read_heads(linear, options, layout)
    if len(set(heads.widths[:2])) > 1:  # Only arrays that show their heads may differ so.
        return linear, options

    def flat(array: Array, start: int) -> Array:
        shape = (*array.shape[:start], math.prod(array.shape[start:]))
        return mesh.reshape(array, shape, mesh.spec_of(array)[: start + 1])

    weights = tuple(flat(weight, 1) for weight in linear.weights)
    biases = jax.tree.map(lambda bias: flat(bias, 0), linear.biases)
    stated = dataclasses.replace(options, heads=heads.counts[0], kv_heads=heads.counts[-1])
    return Linear(x=linear.x, weights=weights, biases=biases), stated


def align_shardings(linear: Linear) -> Linear:
    """Under Explicit axes, gather x once wherever the products need it, and shard each bias as its weight is."""
    device_mesh, specs = mesh.mesh_of(linear), [mesh.spec_of(weight) for weight in linear.weights]
    over_heads = mesh.axes_in([axes for spec in specs for axes in spec[1:]])
    *token_axes, hidden_axes = mesh.spec_of(linear.x)
    wanted = [None if mesh.axes_in([axes]) & over_heads else axes for axes in token_axes]
    wanted.append(hidden_axes if all(spec[0] == hidden_axes for spec in specs) else None)
    biases = tuple(
        None if bias is None else mesh.reshard(bias, spec[1:], device_mesh)
        for bias, spec in zip(linear.biases, specs, strict=True)
    )
    return Linear(x=mesh.reshard(linear.x, wanted, device_mesh), weights=linear.weights, biases=biases)
