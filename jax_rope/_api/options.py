"""`qkv_options`: from a model's config to the options of its attention step."""

from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_rope._base.checks import as_floats, as_positions
from jax_rope._config import ConfigSource, QueryScale, Stack, Step, read_steps, warn_of_contradictions
from jax_rope._specs.norms import AnyNorm, LayerNorm, RMSNorm
from jax_rope._specs.rope import Rope


class QKVOptions(TypedDict):
    rope: Rope
    num_heads: int
    num_kv_heads: int
    head_dim: int
    q_norm: AnyNorm | None
    k_norm: AnyNorm | None
    v_norm: AnyNorm | None
    gate: bool
    q_multiplier: NotRequired[jax.Array]


def qkv_options(
    config: ConfigSource,
    *,
    layer: int | None = None,
    layer_type: str | None = None,
    q_norm_weight: ArrayLike | None = None,
    k_norm_weight: ArrayLike | None = None,
    v_norm_weight: ArrayLike | None = None,
    q_norm_bias: ArrayLike | None = None,
    k_norm_bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    **overrides: object,
) -> QKVOptions:
    """The keyword arguments that make `project_qkv`, `apply_rope_qkv` or `apply_rope_and_cache` do a model's step.

    They are the rope, the whole model's head counts, `head_dim`, the norms and `gate`, and `q_multiplier` for a layer
    that scales q by position. `packing`, `seq_len` and the softmax's scale stay the caller's. It may be called under
    `jit`, with traced weights and positions.

    Args:
        config: As for `Rope.from_config`.
        layer: Which layer, by its index. It or `layer_type` is required where the attention layers differ.
        layer_type: Which layers, such as `"sliding_attention"`.
        q_norm_weight: The weight of q's norm as the checkpoint stores it: Gemma's without 1 added, and StableLM's
            stacked over the heads. Required if the layer has one, and refused if not.
        k_norm_weight: Likewise for k.
        v_norm_weight: Likewise for v.
        q_norm_bias: Likewise, the bias of q's `LayerNorm`.
        k_norm_bias: Likewise for k.
        positions: `[B or 1, S]` or `[S]`, with any offset added. Required by layers that scale q by position (Llama 4,
            Ministral 3), and otherwise ignored.
        **overrides: Arguments of `Rope` that replace what the config says.

    Returns:
        A dict.

    Raises:
        ValueError: The family's step has not been checked, the layer has no attention, no option states its step,
            or the weights given are not the ones that it has.

    Example:
        ```python
        options = qkv_options(config, layer=3, q_norm_weight=w_q, k_norm_weight=w_k)
        q, k, v = project_qkv(x, (wq, wk, wv), positions, **options)
        ```
    """
    stack = Stack(config, overrides, Rope)
    rope, step = stack.only(read_steps(stack, layer_type, layer), "attention step")
    options = QKVOptions(
        rope=rope,
        num_heads=step.num_heads,
        num_kv_heads=step.num_kv_heads,
        head_dim=step.head_dim,
        q_norm=_norm("q", step, q_norm_weight, q_norm_bias),
        k_norm=_norm("k", step, k_norm_weight, k_norm_bias),
        v_norm=_norm("v", step, v_norm_weight, None),
        gate=step.gate,
    )
    if step.q_scale:
        options["q_multiplier"] = _q_multiplier(step.q_scale, positions)
    stack.warn_of_unread_keys()
    warn_of_contradictions(stack.model, step)
    return options


def _norm(array: str, step: Step, weight: ArrayLike | None, bias: ArrayLike | None) -> AnyNorm | None:
    norm = step.v_norm if array == "v" else step.norm
    heads = step.num_heads if array == "q" else step.num_kv_heads
    shapes: list[tuple[int, ...]] = [(step.head_dim,)]
    if norm and norm.weight == "each_head":
        shapes = [(heads, step.head_dim), (heads * step.head_dim,)]
    weight = _parameter(f"{array}_norm_weight", weight, shapes if norm and norm.weight else [])
    bias = _parameter(f"{array}_norm_bias", bias, shapes if norm and norm.bias else [])
    if norm is None:
        return None
    if norm.centred:
        return LayerNorm(weight, bias, norm.eps, norm.weight_offset, over=norm.over, after_rope=norm.after_rope)
    return RMSNorm(weight, norm.eps, norm.weight_offset, over=norm.over, after_rope=norm.after_rope)


def _parameter(name: str, value: ArrayLike | None, shapes: list[tuple[int, ...]]) -> ArrayLike | None:
    """`shapes` are those that the layer's may have: none if it has no such parameter."""
    if not shapes:
        if value is not None:
            raise ValueError(f"by its config this layer has no {name}. Leave it out, or check the config and layer=.")
        return None
    wanted = " or ".join(str(list(shape)) for shape in shapes)
    if value is None:
        raise ValueError(f"this layer has a {name}, of shape {wanted}. Pass the checkpoint's, as it is stored.")
    array = as_floats(value, name)
    if array.shape not in shapes:
        raise ValueError(f"{name} must have shape {wanted} by the config, got {list(array.shape)}.")
    return array.reshape(shapes[0])


def _q_multiplier(scale: QueryScale, positions: ArrayLike | None) -> jax.Array:
    if positions is None:
        raise ValueError("this layer scales q by position. Pass positions=, as the op gets them plus any offset.")
    at = jnp.asarray(as_positions(positions, "positions")).astype(jnp.float32)
    if at.ndim not in (1, 2):
        raise ValueError(f"positions must be [S] or [B or 1, S], got shape {at.shape}.")
    # Padding may have negative positions, which have no logarithm.
    periods = (jnp.maximum(at, 0) + scale.shift) / scale.period
    return (1 + periods) ** scale.beta if scale.smooth else 1 + scale.beta * jnp.log1p(jnp.floor(periods))
