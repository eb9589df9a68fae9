"""Checks the hidden state, weights and biases of `project_qkv`, and reads the heads from them."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, cast

import jax
from jax import Array

from jax_rope._base.checks import as_floats, one_of
from jax_rope._canonical.layout import Layout
from jax_rope._canonical.norms import checked_input_norm
from jax_rope._canonical.packing import HeadOptions
from jax_rope._canonical.qkv_input import QKV, QkvInput, read_input
from jax_rope._jax import mesh
from jax_rope._ops.projection.xla_matmul import Linear, hidden_dim

WeightLayout = Literal["ehd", "hed", "hde"]
_SHAPES = {"ehd": "[E, heads * D] or [E, heads, D]", "hed": "[heads, E, D]", "hde": "[heads * D, E] or [heads, D, E]"}


def checked_linear(
    x: object, weights: object, bias: object, input_norm: object, layout: Layout, weight_layout: object
) -> Linear:
    order = "ehd" if weight_layout is None else one_of(weight_layout, "weight_layout", tuple(_SHAPES))
    hidden, tokens = as_floats(x, "x"), layout.letters[:-1].replace("h", "")
    if hidden.ndim != len(tokens) + 1:
        raise ValueError(
            f"x has shape {hidden.shape}, but in layout {layout.letters!r} it must be "
            f"[{', '.join(tokens.upper())}, E]. Without a batch, pass layout='shd'; for more dimensions, use jax.vmap."
        )
    given = _named_weights(weights, bias)
    own = tuple(_checked_weight(weight, name, hidden, order) for name, weight, _ in given)
    norm = checked_input_norm(input_norm, hidden.shape[-1])
    linear = Linear(x=hidden, weights=own, biases=(), input_norm=norm, weight_layout=order)
    shapes = [linear.of_columns(weight.shape) for weight in own]
    biases = tuple(_checked_bias(bias, name, shape) for (name, _, bias), shape in zip(given, shapes, strict=True))
    return dataclasses.replace(linear, biases=biases)


def _named_weights(weights: object, bias: object) -> list[tuple[str, object, object]]:
    """Each weight's name for errors, the weight, and its bias."""
    if not isinstance(weights, tuple | list):
        if isinstance(bias, tuple | list):
            raise TypeError("weights is one packed array, so bias must be too. Join the three with pack_qkv.")
        return [("weights", weights, bias)]
    if len(weights) != len(QKV):
        raise ValueError(f"weights must be one packed array or the three (wq, wk, wv), got {len(weights)} arrays.")
    biases = [None] * len(QKV) if bias is None else bias
    if not isinstance(biases, tuple | list) or len(biases) != len(QKV):
        raise TypeError("weights is (wq, wk, wv), so bias must be a tuple of three as well, of which any may be None.")
    borrows = borrows_kv(weights)
    if borrows and jax.tree.leaves(biases[1:]):
        raise ValueError("weights is (wq, None, None), so k and v can have no bias. Pass bias=(bq, None, None).")
    names = [f"w{letter} of weights" for letter in ("q" if borrows else QKV)]
    return list(zip(names, weights, biases, strict=False))


def borrows_kv(weights: object) -> bool:
    return isinstance(weights, tuple | list) and all(each is None for each in weights[1:])


def _checked_weight(value: object, name: str, x: Array, order: str) -> Array:
    weight = as_floats(value, name)
    possible = {2: ["ehd", "hde"], 3: list(_SHAPES)}.get(weight.ndim, [])
    fitting = [each for each in possible if weight.shape[hidden_dim(each, weight.ndim)] == x.shape[-1]]
    if order not in fitting:
        raise ValueError(
            f"{name} has shape {weight.shape}, but with weight_layout={order!r} must be {_SHAPES[order]}, where x of "
            f"shape {x.shape} makes E {x.shape[-1]}."
            + "".join(f" It would fit weight_layout={each!r}." for each in fitting)
        )
    dtypes = [jax.dtypes.canonicalize_dtype(array.dtype) for array in (x, weight)]
    if dtypes[0] != dtypes[1]:
        raise TypeError(f"x has dtype {dtypes[0]}, but {name} has {dtypes[1]}. Cast them to one with astype.")
    return weight


def _checked_bias(value: object, name: str, shape: tuple[int, ...]) -> Array | None:
    bias = None if value is None else as_floats(value, f"The bias for {name}")
    if bias is not None and bias.shape != shape:
        raise ValueError(
            f"The bias for {name} has shape {bias.shape}, but must have shape {shape}: that of its weight, less E."
        )
    return bias


def in_layout_order(layout: Layout, tokens: Sequence[int], rest: Sequence[int]) -> list[int]:
    """Order a product's dimensions, those of x's tokens and then those of the weight, as the layout has them."""
    place = layout.letters.index("h") if len(rest) > 1 else len(tokens)
    return [*tokens[:place], *rest[:-1], *tokens[place:], rest[-1]]


def read_heads(linear: Linear, options: HeadOptions, layout: Layout) -> QkvInput:
    shapes = [in_layout_order(layout, linear.x.shape[:-1], linear.of_columns(each.shape)) for each in linear.weights]
    products = [cast(Array, jax.ShapeDtypeStruct(shape, linear.x.dtype)) for shape in shapes]
    heads = read_input(products, options, layout, "x @ weights")
    if len(set(heads.counts[1:])) > 1:
        raise ValueError(
            f"wk and wv must have equally many heads, but weights has shapes {[w.shape for w in linear.weights]}."
        )
    return heads


def align_shardings(linear: Linear) -> Linear:
    """Under Explicit axes, gather x once wherever the products need it, and shard the rest to suit x or its weight."""
    device_mesh, specs = mesh.mesh_of(linear), [linear.of_columns(mesh.spec_of(weight)) for weight in linear.weights]
    over_heads = mesh.axes_in([axes for spec in specs for axes in spec])
    *token_axes, hidden_axes = mesh.spec_of(linear.x)
    wanted = [None if mesh.axes_in([axes]) & over_heads else axes for axes in token_axes]
    split_alike = all(mesh.spec_of(weight)[linear.hidden_dim(weight)] == hidden_axes for weight in linear.weights)
    wanted.append(hidden_axes if split_alike else None)
    biases = tuple(
        None if bias is None else mesh.reshard(bias, spec, device_mesh)
        for bias, spec in zip(linear.biases, specs, strict=True)
    )
    norm = jax.tree.map(lambda weight: mesh.reshard(weight, wanted[-1:], device_mesh), linear.input_norm)
    return dataclasses.replace(linear, x=mesh.reshard(linear.x, wanted, device_mesh), biases=biases, input_norm=norm)
