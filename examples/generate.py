"""Stream text from a Llama- or Qwen3-style checkpoint, in plain JAX.

    python examples/generate.py "Why is the sky blue?"
    python examples/generate.py --model Qwen/Qwen3-0.6B --temperature 0.7 "Write a haiku."

Each layer's rope, norms and head counts come from the model's config.json, by `qkv_options`. In each layer, one call
of `project_qkv_and_cache` goes from the residual stream to q, and writes k and v in place into a cache that is stacked
over the layers. On a Hopper GPU with `--dtype bfloat16`, that is one kernel a token. It needs the `examples` extra.
"""

import argparse
import functools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import jinja2.sandbox
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from jax_rope import RMSNorm, Rope, project_qkv_and_cache, qkv_options

Cache = jax.Array  # [layers, 1, 2, length, K, D], with k at 0 and v at 1
CACHE_LAYOUT = "lb2shd"
Carry = tuple[jax.Array, Cache, jax.Array]  # x, the cache, and the number of the layer


class Model(NamedTuple):
    """Everything but the weights. It is hashable, so it can be a static argument."""

    options: tuple[tuple[str, Rope | int | None], ...]  # the items of qkv_options that hold no arrays
    eps: float
    stop_tokens: tuple[int, ...]


class Layer(NamedTuple):
    qkv: tuple[jax.Array, jax.Array, jax.Array]
    norms: dict[str, RMSNorm | None]
    o_proj: jax.Array
    gate_proj: jax.Array
    up_proj: jax.Array
    down_proj: jax.Array
    input_layernorm: jax.Array
    post_attention_layernorm: jax.Array


class Weights(NamedTuple):
    embedding: jax.Array
    layers: Layer  # each array stacked over the layers
    norm: jax.Array
    head: jax.Array


def read_json(path: Path, optional: bool = False) -> dict:
    if optional and not path.exists():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON ({error}); download it again") from None


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    stored = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  It is not a mapping.
                    if (dtype := file.get_slice(name).get_dtype()) not in ("F32", "F16", "BF16"):
                        kind = "float8" if dtype.startswith("F8") else dtype
                        raise ValueError(f"{name} is stored as {kind}; use a checkpoint that is not quantised")
                    stored[name] = file.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{path.name} is truncated or damaged ({error}); download it again") from None
    if not stored or any(name.endswith(".bias") for name in stored):
        raise ValueError(f"{folder} must hold .safetensors weights with no biases")
    return stored


def load(folder: Path, dtype: str = "float32") -> tuple[Model, Weights]:
    config = read_json(folder / "config.json")
    if config.get("model_type") not in ("llama", "qwen3"):
        raise ValueError(f"this example runs llama and qwen3 checkpoints, not {config.get('model_type')}")
    if config.get("use_sliding_window") or config.get("hidden_act", "silu") != "silu":
        raise ValueError("this example has no sliding window, and no activation but SiLU")
    stored = read_weights(folder)

    def get(name: str) -> jax.Array:
        if f"{name}.weight" not in stored:
            raise ValueError(f"the checkpoint has no {name}.weight; is one of its files missing?")
        return jnp.asarray(stored.pop(f"{name}.weight").T, dtype)

    layers = []
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}"
        norm_names = {f"{x}_norm_weight": f"{prefix}.self_attn.{x}_norm" for x in "qk"}
        norm_weights = {key: get(name) for key, name in norm_names.items() if f"{name}.weight" in stored}
        options = dict(qkv_options(config, layer=index, **norm_weights))
        q, k, v, o = (get(f"{prefix}.self_attn.{x}_proj") for x in "qkvo")
        layers.append(
            Layer(
                (q, k, v),
                {name: options.pop(name) for name in ("q_norm", "k_norm")},
                o,
                *(get(f"{prefix}.mlp.{x}_proj") for x in ("gate", "up", "down")),
                *(get(f"{prefix}.{x}_layernorm") for x in ("input", "post_attention")),
            )
        )

    embedding, has_head = get("model.embed_tokens"), "lm_head.weight" in stored
    if not (has_head or config.get("tie_word_embeddings")):
        raise ValueError("the checkpoint has no lm_head.weight, and its config does not set tie_word_embeddings")
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)
    weights = Weights(embedding.T, stacked, get("model.norm"), get("lm_head") if has_head else embedding)

    ends = (file.get("eos_token_id") for file in (config, read_json(folder / "generation_config.json", optional=True)))
    stop_tokens = tuple(token for end in ends for token in (end if isinstance(end, list) else [end]))
    # In these two families every layer has the same options, so the last one's serve for all.
    return Model(tuple(options.items()), config.get("rms_norm_eps", 1e-6), stop_tokens), weights


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + eps)
    return normed.astype(x.dtype) * weight


def project(
    model: Model, w: Layer, x: jax.Array, cache: Cache, index: jax.Array, start: int
) -> tuple[jax.Array, Cache]:
    """q for tokens that follow `start` others, and the cache with their k and v in layer `index`."""
    q, cache, _ = project_qkv_and_cache(
        x,
        w.qkv,
        cache,
        None,
        start + jnp.arange(x.shape[1]),
        input_norm=RMSNorm(w.input_layernorm, eps=model.eps),
        cache_layout=CACHE_LAYOUT,
        layer=index,
        cache_index=start,
        seq_len=start + x.shape[1],
        **dict(model.options),
        **w.norms,
    )
    return q, cache


@functools.partial(jax.jit, static_argnames="model", donate_argnames="cache")
@jax.default_matmul_precision("highest")  # Otherwise GPUs round float32 operands to 10 bits.
def decode(model: Model, weights: Weights, cache: Cache, tokens: jax.Array, start: int) -> tuple[jax.Array, Cache]:
    """Logits `[1, S, vocabulary]` for `tokens` `[1, S]`, which follow the `start` tokens in the cache."""
    visible = jnp.arange(cache.shape[3]) <= start + jnp.arange(tokens.shape[1])[:, None]

    def layer(carry: Carry, w: Layer) -> tuple[Carry, None]:
        x, cache, index = carry  # Sliced from an array, the index would cost a launch.
        q, cache = project(model, w, x, cache, index, start)
        attended = jax.nn.dot_product_attention(q, cache[index, :, 0], cache[index, :, 1], mask=visible[None, None])
        x += attended.reshape(*x.shape[:2], -1) @ w.o_proj
        h = rms_norm(x, w.post_attention_layernorm, model.eps)
        return (x + (jax.nn.silu(h @ w.gate_proj) * (h @ w.up_proj)) @ w.down_proj, cache, index + 1), None

    (x, cache, _), _ = jax.lax.scan(layer, (weights.embedding[tokens], cache, 0), weights.layers)
    return rms_norm(x, weights.norm, model.eps) @ weights.head, cache


def prefill(model: Model, weights: Weights, tokens: jax.Array, length: int) -> tuple[jax.Array, Cache]:
    """Logits for a prompt `[1, S]`, and a cache of `length` rows that starts with it."""
    options = dict(model.options)
    shape = len(weights.layers.o_proj), 1, 2, length, options["num_kv_heads"], options["head_dim"]
    return decode(model, weights, jnp.zeros(shape, weights.embedding.dtype), tokens, 0)


@jax.jit
def sample(logits: jax.Array, temperature: jax.Array, key: jax.Array, position: jax.Array) -> jax.Array:
    """The token at `position`, `[1, 1]`."""
    scores = logits[:, -1:].astype(jnp.float32)
    return jnp.argmax(scores + temperature * jax.random.gumbel(jax.random.fold_in(key, position), scores.shape), -1)


@functools.partial(jax.jit, static_argnames="model", donate_argnames="cache")
def step(
    model: Model,
    weights: Weights,
    cache: Cache,
    token: jax.Array,
    position: jax.Array,
    temperature: jax.Array,
    key: jax.Array,
) -> tuple[Cache, jax.Array, jax.Array]:
    """On to the next token, in one call whose arguments stay on the device. Otherwise the host would set the pace."""
    logits, cache = decode(model, weights, cache, token, position)
    return cache, sample(logits, temperature, key, position + 1), position + 1


def generate(
    model: Model, weights: Weights, prompt: list[int], count: int, temperature: float = 0.0, seed: int = 0
) -> Iterator[int]:
    """Yields up to `count` tokens. Temperature 0 always takes the likeliest."""
    if not prompt:
        raise ValueError("the prompt is empty")
    if count < 0:
        raise ValueError(f"the number of tokens must not be negative, got {count}")
    sampling, position = (jnp.float32(temperature), jax.random.key(seed)), jnp.int32(len(prompt))
    logits, cache = prefill(model, weights, jnp.array([prompt]), len(prompt) + count)
    following = sample(logits, *sampling, position)
    for _ in range(count):
        token = following
        token.copy_to_host_async()
        cache, following, position = step(model, weights, cache, token, position, *sampling)  # Ahead of the host.
        if token.item() in model.stop_tokens:
            return
        yield token.item()


def chat_prompt(folder: Path, question: str) -> str | None:
    """The question as the checkpoint's chat template sets it out, or None if it has none."""
    settings, file = read_json(folder / "tokenizer_config.json", optional=True), folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8-sig") if file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if template is None:
        return None

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    special = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and token
    }
    # A template is code from the checkpoint's author, hence the sandbox. The settings are those it was written for.
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        return jinja.from_string(template, {"raise_exception": refuse, "strftime_now": time.strftime}).render(
            messages=[{"role": "user", "content": question}], add_generation_prompt=True, tools=None, **special
        )
    except jinja2.TemplateError as error:
        raise ValueError(f"its chat template failed ({error}); pass --raw to go without") from None


def show(tokens: Iterator[int], tokenizer: Tokenizer) -> None:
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
            wanted = ["*config.json", "chat_template.jinja", "tokenizer.json", "model*.safetensors"]
            folder = Path(snapshot_download(options.model, allow_patterns=wanted))
        model, weights = load(folder, options.dtype)
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
            tokenizer = tokenizer.compile()
        chat = None if options.raw else chat_prompt(folder, options.prompt)
        # A template writes the special tokens itself.
        prompt = list(tokenizer.encode(chat or options.prompt, add_special_tokens=not chat).ids)
        show(generate(model, weights, prompt, options.max_tokens, options.temperature, options.seed), tokenizer)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot run {options.model}: {error}") from None


if __name__ == "__main__":
    main()
