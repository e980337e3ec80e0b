"""Measures the input, the step and the all-reduce here, and names the bottleneck.

rn50 bench --config=rn50_4gpu [--config.data.path=synthetic] [--json]
rn50 bench --config=mosaic --config.data.path=synthetic --tune
srun --ntasks-per-node=1 rn50 bench --config=rn50_8gpu --config.data.path=synthetic --accept
"""

import functools
import json
import logging
import statistics
from collections.abc import Sequence

from rn50 import files
from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.cluster.supervisor import supervise
from rn50.commands.options import Options
from rn50.errors import InputError, RunError

_log = logging.getLogger(__name__)

_HELD_UP = 1.2  # Well beyond the noise of a timing.
_REMEDIES = {
    "input": "Give the job more cores, or faster storage.",
    "all-reduce": "Check the links with rn50 doctor, or raise batch_size.",
    "step": "The devices are the limit, as they should be.",
}


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__)
    options.number("seconds", "About how long each measurement runs. By default, 5.", 5, least=1)
    options.switch(
        "accept", "Also scales from 1 device, and times each. Exits 1 on an outlier or a bad link."
    )
    options.number("tolerance", "An outlier is this many percent under the median (10).", 10)
    options.switch("tune", "Times the speed-ups instead, and prints the best model.tuning.")
    options.switch("json", "Prints the results as JSON, and nothing else.")
    options.add_launch_flags()
    values = options.parse(arguments)
    if values.tune and values.accept:
        raise InputError("--tune cannot go with --accept. Run one, and then the other.")
    supervise(functools.partial(_bench, options), options.launch())


def _bench(options: Options, peers: Peers) -> Outcome:
    from rn50.commands import job as jobs  # The supervisor needs none of these.

    values = options.values
    job = jobs.Job.assemble(jobs.begin(options, peers, values.json), peers)

    from rn50.cluster import probe, startup
    from rn50.commands import tune
    from rn50.training.measuring import Stopwatch

    if values.tune:  # The step is the same, but its gradient is then calm enough to be compared.
        job.config.model.zero_init_residual = True
    recipe, layout = job.recipe(), job.layout
    _log.info(f"Measuring {job.config.model.name} on {job.devices.describe(peers.count)}.")
    devices, trial = startup.connect(job.devices, job.config.network, recipe.parameter_count, peers)
    warning = trial.warning if trial else None
    if warning and peers.is_leader:
        _log.warning(warning)
    stopwatch = Stopwatch(recipe, job.batches, devices, peers, values.seconds)
    if values.tune:
        tune.run(job, stopwatch, peers, values.json)
        peers.barrier("reported")
        return Outcome("finished")

    def slowest(seconds: float) -> float:
        return max(peers.gather("seconds", seconds))

    alone = probe.all_reduce(recipe.parameter_count, repeats=5)
    if alone.problem:
        raise RunError(f"The all-reduce {alone.problem}. Take this host out of use.")
    seconds = {
        "input": slowest(stopwatch.input_alone()),
        "step": slowest(stopwatch.step_alone()),
        "all-reduce": slowest(alone.seconds) * recipe.rule.traffic(layout.devices),
        "together": slowest(stopwatch.together()),
    }
    if layout.devices == 1:
        seconds["all-reduce"] = 0.0
    result: files.Json = {
        "hardware": job.devices.describe(peers.count),
        "batch_size": layout.batch_size,
        "seconds_per_step": seconds,
        "images_per_second": {k: layout.batch_size / v if v else None for k, v in seconds.items()},
        "bottleneck": bottleneck(seconds),
        "warning": warning,
    }
    if values.accept:
        each = layout.batch_size / layout.devices
        own = [each / taken for taken in stopwatch.each_device()]
        result["devices"] = judge(
            peers.gather("speeds", (peers.launch.host, own)), values.tolerance
        )
        single = statistics.median(row["images_per_second"] for row in result["devices"])
        counts = [n for n in (2, 4, 8, 16) if n <= len(devices) and n < layout.devices]
        times = {1: each / single} | {n: slowest(stopwatch.on_first(n)) for n in counts}
        result["scaling"] = [
            {"devices": n, "images_per_second": n * each / t, "efficiency": each / t / single}
            for n, t in ({layout.devices: seconds["step"]} | times).items()
        ]
        result["scaling"].sort(key=lambda row: row["devices"])

    if peers.is_leader:
        print(json.dumps(result) if values.json else _describe(result))
    peers.barrier("reported")
    if slow := [_name(row) for row in result.get("devices", ()) if row["outlier"]]:
        raise RunError(
            f"More than {values.tolerance}% slower than the median: {', '.join(slow)}. "
            "Run rn50 doctor there before accepting it."
        )
    if values.accept and warning:
        raise RunError("The all-reduce works only with a fallback. Mend that before accepting.")
    return Outcome("finished")


def bottleneck(seconds: dict[str, float]) -> str:
    """The step includes its all-reduce, which is to blame if it alone takes half as long.

    An input that is quick alone can still slow the step, by its copies or by taking its cores.
    """
    if seconds["input"] > seconds["step"] or seconds["together"] > _HELD_UP * seconds["step"]:
        return "input"
    return "all-reduce" if seconds["all-reduce"] > seconds["step"] / 2 else "step"


def judge(speeds: list[tuple[str, list[float]]], tolerance: int) -> list[files.Json]:
    """A row for each device, from each process's host and speeds."""
    usual = statistics.median_high(speed for _, own in speeds for speed in own)
    return [
        {"host": host, "process": process, "device": device, "images_per_second": speed}
        | {"outlier": speed < (1 - tolerance / 100) * usual}
        for process, (host, own) in enumerate(speeds)
        for device, speed in enumerate(own)
    ]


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
