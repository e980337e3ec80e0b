"""The training loop. Every process runs it, and they all take the same turns."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Protocol

from rn50.cluster.outcome import CARRY_ON
from rn50.cluster.peers import Orders, Peers
from rn50.errors import StoppedError
from rn50.reporting.reporter import Reporter
from rn50.training.evaluation import eval_step, evaluate
from rn50.training.pace import Pace, supervised
from rn50.training.profiling import ProfileWindow
from rn50.training.recipe import Batch, Recipe
from rn50.training.replicas import HostBatch, Packed, Replicas
from rn50.training.saver import Saver
from rn50.training.step import train_step


class Batches(Protocol):
    """This process's part of each batch."""

    def training(self, steps: range) -> Iterable[HostBatch]: ...

    def evaluation(self) -> Iterable[HostBatch]: ...


@dataclasses.dataclass
class Trainer:
    recipe: Recipe
    replicas: Replicas
    batches: Batches
    saver: Saver
    reporter: Reporter
    profile: ProfileWindow
    peers: Peers

    def __post_init__(self) -> None:
        self._train_step = self.replicas.updating(functools.partial(train_step, self.recipe))
        self._eval_step = self.replicas.reading(functools.partial(eval_step, self.recipe))
        self._has_evaluated = False

    def run(self, state: Packed, start: int) -> None:
        """Trains from `start` finished steps to the schedule's last step."""
        schedule = self.recipe.schedule
        pace = Pace(self.recipe, self.reporter, self.peers)
        if schedule.evaluates_at(start) and start not in self.saver.top1_by_step:
            self._evaluate(start, state)  # It was cut short last time.

        batches = self.replicas.prefetch(self.batches.training(range(start, schedule.last_step)))
        for step, batch in enumerate(pace.feed(batches), start + 1):
            state, metrics = self._train_step(state, batch)
            pace.record(step, metrics)
            self.profile.after(step, state)

            orders = self.peers.safe_point()
            # Saving comes before evaluating, so a fault in the evaluation loses no step.
            if self.saver.due(step) or orders.save:
                pace.drain()
                self.saver.save(step, state)
            _obey(orders, step)
            if schedule.evaluates_at(step):
                self._evaluate(step, state)

    def _evaluate(self, step: int, state: Packed) -> None:
        def batches() -> Iterator[Batch]:
            on_devices = self.replicas.prefetch(self.batches.evaluation())
            for batch in supervised(on_devices, "evaluating", self.peers, self._has_evaluated):
                _obey(self.peers.safe_point(), step)
                yield batch

        record = evaluate(step, functools.partial(self._eval_step, state), batches())
        self._has_evaluated = True
        self.saver.top1_by_step[step] = record.top1
        self.reporter.record_eval(record)


def _obey(orders: Orders, step: int) -> None:
    if orders.stop_reason:
        raise StoppedError(f"{orders.stop_reason} Saved step {step} and stopped. {CARRY_ON}")
