"""Processes that decode for a pipeline which has more cores than one GIL can keep busy.

Passing an image between TensorFlow and a resizer holds the GIL for a tenth of the image's time.
Each of these processes has a few cores, and a few channels that take one chunk at a time. The
pixels come back through shared memory, and are the same as the pipeline's own threads would make.
"""

import ctypes
import functools
import itertools
import math
import mmap
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.errors import DecoderLostError
from input_pipeline.images.pictures import Pixels
from input_pipeline.loading import originals
from input_pipeline.loading.originals import Chunk
from rn50 import crashes, store

CORES_A_PROCESS = 4

_READING_CHANNELS = 2  # Of each process, besides one for each core.
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    **dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS"), "1"),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),  # These two keep freed buffers for the next image.
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}

_maps: dict[int, mmap.mmap] = {}  # Of each channel's memory, by its descriptor.


class _Channel(NamedTuple):
    """A way to one thread of a decoding process, for one chunk at a time."""

    connection: Connection
    memory: int  # A file descriptor.
    process: subprocess.Popen[bytes]


class Decoders:
    """Decoding processes for that many cores. They end when this process does, however that is."""

    def __init__(self, cores: int) -> None:
        # A channel takes three descriptors, so a large host would pass the usual limit of 1,024.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        count = math.ceil(cores / CORES_A_PROCESS)
        started = [_start(len(range(first, cores, count))) for first in range(count)]
        self._idle = queue.SimpleQueue[_Channel]()
        # In turns, so that light work is spread over the processes too.
        for channel in filter(None, itertools.chain(*itertools.zip_longest(*started))):
            self._idle.put(channel)
        self.channels = self._idle.qsize()

    def load(self, chunk: Chunk, images: Pixels, places: np.ndarray) -> dict[int, str]:
        """As `originals.load`, into those places of `images`. Any thread may call it."""
        count = len(chunk.examples)
        chunk = chunk._replace(split=chunk.split.only(chunk.examples), examples=np.arange(count))
        channel = self._idle.get()
        try:
            try:
                with crashes.decoding(chunk.split):
                    channel.connection.send(chunk)
                    reply = channel.connection.recv()
            except (EOFError, OSError):
                raise _ending(channel.process.wait()) from None
            if isinstance(reply, Exception):
                raise reply
            images[places] = _shared_images(channel.memory, chunk)
            return dict(reply)
        finally:
            self._idle.put(channel)


shared = functools.cache(Decoders)
"""The one set of processes for that many cores, which all of a run's pipelines use in turn."""


def _start(cores: int) -> list[_Channel]:
    pipes = [Pipe() for _ in range(cores + _READING_CHANNELS)]
    memories = [_new_memory() for _ in pipes]
    descriptors = [*(theirs.fileno() for _, theirs in pipes), *memories]
    arguments = store.retry_seconds, crashes.known_folder or "", *descriptors
    path = [str(Path(__file__).parents[2]), *sys.path]  # Ahead of any namesake of this package.
    # Slurm and terminals signal every process, and these must work on until the run has saved.
    stops = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, arguments)],
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(path)},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for _, theirs in pipes:
        theirs.close()
    return [_Channel(ours, fd, process) for (ours, _), fd in zip(pipes, memories, strict=True)]


def _ending(code: int) -> Exception:
    """A crash is raised as this process's own, so that the image which caused it is looked for."""
    has_crashed = -code in (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    return (RuntimeError if has_crashed else DecoderLostError)(
        f"A process that decodes images {how}. If the host ran out of memory, ask for more (sbatch "
        "--mem-per-cpu). Otherwise its last words are in the log. Then run the same command."
    )


def _new_memory() -> int:
    """Conda's Python has no `os.memfd_create`, and Docker's `/dev/shm` is too small."""
    close_on_exec = 1
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"rn50 images", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def _shared_images(memory: int, chunk: Chunk) -> Pixels:
    shape = len(chunk.examples), chunk.crop.size, chunk.crop.size, 3
    if len(_maps.get(memory, b"")) < (size := max(math.prod(shape), 1)):
        if os.fstat(memory).st_size < size:  # It only grows, since the other side maps it too.
            os.ftruncate(memory, size)
        _maps[memory] = mmap.mmap(memory, size)
    return np.ndarray(shape, np.uint8, _maps[memory])


def _serve(connection: Connection, memory: int, core: threading.Semaphore) -> None:
    try:
        while True:
            chunk = connection.recv()
            try:
                connection.send(originals.load(chunk, list(_shared_images(memory, chunk)), core))
            except Exception as error:  # The pipeline raises it, as it would its own.
                connection.send(error)
    finally:
        os._exit(1)  # Nobody may wait on a channel that has no thread.


def _main(descriptors: list[int]) -> None:
    count = len(descriptors) // 2
    core = threading.Semaphore(count - _READING_CHANNELS)
    for pipe, memory in zip(descriptors[:count], descriptors[count:], strict=True):
        threading.Thread(target=_serve, args=(Connection(pipe), memory, core)).start()
    sys.stdin.buffer.read()  # It ends when the parent does.
    os._exit(0)  # A thread may be stuck on a file system.


if __name__ == "__main__":
    store.retry_seconds = float(sys.argv[1])
    crashes.known_folder = Path(sys.argv[2]) if sys.argv[2] else None
    _main(list(map(int, sys.argv[3:])))
