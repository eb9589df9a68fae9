"""What every op should return, in float64 NumPy. It imports neither JAX nor the package.

Functions take one array of any float dtype and return float64. Their options carry the names of the
package's, with the fields of a `Rope` given as plain keywords.
"""

import numpy as np


def f64(x):
    return np.asarray(x).astype(np.float64)


def frequencies(dim, theta=10_000.0):
    """The default schedule, rounded once to float32."""
    return (theta ** (-np.arange(0, dim, 2) / dim)).astype(np.float32)


def cos_sin(positions, inv_freq):
    """cos and sin of the exact product of two arrays that broadcast.

    The product can need more than float64's 53 bits, so its rounding error is recovered (Dekker's
    product) and put back with the angle-sum formulas.
    """

    def halves(value):
        scaled = value * (2.0**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    p, f = f64(positions), f64(inv_freq)
    (p_high, p_low), (f_high, f_low) = halves(p), halves(f)
    angle = p * f
    lost = ((p_high * f_high - angle) + p_high * f_low + p_low * f_high) + p_low * f_low
    cos, sin = np.cos(angle), np.sin(angle)
    return cos * np.cos(lost) - sin * np.sin(lost), sin * np.cos(lost) + cos * np.sin(lost)


def to_bshd(x, layout):
    """Reorders x to [B,S,H,D], adding the axes that the layout lacks."""
    absent = "".join(axis for axis in "bh" if axis not in layout)
    return np.einsum(f"{absent}{layout}->bshd", np.reshape(x, (1,) * len(absent) + np.shape(x)))


def from_bshd(x, layout):
    """The inverse of `to_bshd`. Of an axis that the layout lacks, it keeps index 0."""
    absent = "".join(axis for axis in "bh" if axis not in layout)
    return np.einsum(f"bshd->{absent}{layout}", x)[(0,) * len(absent)]


def pair_channels(dim, pairing="half", blocks=1):
    """For each pair, its first and its second channel within the span."""
    if pairing == "interleaved":
        return np.arange(0, dim, 2), np.arange(1, dim, 2)
    channels = np.arange(dim).reshape(blocks, 2, dim // blocks // 2)
    return channels[:, 0].ravel(), channels[:, 1].ravel()


def _by_head(parameter, x):
    """A norm's weight or bias as [D] or [heads, D]."""
    parameter = f64(parameter)
    return parameter if parameter.shape == x.shape[-1:] else parameter.reshape(x.shape[-2:])


def _summed_like(parameter, terms):
    """The gradient of a weight or bias from its term for each element. With no parameter, that of a [D]."""
    shared = parameter is None or np.shape(parameter) == terms.shape[-1:]
    total = terms.sum(axis=tuple(range(terms.ndim - (1 if shared else 2))))
    return total if shared else total.reshape(np.shape(parameter))


def _mean(x, over):
    return np.mean(x, axis=-1 if over == "head" else (-2, -1), keepdims=True)


def rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0, over="head"):
    """Where heads matter, x is [..., heads, D], here and in the three functions below."""
    x = f64(x)
    normed = x / np.sqrt(_mean(x * x, over) + eps)
    return normed if weight is None else normed * (weight_offset + _by_head(weight, x))


def rms_norm_vjp(x, cotangent, weight=None, eps=1e-6, weight_offset=0.0, over="head"):
    """The gradients of `sum(rms_norm(x, weight) * cotangent)` for x and for the weight."""
    x, cotangent = f64(x), f64(cotangent)
    rms = np.sqrt(_mean(x * x, over) + eps)
    normed = x / rms
    weighted = cotangent if weight is None else cotangent * (weight_offset + _by_head(weight, x))
    return (weighted - normed * _mean(weighted * normed, over)) / rms, _summed_like(weight, cotangent * normed)


def layer_norm(x, weight=None, bias=None, eps=1e-5, weight_offset=0.0, over="head"):
    x = f64(x)
    normed = rms_norm(x - _mean(x, over), weight, eps, weight_offset, over)
    return normed if bias is None else normed + _by_head(bias, x)


def layer_norm_vjp(x, cotangent, weight=None, bias=None, eps=1e-5, weight_offset=0.0, over="head"):
    """The gradients for x, the weight and the bias."""
    x = f64(x)
    dx, dweight = rms_norm_vjp(x - _mean(x, over), cotangent, weight, eps, weight_offset, over)
    return dx - _mean(dx, over), dweight, _summed_like(bias, f64(cotangent))


def _turn(x, cos, sin, per, pairing, span, blocks, transpose):
    """Applies a 2x2 matrix, or its transpose, to each pair of a [B,S,H,D] array."""
    dim = cos.shape[-1] * (2 if per == "pair" else 1)
    assert dim == x.shape[-1] or (span is not None and dim < x.shape[-1])
    first, second = pair_channels(dim, pairing, blocks)
    if per == "pair":
        m00, m01, m10, m11 = cos, -sin, sin, cos
    else:
        m00, m01, m10, m11 = cos[..., first], -sin[..., first], sin[..., second], cos[..., second]
    if transpose:
        m01, m10 = m10, m01
    start = x.shape[-1] - dim if span == "back" else 0
    a, b = x[..., start + first], x[..., start + second]
    y = x.copy()
    y[..., start + first] = m00 * a + m01 * b
    y[..., start + second] = m10 * a + m11 * b
    return y


def _turn_vjp(x, cotangent, columns, per, pairing, span, blocks):
    """The gradients of `_turn` for cos and sin, before any sum: two arrays [B,S,H,columns]."""
    dim = columns * (2 if per == "pair" else 1)
    first, second = pair_channels(dim, pairing, blocks)
    start = x.shape[-1] - dim if span == "back" else 0
    a, b, da, db = (array[..., start + channels] for array in (x, cotangent) for channels in (first, second))
    if per == "pair":
        return a * da + b * db, a * db - b * da
    order = np.argsort(np.concatenate([first, second]))
    return tuple(np.concatenate(halves, axis=-1)[..., order] for halves in ([a * da, b * db], [-b * da, a * db]))


def _positions_by_axis(positions, seq, axes):
    """Positions as [A, B or 1, S]."""
    count = 1 if axes is None else max(axes) + 1
    if positions is None:
        return np.broadcast_to(np.arange(seq), (count, 1, seq))
    positions = np.asarray(positions)
    positions = positions[None] if axes is None else positions
    return positions[:, None] if positions.ndim == 2 else positions


def _positions_by_pair(positions, seq, axes, offset):
    """Positions as [B or 1, S, 1, R/2 or 1]."""
    by_axis = f64(_positions_by_axis(positions, seq, axes)) + f64(offset).reshape(1, -1, 1)
    return np.moveaxis(by_axis[[0] if axes is None else list(axes)], 0, -1)[:, :, None]


def rotate(
    x,
    positions=None,
    *,
    dim=None,
    theta=10_000.0,
    inv_freq=None,
    pairing="half",
    span=None,
    blocks=1,
    axes=None,
    offset=0,
    layout="bshd",
    scale=1.0,
    inverse=False,
    transpose=False,
):
    """`apply_rope` without a norm. With `transpose`, it maps a cotangent to the gradient for x."""
    x = to_bshd(f64(x), layout)
    if inv_freq is None:
        inv_freq = frequencies(x.shape[-1] if dim is None else dim, theta)
    inv_freq = np.atleast_2d(f64(inv_freq))  # [H or 1, R/2]
    cos, sin = cos_sin(_positions_by_pair(positions, x.shape[1], axes, offset), inv_freq)
    cos, sin = (cos / scale, -sin / scale) if inverse else (cos * scale, sin * scale)
    return from_bshd(_turn(x, cos, sin, "pair", pairing, span, blocks, transpose), layout)


def inv_freq_vjp(
    x, cotangent, positions=None, *, inv_freq, pairing="half", span=None, blocks=1, axes=None, offset=0, scale=1.0
):
    """The gradient of `sum(rotate(x) * cotangent)` for `inv_freq`. x is [B,S,H,D]."""
    x, inv_freq = f64(x), f64(inv_freq)
    by_pair = _positions_by_pair(positions, x.shape[1], axes, offset)
    cos, sin = cos_sin(by_pair, np.atleast_2d(inv_freq))
    dcos, dsin = _turn_vjp(x, f64(cotangent), inv_freq.shape[-1], "pair", pairing, span, blocks)
    return (scale * by_pair * (dsin * cos - dcos * sin)).sum(axis=tuple(range(4 - inv_freq.ndim)))


def _read_table(table, positions, seq, axes, offset):
    """A table as [B or 1, S, H or 1, W]. A token with any position outside it gets NaN."""
    if axes is None and np.ndim(table) == 4:
        return f64(table)
    table = f64(table)[None] if axes is None else f64(table)
    if table.ndim == 3:
        rows = _positions_by_axis(positions, seq, axes).astype(np.int64) + np.reshape(offset, (1, -1, 1))
        inside = np.all((rows >= 0) & (rows < table.shape[1]), axis=0)
        table = np.stack([part[np.where(inside, row, 0)] for part, row in zip(table, rows, strict=True)])
        table[:, ~inside] = np.nan
    columns = [table[0 if axes is None else axes[c], ..., c] for c in range(table.shape[-1])]
    return np.stack(columns, axis=-1)[:, :, None]


def rotate_tables(
    x,
    cos,
    sin,
    *,
    per,
    positions=None,
    pairing="half",
    span=None,
    blocks=1,
    axes=None,
    offset=0,
    layout="bshd",
    scale=1.0,
    transpose=False,
):
    """`apply_rope_tables`. With `transpose`, it maps a cotangent to the gradient for x."""
    x = to_bshd(f64(x), layout)
    cos, sin = (scale * _read_table(table, positions, x.shape[1], axes, offset) for table in (cos, sin))
    return from_bshd(_turn(x, cos, sin, per, pairing, span, blocks, transpose), layout)


def tables_vjp(
    x, cotangent, shape, *, per, positions=None, pairing="half", span=None, blocks=1, axes=None, offset=0, scale=1.0
):
    """The gradients of `sum(rotate_tables(x) * cotangent)` for tables of this shape. x is [B,S,H,D]."""
    size = int(np.prod(shape))
    # Reading a table that holds its own indices tells which entry each element used.
    entries = _read_table(np.arange(size).reshape(shape), positions, np.shape(x)[1], axes, offset).astype(np.int64)
    return tuple(
        scale * np.bincount(np.broadcast_to(entries, terms.shape).ravel(), terms.ravel(), size).reshape(shape)
        for terms in _turn_vjp(f64(x), f64(cotangent), shape[-1], per, pairing, span, blocks)
    )


def packed_heads(num_heads, num_kv_heads, packing="concat"):
    """Which of the H + 2K packed heads are q's, k's and v's."""
    if packing == "concat":
        roles = "q" * num_heads + "k" * num_kv_heads + "v" * num_kv_heads
    else:
        roles = ("q" * (num_heads // num_kv_heads) + "kv") * num_kv_heads
    return [[head for head, role in enumerate(roles) if role == wanted] for wanted in "qkv"]


def split_qkv(qkv, num_heads, num_kv_heads, packing="concat"):
    """[..., H + 2K, D] to (q, k, v), in the same dtype."""
    return tuple(np.asarray(qkv)[..., heads, :] for heads in packed_heads(num_heads, num_kv_heads, packing))


def join_qkv(q, k, v, packing="concat"):
    """The inverse of `split_qkv`."""
    order = np.concatenate(packed_heads(q.shape[-2], k.shape[-2], packing))
    return np.concatenate([q, k, v], axis=-2)[..., np.argsort(order), :]


def write_cache(cache, values, *, cache_index=None, slots=None):
    """The cache after storing `values` [B,S,K,D], one token at a time."""
    cache, values = f64(cache), f64(values)
    batch, seq = values.shape[:2]
    for b, s in np.ndindex(batch, seq):
        if slots is not None:
            page, row = divmod(int(np.asarray(slots)[b, s]), cache.shape[1])
        elif np.ndim(cache_index) == 2:
            page, row = b, int(np.asarray(cache_index)[b, s])
        else:
            first = int(np.broadcast_to(cache_index, (batch,))[b])
            page, row = b, first + s if first >= 0 else -1
        if 0 <= page < cache.shape[0] and 0 <= row < cache.shape[1]:
            cache[page, row] = values[b, s]
    return cache


def _cache_axes(cache_layout):
    """A cache layout's letters without brackets, and those it lacks of `l2bshd`. Pages take the batch's place."""
    letters = cache_layout.replace("(", "").replace(")", "").replace("p", "b")
    return letters, "".join(axis for axis in "l2bshd" if axis not in letters)


def to_cache_layout(cache, cache_layout):
    """Reorders [L, 2, B or pages, rows, K, D] to a cache layout. The axes that it lacks must have size 1."""
    letters, absent = _cache_axes(cache_layout)
    ordered = np.transpose(cache, ["l2bshd".index(axis) for axis in absent + letters])
    shape = list(ordered.shape[len(absent) :])
    if "(" in cache_layout:
        at = cache_layout.index("(")
        shape[at : at + 2] = [shape[at] * shape[at + 1]]
    return np.ascontiguousarray(ordered).reshape(shape)


def from_cache_layout(cache, cache_layout):
    """The inverse of `to_cache_layout`."""
    letters, absent = _cache_axes(cache_layout)
    shape = list(np.shape(cache))
    if "(" in cache_layout:
        at = cache_layout.index("(")
        shape[at : at + 1] = [2, shape[at] // 2] if letters[at] == "2" else [shape[at] // 2, 2]
    ordered = np.reshape(cache, [1] * len(absent) + shape)
    return np.transpose(ordered, [(absent + letters).index(axis) for axis in "l2bshd"])


def head_scales(values, largest, scale_range):
    """The scale of each head of a quantised cache, [..., 1], before it is rounded to its dtype."""
    peak = np.abs(f64(values)).max(axis=-1, keepdims=True)
    return np.where(np.isfinite(peak), np.clip(peak / largest, *scale_range), np.nan)


def packed_positions(cu_seqlens, total_tokens, offsets=None):
    positions = np.zeros(total_tokens, np.int64)
    for i in range(len(cu_seqlens) - 1):
        start, end = int(cu_seqlens[i]), int(cu_seqlens[i + 1])
        positions[start:end] = np.arange(end - start) + (0 if offsets is None else int(offsets[i]))
    return positions


def grid_positions(grid_thw, merge_size=1, total_tokens=None):
    """[2, N] rows and columns: grid by grid, frame by frame, block by block, row-major in a block."""
    cells = [
        (top + row, left + column)
        for frames, height, width in np.asarray(grid_thw).tolist()
        for _ in range(frames)
        for top in range(0, height - merge_size + 1, merge_size)
        for left in range(0, width - merge_size + 1, merge_size)
        for row in range(merge_size)
        for column in range(merge_size)
    ]
    if total_tokens is not None:
        cells = (cells + [(0, 0)] * total_tokens)[:total_tokens]
    return np.array(cells, np.int64).reshape(-1, 2).T


def numeric_gradient(function, x, step=1e-6):
    """The gradient of a scalar float64 function by central differences, for a small x."""
    x = f64(x)
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[index] = step
        gradient[index] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return gradient
