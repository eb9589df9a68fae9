"""Stream text from a Llama- or Qwen3-style checkpoint, in plain JAX.

    python examples/generate.py "Why is the sky blue?"
    python examples/generate.py --model Qwen/Qwen3-0.6B --temperature 0.7 "Write a haiku."

The rope comes from the model's config.json. In each layer, one call splits the QKV projection, normalises
and rotates q and k, and writes the KV cache in place. It needs the `examples` extra.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from jax_rope import RMSNorm, Rope, apply_rope_and_cache, pack_qkv

Weights = dict[str, Any]
Caches = list[tuple[jax.Array, jax.Array]]


class Model(NamedTuple):
    """Everything but the weights. It is hashable, so it can be a static argument."""

    rope: Rope
    heads: int
    kv_heads: int
    eps: float
    stop_tokens: tuple[int, ...]


def load(folder: Path, dtype: str = "float32") -> tuple[Model, Weights]:
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") not in ("llama", "qwen3"):
        raise ValueError(f"this example runs llama and qwen3 checkpoints, not {config.get('model_type')}")
    if config.get("use_sliding_window") or config.get("hidden_act", "silu") != "silu":
        raise ValueError("this example has no sliding window, and no activation but SiLU")
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    stop = config.get("eos_token_id")
    stop_tokens = tuple(stop) if isinstance(stop, list) else (stop,)
    model = Model(Rope.from_config(config), heads, kv_heads, config.get("rms_norm_eps", 1e-6), stop_tokens)

    stored = {name: array for file in folder.glob("*.safetensors") for name, array in load_file(file).items()}
    if not stored or any(name.endswith((".bias", "_scale", "_scale_inv", ".qweight")) for name in stored):
        raise ValueError(f"{folder} must hold .safetensors weights with no biases and no quantisation")

    def get(name: str) -> jax.Array | None:
        array = stored.get(f"{name}.weight")
        if array is None and not name.endswith(("q_norm", "k_norm", "lm_head")):
            raise ValueError(f"the checkpoint has no {name}.weight")
        return None if array is None else jnp.asarray(array.T, dtype)

    def layer(prefix: str) -> Weights:
        q, k, v = (get(f"{prefix}.self_attn.{name}_proj") for name in "qkv")
        return {
            "qkv": pack_qkv(q, k, v, num_heads=heads, num_kv_heads=kv_heads),
            **{name: get(f"{prefix}.self_attn.{name}") for name in ("q_norm", "k_norm", "o_proj")},
            **{name: get(f"{prefix}.mlp.{name}") for name in ("gate_proj", "up_proj", "down_proj")},
            **{name: get(f"{prefix}.{name}") for name in ("input_layernorm", "post_attention_layernorm")},
        }

    embedding, head = get("model.embed_tokens"), get("lm_head")
    return model, {
        "embedding": embedding.T,
        "layers": [layer(f"model.layers.{index}") for index in range(config["num_hidden_layers"])],
        "norm": get("model.norm"),
        "head": embedding if head is None else head,
    }


def empty_caches(model: Model, weights: Weights, length: int) -> Caches:
    qkv = weights["layers"][0]["qkv"]
    shape = (1, length, model.kv_heads, qkv.shape[-1] // (model.heads + 2 * model.kv_heads))
    return [(jnp.zeros(shape, qkv.dtype), jnp.zeros(shape, qkv.dtype)) for _ in weights["layers"]]


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + eps)
    return normed.astype(x.dtype) * weight


@functools.partial(jax.jit, static_argnames="model", donate_argnames="caches")
@jax.default_matmul_precision("highest")  # Otherwise GPUs round float32 operands to 10 bits.
def forward(model: Model, weights: Weights, caches: Caches, tokens: jax.Array, start: int) -> tuple[jax.Array, Caches]:
    """Logits `[1, S, vocabulary]` for `tokens` `[1, S]`, which follow the `start` tokens in the caches."""
    positions = start + jnp.arange(tokens.shape[1])
    visible = jnp.arange(caches[0][0].shape[1]) <= positions[:, None]
    x, written = weights["embedding"][tokens], []
    for w, (keys, values) in zip(weights["layers"], caches, strict=True):
        q_norm, k_norm = (None if w[name] is None else RMSNorm(w[name], model.eps) for name in ("q_norm", "k_norm"))
        q, keys, values = apply_rope_and_cache(
            rms_norm(x, w["input_layernorm"], model.eps) @ w["qkv"],
            keys,
            values,
            positions,
            model.rope,
            cache_index=start,
            num_heads=model.heads,
            num_kv_heads=model.kv_heads,
            q_norm=q_norm,
            k_norm=k_norm,
            seq_len=positions[-1] + 1,
        )
        written.append((keys, values))
        attended = jax.nn.dot_product_attention(q, keys, values, mask=visible[None, None])
        x += attended.reshape(*tokens.shape, -1) @ w["o_proj"]
        h = rms_norm(x, w["post_attention_layernorm"], model.eps)
        x += (jax.nn.silu(h @ w["gate_proj"]) * (h @ w["up_proj"])) @ w["down_proj"]
    return rms_norm(x, weights["norm"], model.eps) @ weights["head"], written


def generate(
    model: Model, weights: Weights, prompt: list[int], count: int, temperature: float = 0.0, seed: int = 0
) -> Iterator[int]:
    """Yields up to `count` tokens. Temperature 0 always takes the likeliest."""
    if not prompt:
        raise ValueError("the prompt is empty")
    caches = empty_caches(model, weights, len(prompt) + count)
    random, tokens, start = np.random.default_rng(seed), prompt, 0
    for _ in range(count):
        logits, caches = forward(model, weights, caches, np.array([tokens], np.int32), start)
        scores = np.asarray(logits[0, -1], np.float32)
        token = int(np.argmax(scores + temperature * random.gumbel(size=scores.shape)))
        if token in model.stop_tokens:
            return
        yield token
        tokens, start = [token], start + len(tokens)


def show(tokens: Iterator[int], tokenizer: Any) -> None:
    """Prints text as it arrives, holding back a character until all of its bytes have come."""
    seen, shown = [], 0
    for token in tokens:
        seen.append(token)
        text = tokenizer.decode(seen).rstrip("\ufffd")
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--raw", action="store_true", help="continue the prompt instead of answering it")
    options = parser.parse_args(arguments)

    try:
        folder = Path(options.model).expanduser()
        if not folder.is_dir():
            wanted = ["config.json", "tokenizer.json", "model*.safetensors"]
            folder = Path(snapshot_download(options.model, allow_patterns=wanted))
        model, weights = load(folder, options.dtype)
        vocabulary = (folder / "tokenizer.json").read_text(encoding="utf-8")
        tokenizer = Tokenizer.from_str(vocabulary)
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
            tokenizer = tokenizer.compile()
        text = options.prompt
        if not options.raw and "<|im_start|>" in vocabulary:  # The ChatML format.
            text = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        prompt = list(tokenizer.encode(text).ids)
        show(generate(model, weights, prompt, options.max_tokens, options.temperature, options.seed), tokenizer)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot run {options.model}: {error}") from None


if __name__ == "__main__":
    main()
