"""What a new user does first, at full size."""

import shutil
import subprocess
import sys

import pytest

from tests.support import data, jobs

pytestmark = pytest.mark.slow

RESNET50 = {"config": "configs/rn50_4gpu.py", "platform": "cpu", "batch_size": 8, "group_size": 2}
RESNET50 |= {"data__eval_size": 64}


@pytest.mark.optimised
def test_the_demo_reaches_82_percent_and_says_what_to_try_next(tmp_path):
    task = jobs.Task([sys.executable, data.ROOT / "train.py", "--config=demo"], cwd=tmp_path)
    assert "What to try next" in task.expect(seconds=600).out
    last = jobs.rows(tmp_path / "runs/demo", "eval")[-1]
    assert last["count"] == 1000
    assert last["top1"] >= 0.82


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("4 devices in bfloat16", marks=pytest.mark.recipes),
        "2 processes of 2, from TFDS",
    ],
)
def test_resnet50_trains_on_real_photos_evaluates_and_saves(case, tmp_path):
    photos, workdir = data.link_shared_photos(tmp_path / "photos"), tmp_path / "run"
    if "TFDS" in case:
        built = data.write_tfds(photos, tmp_path / "tfds")
        tasks = jobs.train_together(built, workdir, devices=2, steps=6, **RESNET50)
    else:
        tasks = [jobs.train(photos, workdir, precision="bfloat16", steps=6, **RESNET50)]
    jobs.expect_all(tasks, seconds=800)
    assert "resnet50, 23,770,304 parameters, 224 px" in tasks[0].out
    assert [(row["step"], row["count"]) for row in jobs.rows(workdir, "eval")] == [(6, 128)]
    assert 3 < jobs.losses(workdir)[-1][1] < 7  # Chance is ln(128).
    assert jobs.saved_steps(workdir) == [6]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_the_demo_runs(source, tmp_path):
    def run(*command, cwd=tmp_path):
        subprocess.run(list(map(str, command)), cwd=cwd, check=True, timeout=300)

    clone, target = tmp_path / "clone", tmp_path / "installed"
    litter = shutil.ignore_patterns(".*", "runs", "__pycache__")
    shutil.copytree(data.ROOT, clone, ignore=litter)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, clone)  # By way of an sdist.
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
            run(*git, *step, cwd=clone)
        package = f"git+file://{clone}"
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, package)
    shutil.rmtree(clone)

    command = [target / "bin/rn50", "train", "--config=demo", "--config.steps=3"]
    task = jobs.Task(command, env={"PYTHONPATH": target}, cwd=tmp_path).expect()
    assert f"{target}/rn50/demo_data" in task.out
    assert (target / "rn50/demo_data/LICENSE").exists()
    assert jobs.saved_steps(tmp_path / "runs/demo") == [3]
