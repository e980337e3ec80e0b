"""How the supervisors reach the arbiter: process 0 hosts it, and the others visit."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from rn50.cluster.launchers import LOOPBACK, Launch
from rn50.cluster.network import join_address
from rn50.errors import InputError
from rn50.store import Store
from rn50.supervision.arbiter import Arbiter
from rn50.supervision.group import Group
from rn50.supervision.handshake import Secret, UnprovenError
from rn50.supervision.messages import Channel

_RETRY_SECONDS = 0.2
_MOST_REFUSALS = 75  # 15 seconds, for a network file system to show the secret on this host.


@contextlib.asynccontextmanager
async def hosting(launch: Launch, group: Group, secret: Secret) -> AsyncIterator[Channel]:
    """Runs the arbiter, and gives process 0's own channel to it. A job of one opens no port."""
    arbiter = Arbiter(launch, group, secret)
    ours, theirs = [await Channel.over(end) for end in socket.socketpair()]

    async def serve(channel: Channel) -> None:
        if ours.address == LOOPBACK:
            ours.address = channel.address  # It is the one that other hosts know it by.
        await arbiter.serve(channel)

    async def withdraw() -> None:
        await arbiter.all_arrived.wait()
        await publication.aclose()

    async with contextlib.AsyncExitStack() as stack:
        publication = await stack.enter_async_context(contextlib.AsyncExitStack())
        if launch.count > 1:
            try:
                place = launch.listening_host(), launch.port
                stack.callback((await secret.listen(*place, _purpose(group), serve)).close)
            except OSError as error:
                raise _cannot_listen(launch, error) from error
            await publication.enter_async_context(secret.published())
        if file := launch.rendezvous_file:
            Store(file.parent).write(file.name, launch.coordinator_host())
            stack.callback(file.unlink, missing_ok=True)
        for job in (arbiter.serve(theirs), arbiter.judge(), withdraw()):
            stack.callback(asyncio.create_task(job).cancel)
        yield ours


async def visit(launch: Launch, group: Group, secret: Secret) -> Channel:
    """Connects to the arbiter. It tries until cancelled, since process 0 may start last."""
    refusals = 0
    while True:
        try:
            return await secret.call(launch.coordinator_host(), launch.port, _purpose(group))
        except OSError as error:
            refusals = (refusals + 1) * isinstance(error, UnprovenError)
        if refusals > _MOST_REFUSALS:
            raise InputError(
                f"{launch.name} does not share a secret with the process at "
                f"{join_address(launch.coordinator_host(), launch.port)}. {secret.remedy}"
            )
        await asyncio.sleep(_RETRY_SECONDS)


def unreachable(launch: Launch, seconds: int) -> InputError:
    """The error for a process that could not reach the arbiter in that many seconds."""
    if launch.coordinator is None:
        place = f"the address in {launch.rendezvous_file}"
        remedy = "Start mpirun in a folder that all hosts share, or give --coordinator_address."
    else:
        place = join_address(launch.coordinator, launch.port)
        remedy = "Check that it was started with this address, and that no firewall is in the way."
    return InputError(
        f"{launch.name}, one of {launch.count} processes, could not reach process 0 at {place} "
        f"in {seconds} s (stall_timeout). {remedy}"
    )


def _purpose(group: Group) -> str:
    """A process that has been left out cannot prove itself to a later arbiter."""
    return f"arbiter {group.generation}"


def _cannot_listen(launch: Launch, error: OSError) -> InputError:
    return InputError(
        f"Process 0 cannot listen at {join_address(launch.coordinator_host(), launch.port)}: "
        f"{error.strerror.rpartition(': ')[2] if error.strerror else error}. Give "
        "--coordinator_address with this host and a free port, and only one process the id 0."
    )
