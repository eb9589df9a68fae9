"""What the native ops cost, read from compiled programs: kernel calls, temporaries, residuals and copies.

The programs have a real model's shapes. They are compiled, never run.
"""

import jax
import jax.numpy as jnp
import pytest
from helpers import compile_for, instructions_of_size, kernel_calls, nbytes, shape_in, spec, temporary_bytes, with_vjp

import jax_rope
from jax_rope import LayerNorm, RMSNorm, Rope, apply_rope, apply_rope_and_cache, apply_rope_qkv, apply_rope_tables
from jax_rope.compat import apex, llmc


def qk(layout="bshd"):
    return tuple(spec(*shape_in(layout, 4, 4096, heads, 128)) for heads in (32, 8))


POSITIONS = spec(4, 4096, dtype="int32")
QKV = spec(4, 4096, 48 * 128)
WEIGHTS = (spec(128, dtype="float32"),) * 2
TABLES = (spec(4096, 128, dtype="float32"),) * 2
SPLIT = {"num_heads": 32, "num_kv_heads": 8}
MROPE = Rope.multimodal(128, (16, 24, 24))

# A function of (differentiated operands, other operands), then those two.
LINEAR = {
    "bshd": (apply_rope, qk(), POSITIONS),
    "bhsd": (lambda x, p: apply_rope(x, p, layout="bhsd"), qk("bhsd"), POSITIONS),
    "sbhd": (lambda x, p: apply_rope(x, p, layout="sbhd"), qk("sbhd"), POSITIONS),
    "partial": (lambda x, p: apply_rope(x, p, Rope(64, span="back", pairing="interleaved")), qk(), POSITIONS),
    "multimodal": (lambda x, p: apply_rope(x, p, MROPE), qk(), spec(3, 4, 4096, dtype="int32")),
    "tables": (
        lambda x, t: apply_rope_tables(x, *t[0], per="channel", positions=t[1]),
        qk(),
        (TABLES, POSITIONS),
    ),
    "qkv": (lambda x, p: apply_rope_qkv(x, p, **SPLIT), QKV, POSITIONS),
    "qkv, grouped": (lambda x, p: apply_rope_qkv(x, p, packing="grouped", **SPLIT), QKV, POSITIONS),
}
NORMED = {
    "norm": (lambda x, p: apply_rope(x[0], p, norm=tuple(map(RMSNorm, x[1]))), (qk(), WEIGHTS), POSITIONS),
    "qkv, norm": (
        lambda x, p: apply_rope_qkv(x[0], p, q_norm=RMSNorm(x[1][0]), k_norm=RMSNorm(x[1][1]), **SPLIT),
        (QKV, WEIGHTS),
        POSITIONS,
    ),
}
CALLS = LINEAR | NORMED


@pytest.mark.parametrize("name", CALLS)
def test_forward_is_one_kernel_and_no_temporary(name):
    function, x, rest = CALLS[name]
    compiled = compile_for(function, x, rest)
    assert len(kernel_calls(compiled)) == 1
    assert temporary_bytes(compiled) < nbytes(x) / 1000


@pytest.mark.parametrize("name", CALLS)
def test_backward_is_one_kernel_and_no_temporary_but_partial_sums(name):
    function, x, rest = CALLS[name]

    def backward(cotangent, x, rest):
        return with_vjp(lambda x: function(x, rest))(cotangent, x)[1]

    compiled = compile_for(backward, jax.eval_shape(function, x, rest), x, rest)
    assert len(kernel_calls(compiled)) == 1
    assert temporary_bytes(compiled) < nbytes(x) / (20 if name in NORMED else 1000)


@pytest.mark.parametrize("name", CALLS)
def test_backward_saves_no_activation_but_a_norms_input(name):
    function, x, rest = CALLS[name]
    residuals = jax.eval_shape(lambda x, rest: jax.vjp(lambda x: function(x, rest), x)[1], x, rest)
    allowed = nbytes(rest) + (nbytes(x) if name in NORMED else 0)
    assert nbytes(residuals) < allowed + nbytes(x) / 1000


@pytest.mark.parametrize("rows", [4096, 8192])
@pytest.mark.parametrize(
    ("port", "shape", "columns"),
    [
        (apex.fused_apply_rotary_pos_emb, (4096, 4, 32, 128), (1, 1, 128)),
        (
            lambda x, table: apex.fused_apply_rotary_pos_emb_2d(x, 64, 64, *[table[None]] * 4),
            (4, 4096, 32, 128),
            (1, 64),
        ),
    ],
)
def test_a_ports_table_is_read_as_it_is_stored(port, shape, columns, rows):
    x, table = spec(*shape), spec(rows, *columns, dtype="float32")
    compiled = compile_for(lambda g, x, table: with_vjp(lambda x: port(x, table))(g, x), x, x, table)
    assert len(kernel_calls(compiled)) == 2
    assert " fusion(" not in compiled.as_text()


@pytest.mark.parametrize("rows", [4096, 65_536])
@pytest.mark.parametrize(("port", "columns"), [(llmc.rope_forward, (128,)), (llmc.rope_backward, (64, 2))])
def test_llmcs_table_is_split_only_as_far_as_it_is_read(port, columns, rows):
    x, table = spec(4, 4096, 32, 128), spec(rows, *columns, dtype="float32")
    compiled = compile_for(lambda g, x, table: with_vjp(lambda x: port(x, table))(g, x), x, x, table)
    assert len(kernel_calls(compiled)) == 2
    assert temporary_bytes(compiled) <= 2 * nbytes(spec(4096, 128, dtype="float32"))


def test_an_unused_array_is_not_rotated():
    compiled = compile_for(lambda x, p: apply_rope(x, p)[1], qk(), POSITIONS)
    assert len(kernel_calls(compiled)) == 1
    assert temporary_bytes(compiled) < nbytes(qk()) / 1000


def test_an_unused_result_calls_no_kernel():
    assert kernel_calls(compile_for(lambda x, p: (apply_rope(x, p), p)[1], qk(), POSITIONS)) == []


@pytest.mark.parametrize("name", ["bshd", "tables", "qkv, norm"])
def test_vmap_is_one_kernel_with_no_loop_and_no_broadcast(name):
    function, x, rest = CALLS[name]
    x = jax.tree.map(lambda leaf: spec(2, 3, *leaf.shape, dtype=leaf.dtype), x)
    compiled = compile_for(jax.vmap(jax.vmap(function, (0, None)), (0, None)), x, rest)
    assert len(kernel_calls(compiled)) == 1
    assert " while(" not in compiled.as_text()
    assert temporary_bytes(compiled) < nbytes(x) / 1000


B, S = 4, 4096
PAIRS = Rope(128, pairing="interleaved")


def weight(*shape):
    return spec(*shape, dtype="float32")


def packed(heads, d=128, s=S):
    return spec(B, s, heads * d)


def tables(*shape):
    return jax_rope.Tables(weight(*shape), weight(*shape), per="channel", pairing="interleaved")


def both(norm):
    return dict(q_norm=norm, k_norm=norm)


def wide(heads):
    return RMSNorm(weight(heads * 128), over="all_heads")


FLUX = dict(qkvs=[packed(72, s=512), packed(72)], **both([RMSNorm(weight(128))] * 2))

# The arguments that are differentiated, the other arrays, and the static arguments.
STEPS = {
    "all heads": lambda: (dict(qkv=packed(48), q_norm=wide(32), k_norm=wide(8)), {}, SPLIT),
    "all heads, grouped": lambda: (
        dict(qkv=packed(48), q_norm=wide(32), k_norm=wide(8)),
        {},
        SPLIT | dict(packing="grouped"),
    ),
    "all heads, tables": lambda: (
        dict(qkv=packed(120), **both(wide(40))),
        dict(rope=tables(1, S, 1, 128)),
        dict(num_heads=40),
    ),
    "all heads, tables by head": lambda: (
        dict(qkv=(packed(32),) * 3, **both(wide(32))),
        dict(rope=tables(1, S, 32, 128)),
        dict(head_dim=128),
    ),
    "layer norm by head": lambda: (
        dict(qkv=packed(48), q_norm=LayerNorm(*[weight(32, 128)] * 2), k_norm=LayerNorm(*[weight(8, 128)] * 2)),
        {},
        SPLIT | dict(rope=PAIRS),
    ),
    "after the rope": lambda: (dict(qkv=packed(48), **both(RMSNorm(weight(128), after_rope=True))), {}, SPLIT),
    "norm on v": lambda: (dict(qkv=packed(48), v_norm=RMSNorm(), **both(RMSNorm(weight(128)))), {}, SPLIT),
    "gate": lambda: (
        dict(qkv=packed(80), **both(RMSNorm(weight(128)))),
        {},
        SPLIT | dict(gate=True, rope=Rope(32, span="front")),
    ),
    "gate, separate": lambda: (dict(qkv=(packed(64), packed(8), packed(8))), {}, dict(gate=True, head_dim=128)),
    "multiplier": lambda: (dict(qkv=packed(48)), dict(q_multiplier=weight(B, S)), SPLIT),
    "stacked": lambda: (dict(qkv=spec(B, S, 3, 16, 128)), {}, {}),
    "joint": lambda: (FLUX, {}, dict(num_heads=24, rope=PAIRS)),
    "joint, tables": lambda: (FLUX, dict(rope=tables(S + 512, 128)), dict(num_heads=24)),
}


class Step:
    def __init__(self, name):
        self.learned, self.given, self._static = STEPS[name]()
        self.inputs = self.learned.get("qkvs") or [self.learned["qkv"]]
        self.size = nbytes(self.inputs)

    def forward(self, learned, given):
        function = jax_rope.apply_rope_joint if "qkvs" in learned else jax_rope.apply_rope_qkv
        return function(**learned, **given, **self._static)

    def backward(self, cotangent, learned, given):
        return with_vjp(lambda learned: self.forward(learned, given))(cotangent, learned)[1]


@pytest.fixture(params=STEPS)
def step(request):
    return Step(request.param)


def test_forward_is_a_kernel_for_each_input_at_most_and_no_temporary(step):
    compiled = compile_for(step.forward, step.learned, step.given)
    assert 1 <= len(kernel_calls(compiled)) <= len(step.inputs)
    assert temporary_bytes(compiled) < step.size / 1000
    q = jax.eval_shape(step.forward, step.learned, step.given)[0]
    assert not instructions_of_size(q.size, compiled) & {"concatenate", "dynamic-update-slice", "pad", "transpose"}


def test_backward_is_one_pass_and_no_temporary_but_partial_sums(step):
    cotangent = jax.eval_shape(step.forward, step.learned, step.given)
    compiled = compile_for(step.backward, cotangent, step.learned, step.given)
    assert 1 <= len(kernel_calls(compiled)) <= len(step.inputs)
    assert temporary_bytes(compiled) < step.size / 10


def test_a_steps_backward_saves_no_activation_but_a_norms_input(step):
    def residuals(learned, given):
        return jax.vjp(lambda learned: step.forward(learned, given), learned)[1]

    allowed = nbytes(step.given) + (step.size if "q_norm" in step.learned else 0)
    assert nbytes(jax.eval_shape(residuals, step.learned, step.given)) < allowed + step.size / 1000


def test_vmap_adds_no_kernel_no_loop_and_no_broadcast(step):
    mapped = jax.tree.map(lambda leaf: spec(3, *leaf.shape, dtype=leaf.dtype), step.learned)
    compiled = compile_for(jax.vmap(step.forward, (0, None)), mapped, step.given)
    assert 1 <= len(kernel_calls(compiled)) <= len(step.inputs)
    assert " while(" not in compiled.as_text()
    assert temporary_bytes(compiled) < step.size / 1000


def test_the_search_for_instructions_finds_a_concatenation():
    compiled = compile_for(lambda x: jax.numpy.concatenate([x, x], axis=1), spec(2, 5, 8, dtype="float32"))
    assert "concatenate" in instructions_of_size(160, compiled)


def copies(array, compiled):
    """Whether the program copies an array of this size, however it was reshaped."""
    return "copy" in instructions_of_size(array.size, compiled)


def test_the_search_for_copies_finds_one():
    x = qk()[0]
    assert copies(x, compile_for(lambda x: x, x))


@pytest.mark.parametrize("name", ["rope", "tables"])
def test_in_place_reuses_donated_buffers(name):
    def function(x, tables):
        if name == "rope":
            return apply_rope(x, rope=Rope(64, span="back"), inplace=True)
        return apply_rope_tables(x, *tables, per="channel", inplace=True)

    compiled = compile_for(function, qk(), TABLES, donate_argnums=0)
    assert compiled.memory_analysis().alias_size_in_bytes >= nbytes(qk())
    assert temporary_bytes(compiled) < nbytes(qk()) / 1000
    assert not any(copies(x, compiled) for x in qk())


def once(step, state):
    return step(state)


def in_scan(step, state):
    return jax.lax.scan(lambda state, _: (step(state), None), state, length=7)[0]


def in_while_loop(step, state):
    return jax.lax.while_loop(lambda state: state[0][0, 0] < 100, step, state)


@pytest.mark.parametrize("loop", [once, in_scan, in_while_loop])
@pytest.mark.parametrize(
    ("cache", "where"),
    [(spec(4, 4096, 8, 128), "cache_index"), (spec(1024, 16, 8, 128, dtype="float8_e4m3fn"), "slots")],
    ids=["contiguous", "paged float8"],
)
def test_donated_caches_are_not_copied(cache, where, loop):
    def decode(caches, qkv, positions, weight):
        def step(state):
            positions, _, *caches = state
            options = {where: positions, "k_norm": RMSNorm(weight), **SPLIT}
            return positions + 1, *apply_rope_and_cache(qkv, *caches, positions, **options)

        return loop(step, (positions, jnp.zeros((4, 1, 32, 128), qkv.dtype), *caches))

    args = ((cache, cache), spec(4, 1, 48 * 128), spec(4, 1, dtype="int32"), WEIGHTS[0])
    compiled = compile_for(decode, *args, donate_argnums=0)
    assert len(kernel_calls(compiled)) == 1
    assert not copies(cache, compiled)
    assert compiled.memory_analysis().alias_size_in_bytes >= 2 * nbytes(cache)
    assert temporary_bytes(compiled) < nbytes(cache) / 20


LAYERS = 7
SIZES = {"l": LAYERS, "b": 4, "p": 12, "s": 1024, "h": 8, "2": 2, "x": 16, "d": 128}
# What may yield a whole cache without moving it.
FREE = {"parameter", "get-tuple-element", "bitcast", "custom-call"}


def cache_of(layout, dtype="bfloat16", d=128):
    shape = [SIZES[axis] for axis in layout.replace("(h2)", "x").replace("(2h)", "x")[:-1]]
    if dtype == "scaled":
        return jax_rope.Quantized(spec(*shape, d, dtype="int8"), spec(*shape, dtype="float32"))
    return spec(*shape, d, dtype=dtype)


def one_layer(step, state):
    return step(jnp.int32(1), state)


def layers_in_scan(step, state):
    return jax.lax.scan(lambda state, layer: (step(layer, state), None), state, jnp.arange(LAYERS))[0]


def layers_in_while_loop(step, state):
    """Token after token, each a scan over the layers."""
    return jax.lax.while_loop(lambda state: state[0][0, 0] < 100, lambda state: layers_in_scan(step, state), state)


def places(layout, positions, layer):
    where = {"cache_layout": layout, "cache_index" if "b" in layout else "slots": positions}
    return where | ({"layer": layer} if "l" in layout else {})


def assert_in_place(write, loop, caches, q, *inputs):
    def decode(caches, positions, inputs):
        def step(layer, state):
            positions, _, caches = state
            return positions + 1, *write(caches, positions, layer, *inputs)

        return loop(step, (positions, jnp.zeros(q.shape, q.dtype), caches))

    compiled = compile_for(decode, caches, spec(4, 1, dtype="int32"), inputs, donate_argnums=0)
    assert len(kernel_calls(compiled)) == 1
    assert compiled.memory_analysis().alias_size_in_bytes >= nbytes(caches)
    assert temporary_bytes(compiled) < nbytes(caches) / LAYERS / 20
    for array in jax.tree.leaves(caches):
        assert instructions_of_size(array.size, compiled) <= FREE
        assert array.size % LAYERS or not instructions_of_size(array.size // LAYERS, compiled)


@pytest.mark.parametrize(
    ("layout", "dtype", "loop"),
    [
        *(
            (layout, "bfloat16", one_layer)
            for layout in ["bhsd", "shbd", "ps(h2)d", "ps(2h)d", "psh2d", "hpsd", "p2hsd"]
        ),
        *(
            (layout, "bfloat16", loop)
            for layout in ["lbshd", "bl2shd"]
            for loop in (one_layer, layers_in_scan, layers_in_while_loop)
        ),
        ("lps(h2)d", "scaled", layers_in_while_loop),
        ("hlpsd", "scaled", layers_in_scan),
        ("lbhsd", "int8", layers_in_scan),
    ],
)
@pytest.mark.parametrize("packing", ["concat", "grouped"])
def test_k_and_v_are_written_in_place(layout, dtype, loop, packing):
    def write(caches, positions, layer, qkv, weight):
        options = dict(num_heads=32, num_kv_heads=8, packing=packing, k_norm=RMSNorm(weight))
        options |= dict(k_scale=0.1, v_scale=0.1) if dtype == "int8" else {}
        q, *caches = jax_rope.apply_rope_and_cache(
            qkv, *caches, positions, **options, **places(layout, positions, layer)
        )
        return q, caches

    cache = cache_of(layout, dtype)
    caches = [cache, None if "2" in layout else cache]
    assert_in_place(write, loop, caches, spec(4, 1, 32, 128), spec(4, 1, 48 * 128), spec(128))


@pytest.mark.parametrize(
    ("layout", "dtype", "widths", "loop"),
    [
        ("psd", "bfloat16", [576], one_layer),
        ("lbsd", "bfloat16", [512, 64], layers_in_scan),
        ("lpsd", "scaled", [576], layers_in_while_loop),
    ],
)
def test_a_latent_is_written_in_place(layout, dtype, widths, loop):
    def write(cache, positions, layer, q, latent, weight):
        options = dict(norm=RMSNorm(weight), **places(layout, positions, layer))
        return jax_rope.apply_rope_and_cache_latent(q, latent, cache, positions, Rope(64, span="back"), **options)

    caches, q = tuple(cache_of(layout, dtype, d) for d in widths), spec(4, 1, 20, 192)
    assert_in_place(write, loop, caches if len(caches) > 1 else caches[0], q, q, spec(4, 1, 576), spec(512))


def test_the_check_finds_a_layer_sliced_out_and_put_back():
    def write(caches, positions, layer, qkv):
        options = dict(cache_index=positions, num_heads=32, num_kv_heads=8)
        q, *written = jax_rope.apply_rope_and_cache(qkv, *(cache[layer] for cache in caches), positions, **options)
        return q, [cache.at[layer].set(new) for cache, new in zip(caches, written, strict=True)]

    with pytest.raises(AssertionError):
        assert_in_place(write, layers_in_scan, [cache_of("lbshd")] * 2, spec(4, 1, 32, 128), spec(4, 1, 48 * 128))
