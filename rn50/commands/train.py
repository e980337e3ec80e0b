"""`rn50 train`: checks a resolved run, takes its folder, starts JAX and hands over to `Trainer`."""

import contextlib
import logging
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from rn50 import files, paths
from rn50.buckets.paths import is_in_bucket
from rn50.cli.options import Options
from rn50.cluster import host
from rn50.config import Config, advice
from rn50.data import locating
from rn50.data.resident import batches_for
from rn50.diagnostics import storage_check
from rn50.errors import InputError, RunError
from rn50.finetuning import probe, results
from rn50.models.spec import HEAD, Tree
from rn50.parallel.layout import Layout
from rn50.reporting import console, history
from rn50.reporting.reporter import reporting
from rn50.resolve import Resolved
from rn50.run_folder.folder import RunFolder, Start
from rn50.run_folder.metrics import describe_test
from rn50.run_folder.own_code import OwnCode
from rn50.run_folder.saved import SavedRun
from rn50.startup import checks, connection, environment
from rn50.store import with_retries
from rn50.supervision import job
from rn50.text import count_of
from rn50.trainer import Trainer, update_for
from rn50.training import preparation
from rn50.training.schedule import REFERENCE_BATCH_SIZE, Schedule
from rn50.training.step import TrainStep
from rn50.weights import trained

_log = logging.getLogger(__name__)
_UNRENDERABLE = ImportError, LookupError, TypeError, ValueError
_AFTER_THE_DEMO = """
What to try next:
  Stop and resume    rn50 train --config=demo --workdir=runs/second   (Ctrl-C, then run it again)
  Other hardware     rn50 train --config=demo --workdir=runs/four --config.devices=4
  See the curves     open {workdir}/report.html in a browser
  Accuracy by class  rn50 eval --weights={workdir} --data={data} --per_class
  Look at your data  rn50 data DIR --picture=batch.png
  Train on it        rn50 train --config=probe --config.data.path=DIR
In a clone, `source .venv/bin/activate` puts rn50 on your path."""


def run(options: Options, run: Resolved, code: OwnCode) -> str | None:
    """Trains, or makes a dry run. Returns the state in which the run ends."""
    job.phase("checking the set-up")
    with environment.jax_on_the_side():
        update = update_for(run)
        preparation.check_shapes(update)
    folder, is_dry = RunFolder(options.run_folder()), options.values.dry_run
    with folder.naming_errors(InputError):
        _check_and_summarise(run, update, folder, code, with_host=not is_dry)
    variables, shapes = None, update.state_shapes.variables
    if weights := run.init_from:
        weights = trained.backbone(weights) if run.config.probe else weights
        variables = trained.first_variables(weights, run.spec, shapes, run.dataset.manifest)
    if is_dry:
        _read_first_batches(run)
        _log.info("Dry run: the config, the data and the run folder are fine. Nothing was written.")
        return None
    with folder:
        state = _train(run, update, variables, folder, code)
    if state == "finished":
        _suggest_next_steps(options, run.config)
    return state


def _train(
    run: Resolved, update: TrainStep, variables: Tree, folder: RunFolder, code: OwnCode
) -> str:
    schedule = update.schedule
    with folder.naming_errors(InputError):
        if job.is_leader() and with_retries(folder.path.exists):
            folder.take()  # Now, since a job that has the folder also has the GPUs.
    _, all_reduce = connection.connect(run.devices, run.config.network, update.parameter_count)
    if all_reduce and all_reduce.warning:
        console.warn_once(all_reduce.warning)

    with folder.naming_errors(InputError):
        shapes = update.rule.stored_shapes(update.state_shapes, run.devices.total)
        start = folder.restore(run.config, run.record["data"], shapes)
        if start.step > schedule.total_steps:
            raise InputError(
                f"{folder.path} is at step {start.step}, past this run's {schedule.total_steps} "
                "steps. Raise steps or epochs, or use another --workdir."
            )
        evaluations = start.evaluations
        is_over = schedule.total_steps in evaluations.by_step or evaluations.early_end_at(
            start.step
        )
        if is_over and start.was_finished:
            _log.info(f"This run has already finished, at step {start.step}. Nothing was changed.")
            return "finished"
        _begin(run, schedule, folder, start, code)

    try:
        with (
            folder.naming_errors(RunError),
            _explaining_full_devices(run.layout),
            reporting(
                folder, start, schedule, run.devices.total, len(run.spec.classes)
            ) as reporter,
        ):
            end, logits = 1, None
            if start.step or not run.config.probe:
                trainer = Trainer(run, update, folder, reporter, evaluations)
                state = trainer.first_state(start.state, variables)
                start = start._replace(state=None)  # The host need not keep its copy.
                end = trainer.train(state, start.step)
            elif job.is_leader():
                with job.alone():
                    record, logits = probe.train(run, update, variables, folder, reporter)
                evaluations.add(record)
            job.step, final = end, files.Json()
            is_paused = end < schedule.total_steps and not evaluations.early_end_at(end)
            if run.config.init_from and not is_paused:
                if job.is_leader():
                    with job.alone(), reporter.times.spent("evaluating"):
                        final = results.record(run, folder, logits)
                job.barrier("scored")
            folder.require_own()
            reporter.end_as("paused" if is_paused else "finished")
    except RunError as error:
        _write_report(folder, error.state, str(error))
        raise
    if is_paused:
        _write_report(folder, "paused")
        _log.info(f"Paused at step {end}. Raise or drop stop_at_step to resume.")
        return "paused"
    _write_report(folder, "finished")
    ending = "Fitted the probe" if run.config.probe else f"Finished {end} steps"
    ending = ", ".join(filter(None, [ending, evaluations.early_end_at(end)]))
    _log.info(f"{ending}. {evaluations.summary()}".strip())
    if test := final.get("test"):
        comment = "" if test["corrected"] else " Quote this score, since nothing was chosen on it."
        _log.info(describe_test(test) + comment)
    return "finished"


def _begin(
    run: Resolved, schedule: Schedule, folder: RunFolder, start: Start, code: OwnCode
) -> None:
    """Makes the run's first changes to the folder, once every host is known to see it."""
    job.step = start.step
    job.phase("restoring")
    losses = job.group.settle_losses(start.step)
    job.remember()
    folder.share()
    if job.is_leader():
        if start.step:
            _explain_new_schedule(SavedRun.read(folder.named), schedule, start.step)
        software = {"Precision": run.devices.precision, **host.environment()}
        facts: files.Json = {"hardware": run.devices.describe(), "environment": software}
        facts |= {"lost": losses} if losses else {}
        folder.record_start(start, run.record, run.dataset.kept, facts | code.keep(folder.held))
    for loss in losses:
        _log.info(loss["summary"])
    if start.step:
        _log.info(f"Resuming from step {start.step}.")


def _check_and_summarise(
    run: Resolved, update: TrainStep, folder: RunFolder, code: OwnCode, with_host: bool
) -> None:
    config, own, of_host = run.config, list[str | None](), []
    if job.is_leader():
        shapes = update.rule.stored_shapes(update.state_shapes, run.devices.total)
        with_retries(folder.require_room, config, shapes)
        own = [run.layout.padding_warning()]
        own += [f"Resuming although {'; '.join(run.allowed_changes)}."] * bool(run.allowed_changes)
        own += [code.edit_warning(SavedRun.read(folder.named))]
        own += advice.warnings(config, has_head=HEAD in update.state_shapes.params)
    if with_host:
        of_data = storage_check.findings(config, run.dataset.squares, run.devices)
        of_host = checks.before_training(config, run.devices, of_data)
    job.barrier("checked")
    console.show_table(_summary(run, update) | {"Run folder": str(folder.path)})
    for note in filter(None, [*run.record["data"]["notes"], update.schedule.notice]):
        _log.info(note)
    for warning in filter(None, [*own, *of_host]):
        _log.warning(warning)


def _summary(run: Resolved, update: TrainStep) -> dict[str, str]:
    config, layout, data, schedule = run.config, run.layout, run.record["data"], update.schedule
    model = type(update.classifier.module).__name__ if config.model.module else config.model.name
    accumulated = f" in {layout.microbatches} microbatches" if layout.microbatches > 1 else ""
    padding = f"{layout.padding:.0%}" if layout.padding else "no"
    sizes = ", ".join(str(size) for _, size in schedule.stages(0, whole=True))
    squares = f", up to {config.data.decoded_max_size} from decoded squares"
    summary = {
        "Devices": f"{run.devices.describe()}, precision {run.devices.precision}",
        "Batch": f"{config.batch_size:,} global, {layout.device_batch_size:,} per device"
        f"{accumulated}, in groups of {config.group_size}, {padding} padding",
        "Model": f"{model}, {update.parameter_count:,} parameters, {sizes} px"
        f"{squares if run.dataset.squares else ''}",
        "Data": f"{config.data.path} ({data['format']}): {data['train']:,} training and "
        f"{data['validation']:,} validation images, {count_of(len(data['classes']), 'class')}",
        "Schedule": f"{count_of(schedule.total_steps, 'step')} "
        f"({schedule.total_steps / schedule.steps_per_epoch:.3g} epochs), peak learning rate "
        f"{_peak(update)} after {count_of(schedule.warmup_steps, 'step')}",
    }
    if config.probe:
        del summary["Batch"]
        summary["Model"] = summary["Model"].replace(f"{sizes} px", f"{config.data.eval_size} px")
        summary["Schedule"] = "Each image is embedded once, and then the head is fitted."
    return summary


def _peak(update: TrainStep) -> str:
    """The peak learning rate, with how it was scaled and any other that the head has."""
    optimizer, peak, notes = update.config.optimizer, update.schedule.peak_learning_rate, []
    factor, head_factor = update.config.rate_factors
    if peak != optimizer.learning_rate and optimizer.absolute_learning_rate is None:
        batch = update.config.batch_size
        scaled = f"{optimizer.learning_rate:.4g} x {batch}/{REFERENCE_BATCH_SIZE}"
        notes.append(scaled + f" x {factor:g}" * (factor != 1))
    if head_factor != 1 and HEAD in update.state_shapes.params:
        notes.append(f"the head's {peak * head_factor:.4g}")
    return f"{peak:.4g}" + f" ({'; '.join(notes)})" * bool(notes)


def _read_first_batches(run: Resolved) -> None:
    job.phase("reading data")
    data, batches = run.config.data, batches_for(run.config, run.dataset, run.layout, run.devices)
    # Resident images were sampled as they were opened.
    for size in filter(batches.streams_at, {*data.early_sizes[:1], data.train_size}):
        next(batches.training(range(1), size))
    next(batches.evaluation())
    for bad in batches.bad_images():
        _log.warning(f"Training will skip {bad.name}: {bad.reason}.")


def _explain_new_schedule(saved: SavedRun, schedule: Schedule, step: int) -> None:
    """Warns if `schedule` goes on from that step otherwise than the saved run's would."""
    if not (schedule.config.allow_changes and saved.settings) or step >= schedule.total_steps:
        return
    with contextlib.suppress(InputError, LookupError, TypeError):  # It may be unchecked.
        before = Schedule.from_config(saved.config, saved.data["train"])
        last, would_be = before.learning_rate(np.array([step - 1, step])).tolist()
        now, final = schedule.learning_rate(np.array([step, schedule.total_steps - 1])).tolist()
        if (would_be, before.total_steps) != (now, schedule.total_steps):
            times, folder = f", {now / last:,.3g} times that" if last else "", saved.store.path
            _log.warning(
                f"The learning rate was {last:.3g} at step {step}. It goes on at {now:.3g}{times}, "
                f"and ends at {final:.3g} at step {schedule.total_steps}. For a schedule of its "
                f"own, use another --workdir with --config.init_from={folder.resolve()}:latest."
            )


def _write_report(folder: RunFolder, state: str, cause: str | None = None) -> None:
    """The supervisor writes the status later. A page that cannot be made is no loss."""
    if job.is_leader():
        with contextlib.suppress(OSError, RunError, *_UNRENDERABLE):
            folder.require_own()
            from rn50.reporting import page  # noqa: PLC0415 - A stock container has no Matplotlib.

            if page.is_edited(folder.held.read(files.REPORT)):
                _log.info(f"{files.REPORT} has been edited, so it is left as it is.")
                return
            status = {"state": state, "step": job.step, "cause": cause}
            folder.held.flush()
            own = history.read_history(folder.held.shown)._replace(status=status)
            folder.held.write(files.REPORT, page.render([own]))


def _suggest_next_steps(options: Options, config: Config) -> None:
    workdir = options.run_folder()
    if config.data.path == str(paths.DEMO_DATA):
        _log.info(_AFTER_THE_DEMO.format(workdir=workdir, data=os.path.relpath(paths.DEMO_DATA)))
    elif config.init_from and (source := locating.locate(config.data)):
        own = f" --config={shlex.quote(options.values.config)}" * bool(config.model.module)
        near = Path() if is_in_bucket(workdir) else workdir
        weights, page = (shlex.quote(str(path)) for path in (workdir, near / files.MISTAKES))
        command = f"rn50 eval --weights={weights}{own} {source.flags()} --report={page}"
        _log.info(f"To see its mistakes:\n  {command}")


@contextlib.contextmanager
def _explaining_full_devices(layout: Layout) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        groups, size = layout.groups_per_microbatch, layout.group_size
        remedy = (
            f"Pass --config.device_batch_limit={groups // 2 * size}: the updates stay the same."
            if groups > 1
            else "That is one group: lower group_size or data.train_size."
        )
        raise InputError(
            f"A device ran out of memory with {groups * size} images at once. {remedy}"
        ) from error
