"""What each original kernel computes, in float64 NumPy, stated in its own terms."""

import itertools

import numpy as np
from oracle import f64


def rot(x):
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([-second, first], axis=-1)


def turn(x, cos, sin, transpose=False):
    """`x cos + rot(x) sin` over the tables' width, or its transpose. Other channels are copied."""
    x, cos, sin = f64(x), f64(cos), f64(sin)
    span, rest = np.split(x, [cos.shape[-1]], axis=-1)
    turned = span * cos - rot(span * sin) if transpose else span * cos + rot(span) * sin
    return np.concatenate([turned, rest], axis=-1)


def multimodal_rope(q, k, cos, sin, sections, convention="wall_x", transpose=False):
    runs = [2 * section for section in sections] if convention == "wall_x" else list(sections) * 2

    def chosen(table):
        pieces = np.split(f64(table), np.cumsum(runs)[:-1], axis=-1)
        return np.concatenate([piece[i % 3] for i, piece in enumerate(pieces)], axis=-1)[:, None]

    return tuple(turn(x, chosen(cos), chosen(sin), transpose) for x in (q, k))


def rot_pos_emb(inv_freq, grids, merge):
    rows = [
        np.concatenate([(merge * block_row + i) * f64(inv_freq), (merge * block_column + j) * f64(inv_freq)])
        for frames, height, width in grids
        for _, block_row, block_column, i, j in np.ndindex(frames, height // merge, width // merge, merge, merge)
    ]
    return np.reshape(rows, (len(rows), 2 * len(inv_freq)))


def apex_cached(t, cos, sin, transpose=False):
    return turn(t, cos[: len(t)], sin[: len(t)], transpose)


def apex_plain(t, freqs, transpose=False):
    return apex_cached(t, np.cos(f64(freqs)), np.sin(f64(freqs)), transpose)


def apex_thd(t, cu_seqlens, freqs, transpose=False):
    y = f64(t)
    for start, end in itertools.pairwise(cu_seqlens):
        y[start:end] = apex_plain(t[start:end, None], freqs, transpose)[:, 0]
    return y


def apex_2d(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w, transpose=False):
    image = f64(t).reshape(len(t), img_h, img_w, *t.shape[2:])
    first, second = np.split(image, 2, axis=-1)
    by_row = turn(first, cos_h[:, :img_h, None], sin_h[:, :img_h, None], transpose)
    by_column = turn(second, cos_w[:, None, :img_w], sin_w[:, None, :img_w], transpose)
    return np.concatenate([by_row, by_column], axis=-1).reshape(t.shape)


def llmc_frequencies(dim, theta, use_scaled):
    plain = theta ** (-np.arange(0, dim, 2) / dim)
    if not use_scaled:
        return plain
    wavelength = 2 * np.pi / plain
    mix = (8192 / wavelength - 1) / 3
    between = (1 - mix) * plain / 8 + mix * plain
    return np.where(wavelength < 2048, plain, np.where(wavelength > 8192, plain / 8, between))


def llmc_forward(x, freqs_cis, transpose=False):
    factors = f64(freqs_cis).reshape(len(freqs_cis), 1, -1).view(np.complex128)[: x.shape[1]]
    return (f64(x).view(np.complex128) * (factors.conj() if transpose else factors)).view(np.float64)


def boostr_half(x, cos, sin, attn_scale=1.0, transpose=False):
    cos, sin = (np.tile(f64(table[: x.shape[2]]), 2) for table in (cos, sin))
    return turn(x, cos, sin, transpose) * f64(attn_scale)


def boostr_interleaved(x, cos, sin, transpose=False):
    table = np.stack([f64(cos), f64(sin)], axis=-1)
    return llmc_forward(np.ascontiguousarray(x.swapaxes(1, 2)), table, transpose).swapaxes(1, 2)
