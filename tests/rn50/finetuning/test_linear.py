import tracemalloc

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from rn50.finetuning import linear


def clusters(labels, width=8, spread=1.0):
    rng = np.random.default_rng(0)
    centres = rng.normal(3, 1, (labels.max() + 1, width))
    return np.float32(centres[labels] + rng.normal(0, spread, (len(labels), width)))


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_head_is_scikit_learns(multi_label):
    labels, weights = np.arange(300) % 3, np.random.default_rng(1).uniform(0.5, 2, 300)
    features = clusters(labels, spread=2)
    classes = [[0, 2][:n] for n in labels] if multi_label else labels[:, None]
    head = linear.Regression(features, classes, 3, multi_label).fit(weights, 0.1)
    scaled = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    theirs = LogisticRegression(C=10, tol=1e-8)
    expected = theirs.fit(scaled, labels == 2 if multi_label else labels, weights).predict_proba(
        scaled
    )
    if multi_label:
        np.testing.assert_allclose(special.expit(head(features)[:, 2]), expected[:, 1], atol=3e-3)
        assert head(features)[:, 1].max() < -4  # No image has that class.
    else:
        np.testing.assert_allclose(special.softmax(head(features), 1), expected, atol=3e-3)


def test_noise_gets_a_stronger_penalty_than_signal():
    labels = np.arange(100) % 2
    parts = linear.folds(np.arange(100), labels)
    noise, signal = (
        linear.Regression(clusters(labels, 40, spread), labels[:, None], 2, False).tuned(
            np.ones(100), parts
        )[0]
        for spread in (1000, 1)
    )
    assert noise >= 1 > 0.01 >= signal


def test_folds_share_out_each_class_and_keep_a_family_whole():
    families, strata = np.arange(60) // 2 * 2, np.repeat([0, 1], [50, 10])
    parts = np.array(linear.folds(families, strata))
    assert (parts.sum(0) == 1).all()
    assert (parts[:, ::2] == parts[:, 1::2]).all()
    assert parts[:, 50:].sum(1).tolist() == [2] * 5


@pytest.mark.slow
def test_no_table_of_all_the_logits_is_made(monkeypatch):
    monkeypatch.setattr(linear, "_ITERATIONS", 1)
    labels = np.arange(100_000) % 100
    regression = linear.Regression(clusters(labels), labels[:, None], 100, False)
    tracemalloc.start()
    regression.fit(np.ones(len(labels)), 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * 100 * len(labels) / 2
