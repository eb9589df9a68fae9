"""`qkv_options`: from a model's config to the options of its attention step."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NotRequired, TypedDict

import jax
from jax.typing import ArrayLike

from jax_rope._base.checks import as_floats, as_positions
from jax_rope._config.family import Step
from jax_rope._config.keys import ConfigSource
from jax_rope._config.model import Model
from jax_rope._specs.norms import AnyNorm, AxisName
from jax_rope._specs.query_scale import QueryScale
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
    q_multiplier: NotRequired[QueryScale | float]
    scale: NotRequired[float]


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
    axis_name: AxisName = None,
    ignore: Iterable[str] = (),
    **overrides: object,
) -> QKVOptions:
    """The keyword arguments that make `project_qkv`, `apply_rope_qkv` or `apply_rope_and_cache` do a model's step.

    They are the rope, the whole model's head counts, `head_dim`, the norms and `gate`, and `q_multiplier` or `scale`
    for a layer that scales q, or q and k. `packing`, `seq_len` and the softmax's scale stay the caller's. It may be
    called under `jit`, with traced weights and positions.

    A layer that borrows k and v has no `k_norm` or `v_norm`: give `project_qkv` the weights `(wq, None, None)`. In a
    diffusion transformer the norms are the image stream's; for a text stream's, call this again with its weights.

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
        positions: `[B or 1, S]` or `[S]`, for the `QueryScale` of a layer that scales q by position (Llama 4,
            Ministral 3). An op that has positions or an offset uses its own instead. Other layers ignore them.
        axis_name: Passed to the norms, which need it under `shard_map` where they cover all heads.
        ignore: As for `Rope.from_config`. Keys about the step, such as `use_qk_norm`, count here too.
        **overrides: Arguments of `Rope` that replace what the config says.

    Returns:
        A dict.

    Raises:
        ValueError: The family's step has not been checked, the layer has no attention, no option states its step,
            a key that bears on the step was not read, or the weights given are not the ones that it has.

    Example:
        ```python
        options = qkv_options(config, layer=3, q_norm_weight=w_q, k_norm_weight=w_k)
        q, k, v = project_qkv(x, (wq, wk, wv), positions, **options)
        ```
    """
    step = Model(config, overrides, ignore).select_step(layer_type, layer)
    given = {"q_norm_weight": q_norm_weight, "k_norm_weight": k_norm_weight, "v_norm_weight": v_norm_weight}
    given |= {"q_norm_bias": q_norm_bias, "k_norm_bias": k_norm_bias}
    at = _checked_positions(positions) if isinstance(step.q_multiplier, QueryScale) and positions is not None else None
    step = step.but(norm=step.norm and dataclasses.replace(step.norm, axis_name=axis_name))
    options = step_options(step, lambda name, shape: _checked_parameter(name, given.pop(name), shape), at)
    if spare := [name for name, value in given.items() if value is not None]:
        raise ValueError(f"by its config this layer has no {spare[0]}. Leave it out, or check the config and layer=.")
    return options


def step_options(step: Step, parameter: Callable[[str, tuple[int, ...]], object], positions: Any) -> QKVOptions:
    """`parameter` gives each weight and bias that the step has, from its name in `qkv_options` and its shape."""

    def norm(array: str, heads: int) -> AnyNorm | None:
        if step.norm is None:
            return None
        shape = (heads, step.head_dim) if step.weight == "each_head" else (step.head_dim,)
        names = [name for name, present in (("weight", step.weight), ("bias", step.bias)) if present]
        leaves: dict[str, Any] = {name: parameter(f"{array}_norm_{name}", shape) for name in names}
        return dataclasses.replace(step.norm, **leaves)

    options = QKVOptions(
        rope=step.rope,
        num_heads=step.num_heads,
        num_kv_heads=step.num_kv_heads,
        head_dim=step.head_dim,
        q_norm=norm("q", step.num_heads),
        k_norm=None if step.borrows_kv else norm("k", step.num_kv_heads),
        v_norm=step.norm if step.norms_v and not step.borrows_kv else None,
        gate=step.gate,
    )
    if isinstance(step.q_multiplier, QueryScale):
        options["q_multiplier"] = dataclasses.replace(step.q_multiplier, positions=positions)
    elif step.q_multiplier is not None:
        options["q_multiplier"] = step.q_multiplier
    if step.scale is not None:
        options["scale"] = step.scale
    return options


def _checked_parameter(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    shapes = dict.fromkeys([shape, (math.prod(shape),)])  # Checkpoints often store the heads in one dimension.
    wanted = " or ".join(str(list(each)) for each in shapes)
    if value is None:
        raise ValueError(f"this layer has a {name}, of shape {wanted}. Pass the checkpoint's, as it is stored.")
    array = as_floats(value, name)
    if array.shape not in shapes:
        raise ValueError(f"{name} must have shape {wanted} by the config, got {list(array.shape)}.")
    return array.reshape(shape)


def _checked_positions(positions: ArrayLike) -> jax.Array:
    at = as_positions(positions, "positions")
    if at.ndim not in (1, 2):
        raise ValueError(f"positions must be [S] or [B or 1, S], got shape {at.shape}.")
    return at
