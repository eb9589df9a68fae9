"""`project_qkv`: its arguments, its choice among ways to multiply, and its derivatives."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jax_rope import _native as native
from jax_rope._api.qkv import rotate_projections
from jax_rope._base.checks import Implementation, known_implementation, static_flag
from jax_rope._canonical.angles import WHOLE_HEAD, rope_arguments
from jax_rope._canonical.fusion import Fusion
from jax_rope._canonical.layout import Layout, layout_with_heads
from jax_rope._canonical.packing import HeadOptions, PackingName
from jax_rope._canonical.projection import QKV
from jax_rope._canonical.qkv import QkvArguments
from jax_rope._canonical.weights import aligned, checked_linear, flattened, heads_in_place, read_heads
from jax_rope._jax.staged import Target, staged, tangents_of
from jax_rope._ops import projection_costs as costs
from jax_rope._ops.products import Linear, can_join, joined_product, plain_products, separate_products
from jax_rope._specs.norms import AnyNorm
from jax_rope._specs.query_scale import QueryScale
from jax_rope._specs.rope import Rope
from jax_rope._specs.tables import Tables


def project_qkv(
    x: ArrayLike,
    weights: ArrayLike | Sequence[ArrayLike],
    positions: ArrayLike | None = None,
    rope: Rope | Tables = WHOLE_HEAD,
    *,
    bias: ArrayLike | Sequence[ArrayLike | None] | None = None,
    fuse_matmul: bool | None = None,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    head_dim: int | None = None,
    packing: PackingName = "concat",
    gate: bool = False,
    layout: str | None = None,
    q_norm: AnyNorm | None = None,
    k_norm: AnyNorm | None = None,
    v_norm: AnyNorm | None = None,
    q_multiplier: ArrayLike | QueryScale | None = None,
    offset: ArrayLike = 0,
    inv_freq: ArrayLike | None = None,
    seq_len: ArrayLike | None = None,
    scale: float | None = None,
    implementation: Implementation = None,
) -> tuple[Array, ...]:
    """Go from the hidden state to q, k and v: `apply_rope_qkv` of `x @ weights + bias`.

    On a Hopper GPU, one kernel multiplies, normalises and rotates. Arguments not listed are `apply_rope_qkv`'s.

    Args:
        x: `[B, S, E]`, or in general `layout` less its heads.
        weights: One packed `[E, (H + 2K) * D]`, or a tuple `(wq, wk, wv)`, each `[E, heads * D]` or `[E, heads, D]`.
            They have x's dtype. Flat ones need `head_dim` or the head counts.
        bias: Has the structure and shapes of `weights` less E. In a tuple, any may be `None`.
        fuse_matmul: `True` requires the kernel that multiplies too, and says why where it cannot run. `False` leaves
            the matmul to XLA. `None` picks the faster, but never ties an export to Hopper. The kernel does not round
            the product before the norm, so the two differ in the last places.

    Returns:
        q `[B, S, H, D]`, k and v `[B, S, K, D]` and, if there is one, the gate `[B, S, H, D]`, in x's dtype.

    Example:
        ```python
        q, k, v = project_qkv(x, (wq, wk, wv), positions, head_dim=128, q_norm=RMSNorm(w_q), k_norm=RMSNorm(w_k))
        ```
    """
    named = layout_with_heads(layout)
    linear = checked_linear(x, weights, bias, named)
    length = named.without_heads().size(linear.x.shape, "s")
    angles = rope_arguments(positions, rope, offset, inv_freq, seq_len, scale, lambda: length)
    arguments = QkvArguments.checked(angles, (q_norm, k_norm, v_norm), q_multiplier)
    step = _Step(
        HeadOptions.checked(num_heads, num_kv_heads, head_dim, packing, gate),
        named,
        known_implementation(implementation),
        None if fuse_matmul is None else static_flag(fuse_matmul, "fuse_matmul"),
    )
    return _project(step, _Inputs(linear, arguments))


class _Inputs(NamedTuple):
    linear: Linear
    arguments: QkvArguments


_Outputs = tuple[tuple[Array, ...], list[Array]]
"""The results, and the products that are saved for the derivatives."""


@dataclasses.dataclass(frozen=True)
class _Step:
    options: HeadOptions
    layout: Layout
    implementation: str | None
    fuse: bool | None
    joined: bool = False
    """Whether XLA's matmul joins the weights even when nothing is saved."""
    saved: tuple[tuple[int, ...], ...] = ()
    """For each product to save, its weights: one, or all three joined."""

    def fusion(self, inputs: _Inputs) -> Fusion:
        return Fusion(*inputs, self.options, self.layout)

    def joins(self, linear: Linear, *, training: bool) -> bool:
        one_width = len(set(read_heads(linear, self.options, self.layout).widths)) == 1
        return one_width and can_join(linear) and costs.joining_pays(linear, training=training)

    def rotate(self, products: Sequence[Array], arguments: QkvArguments) -> tuple[Array, ...]:
        rank = len(self.layout.letters) - 2
        placed = [each.transpose(heads_in_place(self.layout, range(rank), range(rank, each.ndim))) for each in products]
        return rotate_projections([placed], arguments, ("x @ weights",), self.options, self.layout, self.implementation)

    def unfused(self, inputs: _Inputs) -> _Outputs:
        joined = self.saved == _JOINED if self.saved else self.joined
        products = (joined_product if joined else separate_products)(inputs.linear)
        return self.rotate(products, inputs.arguments), [products[first] for first, *_ in self.saved]

    def fused(self, inputs: _Inputs) -> _Outputs:
        return self.fusion(inputs).run(self.saved)

    def choose(self, target: Target[_Inputs]) -> Callable[[_Inputs], _Outputs] | None:
        obstacle = native.why_no_projection(target.platforms, target.accelerators)
        if target.partitioned:
            obstacle = obstacle or "XLA cannot split it over Auto mesh axes, only under shard_map or Explicit axes"
        if self.fuse:
            _refuse(obstacle)
            return self.fused
        # A batched matmul beats a launch for each set of weights.
        mapped_weights = any(target.mapped.linear.weights)
        return None if obstacle or not target.accelerators or mapped_weights else self.fused


_JOINED = ((0, 1, 2),)


def _refuse(obstacle: str | None) -> None:
    if obstacle:
        raise ValueError(f"fuse_matmul=True cannot use the fused kernel: {obstacle}. Pass fuse_matmul=None or False.")


@partial(jax.jit, static_argnums=0)
def _project(step: _Step, inputs: _Inputs) -> tuple[Array, ...]:
    linear, options = flattened(inputs.linear, step.options, read_heads(inputs.linear, step.options, step.layout))
    step, inputs = dataclasses.replace(step, options=options), inputs._replace(linear=aligned(linear))
    if step.implementation == "xla":
        _refuse("implementation='xla' asks for plain jax.numpy" if step.fuse else None)
        return step.rotate(plain_products(inputs.linear), inputs.arguments)
    obstacle = step.fusion(inputs).obstacle()
    if step.fuse:
        _refuse(obstacle)
    hopper_here = step.fuse is None and not obstacle and not native.why_no_projection(["cuda"], jax.local_devices())
    if not (step.fuse or (hopper_here and costs.fusing_pays(inputs.linear))) or 0 in linear.x.shape:
        step = dataclasses.replace(step, fuse=False)
    return _run(dataclasses.replace(step, joined=step.joins(inputs.linear, training=False)), inputs)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(step: _Step, inputs: _Inputs) -> _Outputs:
    return step.unfused(inputs) if step.fuse is False else staged(step.unfused, step.choose, inputs)


@partial(_run.defjvp, symbolic_zeros=True)
def _run_jvp(step: _Step, primals: tuple[_Inputs], tangents: tuple[_Inputs]) -> tuple[_Outputs, _Outputs]:
    """The tangent is that of XLA's matmuls and `apply_rope_qkv`, at the products that the forward pass saves.

    So the transpose is the backward kernel and then XLA's matmuls. The forward work repeated here is dead code.
    """
    ((linear, arguments),), (changes,) = primals, tangents
    joined = step.saved == _JOINED if step.saved else step.joins(linear, training=True)
    groups = _JOINED if joined else tuple((i,) for i in range(len(linear.weights)))
    angles_move = any(change is not None for change in _changes(changes.arguments.angles))

    def is_needed(group: tuple[int, ...]) -> bool:
        letters = QKV if len(groups) == 1 else QKV[group[0]]
        return group in step.saved or any(arguments.norms[each][0] or (angles_move and each != "v") for each in letters)

    needed = tuple(filter(is_needed, groups))
    results, saved = _run(dataclasses.replace(step, saved=needed), *primals)
    # The checkpoint saves x and the weights, in place of three aliases of x or a joined copy of the weights.
    multiply = jax.checkpoint(joined_product if joined else separate_products, prevent_cse=False)
    products, product_changes = tangents_of(multiply, linear, _changes(changes.linear))
    point = dict(zip(groups, products, strict=True)) | dict(zip(needed, saved, strict=True))
    _, result_changes = tangents_of(
        lambda both: step.rotate(*both),
        (list(point.values()), arguments),
        [*product_changes, *_changes(changes.arguments)],
    )
    saved_changes = [product_changes[groups.index(group)] for group in step.saved]
    return (results, [point[group] for group in step.saved]), (result_changes, saved_changes)


def _changes(tangents: object) -> list[Array | None]:
    return [None if isinstance(leaf, SymbolicZero) else leaf for leaf in jax.tree.leaves(tangents)]
