"""Reads the shapes in which q, k and v arrive: packed in one array, stacked, or each in its own."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

from jax import Array

from jax_rope._base.checks import as_floats
from jax_rope._canonical.layout import Dims, Layout, Tokens, layout_with_heads, shared_tokens
from jax_rope._canonical.packing import HeadOptions, Packing
from jax_rope._ops.plan import pytree, static

QKV = "qkv"


class Source(NamedTuple):
    array: Array
    dims: Dims
    holds: str
    """Which of q, k and v."""


@dataclasses.dataclass(frozen=True)
class QkvInput:
    """One input's q, k and v, as its shapes were read."""

    kind: Literal["packed", "stacked", "separate"]
    sources: Sequence[Source]
    tokens: Tokens
    counts: Sequence[int]
    """The heads of q and, unless they are borrowed, of k and v."""
    widths: Sequence[int]


@pytree
class QkvArrays:
    """A call's inputs, and how to read them. There are several only in a joined sequence."""

    inputs: Sequence[Sequence[Array]]
    """For each, one array or the three of q, k and v."""
    names: tuple[str, ...] = static()
    options: HeadOptions = static()
    layout: Layout = static()

    @classmethod
    def checked(cls, by_name: Mapping[str, object], options: HeadOptions, layout: str | None) -> Self:
        inputs = [_as_arrays(qkv, name) for name, qkv in by_name.items()]
        for arrays, name in zip(inputs, by_name, strict=True):
            _require_one_reading(arrays, options, layout, name)
        return cls(inputs=inputs, names=tuple(by_name), options=options, layout=layout_with_heads(layout))

    def read(self) -> list[QkvInput]:
        named = zip(self.inputs, self.names, strict=True)
        return [read_input(arrays, self.options, self.layout, name) for arrays, name in named]

    def length(self) -> int:
        return sum(each.tokens.length for each in self.read())


def _as_arrays(qkv: object, name: str) -> list[Array]:
    if not isinstance(qkv, tuple | list) or not all(hasattr(array, "shape") for array in qkv):
        return [as_floats(qkv, name)]
    if len(qkv) != len(QKV):
        raise ValueError(f"{name} must be one packed array or the three arrays (q, k, v), got {len(qkv)} arrays.")
    return [as_floats(array, f"{letter} of {name}") for array, letter in zip(qkv, QKV, strict=True)]


def _require_one_reading(arrays: Sequence[Array], options: HeadOptions, layout: str | None, name: str) -> None:
    """Under the default layout, three arrays `[S, heads, D]` would pass for flat ones of a single head."""
    if layout is not None or options.head_dim is None or [array.ndim for array in arrays] != [3, 3, 3]:
        return
    (_, heads, width), (_, kv_heads, _) = arrays[0].shape, arrays[1].shape
    counts_fit = options.heads in (None, heads) and options.kv_heads in (None, kv_heads)
    if counts_fit and width == options.q_step * options.head_dim:
        raise ValueError(
            f"The arrays in {name} have shapes {[array.shape for array in arrays]}, and end in one head of "
            f"head_dim={options.head_dim}. Say what comes before it: layout='shd' for [S, heads, D] with no batch, or "
            "layout='bshd' for [B, S, D] with a single head."
        )


def read_input(arrays: Sequence[Array], options: HeadOptions, layout: Layout, name: str) -> QkvInput:
    if len(arrays) > 1 or options.borrows_kv:
        found = _separate(arrays, options, layout, name)
    elif arrays[0].ndim == len(layout.letters) + 1:
        found = _stacked(arrays[0], options, layout, name)
    else:
        found = _packed(arrays[0], Packing.of(options), layout, name)
    stated = (
        ("num_heads", options.heads, found.counts[:1]),
        ("num_kv_heads", options.kv_heads, found.counts[1:2]),
        ("head_dim", options.head_dim, found.widths[:2]),
    )
    for argument, value, sizes in stated:
        if value is not None and any(size != value for size in sizes):
            raise ValueError(
                f"{argument}={value} does not fit {name}: in layout {layout.letters!r}, with gate={options.gate}, its "
                f"shapes {[array.shape for array in arrays]} give {list(sizes)}. Inside shard_map, counts are those of "
                "one shard."
            )
    return found


def flat_dims(layout: Layout) -> Dims:
    return layout.dims(heads=(), width="hid")


def _packed(array: Array, packing: Packing, layout: Layout, name: str) -> QkvInput:
    rank = len(layout.letters)
    if array.ndim == rank - 1:
        dims, width = flat_dims(layout), packing.head_width(array.shape, name)
    elif array.ndim == rank and layout.size(array.shape, "h") == packing.total:
        dims, width = layout.dims(["hi"]), array.shape[-1]
    else:
        raise ValueError(
            f"{name} has shape {array.shape}, but with {packing}, in layout {layout.letters!r}, it must have "
            f"{rank - 1} dimensions ending in {packing.total} * D, or {rank} with {packing.total} heads. "
            "Check the head counts and gate=; without a batch, pass layout='shd'."
        )
    counts = packing.heads, packing.kv_heads, packing.kv_heads
    return QkvInput("packed", [Source(array, dims, QKV)], Tokens.of(layout, array.shape, dims), counts, [width] * 3)


def _stacked(array: Array, options: HeadOptions, layout: Layout, name: str) -> QkvInput:
    dims = layout.dims("ih")
    if array.shape[dims.index("i")] != len(QKV) or options.gate:
        raise ValueError(
            f"{name} has shape {array.shape}, one dimension more than layout {layout.letters!r}. That must be a 3 just "
            "before the heads, as in [B, S, 3, H, D], and it leaves no room for a gate. Reshape [B, S, H, 3, D] to "
            "[B, S, H * 3, D], and pass packing='grouped'."
        )
    counts, widths = [array.shape[dims.index("h")]] * 3, [array.shape[-1]] * 3
    return QkvInput("stacked", [Source(array, dims, QKV)], Tokens.of(layout, array.shape, dims), counts, widths)


def _separate(arrays: Sequence[Array], options: HeadOptions, layout: Layout, name: str) -> QkvInput:
    shapes = [array.shape for array in arrays]
    flat = [array.ndim == len(layout.letters) - 1 for array in arrays]
    dims = [flat_dims(layout) if is_flat else layout.dims(width="id") for is_flat in flat]
    tokens = shared_tokens(layout, arrays, dims, name)

    def split(number: int, count: int | None, width: int | None, step: int = 1) -> tuple[int, int]:
        """Return an array's head count and head width. A flat one needs either."""
        last = shapes[number][-1]
        if not flat[number]:
            count, per_width = layout.size(shapes[number], "h"), step
        elif count or width:
            count = count or last // (step * (width or 1))
            per_width = step * count
        else:
            raise ValueError(
                f"The arrays in {name} have shapes {shapes}, which do not show their heads. Pass head_dim, or "
                "num_heads and num_kv_heads. Without a batch, pass layout='shd'."
            )
        if per_width == 0 or last % per_width:
            raise ValueError(
                f"{QKV[number]} of {name} has shape {shapes[number]}, which does not split into {count} heads, with "
                f"gate={options.gate}. Check num_heads, num_kv_heads and head_dim."
            )
        return count, last // per_width

    heads, q_width = split(0, options.heads, options.head_dim, options.q_step)
    if options.borrows_kv:
        return QkvInput("separate", [Source(arrays[0], dims[0], "q")], tokens, [heads], [q_width])
    kv_heads, k_width = split(1, options.kv_heads or (None if options.head_dim else options.heads), q_width)
    v_heads, v_width = split(2, kv_heads, None)
    # Only arrays that show their heads can be trusted to differ in width.
    if q_width != k_width and (options.gate or flat[0] or flat[1]):
        raise ValueError(
            f"The arrays in {name} have shapes {shapes}. With gate={options.gate}, that makes {heads} q heads of "
            f"{q_width} and {kv_heads} k heads of {k_width}, but their widths must agree. Check gate=, num_heads, "
            "num_kv_heads and head_dim."
        )
    sources = list(map(Source, arrays, dims, QKV))
    return QkvInput("separate", sources, tokens, (heads, kv_heads, v_heads), (q_width, k_width, v_width))
