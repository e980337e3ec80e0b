"""A config's plan for one kind of card: what was compiled, and what is estimated from it."""

import functools
import math

import jax

from rn50 import files
from rn50.cluster import xla_flags
from rn50.models import tuning
from rn50.planning import compiler, estimates
from rn50.planning.cards import Card
from rn50.training import networks
from rn50.training.layout import Layout
from rn50.training.recipe import Recipe
from rn50.training.replicas import BATCHES_IN_FLIGHT

_SCALES = (1, 2, 4, 8, 16, 64, 256, 1024)
_WORKSPACE_BYTES = 2**30  # An allowance for cuDNN, whose choices only a real card settles.


def make(card: Card, recipe: Recipe, layout: Layout) -> files.Json:
    compiled = compiler.compile_step(card, recipe, layout)
    batch_bytes = layout.device_batch_size * recipe.config.data.train_size**2 * 3
    peak = compiled.peak_bytes + (BATCHES_IN_FLIGHT + 1) * batch_bytes
    usable = int(xla_flags.MEMORY_FRACTION * card.memory_bytes)
    work = estimates.Work(
        images=layout.batch_size / layout.devices,
        passes=layout.passes,
        bytes_moved=compiled.bytes_moved,
        flops=3 * _forward_flops(recipe) * layout.device_batch_size,
        in_16_bits=recipe.dtype.itemsize == 2,
        kernels=compiled.launches(),
        all_reduces=compiled.launches("all-reduce"),
        gradient_bytes=4 * recipe.parameter_count,
    )

    def speed_on(devices: int) -> float:
        sent = round(work.gradient_bytes * recipe.rule.traffic(devices))
        return estimates.images_per_second(work._replace(gradient_bytes=sent), card, devices)

    speed = speed_on(layout.devices)
    return {
        "gpu": card.title,
        "devices": layout.devices,
        "precision": recipe.dtype.name,
        "images_per_device": layout.device_batch_size,
        "peak_memory_bytes": peak,
        "temporary_memory_bytes": compiled.temporary_bytes,
        "usable_memory_bytes": usable,
        "fits": peak + _WORKSPACE_BYTES <= usable,
        "bytes_per_image": math.ceil(compiled.bytes_moved / work.images),
        "kernels": work.kernels,
        "all_reduces": work.all_reduces,
        "estimates": {
            "images_per_second": speed,
            "hours": recipe.schedule.total_steps * layout.batch_size / speed / 3600,
            "input_cores": estimates.cores_for_input(speed),
            "scaling": [
                {
                    "devices": devices,
                    "images_per_second": speed_on(devices),
                    "efficiency": speed_on(devices) / (devices * speed_on(1)),
                }
                for devices in _SCALES
            ],
            "assumptions": estimates.ASSUMPTIONS,
        },
    }


def _forward_flops(recipe: Recipe) -> float:
    """For one image. The backward pass takes twice as many."""
    state, size = recipe.state_shapes, recipe.config.data.train_size
    plain = networks.build(recipe.config, recipe.classes, tuning.PLAIN)
    forward = functools.partial(plain.apply, train=False)
    image = jax.ShapeDtypeStruct((1, size, size, 3), "float32")
    costs = jax.jit(forward).lower(state.variables, image).cost_analysis()
    assert costs is not None
    return float(costs["flops"])
