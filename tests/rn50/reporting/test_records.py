import pytest

from rn50.reporting.history import History
from rn50.run_folder.metrics import Evaluations


def evaluations(key, values, **config):
    rows = [
        {"kind": "eval", "step": n, "top1": 0.5, "loss": 1, key: v} for n, v in enumerate(values, 1)
    ]
    return Evaluations(rows, config)


@pytest.mark.parametrize(
    ("metric", "best"), [("macro_f1", (2, 0.6)), ("loss", (3, 0.0)), ("brier_loss", (3, 0.0))]
)
def test_the_best_is_the_highest_score_or_the_lowest_loss_and_never_a_nan(metric, best):
    assert evaluations(metric, [0.2, 0.6, 0.0, None], best_metric=metric).best() == best


def test_patience_counts_the_evaluations_since_the_last_improvement():
    found = evaluations("top1", [0.1, 0.1, 0.3, 0.2, 0.3, 0.4], early_stopping_patience=2)
    assert [step for step in range(8) if found.early_end_at(step)] == [5]


def test_an_improving_moving_average_keeps_the_run_going():
    found = evaluations("ema_top1", [0.1, 0.6, 0.7, 0.6], early_stopping_patience=1)
    assert [step for step in range(8) if found.early_end_at(step)] == [4]


def test_the_summary_gives_the_moving_averages_best_where_that_is_better():
    rows = [
        {"kind": "eval", "step": n, "top1": n / 10, "ema_top1": ema}
        for n, ema in ((1, 0.5), (2, 0.1))
    ]
    assert "was 50.00%, at step 1. That is the moving average's" in Evaluations(rows).summary()
    assert Evaluations(rows, since=1).summary() == "The best top-1 was 20.00%, at step 2."


def test_runs_on_other_pictures_with_the_same_names_do_not_compare():
    def run(**own):
        return History(None, {}, {"fingerprint": "names", **own}, {}, [], [], {})

    raw, denoised = run(validation_fingerprint="raw"), run(validation_fingerprint="denoised")
    assert [raw.compares_with(other) for other in (raw, denoised, run())] == [True, False, True]
