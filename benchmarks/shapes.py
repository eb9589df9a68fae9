"""Named model shapes and the cases built on them. Plain data, so the PyTorch worker can read it too."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Model:
    """The part of a model's attention that RoPE sees."""

    heads: int
    kv_heads: int
    head_dim: int
    theta: float = 10_000.0
    pairing: str = "half"
    span: str | None = None
    span_dim: int | None = None
    k_head_dim: int | None = None
    sections: tuple[int, ...] | None = None  # M-RoPE: pairs on each axis
    axial: tuple[int, ...] | None = None  # channels on each axis

    @property
    def head_counts(self) -> dict[str, int]:
        """The arguments that split a packed array."""
        return {"num_heads": self.heads, "num_kv_heads": self.kv_heads}

    @property
    def rotary_dim(self) -> int:
        return self.span_dim or self.head_dim

    def turned(self, width: int) -> slice:
        """The channels that turn, in a head of this width."""
        return slice(width - self.rotary_dim, width) if self.span == "back" else slice(0, self.rotary_dim)


MODELS = {
    "llama-3-8b": Model(32, 8, 128, 5e5),
    "llama-3-70b": Model(64, 8, 128, 5e5),
    "qwen3-14b": Model(40, 8, 128, 1e6),
    "gemma-3-12b": Model(16, 8, 256, 1e6),
    "deepseek-v3": Model(128, 1, 192, pairing="interleaved", span="back", span_dim=64, k_head_dim=64),
    "qwen2.5-vl-text": Model(28, 4, 128, 1e6, sections=(16, 24, 24)),
    "qwen2.5-vl-vision": Model(16, 16, 80, axial=(40, 40)),
    "flux": Model(24, 24, 128, pairing="interleaved", axial=(16, 56, 56)),
    "phi-2": Model(32, 32, 80, span="front", span_dim=32),
    "gpt-neox-20b": Model(64, 64, 96, span="front", span_dim=24),
}
LLAMA = MODELS["llama-3-8b"]
LLAMA_INTERLEAVED = replace(LLAMA, pairing="interleaved")
# By hidden width: Qwen3 0.6B, 1.7B, 8B and 32B, one of eight shards of a model of 70B, and one for smoke runs.
BY_HIDDEN = {
    1024: Model(16, 8, 128, 1e6),
    2048: Model(16, 8, 128, 1e6),
    4096: Model(32, 8, 128, 1e6),
    5120: Model(64, 8, 128, 1e6),
    8192: Model(8, 1, 128, 1e6),
    64: Model(2, 1, 64, 1e6),
}
LLAMA_PARTIAL = replace(LLAMA, span="front", span_dim=64)


@dataclass(frozen=True)
class Size:
    """How large a suite's jobs are. `side` is the side of a square image of `seq` patches."""

    batch: int
    side: int
    decode_batch: int
    cache_rows: int
    dtype: str = "bfloat16"
    smoke: bool = False

    @property
    def seq(self) -> int:
        return self.side**2

    def hidden_widths(self, *widths: int) -> tuple[int, ...]:
        return (64,) if self.smoke else widths


FULL = Size(batch=4, side=64, decode_batch=64, cache_rows=1024)
TINY = Size(batch=2, side=4, decode_batch=3, cache_rows=8, smoke=True)


@dataclass(frozen=True)
class Case:
    """One pass over a model's q and k, which jax_rope, jax.numpy and PyTorch each spell their own way."""

    model: Model
    batch: int
    seq: int
    dtype: str = "bfloat16"
    layout: str = "bshd"
    norm: bool = False
    packed: bool = False  # the input is one QKV projection
    cache_rows: int = 0  # k and v go into donated caches of this length
    inplace: bool = False

    @property
    def tokens(self) -> int:
        return self.batch * self.seq

    @property
    def token_shape(self) -> tuple[int, int]:
        """Of positions and tables: sequences share them, but each decoding sequence has its own."""
        return (self.batch, 1) if self.seq == 1 else (1, self.seq)

    @property
    def cache_shape(self) -> tuple[int, ...]:
        return (self.batch, self.cache_rows, self.model.kv_heads, self.model.head_dim)

    @property
    def activations(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the arrays to rotate, by name."""
        model = self.model
        if self.packed:
            return {"qkv": (self.batch, self.seq, (model.heads + 2 * model.kv_heads) * model.head_dim)}

        def shape(heads: int, width: int) -> tuple[int, ...]:
            sizes = {"b": self.batch, "s": self.seq, "h": heads, "d": width}
            return tuple(sizes[letter] for letter in self.layout)

        return {
            "q": shape(model.heads, model.head_dim),
            "k": shape(model.kv_heads, model.k_head_dim or model.head_dim),
        }
