"""One start of a run: takes the run folder, restores or begins, and hands over to the loop."""

import contextlib
import logging
import math
from collections.abc import Iterator

import jax

from rn50 import files, settings
from rn50.cluster import startup
from rn50.cluster.devices import Devices
from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.errors import InputError, RunError
from rn50.reporting import metrics
from rn50.reporting.console import Bar
from rn50.reporting.reporter import Reporter
from rn50.training.checkpoints import Restored
from rn50.training.layout import Layout
from rn50.training.loop import Batches, Trainer
from rn50.training.profiling import ProfileWindow
from rn50.training.recipe import Recipe
from rn50.training.replicas import Replicas
from rn50.training.run_folder import RunFolder
from rn50.training.saver import Saver

_log = logging.getLogger(__name__)


def run(
    recipe: Recipe,
    layout: Layout,
    devices: Devices,
    batches: Batches,
    data: files.Json,
    folder: RunFolder,
    peers: Peers,
) -> Outcome:
    """`data` describes the dataset, for the run's records."""
    config, schedule = recipe.config, recipe.schedule
    if peers.is_leader and folder.path.exists():  # A job that has it also has the GPUs.
        with _naming_folder_errors(InputError):
            folder.lock()
    local_devices, trial = startup.connect(devices, config.network, recipe.parameter_count, peers)
    if trial and trial.warning and peers.is_leader:
        _log.warning(trial.warning)

    peers.phase("restoring")
    restored, top1_by_step, finished = Restored(0, None, {}), {}, False
    if peers.is_leader:
        with _naming_folder_errors(InputError):
            folder.lock()
            restored = folder.checkpoints.restore_latest(recipe.state_shapes)
            rows = metrics.read_rows(folder.path)
        top1_by_step = metrics.top1_by_step([row for row in rows if row["step"] <= restored.step])
        finished = folder.state() == "finished" and schedule.total_steps in top1_by_step
        if rows and not restored.step:
            _log.warning(
                f"{folder.path} has metrics but no checkpoint. Starting again from step 0."
            )
    start, finished, scores = peers.from_leader(
        "restored", (restored.step, finished, list(top1_by_step.items()))
    )
    if finished:
        _log.info(f"This run has already finished, at step {start}. Nothing was changed.")
        return Outcome("finished")
    if start > schedule.total_steps:
        raise InputError(
            f"{folder.path} is at step {start}, past this run's {schedule.total_steps} steps. "
            "Raise steps or epochs, or use another --workdir."
        )

    with _naming_folder_errors(InputError):
        writer = _take_over(folder, recipe, data, restored, devices.describe(peers.count), peers)
    peers.step = start
    peers.keep_journal(folder.path)
    if start:
        _log.info(f"Resuming from step {start}.")

    with _naming_folder_errors(RunError), _explaining_full_devices(layout), Bar.shown() as bar:
        peers.phase("preparing the weights", compiling=True)
        state = (restored.state or recipe.initial_state()) if peers.is_leader else None
        peers.barrier("weights ready")
        replicas = Replicas(recipe.state_shapes, local_devices)
        packed = replicas.put(state)
        del state, restored

        about = {"config": settings.to_dict(config), "classes": data["classes"]}
        reporter = Reporter(
            writer,
            bar,
            total_steps=schedule.total_steps,
            steps_per_epoch=schedule.steps_per_epoch,
            batch_size=config.batch_size,
            devices=layout.devices,
        )
        profile = ProfileWindow(config.profile, folder.path / "tensorboard", schedule.last_step)
        with Saver(folder.checkpoints, recipe, replicas, peers, about, dict(scores)) as saver:
            Trainer(recipe, replicas, batches, saver, reporter, profile, peers).run(packed, start)

    end = max(start, schedule.last_step)
    if end < schedule.total_steps:
        _log.info(f"Paused at step {end}. Raise or drop stop_at_step to carry on.")
        return Outcome("paused")
    best, top1 = max(saver.top1_by_step.items(), key=lambda item: item[1])
    _log.info(f"Finished {end} steps. The best top-1 was {top1:.2%}, at step {best}.")
    return Outcome("finished")


def checkpoint_bytes(recipe: Recipe) -> int:
    leaves = jax.tree.leaves(recipe.state_shapes)
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def _take_over(
    folder: RunFolder,
    recipe: Recipe,
    data: files.Json,
    restored: Restored,
    hardware: str,
    peers: Peers,
) -> metrics.MetricsWriter | None:
    """Makes the run's first changes to the folder, once every host is known to see it."""
    mark = peers.from_leader("mark", folder.sign(peers.launch.host) if peers.is_leader else None)
    if not peers.is_leader:
        folder.require_shared(mark)
    peers.barrier("folder shared")
    if not peers.is_leader:
        return None
    folder.record_start(recipe.config, data, restored.step, hardware)
    folder.checkpoints.tidy(restored)
    return metrics.MetricsWriter(folder.path, restored.step)


@contextlib.contextmanager
def _naming_folder_errors(kind: type[RunError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise kind(
            f"Cannot use {error.filename or 'the run folder'}: {error.strerror}. "
            "Make room or mend the storage, then run the same command."
        ) from error


@contextlib.contextmanager
def _explaining_full_devices(layout: Layout) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        groups, size = layout.groups_per_pass, layout.group_size
        remedy = (
            f"Pass --config.device_batch_limit={groups // 2 * size}: the updates stay the same."
            if groups > 1
            else "That is one group: lower group_size or data.train_size."
        )
        raise InputError(
            f"A device ran out of memory with {groups * size} images at once. {remedy}"
        ) from error
