"""The small parent of each task. It owns signals, deadlines, the exit code and the last word.

JAX ends a process from C++ when a peer is lost, and a stuck GPU call cannot be interrupted. So the
work runs in a child, and this process never imports JAX.
"""

import asyncio
import contextlib
import os
import signal
from typing import Any

from rn50.buckets.paths import as_path
from rn50.cluster import host
from rn50.cluster.launchers import Launch
from rn50.errors import HOW_TO_RESUME, InputError, RunError, StoppedError
from rn50.supervision import meeting, regrouping
from rn50.supervision.arbiter import did_not_rejoin, fell_silent, was_lost
from rn50.supervision.group import Group
from rn50.supervision.handshake import Secret
from rn50.supervision.journal import Journal
from rn50.supervision.links import Links
from rn50.supervision.messages import (
    ARRIVAL_BEATS,
    BEAT_SECONDS,
    SILENT_BEATS,
    Channel,
    Heartbeat,
    Outcome,
)
from rn50.supervision.worker import STOP_SIGNALS, Worker

_START_TIMEOUT = ("stall_timeout", 300.0)  # Until the worker has read the config.
_UNREACHED_SECONDS = 5.0  # How long news waits for an arbiter that has not been reached.
_IDLE_BEATS = 5  # A worker that has made no progress for so long may be waiting on a broken link.


class Supervisor:
    """Follows one worker and the arbiter, until there is a verdict on the job."""

    def __init__(
        self, worker: Worker, journal: Journal, launch: Launch, group: Group, secret: Secret
    ) -> None:
        self.last_words: dict[str, str | None] = {}  # See `job.at_exit`.
        self._group, self._secret, self._links = group, secret, Links(launch, group, secret)
        self.is_stopping = asyncio.Event()
        self._beats = 0
        self._worker = worker
        self._journal = journal
        self._launch = launch
        self._arbiter: Channel | None = None
        self._outbox: list[tuple[Any, ...]] = [("hello", launch.process, launch.count, launch.name)]
        self._heartbeat = Heartbeat()
        self._timeout = _START_TIMEOUT
        self._frozen_beats = 0
        self._interrupts = 0
        self._memory = host.read_memory()
        self._requests: dict[int, str | None] = {}  # From a safe point to the reason to stop there.
        self._may_go = asyncio.Event()
        self._may_go.set()
        self._stop_agreed = asyncio.Event()

    async def run(self) -> Outcome:
        """Returns the verdict, once the worker has been ended."""
        loop = asyncio.get_running_loop()
        self._verdict: asyncio.Future[Outcome] = loop.create_future()
        self._child = await Channel.over(self._worker.connection)
        loop.add_reader(self._worker.output, self._copy_output)
        loop.add_signal_handler(signal.SIGCHLD, self._check_worker)
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup.
                loop.add_signal_handler(number, self._on_signal, number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

        if self._group.peers[1:]:
            await self._links.open(*self._group.peers[self._launch.process][2:])

        jobs = self._follow_arbiter(), self._follow_worker(), self._beat(), self._watch_links()
        for task in (tasks := [asyncio.create_task(job) for job in jobs]):
            task.add_done_callback(self._on_task_done)
        outcome = await self._verdict
        self._catch_up()
        await self._worker.end(with_stacks=outcome.state == "interrupted")
        self._copy_output()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return outcome

    async def regroup(self, outcome: Outcome) -> Launch | None:
        """As `regrouping.regroup`, if the job may go on and nobody asks it to stop."""
        if self.is_stopping.is_set() or not regrouping.may_go_on(
            outcome, self._launch, self._group
        ):
            return None
        job = self._launch, self._group, self._links, self._secret.folders[0]
        agreeing = asyncio.create_task(regrouping.regroup(outcome, self._heartbeat, *job))
        stopping = asyncio.create_task(self.is_stopping.wait())
        await asyncio.wait([agreeing, stopping], return_when=asyncio.FIRST_COMPLETED)
        return agreeing.result() if agreeing.done() else None

    async def _follow_arbiter(self) -> None:
        leaders_memory, job = "unknown", (self._launch, self._group, self._secret)
        async with contextlib.AsyncExitStack() as stack:
            if self._launch.process == 0:
                self._arbiter = await stack.enter_async_context(meeting.hosting(*job))
            else:
                self._arbiter = await meeting.visit(*job)
            for waiting in self._outbox:
                self._arbiter.send(*waiting)
            async for message in self._arbiter.messages():
                self._catch_up()
                match message:
                    case ["gathered", values]:
                        self._heartbeat = self._heartbeat._replace(idle_seconds=0, timeout_key=None)
                        self._tell_arbiter("beat", self._heartbeat, str(self._memory))
                        self._child.send(values)
                    case ["beat", reading]:
                        leaders_memory = reading
                    case ["hold"]:
                        self._may_go.clear()
                        self._tell_arbiter("held", self._heartbeat.safe_points)
                    case ["act", safe_point, stop_reason]:
                        self._requests[safe_point] = stop_reason
                        self._may_go.set()
                        if stop_reason:
                            self._stop_agreed.set()
                    case ["stopping"]:
                        self.is_stopping.set()
                    case ["verdict", outcome]:
                        self._decide(Outcome(*outcome))
        self._decide(was_lost(self._leader_name(), 0, self._heartbeat, leaders_memory))

    async def _follow_worker(self) -> None:
        async for message in self._child.messages():
            self._catch_up()
            match message:
                case ["phases"]:
                    pass
                case ["safe_point"]:
                    while not self._may_go.is_set():  # A new vote may follow the last at once.
                        await self._may_go.wait()
                    number = self._heartbeat.safe_points + 1
                    self._heartbeat = self._heartbeat._replace(safe_points=number)
                    request = number in self._requests, self._requests.pop(number, None)
                    if not self._requests:
                        self._worker.mailbox.issue_passes()
                    self._child.send(*request)
                case ["stop", reason]:
                    self._tell_arbiter("request", reason)
                    await self._stop_agreed.wait()
                    self._child.send()
                case ["journal", folder, mark]:
                    self._journal.open(as_path(folder), mark)
                case ["address"] if self._arbiter:
                    self._child.send(self._arbiter.address)
                case ["listen", address]:
                    self._child.send(await self._links.open(address))
                case ["group", fields]:
                    self._group.update(fields)
                case ["check"]:
                    if not (fault := await self._links.check()):
                        self._child.send()
                    elif self._group.generation:
                        self._report(fault)
                    else:  # It has never worked, so it is the set-up that is wrong.
                        self._report(Outcome.of(InputError(fault.reason)))
                case ["last word", name, action]:
                    self.last_words[name] = action
                case ["fault", outcome]:
                    self._report(Outcome(*outcome))
                case ["crash", summary]:
                    cause = f"{self._launch.name} crashed while {self._heartbeat.doing}: {summary}"
                    self._report(Outcome.crashed(cause, self._launch.process))
                case _:
                    self._tell_arbiter(*message)

    async def _watch_links(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_BEATS * BEAT_SECONDS)
            is_idle = self._heartbeat.on_devices and self._heartbeat.idle_seconds >= _IDLE_BEATS
            if is_idle and (fault := await self._links.check()):
                self._report(fault)

    def _catch_up(self) -> None:
        """Learns what the worker has done meanwhile. It must then ask at its next safe point."""
        passed = self._heartbeat.safe_points + self._worker.mailbox.recall_passes()
        if phase := self._worker.mailbox.latest_phase():
            *doing, self._timeout = phase
            self._heartbeat = Heartbeat(*doing)
        self._journal.heartbeat = self._heartbeat = self._heartbeat._replace(safe_points=passed)

    async def _beat(self) -> None:
        while True:
            self._check_worker()
            await asyncio.sleep(BEAT_SECONDS)
            self._catch_up()
            key, seconds = self._timeout
            idle = self._heartbeat.idle_seconds + BEAT_SECONDS
            late = key if idle > seconds else None
            self._heartbeat = self._heartbeat._replace(idle_seconds=idle, timeout_key=late)
            self._frozen_beats = self._frozen_beats + 1 if self._worker.frozen else 0
            if self._frozen_beats > SILENT_BEATS:
                self._report(fell_silent([self._launch.name], self._launch.process), died=True)
            if self._worker.exit_code is None:
                self._memory = host.read_memory()
            self._journal.beat()
            self._beats += 1
            if self._arbiter is not None:
                self._arbiter.send("beat", self._heartbeat, str(self._memory))
                self._arbiter.silent_beats += 1
                if self._arbiter.silent_beats > SILENT_BEATS:
                    self._decide(fell_silent([self._leader_name()], 0))
            elif self._group.generation and self._beats > ARRIVAL_BEATS:
                self._decide(did_not_rejoin(self._leader_name(), 0))
            elif late:
                self._decide(Outcome.of(meeting.unreachable(self._launch, idle)))

    def _check_worker(self) -> None:
        if not self._worker.has_just_ended():
            return
        self._catch_up()
        code, name, process = self._worker.exit_code or 0, self._launch.name, self._launch.process
        if code == -signal.SIGKILL:
            cause = (
                f"{name} was killed by SIGKILL while {self._heartbeat.doing}, which is how Linux "
                f"ends a job that is out of memory. Host memory was {self._memory}."
            )
            self._report(Outcome.interrupted(cause, process), died=True)
        elif code == -signal.SIGBUS:
            cause = (
                f"{name} was killed by SIGBUS while {self._heartbeat.doing}, which is how Linux "
                "reports a failed read of a mapped file."
            )
            self._report(Outcome.interrupted(cause, process), died=True)
        else:
            how = f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"exit code {code}"
            cause = f"{name} crashed while {self._heartbeat.doing}: {how}."
            self._report(Outcome.crashed(cause, process), died=True)

    def _on_signal(self, number: int) -> None:
        reason = f"{self._launch.name} got {signal.Signals(number).name}."
        self.is_stopping.set()
        self._interrupts += number == signal.SIGINT
        if self._arbiter is None or self._interrupts > 1:
            outcome = Outcome.of(StoppedError(f"{reason} Stopped without saving. {HOW_TO_RESUME}"))
            self._report(outcome)
            if self._interrupts > 1:
                self._decide(outcome)
            return
        if number == signal.SIGINT:
            self._journal.say("Stopping. Press Ctrl-C again to exit without saving.")
        self._tell_arbiter("request", reason)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or (error := task.exception()) is None:
            return
        cause = f"{self._launch.name} crashed while supervising: {error!r}"
        known = isinstance(error, RunError) and Outcome.of(error)
        self._decide(known or Outcome.crashed(cause, self._launch.process))

    def _report(self, outcome: Outcome, died: bool = False) -> None:
        """Leaves it to the arbiter to tell whether this is the first cause, if it can be asked."""
        self._tell_arbiter("fault", outcome, died)

        def decide_alone() -> None:
            if self._arbiter is None:
                self._decide(outcome)

        asyncio.get_running_loop().call_later(_UNREACHED_SECONDS, decide_alone)

    def _tell_arbiter(self, *message: Any) -> None:
        if self._arbiter is None:
            self._outbox.append(message)
        else:
            self._arbiter.send(*message)

    def _decide(self, outcome: Outcome) -> None:
        if not self._verdict.done():
            self._verdict.set_result(outcome)

    def _copy_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while output := os.read(self._worker.output, 2**16):
                self._journal.write(output)
            asyncio.get_running_loop().remove_reader(self._worker.output)

    def _leader_name(self) -> str:
        if self._group.peers:
            return self._group.peers[0].name
        return f"Process 0 on {self._launch.coordinator or 'the first host'}"
