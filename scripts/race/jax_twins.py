"""Models in JAX, in its own layouts, on the weights that PyTorch drew. PyTorch is not loaded, so adds no memory."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from race.workloads import Workload

Weights = dict[str, Array]

_HEADS = 8


def _layers(weights: Weights, prefix: str) -> list[str]:
    numbers = {int(name.removeprefix(prefix).partition(".")[0]) for name in weights if name.startswith(prefix)}
    return [f"{prefix}{number}" for number in sorted(numbers)]


def _normed(weights: Weights, name: str, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _dense(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0.0)


def _gpt(weights: Weights, x: Array) -> Array:
    x = weights["model.tokens"][x] + weights["model.positions"]
    for block in _layers(weights, "model.blocks."):
        normed = _normed(weights, f"{block}.norm1", x)
        q, k, v = (_dense(weights, f"{block}.{part}", normed).reshape(*x.shape[:2], _HEADS, -1) for part in "qkv")
        x += _dense(weights, f"{block}.o", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        hidden = _dense(weights, f"{block}.up", _normed(weights, f"{block}.norm2", x))
        x += _dense(weights, f"{block}.down", jax.nn.gelu(hidden))
    return _normed(weights, "model.norm", x) @ weights["model.tokens"].T


def _classifier(weights: Weights, x: Array) -> Array:
    """Any convolutions, each with ReLU and pooling, and then dense layers."""
    layers = _layers(weights, "model.")
    while (kernel := weights[f"{layers[0]}.weight"]).ndim == 4:
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        batch, height, width, channels = x.shape
        x = jax.nn.relu(x + weights[f"{layers.pop(0)}.bias"])
        x = x.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))
    if x.ndim == 4:
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    for layer in layers[:-1]:
        x = jax.nn.relu(_dense(weights, layer, x))
    return _dense(weights, layers[-1], x)


def _loss(weights: Weights, x: Array, y: Array) -> Array:
    logits = (_gpt if "model.tokens" in weights else _classifier)(weights, x)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1).mean()


def _outputs_last(name: str, weight: np.ndarray) -> np.ndarray:
    if weight.ndim == 4:
        return weight.transpose(2, 3, 1, 0)
    return weight.T if name.endswith(".weight") else weight


def twin(workload: Workload) -> Callable[[], Array]:
    inputs = workload.read("inputs").values()
    x, y = (jnp.asarray(np.moveaxis(cells, 1, 3) if cells.ndim == 4 else cells) for cells in inputs)
    weights = {name: jnp.asarray(_outputs_last(name, weight)) for name, weight in workload.read("weights").items()}
    if not weights:
        product = jax.jit(jnp.matmul)
        return lambda: product(x, y).block_until_ready()
    if not workload.rate:
        forward = jax.jit(_loss)
        return lambda: forward(weights, x, y).block_until_ready()

    def updated(weights: Weights, x: Array, y: Array) -> tuple[Array, Weights]:
        loss, gradients = jax.value_and_grad(_loss)(weights, x, y)
        return loss, jax.tree.map(lambda weight, gradient: weight - workload.rate * gradient, weights, gradients)

    update = jax.jit(updated, donate_argnums=0)

    def train() -> Array:
        nonlocal weights
        loss, weights = update(weights, x, y)
        return loss.block_until_ready()

    return train
