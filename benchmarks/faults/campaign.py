"""Puts seeded faults into small real jobs, and checks that no run is lost.

    python -m benchmarks.faults --count=1000 --seed=0

Each run has up to three hosts on a private network, and takes several faults. After each, the job
must train on, or end within its deadline with the right exit codes and cause, and leave no process.
The same command is then run again. In the end, the run must have the losses and the best checkpoint
of an unbroken one.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.faults import kinds, network, network_kinds
from benchmarks.faults.job import BrokenPromiseError
from benchmarks.faults.victim import FinishedError, Shape, Victim
from rn50.startup import environment

_FAULTS_A_RUN = 6
_RESIDENT_AND_GROWING = "data.resident=True", "data.early_sizes=(4,)", "data.early_fraction=0.4"
_SHAPES = {Shape(1): 3, Shape(2): 2, Shape(2, 2, _RESIDENT_AND_GROWING): 1}  # With their weights.


class Result(NamedTuple):
    """The kinds of fault that landed in one run, and the report of any broken promise."""

    landed: list[str]
    failure: str | None


def one_run(folder: Path, seed: int, count: int) -> Result:
    """Puts up to that many faults into a new run. Fewer land if it finishes first."""
    rng, story, landed = random.Random(seed), list[str](), list[str]()
    scratch = Path(tempfile.mkdtemp(prefix=f"seed-{seed}-", dir=folder))
    (shape,) = rng.choices(list(_SHAPES), list(_SHAPES.values()))
    victim = Victim(scratch, folder / "data", shape, rng)
    weights = kinds.WEIGHTS | (network_kinds.WEIGHTS if shape.processes > 1 else {})
    if shape.settings:
        del weights[kinds.unreadable_data]  # It reads its data only as it starts.
    try:
        with contextlib.suppress(FinishedError):
            for kind in rng.choices(list(weights), list(weights.values()), k=count):
                kind(victim, story.append)
                landed.append(kind.__name__)
        story.append("the end of the run")
        victim.require_same_end_as(_unbroken_folder(folder, shape) / "run")
    except BrokenPromiseError as error:
        said = victim.running.said if victim.running else victim.last_said
        report = [
            f"FAILED: {error}",
            f"  After: {'; '.join(story)}",
            f"  Repeat it with --seed={seed} --count={count}. Its files are in {scratch}.",
            *(f"  Process {n} said:\n{output[-1500:]}" for n, output in enumerate(said)),
        ]
        return Result(landed, "\n".join(report))
    finally:
        victim.close()
    shutil.rmtree(scratch)
    print(f"Seed {seed}: {'; '.join(story)}.", flush=True)
    return Result(landed, None)


def _unbroken_folder(folder: Path, shape: Shape) -> Path:
    return folder / f"unbroken-{shape.processes}x{shape.devices}"


def _unbroken_run(folder: Path, shape: Shape) -> None:
    (scratch := _unbroken_folder(folder, shape)).mkdir()
    with contextlib.closing(Victim(scratch, folder / "data", shape, random.Random())) as victim:
        victim.require_same_end_as(scratch / "run")


def _write_data(root: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in (("train", 70), ("val", 24)):
        for number in range(count):
            pixels = rng.integers(0, 220, (12, 12, 3), np.uint8)
            pixels[..., number % 3] += 30
            (path := root / f"{split}/{number % 3}/{number}.png").parent.mkdir(0o777, True, True)
            Image.fromarray(pixels).save(path)


def _campaign(folder: Path, count: int, seed: int, at_once: int) -> list[Result]:
    _write_data(folder / "data")
    results, seeds = list[Result](), itertools.count(seed)
    with ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(_unbroken_run, folder), _SHAPES))
        while (left := count - sum(len(result.landed) for result in results)) > 0:
            counts = [min(_FAULTS_A_RUN, rest) for rest in range(left, 0, -_FAULTS_A_RUN)]
            runs = [pool.submit(one_run, folder, next(seeds), each) for each in counts]
            for run in runs:
                results.append(run.result())
                if results[-1].failure:
                    print(results[-1].failure, flush=True)
            if any(result.failure for result in results):
                break
    return results


def main() -> None:
    """Runs the campaign that the command line asks for. Exits 1 if a promise was broken."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.faults",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--count", type=int, default=30, help="of faults")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--at_once", type=int, default=2, help="runs")
    options = parser.parse_args()
    if not shutil.which("cc"):
        parser.error("it needs a C compiler, to build the library that makes storage fail")
    if reason := network.lacks():
        parser.error(f"the hosts cannot have a network of their own: {reason}")

    folder = Path(tempfile.mkdtemp(prefix="rn50-faults-")).resolve()
    environment.set_defaults()
    os.environ.update(RN50_CACHE=str(folder / "cache"), JAX_PLATFORMS="cpu")
    results = _campaign(folder, options.count, options.seed, options.at_once)
    landed = collections.Counter(kind for result in results for kind in result.landed)
    failures = sum(bool(result.failure) for result in results)
    print(", ".join(f"{kind} {count}" for kind, count in landed.most_common()))
    print(f"{landed.total()} faults were survived in {len(results)} runs. {failures} runs failed.")
    if failures:
        sys.exit(1)
    shutil.rmtree(folder)
