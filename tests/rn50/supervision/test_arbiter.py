"""Races that real processes meet too rarely to test, played out one message at a time."""

import asyncio
import json
from pathlib import Path

from rn50.cluster.launchers import Launch
from rn50.store import Store
from rn50.supervision.arbiter import Arbiter
from rn50.supervision.group import Group
from rn50.supervision.handshake import Secret
from rn50.supervision.messages import Heartbeat, Outcome


class Member:
    """Stands in for a supervisor's channel."""

    def __init__(self, arbiter, process, count):
        self.silent_beats, self.heard, self._said = 0, [], asyncio.Queue()
        self._said.put_nowait(["hello", process, count, f"Process {process}"])
        self.serving = asyncio.create_task(arbiter.serve(self))

    async def messages(self):
        while True:
            yield await self._said.get()

    async def say(self, *message):
        self._said.put_nowait(json.loads(json.dumps(message)))
        await asyncio.sleep(0)

    def send(self, *message):
        self.heard.append(message)

    def send_encoded(self, line):
        pass


def verdict_after(events, count=3):
    async def play():
        arbiter = Arbiter(Launch(count=count), Group(), Secret([Store(Path())]))
        members = [Member(arbiter, process, count) for process in range(count)]
        await asyncio.sleep(0)
        await events(arbiter, members)
        await asyncio.wait_for(arbiter.judge(), 30)
        return members[0].heard[-1][1]

    return asyncio.run(play())


def test_a_host_that_has_gone_quiet_outranks_the_crash_that_it_causes():
    async def events(_, members):
        members[2].silent_beats = 8
        await members[1].say("fault", Outcome.crashed("NCCL gave up.", 1), False)

    verdict = verdict_after(events)
    assert (verdict.culprit, verdict.exit_code) == (2, 75)
    assert "Process 2 has not answered for 8 s" in verdict.cause


def test_a_failure_that_several_share_is_blamed_on_none():
    async def events(_, members):
        for process in (2, 1):
            await members[process].say("fault", Outcome("failed", 1, "Diverged.", process), False)

    assert verdict_after(events) == ("failed", 1, "Diverged.", None)


def test_a_process_that_restarts_while_the_job_ends_is_told_to_try_again():
    async def events(arbiter, members):
        await members[1].say("fault", Outcome.interrupted("Killed.", 1), True)
        await (again := Member(arbiter, 1, 3)).serving
        assert again.heard[0][1].exit_code == 75

    assert verdict_after(events).culprit == 1


def test_a_long_wait_for_the_others_is_no_stall_once_it_is_over():
    async def events(arbiter, members):
        await members[1].say("beat", Heartbeat(idle_seconds=999, timeout_key="stall_timeout"), "")
        for member in members:
            await member.say("gather", "weights ready", None)
        arbiter._check_members()
        for member in members:
            await member.say("gather", "end", Outcome("finished"))
        assert not arbiter._faults

    assert verdict_after(events).state == "finished"


def test_a_leader_that_hears_nobody_names_them_all():
    async def events(arbiter, members):
        members[1].silent_beats, members[2].silent_beats = 29, 30
        arbiter._check_members()

    assert verdict_after(events).cause.startswith(
        "Process 1 and process 2 have not answered for 30"
    )


def test_a_stall_that_all_share_is_no_lost_process():
    async def events(arbiter, members):
        for member in members:
            await member.say("beat", Heartbeat("reading data", 3, timeout_key="stall_timeout"), "")
        arbiter._check_members()

    verdict = verdict_after(events)
    assert verdict.cause.startswith("Every process stalled while reading data")
    assert verdict.culprit is None
