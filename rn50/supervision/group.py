"""The processes that a job has now, and those that it has lost."""

import dataclasses
import datetime
from typing import Any, NamedTuple

from rn50.text import count_of


class Peer(NamedTuple):
    """A process, and where its supervisor answers calls."""

    id: int
    name: str
    address: str
    port: int


@dataclasses.dataclass
class Group:
    """What a worker and its supervisor know of the job. It is empty until all have met."""

    job: str = ""  # A random name, which the survivors keep.
    generation: int = 0  # How often they have regrouped.
    peers: list[Peer] = dataclasses.field(default_factory=list)  # In the order of `process`.
    positions: list[int] = dataclasses.field(default_factory=list)  # This process's devices.
    losses: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def update(self, fields: dict[str, Any]) -> None:
        """Takes the fields that `vars` has given another process, by way of JSON."""
        vars(self).update(fields, peers=[Peer(*peer) for peer in fields["peers"]])

    @property
    def signature(self) -> dict[str, Any]:
        """What it leaves in a run folder that it has."""
        return {"job": self.job, "generation": self.generation}

    def ahead_of(self, signature: dict[str, Any]) -> int:
        """How often this job has regrouped since it left that signature. For another's, it is 0."""
        is_own = self.job and signature.get("job") == self.job
        return self.generation - int(signature.get("generation", 0)) if is_own else 0

    def settle_losses(self, step: int) -> list[dict[str, Any]]:
        """Notes what the latest losses have cost, now that the run resumes there. Returns them."""
        latest = [loss for loss in self.losses if "summary" not in loss]
        for loss in latest:
            since = datetime.datetime.fromisoformat(loss["time"])
            seconds = round((datetime.datetime.now().astimezone() - since).total_seconds())
            steps, names = max(0, loss["step"] - step), in_a_sentence(named(loss["processes"]))
            loss |= {"steps": steps, "seconds": seconds}
            loss["summary"] = (
                f"{loss['cause']} The job went on{f' without {names}' * bool(names)}, which cost "
                f"{count_of(steps, 'step')} and {seconds} s."
            )
        return latest


def named(names: list[str]) -> str:
    """Those processes at the start of a sentence: "Process 1 on a and process 2 on b"."""
    shown = names if len(names) <= 8 else [*names[:7], f"{len(names) - 7} more"]
    shown = shown[:1] + [in_a_sentence(name) for name in shown[1:]]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def in_a_sentence(text: str) -> str:
    """The text with a small first letter. A host's name keeps its own."""
    return text[:1].lower() + text[1:]
