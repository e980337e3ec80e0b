"""Where the supervisors meet. It relays their exchanges, and alone decides how the job ends.

One judge means one story: every log names the same first cause, not the transport error that
followed from it. It runs in process 0's supervisor, and needs neither JAX nor a file system.
"""

import asyncio
import dataclasses
from typing import Any

from rn50.cluster.launchers import Launch
from rn50.cluster.network import join_address
from rn50.errors import HOW_TO_RESUME, InputError, StoppedError
from rn50.supervision.group import Group, named
from rn50.supervision.handshake import Secret
from rn50.supervision.messages import (
    ARRIVAL_BEATS,
    BEAT_SECONDS,
    SILENT_BEATS,
    Channel,
    Heartbeat,
    Outcome,
    encode,
)

_SETTLE_SECONDS = 1.0  # For a cause to arrive after its own effects.
_SUSPECT_BEATS = 5  # A host so long silent is the likely cause of another's crash.
_STRAGGLER_SECONDS = 5.0  # For late starters to hear why the job is already over.


@dataclasses.dataclass
class _Member:
    """A supervisor that has connected, and the last that was heard from it."""

    process: int
    name: str
    channel: Channel
    heartbeat: Heartbeat = dataclasses.field(default_factory=Heartbeat)
    memory: str = "unknown"


class Arbiter:
    """Relays the processes' exchanges, agrees on a step to stop at, and names the first fault."""

    def __init__(self, launch: Launch, group: Group, secret: Secret) -> None:
        self._launch, self._group, self._secret = launch, group, secret
        self._beats = 0
        self._members: dict[int, _Member] = {}
        self._gathering: dict[int, tuple[str, Any]] = {}
        self._held: dict[int, int] | None = None  # Each process's safe points, during a vote.
        self._stop_reason: str | None = None
        self._faults: list[tuple[bool, Outcome]] = []
        self.all_arrived = asyncio.Event()
        self._troubled = asyncio.Event()
        self._verdict: Outcome | None = None

    async def serve(self, channel: Channel) -> None:
        """Handles one connection for as long as it lasts."""
        messages = channel.messages()
        match await anext(messages, None):
            case ["hello", int(process), int(count), str(name)] if 0 <= process < count:
                member = _Member(process, name, channel)
            case _:
                return channel.close()  # Not one of ours.
        if refusal := self._refusal(member, count):
            channel.send("verdict", refusal)
            if not self.all_arrived.is_set():  # A stray process must not end a healthy job.
                self._fault(refusal)
            return None
        self._members[process] = member
        if len(self._members) == count:
            self.all_arrived.set()
        async for message in messages:
            self._handle(member, message)
        return self._fault(was_lost(name, process, member.heartbeat, member.memory), died=True)

    async def judge(self) -> None:
        """Watches the members until the job ends, and then tells them how."""
        while not self._troubled.is_set():
            try:
                await asyncio.wait_for(self._troubled.wait(), BEAT_SECONDS)
            except TimeoutError:
                self._broadcast("beat", self._members[0].memory if 0 in self._members else "")
                self._check_members()
        if self._verdict is None:
            await asyncio.sleep(_SETTLE_SECONDS if self._launch.count > 1 else 0)
            self._verdict = self._first_cause()
            await asyncio.wait(
                [asyncio.create_task(self.all_arrived.wait())], timeout=_STRAGGLER_SECONDS
            )
        for process in sorted(self._members, reverse=True):  # Process 0 takes the arbiter with it.
            self._members[process].channel.send("verdict", self._verdict)

    def _handle(self, member: _Member, message: list[Any]) -> None:
        match message:
            case ["beat", heartbeat, memory]:
                member.heartbeat, member.memory = Heartbeat(*heartbeat), memory
            case ["gather", topic, value]:
                self._gather(member, topic, value)
            case ["request", stop_reason]:
                self._start_vote(stop_reason)
            case ["held", safe_points]:
                self._count_vote(member, safe_points)
            case ["fault", outcome, died]:
                self._fault(Outcome(*outcome), died)

    def _refusal(self, member: _Member, count: int) -> Outcome | None:
        if self._troubled.is_set() and self.all_arrived.is_set():  # It was restarted at once.
            return Outcome.of(
                StoppedError(f"The job's last start is still ending. {HOW_TO_RESUME}")
            )
        if count != self._launch.count:
            problem = f"expects {count} processes, and process 0 expects {self._launch.count}"
        elif member.process in self._members:
            problem = f"has the same id as {self._members[member.process].name.lower()}"
        else:
            return None
        remedy = "Give each process its own --process_id, and each job its own port."
        return Outcome.of(InputError(f"{member.name} {problem}. {remedy}"))

    def _gather(self, member: _Member, topic: str, value: Any) -> None:
        self._gathering[member.process] = topic, value
        if len(self._gathering) < self._launch.count:
            return
        topics, values = zip(*(entry for _, entry in sorted(self._gathering.items())), strict=True)
        self._gathering = {}
        if len(set(topics)) > 1:
            cause = f"The processes are out of step, at {' and '.join(sorted(set(topics)))}."
            self._fault(Outcome.of(InputError(f"{cause} Give them all the same command.")))
        elif topic == "end":
            self._verdict = Outcome(*values[0])
            self._troubled.set()
        else:
            for waiter in self._members.values():  # Its next beat may come after the next check.
                waiter.heartbeat = waiter.heartbeat._replace(timeout_key=None)
            self._broadcast("gathered", values)

    def _start_vote(self, stop_reason: str | None) -> None:
        """To act at one step, all hold still and say where they are. The furthest one decides."""
        self._stop_reason = self._stop_reason or stop_reason
        if stop_reason:
            self._broadcast("stopping")  # A loss may keep the vote from ending.
        if not self.all_arrived.is_set():
            self._stop_at_once()
        elif self._held is None:
            self._held = {}
            self._broadcast("hold")

    def _count_vote(self, member: _Member, safe_points: int) -> None:
        assert self._held is not None
        self._held[member.process] = safe_points
        if len(self._held) == self._launch.count:
            furthest, self._held = max(self._held.values()), None
            if furthest == 0 and self._stop_reason:
                self._stop_at_once()
            else:
                self._broadcast("act", furthest + 1, self._stop_reason)

    def _stop_at_once(self) -> None:
        cause = f"{self._stop_reason} No step was under way, so nothing is lost. {HOW_TO_RESUME}"
        self._fault(Outcome.of(StoppedError(cause)))

    def _check_members(self) -> None:
        self._beats += 1
        for member in self._members.values():
            member.channel.silent_beats += 1
        if silence := self._silence(SILENT_BEATS + 1):
            self._fault(silence, died=True)
        if self._group.generation and self._beats > ARRIVAL_BEATS and not self.all_arrived.is_set():
            absent = {n: p.name for n, p in enumerate(self._group.peers) if n not in self._members}
            self._fault(did_not_rejoin(named(list(absent.values())), min(absent)), died=True)
        overdue = [member for member in self._members.values() if member.heartbeat.timeout_key]
        if overdue and not self.all_arrived.is_set():
            self._fault(self._never_arrived(overdue[0].heartbeat))
        elif stuck := [member for member in overdue if member.process not in self._gathering]:
            self._fault(self._stall(stuck[0].heartbeat))

    def _silence(self, beats: int) -> Outcome | None:
        """If any member has been silent for so long, the outcome that names all who seem to be."""
        members = sorted(self._members.values(), key=lambda member: -member.channel.silent_beats)
        if not members or (longest := members[0].channel.silent_beats) < beats:
            return None
        names = sorted(m.name for m in members if m.channel.silent_beats >= _SUSPECT_BEATS)
        return fell_silent(names, members[0].process, min(longest, SILENT_BEATS))

    def _never_arrived(self, heartbeat: Heartbeat) -> Outcome:
        launch = self._launch
        missing = [str(process) for process in range(launch.count) if process not in self._members]
        address = join_address(launch.coordinator_host(), launch.port)
        refused = f" A caller could not prove that it belongs to the job. {self._secret.remedy}"
        return Outcome.of(
            InputError(
                f"Only {len(self._members)} of {launch.count} processes reached {address} in "
                f"{heartbeat.idle_seconds} s ({heartbeat.timeout_key}). Missing: process "
                f"{', '.join(missing[:16])}. Check that each was started with this address, and "
                f"that no firewall is in the way.{refused * bool(self._secret.refusals)}"
            )
        )

    def _stall(self, overdue: Heartbeat) -> Outcome:
        """One stuck process stops them all. It is the one that has come least far."""

        def advance(member: _Member) -> tuple[bool, int, bool]:
            waiting = member.process in self._gathering
            return waiting, member.heartbeat.safe_points, member.heartbeat.on_devices

        last, *others = sorted(self._members.values(), key=advance)
        stalled = (
            f"stalled while {last.heartbeat.doing}: no progress for {overdue.idle_seconds} s "
            f"({overdue.timeout_key})."
        )
        if others and advance(others[-1]) == advance(last):
            hint = " None is behind, which points at a device or the interconnect: try rn50 doctor."
            cause = f"Every process {stalled}{hint * last.heartbeat.on_devices}"
            return Outcome.interrupted(cause, None)
        return Outcome.interrupted(f"{last.name} {stalled}", last.process)

    def _fault(self, outcome: Outcome, died: bool = False) -> None:
        self._faults.append((died, outcome))
        self._troubled.set()

    def _first_cause(self) -> Outcome:
        """A death makes others raise, often before it is noticed. So it outranks a crash."""
        _, first = self._faults[0]
        if first.state == "crashed":
            deaths = [outcome for died, outcome in self._faults if died]
            deaths += filter(None, [self._silence(_SUSPECT_BEATS)])
            # JAX aborts the peers of a killed process, so a kill also outranks an abort.
            return min(deaths, key=lambda outcome: outcome.state == "crashed", default=first)
        if first.state == "failed" and first.culprit is not None:
            same = sum(outcome.cause == first.cause for _, outcome in self._faults)
            if same >= min(2, len(self._members)):  # The leader may be busy with a last save.
                return first._replace(culprit=None)
            return first._replace(cause=f"{self._members[first.culprit].name}: {first.cause}")
        return first

    def _broadcast(self, *message: Any) -> None:
        line = encode(*message)
        for member in self._members.values():
            member.channel.send_encoded(line)


def was_lost(name: str, process: int, heartbeat: Heartbeat, memory: str) -> Outcome:
    """The outcome for a process whose connection has ended without a word."""
    cause = f"{name} was lost while {heartbeat.doing}: it was killed, or its host went down."
    return Outcome.interrupted(f"{cause} Its host memory was {memory}.", process)


def fell_silent(names: list[str], process: int, beats: int = SILENT_BEATS) -> Outcome:
    """The outcome for processes that are still connected, and have not answered for `beats`."""
    has, why = (
        ("has", "it is frozen, or its") if len(names) == 1 else ("have", "they are frozen, or the")
    )
    cause = (
        f"{named(names)} {has} not answered for {beats * BEAT_SECONDS} s: {why} network is down."
    )
    return Outcome.interrupted(cause, process)


def did_not_rejoin(name: str, process: int) -> Outcome:
    """The outcome for a process that is lost while the job recovers from another loss."""
    seconds = ARRIVAL_BEATS * BEAT_SECONDS
    return Outcome.interrupted(f"{name} did not rejoin the job within {seconds} s.", process)
