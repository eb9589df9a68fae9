"""Random calls of every op, with each operand sharded on its own, give one device's values and gradients.

`JAX_ROPE_RANDOM_SECONDS=300 pytest -s` goes on through further seeds for that long. It prints each one first, since a
fault in XLA's partitioner can end the process. `check(seed)` repeats one.
"""

import functools
import itertools
import math
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import LAYOUTS
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from sharding_cases import AUTO, AXES, EXPLICIT, on_one_device

import jax_rope
from jax_rope import LayerNorm, Quantized, RMSNorm, Rope, Tables

QUICK_SEEDS = 18
D, ROWS = 8, 12


class Call:
    """Draws the arguments of one op. Every array among them is an operand to shard."""

    def __init__(self, rng):
        self.rng = rng
        self.batch, self.length = self.one(1, 2, 4), self.one(1, 4, 6, 8)
        self.kv_heads = self.one(1, 2, 2, 4)
        self.heads = self.kv_heads * self.one(1, 2)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def integers(self, high, *shape):
        return self.rng.integers(0, high, shape, np.int32)

    def array(self, layout, heads=1, width=D, length=None):
        sizes = {"b": self.batch, "s": length or self.length, "h": heads, "d": width}
        return self.floats(*map(sizes.get, layout))

    def layout(self, *choices):
        layout = self.one(*choices or ("bshd", "bshd", "bhsd", "sbhd", "shd"))
        self.batch = self.batch if "b" in layout else 1
        return layout

    def angles(self, heads=None):
        """`heads` is the count of all arrays that turn, if they have the same."""
        dim, count, batch = self.one(D, D, 4), self.one(0, 0, 2, 4, 6), self.one(self.batch, 1)
        settings = {"pairing": self.one("half", "interleaved"), "span": self.one("front", "back")}
        leading = (count,) if count else ()
        positions = self.integers(ROWS - 2, *(self.one((batch,), ()) if not count else (count, batch)), self.length)
        offset = self.one(0, self.integers(2), self.integers(2, self.batch))

        def axes(columns):
            return (count - 1, *self.integers(count, columns - 1).tolist()) if count else None

        kind = self.one("rope", "rope", "rows", "tokens")
        if kind == "rope":
            inv_freq = self.one(None, self.floats(dim // 2), heads and self.floats(heads, dim // 2))
            positions = self.one(positions, positions, positions.astype(np.float32), None)
            rope = Rope(dim, axes=None if positions is None else axes(dim // 2), **settings)
            return {"rope": rope, "positions": positions, "offset": offset, "inv_freq": inv_freq}
        per, columns = self.one(("pair", dim // 2), ("channel", dim))
        by_head = (heads,) if heads and not count and self.one(True, False) else ()
        shape = *leading, *((ROWS,) if kind == "rows" else (batch, self.length, *by_head)), columns
        tables = Tables(self.floats(*shape), self.floats(*shape), per=per, axes=axes(columns), **settings)
        if kind == "tokens":
            return {"rope": tables, "positions": None}
        return {"rope": tables, "positions": positions if count else self.one(positions, None), "offset": offset}

    def norm(self, heads, after_rope=True):
        over = self.one("head", "all_heads")
        shapes = [(D,), (heads, D)] + [(heads * D,)] * (over == "all_heads")
        weight, bias = (self.one(None, *(self.floats(*shape) for shape in shapes)) for _ in range(2))
        settings = {"over": over, "after_rope": after_rope and self.one(False, False, True)}
        return self.one(None, RMSNorm(weight, **settings), LayerNorm(weight, bias, **settings))

    def step(self, layout):
        """The options that all the ops on q, k and v take."""
        return self.angles(self.heads if self.heads == self.kv_heads else None) | {
            "layout": layout,
            "num_heads": self.heads,
            "num_kv_heads": self.kv_heads,
            "q_norm": self.norm(self.heads),
            "k_norm": self.norm(self.kv_heads),
            "v_norm": self.one(None, self.norm(self.kv_heads)),
            "q_multiplier": self.one(None, 0.5, self.floats(self.batch, self.length)),
        }

    def projections(self, layout, *lengths):
        """One for each length, and the options that describe them."""
        gate, packing = self.one(False, False, True), self.one("concat", "grouped", None)
        counts = self.heads * (1 + gate), self.kv_heads, self.kv_heads

        def draw(length):
            flat = self.one(True, False)

            def array(heads, joined=1):
                if flat:
                    return self.array(layout.replace("h", ""), width=heads * D, length=length)
                return self.array(layout, heads // joined, D * joined, length)

            return array(sum(counts)) if packing else tuple(map(array, counts, (1 + gate, 1, 1)))

        return list(map(draw, lengths)), {"gate": gate, "packing": packing or "concat"}

    def caches(self, layouts, heads, widths):
        """One for each width, or a single one if its layout holds both, and where the tokens go in them."""
        layout = self.one(*layouts)
        sizes = {"l": 2, "b": self.batch, "p": 4, "s": ROWS, "h": heads, "2": 2, "H": 2 * heads}
        letters = layout.replace("(h2)", "H").replace("(2h)", "H")[:-1]

        def cache(width):
            values = self.floats(*map(sizes.get, letters), width)
            scales = self.floats(*values.shape[:-1], *self.one((), (1,)))
            return self.one(values, values, Quantized((values * 30).astype(np.int8), scales))

        tokens = self.batch, self.length
        if "p" in layout:
            address = {"slots": self.rng.permutation(4 * ROWS)[: math.prod(tokens)].astype(np.int32).reshape(tokens)}
        else:
            each = np.int32([self.rng.permutation(ROWS)[: self.length] for _ in range(self.batch)])
            address = {"cache_index": self.one(self.integers(4), self.integers(4, self.batch), each)}
        address |= {"cache_layout": layout, "layer": self.integers(2) if "l" in layout else None}
        return [cache(widths[0]), None] if "2" in layout else list(map(cache, widths)), address

    def apply_rope(self):
        layout = self.layout("bshd", *LAYOUTS)
        counts = (self.heads, self.kv_heads) if "h" in layout else (1, 1)
        return self.angles(counts[0] if counts[0] == counts[1] else None) | {
            "x": tuple(self.array(layout, heads) for heads in counts),
            "norm": tuple(map(self.norm, counts)),
            "layout": layout,
            "inplace": self.one(False, True),
        }

    def apply_rope_qkv(self):
        layout = self.layout()
        [qkv], options = self.projections(layout, self.length)
        return {"qkv": qkv} | options | self.step(layout)

    def apply_rope_joint(self):
        layout, lengths = self.layout(), (self.one(1, 2, 4), self.one(2, 4))
        self.length = sum(lengths)
        qkvs, options = self.projections(layout, *lengths)
        return {"qkvs": qkvs} | options | self.step(layout) | {"q_norm": [self.norm(self.heads) for _ in qkvs]}

    def project_qkv(self):
        layout, hidden, counts = self.layout(), 4, (self.heads, self.kv_heads, self.kv_heads)
        packing, flat = self.one("concat", "grouped", None, None), self.one(True, False)
        shapes = [(sum(counts) * D,)] if packing else [(heads * D,) if flat else (heads, D) for heads in counts]
        weights = [self.floats(hidden, *shape) for shape in shapes]
        biases = [self.one(None, self.floats(*shape)) for shape in shapes]
        return self.step(layout) | {
            "x": self.array(layout.replace("h", ""), width=hidden),
            "weights": weights[0] if packing else weights,
            "bias": biases[0] if packing else biases,
            "packing": packing or "concat",
        }

    def apply_rope_and_cache(self):
        layout = self.layout("bshd", "bhsd", "sbhd")
        [qkv], options = self.projections(layout, self.length)
        layouts = "bshd", "lbhsd", "shbd", "bs(2h)d", "b(2h)sd", "bs(h2)d", "b2shd", "bsh2d", "pshd", "hpsd", "lps(2h)d"
        (k_cache, v_cache), address = self.caches(layouts, self.kv_heads, (D, D))
        if isinstance(k_cache, Quantized) and self.one(True, False):
            k_cache, address["k_scale"] = k_cache.values, 0.1 + self.floats(self.kv_heads) ** 2
            address["v_scale"] = 0.1 if v_cache is None else None
        return {"qkv": qkv, "k_cache": k_cache, "v_cache": v_cache} | options | address | self.step(layout)

    def apply_rope_and_cache_latent(self):
        layout, angles = self.layout("bshd", "bhsd", "sbhd"), self.angles()
        rope = angles["rope"]
        dim = rope.dim if isinstance(rope, Rope) else rope.cos.shape[-1] * (1 + (rope.per == "pair"))
        caches, address = self.caches(("bsd", "lbsd", "psd"), 1, self.one((D + dim,), (D, dim)))
        return (angles | address) | {
            "q": self.array(layout, self.heads),
            "latent": self.array(layout.replace("h", ""), width=D + dim),
            "cache": caches if len(caches) > 1 else caches[0],
            "norm": self.norm(1, after_rope=False),
            "layout": layout,
        }


OPS = [name for name in vars(Call) if name in jax_rope.__all__]


def random_spec(rng, mesh, shape, *, uneven=False):
    """Each mesh axis splits any one dimension, or none. An uneven split takes Auto axes alone."""
    spec, pieces = [() for _ in shape], [1] * len(shape)
    for axis in rng.permutation(mesh.auto_axes if uneven else mesh.axis_names).tolist():
        dims = [dim for dim, size in enumerate(shape) if uneven or size % (pieces[dim] * mesh.shape[axis]) == 0]
        if dims and rng.random() < 0.6:
            dim = rng.choice(dims)
            spec[dim] += (axis,)
            pieces[dim] *= mesh.shape[axis]
    return P(*(axes or None for axes in spec))


def results_and_gradients(name, structure, leaves, implementation, arrays, constrain=lambda array: array):
    """`arrays` stand in for some of `leaves`, by index. The gradients are for every float array that has one."""

    def loss(floats):
        given = jax.tree.map(constrain, arrays | floats)
        arguments = structure.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves))
        if "q_multiplier" in arguments and isinstance(arguments["q_multiplier"], jax.Array):
            arguments["q_multiplier"] = jax.lax.stop_gradient(arguments["q_multiplier"])
        results = jax.tree.leaves(getattr(jax_rope, name)(**arguments, implementation=implementation))
        results = [constrain(y).astype(np.float32) for y in results]
        return sum(jnp.sum(y * np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)) for y in results), results

    if "cache" in name:
        return loss({})[1], {}
    floats = {i: array for i, array in arrays.items() if array.dtype == np.float32}
    gradients, results = jax.grad(loss, has_aux=True)(floats)
    return results, gradients


def check(seed):
    rng = np.random.default_rng(seed)
    call, name = Call(rng), OPS[seed % len(OPS)]
    leaves, structure = jax.tree.flatten(getattr(call, name)())
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}
    run = functools.partial(results_and_gradients, name, structure, leaves)

    types = call.one((AUTO,) * 3, (AUTO,) * 3, (EXPLICIT,) * 3, (EXPLICIT,) * 3, (EXPLICIT, AUTO, AUTO))
    mesh = Mesh(np.reshape(jax.devices("cpu"), call.one((2, 2, 2), (2, 2, 2), (2, 1, 4))), AXES, axis_types=types)
    shardings = {i: NamedSharding(mesh, random_spec(rng, mesh, array.shape)) for i, array in arrays.items()}
    implementation = call.one("native", "native", "xla")
    way = "arguments" if EXPLICIT in types else call.one("arguments", "in_shardings", "constraints")
    described = [(i, array.shape, shardings[i].spec) for i, array in arrays.items()]
    print(f"seed {seed}: {name}, {implementation}, {mesh.abstract_mesh}, by {way}: {described}", flush=True)

    def constrain(array):
        spec = random_spec(rng, mesh, array.shape, uneven=True)
        return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    function = functools.partial(run, implementation, **({"constrain": constrain} if way == "constraints" else {}))
    if way == "in_shardings":  # The mesh then shows in no type.
        actual = jax.jit(function, in_shardings=(shardings,))(arrays)
    else:
        with jax.set_mesh(mesh):
            actual = jax.jit(function)(jax.device_put(arrays, shardings))
    expected = on_one_device(functools.partial(run, "native"), arrays)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        # An 8-bit value may round the other way. A gradient that should be 0 is what rounding leaves of larger terms.
        whole = "cache" in name and np.array_equal(wanted, np.round(wanted))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1 if whole else 2e-4 * max(1, np.abs(wanted).max()))


@pytest.mark.parametrize("seed", range(QUICK_SEEDS))
def test_a_random_call(seed):
    check(seed)


@pytest.mark.skipif("JAX_ROPE_RANDOM_SECONDS" not in os.environ, reason="JAX_ROPE_RANDOM_SECONDS asks for it")
def test_random_calls_for_as_long_as_asked():
    end = time.monotonic() + float(os.environ["JAX_ROPE_RANDOM_SECONDS"])
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(QUICK_SEEDS)):
        check(seed)
        if seed % 50 == 0:  # Thousands of live programs can exhaust the process's memory maps.
            jax.clear_caches()
