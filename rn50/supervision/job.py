"""The job as one of its processes sees it. This is all that other code knows of supervision.

- `phase` names what the process does next, and gives that a deadline.
- `gather` exchanges a value with the other processes.
- `safe_point` marks a place where the job could save or stop, and `request` asks for that.
- To report a fault, raise it.

Outside a supervised worker, the job is this process alone, and it has no deadlines.
"""

import base64
import contextlib
import dataclasses
import json
import pickle
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rn50.cluster.launchers import LOOPBACK, Launch
from rn50.errors import InputError
from rn50.supervision.group import Group, Peer
from rn50.supervision.messages import Mailbox, encode

_T = TypeVar("_T")


class Request(NamedTuple):
    """What every process is to do at a safe point."""

    save: bool = False
    stop_reason: str | None = None


class Link:
    """A worker's line to its supervisor, which passes messages on to the arbiter."""

    def __init__(self, connection: socket.socket, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self._connection = connection
        self._sending = threading.Lock()
        self._replies = connection.makefile("rb")

    def tell(self, *message: Any) -> None:
        """Sends a message, whose first part is its kind."""
        with self._sending:
            self._connection.sendall(encode(*message))

    def ask(self, *message: Any) -> Any:
        """Sends a message, and waits for the answer."""
        self.tell(*message)
        return json.loads(self._replies.readline())


launch = Launch()  # This process's place in the job.
group = Group()
link: Link | None = None
timeouts = {"stall_timeout": 300.0, "compile_timeout": 1800.0}
step: int | None = None  # The steps that have finished, for messages and the run's status.


def phase(name: str, *, on_devices: bool = False, compiling: bool = False) -> None:
    """Says what this process does next, which restarts its deadline.

    In a phase `on_devices`, it may only be waiting for another process's all-reduce.
    """
    key = "compile_timeout" if compiling else "stall_timeout"
    if link and link.mailbox.post_phase(name, step, on_devices, (key, timeouts[key])):
        link.tell("phases")


def gather(topic: str, value: _T) -> list[_T]:
    """Every process's `value`, by way of JSON. All must call it with the same topic."""
    return list(link.ask("gather", topic, value)[0]) if link and launch.count > 1 else [value]


def safe_point() -> Request:
    """Marks a place where the run could stop, and returns what to do there.

    All processes must pass the same safe points, in the same order.
    """
    return Request(*link.ask("safe_point")) if link and not link.mailbox.take_pass() else Request()


def request(stop_reason: str | None = None) -> None:
    """Has every process save at one safe point soon and, given a reason, stop there."""
    if link and stop_reason:
        link.ask("stop", stop_reason)  # It returns once all have agreed on the safe point.
    elif link:
        link.tell("request", None)


def meet() -> None:
    """Waits for the other processes, and checks that they can reach each other."""
    barrier("arrived")
    if not link or launch.count == 1:
        return
    if not group.peers:
        addresses = gather("addresses", link.ask("address")[0])
        own = addresses[launch.process]
        own = addresses[0] if own == LOOPBACK else own  # On process 0's host.
        peer = Peer(launch.id, launch.name, own, link.ask("listen", own)[0])
        peers = gather("peers", peer)
        remember(job=from_leader("job", uuid.uuid4().hex), peers=peers)
    phase("checking the network", compiling=True)  # The check has its own deadline.
    link.ask("check")


def remember(**fields: Any) -> None:
    """Changes those fields of `group`. The supervisor hands it on to any later worker."""
    group.update(vars(group) | fields)
    if link:
        link.tell("group", vars(group))


def at_exit(name: str, action: Callable[[str], object] | None) -> None:
    """Has the supervisor call `action` with the job's last state, unless None takes it back.

    It is pickled, and runs in a process of its own after this one has gone.
    """
    if link:
        link.tell("last word", name, action and base64.b64encode(pickle.dumps(action)).decode())


def is_leader() -> bool:
    """Whether this is process 0, which writes the run folder and speaks for the job."""
    return launch.process == 0


def from_leader(topic: str, value: Any) -> Any:
    """Process 0's `value`, in every process. All must call it with the same topic."""
    return gather(topic, value if is_leader() else None)[0]


def barrier(topic: str) -> None:
    """Waits until every process has called it with the same topic."""
    gather(topic, None)


def require_same(facts: dict[str, Any], together: bool = False) -> None:
    """Raises `InputError` in a process whose facts differ from process 0's.

    With `together`, the others raise it too, for a caller that catches it and goes on.
    """
    facts = json.loads(json.dumps(facts))
    leaders = from_leader("comparing hosts", facts)
    differing = (key for key in leaders | facts if facts.get(key) != leaders.get(key))
    problem = None
    if key := next(differing, None):
        problem = (
            f"{key} is {facts.get(key)} {f'in process {launch.process}' if together else 'here'}"
            f", and {leaders.get(key)} in process 0. "
            "Give every process the same command, software and data."
        )
        if not together:
            raise InputError(problem)
    for anyones in filter(None, gather("hosts compared", problem)):
        raise InputError(anyones)


def log_to(folder: Path, mark: dict[str, Any]) -> None:
    """Has the supervisor write the log and the job's status in a folder while it bears `mark`."""
    if link:
        link.tell("journal", str(folder), mark)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Acts as a job of one in the block, which then neither waits for the others nor holds them."""
    global launch
    whole, launch = launch, dataclasses.replace(launch, process=0, count=1)
    try:
        yield
    finally:
        launch = whole
