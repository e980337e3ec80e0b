"""What decoded squares gain and lose. Each prepares its data in a temporary folder.

python -m benchmarks.squares speed --photos=DIR      images a CPU-second, and memory
python -m benchmarks.squares gil --photos=DIR        time that holds the GIL, by py-spy
python -m benchmarks.squares cold --photos=DIR       reading a store that is not in the page cache
python -m benchmarks.squares fidelity --data=DIR     how many crops a trained model gets right

For `fidelity`, DIR has a folder of photos for each of some ImageNet synsets.
"""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import inputs
from benchmarks.harness import Contender, Runner, show

_IMAGES = 8192  # 1.6 GB of squares, which is far more than a processor's cache.
_SAMPLES_A_SECOND = 500


def speed(options: argparse.Namespace, scratch: Path) -> None:
    """Times batches of squares, and prints the resident memory after each round."""
    prepared = inputs.prepare(options.photos, _IMAGES, scratch / "squares", "--decoded_side=256")
    for batch in (256, 2048):
        with contextlib.closing(Runner(_squares(prepared, batch))) as runner:
            runner.time_round()
            rounds = [
                (runner.time_round(), psutil.Process(runner.pid).memory_info().rss / 1e6)
                for _ in range(options.rounds)
            ]
        show("Images a CPU-second", {f"batch of {batch}": [t.per_cpu_second for t, _ in rounds]})
        print("  Resident MB after each round:", *(f"{size:.0f}" for _, size in rounds))


def gil(options: argparse.Namespace, scratch: Path) -> None:
    """Prints the time that each image holds the GIL, as py-spy samples it from outside.

    py-spy has a core to itself, or it would push the holder aside and lengthen what it measures.
    """
    first, *_, last = sorted(os.sched_getaffinity(0))
    prepared = inputs.prepare(options.photos, _IMAGES, scratch / "squares", "--decoded_side=256")
    work = {"folder": options.photos, "count": 1024}
    os.sched_setaffinity(0, [first])
    print("Microseconds an image that hold the GIL")
    for contender in (
        _squares(prepared, 2048),
        _squares(prepared, 256),
        Contender("JPEG, plain", "benchmarks.inputs:rn50", work),
        Contender("JPEG, antialiased", "benchmarks.inputs:rn50", work | {"antialias": True}),
        Contender("JPEG, decoder processes", "benchmarks.inputs:rn50", work | {"cores": 5}),
    ):
        with contextlib.closing(Runner(contender)) as runner:
            runner.time_round()
            spy = [f"{Path(sys.executable).parent}/py-spy", "record", f"--pid={runner.pid}"]
            spy += ["--gil", "--nonblocking", "--format=raw", f"--output={scratch}/samples"]
            seconds, images, spent = 3 * options.rounds, 0, 0.0
            spy += [f"--rate={_SAMPLES_A_SECOND}", f"--duration={seconds}"]
            pinned = ["taskset", "-c", str(last), *spy]
            with subprocess.Popen(pinned, stdout=subprocess.DEVNULL) as sampler:
                while sampler.poll() is None:
                    count, wall, _ = runner.ask()
                    images, spent = images + count, spent + wall
        stacks = (scratch / "samples").read_text().splitlines()
        held = sum(int(line.rpartition(" ")[2]) for line in stacks) / _SAMPLES_A_SECOND / seconds
        print(f"  {contender.name:<28}{1e6 * held * spent / images:>8.1f}")


def cold(options: argparse.Namespace, scratch: Path) -> None:
    """Times random reads of a store that is not in the page cache."""
    from input_pipeline.indexing import sources
    from input_pipeline.loading import square_store

    prepared = inputs.prepare(options.photos, _IMAGES, scratch / "squares", "--decoded_side=256")
    folder = Path(prepared, square_store.FOLDER)
    squares = square_store.Squares.open(folder, sources.locate(prepared).index(None).train)
    with (folder / square_store.PIXELS).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    wanted = np.random.default_rng(0).permutation(_IMAGES)[:2048]
    before, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
    for examples in wanted.reshape(-1, 256):
        squares.read(examples, upright=False)
    rate = len(wanted) / (time.perf_counter() - start)
    fetched = psutil.Process().io_counters().read_bytes - before
    excess = fetched / (len(wanted) * squares.square_bytes)
    print(f"One thread reads {rate:,.0f} squares a second, and fetches {excess:.2f}x their bytes.")


def fidelity(options: argparse.Namespace, scratch: Path) -> None:
    """Counts how many of the same crops a trained model gets right, from each source."""
    import jax

    import rn50
    from input_pipeline.indexing import sources
    from input_pipeline.preparing import dataset_writer
    from rn50.config import Config, DataConfig
    from rn50.data.batches import StreamedBatches
    from rn50.parallel import cropping
    from rn50.resolve import resolve
    from rn50.startup.devices import assumed

    weights, batch = rn50.load_weights("hf:timm/resnet18.a1_in1k"), 100
    mean, std = (255 * np.float32(weights.settings[f"data.{key}"]) for key in ("mean", "std"))
    logits_of = jax.jit(functools.partial(weights.model.apply, weights.variables, train=False))

    def right(folder: Path, size: int, from_squares: bool) -> int:
        data = DataConfig(path=str(folder), antialias=True, decoded_max_size=size * from_squares)
        data.train_size = size
        config = Config(batch_size=batch, group_size=batch, data=data)
        run = resolve(config, devices=assumed(config))
        assert bool(run.dataset.squares) == from_squares
        places = np.array([weights.classes.index(name) for name in run.spec.classes])
        batches = StreamedBatches(config, run.dataset, run.layout, 2)
        stream = batches.training(range(options.crops // batch), size)
        return sum(
            int(np.sum(logits_of((images[0, 0, 0] - mean) / std).argmax(-1) == places[labels]))
            for images, labels, _ in (cropping.as_batch(jax.device_put(own)) for own in stream)
        )

    folders = {side: scratch / str(side) for side in (320, 256, 192)}
    for side, folder in folders.items():
        dataset_writer.prepare(sources.locate(options.data), folder, cores=2, decoded_side=side)
    print(f"Right, of {options.crops:,}: the originals, then squares of", *folders)
    for size in (96, 128, 176):
        counts = [
            right(folders[256], size, False),
            *(right(f, size, True) for f in folders.values()),
        ]
        print(f"{size:>5} px", *(f"{count:>6}" for count in counts), flush=True)


def _squares(prepared: str, batch: int) -> Contender:
    work = {"prepared": prepared, "batch": batch, "steps": 4 * _IMAGES // batch}
    return Contender(f"squares, batch of {batch}", "benchmarks.inputs:rn50_squares", work)


def main() -> None:
    """Takes the measurement that the command line names."""
    measures = {"speed": speed, "gil": gil, "cold": cold, "fidelity": fidelity}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=measures)
    parser.add_argument("--photos", type=os.path.abspath, help="a folder of JPEG files")
    parser.add_argument("--data", type=os.path.abspath, help="a folder of synset folders")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--crops", type=int, default=1000)
    options = parser.parse_args()
    needed = "data" if options.what == "fidelity" else "photos"
    if not os.path.isdir(getattr(options, needed) or ""):
        parser.error(f"{options.what} needs --{needed}, a folder")
    with tempfile.TemporaryDirectory() as scratch:
        measures[options.what](options, Path(scratch))


if __name__ == "__main__":
    main()
