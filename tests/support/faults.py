"""Runs rn50 with a fault put in: `python faults.py 'stall_reader(5)' train --config=...`.

The patches are applied in the worker, so that the supervisor stays as small as it really is.
"""

import errno
import itertools
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from rn50.commands import job, main


def before(owner, name, action, call=1):
    """Runs `action` just before that call of `owner.name`."""
    original, calls = getattr(owner, name), itertools.count(1)

    def patched(*args, **kwargs):
        if next(calls) == call:
            action()
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def before_batch(number, action, kind="training"):
    from rn50.commands.datasets import HostBatches

    original, count = getattr(HostBatches, kind), itertools.count(1)

    def patched(*args):
        for batch in original(*args):
            if number in (next(count), "each"):
                action()
            yield batch

    setattr(HostBatches, kind, patched)


def at(moment, action):
    from rn50.training import checkpoints, loop, saver

    if moment == "start-up":
        before(job.Job, "recipe", action)
    elif moment == "compile":
        before(loop, "train_step", action)
    elif moment == "training":
        before_batch(7, action)
    elif moment == "evaluation":
        before_batch(2, action, "evaluation")
    elif moment == "save":
        before(saver.Saver, "save", action, call=2)
    else:
        assert moment == "write", moment
        before(checkpoints.Checkpoints, "save", action, call=2)


def send(name, moment="training", to="supervisor"):
    def action():
        number = signal.Signals[name]
        for pid in {"supervisor": [os.getppid()], "worker": [os.getpid()], "both": [0]}[to]:
            os.kill(pid, number)
        time.sleep(1)  # A tiny run would be over before the news had spread.

    at(moment, action)


def explode(moment="training"):
    def action():
        raise ZeroDivisionError("put here by the test")

    at(moment, action)


def stall(moment="training"):
    def stuck_in_the_test():
        time.sleep(3600)

    at(moment, stuck_in_the_test)


def slow_reader(seconds):
    before_batch("each", lambda: time.sleep(seconds))


def pause(flag_file, moment="training"):
    """Makes the file, and waits until the test has removed it."""

    def action():
        Path(flag_file).touch()
        while Path(flag_file).exists():
            time.sleep(0.02)

    at(moment, action)


def run_out_of_memory():
    import jax

    def action():
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 11784347648 bytes."
        )

    at("compile", action)


def fill_disk():
    """From the second save on, the kernel refuses to let a file grow."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    at("write", lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))


def fill_disk_for_metrics():
    from rn50.reporting.metrics import MetricsWriter

    def action():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "metrics.jsonl")

    before(MetricsWriter, "write", action, call=5)


def let_replicas_drift():
    """Each device keeps a trace of its own labels in one weight."""
    from rn50.training import loop

    step = loop.train_step

    def drifting(recipe, state, batch):
        state, metrics = step(recipe, state, batch)
        state.params["head"]["bias"] += 1e-4 * batch.images.mean()
        return state, metrics

    loop.train_step = drifting


def pretend(**facts):
    import rn50
    from rn50.cluster import host, memory
    from rn50.training import run_folder

    if "version" in facts:
        rn50.__version__ = facts["version"]
    if "source" in facts:
        host.source_hash = run_folder.source_hash = lambda: facts["source"]
    if "memory" in facts:
        memory.read = lambda: memory.Memory(*facts["memory"])


def record_batches(folder):
    """Stores the images that reach the devices, for each step and process."""
    import numpy as np

    from rn50.training.pace import Pace

    feed = Pace.feed

    def recording(self, batches):
        for step, batch in enumerate(feed(self, batches), 1):
            images, labels = map(np.asarray, batch)
            np.save(f"{folder}/{step}-{self._peers.process}.npy", images[labels >= 0])
            yield batch

    Pace.feed = recording


if __name__ == "__main__":
    before(job, "begin", lambda: exec(sys.argv[1]))
    main.run(sys.argv[2:])
