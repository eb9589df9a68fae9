"""`Rope`: the static description of a rotation."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_rope._base import checks, limits
from jax_rope._base.checks import one_of, shown, static_integer, static_number, static_positive, static_tuple
from jax_rope._base.fields import Record
from jax_rope._base.pairs import DEFAULT_THETA, axial_frequencies, chunked_axes, interleaved_axes
from jax_rope._base.trig import exact_cos_sin
from jax_rope.scaling import Schedule

if TYPE_CHECKING:
    from jax_rope._config.keys import ConfigSource

check_pairing = partial(one_of, choices=("half", "interleaved"))
check_span = partial(one_of, choices=(None, "front", "back"))
_axis_number = partial(static_integer, maximum=limits.MAX_AXES - 1)


def _is_by_sequence(seq_len: object) -> bool:
    return isinstance(seq_len, list | tuple | range) or getattr(seq_len, "ndim", 0) > 0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Rope(Record):
    """Which channels turn, how they pair up and how fast.

    Pair j of the span, `(a, b)`, becomes `(a cos t - b sin t, a sin t + b cos t)` times `attention_factor`,
    with `t = positions[axes[j]] * inv_freq[j]`.

    A `Rope` is frozen and hashable and holds no arrays. It can be a static argument or a field of a Flax or
    Equinox module, where no optimizer or cast can touch it. Its `repr` is code that rebuilds it.

    Args:
        dim: The rotary width R, an even number up to 65,536.
        theta: The base of the frequencies, `inv_freq[j] = theta ** (-2j / R)`.
        pairing: `"half"` pairs channels `(j, j + R/2)`, and `"interleaved"` pairs `(2j, 2j + 1)`.
        span: Where the R channels sit in a wider head, `"front"` or `"back"`. With `None` the head must be
            R wide.
        blocks: Half pairing applies inside each of this many equal blocks of the span.
        scaling: A schedule from `jax_rope.scaling`.
        axes: For each pair, the position axis that turns it, below 1,024. `None` means one axis.
        frequencies: R/2 values in place of those from `theta`. Negative ones turn the other way.

    Example:
        ```python
        llama = Rope(128, 500_000.0)
        mla = Rope(64, pairing="interleaved", span="back")
        ```
    """

    # Pickles name the class by this path, so private modules can move.
    __module__ = "jax_rope"

    dim: int
    theta: float = DEFAULT_THETA
    _: dataclasses.KW_ONLY
    pairing: Literal["half", "interleaved"] = "half"
    span: Literal["front", "back"] | None = None
    blocks: int = 1
    scaling: Schedule | None = None
    axes: Sequence[int] | None = None
    frequencies: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self._check_fields(dim=partial(static_integer, maximum=limits.MAX_WIDTH), theta=static_positive)
        self._check_fields(pairing=check_pairing, span=check_span, blocks=partial(static_integer, minimum=1))
        if self.dim % 2:
            raise ValueError(f"Rope: dim must be even, since channels turn in pairs, got {self.dim}")
        if self.dim == 0 and self.span is None:
            raise ValueError("Rope: dim must be positive; for a layer without RoPE use Rope.identity()")
        if self.dim % (2 * self.blocks):
            raise ValueError(f"Rope: dim={self.dim} does not split into blocks={self.blocks} of even width")
        if self.pairing == "interleaved":  # Neighbours pair up the same way in any blocks.
            object.__setattr__(self, "blocks", 1)
        for name, item in (("axes", _axis_number), ("frequencies", static_number)):
            if getattr(self, name) is not None:
                self._check_fields(**{name: partial(static_tuple, item=item)})
                if (count := len(getattr(self, name))) != self.dim // 2:
                    raise ValueError(
                        f"Rope: {name} needs one entry for each pair, {self.dim // 2} for dim={self.dim}, got {count}"
                    )
        self._check_frequencies()

    def _check_frequencies(self) -> None:
        pairs_by_axis = [len(list(run)) for _, run in itertools.groupby(self.axes or ())]
        if not (self.theta == DEFAULT_THETA or self._follows_theta() or self._follows_theta(pairs_by_axis)):
            raise ValueError(f"Rope: frequencies replace theta={self.theta}; pass only one of them")
        if self.scaling is not None:
            if not isinstance(self.scaling, Schedule):
                raise TypeError(
                    "Rope: scaling must be a schedule such as jax_rope.scaling.Linear(2.0), got "
                    f"{shown(self.scaling)}. Rope.from_config reads a model's rope_scaling"
                )
            if self.scaling._needs_theta and not self._follows_theta():
                raise ValueError(
                    f"Rope: {type(self.scaling).__name__} is defined by theta, so it cannot scale explicit "
                    "or axial frequencies; scale them yourself and pass the result as frequencies="
                )
            self.scaling._check(self.dim // 2, self.theta)
        with np.errstate(over="ignore", invalid="ignore"):
            fit = np.all(np.abs(self._frequencies(seq_len=0)) <= np.finfo(np.float32).max)
        if not fit:
            raise ValueError("Rope: the frequencies overflow float32; check theta, frequencies and scaling")

    def _follows_theta(self, pairs: Sequence[int] | None = None) -> bool:
        """Whether the frequencies are theta's up to sign, restarting after each of `pairs`."""
        if self.frequencies is None:
            return True
        expected = axial_frequencies(pairs or [self.dim // 2], self.theta)
        return bool(np.allclose(np.abs(self.frequencies), expected, rtol=1e-12, atol=0))

    @property
    def _axis_count(self) -> int:
        return max(self.axes or (0,)) + 1

    @cached_property
    def _is_for_grids(self) -> bool:
        """Whether the frequencies restart on each axis. M-RoPE's only decrease, so it also suits plain text."""
        speeds = [abs(frequency) for frequency in self.frequencies or () if frequency]
        return self._axis_count > 1 and any(later >= earlier for earlier, later in itertools.pairwise(speeds))

    @property
    def _needs_seq_len(self) -> bool:
        return self.scaling is not None and self.scaling._needs_seq_len

    def _require_within(self, seq_len: ArrayLike | None, positions: Callable[[], np.ndarray | None]) -> None:
        """Refuse a `seq_len` that the positions exceed. They may be on a device, so they are read only if need be."""
        if not self._needs_seq_len or checks.is_symbolic(seq_len):
            return
        lengths = checks.concrete(checks.as_array(seq_len, "seq_len"))
        known = None if lengths is None else positions()
        if lengths is None or known is None or known.size == 0:
            return
        try:
            reached, limit = np.broadcast_arrays(known.max(-1) if lengths.ndim and known.ndim else known, lengths)
        except ValueError:
            return  # Shapes that do not fit the batch are refused later.
        if (beyond := reached >= limit).any():
            worst = np.unravel_index(np.where(beyond, reached, -np.inf).argmax(), beyond.shape)
            which = f" for sequence {worst[-1]}" if lengths.ndim == 1 else ""
            raise ValueError(
                f"seq_len is {limit[worst]}{which}, but the positions, with any offset, reach {reached[worst]}, so "
                f"{type(self.scaling).__name__} would give the frequencies of a shorter context. Pass the largest "
                f"position plus one, or more."
            )

    @classmethod
    def identity(cls) -> "Rope":
        """A rope that turns nothing, at any head width, for layers without RoPE."""
        return cls(0, span="front")

    @classmethod
    def multimodal(
        cls, dim: int, sections: Sequence[int], *, order: Literal["chunked", "interleaved"] = "chunked", **fields: Any
    ) -> "Rope":
        """M-RoPE: one run of frequencies, shared out among several position axes.

        Args:
            dim: The rotary width R.
            sections: How many pairs each axis gets, usually (time, height, width). They add up to R/2.
            order: `"chunked"` gives each axis consecutive pairs (Qwen2-VL). `"interleaved"` deals the
                pairs out in turn, and those left over go to the first axis (Qwen3-VL).
            **fields: Other arguments of `Rope`.

        Example:
            ```python
            Rope.multimodal(16, (4, 2, 2), order="interleaved").axes  # (0, 1, 2, 0, 1, 2, 0, 0)
            ```
        """
        dim = static_integer(dim, "Rope.multimodal: dim", maximum=limits.MAX_WIDTH)
        sections = static_tuple(sections, "Rope.multimodal: sections", item=static_integer)
        order = one_of(order, "Rope.multimodal: order", choices=("chunked", "interleaved"))
        if 2 * sum(sections) != dim:
            raise ValueError(
                f"Rope.multimodal: sections count pairs, so they must add up to dim / 2 = {dim / 2:g}, "
                f"got {shown(sections)}"
            )
        axes = chunked_axes(sections) if order == "chunked" else interleaved_axes(sections, dim // 2)
        return cls(dim, axes=axes, **fields)

    @classmethod
    def axial(cls, dims: Sequence[int], **fields: Any) -> "Rope":
        """One run of channels for each position axis, with the frequencies restarting on each.

        It is for grids, so an op that is given it needs positions.

        Args:
            dims: The even width of each axis. R is their sum.
            **fields: Other arguments of `Rope`.

        Example:
            ```python
            flux = Rope.axial((16, 56, 56), pairing="interleaved")
            ```
        """
        dims = static_tuple(dims, "Rope.axial: dims", item=static_integer)
        if not any(dims) or any(dim % 2 for dim in dims):
            raise ValueError(f"Rope.axial: dims must hold one even width for each axis, got {shown(dims)}")
        static_integer(sum(dims), "Rope.axial: the sum of dims", maximum=limits.MAX_WIDTH)
        pairs = [dim // 2 for dim in dims]
        theta = static_positive(fields.get("theta", DEFAULT_THETA), "Rope.axial: theta")
        return cls(sum(dims), axes=chunked_axes(pairs), frequencies=axial_frequencies(pairs, theta), **fields)

    @classmethod
    def from_config(
        cls,
        config: "ConfigSource",
        *,
        layer_type: str | None = None,
        layer: int | None = None,
        ignore: Iterable[str] = (),
        **overrides: Any,
    ) -> "Rope":
        """The rope of a model, from its transformers or diffusers config, or Meta's or Mistral's `params.json`.

        Args:
            config: A mapping, a path to the file or its folder, or a transformers config object. A
                multimodal model gives its text rope; pass its `vision_config` for the vision tower.
            layer_type: Which layers, such as `"sliding_attention"`. Required where their ropes differ.
            layer: Which layer, by its index. Some models (Llama 4, SmolLM3, Cohere 2) have one rope and
                skip it in some layers: naming those layers, by index or type, gives `Rope.identity()`.
            ignore: Names of keys that are not read here, and that you have found to have no effect in the model.
            **overrides: Arguments of `Rope` that replace what the config says. `pairing=` also admits a
                `model_type` that is not known.

        Raises:
            ValueError: The file is broken, a key is missing, the family or schedule is not known, or a key that may
                bear on the rotation was not read.

        Example:
            ```python
            Rope.from_config({"model_type": "qwen3", "rope_theta": 1e6})  # Rope(128, theta=1000000.0)
            ```
        """
        from jax_rope._config.model import Model  # It builds ropes, so it cannot be imported before this class.

        return Model(config, overrides, ignore).select_rope(layer_type, layer)

    @property
    def attention_factor(self) -> float:
        """The scale on the rotated channels. The ops apply it unless they are given `scale=`."""
        return self.scaling._attention_factor() if self.scaling else 1.0

    @property
    def softmax_scale_factor(self) -> float:
        """What to multiply the attention's own scale by: 1.0 except for MLA with YaRN."""
        return self.scaling._softmax_scale_factor() if self.scaling else 1.0

    def inv_freq(self, seq_len: ArrayLike | None = None) -> np.ndarray | jax.Array:
        """The frequency of each pair, in radians per position.

        Args:
            seq_len: The length of the context, a scalar. `Dynamic` and `LongRope` require it, and other
                ropes ignore it.

        Returns:
            float32 `[R/2]`: a NumPy array rounded once from float64, or a JAX array if it depends on a
            traced `seq_len`.
        """
        if not self._needs_seq_len:
            return self._fixed_inv_freq.copy()
        if seq_len is None:
            raise ValueError(
                f"{type(self.scaling).__name__} scaling depends on the length of the context: pass seq_len=, "
                "the largest position plus one"
            )
        if _is_by_sequence(seq_len):
            # An op would take the rows of such a result for its heads.
            raise ValueError(
                "seq_len must be a scalar here, not an array. To give each sequence its own "
                "frequencies, pass seq_len= to the op"
            )
        if isinstance(seq_len, jax.core.Tracer) or checks.is_symbolic(seq_len):
            return self._frequencies(jnp.asarray(seq_len).astype(jnp.float32))
        return self._frequencies(static_number(seq_len, "seq_len", minimum=0)).astype(np.float32)

    def _inv_freq_by_sequence(self, seq_len: ArrayLike | None) -> np.ndarray | jax.Array:
        """As `inv_freq`, but `[B, R/2]` if it depends on a `seq_len` that is `[B]`."""
        if not (self._needs_seq_len and _is_by_sequence(seq_len)):
            return self.inv_freq(seq_len)
        lengths = checks.as_array(seq_len, "seq_len")
        if lengths.ndim != 1:
            raise ValueError(f"seq_len must be a scalar or [B], one for each sequence, got shape {lengths.shape}")
        if not (jnp.issubdtype(lengths.dtype, np.integer) or jnp.issubdtype(lengths.dtype, np.floating)):
            raise TypeError(f"seq_len must hold lengths, got {lengths.dtype}")
        known = checks.concrete(lengths)
        if known is None:
            return jax.vmap(self._frequencies)(lengths.astype(jnp.float32))
        for extreme in (known.min(initial=0), known.max(initial=0)):
            static_number(extreme, "seq_len", minimum=0)
        return self._frequencies(known.astype(np.float64)[:, None]).astype(np.float32)

    def cos_sin(self, positions: ArrayLike, seq_len: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """Tables with one column for each pair, as `apply_rope_tables(per="pair")` takes them.

        They are not multiplied by `attention_factor`; pass that as `scale=`.

        Args:
            positions: Any shape `[...]`, or `[A, ...]` for a rope with `axes`.
            seq_len: As for `inv_freq`, or `[B]` with positions `[B, S]`. It must be above the positions.

        Returns:
            cos and sin, each `[..., R/2]`.
        """
        given, inv_freq = checks.as_positions(positions, "positions"), self._inv_freq_by_sequence(seq_len)
        positions = jnp.asarray(given)
        if not self.axes:
            by_pair = positions[..., None]
        elif positions.shape[:1] == (self._axis_count,):
            by_pair = jnp.moveaxis(positions, 0, -1)[..., np.array(self.axes)]
        else:
            raise ValueError(
                f"this rope has {self._axis_count} position axes, so positions must be "
                f"[{self._axis_count}, ...], got shape {positions.shape}"
            )
        if inv_freq.ndim == 2 and (by_pair.ndim != 3 or by_pair.shape[0] not in (1, inv_freq.shape[0])):
            raise ValueError(
                f"seq_len has {inv_freq.shape[0]} sequences, so positions must be [{'A, ' * bool(self.axes)}"
                f"{inv_freq.shape[0]} or 1, S], got shape {positions.shape}"
            )
        self._require_within(seq_len, lambda: checks.concrete(given))
        return exact_cos_sin(by_pair, inv_freq[:, None] if inv_freq.ndim == 2 else inv_freq)

    def _frequencies(self, seq_len: float | np.ndarray | jax.Array) -> np.ndarray | jax.Array:
        given = self.frequencies
        plain = np.array(axial_frequencies([self.dim // 2], self.theta) if given is None else given)
        return self.scaling._rescale(plain, self.theta, seq_len) if self.scaling else plain

    @cached_property
    def _fixed_inv_freq(self) -> np.ndarray:
        return np.asarray(self._frequencies(seq_len=0), np.float32)

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(self._fields().values()))

    def __hash__(self) -> int:
        # Every eager call hashes its rope, and the tuples can be long.
        return self._hash

    def __repr__(self) -> str:
        if self == Rope.identity():
            return "Rope.identity()"
        name, arguments, covered = self._shortest_constructor()
        return f"{name}({', '.join(arguments + self._options(skip=('dim', *covered)))})"

    def _shortest_constructor(self) -> tuple[str, list[str], tuple[str, ...]]:
        """A constructor's name, its leading arguments, and the fields that those stand for."""
        if self.axes:
            sections = tuple(self.axes.count(axis) for axis in range(self._axis_count))
            if self.axes == chunked_axes(sections):
                if self.frequencies == axial_frequencies(sections, self.theta):
                    return "Rope.axial", [repr(tuple(2 * n for n in sections))], ("axes", "frequencies")
                return "Rope.multimodal", [f"{self.dim}, {sections}"], ("axes",)
            if self.axes == interleaved_axes(sections, self.dim // 2):
                return "Rope.multimodal", [f"{self.dim}, {sections}, order='interleaved'"], ("axes",)
        return "Rope", [repr(self.dim)], ()
