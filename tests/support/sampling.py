"""Seeded random combinations of the ops' options, as keyword arguments for the functions of checks.py.

The options combine freely, and their product is far too large to run. One seed always gives one case.
"""

import dataclasses
import random

import numpy as np
from checks import Norm, Scaled, Table
from helpers import DTYPES, PAIRINGS, normal

FLOAT8 = "float8_e4m3fn"
HEADED_LAYOUTS = ["bshd", "bshd", "bhsd", "sbhd", "shd", "hsd"]


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What to draw from. `least` and `most` bound the elements of q, k and v, which the oracle's time follows."""

    tokens: tuple = ((2, 5), (1, 1), (3, 3), (1, 9))
    heads: tuple = ((4, 2), (3, 3), (2, 1), (1, 1), (6, 2))
    widths: tuple = (8, 16, 20, 32, 7, 64)
    dtypes: tuple = tuple(DTYPES)
    least: int = 0
    most: int = 10**5


SMALL = Sizes()
# Those of real models, and a few that divide nothing. The CUDA kernels choose their path by them.
REAL = Sizes(
    tokens=((1, 1), (3, 1), (1, 3), (64, 1), (1, 64), (3, 67), (2, 256), (1, 1031), (3, 1031), (2, 4096), (1, 33001)),
    heads=(
        (1, 1),
        (4, 1),
        (4, 2),
        (7, 1),
        (12, 12),
        (16, 2),
        (16, 8),
        (24, 24),
        (32, 8),
        (40, 8),
        (40, 40),
        (96, 8),
        (128, 128),
    ),
    widths=(64, 64, 72, 80, 96, 128, 128, 128, 128, 256, 512, 1024, 45, 102),
    dtypes=("bfloat16",) * 5 + ("float32", "float32", "float16", "float64"),
    most=5 * 10**6,
)
# Several waves of blocks on an H100, where the planner picks other tiles and prefetches.
FILLING = dataclasses.replace(REAL, least=13 * 10**6, most=18 * 10**6)


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        # A launch gets the leanest kernel that has all its options, so some cases must have few of them.
        self.richness = self.one(0.3, 0.6, 1, 1)

    def one(self, *options):
        return options[int(self.random() * len(options))]  # Unlike `choice`, `random` is fixed across versions.

    def chance(self, probability):
        return self.random() < probability

    def option(self, probability):
        return self.chance(probability * self.richness)

    def sizes(self, sizes):
        while True:
            (b, s), heads, d = self.one(*sizes.tokens), self.one(*sizes.heads), self.one(*sizes.widths)
            if sizes.least <= b * s * (heads[0] + 2 * heads[1]) * d <= sizes.most:
                dtype, layout = self.one(*sizes.dtypes), self.one(*HEADED_LAYOUTS)
                return dict(b=b if "b" in layout else 1, s=s, heads=heads, d=d, dtype=dtype, layout=layout)

    def norm(self, dtype):
        parameter = self.one(dtype, dtype, "float32", "float32", "bfloat16")
        centered, over = self.option(0.5), "all_heads" if self.chance(0.4) else "head"
        weight = parameter if self.chance(0.85) else None
        return Norm(
            weight=weight,
            eps=self.one(1e-6, 1e-5, 0.1),
            weight_offset=self.one(0.0, 0.0, 1.0) if weight else 0.0,
            centered=centered,
            bias=parameter if centered and self.chance(0.7) else None,
            over=over,
            after_rope=self.option(0.4),
            shape=self.one("d", "d", "hd", "hd" if over == "head" else "(hd)"),
            bias_shape=self.one(None, None, None, "d", "hd"),
        )

    def norms(self, case):
        """For q and k. Their threads share a block, so unlike kinds must not disturb each other."""
        first, second = self.norm(case["dtype"]), self.norm(case["dtype"])
        none = (first, first) if case.get("identity") else (None, None)  # With nothing to do, no kernel would run.
        return self.one(*[(first, first)] * 2, *[(first, second)] * 5, (first, None), (None, first), none)

    def angles(self, dim, case, *, by_head, learned):
        """How a span of `dim` channels turns: by a rope, by given frequencies or by tables."""
        options = dict(dim=dim, pairing=self.one(*PAIRINGS))
        if options["pairing"] == "half" and dim % 4 == 0 and self.chance(0.15):
            options["blocks"] = 2
        if self.chance(0.25):
            options["scale"] = 1.25
        columns, source = dim // 2, self.one("inv_freq", "tables", "tables") if self.option(0.7) else "rope"
        if source == "tables":
            shape = self.one("rows", "rows", "bs", "1s", "bs1", *["bsh", "1sh"] * by_head)
            table = Table(self.one("pair", "channel"), shape, self.one("float32", "float32", case["dtype"]))
            options["table"], columns = table, dim // 2 if table.per == "pair" else dim
        elif source == "inv_freq":
            options["inv_freq"] = normal((case["heads"][0], columns) if by_head and self.chance(0.5) else (columns,))
        by_position = source != "tables" or shape == "rows"
        if by_position:
            options["positions"] = self.one("batched", "batched", "one row", "shared")
            if self.chance(0.3):
                options["offset"] = np.arange(case["b"], dtype=np.int32) % 4 if "b" in case["layout"] else 3
        if (by_position or shape in ("bs", "1s")) and columns >= 3 and self.chance(0.2):
            options["axes"] = tuple(column % 3 for column in range(columns))
        if learned and source != "rope" and self.chance(0.5):
            options["learned"] = True
        return options

    def rotation(self, case, learned=True):
        d, (h, k) = case["d"], case["heads"]
        if self.chance(0.05):
            return dict(identity=True)
        dim = self.one(d, d, d, d // 2, d // 4 + 1) // 2 * 2
        options = self.angles(dim, case, by_head=h == k, learned=learned)
        return options if dim == d else options | dict(span=self.one("front", "back"))

    def projection(self, sizes, learned=True):
        case = self.sizes(sizes)
        case |= self.rotation(case, learned)
        case |= dict(norm=self.norms(case), gate=self.chance(0.25))
        if self.chance(0.3):
            case["v_norm"] = self.norm(case["dtype"])
        if self.option(0.4):
            case["q_multiplier"] = self.one(0.3, "batched", "one row")
        stackable = len(set(case["heads"])) == 1 and not case["gate"] and case["layout"] in ("bshd", "shd")
        if stackable and self.chance(0.3):
            return case | dict(stacked=True)
        return case | dict(packing=self.one("concat", "concat", "grouped", None), flat=self.chance(0.5))

    def places(self, case, *, heads):
        """A cache layout, and where in it the tokens go. Some indices and layers are out of range."""
        paged, combined = self.chance(0.5), heads and self.chance(0.4)
        axes = ["s", *["l"] * self.chance(0.4)]
        axes += ["p"] * self.chance(0.8) if paged else ["b"] * ("b" in case["layout"])
        axes += self.one(["h", "2"], ["(h2)"], ["(2h)"]) if combined else ["h"] * heads
        options = dict(cache_layout="".join(sorted(axes, key=lambda _: self.random())) + "d")
        if "l" in axes:
            options["layer"] = np.int32(self.one(0, 1, 1, 2, 2, 2, 2, -1, 3))
        b, s = case["b"], case["s"]
        generator = np.random.default_rng(self.getrandbits(32))
        if paged:
            page_size = self.one(1, 4, 16)
            options["pages"] = (b * s // page_size + 2, page_size)
            index = generator.permutation(np.prod(options["pages"]) + 2)[: b * s].reshape(b, s) - 1
        elif self.chance(0.6):
            index = generator.integers(-1, 6, self.one((), (b,)) if "b" in axes else ())
        else:
            index = np.stack([generator.permutation(s + 5)[:s] - 1 for _ in range(b)])
        index = index[0] if "b" not in case["layout"] and np.ndim(index) == 2 else index
        return options | {"slots" if paged else "cache_index": np.asarray(index, np.int32)}

    def cache_kind(self, dtype):
        scaled = Scaled(self.one("int8", FLOAT8), self.one("float32", "bfloat16", "float16"), self.chance(0.5))
        return self.one(dtype, dtype, "bfloat16", "int8", FLOAT8, scaled, scaled, scaled)

    def kv_caches(self, case):
        options = self.places(case, heads=True)
        first = self.cache_kind(case["dtype"])
        alike = "2" in options["cache_layout"] or self.chance(0.5)
        options["cache_dtype"] = (first, first if alike else self.cache_kind(case["dtype"]))
        for name, kind in zip(("k_scale", "v_scale"), options["cache_dtype"], strict=True):
            if kind == "int8" or (kind == FLOAT8 and self.chance(0.7)):
                options[name] = self.one(np.float32(0.04), np.linspace(0.03, 0.1, case["heads"][1], dtype=np.float32))
        return options

    def fused(self, sizes):
        """A layer that the fused projection takes."""
        case = self.sizes(dataclasses.replace(sizes, widths=(64, 128, 128, 256), dtypes=("bfloat16", "float16")))
        d, dtype = case["d"], case["dtype"]
        dim = self.one(d, d, d, d // 2, d // 4, 48, 12)
        case |= dict(e=self.one(64, 72, 320, 392, 1024), weight_layout=self.one("ehd", "ehd", "hed", "hde"))
        case |= dict(dim=dim, span=self.one("front", "back"), pairing=self.one("half", "half", "interleaved"))
        case |= dict(scale=self.one(1.0, 1.0, 1.25), positions=self.one("batched", "one row", "shared"))
        if self.option(0.4):
            shape = self.one("rows", "rows", "bs", "1s", "bs1")
            case["table"] = Table(self.one("pair", "channel"), shape, self.one("float32", dtype))
            case |= dict(offset=np.int32(3)) if shape == "rows" and self.chance(0.3) else {}
        else:
            case["axes"] = self.one(None, None, (0, 2) * (dim // 4))
            if self.chance(0.3):
                case["offset"] = self.one(*np.int32([3, 2**31 - 500, -(2**31) + 500]), np.float32(-2.75))

        def norm():
            drawn = self.norm(dtype)
            return dataclasses.replace(drawn, over="head", shape=drawn.shape.strip("()")) if self.chance(0.7) else None

        case |= dict(norm=(norm(), norm()), v_norm=self.one(None, norm()), q_multiplier=self.one(None, None, 0.3))
        if self.chance(0.4):
            weight = self.one(dtype, "float32", None)
            case["input_norm"] = Norm(weight, self.one(1e-6, 3), weight_offset=self.one(0.0, 1.0) if weight else 0.0)
        packing = self.one(None, None, "concat", "grouped")
        case |= dict(packing=packing, flat=self.chance(0.5), gate=packing != "grouped" and self.chance(0.25))
        return case | dict(bias=self.one("", "", "qkv", "qkv" if packing else "k"))


def seeds(*, native, xla):
    """Arguments for `pytest.mark.parametrize`. An XLA program takes several times longer to compile."""
    counts = {"native": native, "xla": xla}
    return {"argnames": ("implementation", "seed"), "argvalues": [(k, i) for k in counts for i in range(counts[k])]}


def rope_case(seed, sizes=SMALL):
    draw = Draw(seed)
    case = draw.sizes(sizes)
    case |= draw.rotation(case)
    case |= dict(norm=draw.norms(case), inplace=draw.chance(0.2))
    by_head = np.ndim(case.get("inv_freq")) == 2 or "h" in getattr(case.get("table"), "shape", "")
    if draw.chance(0.3) and not by_head:  # Further arrays, each with heads and a norm of its own.
        more = [draw.one(1, 2, case["heads"][1]) for _ in range(draw.one(1, 2, 3))]
        case["heads"] += tuple(more)
        case["norm"] += tuple(draw.norm(case["dtype"]) if draw.chance(0.7) else None for _ in more)
    if case.get("span") and draw.chance(0.3):
        case["d"] = tuple(draw.one(case["d"], case["dim"], case["dim"] + 64) for _ in case["heads"])
    if case["dtype"] != "float64" and draw.chance(0.1):
        case["dtype"] = tuple(draw.one("bfloat16", "float16", "float32") for _ in case["heads"])
    return case


def qkv_case(seed, sizes=SMALL):
    return Draw(1000 + seed).projection(sizes)


def joint_case(seed, sizes=SMALL):
    draw = Draw(2000 + seed)
    case = draw.projection(dataclasses.replace(sizes, tokens=[size for size in sizes.tokens if size[1] >= 3]))
    s = case["s"]
    case["s"] = draw.one((s // 3, s - s // 3), (s - 1, 1), (1, s // 3, s - 1 - s // 3))

    def for_each(norm):
        if norm is None or draw.chance(0.3):
            return norm
        return [draw.one(norm, norm, norm, None, draw.norm(case["dtype"])) for _ in case["s"]]

    return case | dict(norm=tuple(map(for_each, case["norm"])), v_norm=for_each(case.get("v_norm")))


def cache_case(seed, sizes=SMALL):
    draw = Draw(3000 + seed)
    case = draw.projection(sizes, learned=False)
    return case | draw.kv_caches(case)


def latent_case(seed, sizes=SMALL):
    draw = Draw(4000 + seed)
    case = draw.sizes(sizes)
    d = case["d"]
    case |= draw.angles(draw.one(d, d // 2, d // 3) // 2 * 2, case, by_head=False, learned=False)
    case |= draw.places(case, heads=False) | dict(heads=case["heads"][0], c=draw.one(*sizes.widths))
    case["span"] = None if case["dim"] == d else draw.one("back", "back", "front")
    if draw.chance(0.8):
        case["norm"] = dataclasses.replace(draw.norm(case["dtype"]), after_rope=False, shape="d", bias_shape=None)
    if draw.chance(0.35):
        case["q_multiplier"] = draw.one(0.3, "batched", "one row")
    kind = draw.cache_kind(case["dtype"])
    if kind in ("int8", FLOAT8):
        return case | dict(cache_dtype=draw.one(kind, (kind, kind)), cache_scale=np.float32(0.04))
    return case | dict(cache_dtype=draw.one(kind, kind, (kind, kind), (kind, case["dtype"])))


def fused_case(seed, sizes=REAL):
    draw = Draw(5000 + seed)
    return draw.fused(sizes) | dict(gradients=draw.chance(0.5))


def fused_step_case(seed, sizes=REAL):
    """Most have the few tokens of a decoding step."""
    draw = Draw(6000 + seed)
    few = ((1, 1), (3, 1), (8, 1), (5, 4), (33, 1), (16, 5), (128, 1), (1, 131))
    case = draw.fused(sizes if sizes.least else dataclasses.replace(sizes, tokens=few))
    return case | draw.kv_caches(case)
