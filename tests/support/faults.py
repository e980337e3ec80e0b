"""Runs rn50 with a fault put in: `python faults.py 'stall_reader(5)' train --config=...`.

The patches are applied in the worker, so that the supervisor stays as small as it really is.
"""

import dataclasses
import errno
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import threading

from rn50.cli import main
from rn50.supervision import worker


def before(owner, name, action, call=1):
    """Runs `action` just before that call of `owner.name`."""
    original, calls = getattr(owner, name), itertools.count(1)

    def patched(*args, **kwargs):
        if next(calls) == call:
            action()
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def before_batch(number, action, owner, name):
    original, count = getattr(owner, name), itertools.count(1)

    def patched(*args, **kwargs):
        for batch in original(*args, **kwargs):
            if number in (next(count), "each"):
                action()
            yield batch

    setattr(owner, name, patched)


def at(moment, action):
    from rn50.data.batches import StreamedBatches
    from rn50.run_folder.checkpoints import Checkpoints
    from rn50.trainer import Trainer
    from rn50.training.step import TrainStep

    if moment == "start-up":
        before(TrainStep, "__init__", action)
    elif moment == "compile":
        # The start-up checks trace the step too.
        before(Trainer, "__init__", lambda: before(TrainStep, "__call__", action))
    elif moment == "evaluation":
        before_batch(1, action, StreamedBatches, "evaluation")
    elif moment == "write":
        before(Checkpoints, "save", action)
    elif moment == "after a save":
        before(Checkpoints, "save", action, call=2)
    else:
        before_training_batch(moment, action)


def before_training_batch(number, action):
    """Just before that batch goes to the devices, which is a step before it is trained on."""
    from rn50.data.batches import PrefetchBuffer

    initialize = PrefetchBuffer.__init__

    def patched(self, batches, replicas, spare=None):
        initialize(self, batches, replicas, spare)
        if spare is not None:
            before(self, "_place", action, call=number)

    PrefetchBuffer.__init__ = patched


def send(name, moment, to="supervisor"):
    def action():
        number = signal.Signals[name]
        os.kill({"supervisor": os.getppid(), "worker": os.getpid(), "both": 0}[to], number)
        time.sleep(2)  # A tiny run would be over before the news had spread.

    at(moment, action)


def explode(moment, flag_file):
    def action():
        Path(flag_file).touch()
        raise ZeroDivisionError("put here by the test")

    at(moment, action)


def once_tracked(fault, *arguments):
    """Strikes once the run's last logger has been started and given a row."""
    from rn50.loggers import MLflow

    logged = threading.Event()
    before(MLflow, "__call__", logged.set)
    fault(*arguments, 5)
    at(5, lambda: logged.wait(120))  # The later patch acts first.


def crash(moment):
    at(moment, lambda: 1 / 0)


def lose_storage(moment):
    def action():
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    at(moment, action)


def slow_writes(seconds):
    at("write", lambda: time.sleep(seconds))


def stall(moment, flag_file=os.devnull):
    def stuck_in_the_test():
        Path(flag_file).write_text("")
        time.sleep(3600)

    at(moment, stuck_in_the_test)


def slow_index(seconds):
    from input_pipeline import listing

    original = listing.in_parallel

    def slowly(*args):
        for result in original(*args):
            time.sleep(seconds)
            yield result

    listing.in_parallel = slowly


def slow_devices(seconds):
    from rn50.diagnostics import stopwatch

    stepping = stopwatch._stepping

    def slowed(*arguments):
        advance = stepping(*arguments)
        return lambda: time.sleep(seconds) or advance()

    stopwatch._stepping = slowed


def log_compiles_and_await(count):
    """Holds the run after its first step until that many programs have been compiled ahead."""
    import jax

    from rn50.trainer import Trainer

    compile_ahead = Trainer._compile_ahead

    def awaited(self, step):
        compile_ahead(self, step)
        assert len([task.result() for task in self.precompiler._tasks.values()]) == count

    jax.config.update("jax_log_compiles", True)
    Trainer._compile_ahead = awaited


def decode_in_processes():
    """As on a host of many cores, but in one process."""
    from input_pipeline.loading import decoder_processes, loaders

    started = decoder_processes.Decoders(1)
    decoder_processes.shared = lambda _: started
    decoder_processes.CORES_A_PROCESS = loaders._WORTH_PROCESSES = 0


def spoil_fused_norm():
    """Makes it the only speed-up, with the right loss and twice the gradient for its input."""
    from rn50.config import tuning
    from rn50.models.kernels import norm

    def backward(*arguments):
        x_grad, *rest = norm._fused_backward(*arguments)
        return 2 * x_grad, *rest

    norm.fused.defvjp(norm._fused_forward, backward)
    tuning.CPU = tuning.Tuning(fused_norm=True)


def lack_cuda():
    from rn50.cluster import cuda

    cuda.jax_has_cuda = lambda: False


def hang_with_peer_to_peer(folder, hangs):
    """Takes the GPU's way through start-up on CPU devices, with the real probe in its child."""
    from rn50.startup import connection, runtime, transport

    connect, run_killably, start = connection.connect, transport.run_killably, runtime.start
    try_in_child = connection.try_in_child

    def on(platform, function):
        return lambda devices, *rest: function(
            dataclasses.replace(devices, platform=platform), *rest
        )

    def failing(command, extra, *rest):
        if hangs and "NCCL_P2P_DISABLE" not in extra:
            command = [sys.executable, "-c", "import time; time.sleep(600)"]
        return run_killably(command, extra, *rest)

    def noting(*arguments):
        Path(folder, f"{os.getpid()}.json").write_text(json.dumps(os.getenv("NCCL_P2P_DISABLE")))
        return start(*arguments)

    connection.connect, connection.try_in_child = on("gpu", connect), on("cpu", try_in_child)
    transport.run_killably, runtime.start = failing, on("cpu", noting)


def slow_compiler(flag_file, seconds):
    at("compile", lambda: (time.sleep(seconds), Path(flag_file).unlink()))


def forbid_steps_while(flag_file):
    from rn50.loop.compiling import MappedStep

    initialize = MappedStep.__init__

    class Checked:
        def __init__(self, mapped):
            self.mapped, self.lower = mapped, mapped.lower

        def __call__(self, *arguments):
            assert not Path(flag_file).exists(), "Another process is still compiling."
            return self.mapped(*arguments)

    def patched(self, *arguments, **options):
        initialize(self, *arguments, **options)
        self._mapped = Checked(self._mapped)

    MappedStep.__init__ = patched


def be_impatient(seconds=1):
    from rn50 import store

    store.retry_seconds = seconds


def slow_reader(seconds):
    from rn50.data.batches import StreamedBatches

    before_batch("each", lambda: time.sleep(seconds), StreamedBatches, "training")


def pause(flag_file, moment, starts=None):
    """Makes the file, and waits until the test has removed it. Under Slurm, only in process 0."""

    def action():
        Path(flag_file).touch()
        while Path(flag_file).exists():
            time.sleep(0.02)

    if starts is not None:
        if os.environ["SLURM_PROCID"] != "0":
            return
        with open(f"{flag_file}.starts", "a") as tally:
            tally.write("x")
            if tally.tell() > starts:
                return
    at(moment, action)


def run_out_of_memory():
    import jax

    def action():
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 11784347648 bytes."
        )

    at("compile", action)


def stop_before_the_head():
    from rn50.finetuning import probe

    before(probe, "_fitted", lambda: (os.kill(os.getppid(), signal.SIGTERM), time.sleep(600)))


def forbid_storing_features():
    from rn50.finetuning import probe

    probe._store = None


def fill_disk():
    """From the second save on, the kernel refuses to let a file grow."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    at("after a save", lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))


def fill_disk_for_metrics():
    from rn50.reporting.reporter import MetricsWriter

    def action():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "metrics.jsonl")

    before(MetricsWriter, "write", action, call=5)


def let_replicas_drift(by, start=0):
    """At each step, device 0 adds that fraction to its stem's weights. The rest round apart."""
    from jax import lax

    from rn50.parallel.reduction import AXIS
    from rn50.training.step import TrainStep

    step = TrainStep.__call__

    def drifting(self, state, batch):
        state, metrics = step(self, state, batch)
        device = lax.axis_index(AXIS)
        change = by * (device == 0) + 1e-6 * device
        state.params["stem"]["kernel"] *= 1 + change * (state.step > start)
        return state, metrics

    TrainStep.__call__ = drifting


def leave_room(room):
    from rn50.data import resident

    resident.free_bytes = lambda *_: room


def leave_room_for_a_shard():
    """Too little for a device to keep all the images whole, and enough for its part."""
    from rn50.data.resident import Footprint

    store_in = Footprint.store_in
    Footprint.store_in = lambda self, _: store_in(self, self.total_bytes(self.train))


def run_out_of_memory_at(size):
    import jax

    from rn50.loop.compiling import MappedStep

    train_step = MappedStep.__call__

    def limited(self, state, batch):
        if batch.images.shape[-2] >= size:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory.")
        return train_step(self, state, batch)

    MappedStep.__call__ = limited


def pretend(**facts):
    from rn50 import resolve
    from rn50.cluster import host

    if "version" in facts:
        resolve.VERSION = facts["version"]
    if "memory" in facts:
        host.read_memory = lambda: host.Memory(*facts["memory"])


def record_batches(folder):
    """Stores the images that reach the devices, for each step and process."""
    import numpy as np

    from rn50.loop.monitoring import StepTracker
    from rn50.supervision import job

    feed = StepTracker.feed

    def recording(self, batches):
        for step, batch in enumerate(feed(self, batches), 1):
            images, labels = map(np.asarray, batch[:2])
            np.save(f"{folder}/{step}-{job.launch.process}.npy", images[labels >= 0])
            yield batch

    StepTracker.feed = recording


if __name__ == "__main__":
    before(worker, "_run", lambda: exec(sys.argv[1]))
    main.run(sys.argv[2:])
