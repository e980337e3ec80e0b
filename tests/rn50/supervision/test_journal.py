import json
import sys

import pytest

from rn50 import files
from rn50.cluster.launchers import Launch
from rn50.store import Store
from rn50.supervision.group import Group
from rn50.supervision.journal import Journal
from rn50.supervision.messages import Outcome
from tests.support import jobs

BLOCKED_CONSOLE = """
import os, pathlib, sys
from rn50.cluster import launchers
from rn50.supervision import group, journal, messages

journal._LAST_WRITE_SECONDS = 3
unread, console = os.pipe()
os.dup2(console, 2)
own = journal.Journal(launchers.Launch(), group.Group())
own.open(pathlib.Path(sys.argv[1]), mark={"token": "ours"})
own.say("More than a pipe holds. " * 100_000)
own.close(messages.Outcome.interrupted("Stalled.", 0))
os._exit(75)
"""


@pytest.fixture(autouse=True)
def _own_the_folder(tmp_path):
    owner = files.to_json(files.OWNER, {"holder": "the test", "token": "ours"})
    Store(tmp_path).seize("ours", files.OWNER, b"", owner)


def test_a_console_that_nobody_reads_holds_up_neither_the_status_nor_the_exit(tmp_path):
    jobs.Task([sys.executable, "-c", BLOCKED_CONSOLE, tmp_path]).expect(75, seconds=60)
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "interrupted"


def test_a_failed_job_leaves_its_checkpoints_and_no_partial_one(tmp_path):
    for name in ("3", "6.orbax-checkpoint-tmp"):
        (tmp_path / "checkpoints" / name / "state").mkdir(parents=True)
    journal = Journal(Launch(), Group())
    journal.open(tmp_path, mark={"token": "ours"})
    journal.close(Outcome("failed", 1))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]
