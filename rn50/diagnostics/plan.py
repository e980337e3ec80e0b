"""A config's plan for one kind of card: what was compiled, and what is estimated from it."""

import functools
import logging
import math
import os

import jax

from rn50 import files
from rn50.cluster import cuda
from rn50.cluster.cards import Card
from rn50.config import Config, settings
from rn50.data.batches import BATCHES_IN_FLIGHT
from rn50.data.dataset import SYNTHETIC
from rn50.data.resident import Footprint
from rn50.diagnostics import compiler, estimates
from rn50.errors import InputError
from rn50.models.classifier import Classifier
from rn50.parallel.cropping import CROP_BYTES_PER_PIXEL, CROP_MEMORY_PER_PIXEL
from rn50.parallel.layout import Layout
from rn50.parallel.resident import ResidentImages
from rn50.resolve import Resolved, resolve
from rn50.startup import environment, runtime
from rn50.startup.devices import Devices
from rn50.supervision import job
from rn50.trainer import update_for
from rn50.training.step import TrainStep

_log = logging.getLogger(__name__)
_IMAGENET_VALIDATION, _USUAL_SIDE = 50_000, 256
_SCALES = (1, 2, 4, 8, 16, 64, 256, 1024)
_WORKSPACE_BYTES = 2**30  # An allowance for cuDNN, whose choices only a real card settles.


def plan(config: Config, card: Card, hosts: int, cores: int) -> files.Json:
    """The report of `rn50 plan --json`, for that many hosts with that many `cores` each."""
    Layout.of(config, hosts, config.devices or 1)  # Its refusals need no compiler.
    if not cuda.jax_has_cuda():
        raise InputError(
            "Planning needs XLA's GPU compiler, though no GPU. Install it with "
            "`make setup CUDA=1` or `pip install 'jax[cuda12]'` (about 6 GB)."
        )
    precision = config.precision.replace("auto", cuda.best_precision(card.capability[0]))
    positions = tuple(range(config.devices or 1))
    run = _resolved(
        config, Devices("gpu", positions, card.title, precision, hosts, processes=hosts)
    )
    environment.set_gpu_defaults(os.environ)
    runtime.start(Devices("cpu", (0,), card.title, precision), cached=False)
    job.phase("compiling", compiling=True)
    _log.info(f"Compiling {config.model.title} for {run.layout.devices} x {card.title}.")
    return _compile_and_estimate(card, update_for(run), run.layout, cores, _describe_data(run))


def _resolved(config: Config, devices: Devices) -> Resolved:
    """The run on the config's data or, where this machine lacks that, on ImageNet's sizes."""
    try:
        run = resolve(settings.copied(config, {"teacher": None}), devices=devices)
    except InputError as error:
        run = resolve(settings.copied(config, {"data.path": SYNTHETIC}), devices=devices)
        _log.info(f"{str(error).splitlines()[0]}\nThe plan takes ImageNet's sizes instead.")
        return run
    return resolve(config, devices=devices) if config.teacher else run


def _describe_data(run: Resolved) -> files.Json:
    data, whole = run.record["data"], run.dataset.whole_images
    if run.dataset.manifest is None:
        side = _USUAL_SIDE if run.config.data.decoded_max_size else None
        data = data | {"validation": _IMAGENET_VALIDATION, "decoded_side": side}
    side = data["decoded_side"] or run.config.data.train_size
    return data | {"shape": whole.shape if whole else (side, side)}


def _memory(
    update: TrainStep, layout: Layout, data: files.Json, step_bytes: int, usable: int
) -> tuple[int, Footprint, ResidentImages | None]:
    """A device's peak with its batches and any resident images, and how those are stored."""
    own, peak = update.config.data, step_bytes
    sources = {own.source_at(size) for _, size in update.schedule.stages(0, whole=True)}
    if sources != {"devices"}:
        peak += (BATCHES_IN_FLIGHT + 1) * layout.device_batch_size * own.train_size**2 * 3
    if "squares" in sources:  # Those on their way, and cropping one microbatch.
        squares = BATCHES_IN_FLIGHT * 3 + CROP_MEMORY_PER_PIXEL / layout.microbatches
        peak += round(layout.device_batch_size * data["decoded_side"] ** 2 * squares)
    whole = ResidentImages(data["train"] * ("devices" in sources), data["shape"])
    footprint = Footprint(own, layout, whole, data["validation"])
    if not own.resident:
        return peak, footprint, None
    store = footprint.store_in(usable - _WORKSPACE_BYTES - peak)
    return peak + footprint.total_bytes(store), footprint, store


def _compile_and_estimate(
    card: Card, update: TrainStep, layout: Layout, cores: int, data: files.Json
) -> files.Json:
    schedule, last_size = update.schedule, update.config.data.train_size
    compiled = compiler.compile_step(card, update, layout)
    usable = int(environment.MEMORY_FRACTION * card.memory_bytes)
    peak, footprint, store = _memory(update, layout, data, compiled.peak_bytes, usable)
    work = estimates.Work(
        images=layout.batch_size / layout.devices,
        microbatches=layout.microbatches,
        bytes_moved=compiled.bytes_moved,
        flops=3 * _forward_flops(update) * layout.device_batch_size,
        in_16_bits=update.classifier.dtype.itemsize == 2,
        kernels=compiled.launches(),
        all_reduces=compiled.launches("all-reduce"),
        gradient_bytes=4 * update.parameter_count,
    )
    bytes_per_pixel = work.bytes_moved / last_size**2
    if (least := min(size for _, size in schedule.stages(0, whole=True))) < last_size:
        saved = work.bytes_moved - compiler.compile_step(card, update, layout, least).bytes_moved
        bytes_per_pixel = saved / (last_size**2 - least**2)

    def speed_on(devices: int, size: int = last_size, source: str | None = None) -> float:
        moved = work.bytes_moved + bytes_per_pixel * (size**2 - last_size**2)
        if source in ("squares", "devices"):
            moved += work.images * CROP_BYTES_PER_PIXEL * math.prod(data["shape"])
        own = work._replace(
            bytes_moved=round(moved),
            flops=work.flops * (size / last_size) ** 2,
            gradient_bytes=round(work.gradient_bytes * update.rule.traffic(devices)),
        )
        if store and source == "devices":
            own = own._replace(exchanged_bytes=footprint.exchanged_bytes(store, size))
        return estimates.images_per_second(own, card, devices)

    setting = estimates.Setting(layout.processes, cores, data["validation"])
    run = estimates.estimate_run(schedule, setting, functools.partial(speed_on, layout.devices))
    speeds = ((s["steps"], s["gpu_images_per_second"]) for s in run["stages"])
    stepping = sum(steps * layout.batch_size / speed for steps, speed in speeds)
    kept_sizes = [stage["size"] for stage in run["stages"] if stage["source"] == "devices"]
    resident = store and {
        "shards": store.shards,
        "train_bytes": store.device_bytes,
        "validation_bytes": footprint.validation_bytes,
        "exchanged_bytes_per_step": footprint.exchanged_bytes(store, max(kept_sizes, default=0)),
    }
    return {
        "gpu": card.title,
        "devices": layout.devices,
        "precision": update.classifier.dtype.name,
        "images_per_device": layout.device_batch_size,
        "peak_memory_bytes": peak,
        "temporary_memory_bytes": compiled.temporary_bytes,
        "usable_memory_bytes": usable,
        "fits": peak + _WORKSPACE_BYTES <= usable,
        "resident": resident,  # For each device.
        "bytes_per_image": math.ceil(compiled.bytes_moved / work.images),
        "kernels": work.kernels,
        "all_reduces": work.all_reduces,
        "minutes": run["minutes"],  # The estimate's headline.
        "estimates": {
            **run,
            "images_per_second": speed_on(layout.devices),
            "hours": stepping / 3600,  # Of the steps alone, if the input keeps up.
            "input_cores": max(stage["input_cores"] for stage in run["stages"]),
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


def _forward_flops(update: TrainStep) -> float:
    """For one image. The backward pass takes twice as many."""
    state, size = update.state_shapes, update.config.data.train_size
    plain = Classifier(update.classifier.spec).module
    forward = functools.partial(plain.apply, train=False)
    image = jax.ShapeDtypeStruct((1, size, size, 3), "float32")
    costs = jax.jit(forward).lower(state.variables, image).cost_analysis()
    assert costs is not None
    return float(costs["flops"])
