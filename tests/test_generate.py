"""examples/generate.py on a tiny random Qwen3 that transformers saved (tools/compare_logits.py)."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import kernel_calls
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

pytestmark = pytest.mark.standard_promotion

CHECKPOINT = Path(__file__).parent / "fixtures" / "tiny_qwen3"
example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py")))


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
    caches, start = example.empty_caches(model, weights, 24), 0
    compiled = example.forward.lower(model, weights, caches, tokens[:, :12], 0).compile()
    assert len(kernel_calls(compiled)) == len(caches)
    for end in range(12, 25):
        donated = caches[0][0]
        logits, caches = example.forward(model, weights, caches, tokens[:, start:end], start)
        np.testing.assert_allclose(logits, expected[:, start:end], rtol=0, atol=1e-4)
        assert donated.is_deleted()
        start = end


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
    np.testing.assert_array_equal(weights["head"].T, stored["model.embed_tokens.weight"].astype(jnp.bfloat16))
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
