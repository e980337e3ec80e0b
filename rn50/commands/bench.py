"""`rn50 bench`: times a config's input, step and all-reduce on this hardware, or tunes it."""

import json
import logging
import math
import statistics
from collections.abc import Callable

from rn50 import files
from rn50.cli.options import Options
from rn50.config import tuning
from rn50.data.resident import batches_for
from rn50.diagnostics import tuner
from rn50.diagnostics.stopwatch import Stopwatch
from rn50.errors import InputError, RunError
from rn50.reporting import console
from rn50.resolve import Resolved
from rn50.startup import connection, environment
from rn50.supervision import job
from rn50.trainer import update_for
from rn50.training.step import TrainStep

_log = logging.getLogger(__name__)
_REMEDIES = {
    "input": "Give the job more cores, or faster storage.",
    "all-reduce": "Check the links with rn50 doctor, or raise batch_size.",
    "step": "The devices are the limit, as they should be.",
}
_HELD_UP = 1.2  # Well beyond the noise of a timing.


def run(options: Options, run: Resolved) -> None:
    """Measures or tunes, and prints the result."""
    (_tune if options.values.tune else _measure)(options, run)


def measure(run: Resolved, seconds: float, per_device: bool, tolerance: int) -> files.Json:
    """The report of `rn50 bench --json`, from measurements of about that many `seconds` each.

    `per_device` adds each device's own speed, and the scaling from one device to all. An outlier
    is `tolerance` percent under the median.
    """
    update, stopwatch, warning = _start(run, seconds)
    layout = run.layout
    alone = connection.all_reduce(update.parameter_count, repeats=5)
    if alone.problem:
        raise RunError(f"The all-reduce {alone.problem}. Take this host out of use.")
    times = {
        "input": _slowest(stopwatch.input_alone()),
        "step": _slowest(stopwatch.step_alone()),
        "all-reduce": _slowest(alone.seconds) * update.rule.traffic(layout.devices),
        "together": _slowest(stopwatch.together()),
    }
    if layout.devices == 1:
        times["all-reduce"] = 0.0
    result: files.Json = {
        "hardware": run.devices.describe(),
        "batch_size": layout.batch_size,
        "seconds_per_step": times,
        "images_per_second": {k: layout.batch_size / v if v else None for k, v in times.items()},
        "bottleneck": bottleneck(times),
        "warning": warning,
    }
    if per_device:
        each = layout.batch_size / layout.devices
        own = [each / taken for taken in stopwatch.each_device()]
        result["devices"] = device_rows(job.gather("speeds", (job.launch.host, own)), tolerance)
        single = statistics.median(row["images_per_second"] for row in result["devices"])
        counts = [n for n in (2, 4, 8, 16) if n <= layout.local_devices and n < layout.devices]
        by_count = {layout.devices: times["step"]} | {1: each / single}
        by_count |= {n: _slowest(stopwatch.on_first(n)) for n in counts}
        result["scaling"] = [
            {"devices": n, "images_per_second": n * each / t, "efficiency": each / t / single}
            for n, t in sorted(by_count.items())
        ]
    return result


def tune(run: Resolved, seconds: float, show: Callable[[tuner.Trial], None]) -> files.Json:
    """The report of `rn50 bench --tune --json`. `show` is given each trial as it ends."""
    if run.config.model.module:
        raise InputError("model.tuning has no effect on model.module. Leave out --tune.")
    _, stopwatch, _ = _start(run, seconds)
    usual, best, rows = tuning.choose("auto", run.devices.platform), tuning.PLAIN, []
    _log.info(f"Timing {len(usual.names) + 2} forms of the step. Each has to be compiled.")
    for trial in tuner.search(
        usual,
        lambda chosen: stopwatch.with_update(update_for(run, chosen)),
        run.devices.precision,
    ):
        show(trial)
        best = trial.tuning if trial.is_kept else best
        errors = {"loss_error": trial.loss_error, "gradient_error": trial.gradient_error}
        rows.append(
            {
                "tuning": str(trial.tuning),
                "images_per_second": run.config.batch_size / trial.seconds,
            }
            | {key: error if math.isfinite(error) else None for key, error in errors.items()}
            | {"right": trial.is_right, "kept": trial.is_kept}
        )
    flag = f"--config.model.tuning={'auto' if best == usual else best}"
    return {"hardware": run.devices.describe(), "trials": rows, "flag": flag}


def bottleneck(seconds: dict[str, float]) -> str:
    """Which of the input, the all-reduce and the step limits a run, from their seconds.

    The step includes its all-reduce, which is to blame if it alone takes half as long. An input
    that is quick alone can still slow the step, by its copies or by taking its cores.
    """
    if seconds["input"] > seconds["step"] or seconds["together"] > _HELD_UP * seconds["step"]:
        return "input"
    return "all-reduce" if seconds["all-reduce"] > seconds["step"] / 2 else "step"


def device_rows(speeds: list[tuple[str, list[float]]], tolerance: int) -> list[files.Json]:
    """A row for each device, from each process's host and speeds."""
    usual = statistics.median_high(speed for _, own in speeds for speed in own)
    return [
        {"host": host, "process": process, "device": device, "images_per_second": speed}
        | {"outlier": speed < (1 - tolerance / 100) * usual}
        for process, (host, own) in enumerate(speeds)
        for device, speed in enumerate(own)
    ]


def _measure(options: Options, run: Resolved) -> None:

    values = options.values
    result = measure(run, values.seconds, values.accept, values.tolerance)
    if job.is_leader():
        print(json.dumps(result) if values.json else _describe(result))
    job.barrier("reported")  # Another process's error would end the leader before it has printed.
    if slow := [_name(row) for row in result.get("devices", ()) if row["outlier"]]:
        raise RunError(
            f"More than {values.tolerance}% slower than the median: {', '.join(slow)}. "
            "Run rn50 doctor there before accepting it."
        )
    if values.accept and result["warning"]:
        raise RunError("The all-reduce works only with a fallback. Fix that before accepting.")


def _tune(options: Options, run: Resolved) -> None:

    def show(trial: tuner.Trial) -> None:
        if trial.change == "plain":  # The first.
            _log.info(
                f"  {'':<26}{'images/s':>10}{'of the best':>13}{'loss error':>12}{'gradient':>10}"
            )
        verdict = "the best so far" if trial.is_kept else "" if trial.is_right else "WRONG"
        figures = f"{run.config.batch_size / trial.seconds:>10,.1f}{trial.speed_ratio:>12.2f}x"
        figures += f"{trial.loss_error:>12.1e}{trial.gradient_error:>10.1e}"
        _log.info(f"  {trial.change:<26}{figures}  {verdict}".rstrip())

    values = options.values
    result = tune(run, values.seconds, show)
    if job.is_leader():
        print(json.dumps(result) if values.json else f"The fastest here is:\n{result['flag']}")


def _name(row: files.Json) -> str:
    return f"{row['host']}, process {row['process']}, device {row['device']}"


def _describe(result: files.Json) -> str:
    lines = [f"\nFor a global batch of {result['batch_size']:,}"]
    for part, seconds in result["seconds_per_step"].items():
        if speed := result["images_per_second"][part]:
            title = "all together" if part == "together" else f"{part} alone"
            lines.append(f"  {title:<17} {seconds * 1e3:>9,.1f} ms {speed:>12,.0f} images/s")
    lines.append(f"The bottleneck is the {result['bottleneck']}. {_REMEDIES[result['bottleneck']]}")
    if "scaling" in result:
        lines.append("\nScaling, at the same batch for each device")
        for row in result["scaling"]:
            speed, efficiency = row["images_per_second"], row["efficiency"]
            lines.append(f"  {row['devices']:>5} {speed:>12,.0f} images/s {efficiency:>6.0%}")
        lines.append("\nEach device on its own")
        for row in result["devices"]:
            mark = "  outlier" if row["outlier"] else ""
            lines.append(f"  {_name(row)} {row['images_per_second']:>12,.0f} images/s{mark}")
    return "\n".join(lines)


def _slowest(seconds: float) -> float:
    return max(job.gather("seconds", seconds))


def _start(run: Resolved, seconds: float) -> tuple[TrainStep, Stopwatch, str | None]:
    """Starts the devices. The last result is the warning, if the all-reduce needed a fallback."""
    with environment.jax_on_the_side():
        update = update_for(run)
        size = update.parameter_count
    _log.info(f"Measuring {run.config.model.title} on {run.devices.describe()}.")
    _, all_reduce = connection.connect(run.devices, run.config.network, size)
    if warning := all_reduce.warning if all_reduce else None:
        console.warn_once(warning)
    batches = batches_for(run.config, run.dataset, run.layout, run.devices)
    batches.load([run.config.data.train_size], run.devices.on_host)
    return update, Stopwatch(update, batches, seconds), warning
