"""Calls between supervisors, which show whether one host can reach another.

An all-reduce over a broken link only hangs. A call names the link, and tells a blocked port from a
wrong MTU.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from rn50.cluster.launchers import Launch
from rn50.cluster.network import join_address
from rn50.supervision.group import Group, Peer, in_a_sentence, named
from rn50.supervision.handshake import Secret
from rn50.supervision.messages import BEAT_SECONDS, SILENT_BEATS, Channel, Outcome

_PURPOSE = "link"
_PADDING = "." * 2**15  # Several packets of the largest size.
_NEIGHBOURS = 8  # That each process checks.
_CHECK_BEATS = SILENT_BEATS + 5  # So that a host which is down altogether is named as that.
_ROLL_CALL_BEATS, _REFUSING_BEATS = 10, 2
_RETRY_SECONDS = 0.25

_REFUSED = "the connection is refused. Open every TCP port between the job's hosts."
_SILENT = (
    "nothing comes back. Check the link in both directions, and open every TCP port between the "
    "job's hosts."
)
_TOO_LARGE = (
    "small packets arrive, and large ones do not. Give all hosts and switches the same MTU."
)


class RollCall(NamedTuple):
    """Who has survived. Those in neither list have surely ended."""

    present: list[Peer]  # This process too.
    silent: list[Peer]  # These may be alive, beyond a partition.


class Links:
    """Answers the other supervisors' calls, and calls them."""

    def __init__(self, launch: Launch, group: Group, secret: Secret) -> None:
        self._launch, self._group, self._secret = launch, group, secret
        self._server: asyncio.Server | None = None
        self._is_regrouping = False

    async def open(self, address: str, port: int = 0) -> int:
        """Starts answering at that address. Returns the port."""
        self._server = await self._secret.listen(address, port, _PURPOSE, self._answer)
        return int(self._server.sockets[0].getsockname()[1])

    def close(self) -> None:
        """Stops answering."""
        if self._server:
            self._server.close()

    async def check(self) -> Outcome | None:
        """The outcome for a job in which this process cannot reach one of the next few."""
        peers, own = self._group.peers, self._launch.process
        neighbours = (peers[own + 1 :] + peers[:own])[:_NEIGHBOURS]
        failed = await self._call(
            neighbours, lambda _: True, lambda beats, _: beats >= _CHECK_BEATS
        )
        if not failed:
            return None
        first, reason = next(iter(failed.items()))
        others = in_a_sentence(named([peer.name for peer in failed]))
        place = f" at {join_address(first.address, first.port)}" * (len(failed) == 1)
        culprit = own if len(failed) == len(neighbours) > 1 else peers.index(first)
        return Outcome.interrupted(
            f"{self._launch.name} cannot reach {others}{place}: {reason}", culprit
        )

    async def roll_call(self) -> RollCall:
        """Finds the processes that are regrouping too."""

        def is_over(beats: int, reasons: list[str]) -> bool:
            return beats >= (_REFUSING_BEATS if set(reasons) == {_REFUSED} else _ROLL_CALL_BEATS)

        self._is_regrouping, peers = True, self._group.peers
        others = [peer for peer in peers if peer.id != self._launch.id]
        failed = await self._call(others, lambda answer: answer == self._group.generation, is_over)
        silent = [peer for peer, reason in failed.items() if reason != _REFUSED]
        return RollCall([peer for peer in peers if peer not in failed], silent)

    async def _answer(self, channel: Channel) -> None:
        async for _ in channel.messages():
            channel.send(self._group.generation if self._is_regrouping else None, _PADDING)

    async def _call(
        self,
        peers: list[Peer],
        is_wanted: Callable[[object], bool],
        is_over: Callable[[int, list[str]], bool],
    ) -> dict[Peer, str]:
        """Calls each peer until it gives a wanted answer. Returns why the rest have not."""
        failed, beats = dict.fromkeys(peers, _SILENT), 0

        async def call(peer: Peer) -> None:
            while True:
                try:
                    channel = await self._secret.call(peer.address, peer.port, _PURPOSE)
                    with contextlib.closing(channel):
                        failed[peer] = _TOO_LARGE
                        channel.send(_PADDING)
                        answer = await anext(channel.messages(), None)
                    if answer and is_wanted(answer[0]):
                        del failed[peer]
                        return
                    failed[peer] = _SILENT
                except OSError as error:
                    failed[peer] = (
                        _REFUSED if isinstance(error, ConnectionRefusedError) else _SILENT
                    )
                await asyncio.sleep(_RETRY_SECONDS)

        calls = [asyncio.create_task(call(peer)) for peer in peers]
        try:
            while failed and not is_over(beats, list(failed.values())):
                await asyncio.wait(calls, timeout=BEAT_SECONDS)
                beats += 1
            return dict(failed)
        finally:
            for task in calls:
                task.cancel()
