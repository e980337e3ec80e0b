"""Runs a Python program in a fork of a server that has already imported the large libraries.

Importing JAX, TensorFlow and Orbax is three quarters of a tiny run. The fork is a real process with
its own session, and imports rn50 afresh. The libraries have read their environment variables
by then, so whoever sets any needs a new interpreter instead.
"""

import ctypes
import functools
import gc
import multiprocessing.forkserver
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any
from unittest import mock

from benchmarks.faults import storage
from benchmarks.faults.network import Host

_LIBRARIES = (
    *("jax", "flax.linen", "optax", "orbax.checkpoint", "tensorflow", "tensorflow_datasets"),
    *("cv2", "pytest", "tensorboardX", "bs4", "jinja2"),
    *("matplotlib.figure", "matplotlib.backends.backend_svg", "matplotlib.style"),
)


class Fork:
    """As much of `subprocess.Popen` as is used here. The program has a session of its own."""

    def __init__(
        self,
        command: Sequence[str],
        stdout: IO[Any],
        stderr: IO[Any],
        env: Mapping[str, str],
        cwd: Path,
        host: Host | None = None,
    ) -> None:
        self._command = command
        given = command[1:], (stdout.name, stderr.name), env, cwd, host
        self._process = _server().Process(target=_run, args=given)
        self._process.start()
        self.pid: int = self._process.pid
        self.kill = self._process.kill

    def poll(self) -> int | None:
        """Its exit code, or None while it runs."""
        code: int | None = self._process.exitcode
        return code

    def wait(self, seconds: float) -> None:
        """Waits for its end, or raises `subprocess.TimeoutExpired`."""
        self._process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._command, seconds)


@functools.cache
def _server() -> Any:
    """It has the library of `storage`, which does nothing in a fork that has no rule."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(_LIBRARIES))
    with tempfile.TemporaryDirectory() as folder:
        library = storage.build_library(Path(folder)) if shutil.which("cc") else ""
        with mock.patch.dict(os.environ, LD_PRELOAD=str(library)):
            multiprocessing.forkserver.ensure_running()
        (first := context.Process()).start()  # After which the library's file is not needed.
        first.join()
    return context


def _run(
    arguments: list[str],
    outputs: Sequence[str],
    env: Mapping[str, str],
    cwd: Path,
    host: Host | None,
) -> None:
    gc.freeze()  # Or a collection would touch, and so copy, every page of the libraries.
    gc.set_threshold(100_000)  # Tracing would set off hundreds.
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Even if the caller runs under nohup.
    if host:
        host.enter()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if storage.VARIABLE in env:
        ctypes.CDLL(None).attach_storage_fault()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
