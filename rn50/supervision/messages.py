"""What a worker, its supervisor and the arbiter tell each other, and the ways by which it travels.

A message is a JSON list on one line, with its kind first.
"""

import asyncio
import contextlib
import ipaddress
import json
import os
import socket
from collections.abc import AsyncIterator
from typing import Any, NamedTuple, Self

from rn50.cluster.launchers import LOOPBACK
from rn50.errors import HOW_TO_RESUME, RunError, StoppedError

MAX_MESSAGE_BYTES = 2**26
# Time is counted in beats and never read from a clock, so a suspended job wakes up unharmed.
BEAT_SECONDS = 1
SILENT_BEATS = 30  # After which a process counts as lost.
ARRIVAL_BEATS = 20  # For the survivors of a loss to meet again.
_PASSES = 64
_UNREAD_BYTES = 2**12  # Half of the smallest pipe that Linux makes.
_ALL = 2**16  # What a pipe holds.


class Outcome(NamedTuple):
    """How a job ended: its state in `status.json`, its exit code, and the cause in words."""

    state: str  # finished, paused, stopped, interrupted, crashed or failed.
    exit_code: int = 0
    cause: str | None = None
    culprit: int | None = None  # The process that had the cause, if it was one process's.

    @classmethod
    def of(cls, error: RunError, culprit: int | None = None) -> Self:
        """The outcome of a job that `error` has ended."""
        return cls(error.state, error.exit_code, str(error), culprit)

    @classmethod
    def interrupted(cls, cause: str, culprit: int | None) -> Self:
        """The outcome of a lost or stalled process, after which the same command resumes."""
        return cls("interrupted", StoppedError.exit_code, f"{cause} {HOW_TO_RESUME}", culprit)

    @classmethod
    def crashed(cls, cause: str, culprit: int) -> Self:
        """The outcome of a fault that rn50 has no name for."""
        return cls("crashed", RunError.exit_code, cause, culprit)

    @property
    def reason(self) -> str:
        """Its cause, without the advice to resume."""
        return (self.cause or "").removesuffix(HOW_TO_RESUME).strip()

    def exit_code_for(self, process: int) -> int:
        """That process's exit code. Only the one that crashed exits as a crash."""
        if self.state == "crashed" and process != self.culprit:
            return StoppedError.exit_code  # To the others, it is a lost peer.
        return self.exit_code


class Heartbeat(NamedTuple):
    """What a supervisor says about its worker, once a beat."""

    phase: str = "starting"
    step: int | None = None
    on_devices: bool = False  # In such a phase, it may only be waiting for another process.
    safe_points: int = 0  # How many it has passed. All processes pass the same ones.
    idle_seconds: int = 0
    timeout_key: str | None = None  # The setting whose deadline it has missed.

    @property
    def doing(self) -> str:
        """The phase and the step in words, such as "training after step 40"."""
        return self.phase + (f" after step {self.step}" if self.step else "")


def encode(*message: Any) -> bytes:
    """A message as the line that carries it."""
    return json.dumps(message).encode() + b"\n"


class Channel:
    """One end of a connection that carries messages. Sending never blocks or raises."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.silent_beats = 0  # Its owner counts them, and any message resets them.
        own, other = ((writer.get_extra_info(end) or [""])[0] for end in ("sockname", "peername"))
        is_local = own == other or ipaddress.ip_address(own).is_loopback
        self.address: str = LOOPBACK if is_local else own  # This end's, as another host knows it.

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        """A channel on a socket that is already connected."""
        return cls(*await asyncio.open_connection(sock=connection, limit=MAX_MESSAGE_BYTES))

    def send(self, *message: Any) -> None:
        """Sends a message, whose first part is its kind."""
        self.send_encoded(encode(*message))

    def send_encoded(self, line: bytes) -> None:
        """Sends a line from `encode`, so that a broadcast is encoded only once."""
        if not self._writer.is_closing():
            self._writer.write(line)

    def close(self) -> None:
        """Ends the connection."""
        self._writer.close()

    async def messages(self) -> AsyncIterator[list[Any]]:
        """Yields messages until the other side has gone, or sends something that is not one."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            while isinstance(message := json.loads(await self._reader.readline()), list):
                self.silent_beats = 0
                yield message


class Mailbox:
    """The worker's phases, and its passes for safe points. Make it before the worker is forked.

    A message and its answer take longer than launching a step does. So these go by two pipes, which
    the supervisor looks at once a beat, and whenever it has been woken anyway.
    """

    def __init__(self) -> None:
        self._phases_out, self._phases_in = os.pipe()
        self._passes_out, self._passes_in = os.pipe()
        for end in (self._phases_out, self._passes_out):
            os.set_blocking(end, False)
        self._unread = self._issued = 0

    def post_phase(self, *phase: Any) -> bool:
        """For the worker. Returns whether so much has piled up that the supervisor must look."""
        self._unread += os.write(self._phases_in, encode(*phase))
        if is_full := self._unread > _UNREAD_BYTES:
            self._unread = 0
        return is_full

    def latest_phase(self) -> list[Any] | None:
        """For the supervisor: the last phase that was posted, if any was since the last call."""
        lines = _read(self._phases_out, _ALL).splitlines()
        return json.loads(lines[-1]) if lines else None

    def issue_passes(self) -> None:
        """For the supervisor: lets the worker pass its next safe points without asking."""
        self._issued += os.write(self._passes_in, bytes(_PASSES))

    def take_pass(self) -> bool:
        """For the worker: uses a pass, if one is left."""
        return bool(_read(self._passes_out, 1))

    def recall_passes(self) -> int:
        """For the supervisor: takes back those that are left, and returns how many were used.

        The kernel gives each pass to one reader, so no safe point can slip by uncounted.
        """
        used, self._issued = self._issued - len(_read(self._passes_out, _ALL)), 0
        return used


def _read(pipe: int, most: int) -> bytes:
    with contextlib.suppress(BlockingIOError):
        return os.read(pipe, most)
    return b""
