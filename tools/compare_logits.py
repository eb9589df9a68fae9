"""Compares the float32 logits of examples/generate.py with transformers'.

    python tools/compare_logits.py record FOLDER [NAME]   # needs torch and transformers
    python tools/compare_logits.py compare FOLDER         # needs the examples extra

`record` saves a checkpoint into FOLDER with transformers' logits beside it: the Hub model NAME, or with no
name a tiny random Qwen3, as in tests/fixtures/tiny_qwen3. The two steps may run in different environments.

On an x86-64 CPU, SmolLM2-135M-Instruct differed by at most 8.1e-5 over 69 tokens, in logits of up to 40.3. The tiny
Qwen3 differed by 2.6e-6 over 24 tokens, in logits of up to 5.3.
"""

import runpy
import sys
from pathlib import Path

import numpy as np

TOLERANCE = 1e-3
TEXT = "Rotary embeddings turn each pair of channels by an angle that grows with the position. " * 4


def record(folder: Path, name: str | None = None) -> None:
    import torch
    import transformers

    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    else:
        torch.manual_seed(0)
        yarn = {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 32,
        }
        config = transformers.Qwen3Config(
            vocab_size=48,
            hidden_size=24,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=16,
            max_position_embeddings=128,
            rope_parameters=yarn,
        )
        model = transformers.Qwen3ForCausalLM(config).eval()
        for parameter in model.parameters():  # Large enough for positions and norm weights to matter.
            torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.3)
        tokens = torch.randint(config.vocab_size, (1, 24))
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    with torch.no_grad():
        np.savez(folder / "logits.npz", tokens=tokens.numpy(), logits=model(tokens).logits.numpy())


def compare(folder: Path) -> None:
    """Feeds the first half of the tokens at once, and the rest one by one through the cache."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py"))
    model, weights = example["load"](folder)
    recorded = np.load(folder / "logits.npz")
    tokens = recorded["tokens"].astype(np.int32)
    half, length = tokens.shape[1] // 2, tokens.shape[1]
    logits, cache = example["prefill"](model, weights, tokens[:, :half], length)
    found = [logits]
    for position in range(half, length):
        logits, cache = example["decode"](model, weights, cache, tokens[:, position, None], position)
        found.append(logits)
    error = np.abs(np.concatenate(found, axis=1) - recorded["logits"]).max()
    print(f"{tokens.shape[1]} tokens, logits up to {np.abs(recorded['logits']).max():.1f}, largest error {error:.1e}")
    if not error <= TOLERANCE:
        sys.exit(f"The error is above {TOLERANCE}.")


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("record", "compare"):
        sys.exit(__doc__)
    {"record": record, "compare": compare}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
