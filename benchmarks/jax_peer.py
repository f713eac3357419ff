"""evosax's OpenAI-ES inside `lax.scan`, on JAX versions of the workloads' nets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from evosax.algorithms import Open_ES
from jax import lax
from measure import Run
from torch import nn
from workloads import Workload

Params = dict[str, jax.Array]


def _apply_affine(params: Params, prefix: str, x: jax.Array) -> jax.Array:
    return x @ params[f"{prefix}weight"].T + params[f"{prefix}bias"]


def _apply_transformer(layer: nn.Module, params: Params, prefix: str, x: jax.Array) -> jax.Array:
    def normalize(name: str, values: jax.Array) -> jax.Array:
        standardized = jax.nn.standardize(values, epsilon=layer.norm1.eps)
        return standardized * params[f"{prefix}{name}.weight"] + params[f"{prefix}{name}.bias"]

    heads = jnp.split(_apply_affine(params, f"{prefix}self_attn.in_proj_", x), 3, -1)
    heads = [part.reshape(*x.shape[:2], layer.self_attn.num_heads, -1) for part in heads]
    attended = jax.nn.dot_product_attention(*heads).reshape(x.shape)
    x = normalize("norm1", x + _apply_affine(params, f"{prefix}self_attn.out_proj.", attended))
    hidden = jax.nn.relu(_apply_affine(params, f"{prefix}linear1.", x))
    return normalize("norm2", x + _apply_affine(params, f"{prefix}linear2.", hidden))


def _apply_net(net: nn.Sequential, params: Params, x: jax.Array) -> jax.Array:
    for index, layer in enumerate(net):
        match layer:
            case nn.Linear():
                x = _apply_affine(params, f"{index}.", x)
            case nn.Conv2d():
                x = lax.conv(x, params[f"{index}.weight"], (1, 1), "SAME")
                x += params[f"{index}.bias"][:, None, None]
            case nn.MaxPool2d():
                x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
            case nn.ReLU():
                x = jax.nn.relu(x)
            case nn.Flatten():
                x = x.reshape(len(x), -1)
            case nn.TransformerEncoderLayer():
                x = _apply_transformer(layer, params, f"{index}.", x)
    return x


def create_evosax_run(workload: Workload, population: int, generation_count: int) -> Run:
    """For a classifier. It needs an even population, and keeps JAX's default of TF32 products."""
    x, labels = (jnp.asarray(tensor.numpy(force=True)) for tensor in (workload.x, workload.y))
    start = {n: jnp.asarray(p.numpy(force=True)) for n, p in workload.net.named_parameters()}

    def compute_loss(params: Params, x: jax.Array) -> jax.Array:
        logits = _apply_net(workload.net, params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    with torch.no_grad():
        np.testing.assert_allclose(compute_loss(start, x), workload.compute_loss().item(), 1e-2)
    strategy = Open_ES(population // 2 * 2, start, std_schedule=optax.constant_schedule(0.01))
    options = strategy.default_params

    @jax.jit
    def run_generations(state: object, x: jax.Array) -> object:
        def run_generation(state: object, key: jax.Array) -> tuple[object, None]:
            candidates, state = strategy.ask(key, state, options)
            losses = jax.vmap(compute_loss, (0, None))(candidates, x)
            return strategy.tell(key, candidates, losses, state, options)[0], None

        return lax.scan(
            run_generation, state, jax.random.split(jax.random.key(0), generation_count)
        )[0]

    state = strategy.init(jax.random.key(0), start, options)
    return lambda: jax.block_until_ready(run_generations(state, x))
