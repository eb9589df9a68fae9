"""The examples: generate.py on a tiny random Qwen3 that tools/compare_logits.py saved, and a short run of train.py."""

import importlib.util
import json
import re
import runpy
import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import compile_for, kernel_calls
from paths import FIXTURES, ROOT
from pretend_hopper import as_if_on_hopper
from projection_checks import FUSED
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

pytestmark = pytest.mark.standard_promotion

CHECKPOINT = FIXTURES / "tiny_qwen3"
example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "generate.py")))


@pytest.fixture
def recorded():
    with np.load(CHECKPOINT / "logits.npz") as arrays:
        return arrays["tokens"].astype(np.int32), arrays["logits"]


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(CHECKPOINT, tmp_path, dirs_exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(48)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_prefill_and_cached_steps_match_transformers(recorded):
    tokens, expected = recorded
    model, weights = example.load(CHECKPOINT)
    logits, cache = example.prefill(model, weights, tokens[:, :12], 24)
    np.testing.assert_allclose(logits, expected[:, :12], rtol=0, atol=1e-4)
    compiled = example.decode.lower(model, weights, cache, tokens[:, :1], 12).compile()
    assert len(kernel_calls(compiled)) == 1  # One for both layers, under the scan.
    assert not re.search(rf"f32\[{','.join(map(str, cache.shape))}\]\S* copy\(", compiled.as_text())
    for position in range(12, 24):
        donated = cache
        logits, cache = example.decode(model, weights, cache, tokens[:, position, None], position)
        np.testing.assert_allclose(logits[:, 0], expected[:, position], rtol=0, atol=1e-4)
        assert donated.is_deleted()


def test_the_command_streams_the_likeliest_tokens(folder, recorded, capsys):
    tokens, logits = recorded
    example.main(["--model", str(folder), "--max-tokens", "12", " ".join(f"w{token}" for token in tokens[0, :12])])
    words = capsys.readouterr().out.split()
    assert len(words) == 12 and words[0] == f"w{logits[0, 11].argmax()}"


def test_generation_ends_at_a_stop_token(recorded):
    tokens, logits = recorded
    model, weights = example.load(CHECKPOINT)
    model = model._replace(stop_tokens=(int(logits[0, 11].argmax()),))
    assert list(example.generate(model, weights, tokens[0, :12].tolist(), 12)) == []


def test_the_generation_configs_stop_tokens_count_too(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert {7, 9} <= set(example.load(folder)[0].stop_tokens)


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'user' %}w2 {{ message.content }} {% endif %}
{% endfor %}
{% if add_generation_prompt %}w3{% endif %}"""


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"bos_token": "w1", "chat_template": TEMPLATE}, None),
        ({"bos_token": {"content": "w1"}, "chat_template": [{"name": "default", "template": TEMPLATE}]}, None),
        ({"bos_token": "w1", "chat_template": "outdated"}, "\ufeff" + TEMPLATE.replace("\n", "\r\n")),
    ],
)
def test_the_checkpoints_own_chat_template_is_used(folder, settings, file):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if file:
        (folder / "chat_template.jinja").write_bytes(file.encode())
    assert example.chat_prompt(folder, "w9") == "w1\nw2 w9 w3"


def test_the_command_applies_the_template_unless_told_not_to(folder, capsys):
    def answer(*arguments):
        example.main(["--model", str(folder), "--max-tokens", "12", *arguments])
        return capsys.readouterr().out

    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "w1", "chat_template": TEMPLATE}))
    assert answer("w9") == answer("--raw", "w1 w2 w9 w3") != answer("--raw", "w9")


def test_a_sharded_bfloat16_llama_with_tied_embeddings_loads(folder):
    stored = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    names = [name for name in stored if "_norm" not in name and "lm_head" not in name]
    for shard in (0, 1):
        save_file(
            {name: stored[name].astype(jnp.bfloat16) for name in names[shard::2]},
            folder / f"model-{shard}.safetensors",
        )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "llama", "tie_word_embeddings": True}))
    model, weights = example.load(folder, "bfloat16")
    np.testing.assert_array_equal(weights.head.T, stored["model.embed_tokens.weight"].astype(jnp.bfloat16))
    assert len(list(example.generate(model, weights, [1], 3, temperature=1.0))) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "gemma"}, "not gemma"), ({"use_sliding_window": True}, "sliding window")],
)
def test_other_architectures_are_refused(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(SystemExit, match=message):
        example.main(["--model", str(folder)])


def without(name):
    return lambda stored: {key: array for key, array in stored.items() if key != name}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("lm_head.weight"), "no lm_head.weight.*tie_word_embeddings"),
        (without("model.layers.1.mlp.up_proj.weight"), r"no model.layers.1.mlp.up_proj.weight"),
        (without("model.layers.0.self_attn.k_norm.weight"), "has a k_norm_weight"),
        (lambda stored: {key: array.astype(jnp.float8_e4m3fn) for key, array in stored.items()}, "stored as float8"),
    ],
)
def test_weights_that_cannot_be_run_get_a_plain_message(folder, change, message):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    with pytest.raises(SystemExit, match=message):
        example.main(["--model", str(folder)])


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_truncated_file_is_named(folder, kept):
    (folder / "model.safetensors").write_bytes((CHECKPOINT / "model.safetensors").read_bytes()[:kept])
    with pytest.raises(SystemExit, match=r"model.safetensors is truncated"):
        example.main(["--model", str(folder)])


def test_a_template_that_fails_names_the_way_out(folder):
    (folder / "chat_template.jinja").write_text("{{ raise_exception('needs a system message') }}")
    with pytest.raises(SystemExit, match=r"needs a system message.*--raw"):
        example.main(["--model", str(folder)])


spec = importlib.util.spec_from_file_location("train", ROOT / "examples/train.py")
train = importlib.util.module_from_spec(spec)
spec.loader.exec_module(train)

CONFIG = train.Config(layers=1, length=16, dtype="float32")


def test_the_loss_falls_and_follows_the_xla_run():
    mesh = train.make_mesh(CONFIG)
    assert mesh.size == jax.device_count()
    with jax.default_matmul_precision("highest"):
        native, xla = (train.train(CONFIG, mesh, 12, implementation) for implementation in ("native", "xla"))
    assert native[-1] < 0.75 * native[0]
    np.testing.assert_allclose(native, xla, atol=1e-4)


def test_on_hopper_the_step_runs_the_fused_kernel_and_again_under_remat():
    config = train.Config(layers=1)
    mesh = train.make_mesh(config)
    with jax.set_mesh(mesh):
        model = train.Transformer(config, "native", nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
        with as_if_on_hopper():
            text = train.train_step.lower(model, optimizer, *next(train.batches(config, mesh))).as_text()
    assert text.count(f"custom_call @{FUSED}(") == 2


def test_the_model_uses_the_implementation_it_is_given(implementation):
    with jax.set_mesh(train.make_mesh(CONFIG)):
        layer = train.Attention(CONFIG, implementation, nnx.Rngs(0))
        x = np.ones((CONFIG.batch, CONFIG.length, CONFIG.width), np.float32)
        assert bool(kernel_calls(compile_for(lambda x: layer(x), x))) == (implementation == "native")
