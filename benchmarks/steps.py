"""Contenders for one ResNet-50 training step on one device. Each imports only what it needs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Round


def rn50(batch: int, size: int, steps: int, precision: str, form: str, without: str = "") -> Round:
    """`form` is the platform whose tuning to take, and `without` a part of it to switch off."""
    from rn50.cluster import allocator

    allocator.reuse_buffers()
    step, state, on_device, _ = _rn50_step(batch, size, precision, form, without)
    return _jax_round(step, state, on_device, steps, batch)


def rn50_gradients(batch: int, size: int) -> Callable[[], dict[str, float]]:
    """The GPU's step in bfloat16, against the plain one in float32."""
    import jax

    def first_step(precision: str, form: str) -> tuple[float, list[np.ndarray]]:
        step, state, on_device, replicas = _rn50_step(batch, size, precision, form, started=True)
        state, metrics = step(state, on_device)
        velocity = replicas.get(state).opt_state["momentum"]  # After one step, it is the gradient.
        return float(metrics.loss), jax.tree.leaves(velocity)

    def compare() -> dict[str, float]:
        with jax.default_matmul_precision("highest"):
            exact_loss, exact = first_step("float32", "plain")
        loss, gradient = first_step("bfloat16", "gpu")
        return {"loss_error": abs(loss - exact_loss), **gradient_errors(gradient, exact)}

    return compare


def gradient_errors(found: list[np.ndarray], exact: list[np.ndarray]) -> dict[str, float]:
    """A few layers make up most of the whole, so that a wrong one shows only on its own."""
    errors = np.array([np.linalg.norm(a - b) for a, b in zip(found, exact, strict=True)])
    sizes = np.array([np.linalg.norm(leaf) for leaf in exact])
    return {
        "gradient_error": float(np.linalg.norm(errors) / np.linalg.norm(sizes)),
        "worst_layer_error": float(np.max(errors / sizes)),
    }


def plain_flax(batch: int, size: int, steps: int, precision: str) -> Round:
    import jax

    from benchmarks import plain_flax

    images, labels = _noise(batch, size)
    on_device = jax.device_put((((images - 127.5) / 64).astype(precision)[None], labels[None]))
    step = jax.pmap(plain_flax.train_step, plain_flax.AXIS, in_axes=(None, 0), out_axes=None)
    return _jax_round(step, jax.jit(plain_flax.initial_state)(), on_device, steps, batch)


def torchvision(
    batch: int, size: int, steps: int, precision: str, device: str = "cpu", compiled: bool = False
) -> Round:
    import torch
    from torchvision.models import resnet50

    if device == "cuda" and not torch.cuda.is_available():
        raise ModuleNotFoundError(name="PyTorch for this GPU")
    torch.backends.cudnn.benchmark = True
    model = resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, nesterov=True)
    forward = torch.compile(model) if compiled else model
    images, labels = (torch.from_numpy(array).to(device) for array in _noise(batch, size))
    images = (images.permute(0, 3, 1, 2) - 127.5) / 64  # Its memory stays channels last.

    def one_round() -> int:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
                loss = torch.nn.functional.cross_entropy(forward(images), labels.long())
            loss.backward()
            optimizer.step()
        loss.item()
        return steps * batch

    return one_round


def _rn50_step(
    batch: int, size: int, precision: str, form: str, without: str = "", started: bool = False
) -> tuple[Any, Any, Any, Any]:
    """In a network that has `started`, no block is the identity, so every layer has a gradient."""
    import jax

    from rn50.config import Config
    from rn50.models import tuning
    from rn50.training.recipe import Recipe
    from rn50.training.replicas import Replicas
    from rn50.training.step import train_step

    config = Config(batch_size=batch, group_size=min(batch, 32))
    config.data.train_size = size
    chosen = tuning.PLAIN if form == "plain" else tuning.for_platform(form)
    chosen = chosen._replace(**{without: False} if without else {})
    recipe = Recipe.from_config(config, 1000, 1_281_167, precision, chosen)
    replicas = Replicas(recipe.state_shapes, jax.devices()[:1])
    state = recipe.initial_state()
    if started:
        for block in state.params.values():
            if "conv3" in block:
                block["conv3"]["scale"] += 0.05
    slots = np.arange(batch).reshape(1, 1, -1, config.group_size)
    images, labels = _noise(batch, size)
    on_device = next(replicas.prefetch([(images[slots], labels[slots])]))
    step = replicas.updating(functools.partial(train_step, recipe))
    return step, replicas.put(state), on_device, replicas


def _jax_round(step: Any, state: Any, on_device: Any, steps: int, batch: int) -> Round:
    import jax

    def one_round() -> int:
        nonlocal state
        for _ in range(steps):
            state, _ = step(state, on_device)
        jax.block_until_ready(state)
        return steps * batch

    return one_round


def _noise(batch: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (batch, size, size, 3), np.uint8)
    return images, rng.integers(0, 1000, batch, np.int32)
