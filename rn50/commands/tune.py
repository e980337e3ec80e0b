"""The work of `rn50 bench --tune`, and how it is shown."""

import json
import logging
import math

from rn50 import files
from rn50.cluster.peers import Peers
from rn50.commands.job import Job
from rn50.errors import InputError
from rn50.models import tuning
from rn50.training import tuner
from rn50.training.measuring import Stopwatch

_log = logging.getLogger(__name__)


def run(job: Job, stopwatch: Stopwatch, peers: Peers, as_json: bool) -> None:
    """Shows each trial as it ends, and last the flag that makes this hardware fastest."""
    if job.config.model.module:
        raise InputError("model.tuning has no effect on model.module. Leave out --tune.")
    usual, rows = tuning.choose("auto", job.devices.platform), list[files.Json]()
    _log.info(f"Timing {len(usual.names) + 2} forms of the step. Each has to be compiled.")
    _log.info(f"  {'':<26}{'images/s':>10}{'of the best':>13}{'loss error':>12}{'gradient':>10}")
    best = tuning.PLAIN
    for trial in tuner.search(
        usual,
        lambda chosen: stopwatch.with_recipe(job.recipe(chosen)),
        job.devices.precision,
        peers,
    ):
        best, speed = trial.tuning if trial.is_kept else best, job.config.batch_size / trial.seconds
        verdict = "the best so far" if trial.is_kept else "" if trial.is_right else "WRONG"
        figures = f"{speed:>10,.1f}{trial.speed_ratio:>12.2f}x{trial.loss_error:>12.1e}"
        figures += f"{trial.gradient_error:>10.1e}"
        _log.info(f"  {trial.change:<26}{figures}  {verdict}".rstrip())
        errors = {"loss_error": trial.loss_error, "gradient_error": trial.gradient_error}
        rows.append(
            {"tuning": str(trial.tuning), "images_per_second": speed}
            | {key: error if math.isfinite(error) else None for key, error in errors.items()}
            | {"right": trial.is_right, "kept": trial.is_kept}
        )
    flag = f"--config.model.tuning={'auto' if best == usual else best}"
    if peers.is_leader and as_json:
        hardware = job.devices.describe(peers.count)
        print(json.dumps({"hardware": hardware, "trials": rows, "flag": flag}))
    elif peers.is_leader:
        print(f"The fastest here is:\n{flag}")
