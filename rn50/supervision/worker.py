"""The child that does a task's work, and dies with its supervisor."""

import asyncio
import contextlib
import faulthandler
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from rn50.cluster.host import die_with
from rn50.cluster.launchers import Launch
from rn50.errors import RunError
from rn50.supervision import job
from rn50.supervision.group import Group
from rn50.supervision.messages import Mailbox, Outcome

Work = Callable[[], str | None]  # It may return the state in which it ends, such as "paused".

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_STACKS_SIGNAL = signal.SIGUSR2


class Worker:
    """A supervisor's handle on its child process. Making one forks, and starts `work`."""

    def __init__(self, work: Work, launch: Launch, group: Group) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Until each side has its handlers.
        self.connection, childs_end = socket.socketpair()
        self.output, childs_output = os.pipe()
        self.mailbox = Mailbox()
        self.exit_code: int | None = None
        self.frozen = False
        supervisor = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            self.connection.close()
            os.close(self.output)
            die_with(supervisor)
            _divert_native_output(childs_output)
            _leave_signals_to(supervisor)
            job.launch, job.group, job.link = launch, group, job.Link(childs_end, self.mailbox)
            _run(work, job.link)
        childs_end.close()
        os.close(childs_output)
        os.set_blocking(self.output, False)

    def has_just_ended(self) -> bool:
        """Polls the child, and updates `frozen` and `exit_code`. It is true only once."""
        if self.exit_code is not None:
            return False
        pid, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid:
            self.frozen = os.WIFSTOPPED(status)
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                self.exit_code = os.waitstatus_to_exitcode(status)
        return self.exit_code is not None

    async def end(self, with_stacks: bool) -> None:
        """Kills the child. The wait is bounded, since a hung driver can keep it from dying."""
        if with_stacks and self.exit_code is None:
            os.kill(self._pid, _STACKS_SIGNAL)
            os.kill(self._pid, signal.SIGCONT)
            await asyncio.sleep(0.3)
        for _ in range(500):
            if self.has_just_ended() or self.exit_code is not None:
                return
            os.kill(self._pid, signal.SIGKILL)
            await asyncio.sleep(0.02)


def _run(work: Work, link: job.Link) -> NoReturn:
    """Reports how the work has ended, and waits to be killed.

    Leaving sooner would give the other processes errors that hide the cause.
    """
    try:
        try:
            outcome = Outcome(work() or "finished")
        except RunError as error:
            outcome = Outcome.of(error, job.launch.process)
        if outcome.state in ("failed", "interrupted"):
            link.ask("fault", outcome)
        else:  # All have come to the same end, and the leader may still be saving.
            link.ask("gather", "end", outcome._replace(culprit=None))
    except BaseException as error:
        os.write(2, traceback.format_exc().encode(errors="replace"))
        first_line = str(error).strip().partition(os.linesep)[0]
        with contextlib.suppress(OSError):
            link.ask("crash", f"{type(error).__name__}: {first_line}")
    finally:
        os._exit(1)  # Only reached if the supervisor has gone.


def _divert_native_output(log: int) -> None:
    """What XLA, NCCL and TensorFlow print goes to the log. Python's streams stay as they were."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        encoding = getattr(sys, name).encoding
        stream = os.fdopen(os.dup(descriptor), "w", 1, encoding, "backslashreplace")
        setattr(sys, name, stream)
        os.dup2(log, descriptor)
    faulthandler.enable(2)
    faulthandler.register(_STACKS_SIGNAL, 2)


def _leave_signals_to(supervisor: int) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # A user may know only this process's id.
        signal.signal(number, lambda received, _: os.kill(supervisor, received))
    for number in (signal.SIGINT, signal.SIGHUP):  # A terminal sends these to both.
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
