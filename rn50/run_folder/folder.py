"""The run folder of a job that trains: taking it, restoring from it, and recording each start."""

import contextlib
import datetime
import logging
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from rn50 import files, store
from rn50.buckets.paths import is_in_bucket
from rn50.buckets.stores import store_at
from rn50.cluster import host
from rn50.config import Config, settings
from rn50.errors import InputError, RunError
from rn50.parallel.state import TrainState
from rn50.run_folder.checkpoints import Checkpoints, Restored
from rn50.run_folder.manifest import RunManifest
from rn50.run_folder.metrics import Evaluations
from rn50.run_folder.ownership import Lease
from rn50.run_folder.saved import SavedRun
from rn50.supervision import job
from rn50.version import VERSION

_log = logging.getLogger(__name__)


class Start(NamedTuple):
    """Where a job takes a run up."""

    step: int
    evaluations: Evaluations
    was_finished: bool  # Whether the last job said so.
    state: TrainState | None  # Only the leader has it, and only if there is a checkpoint.
    damaged: dict[int, str]  # The newer checkpoints that were passed over, and why.


class RunFolder(Lease):
    """The folder that `--workdir` names. Only the leader writes in it."""

    def __init__(self, path: Path) -> None:
        super().__init__(store_at(path))
        self.path = self.named.path

    @property
    def checkpoints(self) -> Checkpoints:
        """Its checkpoints."""
        return Checkpoints(self.held)

    def require_room(self, config: Config, shapes: TrainState) -> None:
        """Raises `InputError` unless it can be written, with room for such checkpoints."""
        if is_in_bucket(self.path):
            self.named.names()  # It has room, and only a write could show more than this does.
            return
        existing = next(p for p in (self.path, *self.path.parents) if p.is_symlink() or p.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(
                f"Cannot write the run folder {self.path}: {existing} is "
                f"{'read-only' if existing.is_dir() else 'not a folder'}. Use another --workdir."
            )
        each = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        # The latest few, the best, and the one being written.
        missing = max(1, config.checkpoint.keep + 2 - len(self.checkpoints.steps()))
        needed, free = missing * each, shutil.disk_usage(existing).free
        if free < needed and SavedRun.read(self.held).status().get("state") != "finished":
            raise InputError(
                f"Checkpoints need {needed / 1e6:,.1f} MB, and {existing} has {free / 1e6:,.1f} MB "
                "free. Make room, lower checkpoint.keep, or use another --workdir."
            )

    def restore(self, config: Config, data: files.Json, shapes: TrainState) -> Start:
        """Takes the folder, and reads its newest intact checkpoint. All processes must call it."""
        job.phase("restoring")
        restored, found = Restored(0, None, {}), None
        if job.is_leader():
            self.take()
            saved = SavedRun.read(self.named)
            saved.require_same_run(config, data)  # Another job may have had it until now.
            step, _, _ = restored = self.checkpoints.restore_latest(shapes)
            rows = [*saved.rows(), *self.checkpoints.evaluations().values()]
            if rows and not step:
                _log.warning(
                    f"{self.path} has metrics but no checkpoint. Starting again from step 0."
                )
            is_same_data = saved.data.get("fingerprint") in (None, data["fingerprint"])
            found = (
                step,
                [row for row in rows if row["kind"] == "eval" and row["step"] <= step],
                min(saved.since, step) if is_same_data else step,
                saved.status().get("state") == "finished",
            )
        step, rows, since, was_finished = job.from_leader("restored", found)
        evaluations = Evaluations(rows, settings.to_dict(config), since)
        return Start(step, evaluations, was_finished, restored.state, restored.damaged)

    def record_start(
        self, start: Start, record: files.Json, manifest: RunManifest | None, facts: files.Json
    ) -> None:
        """Writes the manifest, `record` as `config.json`, and a row of `starts.jsonl` with `facts`.

        It also puts the checkpoints in order, and warns if rn50's own code has changed.
        """
        saved, checkpoints = SavedRun.read(self.held), self.checkpoints
        starts = saved.starts()
        row = {
            "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            "id": uuid.uuid4().hex,
            "step": start.step,
            "version": VERSION,
            "source": host.source_hash(),
            "previous_status": saved.status(),
            **facts,
        }
        if starts and start.step and starts[-1]["source"] != row["source"]:
            before, now = (f"rn50 {s['version']}, source {s['source']}" for s in (starts[-1], row))
            _log.warning(
                f"The code has changed since the last start: it was {before}, and is {now}."
            )
        if manifest:
            manifest.write(self.held)
        record = record | {"data": record["data"] | {"since": start.evaluations.since}}
        files.write_json(self.held, files.CONFIG, record)
        files.write_lines(self.held, files.STARTS, [*starts, row])
        checkpoints.tidy(start.damaged, start.step)
        # Earlier releases kept evaluations only in `metrics.jsonl`.
        lacking = set(checkpoints.steps()) - checkpoints.evaluations().keys()
        for step in lacking & start.evaluations.by_step.keys():
            checkpoints.save_evaluation(start.evaluations.by_step[step])

    @contextlib.contextmanager
    def naming_errors(self, kind: type[RunError]) -> Iterator[None]:
        """As `store.naming_errors`. If the folder has been taken away, that is the cause."""
        try:
            with store.naming_errors(kind):
                yield
        except RunError:
            with contextlib.suppress(OSError):
                self.require_mark()
            raise
