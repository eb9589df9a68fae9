"""One check for each op: seeded inputs, one program for the result and its gradients, and the oracle.

A test states only what differs from the defaults. `b`, `s`, `heads` and `d` are sizes; `d`, `dtype` and
`norm` are one value, or a tuple with one for each array.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import oracle
from helpers import allowing, assert_close, assert_same_bits, integers, normal, run, shape_in, with_vjp

import jax_rope
from jax_rope import RMSNorm, Rope

# A parameter's gradient is a float32 sum over up to 10^5 heads, in an order that the backend chooses.
SUM_TOLERANCE = 2e-5


def named(cases):
    """Arguments for `pytest.mark.parametrize` from a dict of named cases."""
    return {"argnames": "case", "argvalues": list(cases.values()), "ids": list(cases)}


@dataclass(frozen=True)
class Norm:
    """An `RMSNorm` to test. `weight` is the weight's dtype, or None for no weight."""

    weight: str | None = "float32"
    eps: float = 1e-6
    weight_offset: float = 0.0


def _each(value, count):
    return value if isinstance(value, tuple) else (value,) * count


def _weights(norms, widths):
    return tuple(
        normal((d,), norm.weight, seed) if norm and norm.weight else None
        for seed, (norm, d) in enumerate(zip(norms, widths, strict=True))
    )


def _rms_norms(norms, weights):
    return tuple(
        norm and RMSNorm(weight, norm.eps, norm.weight_offset) for norm, weight in zip(norms, weights, strict=True)
    )


def _arrays(layout, b, s, heads, widths, dtypes, seed=0):
    return tuple(
        normal(shape_in(layout, b, s, h, d), dtype, seed + i)
        for i, (h, d, dtype) in enumerate(zip(heads, widths, dtypes, strict=True))
    )


def _positions(kind, layout, b, s, axes, low, high):
    """Random positions of a named shape. An array, or None, stands for itself."""
    if not isinstance(kind, str):
        return kind
    shapes = {"batched": (b, s), "one row": (1, s), "shared": (s,) if axes is None else (1, s)}
    shape = shapes[kind] if "b" in layout else (s,)
    return integers(shape if axes is None else (max(axes) + 1, *shape), low, high)


def _kernels(arrays, count):
    return count if any(array.size for array in arrays) else 0


class Rotation:
    """The options that the ops with a `Rope` share, for the package and for the oracle."""

    def __init__(self, layout, b, s, d, *, positions="batched", identity=False, dim=None, **options):
        fields = {k: options.pop(k) for k in ("theta", "pairing", "span", "blocks", "axes") if k in options}
        self.identity = identity
        self.rope = Rope.identity() if identity else Rope(dim or d, **fields)
        self.traced = {k: options.pop(k) for k in ("offset", "inv_freq") if k in options}
        self.traced["positions"] = _positions(positions, layout, b, s, fields.get("axes"), -1000, 1000)
        self.static = {"layout": layout, **options}
        self._oracle_options = {"dim": dim, **fields, **self.traced, **self.static}

    def _rotate(self, x, transpose):
        return x if self.identity else oracle.rotate(x, transpose=transpose, **self._oracle_options)

    def forward(self, x, norm, weight):
        return self._rotate(oracle.rms_norm(x, weight, norm.eps, norm.weight_offset) if norm else x, False)

    def backward(self, x, norm, weight, cotangent):
        """The gradients for x and for the weight."""
        turned = self._rotate(cotangent, True)
        return oracle.rms_norm_vjp(x, turned, weight, norm.eps, norm.weight_offset) if norm else (turned, None)


def check_rope(
    implementation,
    *,
    b=2,
    s=5,
    heads=(3, 1),
    d=16,
    dtype="float32",
    layout="bshd",
    norm=None,
    inplace=False,
    **options,
):
    widths, dtypes, norms = (_each(value, len(heads)) for value in (d, dtype, norm))
    rotation = Rotation(layout, b, s, widths[0], **options)
    xs, cotangents = (_arrays(layout, b, s, heads, widths, dtypes, seed) for seed in (0, 100))
    weights = _weights(norms, widths)

    def program(cotangents, xs, weights, traced):
        def op(xs, weights):
            return jax_rope.apply_rope(
                xs,
                rope=rotation.rope,
                norm=_rms_norms(norms, weights) if norm else None,
                inplace=inplace,
                implementation=implementation,
                **traced,
                **rotation.static,
            )

        return with_vjp(op)(cotangents, xs, weights)

    with allowing(*dtypes):
        args = (cotangents, xs, weights, rotation.traced)
        ys, (dxs, dweights) = run(implementation, program, *args, kernels=_kernels(xs, 2))
    for i, (x, weight) in enumerate(zip(xs, weights, strict=True)):
        assert_close(ys[i], rotation.forward(x, norms[i], weight), x.dtype)
        dx, dweight = rotation.backward(x, norms[i], weight, cotangents[i])
        assert_close(dxs[i], dx, x.dtype)
        if weight is not None:
            assert_close(dweights[i], dweight, weight.dtype, tolerance=SUM_TOLERANCE)


def check_tables(
    implementation,
    *,
    per,
    b=2,
    s=5,
    heads=(3, 1),
    d=16,
    dim=None,
    dtype="float32",
    table_dtype="float32",
    rows=11,
    positions="batched",
    layout="bshd",
    inplace=False,
    **options,
):
    """`rows` is a number, or (B or 1, S) for tables by token. The entries are unrelated random numbers."""
    widths, dtypes = (_each(value, len(heads)) for value in (d, dtype))
    xs, cotangents = (_arrays(layout, b, s, heads, widths, dtypes, seed) for seed in (0, 100))
    axes = options.get("axes")
    by_token = isinstance(rows, tuple)
    positions = None if by_token else _positions(positions, layout, b, s, axes, 0, rows)
    columns = (dim or widths[0]) // (2 if per == "pair" else 1)
    shape = (*([] if axes is None else [max(axes) + 1]), *_each(rows, 1), columns)
    cos, sin = normal(shape, table_dtype, 1), normal(shape, table_dtype, 2)
    options |= {"per": per, "layout": layout}

    def program(cotangents, xs, cos, sin, positions):
        def op(xs):
            return jax_rope.apply_rope_tables(
                xs, cos, sin, positions=positions, inplace=inplace, implementation=implementation, **options
            )

        return with_vjp(op)(cotangents, xs)

    with allowing(*dtypes, table_dtype):
        ys, (dxs,) = run(implementation, program, cotangents, xs, cos, sin, positions, kernels=_kernels(xs, 2))
    for x, cotangent, y, dx in zip(xs, cotangents, ys, dxs, strict=True):
        assert_close(y, oracle.rotate_tables(x, cos, sin, positions=positions, **options), x.dtype)
        expected = oracle.rotate_tables(cotangent, cos, sin, positions=positions, transpose=True, **options)
        assert_close(dx, expected, x.dtype)


def _pack(parts, layout, packing, flat):
    packed = oracle.from_bshd(oracle.join_qkv(*(oracle.to_bshd(x, layout) for x in parts), packing), layout)
    return packed.reshape(*packed.shape[:-2], packed.shape[-2] * packed.shape[-1]) if flat else packed


def check_qkv(
    implementation,
    *,
    b=2,
    s=5,
    heads=(4, 2),
    d=16,
    dtype="float32",
    layout="bshd",
    packing="concat",
    flat=False,
    norm=None,
    **options,
):
    """`flat` merges the packed array's last two axes, as a projection returns them."""
    rotation = Rotation(layout, b, s, d, **options)
    sizes = (layout, b, s, (*heads, heads[1]), (d,) * 3, (dtype,) * 3)
    parts, cotangents = _arrays(*sizes), _arrays(*sizes, seed=100)
    norms = _each(norm, 2)
    weights = _weights(norms, (d, d))

    def program(cotangents, qkv, weights, traced):
        def op(qkv, weights):
            q_norm, k_norm = _rms_norms(norms, weights)
            return jax_rope.apply_rope_qkv(
                qkv,
                rope=rotation.rope,
                num_heads=heads[0],
                num_kv_heads=heads[1],
                packing=packing,
                q_norm=q_norm,
                k_norm=k_norm,
                implementation=implementation,
                **traced,
                **rotation.static,
            )

        return with_vjp(op)(cotangents, qkv, weights)

    with allowing(dtype):
        args = (cotangents, _pack(parts, layout, packing, flat), weights, rotation.traced)
        ys, (dqkv, dweights) = run(implementation, program, *args, kernels=_kernels(parts, 2))
    dparts = []
    for i, weight in enumerate(weights):
        assert_close(ys[i], rotation.forward(parts[i], norms[i], weight), dtype)
        dx, dweight = rotation.backward(parts[i], norms[i], weight, cotangents[i])
        dparts.append(dx)
        if weight is not None:
            assert_close(dweights[i], dweight, weight.dtype, tolerance=SUM_TOLERANCE)
    assert_same_bits(ys[2], parts[2])
    assert_close(dqkv, _pack([oracle.f64(x) for x in (*dparts, cotangents[2])], layout, packing, flat), dtype)


def check_cache(
    implementation,
    *,
    b=2,
    s=5,
    heads=(4, 2),
    d=16,
    dtype="float32",
    cache_dtype=None,
    layout="bshd",
    packing="concat",
    flat=False,
    norm=None,
    cache_index=None,
    slots=None,
    pages=None,
    k_scale=None,
    v_scale=None,
    **options,
):
    """`packing=None` passes (q, k, v). `pages` is (count, size). Left out, the slots are scattered.

    A contiguous cache has S + 3 rows.
    """
    widths = _each(d, 3)
    rotation = Rotation(layout, b, s, widths[0], **options)
    parts = _arrays(layout, b, s, (*heads, heads[1]), widths, (dtype,) * 3)
    norms = _each(norm, 2)
    weights = _weights(norms, widths[:2])
    tokens = (b, s) if "b" in layout else (s,)
    if cache_index is None:
        leading = pages or (b * s // 4 + 2, 4)
        if slots is None:
            slots = np.random.default_rng(0).permutation(np.prod(leading))[: np.prod(tokens)].reshape(tokens)
            slots = slots.astype(np.int32)
    else:
        leading = (*tokens[:-1], s + 3)
    cache_dtypes = _each(cache_dtype or dtype, 2)
    caches = [normal((*leading, heads[1], widths[1 + i]), cache_dtypes[i], 50 + i) for i in range(2)]
    traced = {"cache_index": cache_index, "slots": slots, "k_scale": k_scale, "v_scale": v_scale}
    split = {"num_heads": heads[0], "num_kv_heads": heads[1], "packing": packing} if packing else {}

    def program(qkv, caches, weights, traced):
        q_norm, k_norm = _rms_norms(norms, weights)
        return jax_rope.apply_rope_and_cache(
            qkv,
            *caches,
            rope=rotation.rope,
            q_norm=q_norm,
            k_norm=k_norm,
            implementation=implementation,
            **split,
            **traced,
            **rotation.static,
        )

    with allowing(dtype, *cache_dtypes):
        qkv = _pack(parts, layout, packing, flat) if packing else parts
        args = (qkv, caches, weights, traced | rotation.traced)
        q, *written = run(implementation, program, *args, kernels=_kernels(parts, 1))
    assert_close(q, rotation.forward(parts[0], norms[0], weights[0]), dtype)

    def with_batch(array, rank):
        return np.asarray(array)[None] if "b" not in layout and np.ndim(array) == rank else array

    where = {"cache_index": with_batch(cache_index, 1), "slots": with_batch(slots, 1)}
    values = (rotation.forward(parts[1], norms[1], weights[1]), parts[2])
    for after, before, value, scale in zip(written, caches, values, (k_scale, v_scale), strict=True):
        value = oracle.to_bshd(oracle.f64(value), layout)
        if scale is not None:
            value = value / oracle.f64(scale).reshape(-1, 1)
        if before.dtype.itemsize == 1:
            value = np.clip(value, float(jnp.finfo(before.dtype).min), float(jnp.finfo(before.dtype).max))
        expected = oracle.write_cache(with_batch(before, 3), value, **where).reshape(before.shape)
        # A float64 cache holds the result of x's arithmetic, which may be float32.
        assert_close(after, expected, before.dtype, tolerance=None if dtype == "float64" else 5e-6)
        kept = expected == oracle.f64(before)
        assert_same_bits(after[kept], before[kept])
