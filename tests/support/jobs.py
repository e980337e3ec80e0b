"""Runs rn50 as users do, in real processes on loopback. Every wait has a deadline."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.faults import preloaded
from rn50 import files
from rn50.store import Store
from tests.support.data import ROOT

DEADLINE = 240
WRAPPER = Path(__file__).with_name("faults.py")
TINY = Path(__file__).with_name("tiny_config.py")
ONE_LAYER = Path(__file__).with_name("one_layer.py")
NOT_IN_A_STOCK_CONTAINER = (
    *("tensorflow", "tensorflow_datasets", "ml_collections", "tensorboardX", "google_crc32c"),
    *("bs4", "cv2", "cykooz_resizer", "h5py", "huggingface_hub", "jinja2", "matplotlib", "pyarrow"),
)

started = []  # `conftest` ends those that a test leaves behind.

new_process = functools.partial(subprocess.Popen, stdin=subprocess.DEVNULL, start_new_session=True)


class Task:
    def __init__(self, command, env=None, cwd=None, start=new_process):
        self._out, self._err = (tempfile.NamedTemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        self.process = start(
            list(map(str, command)),
            stdout=self._out,
            stderr=self._err,
            env=os.environ | {k: str(v) for k, v in (env or {}).items()},
            cwd=cwd or ROOT,
        )
        started.append(self)

    @property
    def out(self):
        self._out.seek(0)
        return self._out.read()

    @property
    def err(self):
        self._err.seek(0)
        return self._err.read()

    @property
    def code(self):
        return self.process.poll()

    @property
    def worker(self):
        return psutil.Process(self.process.pid).children()[0]

    def wait(self, seconds=DEADLINE):
        try:
            self.process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Still running:\n{self.out}\n{self.err}") from None
        return self

    def expect(self, code=0, seconds=DEADLINE):
        assert self.wait(seconds).code == code, f"{self.out}\n{self.err}"
        return self

    def survivors(self):
        """The living processes that it started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                ours = os.getsid(process.pid) == self.process.pid
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def end(self):
        self.process.kill()  # It may be too young to have its own session.
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait(30)


def rn50(*arguments, fault=None, env=None, cwd=None, storage=None, host=None):
    """`fault` is a call of a function in `faults.py`. `storage` is the fixture of that name."""
    program = [WRAPPER, fault] if fault else ["-m", "rn50"]
    start = functools.partial(preloaded.Fork, host=host) if env is None else new_process
    return Task([sys.executable, *program, *arguments], storage.env if storage else env, cwd, start)


def overrides(settings):
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]


def train(
    data,
    workdir,
    *arguments,
    config=TINY,
    fault=None,
    env=None,
    storage=None,
    host=None,
    **settings,
):
    """Settings are named with `__` for a dot."""
    flags = [f"--config={config}", f"--workdir={workdir}", f"--config.data.path={data}"]
    return rn50(
        "train",
        *flags,
        *overrides(settings),
        *arguments,
        fault=fault,
        env=env,
        storage=storage,
        host=host,
    )


def without(folder, *packages):
    """The environment of a program for which those packages are not installed."""
    folder.mkdir()
    for name in packages:
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError(name='{name}')")
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.getenv("PYTHONPATH")])])}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


def launch_flags(port, count, process):
    address = f"--coordinator_address=127.0.0.1:{port}"
    return [address, f"--num_processes={count}", f"--process_id={process}"]


def train_together(data, workdir, count=2, faults=None, **settings):
    port, faults = free_port(), faults or {}
    return [
        train(data, workdir, *launch_flags(port, count, n), fault=faults.get(n), **settings)
        for n in range(count)
    ]


def expect_all(tasks, code=0, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    return [task.expect(code, deadline - time.monotonic()) for task in tasks]


def wait_for(condition, *tasks, seconds=DEADLINE, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        report = "\n".join(task.out + task.err for task in tasks)
        assert time.monotonic() < deadline, f"Timed out:\n{report}"
        assert all(task.code is None for task in tasks) or condition(), f"Ended early:\n{report}"
        time.sleep(pause)
    return result


def release(flag):
    """Lets a paused run go on, once a signal that was sent by way of Slurm has surely arrived."""
    time.sleep(3)
    flag.unlink()


def rows(workdir, kind):
    path = workdir / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    parsed = [json.loads(line, parse_constant=_refuse) for line in whole_lines]
    return [row for row in parsed if row["kind"] == kind]


def losses(workdir):
    return [(row["step"], row["loss"]) for row in rows(workdir, "train")]


def status(workdir):
    return json.loads((workdir / "status.json").read_text())


def saved_steps(workdir):
    return files.saved_steps(Store(workdir))


def weights(workdir, step=None):
    """A checkpoint's arrays by name, read with Orbax alone."""
    import orbax.checkpoint as ocp
    from flax import traverse_util

    path = workdir / f"checkpoints/{step or saved_steps(workdir)[-1]}/state"
    return traverse_util.flatten_dict(ocp.StandardCheckpointer().restore(path), sep="/")


def assert_same_run(workdir, reference):
    """Bit for bit: the losses, the evaluations and the final state."""
    assert losses(workdir) == losses(reference) != []
    assert rows(workdir, "eval") == rows(reference, "eval") != []
    found, expected = weights(workdir), weights(reference)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert np.asarray(found[name]).tobytes() == np.asarray(array).tobytes(), name


def snapshot(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")
