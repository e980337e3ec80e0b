"""Only the job's own processes are listened to."""

import asyncio
import contextlib
import json
import stat

import pytest

from rn50.cluster.launchers import LOOPBACK, Launch
from rn50.errors import InputError
from rn50.store import Store
from rn50.supervision import meeting
from rn50.supervision.group import Group
from rn50.supervision.handshake import VARIABLE, Secret, UnprovenError
from rn50.supervision.messages import Outcome, encode
from tests.support import jobs

HELLO = encode("hello", 1, 2, "A stranger") + encode("fault", Outcome("failed", 1, "Mine."), True)


def verdict_despite(intrusion, folder):
    """How a job of two ends, when that happens while process 0 waits for process 1."""

    async def play():
        launch = Launch(count=2, port=jobs.free_port(), job="7.0")
        async with meeting.hosting(launch, Group(), Secret([Store(folder)], "7.0")) as own:
            own.send("hello", 0, 2, "Process 0")
            await intrusion(launch)
            other = await meeting.visit(launch, Group(), Secret([Store(folder)], "7.0"))
            other.send("hello", 1, 2, "Process 1")
            for channel in (own, other):
                channel.send("gather", "end", Outcome("finished"))
            return await anext(m async for m in own.messages() if m[0] == "verdict")

    return asyncio.run(asyncio.wait_for(play(), 60))[1][0]


def test_junk_and_well_formed_messages_from_a_stranger_change_nothing(tmp_path, caplog):
    silent = []

    async def intrusion(launch):
        for junk in (HELLO, bytes(48) + HELLO, b"[" * 100_000, b"\xff\x00GET /", b""):
            reader, writer = await asyncio.open_connection(LOOPBACK, launch.port)
            writer.write(junk)
            writer.write_eof()
            with contextlib.suppress(ConnectionResetError):
                assert len(await reader.read()) <= 32  # Only the challenge.
            writer.close()
        silent.append(await asyncio.open_connection(LOOPBACK, launch.port))

    assert (verdict_despite(intrusion, tmp_path), caplog.text) == ("finished", "")


@pytest.mark.parametrize("difference", ["folder", "secret", "job", "generation"])
def test_another_job_on_the_port_is_refused_and_told_why(difference, tmp_path, monkeypatch):
    monkeypatch.setattr(meeting, "_MOST_REFUSALS", 1)
    folder = Store(tmp_path / ("other" if difference == "folder" else "run"))
    secret = Secret([folder], "8.0" if difference == "job" else "7.0")
    secret.value = "a guess" if difference == "secret" else None

    async def intrusion(launch):
        with pytest.raises(InputError, match=f"does not share a secret.*{VARIABLE}"):
            await meeting.visit(launch, Group(generation=int(difference == "generation")), secret)

    assert verdict_despite(intrusion, tmp_path / "run") == "finished"


def test_an_id_out_of_range_changes_nothing(tmp_path):
    async def intrusion(launch):
        for process in (-1, 2, 99):
            channel = await meeting.visit(launch, Group(), Secret([Store(tmp_path)], "7.0"))
            channel.send("hello", process, 2, "A stray")
            assert [message async for message in channel.messages()] == []

    assert verdict_despite(intrusion, tmp_path) == "finished"


def test_the_secret_is_private_and_leaves_nothing_behind(tmp_path):
    async def look(_):
        (file,) = tmp_path.glob("runs/new/*")
        assert stat.S_IMODE(file.stat().st_mode) == 0o600

    assert verdict_despite(look, tmp_path / "runs/new") == "finished"
    assert list(tmp_path.iterdir()) == []


def test_a_secret_in_the_environment_needs_no_folder(tmp_path, monkeypatch):
    async def look(_):
        assert list(tmp_path.iterdir()) == []

    monkeypatch.setenv(VARIABLE, "ours")
    assert verdict_despite(look, tmp_path / "run") == "finished"


def test_an_impostor_at_the_arbiters_address_is_not_believed_and_learns_no_secret(tmp_path):
    heard = []

    async def impostor(reader, writer):
        writer.write(bytes(32))
        heard.append(await reader.readexactly(48))
        writer.write(heard[0][16:] + json.dumps(["verdict", Outcome("failed", 1)]).encode())

    async def play():
        async with await asyncio.start_server(impostor, LOOPBACK, port := jobs.free_port()):
            await Secret([Store(tmp_path)], value="ours").call(LOOPBACK, port, "arbiter 0")

    with pytest.raises(UnprovenError):
        asyncio.run(asyncio.wait_for(play(), 60))
    assert b"ours" not in heard[0]
