"""A process from its fork to its exit, or to its next start if it has survived a loss."""

import asyncio
import base64
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rn50 import crashes
from rn50.buckets.stores import store_at
from rn50.cluster.launchers import Launch
from rn50.errors import StoppedError
from rn50.supervision import regrouping
from rn50.supervision.group import in_a_sentence
from rn50.supervision.handshake import Secret
from rn50.supervision.journal import Journal
from rn50.supervision.messages import Outcome
from rn50.supervision.supervisor import Supervisor
from rn50.supervision.worker import STOP_SIGNALS, Work, Worker
from rn50.text import count_of

_LAST_WORD = "import pickle, sys; pickle.load(sys.stdin.buffer)(sys.argv[1])"

_LAST_WORD_SECONDS = 15


def supervise(work: Work, launch: Launch, shared: Sequence[Path], again: Sequence[str]) -> NoReturn:
    """Runs `work` in a child, and exits as the whole job has ended. See `Secret` for `shared`.

    The survivors of a lost host start the command `again`. So does a job of one process, after an
    image has crashed the decoder.
    """
    launch, group = regrouping.inherited(launch)
    worker = Worker(work, launch, group)
    journal, secret = Journal(launch, group), Secret([*map(store_at, shared)], launch.job)
    supervisor, loop = Supervisor(worker, journal, launch, group, secret), asyncio.new_event_loop()
    outcome = loop.run_until_complete(supervisor.run())

    def start_again(place: Launch) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        loop.run_until_complete(asyncio.sleep(0.01))  # It handles those that have come meanwhile.
        if supervisor.is_stopping.is_set():
            signal.raise_signal(signal.SIGTERM)  # It stays pending, for the next program.
        handed_on = regrouping.handed_on(place, group, secret.value)
        os.execve(again[0], list(again), _environment() | handed_on)

    try:
        if place := loop.run_until_complete(supervisor.regroup(outcome)):
            survivors = count_of(place.count, "process")
            journal.note(f"{group.losses[-1]['cause']} Going on with {survivors}.")
            journal.drain()
            start_again(place)
    except regrouping.LeftOutError:
        journal.say(f"The job has gone on without {in_a_sentence(launch.name)}, which now ends.")
        journal.drain()
        os._exit(StoppedError.exit_code)

    is_own_crash = outcome.state == "crashed" and outcome.culprit == launch.process
    image, is_skipped = (is_own_crash and crashes.find_culprit()) or ("", False)
    if is_skipped:
        cause = f"{image} has crashed the decoder, and is skipped from now on."
        outcome = Outcome.interrupted(cause, launch.process)
    elif image:
        outcome = outcome._replace(cause=f"{image} crashes the decoder. Remove or replace it.")
    if is_skipped and launch.count == 1:
        journal.close(outcome._replace(cause=f"{cause} Starting again."))
        start_again(launch)
    journal.close(outcome)
    for action in filter(None, supervisor.last_words.values()):
        _say_last_word(base64.b64decode(action), outcome.state)
    os._exit(outcome.exit_code_for(launch.process))  # A thread may be stuck on a file system.


def _environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # rn50 may not be installed.


def _say_last_word(pickled: bytes, state: str) -> None:
    command = sys.executable, "-P", "-c", _LAST_WORD, state
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        subprocess.run(
            command,
            input=pickled,
            capture_output=True,
            timeout=_LAST_WORD_SECONDS,
            env=_environment(),
        )
