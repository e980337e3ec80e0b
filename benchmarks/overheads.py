"""What rn50 spends around the step. All but `host` run ResNet-50 on the CPU.

python -m benchmarks.overheads dispatch    host time to launch a step, in two processes
python -m benchmarks.overheads loop        the whole loop on synthetic data, against the bare step
python -m benchmarks.overheads host        the whole loop around an empty step, against its dispatch
python -m benchmarks.overheads restart --data=DIR     time to the first step, against a cold start
python -m benchmarks.overheads resize --data=DIR      the stall at a change of size, and of source
python -m benchmarks.overheads predict --data=PHOTO   `rn50.predict`, against the bare pass
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import patterns
from benchmarks.harness import ROOT, Contender, Runner, show
from benchmarks.steps import update_of
from rn50.cluster.allocator import HUGE_PAGES
from rn50.config import tuning

_DEADLINE = 900
_EMPTY = "benchmarks/empty_step.py"


def dispatch(options: argparse.Namespace) -> None:
    """Times the launch of a step, with the state in flat buffers and as a named tree."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    code = f"from benchmarks.overheads import _dispatch; _dispatch('{address}', {{}})"
    with _running("-c", code.format(1)), _running("-c", code.format(0)) as leader:
        lines = leader.communicate(timeout=_DEADLINE)[0].splitlines()
    show("Host milliseconds to launch a step", json.loads(lines[-1]))


def _dispatch(address: str, process: int) -> None:
    """Launches ResNet-50's state through pmap, with next to nothing to compute.

    XLA runs a CPU program with collectives on the calling thread, so a real step's time would hide
    the host's.
    """
    import jax
    import numpy as np

    from rn50.config import Config
    from rn50.parallel.reduction import AXIS
    from rn50.parallel.replicas import Replicas
    from rn50.parallel.state import DeviceBatch, TrainState
    from rn50.startup import runtime
    from rn50.startup.devices import Devices
    from rn50.training.step import StepMetrics

    coordinator = runtime.Coordinator(address, process, 2, "127.0.0.1")
    devices = runtime.start(Devices("cpu", (0, 1), "CPU", "float32", processes=2), coordinator)
    shapes = update_of(Config(), 1000, 1_281_167, "float32").state_shapes
    replicas = Replicas(shapes, devices)
    named = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    images = np.zeros((2, 1, 8, 32, 224, 224, 3), np.uint8)
    batch = replicas.place((images, np.zeros(images.shape[:4], np.int32)))

    def step(state: TrainState, batch: DeviceBatch) -> tuple[TrainState, StepMetrics]:
        return state, StepMetrics(
            batch.labels.mean(), batch.images[0, 0, 0, 0, 0, 0] / 2, batch.labels.any(), {}
        )

    unpacked = jax.pmap(step, AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0)
    forms = {
        "rn50": (replicas.updating(step), replicas.put(named)),
        "named tree": (unpacked, named),
    }
    times: dict[str, list[float]] = {name: [] for name in forms}
    for _ in range(33):
        for name, (mapped, state) in forms.items():
            start = time.perf_counter()
            state, _ = mapped(state, batch)
            times[name].append(1e3 * (time.perf_counter() - start))
            forms[name] = mapped, jax.block_until_ready(state)
    print(json.dumps({name: values[3:] for name, values in times.items()}), flush=True)
    jax.distributed.shutdown()


def loop(options: argparse.Namespace) -> None:
    """Times the whole training loop on synthetic data, against the bare step."""
    steps, every = 32, 8
    work = {"batch": options.batch, "size": options.size, "steps": steps - every}
    work |= {"precision": "float32", "tuning": str(tuning.CPU)}
    bare = Contender("bare", "benchmarks.steps:rn50", work, env=HUGE_PAGES)
    speeds: dict[str, list[float]] = {"the whole loop": [], "the bare step": []}
    with contextlib.closing(Runner(bare)) as runner:
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                flags = f"--config.stop_at_step={steps}", f"--config.log_every={every}"
                with _training(options, "synthetic", folder, *flags) as run:
                    # By this clock, and not by the run's own account of its speed.
                    logged = [time.perf_counter() for _ in _step_lines(run)]
            # The last line comes early, since no further step is launched before it.
            seconds = (logged[-2] - logged[0]) / (len(logged) - 2)
            speeds["the whole loop"].append(every * options.batch / seconds)
            runner.time_round()  # Untimed, like the loop's first steps.
            speeds["the bare step"].append(runner.time_round().per_second)
    show("Images a second", speeds)


def host(options: argparse.Namespace) -> None:
    """Times the resident loop around an empty step, against launching that step and nothing else.

    A CPU's real step would hide the host's work, and so would the loss over 1,000 classes.
    """
    with tempfile.TemporaryDirectory() as small:
        patterns.write(Path(small), train=6400, test=0, side=2, classes=2)
        for title, data, size, classes in (
            ("synthetic images of 224 px in 1,000 classes", "synthetic", 224, 1000),
            ("real images of 2 px in 2 classes", f"{small}/train", 2, 2),
        ):
            options.size = size
            show(f"Milliseconds a step, with {title}\n", _host_times(options, data, classes))


def _host_times(options: argparse.Namespace, data: str, classes: int) -> dict[str, list[float]]:
    every, batch = 1000, 256
    flags = [f"--config.batch_size={batch}", "--config.group_size=32", "--config.data.resident"]
    flags += [f"--config.log_every={every}", f"--config.stop_at_step={3 * every}"]
    flags += [f"--config.data.eval_size={options.size}", f"--config.steps={100 * every}"]
    work = {"batch": batch, "size": options.size, "steps": 2 * every, "precision": "float32"}
    work |= {"tuning": "auto", "recipe": _EMPTY, "classes": classes}
    bare = Contender("bare", "benchmarks.steps:rn50", work, env=HUGE_PAGES)
    times: dict[str, list[float]] = {"the whole loop": [], "the bare dispatch": []}
    with contextlib.closing(Runner(bare)) as runner:
        runner.time_round()
        for _ in range(options.rounds):
            with (
                tempfile.TemporaryDirectory() as folder,
                _training(options, data, folder, *flags, config=_EMPTY) as run,
            ):
                first, _, last = (time.perf_counter() for _ in _step_lines(run))
            times["the whole loop"].append(1e3 * (last - first) / (2 * every))
            times["the bare dispatch"].append(1e3 * batch / runner.time_round().per_second)
    return times


def restart(options: argparse.Namespace) -> None:
    """Times a resumed run to its first step, against a start with empty caches."""
    seconds: dict[str, list[float]] = {"a restart": [], "a cold start": []}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["RN50_CACHE"] = f"{folder}/cache"
            for step, name in ((1, "a cold start"), (2, "a restart")):
                start = time.perf_counter()
                flags = f"--config.stop_at_step={step}", "--config.log_every=1"
                with _training(options, options.data, f"{folder}/run", *flags) as run:
                    seconds[name] += [time.perf_counter() - start for _ in _step_lines(run)]
    show("Seconds to the end of the first step", seconds)


def resize(options: argparse.Namespace) -> None:
    """Times the stall at a change of size, with and without compiling ahead.

    The compile cache is empty, and the first size lasts long enough to compile the second.
    """
    change, around, steady = 200, 4, 12
    first = options.size * 3 // 4
    settings = {"steps": 2 * change, "stop_at_step": change + 2 * around + steady, "log_every": 1}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    flags += [f"--config.data.early_sizes=({first},)", f"--config.data.decoded_max_size={first}"]
    flags += ["--config.data.early_fraction=0.5", "--config.eval_every_epochs=0"]
    stalls: dict[str, list[float]] = {"compiling ahead": [], "compiling at the change": []}
    totals: dict[str, list[float]] = {name: [] for name in stalls}
    for _, (name, ahead) in itertools.product(
        range(options.rounds), zip(stalls, (True, False), strict=True)
    ):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["RN50_CACHE"] = f"{folder}/cache"
            own = *flags, f"--config.compile_ahead={ahead}", "--config.optimizer.learning_rate=0"
            with _training(options, options.data, f"{folder}/run", *own) as run:
                ends = [0.0, *(time.perf_counter() for _ in _step_lines(run))]
        # Lines come a few steps late, so a span around the change is set against steady steps.
        before, after = change - around, change + around
        usual = (ends[before] - ends[before - steady] + ends[after + steady] - ends[after]) / steady
        stalls[name].append(ends[after] - ends[before] - around * usual)
        totals[name].append(ends[-1] - ends[1])
    show("Seconds lost at the change", stalls)
    show("Seconds from the first step to the last", totals)


def predict(options: argparse.Namespace) -> None:
    """Times later calls of `rn50.predict` and `rn50.embed` on one image, against the bare pass."""
    import jax
    import numpy as np
    from PIL import Image

    import rn50
    from rn50.inference.predict import ForwardPass

    weights = rn50.load_weights(options.weights)
    photo, size = Image.open(options.data).convert("RGB"), weights.settings["data.eval_size"]
    plain = jax.jit(functools.partial(weights.model.apply, train=False))
    tuned = ForwardPass.kept_for(weights).compiled
    variables, pixels = jax.device_put((weights.variables, np.zeros((1, size, size, 3), np.uint8)))
    floats = pixels.astype(np.float32)
    calls = {
        "the bare forward pass": lambda: jax.block_until_ready(tuned(variables, pixels)),
        "the same with no speed-ups": lambda: plain(variables, floats).block_until_ready(),
        "predict, a PIL image": lambda: rn50.predict(weights, photo),
        "predict, a file": lambda: rn50.predict(weights, options.data),
        "predict, weights by name": lambda: rn50.predict(options.weights, options.data),
        "embed, a PIL image": lambda: rn50.embed(weights, photo),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(1 + options.rounds), calls.items()):
        start = time.perf_counter()
        call()
        times[name].append(1e3 * (time.perf_counter() - start))
    show("Milliseconds a call", {name: values[1:] for name, values in times.items()})


def _training(
    options: argparse.Namespace, data: str, folder: str, *flags: str, config: str = "rn50_1gpu"
) -> contextlib.AbstractContextManager[subprocess.Popen[str]]:
    settings = {"platform": "cpu", "devices": 1, "data.path": data, "data.train_size": options.size}
    settings |= {"batch_size": options.batch, "group_size": options.batch}
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    return _running("train.py", f"--config={config}", f"--workdir={folder}", *overrides, *flags)


def _step_lines(run: subprocess.Popen[str]) -> Iterator[str]:
    yield from (line for line in run.stdout or () if line.startswith("step"))
    if run.wait(_DEADLINE):
        sys.exit(run.returncode)


@contextlib.contextmanager
def _running(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    start = functools.partial(subprocess.Popen, stdout=subprocess.PIPE, text=True, cwd=ROOT)
    with start([sys.executable, *arguments]) as process:
        try:
            yield process
        finally:
            process.kill()


def main() -> None:
    """Takes the measurement that the command line names."""
    measures = {
        "dispatch": dispatch,
        "loop": loop,
        "host": host,
        "restart": restart,
        "resize": resize,
        "predict": predict,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=measures)
    parser.add_argument("--data", type=lambda path: str(Path(path).resolve()), default=None)
    parser.add_argument("--weights", default="hf:timm/resnet50.a1_in1k")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--size", type=int, default=224)
    options = parser.parse_args()
    options.data = options.data or "synthetic"
    measures[options.what](options)


if __name__ == "__main__":
    main()
