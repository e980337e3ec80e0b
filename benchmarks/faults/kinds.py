"""Faults of processes and storage. Each puts one in, says so, and requires what must follow."""

import errno
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.faults.job import require, saved_steps
from benchmarks.faults.storage import Calls
from benchmarks.faults.victim import DEADLINE, MOMENTS, SAVE, START_UP, STEP, Victim
from rn50.store import TOKEN_PREFIX

Say = Callable[[str], None]

_TARGETS = ("worker", "supervisor", "all")
_PASSING = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT)


def _aim(victim: Victim) -> tuple[str, str, int]:
    rng = victim.rng
    return rng.choice(MOMENTS), rng.choice(_TARGETS), rng.randrange(victim.processes)


def stop_signal(victim: Victim, say: Say) -> None:
    """All save one step and exit 75. A worker alone ignores a terminal's signals."""
    number = victim.rng.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
    moment, target, process = _aim(victim)
    say(f"{number.name} to {target} ({process}) at {moment}")
    job = victim.reach(moment)
    step = victim.step
    job.send(number, target, process)
    if target == "worker" and number in (signal.SIGINT, signal.SIGHUP):
        return victim.require_progress()
    victim.require_end([75] * job.count, f"got {number.name}")
    return require(max([0, *saved_steps(victim.workdir)]) >= step, f"Step {step} was not saved.")


def kill(victim: Victim, say: Say) -> None:
    """The others exit 75, and name the process that was lost."""
    moment, target, process = _aim(victim)
    say(f"SIGKILL to {target} ({process}) at {moment}")
    job = victim.reach(moment)
    if target == "supervisor" and job.count > 1:  # One that never arrives is bad set-up: exit 2.
        victim.require_running(lambda: "Devices" in job.said[0])
    job.send(signal.SIGKILL, target, process)
    killed = {"worker": [], "supervisor": [process], "all": range(job.count)}[target]
    codes = [-signal.SIGKILL.value if n in killed else 75 for n in range(job.count)]
    victim.require_end(codes, f"Process {process} on ")


def crash(victim: Victim, say: Say) -> None:
    """The one that crashed exits 1, and the others 75. A bus error is a failed read."""
    number = victim.rng.choice([signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS])
    moment, _, process = _aim(victim)
    say(f"{number.name} to worker ({process}) at {moment}")
    (job := victim.reach(moment)).send(number, "worker", process)
    codes = [1 if n == process and number != signal.SIGBUS else 75 for n in range(job.count)]
    victim.require_end(codes, f"Process {process} on ")


def pause(victim: Victim, say: Say) -> None:
    """A pause of a few seconds costs nothing more."""
    (moment, target, process), seconds = _aim(victim), victim.rng.uniform(0.5, 5)
    say(f"a pause of {seconds:.1f} s for {target} ({process}) at {moment}")
    (job := victim.reach(moment)).send(signal.SIGSTOP, target, process)
    time.sleep(seconds)
    job.send(signal.SIGCONT, target, process)
    victim.require_progress()


def freeze(victim: Victim, say: Say) -> None:
    """A worker that never wakes is named, and all exit 75."""
    moment, _, process = _aim(victim)
    say(f"worker ({process}) frozen at {moment}")
    (job := victim.reach(moment)).send(signal.SIGSTOP, "worker", process)
    victim.require_end([75] * job.count, f"Process {process} on ")


def passing_error(victim: Victim, say: Say) -> None:
    """A few failed calls, on the data or the run folder, cost only time."""
    rng, scratch = victim.rng, victim.workdir / TOKEN_PREFIX  # Where checkpoints are made.
    calls, path = rng.choice(
        [
            *((calls, victim.data) for calls in (Calls.OPEN, Calls.READ)),
            (Calls.STAT, victim.workdir),
            *((calls, victim.workdir) for calls in (Calls.OPEN, Calls.READ, Calls.WRITE)),
            *((calls, scratch) for calls in (Calls.OPEN | Calls.READ, Calls.WRITE)),
        ]
    )
    moment, error, times = rng.choice(MOMENTS), rng.choice(_PASSING), rng.randint(1, 4)
    say(f"{times} x {errno.errorcode[error]} for {calls.name} in {path.name} at {moment}")
    if moment != START_UP or victim.running:
        victim.reach(STEP if moment == START_UP else moment)
    victim.storage.fail(calls, error, path, times)
    victim.require_running(lambda: victim.storage.hits)
    victim.require_progress()
    victim.storage.recover()


def unreadable_checkpoint(victim: Victim, say: Say) -> None:
    """A few failed reads of the checkpoint that a job resumes from are no damage."""
    error, times = victim.rng.choice(_PASSING), victim.rng.randint(1, 6)
    say(f"{times} x {errno.errorcode[error]} in the checkpoint to resume from")
    victim.require_progress()
    victim.require_running(lambda: saved_steps(victim.workdir))
    victim.halt()
    damaged = set(victim.workdir.glob("damaged/*"))
    newest = victim.workdir / f"checkpoints/{saved_steps(victim.workdir)[-1]}"
    victim.storage.fail(Calls.OPEN | Calls.READ, error, newest / "state", times)
    victim.require_progress()
    require(victim.storage.hits, "It did not read its newest checkpoint.")
    victim.storage.recover()
    require(set(victim.workdir.glob("damaged/*")) == damaged, "An intact checkpoint was set aside.")


def unreadable_data(victim: Victim, say: Say) -> None:
    """After retrying, all save and exit 75. No image is taken for a bad one."""
    error, moment = victim.rng.choice(_PASSING), victim.rng.choice([STEP, SAVE])
    path = victim.rng.choice([victim.data, victim.data / "train/0/0.png"])
    say(f"lasting {errno.errorcode[error]} in {path.name} at {moment}")
    job, step = victim.reach(moment), victim.step
    victim.storage.fail(Calls.OPEN | Calls.READ, error, path)
    victim.require_end([75] * job.count, os.strerror(error))
    victim.storage.recover()
    require(saved_steps(victim.workdir)[-1] >= step, f"Step {step} was not saved.")
    require(not (victim.workdir / "bad_images.jsonl").exists(), "An image was taken for bad.")


def unwritable_run(victim: Victim, say: Say) -> None:
    """A full disk is exit 1, and storage that stays down is exit 75."""
    error = victim.rng.choice([errno.ENOSPC, errno.EDQUOT, errno.EIO])
    moment = victim.rng.choice([STEP, SAVE])
    path = victim.rng.choice([victim.workdir, victim.workdir / TOKEN_PREFIX])
    say(f"lasting {errno.errorcode[error]} for WRITE in {path.name} at {moment}")
    job = victim.reach(moment)
    victim.storage.fail(Calls.WRITE, error, path)
    victim.require_end([75 if error == errno.EIO else 1] * job.count, os.strerror(error))
    victim.storage.recover()


def moved_folder(victim: Victim, say: Say) -> None:
    """The job stops, says where its folder went, and leaves the one in its place untouched."""
    moment, aside = victim.rng.choice([STEP, SAVE]), victim.scratch / "aside"
    say(f"the run folder moved at {moment}")
    job = victim.reach(moment)
    victim.workdir.rename(aside)
    victim.workdir.mkdir()
    job.await_end(DEADLINE)
    require(not os.listdir(victim.workdir), "It wrote in the folder that took its place.")
    aside.replace(victim.workdir)
    victim.require_end([1] * job.count, f"--workdir={aside}")


def damaged_file(victim: Victim, say: Say) -> None:
    """The same command resumes. For a damaged config or format version, it says what to do."""
    victim.require_running(lambda: victim.step and len(saved_steps(victim.workdir)) >= 3)
    victim.require_progress()
    victim.halt()
    newest = victim.workdir / f"checkpoints/{saved_steps(victim.workdir)[-1]}"
    pool = victim.rng.choice([victim.workdir.glob("*.json*"), newest.rglob("*")])
    path = victim.rng.choice(sorted(p for p in pool if p.is_file() and p.stat().st_size))
    is_cut, where = victim.rng.random() < 0.5, victim.rng.random()
    say(f"{path.relative_to(victim.workdir)} {'cut' if is_cut else 'flipped'} at {where:.0%}")
    intact = path.read_bytes()
    _spoil(path, is_cut, where, victim.rng.randrange(8))
    if path.name == "metrics.jsonl":
        victim.metrics_whole_from = int(newest.name)
    if not victim.start().runs_until(lambda: victim.step, DEADLINE):
        if re.search(rb'"format_version": [2-9]', path.read_bytes()):  # As a later release's is.
            victim.require_end([2] * victim.processes, "set its format_version back to 1")
            path.write_bytes(intact)
        else:
            require(path.name == "config.json", f"A damaged {path.name} kept it from resuming.")
            victim.require_end([2] * victim.processes, "--config.allow_changes")
            victim.flags = ["--config.allow_changes"]
    victim.require_progress()
    victim.flags = []


def other_devices(victim: Victim, say: Say) -> None:
    """The run resumes on another number of processes and devices, and agrees up to rounding."""
    layouts = {(1, 1), (1, 2), (1, 3), (2, 1), (2, 2)} - {(victim.processes, victim.devices)}
    processes, devices = victim.rng.choice(sorted(layouts))
    say(f"a resume on {processes} x {devices} devices")
    victim.reach(STEP)
    victim.halt()
    victim.processes, victim.devices, victim.is_exact = processes, devices, False
    victim.require_progress()


def _spoil(path: Path, is_cut: bool, where: float, bit: int) -> None:
    content = bytearray(path.read_bytes())
    position = int(where * len(content))
    content[position] ^= 1 << bit
    path.write_bytes(content[:position] if is_cut else content)


WEIGHTS = {
    stop_signal: 5,
    kill: 4,
    crash: 1,
    pause: 2,
    freeze: 0.5,
    passing_error: 4,
    unreadable_checkpoint: 1,
    unreadable_data: 1.5,
    unwritable_run: 2,
    moved_folder: 1,
    damaged_file: 3,
    other_devices: 1,
}
