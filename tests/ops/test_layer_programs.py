"""What each model's step costs, read from compiled programs. They have real shapes, and are never run."""

import jax
import pytest
from helpers import compile_for, instructions_of_size, kernel_calls, nbytes, spec, temporary_bytes, with_vjp

import jax_rope
from jax_rope import LayerNorm, RMSNorm, Rope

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


GQA = dict(num_heads=32, num_kv_heads=8)
FLUX = dict(qkvs=[packed(72, s=512), packed(72)], **both([RMSNorm(weight(128))] * 2))

# The arguments that are differentiated, the other arrays, and the static arguments.
STEPS = {
    "all heads": lambda: (dict(qkv=packed(48), q_norm=wide(32), k_norm=wide(8)), {}, GQA),
    "all heads, grouped": lambda: (
        dict(qkv=packed(48), q_norm=wide(32), k_norm=wide(8)),
        {},
        GQA | dict(packing="grouped"),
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
        GQA | dict(rope=PAIRS),
    ),
    "after the rope": lambda: (dict(qkv=packed(48), **both(RMSNorm(weight(128), after_rope=True))), {}, GQA),
    "norm on v": lambda: (dict(qkv=packed(48), v_norm=RMSNorm(), **both(RMSNorm(weight(128)))), {}, GQA),
    "gate": lambda: (
        dict(qkv=packed(80), **both(RMSNorm(weight(128)))),
        {},
        GQA | dict(gate=True, rope=Rope(32, span="front")),
    ),
    "gate, separate": lambda: (dict(qkv=(packed(64), packed(8), packed(8))), {}, dict(gate=True, head_dim=128)),
    "multiplier": lambda: (dict(qkv=packed(48)), dict(q_multiplier=weight(B, S)), GQA),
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


def test_backward_saves_no_activation_but_a_norms_input(step):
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
