"""Trains a model. Running the same command again carries on where it stopped.

python train.py --config=configs/rn50_4gpu.py [--workdir=DIR] [--config.KEY=VALUE ...]
rn50 train --config=demo
"""

import functools
import logging
import os
from collections.abc import Sequence

from rn50 import paths
from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.cluster.supervisor import supervise
from rn50.commands.options import Options
from rn50.errors import InputError

_log = logging.getLogger(__name__)

_AFTER_THE_DEMO = """
What to try next:
  Stop and resume    rn50 train --config=demo --workdir=runs/second   (Ctrl-C, then run it again)
  Other hardware     rn50 train --config=demo --workdir=runs/four --config.devices=4
  See the curves     open {workdir}/report.html in a browser
  Score each class   rn50 eval --weights={workdir} --data={data} --per_class
  Look at your data  rn50 data DIR --picture=batch.png
  Train on it        rn50 train --config=finetune --config.data.path=DIR
In a clone, `source .venv/bin/activate` puts rn50 on your path."""


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__)
    options.add_workdir_flag()
    options.switch("dry_run", "Only checks the config, the data and the free space. Needs no GPU.")
    options.add_launch_flags()
    options.parse(arguments)
    supervise(functools.partial(_train, options), options.launch())


def _train(options: Options, peers: Peers) -> Outcome:
    # Imports are late, and in stages: the supervisor needs none, and bad input is answered sooner.
    from rn50.commands import datasets
    from rn50.commands import job as jobs

    config, dry_run = jobs.begin(options, peers), options.values.dry_run
    weights = None
    if config.init_from:
        from rn50.weights import transfer

        datasets.locate(config.data)  # A wrong path should not wait for a download.
        weights = transfer.adopt(config, options.overridden_keys, options.run_folder(), peers)
    if "data.decoded_max_size" not in options.overridden_keys:
        datasets.keep_to_originals(config, options.run_folder(), peers)
    job = jobs.Job.assemble(config, peers, without_devices=dry_run)

    from rn50.cluster import checks
    from rn50.commands import storage_check, summary
    from rn50.training import run
    from rn50.training.run_folder import RunFolder

    peers.phase("checking the set-up")
    recipe = job.recipe()
    folder = RunFolder(options.run_folder())
    if job.source and job.source.holds(folder.path):
        raise InputError(
            f"The run folder {folder.path} is inside the data, where rn50 never writes. "
            "Use another --workdir."
        )
    notices = []
    if peers.is_leader:
        folder.require_room(config, run.checkpoint_bytes(recipe, job.layout.devices))
        notices = folder.require_same_run(config, job.data)
    of_data = list(storage_check.findings(config, job.squares, job.devices))
    warnings = [] if dry_run else checks.before_training(config, job.devices, peers, of_data)
    peers.barrier("checked")
    summary.show(job, recipe, folder.path, notices, peers)
    for warning in warnings:
        _log.warning(warning)
    first = weights and transfer.first_variables(weights, recipe, job.data["classes"])

    if dry_run:
        peers.phase("reading data")
        for size in {*config.data.early_sizes[:1], config.data.train_size}:
            next(job.batches.training(range(1), size))
        next(job.batches.evaluation())
        for bad in job.batches.bad_images():
            _log.warning(f"Training will skip {bad.name}: {bad.reason}.")
        _log.info("Dry run: the config, the data and the run folder are fine. Nothing was written.")
        return Outcome("finished")
    this_run = run.Run(recipe, job.layout, job.devices, job.batches, job.data, folder, peers)
    outcome = this_run.start(first)
    if outcome.state == "finished" and config.data.path == str(paths.DEMO_DATA):
        _log.info(
            _AFTER_THE_DEMO.format(
                workdir=options.run_folder(), data=os.path.relpath(paths.DEMO_DATA)
            )
        )
    return outcome
