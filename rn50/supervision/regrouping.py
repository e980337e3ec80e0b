"""How the survivors of a lost host agree on who is left, so that the job goes on without it.

Each calls the roll, and the first of those present writes their names in the run folder. That file
can be written only once, so one side of a partition goes on, and the other learns so from it. Then
each survivor starts its command again, in the same process, with its new place in the job.
"""

import asyncio
import contextlib
import dataclasses
import datetime
import json
import os
from typing import Any

from rn50 import files
from rn50.cluster.launchers import Launch
from rn50.cluster.network import free_port
from rn50.errors import RunError
from rn50.store import Store
from rn50.supervision import handshake
from rn50.supervision.group import Group
from rn50.supervision.links import Links, RollCall
from rn50.supervision.messages import Heartbeat, Outcome

_VARIABLE = "RN50_SURVIVOR"
_LOOK_SECONDS = 0.5
# After the roll call: for the first of those present to write, and for a larger side to.
_FOR_THE_FIRST_SECONDS, _FOR_A_LARGER_SIDE_SECONDS, _FOR_ANY_OTHER_SECONDS = 5, 10, 20
_LONGEST_SECONDS = 90
_SPARE_REGROUPINGS = 3  # In which nobody turns out to be lost, since a link has come back.


class LeftOutError(Exception):
    """The job goes on without this process."""


def may_go_on(outcome: Outcome, launch: Launch, group: Group) -> bool:
    """Whether it is a lost process that has ended the job, and no fault of the run itself."""
    is_loss = outcome.state == "interrupted" and outcome.culprit is not None
    needless = sum(not loss["processes"] for loss in group.losses)
    return bool(launch.least and group.peers[1:] and is_loss and needless < _SPARE_REGROUPINGS)


async def regroup(
    outcome: Outcome, last: Heartbeat, launch: Launch, group: Group, links: Links, run: Store
) -> Launch | None:
    """This process's place among the survivors, who are then the `group`. None if too few remain.

    It raises `LeftOutError` if they go on without this process.
    """
    folder = run / "regroupings" / f"{group.job}-{group.generation + 1}"
    since = datetime.datetime.now().astimezone() - datetime.timedelta(seconds=last.idle_seconds)
    loss = {"cause": outcome.reason, "step": last.step or 0}
    loss["time"] = since.isoformat(timespec="seconds")

    async def propose() -> None:
        """Returns once any proposal that is going to be written has been."""
        if outcome.culprit == launch.process:
            links.close()
            roll = RollCall([], group.peers[1:])
        else:
            roll = await links.roll_call()
        if len(roll.present) < (launch.least or 1):
            await asyncio.sleep(_FOR_ANY_OTHER_SECONDS * (len(roll.silent) >= (launch.least or 1)))
            return
        await asyncio.sleep(
            _FOR_THE_FIRST_SECONDS * (roll.present[0].id != launch.id)
            + _FOR_A_LARGER_SIDE_SECONDS * (len(roll.silent) > len(roll.present))
        )
        content = files.to_json(files.SURVIVORS, _proposal(launch, group, roll, loss))
        await asyncio.to_thread(folder.write_once, files.SURVIVORS, content)
        await asyncio.sleep(_FOR_THE_FIRST_SECONDS)  # Another's may not be visible yet.

    def read() -> files.Json | None:
        folder.refresh()
        return files.read_json(folder, files.SURVIVORS)

    proposing, agreed, is_over = asyncio.create_task(propose()), None, False
    with contextlib.suppress(OSError, RunError):  # Without the run folder, it cannot go on.
        try:
            async with asyncio.timeout(_LONGEST_SECONDS):
                while not (agreed := await asyncio.to_thread(read)) and not is_over:
                    is_over = bool((await asyncio.wait([proposing], timeout=_LOOK_SECONDS))[0])
        finally:
            proposing.cancel()
            await asyncio.gather(proposing, return_exceptions=True)
    return _join(agreed, launch, group) if agreed else None


def handed_on(launch: Launch, group: Group, secret: str | None) -> dict[str, str]:
    """The environment variables from which `inherited` gives those."""
    if not group.generation:
        return {}
    state = json.dumps([dataclasses.asdict(launch), vars(group)])
    return {_VARIABLE: state, handshake.VARIABLE: secret or ""}


def inherited(launch: Launch) -> tuple[Launch, Group]:
    """This process's place and its group, which differ from the launcher's after a regrouping."""
    group = Group()
    if state := os.environ.pop(_VARIABLE, None):
        own, fields = json.loads(state)
        launch = Launch(**own)
        group.update(fields)
    return launch, group


def _proposal(launch: Launch, group: Group, roll: RollCall, loss: dict[str, Any]) -> files.Json:
    """Whoever writes it leads, on a port that is free now."""
    own = group.peers[launch.process]
    lost = [peer.name for peer in group.peers if peer not in roll.present]
    processes = [own.id, *(peer.id for peer in roll.present if peer != own)]
    return {
        "processes": processes,
        "port": free_port(own.address),
        "loss": {"processes": lost, **loss},
    }


def _join(agreed: files.Json, launch: Launch, group: Group) -> Launch:
    if launch.id not in (ids := agreed["processes"]):
        raise LeftOutError
    by_id = {peer.id: peer for peer in group.peers}
    group.peers = [by_id[number] for number in ids]
    group.generation += 1
    group.losses.append(agreed["loss"])
    return dataclasses.replace(
        launch,
        process=ids.index(launch.id),
        count=len(ids),
        coordinator=group.peers[0].address,
        port=agreed["port"],
        rendezvous_file=None,
        first_process=launch.id,
    )
