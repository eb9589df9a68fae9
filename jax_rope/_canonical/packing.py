"""The head counts that a caller states, and the order of q, k and v heads in one packed array."""

import dataclasses
from typing import Literal, Self

from jax_rope._base.checks import one_of, static_count, static_flag

PackingName = Literal["concat", "grouped"]


@dataclasses.dataclass(frozen=True)
class HeadOptions:
    """What a caller says about the heads. Each kind of input needs some of it, and checks the rest."""

    heads: int | None
    kv_heads: int | None
    head_dim: int | None
    grouped: bool
    gate: bool
    borrows_kv: bool = False
    """Whether there is only q, as the layer takes k and v from another."""

    @classmethod
    def checked(cls, num_heads: object, num_kv_heads: object, head_dim: object, packing: object, gate: object) -> Self:
        counts = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
        heads, kv_heads, width = (
            None if value is None else static_count(value, name) for name, value in counts.items()
        )
        grouped = one_of(packing, "packing", ("concat", "grouped")) == "grouped"
        return cls(heads, kv_heads, width, grouped, static_flag(gate, "gate"))

    @property
    def q_step(self) -> int:
        """How many heads' worth of channels a q head takes."""
        return 2 if self.gate else 1


@dataclasses.dataclass(frozen=True)
class Packing:
    """Groups that each hold some q heads, then k heads, then v heads. `"concat"` is a single group."""

    heads: int
    kv_heads: int
    groups: int
    options: HeadOptions

    @classmethod
    def of(cls, options: HeadOptions) -> Self:
        heads, kv_heads = options.heads, options.kv_heads or options.heads
        if heads is None or kv_heads is None:
            raise TypeError("A packed array needs num_heads, and num_kv_heads if that differs.")
        if options.grouped and heads % kv_heads:
            raise ValueError(
                f"packing='grouped' needs num_heads={heads} to be a multiple of num_kv_heads={kv_heads}. Check the "
                "counts, or use packing='concat'."
            )
        return cls(heads, kv_heads, kv_heads if options.grouped else 1, options)

    @property
    def counts(self) -> tuple[int, int, int]:
        """The heads of q, k and v, where a gate counts as one more head of q."""
        return self.heads * self.options.q_step, self.kv_heads, self.kv_heads

    @property
    def total(self) -> int:
        return sum(self.counts)

    def __str__(self) -> str:
        gate = " with gate=True" if self.options.gate else ""
        return f"num_heads={self.heads}{gate} and num_kv_heads={self.kv_heads}, {self.total} heads in all"

    def head_width(self, shape: tuple[int, ...], name: str) -> int:
        """For an array that holds all the heads in its last dimension."""
        width = self.options.head_dim
        if not shape or shape[-1] % self.total or width not in (None, shape[-1] // self.total):
            raise ValueError(
                f"{name} has shape {shape}, whose last dimension does not split into {self}"
                f"{'' if width is None else f', of head_dim={width}'}. Check the head counts and gate=; inside "
                "shard_map the counts are those of one shard."
            )
        return shape[-1] // self.total
