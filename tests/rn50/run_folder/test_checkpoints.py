import errno
import itertools
import json
import os
import time

import jax
import numpy as np
import pytest

from benchmarks.steps import update_of
from rn50.errors import InputError, RunError
from rn50.loop.saving import Saver
from rn50.parallel.replicas import Replicas
from rn50.run_folder.checkpoints import Checkpoints
from rn50.run_folder.folder import RunFolder
from rn50.run_folder.metrics import EvalRecord, Evaluations
from rn50.store import Store
from tests.support import jobs, tiny_config


@pytest.fixture
def update():
    return update_of(tiny_config.get_config(), 3, 70, "float32")


@pytest.fixture
def state(update):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda s: np.asarray(rng.random(s.shape), s.dtype), update.state_shapes)


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(Store(tmp_path))


@pytest.fixture
def replicas(update):
    return Replicas(update.state_shapes, jax.devices()[:2])


@pytest.fixture
def saver(tmp_path, update, replicas):
    return Saver(RunFolder(tmp_path), update, replicas, Evaluations())


def edit_about(folder, step, **changes):
    path = folder / f"checkpoints/{step}/about/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_state_comes_back_bit_for_bit(checkpoints, update, state):
    checkpoints.save(4, state, {})
    restored = checkpoints.restore_latest(update.state_shapes)
    assert restored.step == 4
    jax.tree.map(np.testing.assert_array_equal, restored.state, state)


def test_a_save_survives_whichever_of_its_stat_calls_times_out(
    checkpoints, update, state, tmp_path, monkeypatch
):
    def failing_stat(path, **options):
        if str(path).startswith(str(tmp_path)) and next(calls) == step:
            raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
        return stat(path, **options)

    stat = os.stat
    for step in itertools.count(1):
        calls = itertools.count(1)
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", failing_stat)
            checkpoints.save(step, state, {})
        restored = checkpoints.restore_latest(update.state_shapes)
        assert (restored.step, restored.damaged) == (step, {})
        if next(calls) <= step:
            break
    assert step > 5


def test_with_no_intact_checkpoint_it_refuses_and_moves_nothing(
    checkpoints, update, state, tmp_path
):
    checkpoints.save(4, state, {"classes": ["a"]})
    edit_about(tmp_path, 4, classes=["b"])
    before = jobs.snapshot(tmp_path)
    with pytest.raises(InputError, match=r"No checkpoint .* is intact \(step 4: its checksum"):
        checkpoints.restore_latest(update.state_shapes)
    assert jobs.snapshot(tmp_path) == before


def test_a_newer_format_is_refused_and_not_taken_for_damage(checkpoints, update, state, tmp_path):
    for step in (4, 5):
        checkpoints.save(step, state, {})
    edit_about(tmp_path, 5, format_version=2)
    with pytest.raises(InputError, match=r"format version 2.* Upgrade rn50"):
        checkpoints.restore_latest(update.state_shapes)


def test_another_shape_is_named(checkpoints, state):
    checkpoints.save(4, state, {})
    other = update_of(tiny_config.get_config(), 5, 70, "float32")
    with pytest.raises(InputError, match=r"params/head/bias is \(3,\) there, and \(5,\) here"):
        checkpoints.restore_latest(other.state_shapes)


def test_the_latest_few_and_the_best_are_kept(saver, checkpoints, replicas, state):
    with saver:
        for step, top1 in enumerate([0.1, 0.9, 0.2, 0.3, 0.4, 0.5, 0.6], 1):
            saver.save(step, replicas.put(state))
            saver.add_evaluation(EvalRecord(step, 0, top1, 0, 1, {"ema_top1": step == 3}))
    assert checkpoints.steps() == [2, 3, 5, 6, 7]


def test_a_score_with_no_checkpoint_does_not_unseat_the_best(saver, checkpoints, replicas, state):
    saver.evaluations.add(EvalRecord(0, 0, 1.0, 0, 1))  # As from a flipped bit in metrics.jsonl.
    with saver:
        for step, top1 in enumerate([0.9, 0.1, 0.2, 0.3, 0.4], 1):
            saver.save(step, replicas.put(state))
            saver.add_evaluation(EvalRecord(step, 0, top1, 0, 1))
    assert checkpoints.steps() == [1, 3, 4, 5]


def test_a_failed_save_is_the_cause_and_not_its_evaluation(saver, replicas, state, monkeypatch):
    def fail(*_):
        raise RunError("No room")

    monkeypatch.setattr(Checkpoints, "save", fail)
    saver.save(1, replicas.put(state))
    saver.add_evaluation(EvalRecord(1, 0, 0.5, 0, 1))
    with pytest.raises(RunError, match="No room"), saver:
        jobs.wait_for(lambda: saver.due(2))


def test_an_evaluation_that_is_damaged_is_not_believed_and_its_checkpoint_is_kept(
    saver, checkpoints, replicas, state, tmp_path
):
    checkpoints.save(8, state, {})  # A step at which this run evaluates.
    checkpoints.save_evaluation(row := {"kind": "eval", "step": 8, "top1": 0.9})
    assert checkpoints.evaluations() == {8: row}
    path = tmp_path / "checkpoints/8/evaluation.json"
    path.write_text(path.read_text().replace("0.9", "0.1"))
    assert checkpoints.evaluations() == {}
    with saver:
        for step in (9, 10, 11, 13):
            saver.save(step, replicas.put(state))
    assert checkpoints.steps() == [8, 10, 11, 13]


def test_saving_is_in_the_background(saver, replicas, state, monkeypatch):
    events = []
    monkeypatch.setattr(Checkpoints, "save", lambda *_: time.sleep(1) or events.append("written"))
    with saver:
        saver.save(1, replicas.put(state))
        events.append("training on")
    assert events == ["training on", "written"]


def test_nothing_that_is_not_finite_is_saved(saver, checkpoints, replicas, state):
    state.batch_stats["stem"]["var"][3] = np.inf
    with pytest.raises(RunError, match="not finite after step 6"), saver:
        saver.save(6, replicas.put(state))
    assert checkpoints.steps() == []


def test_a_save_renames_one_folder_since_a_mounted_bucket_copies_it(
    checkpoints, state, monkeypatch
):
    moved = []

    def counted(rename):
        def call(source, target):
            moved.extend([os.path.basename(target)] * os.path.isdir(source))
            rename(source, target)

        return call

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    checkpoints.save(3, state, {})
    assert moved == ["3"]
