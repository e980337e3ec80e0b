"""What a user's functions are given, and what is said when they are wrong."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

import rn50
from benchmarks.steps import update_of
from rn50 import resolve, trainer
from rn50.config import DataConfig, OptimizerConfig
from rn50.errors import InputError
from rn50.parallel.reduction import AXIS
from rn50.parallel.state import DeviceBatch
from rn50.training import augmentation, evaluation, objective, optimizers, preparation
from rn50.weights.trained import Weights
from tests.support import jobs

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (16, 1, 1, 3), dtype=np.uint8)
LABELS = np.array([0] * 9 + [1] * 5 + [2] * 2, np.int32)
BATCH = DeviceBatch(IMAGES.reshape(1, 1, 4, 4, 1, 1, 3), LABELS.reshape(1, 1, 4, 4))
INPUTS = (IMAGES[:, 0, 0] / 255 - DataConfig().mean) / DataConfig().std
COUNTS = [40, 20, 10, 0]


class Linear(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(3, name="first")(x.mean((1, 2)))
        return {"features": x, "logits": nn.Dense(self.classes, name="head")(x)}


def update_with(**settings):
    sizes = {"data__train_size": 1, "data__eval_size": 1, "label_smoothing": 0}
    config = rn50.load_config(jobs.TINY, **{"model__module": Linear} | sizes | settings)
    return update_of(config, 4, 70, "float32", class_counts=COUNTS)


def run(update, step=None):
    state = update.initial_state()
    mapped = jax.pmap(step or update, AXIS, in_axes=(None, 0), out_axes=None)
    first, head = (state.params[name] for name in ("first", "head"))
    logits = (INPUTS @ first["kernel"] + first["bias"]) @ head["kernel"] + head["bias"]
    return state, mapped(state, BATCH), np.asarray(logits)


def test_a_row_has_the_weighted_loss_the_accuracy_the_gradients_norm_and_a_users_metric():
    settings = {"class_weights": "balanced", "metrics": {"first": lambda x, labels: x[:, 0]}}
    update = update_with(
        optimizer__transform=optax.sgd, optimizer__absolute_learning_rate=1, **settings
    )
    before, (after, metrics), logits = run(update)
    weights = 70 / 3 / np.array(COUNTS[:3])  # As scikit-learn has them.
    assert metrics.loss == pytest.approx(
        np.mean(-log_softmax(logits, 1)[range(16), LABELS] * weights[LABELS]), rel=1e-5
    )
    assert {name: float(value) for name, value in metrics.others.items()} == pytest.approx(
        {
            "top1": np.mean(logits.argmax(1) == LABELS),
            "grad_norm": float(optax.tree.norm(optax.tree.sub(before.params, after.params))),
            "first": logits[:, 0].mean(),
        },
        rel=1e-5,
    )


def test_macro_f1_and_balanced_accuracy_follow_their_definitions():
    update = update_with(ema__decay=0.5)
    _, sums, logits = run(update, functools.partial(evaluation.eval_step, update.classifier, {}))
    confusion = np.zeros((4, 4))
    np.add.at(confusion, (LABELS, logits.argmax(1)), 1)
    right, images, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    assert 0 < right.sum() < 16
    f1 = [2 * r / (i + p) for r, i, p in zip(right, images, predicted, strict=True) if i + p]
    expected = {"macro_f1": np.mean(f1), "balanced_accuracy": np.mean(right[:3] / images[:3])}
    found = evaluation.scores_of(evaluation.add_up(lambda _: sums, [BATCH]))
    for name, value in expected.items():
        assert (found[name], found[f"ema_{name}"]) == pytest.approx((value, value))


def test_class_weights_keep_their_ratios_and_average_1_over_the_images():
    weights = objective.class_weights(update_with(class_weights=(1, 2, 6, 1)).config, COUNTS)
    np.testing.assert_allclose(weights, [0.5, 1, 3, 0.5])


def test_named_weights_get_no_decay_and_earlier_layers_a_lower_learning_rate():
    settings = {"weight_decay": 1, "decay_norms": True, "no_decay": "h*/bias", "layer_decay": 0.5}
    settings = {f"optimizer__{key}": value for key, value in settings.items()}
    update = update_with(optimizer__momentum=0, **settings)
    ones = optax.tree.ones_like(update.state_shapes.params)
    optimizer = update.optimizer(1.0)
    updates, _ = optimizer.update(ones, optimizer.init(ones), ones)
    assert jax.tree.map(lambda update: float(update.mean()), updates) == {
        "first": {"kernel": -1, "bias": -1},
        "head": {"kernel": -2, "bias": -1},
    }


def test_a_teacher_gets_its_own_normalisation_and_gives_the_datas_classes(folders, monkeypatch):
    def teacher_for(classes, variables, **settings):
        about = {"model.module": "Linear", "data.mean": [0.5] * 3, "data.std": [0.25] * 3}
        monkeypatch.setattr(
            resolve, "load_weights", lambda *_: Weights("run", variables, classes, about)
        )
        settings = {"model__module": Linear, "data__path": folders, "teacher": "run"} | settings
        run = resolve.resolve(rn50.load_config(jobs.TINY, **settings))
        return trainer.update_for(run).objective.teacher, run.spec.preprocessing

    variables = jax.device_get(Linear(4).init(jax.random.key(1), np.zeros((1, 1, 1, 3)), False))
    known = "dog", "cat", "ant", "bee"
    teacher, student = teacher_for(known, variables)
    found = teacher.logits(student, variables, jnp.float32(INPUTS[:, None, None]))
    expected = Linear(4).apply(variables, (IMAGES / 255 - 0.5) / 0.25, False)["logits"]
    np.testing.assert_allclose(found, expected[:, [2, 3, 1]], atol=1e-5)
    with pytest.raises(InputError, match=r"has no class ant.*teacher_classes=any"):
        teacher_for(tuple("abcd"), variables)
    assert teacher_for(tuple("abcd"), variables, teacher_classes="any")[0].places == [0, 1, 2, 3]

    deeper = {"params": variables["params"] | {"more": {"bias": np.ones(1)}}}
    with pytest.raises(InputError, match="does not fit Linear: params/more/bias"):
        teacher_for(known, deeper)
    with pytest.raises(InputError, match="of the model Linear, and this run's is resnet8"):
        teacher_for(known, variables, model__module=None)


def test_an_optimizer_that_keeps_its_learning_rate_in_its_state_still_follows_the_schedule():
    config = OptimizerConfig(transform=optax.inject_hyperparams(optax.sgd))
    params = {"head": np.float32(1)}
    state = optimizers.build(config, 0.0).init(params)
    updates, _ = optimizers.build(config, 0.25).update(params, state, params)
    assert updates == {"head": -0.25}


def test_a_users_augmentation_gets_floats_up_to_255_after_the_vertical_flip():
    update = update_with(augment__vertical_flip=True, augment__custom=lambda key, x: x + 0.5)
    images = np.zeros((200, 2, 1, 3), np.uint8)
    images[:, 0] = 200
    found, _ = jax.jit(functools.partial(augmentation.inputs, update.config, update.classifier))(
        DeviceBatch(images, np.zeros(200, int)), jax.random.key(0)
    )
    columns = np.round(255 * (found[:, :, 0, 0] * 0.229 + 0.485), 2).tolist()
    assert (
        columns.count([200.5, 0.5])
        == 200 - columns.count([0.5, 200.5])
        == pytest.approx(100, abs=25)
    )


def test_an_augmentation_that_asks_is_told_each_images_id_its_lasting_key_and_the_epoch():
    def told(step, ids):
        def custom(key, images, examples):
            seen.append(examples)
            return images

        group, seen = DeviceBatch(IMAGES[:3], LABELS[:3], np.array(ids)), []
        update = update_with(augment__custom=custom)
        state = update.initial_state()._replace(step=step)
        update.objective(update.classifier.module, state, group, jax.random.key(step))
        return seen[0]._replace(keys=jax.random.key_data(seen[0].keys).tolist())

    early, late = told(3, [5, 6, 7]), told(4, [7, 9, 5])  # An epoch has 4 steps.
    assert (early.ids.tolist(), early.epoch, late.epoch) == ([5, 6, 7], 0, 1)
    assert (late.keys[0], late.keys[2]) == (early.keys[2], early.keys[0])
    assert len({*map(tuple, early.keys + late.keys)}) == 4


def test_starting_weights_come_from_a_normalised_sample_and_so_does_their_moving_average():
    def centred(variables, sample):
        batch = sample(8)
        variables["params"]["first"]["bias"] = -batch.images.mean((0, 1, 2))
        variables["params"]["head"]["bias"] = batch.targets.sum(0)
        return variables

    update = update_with(model__init_from_data=centred, ema__decay=0.9)
    state = preparation.first_state(update, None, lambda count: (IMAGES[-count:], LABELS[-count:]))
    np.testing.assert_allclose(state.params["first"]["bias"], -INPUTS[-8:].mean(0), atol=1e-5)
    assert state.ema["params"]["head"]["bias"].tolist() == [1, 5, 2, 0]


def test_test_time_augmentation_gives_the_logits_of_an_evaluation_and_of_predict():
    update = update_with(augment__test_time=lambda forward, x: forward(x) - 3 * forward(-x))
    variables = update.initial_state().variables
    plain = functools.partial(update.classifier.module.apply, variables, train=False)
    expected = plain(INPUTS[:, None, None])["logits"] - 3 * plain(-INPUTS[:, None, None])["logits"]
    np.testing.assert_allclose(update.classifier.logits(variables, IMAGES), expected, atol=1e-5)

    kept = {"model.module": "Linear", "data.train_size": 1, "data.eval_size": 1}
    weights = Weights("run", variables, tuple("abcd"), kept, _config=update.config)
    (found,) = rn50.predict(weights, IMAGES[0])
    assert found.guesses[0].probability == pytest.approx(
        np.exp(log_softmax(expected[0]).max()), abs=1e-5
    )


def broken(*_):
    return jnp.ones(3) + jnp.ones(2)


def scalar(*_):
    return jnp.float32(1)


def with_no_gradient(logits, targets):
    return jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: x + 1, logits[:, 0])


RAISES = rf"fails at {__file__}, line {broken.__code__.co_firstlineno + 1}, with TypeError: add"
MISSHAPEN = rf"\({__file__}, line {scalar.__code__.co_firstlineno}\) must return"
SEAMS = "loss", "objective", "augment.custom", "optimizer.transform"
SEAMS += "augment.test_time", "model.init_from_data"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        *((key, broken, f"{key} {RAISES}") for key in (*SEAMS, "model.module")),
        *((key, scalar, f"{key} {MISSHAPEN}") for key in SEAMS),
        ("metrics", {"m": broken}, rf"metrics\['m'\] {RAISES}"),
        ("metrics", {"m": scalar}, rf"metrics\['m'\] {MISSHAPEN}"),
        ("metrics", {"top1": scalar}, "metrics logs top1, and that name is taken"),
        ("metrics", [scalar], "must be a dict of functions"),
        ("loss", with_no_gradient, r"loss \(.*test_seams\.py, line \d+\) .* Reverse-mode"),
        ("objective", lambda f, b, c: (b.labels, {"step": b.labels}), "logs step, and that name"),
        ("objective", lambda f, b, c: (b.labels, {"m": 1.0}), "image as its m.* gave float"),
        ("objective", lambda f, b, c: c.teacher(b.images), "Set teacher"),
        ("optimizer.transform", lambda rate: optax.stateless(broken), RAISES),
        ("optimizer.transform", lambda rate: optax.apply_if_finite(optax.sgd(1), 1), "cannot keep"),
        ("optimizer.no_decay", "heed", "names heed, .* from first/kernel to head/bias"),
        ("class_weights", (1, 2), "a number for each of the 4 classes"),
        ("class_weights", "equal", "must be balanced, or a number"),
        ("best_metric", "f1", "must be one of loss, top1, top5, macro_f1"),
        ("extra", {"prior": np.ones(3)}, r"extra\.prior=.* must be a whole number or a number"),
    ],
)
def test_a_mistake_is_found_without_a_step_and_named_with_its_line(key, value, message):
    with pytest.raises(InputError, match=message):
        preparation.check_shapes(update_with(**{key.replace(".", "__"): value}))
