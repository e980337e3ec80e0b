"""Faults of the network, and hosts that a job goes on without. They are written as `kinds` are."""

import json
import signal
import time

from benchmarks.faults import network
from benchmarks.faults.job import PORT, Job, require
from benchmarks.faults.kinds import Say
from benchmarks.faults.victim import DEADLINE, SAVE, STEP, Victim

DELAY = "netem delay 20ms 10ms"


def cut_link(victim: Victim, say: Say) -> None:
    """All exit 75, and each names a host beyond the cut."""
    how, moment = victim.rng.choice(["vanishes", "is parted", "only hears"]), _moment(victim)
    host = _on_several_hosts(victim)
    say(f"host{host} {how} at {moment}")
    job = victim.reach(moment)
    _cut(victim, how, host)
    victim.require_end([75] * job.count, "not answered")
    for number, said in enumerate(victim.last_said):
        beyond = set(range(job.count)) - {host} if number == host else {host}
        require(any(f"host{n}" in said.splitlines()[-1] for n in beyond), "It names another host.")
    victim.network.heal()


def brief_cut(victim: Victim, say: Say) -> None:
    """A link that comes back within seconds costs only those."""
    seconds, moment, host = victim.rng.uniform(0.5, 6), _moment(victim), _on_several_hosts(victim)
    say(f"host{host} cut off for {seconds:.1f} s at {moment}")
    victim.reach(moment)
    victim.network.vanish(host)
    time.sleep(seconds)
    victim.network.heal()
    victim.require_progress()


def poor_link(victim: Victim, say: Say) -> None:
    """The job trains on over a link that is lossy, narrow or slow."""
    qdiscs = ["tbf rate 200kbit burst 4k latency 2s", *[DELAY] * (not network.lacks(DELAY))]
    qdisc, host = victim.rng.choice([None, *qdiscs]), _on_several_hosts(victim)
    say(f"host{host}'s link has {qdisc or '5% loss'}")
    victim.reach(STEP)
    if qdisc:
        victim.network.shape(host, qdisc)
    else:
        victim.network.part([host], "numgen random mod 100 < 5")
    victim.require_progress()
    victim.network.heal()


def misleading_name(victim: Victim, say: Say) -> None:
    """The job trains although a host's own name leads to loopback, or to a dead end."""
    host = _on_several_hosts(victim)
    is_dead_end = victim.rng.random() < 0.5
    say(f"host{host}'s own name leads to {'docker0' if is_dead_end else '127.0.1.1'}")
    _halt(victim)
    if is_dead_end:
        victim.network.add_dead_end(host)
    else:
        victim.network.resolve_own_name(host, "127.0.1.1")
    victim.require_progress()
    victim.network.heal()


def wrong_set_up(victim: Victim, say: Say) -> None:
    """A job that starts on a network which cannot work exits 2, and names the cause."""
    is_mtu, host = victim.rng.random() < 0.5, _on_several_hosts(victim)
    say(f"host{host} has {'a wrong MTU' if is_mtu else 'only one open port'}")
    _halt(victim)
    if is_mtu:
        victim.network.lower_mtu(host)
    else:
        victim.network.open_only(host, PORT)
    victim.require_end([2] * victim.processes, "the same MTU" if is_mtu else "every TCP port")
    victim.network.heal()


def lost_host(victim: Victim, say: Say) -> None:
    """Two of three hosts go on. If the third comes back, it learns so and ends."""
    how = victim.rng.choice(["is killed", "is frozen", "vanishes", "is parted", "only hears"])
    host, moment = victim.rng.randrange(3), _moment(victim)
    before = victim.processes, victim.devices
    say(f"host{host} of three {how} at {moment}, with --min_processes")
    _halt(victim)
    victim.processes, victim.devices, victim.is_exact = 3, 1, False
    victim.flags = [f"--min_processes={victim.rng.choice([1, 2])}"]
    job = victim.reach(moment)
    if how in ("is killed", "is frozen"):
        job.send(signal.SIGKILL if how == "is killed" else signal.SIGSTOP, "host", host)
    else:
        _cut(victim, how, host)
    is_over = _await_survivors(victim, job, host)
    victim.network.heal()
    job.send(signal.SIGCONT, "host", host)
    job.await_that(lambda: job.codes[host] is not None, DEADLINE, "The lost host has not ended.")
    job.send(signal.SIGTERM, "all", 0)
    codes = [-signal.SIGKILL.value if (n, how) == (host, "is killed") else 75 for n in range(3)]
    (victim.processes, victim.devices), victim.flags = before, []
    found, _ = victim.await_end()
    require(found == codes and not is_over, f"The exit codes were {found}, and not {codes}.")


def _await_survivors(victim: Victim, job: Job, lost: int) -> bool:
    """Waits until they have trained on without that host. Returns whether they have ended."""

    def has_gone_on() -> bool:
        starts = (victim.workdir / "starts.jsonl").read_text().splitlines()
        if len(starts) == earlier:
            return False
        start = json.loads(starts[-1])
        names = [name for loss in start.get("lost", ()) for name in loss["processes"]]
        require(names == [f"Process {lost} on host{lost}"], f"It went on without {names}.")
        return any(said.partition("The job went on")[2].count("  loss ") > 8 for said in job.said)

    def has_ended() -> bool:
        return all(code is not None for n, code in enumerate(job.codes) if n != lost)

    earlier = len((victim.workdir / "starts.jsonl").read_text().splitlines())
    job.await_that(lambda: has_gone_on() or has_ended(), 2 * DEADLINE, "The rest have not gone on.")
    return has_ended()


def _cut(victim: Victim, how: str, host: int) -> None:
    if how == "vanishes":
        victim.network.vanish(host)
    elif how == "is parted":
        victim.network.part([host])
    else:
        victim.network.cut([host], [n for n in range(3) if n != host])


def _moment(victim: Victim) -> str:
    return victim.rng.choice([STEP, SAVE])


def _halt(victim: Victim) -> None:
    if victim.running:
        victim.reach(STEP)
        victim.halt()


def _on_several_hosts(victim: Victim) -> int:
    """Returns one of them."""
    if victim.processes == 1:
        _halt(victim)
        victim.processes, victim.devices, victim.is_exact = 2, 1, False
    return victim.rng.randrange(victim.processes)


WEIGHTS = {
    cut_link: 3,
    brief_cut: 3,
    poor_link: 3,
    misleading_name: 2,
    wrong_set_up: 1.5,
    lost_host: 2,
}
