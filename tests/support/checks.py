"""One check for each op: seeded inputs, one program for the result and its gradients, and the oracle.

A test states only what differs from the defaults. `b`, `s`, `heads` and `d` are sizes; `d`, `dtype` and
`norm` are one value, or a tuple with one for each array. The oracle's side works in [B,S,H,D] throughout.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from helpers import allowing, assert_close, assert_same_bits, integers, normal, run, shape_in, with_vjp

import jax_rope
from jax_rope import Rope

# A parameter's gradient is a float32 sum over up to 10^5 heads, in an order that the backend chooses.
SUM_TOLERANCE = 2e-5


def named(cases):
    """Arguments for `pytest.mark.parametrize` from a dict of named cases."""
    return {"argnames": "case", "argvalues": list(cases.values()), "ids": list(cases)}


@dataclass(frozen=True)
class Norm:
    """A norm to test: a `LayerNorm` if `centered`, else an `RMSNorm`.

    `weight` and `bias` are dtypes, or None for none. `shape` is theirs: "d", "hd", or "(hd)" for [heads * D].
    """

    weight: str | None = "float32"
    eps: float = 1e-6
    weight_offset: float = 0.0
    centered: bool = False
    bias: str | None = None
    over: str = "head"
    after_rope: bool = False
    shape: str = "d"
    bias_shape: str | None = None

    def draw(self, heads, d, seed):
        """The package's norm, with seeded parameters."""
        shapes = {"d": (d,), "hd": (heads, d), "(hd)": (heads * d,)}
        weight = self.weight and normal(shapes[self.shape], self.weight, seed)
        bias = self.bias and normal(shapes[self.bias_shape or self.shape], self.bias, seed + 30)
        settings = dict(eps=self.eps, weight_offset=self.weight_offset, over=self.over, after_rope=self.after_rope)
        return jax_rope.LayerNorm(weight, bias, **settings) if self.centered else jax_rope.RMSNorm(weight, **settings)


@dataclass(frozen=True)
class Table:
    """`Tables` to test, of unrelated random numbers.

    `shape` is "rows" for tables read at positions, or names the leading axes of tables by token: "bs", "1s", "bsh",
    "1sh" or "bs1".
    """

    per: str = "pair"
    shape: str = "rows"
    dtype: str = "float32"
    rows: int = 11


def _each(value, count):
    return value if isinstance(value, tuple) else (value,) * count


def _draw_norms(norms, heads, widths):
    """For each array None, a norm, or a list of those with one for each input of a joint call."""

    def draw(norm, h, d, seed):
        if isinstance(norm, list):
            return [draw(one, h, d, seed + 10 * i) for i, one in enumerate(norm)]
        return norm and norm.draw(h, d, seed)

    return tuple(draw(*sizes, seed) for seed, sizes in enumerate(zip(norms, heads, widths, strict=True)))


def _normed(norm, x):
    if norm is None:
        return oracle.f64(x)
    settings = (norm.eps, norm.weight_offset, norm.over)
    if isinstance(norm, jax_rope.RMSNorm):
        return oracle.rms_norm(x, norm.weight, *settings)
    return oracle.layer_norm(x, norm.weight, norm.bias, *settings)


def _normed_vjp(norm, x, cotangent):
    """The gradient for x, and a list with that of each of the norm's leaves."""
    if norm is None:
        return cotangent, []
    settings = (norm.eps, norm.weight_offset, norm.over)
    if isinstance(norm, jax_rope.RMSNorm):
        parameters, (dx, *gradients) = [norm.weight], oracle.rms_norm_vjp(x, cotangent, norm.weight, *settings)
    else:
        parameters = [norm.weight, norm.bias]
        dx, *gradients = oracle.layer_norm_vjp(x, cotangent, *parameters, *settings)
    return dx, [gradient for gradient, given in zip(gradients, parameters, strict=True) if given is not None]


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


def _assert_sums_close(actual, expected, parameters, dtypes):
    """Compares the gradients of a pytree of parameters. `dtypes` are those of the arrays that they were summed over."""
    for got, wanted, parameter in zip(jax.tree.leaves(actual), expected, jax.tree.leaves(parameters), strict=True):
        exact = {*dtypes, parameter.dtype.name} == {"float64"}
        assert_close(got, wanted, parameter.dtype, tolerance=1e-11 if exact else SUM_TOLERANCE)


class Gradients(NamedTuple):
    """What the oracle expects. `norm` and `angles` list leaves."""

    x: np.ndarray
    norm: list
    angles: list


class Rotation:
    """The options that the ops with a `Rope` or `Tables` share, for the package and for the oracle.

    `angles` holds the tables or `inv_freq`, and is differentiated if `learned`. `traced` holds the other arrays.
    """

    def __init__(
        self, layout, b, s, h, d, *, positions="batched", identity=False, dim=None, table=None, learned=False, **options
    ):
        self.fields = {k: options.pop(k) for k in ("theta", "pairing", "span", "blocks", "axes") if k in options}
        self.identity, self.dim, self.table, self.learned = identity, dim or d, table, learned
        axes = self.fields.get("axes")
        self.angles = [options.pop("inv_freq")] if "inv_freq" in options else []
        self.traced = {"offset": options.pop("offset")} if "offset" in options else {}
        if table is None:
            self.traced["positions"] = _positions(positions, layout, b, s, axes, -1000, 1000)
        else:
            sizes = {"b": b if "b" in layout else 1, "s": s, "h": h, "1": 1}
            leading = [table.rows] if table.shape == "rows" else [sizes[axis] for axis in table.shape]
            shape = (*([max(axes) + 1] if axes else []), *leading, self.dim // (2 if table.per == "pair" else 1))
            self.angles = [normal(shape, table.dtype, seed) for seed in (1, 2)]
            last = table.rows - np.max(self.traced.get("offset", 0))
            self.traced["positions"] = (
                _positions(positions, layout, b, s, axes, 0, last) if table.shape == "rows" else None
            )
        self._oracle_options = {**self.fields, **self.traced, **options}
        self.static = {"layout": layout, **options}
        self.dtypes = [table.dtype] if table else []

    def options(self, angles, traced):
        """The package's keyword arguments, given `self.angles` and `self.traced` as a program sees them."""
        angles = angles if self.learned else jax.lax.stop_gradient(angles)
        if self.table:
            return {"rope": jax_rope.Tables(*angles, per=self.table.per, **self.fields), **traced, **self.static}
        rope = Rope.identity() if self.identity else Rope(self.dim, **self.fields)
        return {"rope": rope, "inv_freq": angles[0] if angles else None, **traced, **self.static}

    def _rotate(self, x, transpose=False):
        if self.identity:
            return x
        options = {"transpose": transpose, **self._oracle_options}
        if self.table:
            return oracle.rotate_tables(x, *self.angles, per=self.table.per, **options)
        return oracle.rotate(x, dim=self.dim, inv_freq=self.angles[0] if self.angles else None, **options)

    def _angles_vjp(self, x, cotangent):
        if not self.learned:
            return []
        if self.table:
            return oracle.tables_vjp(x, cotangent, self.angles[0].shape, per=self.table.per, **self._oracle_options)
        return [oracle.inv_freq_vjp(x, cotangent, inv_freq=self.angles[0], **self._oracle_options)]

    def forward(self, x, norm, lengths=None, turns=True):
        """x normed and turned. `lengths` cut the sequence into a joint call's inputs, for a list of norms."""
        before, after = _Norms(norm, lengths, False), _Norms(norm, lengths, True)
        x = before.forward(x)
        return after.forward(self._rotate(x) if turns else x)

    def backward(self, x, norm, cotangent, lengths=None, turns=True):
        before, after = _Norms(norm, lengths, False), _Norms(norm, lengths, True)
        normed = before.forward(x)
        turned = self._rotate(normed) if turns and any(after.norms) else normed
        dturned, dafter = after.backward(turned, oracle.f64(cotangent))
        dx, dbefore = before.backward(x, self._rotate(dturned, True) if turns else dturned)
        dnorm = [leaf for early, late in zip(dbefore, dafter, strict=True) for leaf in early + late]
        return Gradients(dx, dnorm, self._angles_vjp(normed, dturned) if turns else [])

    def assert_gradients(self, actual, expected, dtypes):
        """Compares the gradient of `angles` with the sum of what each array gives it."""
        if self.learned:
            terms = [gradients.angles for gradients in expected if len(gradients.angles)]
            _assert_sums_close(actual, np.sum(terms, axis=0), self.angles, dtypes)


class _Norms:
    """The norms of one array that come on one side of the rotation, each over its own run of tokens."""

    def __init__(self, norm, lengths, after_rope):
        norms = norm if isinstance(norm, list) else [norm]
        self.norms = [one if one and one.after_rope == after_rope else None for one in norms]
        self._cuts = np.cumsum(lengths)[:-1] if isinstance(norm, list) else []

    def forward(self, x):
        return np.concatenate(list(map(_normed, self.norms, np.split(x, self._cuts, axis=1))), axis=1)

    def backward(self, x, cotangent):
        runs = list(map(_normed_vjp, self.norms, *(np.split(array, self._cuts, axis=1) for array in (x, cotangent))))
        return np.concatenate([dx for dx, _ in runs], axis=1), [leaves for _, leaves in runs]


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
    repeats=0,
    **options,
):
    widths, dtypes = (_each(value, len(heads)) for value in (d, dtype))
    rotation = Rotation(layout, b, s, heads[0], widths[0], **options)
    xs, cotangents = (_arrays(layout, b, s, heads, widths, dtypes, seed) for seed in (0, 100))
    norms = _draw_norms(_each(norm, len(heads)), heads if "h" in layout else [1] * len(heads), widths)

    def program(cotangents, xs, norms, angles, traced):
        def op(xs, norms, angles):
            settings = dict(norm=norms if norm else None, inplace=inplace, implementation=implementation)
            return jax_rope.apply_rope(xs, **settings, **rotation.options(angles, traced))

        return with_vjp(op)(cotangents, xs, norms, angles)

    with allowing(*dtypes, *rotation.dtypes):
        args = (cotangents, xs, norms, rotation.angles, rotation.traced)
        ys, (dxs, dnorms, dangles) = run(implementation, program, *args, kernels=_kernels(xs, 2), repeats=repeats)
    expected = []
    for i, dtype in enumerate(dtypes):
        x, cotangent = (oracle.to_bshd(arrays[i], layout) for arrays in (xs, cotangents))
        expected.append(rotation.backward(x, norms[i], cotangent))
        assert_close(ys[i], oracle.from_bshd(rotation.forward(x, norms[i]), layout), dtype)
        assert_close(dxs[i], oracle.from_bshd(expected[i].x, layout), dtype)
        _assert_sums_close(dnorms[i], expected[i].norm, norms[i], [dtype])
    rotation.assert_gradients(dangles, expected, dtypes)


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
    """`rows` is a number, or the leading axes of tables by token. The entries are unrelated random numbers."""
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


class Projection:
    """q, k, v and perhaps a gate, each [B,S,heads,D], and the options that the ops on a `qkv` share.

    `packing=None` passes (q, k, v). `flat` merges heads and channels, as a projection returns them, and `stacked`
    passes [B,S,3,H,D]. `norm` is for q and k. `q_multiplier` is a float, or named as positions are.
    """

    def __init__(
        self,
        *,
        b=2,
        s=5,
        heads=(4, 2),
        d=16,
        dtype="float32",
        layout="bshd",
        packing="concat",
        flat=False,
        stacked=False,
        gate=False,
        norm=None,
        v_norm=None,
        q_multiplier=None,
        **options,
    ):
        self.b, self.s, self.dtype = b if "b" in layout else 1, s, dtype
        self.layout, self._packing, self._flat, self._stacked = layout, packing, flat, stacked
        widths = _each(d, 3)
        self._heads, self._widths = (*heads, heads[1], *heads[:gate]), (*widths, *widths[:gate])
        self.parts = self.draw(0)
        self.rotation = Rotation(layout, b, s, heads[0], widths[0], **options)
        self.norms = _draw_norms((*_each(norm, 2), v_norm), self._heads[:3], widths)
        self._static = {"gate": True} if gate else {}
        if not stacked and (packing or flat):
            self._static |= {"num_heads": heads[0], "num_kv_heads": heads[1], "packing": packing or "concat"}
        self._factor, multiplier = _q_multiplier(q_multiplier, layout, b, s)
        self.traced = dict(self.rotation.traced)
        (self.traced if isinstance(q_multiplier, str) else self._static).update(multiplier)

    def draw(self, seed):
        return _arrays("bshd", self.b, self.s, self._heads, self._widths, [self.dtype] * len(self._heads), seed)

    def _in_layout(self, x):
        if not self._flat:
            return oracle.from_bshd(x, self.layout)
        return oracle.from_bshd(x.reshape(*x.shape[:2], 1, x.shape[2] * x.shape[3]), self.layout.replace("h", ""))

    def pack(self, parts):
        """The `qkv` argument that holds these arrays."""
        q, k, v, *gate = parts
        if self._stacked:
            return np.stack([oracle.from_bshd(x, self.layout) for x in parts], axis=-3)
        q = np.concatenate([q, *gate], axis=-1)
        if self._packing is None:
            return tuple(map(self._in_layout, (q, k, v)))
        q = q.reshape(*q.shape[:2], q.shape[2] * (1 + len(gate)), k.shape[-1])
        return self._in_layout(oracle.join_qkv(q, k, v, self._packing))

    def options(self, norms, angles, traced):
        norms = {f"{name}_norm": norm for name, norm in zip("qkv", norms, strict=True) if norm is not None}
        return norms | self._static | self.rotation.options(angles, traced)

    def forward(self, lengths=None):
        q, k, v = (self.rotation.forward(self.parts[i], self.norms[i], lengths, turns=i < 2) for i in range(3))
        return q * self._factor, k, v, *map(oracle.f64, self.parts[3:])

    def backward(self, cotangents, lengths=None):
        """`Gradients` for each of `parts`."""
        dq, *others = map(oracle.f64, cotangents)
        norms = (*self.norms, None)
        return [
            self.rotation.backward(x, norms[i], cotangent, lengths, turns=i < 2)
            for i, (x, cotangent) in enumerate(zip(self.parts, (dq * self._factor, *others), strict=True))
        ]


def _q_multiplier(kind, layout, b, s):
    """The factor that broadcasts against q, and the keyword argument."""
    if not isinstance(kind, str):
        return (1.0, {}) if kind is None else (kind, {"q_multiplier": kind})
    by_token = normal((b if kind == "batched" else 1, s) if "b" in layout else (s,), seed=7)
    return oracle.f64(np.atleast_2d(by_token))[:, :, None, None], {"q_multiplier": by_token}


def check_qkv(implementation, *, s=5, repeats=0, **options):
    """The options are `Projection`'s. With a tuple for `s`, the op is `apply_rope_joint`, and a norm may be a list."""
    joint = isinstance(s, tuple)
    lengths = s if joint else (s,)
    given = Projection(s=sum(lengths), **options)
    rotation, layout, dtype = given.rotation, given.layout, given.dtype
    cotangents = given.draw(100)

    def inputs(parts):
        runs = zip(*(np.split(x, np.cumsum(lengths)[:-1], axis=1) for x in parts), strict=True)
        return [given.pack(run) for run in runs] if joint else given.pack(parts)

    def program(cotangents, qkv, norms, angles, traced):
        def op(qkv, norms, angles):
            function = jax_rope.apply_rope_joint if joint else jax_rope.apply_rope_qkv
            return function(qkv, implementation=implementation, **given.options(norms, angles, traced))

        return with_vjp(op)(cotangents, qkv, norms, angles)

    with allowing(dtype, *rotation.dtypes):
        laid_out = tuple(oracle.from_bshd(x, layout) for x in cotangents)
        args = (laid_out, inputs(given.parts), given.norms, rotation.angles, given.traced)
        kernels = _kernels(given.parts, 2)
        ys, (dqkv, dnorms, dangles) = run(implementation, program, *args, kernels=kernels, repeats=repeats)
    for y, wanted in zip(ys, given.forward(lengths), strict=True):
        assert_close(y, oracle.from_bshd(wanted, layout), dtype)
    untouched = 2 if given.norms[2] is None else 3
    assert_same_bits(ys[untouched:], [oracle.from_bshd(x, layout) for x in given.parts[untouched:]])
    expected = given.backward(cotangents, lengths)
    packed = inputs([gradients.x for gradients in expected])
    for got, wanted in zip(jax.tree.leaves(dqkv), jax.tree.leaves(packed), strict=True):
        assert_close(got, wanted, dtype)
    for i, norm in enumerate(given.norms):
        _assert_sums_close(dnorms[i], expected[i].norm, norm, [dtype])
    rotation.assert_gradients(dangles, expected, [dtype])


@dataclass(frozen=True)
class Scaled:
    """A `Quantized` cache to test: the dtypes of its two arrays, and whether the scales keep a `d` of 1."""

    values: str = "int8"
    scales: str = "float32"
    keepdims: bool = False


class Caches:
    """Caches full of stale values, where a call writes to them, and what they must hold afterwards.

    `pages` is (count, size). Left out, the slots are scattered. A contiguous cache has S + 3 rows, and a stacked one
    three layers. A cache's `kind` is a dtype or a `Scaled`.
    """

    OPTIONS = ("cache_layout", "cache_index", "slots", "pages", "layer")

    def __init__(self, layout, b, s, axes, *, cache_layout=None, cache_index=None, slots=None, pages=None, layer=None):
        """`axes` end the default layout."""
        batched = "b" in layout
        self.layout = cache_layout or ("p" if cache_index is None else "b" * batched) + axes
        self.static = {"cache_layout": cache_layout} if cache_layout else {}
        tokens = (b, s) if batched else (s,)
        if cache_index is None:
            leading = pages or (b * s // 4 + 2, 4)
            if slots is None:
                slots = np.random.default_rng(0).permutation(np.prod(leading))[: np.prod(tokens)].reshape(tokens)
                slots = slots.astype(np.int32)
            self._leading = leading if "p" in self.layout else (1, int(np.prod(leading)))
        else:
            self._leading = (b if batched else 1, s + 3)
        where = {"cache_index": cache_index, "slots": slots}
        self._where = {k: v[None] if not batched and np.ndim(v) == 1 else v for k, v in where.items()}
        self._layer = 0 if layer is None else int(layer)
        self.traced = where if layer is None else where | {"layer": layer}

    def draw(self, kind, heads, d, seed):
        shape = (3 if "l" in self.layout else 1, 2 if "2" in self.layout else 1, *self._leading, heads, d)
        dtype = kind.values if isinstance(kind, Scaled) else kind
        values = integers(shape, -128, 128, dtype, seed) if dtype == "int8" else normal(shape, dtype, seed)
        values = oracle.to_cache_layout(values, self.layout)
        if not isinstance(kind, Scaled):
            return values
        return jax_rope.Quantized(values, normal(values.shape[:-1] + (1,) * kind.keepdims, kind.scales, seed))

    def assert_written(self, after, before, values, fixed_scales, dtype):
        """`values` lists what the cache takes, each [B,S,K,D]: k or v, or both."""
        if isinstance(before, tuple):
            assert type(after) is jax_rope.Quantized
            assert after.scales.shape == before.scales.shape
            limits = jnp.finfo(before.scales.dtype)
            limits = float(limits.smallest_normal), float(limits.max)
            scales = [oracle.head_scales(value, _largest(before.values.dtype), limits) for value in values]
            shape = (*before.values.shape[:-1], 1)
            self._assert_holds(after.scales.reshape(shape), before.scales.reshape(shape), scales, 1.0, dtype)
            # Rounding the scale the other way is within the tolerance, and changes every value of that head.
            after, before, divisor = after.values, before.values, self._layers(after.scales.reshape(shape))
        else:
            divisor = np.stack([np.broadcast_to(1.0 if x is None else x, values[0].shape[2]) for x in fixed_scales])
            divisor = oracle.f64(divisor).reshape(1, len(values), 1, 1, -1, 1)
        self._assert_holds(after, before, values, divisor, dtype)

    def _layers(self, cache):
        return oracle.from_cache_layout(oracle.f64(cache), self.layout)

    def _assert_holds(self, after, before, values, divisor, dtype):
        assert (after.shape, after.dtype) == (before.shape, before.dtype)
        after, before = (oracle.from_cache_layout(cache, self.layout) for cache in (after, before))
        expected, written = np.zeros(before.shape), np.zeros(before.shape[:-1], bool)
        for half, value in enumerate(values if 0 <= self._layer < len(before) else []):
            at = (self._layer, half)
            expected[at] = oracle.write_cache(expected[at], value, **self._where)
            written[at] = oracle.write_cache(written[at], np.ones(value.shape[:-1]), **self._where)
        assert_same_bits(after[~written], before[~written])
        expected = expected[written] / np.broadcast_to(divisor, (*written.shape, 1))[written]
        if before.dtype.itemsize == 1:
            expected = np.clip(expected, -_largest(before.dtype), _largest(before.dtype))
        # A float64 cache holds the result of x's arithmetic, which may be float32.
        assert_close(after[written], expected, tolerance=None if dtype == "float64" else 5e-6)


def _largest(dtype):
    return 127 if dtype == np.int8 else 448


def _dtypes_of(kinds):
    return [kind.scales if isinstance(kind, Scaled) else kind for kind in kinds]


class KvCaches:
    """The caches of a call on q, k and v. `cache_dtype` is one kind of cache, or two. The rest is for `Caches`."""

    OPTIONS = ("cache_dtype", "k_scale", "v_scale", *Caches.OPTIONS)

    def __init__(self, given, *, cache_dtype=None, k_scale=None, v_scale=None, **places):
        self._given, self._places = given, Caches(given.layout, given.b, given.s, "shd", **places)
        self._scales, kinds = [k_scale, v_scale], _each(cache_dtype or given.dtype, 2)
        caches = [self._places.draw(kinds[i], *given.parts[1 + i].shape[2:], 50 + i) for i in range(2)]
        self.caches = [caches[0], None] if "2" in self._places.layout else caches
        self.dtypes = given.dtype, *_dtypes_of(kinds), *given.rotation.dtypes
        self.traced = given.traced | self._places.traced | {"k_scale": k_scale, "v_scale": v_scale}

    def options(self, norms, angles, traced):
        return {"offset": 0} | self._given.options(norms, angles, traced) | self._places.static

    def assert_results(self, q, k_cache, v_cache):
        given, places, caches, scales = self._given, self._places, self.caches, self._scales
        expected_q, k, v, *_ = given.forward()
        assert_close(q, oracle.from_bshd(expected_q, given.layout), given.dtype)
        if caches[1] is None:
            assert v_cache is None
            places.assert_written(k_cache, caches[0], [k, v], scales, given.dtype)
        else:
            places.assert_written(k_cache, caches[0], [k], scales[:1], given.dtype)
            places.assert_written(v_cache, caches[1], [v], scales[1:], given.dtype)


def take_options(options, names):
    return {name: options.pop(name) for name in names if name in options}


def check_cache(implementation, *, repeats=0, **options):
    """The options are those of `Projection` and `KvCaches`."""
    places = take_options(options, KvCaches.OPTIONS)
    given = Projection(**options)
    stored = KvCaches(given, **places)

    def program(qkv, caches, *settings):
        return jax_rope.apply_rope_and_cache(qkv, *caches, implementation=implementation, **stored.options(*settings))

    with allowing(*stored.dtypes):
        args = (given.pack(given.parts), stored.caches, given.norms, given.rotation.angles, stored.traced)
        results = run(implementation, program, *args, kernels=_kernels(given.parts, 1), repeats=repeats)
    stored.assert_results(*results[:3])
    assert_same_bits(results[3:], [oracle.from_bshd(x, given.layout) for x in given.parts[3:]])


def check_latent(
    implementation,
    *,
    b=2,
    s=5,
    heads=3,
    d=24,
    c=32,
    dim=8,
    span="back",
    dtype="float32",
    layout="bshd",
    norm=None,
    q_multiplier=None,
    cache_dtype=None,
    cache_scale=None,
    repeats=0,
    **options,
):
    """q is `d` wide and the latent `c + dim`. A tuple for `cache_dtype` makes a pair of caches."""
    b = b if "b" in layout else 1
    places = Caches(layout, b, s, "sd", **take_options(options, Caches.OPTIONS))
    rotation = Rotation(layout, b, s, heads, d, dim=dim, span=span, **options)
    q, latent = _arrays("bshd", b, s, (heads, 1), (d, c + dim), (dtype,) * 2)
    norm = norm and norm.draw(1, c, 0)
    factor, multiplier = _q_multiplier(q_multiplier, layout, b, s)
    by_token, constant = (multiplier, {}) if isinstance(q_multiplier, str) else ({}, multiplier)
    paired = isinstance(cache_dtype, tuple)
    kinds, widths = (cache_dtype, (c, dim)) if paired else ((cache_dtype or dtype,), (c + dim,))
    caches = tuple(places.draw(kind, 1, width, 50) for kind, width in zip(kinds, widths, strict=True))

    def program(q, latent, caches, norm, angles, traced):
        options = {"offset": 0} | rotation.options(angles, traced) | places.static | constant
        cache = caches if paired else caches[0]
        return jax_rope.apply_rope_and_cache_latent(
            q, latent, cache, norm=norm, implementation=implementation, **options
        )

    with allowing(dtype, *_dtypes_of(kinds), *rotation.dtypes):
        traced = rotation.traced | places.traced | by_token | {"cache_scale": cache_scale}
        inputs = oracle.from_bshd(q, layout), oracle.from_bshd(latent, layout.replace("h", ""))
        args = (*inputs, caches, norm, rotation.angles, traced)
        turned, written = run(implementation, program, *args, kernels=_kernels([q, latent], 1), repeats=repeats)
    assert_close(turned, oracle.from_bshd(rotation.forward(q, None) * factor, layout), dtype)
    values = [_normed(norm, latent[..., :c]), rotation.forward(latent[..., c:], None)]
    values, written = (values, written) if paired else ([np.concatenate(values, axis=-1)], [written])
    for after, before, value in zip(written, caches, values, strict=True):
        places.assert_written(after, before, [value], [cache_scale], dtype)
