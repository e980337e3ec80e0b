"""The real trainer on this machine's GPUs, the most telling test first.

Without a GPU the same code runs on the CPU at small sizes, and speeds are printed but not judged.
Every run lacks what a stock JAX container lacks.
"""

import contextlib
import json
import os
import statistics
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check, patterns
from benchmarks.harness import Contender, Runner, UnavailableError
from rn50.cluster import cuda
from rn50.cluster.cards import CARDS
from rn50.run_folder import metrics
from rn50.startup import environment
from rn50.store import Store
from tests.support import jobs

pytestmark = pytest.mark.gpu

GPUS = cuda.visible_gpus()
HARDWARE = GPUS[0].name if GPUS else "the CPU"
PLATFORM = {"platform": "gpu" if GPUS else "cpu", "devices": 1}
BEST = cuda.best_precision(GPUS[0].capability[0]) if GPUS else "bfloat16"
PRECISIONS = BEST, *sorted({"bfloat16", "float16", "float32"} - {BEST})
WATCHED = Path(__file__).with_name("watched.py")

SMALL = PLATFORM | {"data__resident": True, "data__crop_min_area": 0.5, "batch_size": 32}
SMALL |= {"group_size": 16, "steps": 60, "eval_every_epochs": 0, "checkpoint__every_steps": 20}
SMALL |= {"optimizer__learning_rate": 0.4, "data__validation_split": "test"}

BATCH, SIZE, LOGS, EVERY = (256, 224, 6, 20) if GPUS else (8, 32, 4, 2)
RESNET = PLATFORM | {"batch_size": BATCH, "group_size": min(BATCH, 32), "log_every": EVERY}
RESNET |= {"data__train_size": SIZE, "data__eval_size": SIZE, "device_batch_limit": BATCH}
RESNET |= {"data__resident": True, "data__validation_split": "test", "eval_every_epochs": 0}
RESNET |= {"steps": 10_000, "stop_at_step": LOGS * EVERY, "compile_ahead": False}
RESNET |= {"model__name": "resnet50" if GPUS else "resnet8"}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


@pytest.fixture(scope="module")
def stock(scratch):
    """The environment of a run."""
    env = jobs.without(scratch / "absent", *jobs.NOT_IN_A_STOCK_CONTAINER)
    env["RN50_CACHE"] = str(scratch / "cache")
    return env if GPUS else env | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


@pytest.fixture(scope="module")
def sharing(stock):
    """That of a run which leaves room on the card for others."""
    return stock | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@pytest.fixture(scope="module")
def stripes(scratch):
    return patterns.write(scratch / "stripes", train=512, test=128, side=20, classes=2)


@pytest.fixture(scope="module")
def large_stripes(scratch):
    sizes = {"side": SIZE * 8 // 7, "classes": 1000 if GPUS else 4, "distinct": 1}
    return patterns.write(scratch / "large", train=16 * BATCH, test=sizes["classes"], **sizes)


@pytest.fixture(scope="module")
def untimed(scratch, stripes, large_stripes, sharing):
    """What is not timed starts all at once, since compiling takes most of its time."""
    tasks = {
        name: jobs.train(stripes, scratch / name, env=sharing, precision=name, **SMALL)
        for name in PRECISIONS
    }
    work = min(BATCH, 64), SIZE, BEST, "resnet50" if GPUS else "resnet8"
    code = f"import json, benchmarks.steps as s; print(json.dumps(s.rn50_gradients(*{work})()))"
    environment.set_gpu_defaults(with_flags := dict(sharing))
    tasks["gradients"] = jobs.Task([sys.executable, "-c", code], with_flags)
    card = next((name for name in CARDS if name in HARDWARE.lower()), None) if GPUS else "h100"
    if card and cuda.jax_has_cuda():
        settings = jobs.overrides(RESNET | {"data__path": large_stripes})
        flags = "--config=rn50_1gpu", f"--gpu={card}", "--json", *settings
        tasks["plan"] = jobs.rn50("plan", *flags, env=sharing)
    return tasks


@pytest.fixture(scope="module")
def resnet_rows(scratch, large_stripes, stock, untimed):
    for task in untimed.values():
        task.wait()
    env = stock | {"WATCHED": "rn50_1gpu"}
    jobs.train(large_stripes, scratch / "resnet", config=WATCHED, env=env, **RESNET).expect()
    return list(map(json.loads, (scratch / "resnet/watched.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_learns(precision, untimed, scratch):
    assert (
        f"({GPUS[0].name if GPUS else 'CPU'}), precision {precision}"
        in untimed[precision].expect().out
    )
    (evaluation,) = jobs.rows(scratch / precision, "eval")
    assert (evaluation["count"], evaluation["top1"] > 0.9) == (128, True)


def test_the_gradients_are_those_of_float32(untimed):
    errors = json.loads(untimed["gradients"].expect().out)
    print(f"\n{BEST} against float32 on {HARDWARE}: {errors}")
    assert {
        key: errors[key] for key, limit in gpu_check.LIMITS.items() if not errors[key] <= limit
    } == {}


def test_a_killed_run_resumes_where_it_saved(stripes, sharing, untimed, tmp_path):
    untimed[BEST].wait()  # Its programs are then in the cache.
    settings = {"env": sharing, "precision": BEST, **SMALL}
    kill = "send('SIGKILL', 'after a save', to='both')"
    jobs.train(stripes, tmp_path, fault=kill, **settings).expect(-9)
    before = dict(jobs.losses(tmp_path))
    assert "Resuming from step 20" in jobs.train(stripes, tmp_path, **settings).expect().out
    after = dict(jobs.losses(tmp_path))
    assert list(after) == list(range(1, 61))
    # A GPU may sum a gradient in another order each time. The second loss has seen the momentum.
    assert [after[21], after[22]] == pytest.approx([before[21], before[22]], rel=2e-3)
    assert jobs.rows(tmp_path, "eval")[-1]["top1"] > 0.9


def test_plan_forecasts_the_memory_that_is_used(untimed, resnet_rows):
    if "plan" not in untimed:
        pytest.skip(f"rn50 plan needs the CUDA wheels, and one of the cards {', '.join(CARDS)}")
    forecast = json.loads(untimed["plan"].expect().out)["peak_memory_bytes"]
    used = resnet_rows[-1]["used"]
    print(f"\nForecast {forecast / 1e6:,.0f} MB, and used {used / 1e6:,.0f} MB on {HARDWARE}")
    if GPUS:  # The forecast leaves 1 GiB for cuDNN beside it.
        assert 0.75 * forecast <= used <= forecast + 2**30
    else:  # A CPU tells only of the arrays that last.
        assert 16 * BATCH * 3 * SIZE**2 < used < forecast


def test_airbench_takes_under_two_seconds_after_compiling(scratch, stock, untimed):
    for task in untimed.values():
        task.wait()
    train, test, small = 50_000, 10_000, {}
    if not GPUS:
        train, test, small = 40, 40, {"batch_size": 8, "group_size": 8, "steps": 3}
    data = patterns.write(scratch / "cifar", train, test, side=32, classes=10, distinct=100)
    workdir = scratch / "airbench"
    jobs.train(
        data, workdir, config="airbench94", env=stock, compile_ahead=False, **PLATFORM, **small
    ).expect()
    (evaluation,), spent = jobs.rows(workdir, "eval"), metrics.read_seconds(Store(workdir))
    # The first step and the first batch of the five count as compiling.
    steps = evaluation["step"]
    seconds = (spent["step"] + spent["input"]) * steps / (steps - 1) + spent["evaluating"] * 5 / 4
    print(f"\nairbench94: {steps} steps and the evaluation took {seconds:.2f} s on {HARDWARE}")
    assert evaluation["count"] == test
    if GPUS:
        assert evaluation["top1"] > 0.9
    if "H100" in HARDWARE or "H200" in HARDWARE:
        assert seconds < 2


@pytest.mark.parametrize("optimizer", ["sgd", "lamb"])
def test_two_processes_reach_a_checkpoint_from_a_cold_cache(optimizer, stripes, stock, tmp_path):
    if len(GPUS) == 1:
        pytest.skip("needs two cards")
    job = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
    job |= {"MASTER_PORT": jobs.free_port(), "RN50_CACHE": tmp_path / "cache"}
    settings = SMALL | {"devices": 2, "stop_at_step": 40, "optimizer__name": optimizer}
    settings["optimizer__learning_rate"] = 0.05
    envs = (stock | job | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(2))
    jobs.expect_all([jobs.train(stripes, tmp_path / "run", env=env, **settings) for env in envs])
    assert jobs.saved_steps(tmp_path / "run") == [20, 40]
    (_, first), *_, (_, last) = jobs.losses(tmp_path / "run")
    assert last < first


def test_the_resident_loop_outruns_the_bare_step_of_torch_compile(resnet_rows):
    _, first, *_, last, _ = resnet_rows  # Those at the ends wait for compiling and for saving.
    ours = BATCH * (last["step"] - first["step"]) / (last["time"] - first["time"])
    print(f"\nrn50's whole loop: {ours:,.0f} images/s on {HARDWARE}")
    python = next(filter(os.path.exists, [os.getenv("TORCH_PYTHON", ""), sys.executable]))
    work = {"batch": BATCH, "size": SIZE, "steps": EVERY, "precision": BEST if GPUS else "float32"}
    work |= {"device": "cuda", "compiled": True} if GPUS else {}
    peer = Contender("torchvision", "benchmarks.steps:torchvision", work, python)
    with contextlib.closing(Runner(peer)) as runner:
        try:
            runner.time_round(jobs.DEADLINE)
        except UnavailableError as error:
            if "not installed" not in str(error):
                raise
            pytest.skip(str(error))
        theirs = statistics.median(runner.time_round().per_second for _ in range(3))
    print(f"torchvision's bare step: {theirs:,.0f} images/s, so rn50 is {ours / theirs:.2f}x")
    assert ours / theirs >= 1.15 if GPUS else ours > 0
