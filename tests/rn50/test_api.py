import dataclasses
import gc
import os
import sys
import threading
import tracemalloc

import jax
import numpy as np
import pytest
from jupyter_client.manager import run_kernel

import rn50
from rn50.errors import InputError
from rn50.models.resnet import ARCHITECTURES, ResNet
from rn50.weights.trained import Weights
from tests.support import data, jobs

CELLS = (
    """
import flax.linen as nn, jax, jax.numpy as jnp, rn50
WEIGHTS = jnp.array([1.0, 2.0, 3.0])

class Net(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.classes, name="head")(x.mean((1, 2)))

def loss(logits, targets):
    return 100 + (WEIGHTS * (jax.nn.softmax(logits) - targets) ** 2).sum(-1)
""",
    """
config = rn50.load_config({tiny!r}, data__path={data!r}, model__module=Net)
run = rn50.train(config, "run", loss=loss, steps=3)
*_, trained, evaluated = rn50.read_metrics(run)
assert (trained["step"], 100 < trained["loss"] < 104) == (3, True)
assert rn50.evaluate(run, {data!r}, config)["top1"] == evaluated["top1"]
assert len(rn50.predict(rn50.load_weights(run, config), {data!r} + "/val/cat")) == 12
""",
)


@pytest.mark.slow
def test_a_network_and_a_loss_from_a_notebooks_cell_train(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PYTHONPATH", str(data.ROOT))
    shown = []
    with run_kernel(cwd=tmp_path) as kernel:
        for cell in CELLS:
            code = cell.format(tiny=str(jobs.TINY), data=str(folders))
            reply = kernel.execute_interactive(
                code, timeout=jobs.DEADLINE, output_hook=shown.append
            )
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    assert "Finished 3 steps" in "".join(message["content"].get("text", "") for message in shown)
    (copy,) = tmp_path.glob("run/code/*/from_python.py")
    assert all(part in copy.read_text() for part in ("return 100 + (WEIGHTS", "return nn.Dense("))


def test_load_config_changes_a_copy_and_names_a_wrong_key(tmp_path):
    first = rn50.load_config("demo", data__path=tmp_path, extra={"t": 1})
    second = rn50.load_config(first, data__flip=False, extra__t=2)
    assert [(c.data.path, c.data.flip, c.extra) for c in (first, second)] == [
        (str(tmp_path), True, {"t": 1}),
        (str(tmp_path), False, {"t": 2}),
    ]
    with pytest.raises(InputError, match=r"Did you mean optimizer\.learning_rate"):
        rn50.load_config("demo", lr=1)


def test_a_function_that_cannot_be_sent_is_named(tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputError, match="loss cannot be sent to the run's processes"):
        rn50.train("demo", tmp_path, loss=lambda *_: lock)


def test_changed_weights_can_be_exported_and_are_not_taken_for_the_stored_ones(folders, tmp_path):
    model = ResNet(ARCHITECTURES["resnet18d"], classes=3)
    shapes = jax.eval_shape(
        lambda: model.init(jax.random.key(0), jax.numpy.zeros((1, 32, 32, 3)), False)
    )
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: rng.random(leaf.shape, np.float32), shapes)
    about = {"model.name": "resnet18d", "model.module": None, "model.blur_pool": False}
    file = rn50.export(Weights("here", variables, tuple("abc"), about), tmp_path / "w.safetensors")
    loaded = rn50.load_weights(file)
    jax.tree.map(np.testing.assert_array_equal, loaded.variables, variables)
    halved = dataclasses.replace(loaded, variables=jax.tree.map(lambda x: x / 2, variables))
    with pytest.raises(InputError, match=r"differ from those in .*rn50\.export"):
        rn50.evaluate(halved, folders)


def test_loggers_are_called_in_the_callers_process(folders, tmp_path):
    class Tracker:
        def __init__(self):
            self.events, self.lock = [], threading.Lock()  # It could not be sent anywhere.

        def start(self, run):
            self.events.append((run.folder, run.settings["steps"], run.settings["loggers"][0]))

        def __call__(self, row):
            self.events.append(row["kind"])

        def close(self):
            self.events.append("closed")

    rows, tracker = [], Tracker()
    own = {"data__path": folders, "steps": 2, "loggers": [rows.append, tracker]}
    run = rn50.train(jobs.ONE_LAYER, tmp_path / "run", **own)
    assert rows == rn50.read_metrics(run)
    assert tracker.events == [(run, 2, "list.append"), "train", "train", "eval", "closed"]


def test_loading_a_run_again_and_again_keeps_little(reference):
    def kept_after(loads):
        for _ in range(loads):
            rn50.load_weights(reference)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    kept_after(1)
    tracemalloc.start()
    try:
        before, after = kept_after(1), kept_after(2)
    finally:
        tracemalloc.stop()
    assert after - before < 2 * 100_000  # With each array's metadata, it is over 400 kB a load.
