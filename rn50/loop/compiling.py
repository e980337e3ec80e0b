"""Steps that are mapped over the devices, and compiled for each image size: at first use, or ahead.

JAX keeps what it has compiled, so the first real call finds a program that a thread has compiled.
"""

import concurrent.futures
import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from rn50.parallel.replicas import HostBatch, Packed, Replicas
from rn50.parallel.state import DeviceBatch
from rn50.supervision import job

_log = logging.getLogger(__name__)
_SWITCH_SECONDS = 2e-4
_MOST_MEMORY_IN_USE = 0.6
Lower = Callable[[], list[Any]]  # Traces some programs, and returns them as `jax.stages.Lowered`.


class MappedStep:
    """A step on all devices. One that `updates` returns a new state, and the old one is donated.

    `blank` gives zeros in the form of a batch. With `together`, every process waits for the others
    to compile. One that went ahead would wait in an all-reduce, under the deadline of NCCL or Gloo.
    """

    def __init__(
        self,
        step: Callable[[Any, DeviceBatch], Any],
        replicas: Replicas,
        blank: Callable[[int, bool], HostBatch],
        precompiler: "Precompiler",
        *,
        updates: bool,
        together: bool,
    ) -> None:
        self._mapped: Any = replicas.updating(step) if updates else replicas.reading(step)
        self._work = "training" if updates else "evaluating"
        self._replicas, self._blank, self._precompiler = replicas, blank, precompiler
        self._updates, self._together = updates, together
        self._sizes: set[int] = set()

    def __call__(self, state: Packed, batch: DeviceBatch) -> Any:
        """Launches the step. It does not wait for the devices."""
        if self.is_compiled(size := batch.images.shape[-2]):
            job.phase(self._work, on_devices=True)
            return self._mapped(state, batch)
        job.phase(f"compiling for {self._work}", on_devices=True, compiling=True)
        self._sizes.add(size)
        self._precompiler.wait_for(self._name(size))
        if self._together and job.launch.count > 1:
            self._mapped.lower(state, batch).compile()
            job.barrier("compiled")
        return self._mapped(state, batch)

    def is_compiled(self, size: int) -> bool:
        """Whether it has been run at that image size."""
        return size in self._sizes

    def compile_ahead(self, size: int) -> None:
        """Queues the compiling for that image size."""
        if not self.is_compiled(size):
            self._precompiler.add(self._name(size), functools.partial(self._lowered, size))

    def rehearse(self, size: int, beside: int | None = None) -> None:
        """Takes a step at that size on zeros, so that a device which is too small shows it now.

        The step at the size `beside` compiles along with it. Both are done before it runs, since
        compiling takes a GPU's memory too.
        """
        job.phase("trying the largest image size", on_devices=True, compiling=True)
        if beside is not None and beside != size:
            programs = self._lowered(size)  # Two first traces at once would not share pmap's cache.
            self.compile_ahead(beside)
            for program in programs:
                program.compile()
            self._precompiler.wait_for(self._name(beside))
        batch = self._replicas.place(self._blank(size, self._updates))
        jax.block_until_ready(self(self._replicas.zeros(self._updates), batch))

    def _lowered(self, size: int) -> list[Any]:
        return self._replicas.lowered(self._mapped, self._blank(size, self._updates), self._updates)

    def _name(self, size: int) -> str:
        return f"the step at {size} px" if self._updates else "the evaluation"


class Precompiler:
    """Compiles programs on one thread, in the order in which they were added."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "precompiler")
        self._tasks: dict[str, concurrent.futures.Future[None]] = {}

    def add(self, name: str, lower: Lower) -> None:
        """Queues a program, unless one has been queued under that name."""
        if name not in self._tasks:
            self._tasks[name] = self._thread.submit(_compile, name, lower)

    def wait_for(self, name: str) -> None:
        """Waits for a program that is being compiled, so that its first use does not do it again.

        One that has not been begun is left to that use. So is any error: it will happen again.
        """
        if (task := self._tasks.get(name)) and not task.cancel() and (error := task.exception()):
            _log.debug(f"Could not compile {name} ahead: {error!r}")

    def close(self) -> None:
        """Drops the programs that have not been begun."""
        self._thread.shutdown(wait=False, cancel_futures=True)


def _compile(name: str, lower: Lower) -> None:
    # XLA times kernels on the GPU as it compiles, in memory that the running step must not miss.
    for stats in filter(None, (device.memory_stats() for device in jax.local_devices())):
        if stats["peak_bytes_in_use"] > _MOST_MEMORY_IN_USE * stats["bytes_limit"]:
            return
    with _sharing_the_gil():
        programs = lower()
    for program in programs:
        program.compile()
    _log.debug(f"Compiled {name} ahead.")


@contextlib.contextmanager
def _sharing_the_gil() -> Iterator[None]:
    """Tracing is pure Python. At the usual 5 ms, each turn of the loop would wait for it."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
