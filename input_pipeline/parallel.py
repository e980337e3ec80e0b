"""Runs many small file-system jobs at once, which hides the latency of network storage."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_THREADS = 16

Progress = Callable[[str, int, int], None]
"""Told what is being done, how many jobs are finished, and how many there are."""


def no_progress(_title: str, _done: int, _total: int) -> None:
    """The `Progress` that shows nothing."""


def in_parallel(
    work: Callable[[_Job], _Result],
    jobs: Sequence[_Job],
    title: str = "",
    progress: Progress = no_progress,
    threads: int = _THREADS,
) -> Iterator[_Result]:
    """Yields `work(job)` in the order of `jobs`. After a failure it starts no more of them."""
    with ThreadPoolExecutor(threads) as pool:
        for done, result in enumerate(pool.map(work, jobs), 1):
            progress(title, done, len(jobs))
            yield result
