"""Contenders for one training step on one device. Each imports only what it needs."""

import itertools
import runpy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Round


def rn50(
    batch: int,
    size: int,
    steps: int,
    precision: str,
    tuning: str,
    network: str = "resnet50",
    recipe: str | None = None,
    decoded_side: int = 0,
    classes: int = 1000,
    optimizer: str | None = None,
) -> Round:
    """rn50's step. `tuning` is a value of `model.tuning`, and `recipe` names a bundled config.

    With `decoded_side`, every step's batch is sent from the host as squares, and cropped.
    """
    import jax

    from rn50.cluster import allocator

    allocator.reuse_buffers()

    config = _config(batch, size, tuning, recipe)
    config.model.name, config.optimizer.name = network, optimizer or config.optimizer.name
    step, state, replicas = _rn50_step(config, precision, classes=classes)
    on_host = _host_batch(config, decoded_side, classes)
    placed = map(replicas.place, itertools.repeat(on_host))
    # A step ahead, as in a run.
    batches: Iterator[Any] = (batch for batch, _ in itertools.pairwise(placed))
    if not decoded_side:
        batches = itertools.repeat(jax.block_until_ready(next(batches)))
    return _jax_round(step, state, batches, steps, batch)


def rn50_crop(batch: int, size: int, steps: int) -> Round:
    """Only the cropping of squares of 256 px that are on the device already."""
    import jax

    from rn50.parallel.cropping import cropped

    on_device = jax.device_put(_host_batch(_config(batch, size, "auto", "mosaic"), 256))
    return _jax_round(
        lambda _, on: (cropped(on), None), None, itertools.repeat(on_device), steps, batch
    )


def rn50_gradients(
    batch: int, size: int, precision: str, network: str = "resnet50"
) -> Callable[[], dict[str, float]]:
    """The GPU's step in that precision, against the plain one in float32."""
    import jax

    from rn50.config import tuning

    def first_step(precision: str, chosen: tuning.Tuning) -> tuple[float, list[np.ndarray]]:
        config = _config(batch, size, str(chosen))
        config.model.name = network
        step, state, replicas = _rn50_step(config, precision, started=True)
        state, metrics = step(state, replicas.place(_host_batch(config)))
        velocity = replicas.get(state).opt_state["momentum"]  # After one step, it is the gradient.
        return float(metrics.loss), jax.tree.leaves(velocity)

    def compare() -> dict[str, float]:
        with jax.default_matmul_precision("highest"):
            exact_loss, exact = first_step("float32", tuning.PLAIN)
        loss, gradient = first_step(precision, tuning.GPU)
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
    """The step of `benchmarks.plain_flax`."""
    import jax

    from benchmarks import plain_flax

    images, labels = _noise(batch, size)
    on_device = jax.device_put((((images - 127.5) / 64).astype(precision)[None], labels[None]))
    step = jax.pmap(plain_flax.train_step, plain_flax.AXIS, in_axes=(None, 0), out_axes=None)
    state = jax.jit(plain_flax.initial_state)()
    return _jax_round(step, state, itertools.repeat(on_device), steps, batch)


def torchvision(
    batch: int, size: int, steps: int, precision: str, device: str = "cpu", compiled: bool = False
) -> Round:
    """The step of torchvision's ResNet-50, channels last and under autocast."""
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
            with torch.autocast(device, getattr(torch, precision), enabled=precision != "float32"):
                loss = torch.nn.functional.cross_entropy(forward(images), labels.long())
            loss.backward()
            optimizer.step()
        loss.item()
        return steps * batch

    return one_round


def rn50_forward(batch: int, size: int, steps: int, network: str) -> Round:
    """The forward pass of one of rn50's models on the CPU, as `predict` runs it."""
    import jax

    from rn50.cluster import allocator
    from rn50.config import tuning

    allocator.reuse_buffers()
    config = _config(batch, size, "auto")
    config.model.name = network
    update = update_of(config, 1000, 1_281_167, "float32", tuning.CPU)
    forward, variables = jax.jit(update.classifier.logits), update.initial_state().variables
    images = itertools.repeat(jax.device_put(_noise(batch, size)[0]))
    return _jax_round(lambda _, x: (forward(variables, x), None), None, images, steps, batch)


def timm(batch: int, size: int, steps: int, network: str, train: bool) -> Round:
    """The forward pass of timm's model of that name on the CPU, or its step with AdamW."""
    import timm
    import torch

    plain = {"class_token": False, "global_pool": "avg", "fc_norm": False}
    model = timm.create_model(
        network.replace("plain", "224"), **plain if "plain" in network else {}
    )
    optimizer = torch.optim.AdamW(model.train(train).parameters(), fused=True)
    images, labels = map(torch.from_numpy, _noise(batch, size))
    images = (images.permute(0, 3, 1, 2) - 127.5) / 64

    def one_round() -> int:
        for _ in range(steps):
            with torch.inference_mode(not train):
                logits = model(images)
            if train:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits, labels.long()).backward()
                optimizer.step()
        return steps * batch

    return one_round


def airbench_in_pytorch(batch: int, steps: int) -> Round:
    """`airbench94`'s step in PyTorch, channels last, on images that are augmented already."""
    import torch

    from benchmarks.airbench_in_pytorch import Airbench, Training

    training = Training(Airbench().to(memory_format=torch.channels_last))
    images, labels = map(torch.from_numpy, _noise(batch, 32, classes=10))
    images = (images.permute(0, 3, 1, 2) - 127.5) / 64

    def one_round() -> int:
        for _ in range(steps):
            training.step(0, images, labels.long())
        return steps * batch

    return one_round


def update_of(
    config: Any, classes: int, images: int, precision: str, chosen: Any = None, **options: Any
) -> Any:
    """rn50's `TrainStep` for data with that many classes and training images."""
    from rn50.config import tuning
    from rn50.models.classifier import Classifier
    from rn50.models.spec import ModelSpec
    from rn50.training.step import TrainStep

    spec = ModelSpec.of(config, map(str, range(classes)))
    return TrainStep(config, Classifier(spec, precision, chosen or tuning.PLAIN), images, **options)


def _config(batch: int, size: int, tuning: str, recipe: str | None = None) -> Any:
    from rn50.config import Config

    config = Config()
    if recipe:  # Not by way of `config_file`, which imports more than a stock container has.
        config = runpy.run_path(recipe if "/" in recipe else f"configs/{recipe}.py")["get_config"]()
    config.batch_size, config.group_size = batch, min(batch, config.group_size)
    config.data.train_size, config.model.tuning = size, tuning
    return config


def _rn50_step(
    config: Any, precision: str, started: bool = False, classes: int = 1000
) -> tuple[Any, Any, Any]:
    """In a model that has `started`, no block is the identity, so every layer has a gradient."""
    import jax

    from rn50.config import tuning
    from rn50.parallel.replicas import Replicas
    from rn50.training import loss_scaling, preparation

    chosen = tuning.choose(config.model.tuning, jax.default_backend())
    update = update_of(config, classes, 1_281_167, precision, chosen)
    replicas = Replicas(update.state_shapes, jax.devices()[:1])
    state = preparation.first_state(
        update, None, lambda count: _noise(count, config.data.train_size, classes)
    )
    if started:
        # The first scale may overflow in float16, which skips the step.
        state = state._replace(
            loss_scale=loss_scaling.initial()._replace(factor=jax.numpy.float32(512))
        )
        for name, block in state.params.items():
            if name.startswith("stage"):
                block["conv3" if "conv3" in block else "conv2"]["scale"] += 0.05
    return replicas.updating(update), replicas.put(state), replicas


def _host_batch(config: Any, decoded_side: int = 0, classes: int = 1000) -> Any:
    from rn50.parallel.cropping import Uncropped

    slots, data = np.arange(config.batch_size).reshape(1, 1, -1, config.group_size), config.data
    noise = _noise(slots.size, decoded_side or data.train_size, classes)
    images, labels = (array[slots] for array in noise)
    if not decoded_side:
        return images, labels, slots.astype(np.int32) if config.augment.needs_examples else None
    boxes = np.random.default_rng(0).uniform(0.3, 0.5, (*slots.shape, 4)) * decoded_side
    flips = labels % 2 == 0
    return Uncropped(images, boxes.astype("f4"), flips, labels, data.train_size, data.antialias)


def _jax_round(step: Any, state: Any, batches: Iterator[Any], steps: int, batch: int) -> Round:
    import jax

    def one_round() -> int:
        nonlocal state
        for _ in range(steps):
            state, _ = step(state, next(batches))
        jax.block_until_ready(state)
        return steps * batch

    return one_round


def _noise(batch: int, size: int, classes: int = 1000) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (batch, size, size, 3), np.uint8)
    return images, rng.integers(0, classes, batch, np.int32)
