import itertools

import numpy as np
import pytest
from scipy import special, stats
from sklearn.calibration import calibration_curve

from rn50.inference import statistics


def alone(count):
    return np.zeros(count, np.uint64)


@pytest.mark.parametrize(("right", "count"), [(475, 500), (0, 7), (7, 7), (1, 1), (3, 10)])
def test_the_interval_is_wilsons(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    found = statistics.interval(np.arange(count) < right, alone(count))
    assert found == pytest.approx(tuple(expected))


def test_it_covers_the_truth_where_a_subjects_images_are_alike():
    rng, subjects = np.random.default_rng(0), np.repeat(np.arange(1, 31, dtype=np.uint64), 10)

    def coverage(own):
        draws = (rng.random(300) < np.repeat(rng.beta(1.6, 0.4, 30), 10) for _ in range(300))
        intervals = (statistics.interval(is_right, own) for is_right in draws)
        return np.mean([low <= 0.8 <= high for low, high in intervals])

    assert coverage(subjects) > 0.92
    assert coverage(alone(300)) < 0.75
    assert statistics.interval(np.ones(300, bool), subjects)[0] < 0.9
    assert statistics.interval(np.ones(10, bool), subjects[:10]) == (0, 1)


@pytest.mark.parametrize(("wins", "losses"), [(12, 3), (4, 4), (0, 1), (1100, 1000)])
def test_the_paired_test_is_mcnemars(wins, losses):
    one, other = (np.repeat([a, not a, True], [wins, losses, 5]) for a in (True, False))
    found = statistics.paired_p_value(one, other, alone(len(one)))
    assert found == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)
    assert statistics.paired_p_value(one, one, alone(len(one))) == 1


def test_it_swaps_whole_subjects():
    rng = np.random.default_rng(0)
    subjects, one, other = rng.integers(1, 9, 60), rng.random(60) < 0.8, rng.random(60) < 0.6
    leads = np.bincount(subjects, one.astype(int) - other)[1:]
    totals = np.array(list(itertools.product((1, -1), repeat=8))) @ leads
    found = statistics.paired_p_value(one, other, subjects.astype(np.uint64))
    assert found == pytest.approx(np.mean(abs(totals) >= abs(leads.sum())))


def test_the_calibration_error_is_the_mean_gap_of_scikit_learns_curve():
    rng = np.random.default_rng(0)
    is_right = rng.random(2000) < (confidence := rng.random(2000)) ** 2
    gaps = np.abs(np.subtract(*calibration_curve(is_right, confidence, n_bins=15)))
    expected = np.average(gaps, weights=np.histogram(confidence, 15, (0, 1))[0])
    assert statistics.calibration_error(confidence, is_right) == pytest.approx(expected)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_temperature_undoes_overconfidence(multi_label):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5000, 4))
    targets = rng.multinomial(1, special.softmax(logits, 1))
    targets = rng.random(logits.shape) < special.expit(logits) if multi_label else targets
    assert statistics.temperature(3 * logits, targets, multi_label) == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("lead", [1, 5])
def test_a_few_right_answers_make_a_model_neither_certain_nor_unsure(lead):
    targets = np.eye(3)
    assert 0.7 < statistics.temperature(lead * targets, targets, False) <= 1
