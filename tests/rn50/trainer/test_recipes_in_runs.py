"""The features that reach past the step: into the loop, the checkpoints and other processes."""

import json
import re

import jax
import numpy as np
import pytest

from rn50.weights import loading
from tests.support import data, jobs

EXAMPLE = data.ROOT / "examples/own_network.py"


@pytest.mark.slow
def test_sizes_ema_repeats_and_mixing_resume_bit_for_bit_and_each_size_compiles_once(
    folders, tmp_path
):
    settings = {"data__early_sizes": "(8,)", "data__early_fraction": 0.5, "data__repeats": 2}
    settings |= {"ema__decay": 0.5, "augment__mixup_alpha": 0.5, "optimizer__name": "lamb"}
    settings |= {"config": jobs.ONE_LAYER}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    jobs.train(folders, whole, fault="log_compiles_and_await(2)", **settings).expect()
    log = (whole / "logs/process-0.log").read_text()
    # The largest size is tried first, while the precompiler's thread has the other.
    assert sorted(re.findall(r"Compiling .*uint8\[1,1,4,4,(\d+),", log)) == ["16", "16", "8"]
    assert re.findall("Compiled (.*) ahead", log) == ["the step at 8 px", "the evaluation"]
    for stop in (5, None):
        jobs.train(folders, parts, stop_at_step=stop, **settings).expect()
    jobs.assert_same_run(parts, whole)

    last = jobs.rows(whole, "eval")[-1]
    flags = f"--weights={whole}:12:ema", f"--data={folders}", f"--config={jobs.ONE_LAYER}"
    task = jobs.rn50("eval", *flags, "--json").expect()
    assert json.loads(task.out)["loss"] == pytest.approx(last["ema_loss"], abs=1e-6)
    assert abs(last["loss"] - last["ema_loss"]) > 1e-5


@pytest.mark.faults
@pytest.mark.parametrize("rule", ["bsp", "easgd"])
def test_in_two_processes_too_what_was_compiled_ahead_is_what_runs(rule, folders, tmp_path):
    if jax.__version_info__ >= (0, 11):
        pytest.skip("processes on CPUs do not compile ahead with this JAX")
    settings = {"data__early_sizes": "(12,)", "data__early_fraction": 0.5, "sync__rule": rule}
    settings |= {"config": EXAMPLE, "batch_size": 16, "group_size": 4, "steps": 8, "devices": 1}
    settings |= {"data__train_size": 16, "data__eval_size": 16, "eval_every_epochs": 0}
    faults = dict.fromkeys((0, 1), "log_compiles_and_await(2)")
    jobs.expect_all(jobs.train_together(folders, tmp_path, faults=faults, **settings))
    log = (tmp_path / "logs/process-1.log").read_text()
    assert sorted(re.findall(r"Compiling .*uint8\[2,1,2,4,(\d+),", log)) == ["12", "16", "16"]


def test_reaching_the_target_finishes_the_run_for_good(folders, reference, tmp_path):
    target = jobs.rows(reference, "eval")[0]["top1"]
    assert (
        "8 steps, which reached" in jobs.train(folders, tmp_path, target_top1=target).expect().out
    )
    assert (jobs.status(tmp_path)["state"], jobs.saved_steps(tmp_path)[-1]) == ("finished", 8)
    assert "already finished" in jobs.train(folders, tmp_path, target_top1=target).expect().out


@pytest.mark.faults
@pytest.mark.parametrize(
    ("rule", "config"), [("easgd", jobs.ONE_LAYER), ("gosgd", EXAMPLE)], ids=["easgd", "gosgd"]
)
def test_replicas_span_hosts_resume_bit_for_bit_and_restart_from_the_consensus(
    rule, config, folders, tmp_path
):
    settings = {
        "config": config,
        "sync__rule": rule,
        "sync__every_steps": 2,
        "sync__probability": 0.3,
    }
    settings |= {
        "batch_size": 16,
        "group_size": 4,
        "steps": 8,
        "log_every": 1,
        "optimizer__learning_rate": 0.08,
    }
    whole, parts, local = (tmp_path / name for name in ("whole", "parts", "local"))
    jobs.expect_all(jobs.train_together(folders, whole, devices=2, **settings))
    for stop in (3, None):
        jobs.expect_all(
            jobs.train_together(folders, parts, devices=2, stop_at_step=stop, **settings)
        )
    jobs.assert_same_run(parts, whole)

    jobs.train(folders, local, devices=4, stop_at_step=6, **settings).expect()
    np.testing.assert_allclose(jobs.losses(local), jobs.losses(whole)[:6], atol=1e-4)
    stored, name = jobs.weights(local), "params/head/kernel"
    consensus = (
        stored[f"workers/{name}".replace("params", "sync/centre")][0]
        if rule == "easgd"
        else (np.tensordot(stored["workers/sync/weight"], stored[f"workers/{name}"], 1))
    )
    found = loading.load(f"{local}:6").variables["params"]["head"]["kernel"]
    np.testing.assert_allclose(found, consensus, atol=1e-7)
    assert (
        "start from its consensus" in jobs.train(folders, local, devices=2, **settings).expect().err
    )


@pytest.mark.slow
def test_the_worked_example_trains_and_its_weights_need_its_config_file(folders, tmp_path):
    task = jobs.train(folders, tmp_path / "run", config=EXAMPLE, steps=2).expect()
    assert "SmallNet, 23,891 parameters" in task.out
    flags = f"--weights={tmp_path}/run", f"--data={folders}", "--json"
    assert "Give that file as the config" in jobs.rn50("eval", *flags).expect(2).err
    found = json.loads(jobs.rn50("eval", *flags, f"--config={EXAMPLE}").expect().out)
    assert found["loss"] == pytest.approx(jobs.rows(tmp_path / "run", "eval")[-1]["loss"], abs=1e-6)


def test_init_from_brings_its_network_and_a_resume_needs_the_weights_no_longer(
    folders, reference, tmp_path
):
    (link := tmp_path / "weights").symlink_to(reference)
    settings = {
        "config": "finetune",
        "init_from": f"{link}:12",
        "steps": 2,
        "model__freeze": "backbone",
    }
    settings |= {"data__train_size": 16, "data__eval_size": 16}
    assert (
        "resnet8" in jobs.train(folders, tmp_path / "run", stop_at_step=1, **settings).expect().out
    )
    link.unlink()
    jobs.train(folders, tmp_path / "run", **settings).expect()
    before, after = jobs.weights(reference), jobs.weights(tmp_path / "run")
    changed = [
        n for n in before if n.startswith(("params", "batch")) and (before[n] != after[n]).any()
    ]
    assert sorted(changed) == ["params/head/bias", "params/head/kernel"]


def test_a_last_size_that_is_too_large_for_the_device_shows_before_the_first_step(
    folders, tmp_path
):
    early = {"data__early_sizes": "(8,)", "config": jobs.ONE_LAYER}
    task = jobs.train(folders, tmp_path, fault="run_out_of_memory_at(16)", **early).expect(2)
    assert "A device ran out of memory" in task.err
    assert jobs.losses(tmp_path) == []


@pytest.mark.slow
def test_a_run_keeps_the_crop_that_its_recipe_had_when_it_began(folders, reference, tmp_path):
    corrected = tmp_path / "corrected.py"
    corrected.write_text(
        jobs.TINY.read_text().replace("return", "config.data.crop_min_area = 0.05; return")
    )
    jobs.train(folders, tmp_path / "run", stop_at_step=3, checkpoint__keep=10).expect()
    stored = tmp_path / "run/config.json"
    stored.write_text(stored.read_text().replace('"asked": {},', ""))  # As the release wrote it.
    task = jobs.train(folders, tmp_path / "run", config=corrected, checkpoint__keep=10).expect()
    assert "began with data.crop_min_area=0.08, so it keeps that" in task.out
    jobs.assert_same_run(tmp_path / "run", reference)
