import numpy as np
import pytest

import rn50
from input_pipeline.loading import reading
from rn50.cluster import host
from rn50.data.resident import batches_for
from rn50.resolve import resolve
from tests.support import jobs

BATCH_BYTES = 16 * 16 * 16 * 3


def resolved(folders, **settings):
    return resolve(rn50.load_config(jobs.TINY, data__path=folders, **settings))


def batches_of(run):
    return batches_for(run.config, run.dataset, run.layout, run.devices)


@pytest.mark.parametrize(("batches", "read_again"), [(0, 37), (1.5, 21), (3, 0)])
def test_validation_is_decoded_once_as_far_as_its_memory_allows(
    batches, read_again, folders, monkeypatch
):
    own = batches_of(resolved(folders, data__eval_cache_gb=batches * BATCH_BYTES / 1e9 + 1e-9))
    first = [(images.copy(), labels.copy()) for images, labels in own.evaluation()]
    wanted, read = [], reading.read
    monkeypatch.setattr(reading, "read", lambda s, own: wanted.extend(own) or read(s, own))
    np.testing.assert_equal(list(own.evaluation()), first)
    assert sorted(wanted) == list(range(37 - read_again, 37))


def test_the_validation_cache_takes_at_most_a_quarter_of_the_free_memory(folders, monkeypatch):
    monkeypatch.setattr(host, "read_memory", lambda: host.Memory(2**30 - 8 * BATCH_BYTES, 2**30))
    batches = batches_of(resolved(folders))
    first, again = list(batches.evaluation()), list(batches.evaluation())
    assert [one is other for one, other in zip(first, again, strict=True)] == [True, True, False]


def test_without_squares_a_config_that_wants_them_is_told_and_takes_the_originals(folders, caplog):
    run = resolved(folders, data__decoded_max_size=16)
    assert "--decoded_side=256" in caplog.text
    assert (run.config.data.decoded_max_size, run.record["data"]["decoded_side"]) == (0, None)
    images, _ = next(batches_of(run).training(range(1), 16))
    assert images.shape == (1, 1, 4, 4, 16, 16, 3)
