"""`Step`: all that an attention layer does between its projections and the attention itself, but for the rope."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from jax_rope._config._settings import Settings


@dataclass(frozen=True, kw_only=True)
class Norm:
    centred: bool = False  # a LayerNorm
    weight: Literal["shared", "each_head"] | None = "shared"
    bias: bool = False
    eps: float = 1e-6
    eps_key: str | None = "rms_norm_eps"  # None: the code fixes eps
    weight_offset: float = 0.0
    over: Literal["head", "all_heads"] = "head"
    after_rope: bool = False

    def but(self, **fields: Any) -> "Norm":
        return replace(self, **fields)


class QueryScale(NamedTuple):
    """With `x = (position + shift) / period`: `1 + beta * log(1 + floor(x))`, or if `smooth`, `(1 + x) ** beta`."""

    beta: float
    period: float
    shift: int = 0
    smooth: bool = False


@dataclass(frozen=True, kw_only=True)
class Step:
    """A family's row leaves the sizes out. They are read from the config, and then its rules are applied."""

    norm: Norm | None = None  # of q and of k
    v_norm: Norm | None = None
    gate: bool = False
    q_scale: QueryScale | None = None
    num_heads: int = 0
    num_kv_heads: int = 0
    head_dim: int = 0
    rules: tuple["Rule", ...] = field(default=(), compare=False)

    def but(self, **fields: Any) -> "Step":
        return replace(self, **fields)

    def then(self, *rules: "Rule") -> "Step":
        return replace(self, rules=self.rules + rules)


# What depends on the config or the layer. It raises `unstated(...)` where no option of the ops will do.
Rule = Callable[[Settings, Step], Step]


def unstated(what: str, instead: str = "Do that yourself") -> ValueError:
    return ValueError(f"{what}. {instead}, and call apply_rope with Rope.from_config(config, layer=...)")
