"""Trains a small byte-level transformer on a data x sequence x heads mesh.

Each layer goes from its hidden state and three weights to attention through one call of `project_qkv`, which
multiplies, normalises and rotates on each shard. On Hopper GPUs that is one kernel: the layer computes in bfloat16,
its heads are 64 wide, and `out_sharding` says how the mesh splits them. The master weights are float32, and each block
is under remat. The same model trains beside it with `implementation="xla"`, and the two losses are printed together.
It uses every accelerator, or else 8 CPU devices. The text is Python's own language reference, so nothing is downloaded.

    python examples/train.py --steps 200
"""

import argparse
import dataclasses
import math
from collections.abc import Iterator
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

from jax_rope import RMSNorm, Rope, project_qkv

BYTES = 256
TOKENS = P("data", "sequence")
HEADS = P("data", "sequence", "heads")


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int = 2
    width: int = 64
    num_heads: int = 4
    num_kv_heads: int = 2
    head_width: int = 64
    batch: int = 8
    length: int = 64
    dtype: str = "bfloat16"


def linear(config: Config, inputs: int, outputs: int, spec: P, rngs: nnx.Rngs) -> nnx.Linear:
    layer = nnx.Linear(inputs, outputs, use_bias=False, dtype=config.dtype, rngs=rngs)
    layer.kernel = nnx.Param(jax.device_put(layer.kernel[...], spec))
    return layer


class Attention(nnx.Module):
    def __init__(self, config: Config, implementation: str | None, rngs: nnx.Rngs) -> None:
        self.config, self.implementation = config, implementation
        self.rope = Rope(config.head_width)
        self.q, self.k, self.v = (
            linear(config, config.width, heads * config.head_width, P(None, "heads"), rngs)
            for heads in (config.num_heads, config.num_kv_heads, config.num_kv_heads)
        )
        self.out = linear(config, config.num_heads * config.head_width, config.width, P("heads", None), rngs)
        self.q_weight = nnx.Param(jnp.ones(config.head_width))
        self.k_weight = nnx.Param(jnp.ones(config.head_width))

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = project_qkv(
            x,
            [each.kernel[...].astype(x.dtype) for each in (self.q, self.k, self.v)],
            rope=self.rope,  # default positions count along the whole sequence, not along the shard
            head_dim=self.config.head_width,
            q_norm=RMSNorm(self.q_weight[...]),
            k_norm=RMSNorm(self.k_weight[...]),
            out_sharding=HEADS,
            implementation=self.implementation,
        )
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return self.out(attended.reshape(*x.shape[:2], -1))


class Block(nnx.Module):
    def __init__(self, config: Config, implementation: str | None, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.attention = Attention(config, implementation, rngs)
        self.mlp_norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.up = linear(config, config.width, 4 * config.width, P(None, "heads"), rngs)
        self.down = linear(config, 4 * config.width, config.width, P("heads", None), rngs)

    @nnx.remat
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x))
        x = x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))
        return jax.lax.with_sharding_constraint(x, TOKENS)


class Transformer(nnx.Sequential):
    def __init__(self, config: Config, implementation: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(
            nnx.Embed(BYTES, config.width, dtype=config.dtype, rngs=rngs),
            *(Block(config, implementation, rngs) for _ in range(config.layers)),
            nnx.RMSNorm(config.width, rngs=rngs),
            linear(config, config.width, BYTES, P(), rngs),
        )


@nnx.jit
def train_step(model: Transformer, optimizer: nnx.Optimizer, tokens: jax.Array, targets: jax.Array) -> jax.Array:
    def loss_of(model: Transformer) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens).astype(jnp.float32), targets).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def make_mesh(config: Config) -> Mesh:
    """Two ways over heads and over the sequence where the devices allow, and the rest over the batch."""
    heads = math.gcd(jax.device_count(), 2, config.num_kv_heads)
    sequence = math.gcd(jax.device_count() // heads, 2, config.length)
    data = math.gcd(jax.device_count() // (heads * sequence), config.batch)
    devices = np.array(jax.devices()[: data * sequence * heads]).reshape(data, sequence, heads)
    return Mesh(devices, ("data", "sequence", "heads"), axis_types=(AxisType.Auto,) * 3)


def batches(config: Config, mesh: Mesh) -> Iterator[tuple[jax.Array, jax.Array]]:
    """Random windows of the text, and the same windows one byte later."""
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(text, config.length + 1)
    rng = np.random.default_rng(0)
    while True:
        chosen = windows[rng.integers(len(windows), size=config.batch)]
        yield jax.device_put((chosen[:, :-1], chosen[:, 1:]), NamedSharding(mesh, TOKENS))


def train(config: Config, mesh: Mesh, steps: int, implementation: str) -> np.ndarray:
    """Returns the loss at each step. Every run starts from the same weights and reads the same batches."""
    with jax.set_mesh(mesh):
        model = Transformer(config, implementation, nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
        data, losses = batches(config, mesh), []
        for _ in (progress := tqdm(range(steps), desc=implementation)):
            losses.append(float(train_step(model, optimizer, *next(data))))
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return np.array(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="optimizer steps in each run (200)")
    parser.add_argument("--cpu-devices", type=int, default=8, help="devices, with no accelerator (8)")
    args = parser.parse_args()
    if min(args.steps, args.cpu_devices) < 1:
        parser.error("--steps and --cpu-devices must be at least 1")
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)

    config = Config()
    mesh = make_mesh(config)
    print(f"mesh of {mesh.size} {jax.default_backend()} devices: {dict(mesh.shape)}")
    native, xla = (train(config, mesh, args.steps, implementation) for implementation in ("native", "xla"))

    print(f"{'step':>6} {'native':>9} {'xla':>9}")
    for step in np.unique(np.linspace(0, args.steps - 1, 11, dtype=int)):
        print(f"{step + 1:>6} {native[step]:>9.5f} {xla[step]:>9.5f}")
    print(f"largest difference in loss: {np.abs(native - xla).max():.1e}")


if __name__ == "__main__":
    main()
