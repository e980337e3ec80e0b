"""The part of the API that needs no JAX here, since the work has processes of its own."""

import contextlib
import io
import json
import numbers
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

import rn50
from rn50 import config_file
from rn50.buckets.paths import as_path
from rn50.config import Config, serialization, settings
from rn50.errors import InputError, RunError, StoppedError
from rn50.reporting import history, logger_threads
from rn50.weights.trained import Weights, flattened

PathLike = str | os.PathLike[str]


def load_config(config: Config | PathLike, **overrides: Any) -> Config:
    """That config with those settings changed, and checked. A `Config` is copied first."""

    if isinstance(config, Config):
        return config_file.changed(settings.copied(config), _by_key(overrides))
    return config_file.load(os.fspath(config), values=_by_key(overrides))


def train(config: Config | PathLike, workdir: PathLike, **overrides: Any) -> Path:
    """Trains, or resumes, as `rn50 train` does, and returns the run folder.

    The run has processes of its own, so it is safe beside JAX in yours. Loggers that come in a
    `Config` or an override stay in your process, and are called there.
    """
    loggers = overrides.get("loggers", config.loggers if isinstance(config, Config) else ())
    with contextlib.ExitStack() as stack:
        pipes = []
        if loggers:
            loggers = load_config(Config(), loggers=loggers).loggers  # Which checks them.
            pipes = [pipe := stack.enter_context(logger_threads.receiving(loggers))]
            overrides["loggers"] = [logger_threads.Forwarder(pipe, *n) for n in enumerate(loggers)]
        flags = stack.enter_context(_flags_for(config, overrides))
        _run(["train", *flags, f"--workdir={os.fspath(workdir)}"], sys.stdout, pipes)
    return as_path(workdir).expanduser().absolute()


def evaluate(
    weights: Weights | PathLike,
    data: PathLike,
    config: Config | PathLike | None = None,
    limit_classes: bool = False,
    split: str | None = None,
    against: Weights | PathLike | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """What `rn50 eval --json --per_class` gives. It has processes of its own, as `train` has."""
    if not isinstance(weights, str | os.PathLike):
        config, weights = config or weights._config, _stored_name(weights)
    given = [f"--weights={os.fspath(weights)}", f"--data={os.fspath(data)}"]
    given += ["--limit_classes"] * limit_classes + [f"--split={split}"] * bool(split)
    if against:
        other = against if isinstance(against, str | os.PathLike) else _stored_name(against)
        given.append(f"--against={os.fspath(other)}")
    with _flags_for(config or Config(), overrides) as flags:
        _run(["eval", *given, *flags, "--json", "--per_class"], printed := io.StringIO())
    return json.loads(printed.getvalue().splitlines()[-1])  # A config file may print too.


def read_metrics(workdir: PathLike) -> list[dict[str, Any]]:
    """The rows of a run's `metrics.jsonl`, also while it trains. `pandas.DataFrame` takes them."""

    return history.read_history(as_path(workdir).expanduser()).rows


def _stored_name(weights: Weights) -> str:
    """What another process can load these very weights by."""

    ours, stored = (
        flattened(w.variables).values() for w in (weights, rn50.load_weights(weights.origin))
    )
    if len(ours) != len(stored) or not all(map(np.array_equal, ours, stored)):
        raise InputError(
            f"These weights differ from those in {weights.origin}. Write them with rn50.export, "
            "and evaluate that file."
        )
    return weights.origin


def _by_key(overrides: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("__", "."): _as_setting(value) for name, value in overrides.items()}


def _as_setting(value: Any) -> Any:
    """A path as a string, and NumPy's numbers and any list of numbers as a flag would give them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if (
        isinstance(value, list | tuple)
        and value
        and all(isinstance(v, numbers.Real) for v in value)
    ):
        return tuple(map(_as_setting, value))
    return value


@contextlib.contextmanager
def _flags_for(config: Config | PathLike, overrides: dict[str, Any]) -> Iterator[list[str]]:
    """The flags that give another process this config. What no flag can say is pickled.

    An override is a flag wherever it can be, so that it wins over what weights bring.
    """
    plain = {key: value for key, value in _by_key(overrides).items() if settings.is_plain(value)}
    flags = [f"--config.{key}={value}" for key, value in plain.items()]
    if not isinstance(config, Config) and len(plain) == len(overrides):
        yield [f"--config={os.fspath(config)}", *flags]
        return
    with tempfile.TemporaryDirectory() as folder:
        yield [
            f"--config={serialization.write(load_config(config, **overrides), Path(folder))}",
            *flags,
        ]


def _run(arguments: list[str], out: IO[str], kept_open: Sequence[int] = ()) -> None:
    command = [sys.executable, "-m", "rn50", *arguments]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # rn50 may not be installed.
    pipe, said = subprocess.PIPE, list[str]()
    with subprocess.Popen(
        command, stdout=pipe, stderr=pipe, errors="replace", env=env, pass_fds=kept_open
    ) as run:
        # By way of Python's own streams, which is what a notebook shows.
        relays = [
            threading.Thread(target=_relay, args=(run.stdout, out, [])),
            threading.Thread(target=_relay, args=(run.stderr, sys.stderr, said)),
        ]
        for relay in relays:
            relay.start()
        try:
            run.wait()
        finally:
            run.terminate()  # After an interrupt, it saves and stops.
            for relay in relays:
                relay.join()
    if run.returncode:
        kinds = {kind.exit_code: kind for kind in (InputError, StoppedError)}
        cause = "".join(line for line in said if not line.startswith("Warning: ")).strip()
        raise kinds.get(run.returncode, RunError)(cause)


def _relay(source: IO[str], target: IO[str], kept: list[str]) -> None:
    for line in source:
        kept.append(line)
        target.write(line)
        target.flush()
