"""From a compiled step to a speed, and to a whole run's minutes. Every result is an estimate."""

import math
from collections.abc import Callable
from typing import NamedTuple

from rn50 import files
from rn50.cluster.cards import CARDS, Card
from rn50.parallel.cropping import CROP_BYTES_PER_PIXEL
from rn50.training.schedule import Schedule

_BANDWIDTH_FRACTION = 0.6
_ARITHMETIC_FRACTION = 0.5
_LAUNCH_SECONDS = 3e-6
_LINK_FRACTION = 0.7
_HOP_SECONDS = 10e-6
_CARDS_PER_HOST = 8
_HIDING_FRACTION = 0.15  # Of a step. It is where XLA starts the first all-reduce for 4 H100s.
_LAST_BUCKET = 0.05
# Images a second from a core, rounded down from `docs/performance.md`.
_PLAIN_PER_CORE, _ANTIALIASED_PER_CORE, _SQUARES_PER_CORE = 540, 480, 9000
_RESIDENT_PER_CORE = 200_000  # The host only chooses their crops.
VALIDATION_IMAGES_PER_CORE = 200
COMPILE_SECONDS = 90
FORWARD_SPEED_UP = 3  # Of evaluating against training, and of compiling for it.
ASSUMPTIONS = (
    f"Kernels reach {_BANDWIDTH_FRACTION:.0%} of the memory bandwidth or "
    f"{_ARITHMETIC_FRACTION:.0%} of the arithmetic rate, whichever is slower, and cost "
    f"{_LAUNCH_SECONDS * 1e6:g} us to launch.",
    f"A host has {_CARDS_PER_HOST} cards, with a network adapter each. Links reach "
    f"{_LINK_FRACTION:.0%} of their rate, and a hop takes {_HOP_SECONDS * 1e6:g} us.",
    f"The all-reduce runs under the last {_HIDING_FRACTION:.0%} of a step, but for its last "
    "bucket. No card or host is slower than the rest.",
    "What EASGD and GoSGD send now and then is spread over all steps.",
    f"A core gives {_PLAIN_PER_CORE} ImageNet photos a second, {_ANTIALIASED_PER_CORE} "
    f"antialiased, {VALIDATION_IMAGES_PER_CORE} for evaluation, or {_SQUARES_PER_CORE:,} decoded "
    "squares. Each GPU has its own process, and the storage keeps up.",
    f"For {_RESIDENT_PER_CORE:,} resident images a second, a core chooses the crops. Where "
    "those are sharded, the step waits for the crops to be exchanged.",
    "The smallest and the largest size are compiled. Work at any other is linear in its pixels.",
    f"Cropping a square moves {CROP_BYTES_PER_PIXEL} bytes for each of its pixels.",
    f"A size takes {COMPILE_SECONDS} s to compile, with no cache. Evaluating is "
    f"{FORWARD_SPEED_UP} times as fast as training, and so is compiling for it.",
    "The run goes to the end of its schedule. Starting and saving are left out.",
)


class Work(NamedTuple):
    """What one device does in one step."""

    images: float
    microbatches: int
    bytes_moved: int
    flops: float
    in_16_bits: bool
    kernels: int
    all_reduces: int
    gradient_bytes: int
    exchanged_bytes: int = 0  # The crops that it sends to other devices.


def images_per_second(work: Work, card: Card, devices: int) -> float:
    """The estimated speed of that many cards together, each doing `work` in a step."""
    float32_rate = 2e9 * card.cores * card.fpus_per_core * card.clock_ghz
    computing = _LAUNCH_SECONDS * work.kernels + max(
        work.bytes_moved / (_BANDWIDTH_FRACTION * card.bandwidth),
        work.flops / (_ARITHMETIC_FRACTION * (card.flops if work.in_16_bits else float32_rate)),
    )
    link = card.link_bandwidth
    if devices > _CARDS_PER_HOST:
        link = min(link, _CARDS_PER_HOST * card.network_bandwidth)
    sending = 2 * (devices - 1) / devices * work.gradient_bytes / (_LINK_FRACTION * link)
    latency = 2 * math.log2(devices) * _HOP_SECONDS
    hidden = _HIDING_FRACTION * computing if work.microbatches == 1 else 0  # A loop must end first.
    waiting = max(
        _LAST_BUCKET * sending + latency, sending + max(work.all_reduces, 1) * latency - hidden
    )
    network = card.network_bandwidth if devices > _CARDS_PER_HOST else card.link_bandwidth
    exchanging = work.exchanged_bytes / (_LINK_FRACTION * network)
    return devices * work.images / (computing + waiting + exchanging)


def images_per_core(source: str, antialias: bool) -> int:
    """The training images that one of the host's cores supplies in a second, from that source."""
    originals = _ANTIALIASED_PER_CORE if antialias else _PLAIN_PER_CORE
    return {"squares": _SQUARES_PER_CORE, "devices": _RESIDENT_PER_CORE}.get(source, originals)


def rough_h100_speed(size: int) -> float:
    """ResNet-50's images a second on one H100, from its compiled step at 224 px and no other."""
    moved = round(256 * (17e6 + 295e6 * (size / 224) ** 2))  # The weights' part, and the pixels'.
    return images_per_second(Work(256, 1, moved, 0, True, 1100, 0, 0), CARDS["h100"], 1)


class Setting(NamedTuple):
    """What a run's time depends on, besides its schedule and the speed of its step."""

    hosts: int
    cores: int  # Of each host.
    validation_images: int


def estimate_run(
    schedule: Schedule, setting: Setting, gpu_speed: Callable[[int, str | None], float]
) -> files.Json:
    """A run's estimated minutes, in all and for each image size.

    `gpu_speed` gives all devices' images a second, from a size and the source of its images.
    """
    config = schedule.config
    stages = [_stage(schedule, setting, gpu_speed, *stage) for stage in schedule.stages(0, True)]
    evaluations = math.ceil(schedule.total_steps / (schedule.eval_every or schedule.total_steps))
    views = (1 + bool(config.ema.decay)) * (1 + config.data.eval_flip)
    speed = FORWARD_SPEED_UP * gpu_speed(config.data.eval_size, None) / views
    first, later = _evaluation_seconds(schedule, setting, speed)
    parts = {
        "training_minutes": sum(stage["minutes"] for stage in stages),
        "evaluating_minutes": (first + (evaluations - 1) * later) / 60,
        "compiling_minutes": _compiling_seconds(schedule, stages) / 60,
    }
    return {"minutes": sum(parts.values()), **parts, "cores": setting.cores, "stages": stages}


def _stage(
    schedule: Schedule,
    setting: Setting,
    gpu_speed: Callable[[int, str | None], float],
    steps: range,
    size: int,
) -> files.Json:
    data = schedule.config.data
    source = data.source_at(size)
    a_core = images_per_core(source, data.antialias)
    gpu, host = gpu_speed(size, source), setting.hosts * setting.cores * a_core
    return {
        "size": size,
        "source": source,
        "steps": len(steps),
        "gpu_images_per_second": gpu,
        "input_images_per_second": host,
        "input_cores": math.ceil(gpu / a_core),
        "limit": "gpu" if gpu <= host else "input",
        "minutes": len(steps) * schedule.config.batch_size / min(gpu, host) / 60,
    }


def _evaluation_seconds(schedule: Schedule, setting: Setting, speed: float) -> tuple[float, float]:
    """Of the first evaluation, and of a later one, which decodes only what was not kept."""
    data, images = schedule.config.data, setting.validation_images
    decoding = images / (setting.hosts * setting.cores * VALIDATION_IMAGES_PER_CORE)
    kept = setting.hosts * 1e9 * data.eval_cache_gb / (images * 3 * data.eval_size**2)
    kept = 1 if data.resident else kept
    return max(images / speed, decoding), max(images / speed, (1 - kept) * decoding)


def _compiling_seconds(schedule: Schedule, stages: list[files.Json]) -> float:
    """The time for which the devices wait. Later programs compile in turn, while they train."""
    needed_at: dict[int | None, float] = {}  # In seconds of training, by size. None evaluates.
    clock, step, evaluates_at = 0.0, 0, schedule.next_evaluation(0)
    for stage in stages:
        needed_at.setdefault(stage["size"], clock)
        if step + stage["steps"] >= evaluates_at:
            part = (evaluates_at - step) / stage["steps"]
            needed_at.setdefault(None, clock + part * 60 * stage["minutes"])
        clock, step = clock + 60 * stage["minutes"], step + stage["steps"]
    waited = compiled = 0.0
    for size, moment in needed_at.items():
        compiled += COMPILE_SECONDS / (1 if size else FORWARD_SPEED_UP)
        waited = max(waited, compiled - moment * schedule.config.compile_ahead)
    return waited
