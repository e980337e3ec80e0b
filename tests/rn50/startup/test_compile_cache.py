import os

import pytest

from tests.support import jobs


@pytest.mark.slow
def test_a_restart_looks_up_the_same_step_and_repairs_a_damaged_entry(tmp_path):
    run, env = tmp_path / "run", {"RN50_CACHE": tmp_path / "cache"}
    jobs.train("synthetic", run, env=env, stop_at_step=1).expect()
    entries = sorted(tmp_path.glob("cache/compiled/*/*-cache"), key=os.path.getsize)
    for entry in entries[-2:]:  # The first weights and the step. A restart needs only the step.
        os.truncate(entry, 100)
    jobs.train("synthetic", run, env=env, stop_at_step=2).expect()
    log = (run / "logs/process-0.log").read_text()
    assert "Error reading persistent compilation cache entry" in log
    assert jobs.saved_steps(run) == [1, 2]
    jobs.train("synthetic", run, env=env, stop_at_step=3).expect()
    assert "Error reading" not in (run / "logs/process-0.log").read_text().removeprefix(log)
    assert any(entry.exists() and entry.stat().st_size > 100 for entry in entries[-2:])


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    env = {"RN50_CACHE": tmp_path / "file/cache"}
    jobs.train(
        "synthetic", tmp_path / "run", config=jobs.ONE_LAYER, env=env, stop_at_step=1
    ).expect()
    assert jobs.saved_steps(tmp_path / "run") == [1]
