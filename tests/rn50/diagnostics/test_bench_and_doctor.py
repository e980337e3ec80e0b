import json
import sys

import numpy as np
import pytest

from benchmarks import gpu_check, steps
from rn50.commands import bench
from rn50.config import tuning
from rn50.diagnostics import tuner
from tests.support import jobs

TINY = f"--config={jobs.TINY}", "--config.data.path=synthetic"


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ((3, 2, 0, 3), "input"),
        ((1.8, 2, 0, 3.8), "input"),
        ((1, 2, 0.5, 2.1), "step"),
        ((1, 2, 1.5, 2), "all-reduce"),
    ],
)
def test_the_bottleneck(seconds, expected):
    parts = "input", "step", "all-reduce", "together"
    assert bench.bottleneck(dict(zip(parts, seconds, strict=True))) == expected


def test_only_a_device_well_under_the_median_is_an_outlier():
    rows = bench.device_rows([("a", [100, 130]), ("b", [91, 89, 100])], tolerance=10)
    assert [(row["host"], row["device"]) for row in rows if row["outlier"]] == [("b", 1)]


@pytest.mark.slow
def test_bench_names_a_slow_input():
    flags = f"--config={jobs.ONE_LAYER}", TINY[1], "--seconds=1", "--json"
    task = jobs.rn50("bench", *flags, fault="slow_reader(0.3)")
    result = json.loads(task.expect().out)
    assert result["bottleneck"] == "input"
    assert result["seconds_per_step"]["together"] > 0.25


def test_tuning_keeps_only_what_is_both_faster_and_right():
    class Form:
        """`folded_norm` is slow. `winograd` has a wrong gradient, and `pool_first` a wrong loss."""

        def __init__(self, chosen):
            self.chosen = chosen

        def first_step(self):
            return 2.0 + self.chosen.pool_first, np.array([1.0, self.chosen.winograd])

        def step_alone(self):
            return (
                9.0
                - 2 * self.chosen.fused_norm
                + self.chosen.folded_norm
                - 5 * self.chosen.winograd
            )

    def kept(usual):
        trials = tuner.search(tuning.choose(usual, "gpu"), Form, "bfloat16")
        return [str(trial.tuning) for trial in trials if trial.is_kept]

    assert kept("fused_norm,folded_norm") == ["plain", "fused_norm,folded_norm", "fused_norm"]
    assert kept("fused_norm,folded_norm,winograd") == ["plain", "fused_norm"]
    assert kept("fused_norm,pool_first") == ["plain", "fused_norm"]


@pytest.mark.slow
def test_tuning_ends_with_a_flag_that_a_run_takes_on_resuming(tmp_path):
    task = jobs.rn50("bench", *TINY, "--tune", "--seconds=0.1").expect()
    *_, flag = task.out.splitlines()
    assert flag.startswith("--config.model.tuning=")
    assert all(name in task.out for name in tuning.CPU.names)
    assert "WRONG" not in task.out
    jobs.train("synthetic", tmp_path, stop_at_step=1, model__tuning="plain").expect()
    assert "Resuming" in jobs.train("synthetic", tmp_path, flag, stop_at_step=2).expect().out


@pytest.mark.slow
def test_tuning_finds_a_hand_written_gradient_that_is_wrong():
    task = jobs.rn50(
        "bench", *TINY, "--tune", "--seconds=0.1", "--json", fault="spoil_fused_norm()"
    )
    result = json.loads(task.expect().out)
    assert [trial["right"] for trial in result["trials"]] == [True, False, False]
    assert result["flag"] == "--config.model.tuning=plain"


@pytest.mark.faults
def test_accepting_nodes_scales_and_fails_on_a_slow_device():
    flags, port = [*TINY, "--config.devices=2", "--seconds=1", "--accept"], jobs.free_port()
    tasks = [
        jobs.rn50("bench", *flags, "--json", *jobs.launch_flags(port, 2, n), fault=fault)
        for n, fault in enumerate([None, "slow_devices(0.2)"])
    ]
    leader, _ = jobs.expect_all(tasks, 1)
    assert "process 1, device 0" in leader.err
    assert [row["devices"] for row in json.loads(leader.out)["scaling"]] == [1, 2, 4]


@pytest.mark.faults
def test_nodes_that_need_a_fallback_are_not_accepted(tmp_path):
    flags = "--config.devices=2", "--config.network.check_timeout=20", "--seconds=1", "--accept"
    fault = f"hang_with_peer_to_peer('{tmp_path}', hangs=True)"
    task = jobs.rn50("bench", *TINY, *flags, "--tolerance=99", "--json", fault=fault).expect(1)
    assert "NCCL_P2P_DISABLE=1" in json.loads(task.out)["warning"]
    assert "only with a fallback" in task.err


def test_doctor_checks_everything_and_gives_each_problem_a_remedy(tmp_path):
    flags = "--config.devices=2", f"--config.data.path={tmp_path}", f"--workdir={tmp_path}/run"
    report = json.loads(jobs.rn50("doctor", TINY[0], *flags, "--json").expect(2).out)
    found = {finding["check"]: finding for finding in report["findings"]}
    assert found.keys() >= {
        "version",
        "cores",
        "shared memory",
        "locked memory",
        "interfaces",
        "NUMA",
    }
    assert [check for check in found if found[check]["level"] != "ok"] == ["data"]
    assert "Give a folder of class folders" in found["data"]["remedy"]
    assert "right sum" in found["all-reduce"]["found"]
    assert (report["fit"], list(tmp_path.iterdir())) == (False, [])


@pytest.mark.parametrize(
    ("setting", "named"),
    [("batchsize=8", "Did you mean"), ("group_size=5", "multiple"), ("model.freeze=x", "no such")],
)
def test_a_bad_setting_is_one_of_doctors_findings(setting, named, folders):
    flags = TINY[0], f"--config.data.path={folders}", f"--config.{setting}", "--json"
    findings = json.loads(jobs.rn50("doctor", *flags).expect(2).out)["findings"]
    (error,) = (finding for finding in findings if finding["level"] == "error")
    assert (error["check"], named in error["found"] + error["remedy"]) == ("config", True)
    assert {finding["check"] for finding in findings} >= {"cores", "data", "all-reduce"}


@pytest.mark.slow
def test_the_gpu_check_runs_on_cpu_at_a_tiny_size_with_only_jax_flax_optax_and_numpy(tmp_path):
    absent = (
        *jobs.NOT_IN_A_STOCK_CONTAINER,
        "psutil",
        "pynvml",
        "PIL",
        "torch",
        "platformdirs",
        "tenacity",
    )
    env = jobs.without(tmp_path / "absent", *absent)
    rows = "rn50", "float32", "torchvision", "mosaic", "cropping", "plain"
    flags = "--batch=4", "--size=64", "--steps=1", "--minutes=14", "--only", *rows
    task = jobs.Task([sys.executable, "benchmarks/gpu_check.py", *flags], env)
    _, ours, check, torch, mosaic, crop, plain = task.expect(seconds=870).out.splitlines()
    assert "images/s" in mosaic
    assert "images/s" in crop
    assert "images/s" in ours
    assert "passed" in check
    assert "images/s" in plain
    assert torch.endswith("torch is not installed")


def test_the_gpu_check_refuses_its_full_size_on_a_cpu_and_fails_if_a_row_crashes(tmp_path):
    command = [sys.executable, "benchmarks/gpu_check.py"]
    assert "JAX finds no GPU" in jobs.Task(command).expect(2).err
    (tmp_path / "torch.py").write_text("1 / 0")
    task = jobs.Task([*command, "--batch=8", "--only", "torch"], {"PYTHONPATH": tmp_path})
    assert task.expect(1).out.count("left out: failed") == 2


def test_the_gpu_check_takes_a_precision_that_the_card_has_and_ends_in_time():
    found = list(map(gpu_check.precision_for, ("7.0", "7.5", "8.0", "9.0", "10.0")))
    assert found == ["float16"] * 2 + ["bfloat16"] * 3
    command = [sys.executable, "benchmarks/gpu_check.py", "--batch=8", "--minutes=0.05"]
    _, *rows = jobs.Task(command).expect(1, seconds=60).out.splitlines()
    assert len(rows) > 10
    assert all(row.endswith("out of time") for row in rows)


def test_the_gpu_check_sees_a_small_layer_whose_gradient_is_lost():
    exact = [np.full(4, 100.0), np.ones(4)]
    errors = steps.gradient_errors([exact[0], np.zeros(4)], exact)
    assert errors["gradient_error"] < gpu_check.LIMITS["gradient_error"]
    assert errors["worst_layer_error"] == 1 > gpu_check.LIMITS["worst_layer_error"]
