import jax
import numpy as np
import pytest

from input_pipeline.loading.preloading import Crops
from rn50.config import DataConfig
from rn50.data.resident import Footprint
from rn50.errors import InputError
from rn50.parallel import resident
from rn50.parallel.layout import Layout
from rn50.parallel.reduction import AXIS

PIXELS = np.random.default_rng(0).integers(0, 256, (203, 2, 2, 3), np.uint8)
SHAPE = 4, 3, 1, 2, 40  # Devices, steps, microbatches, groups and images.


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("stride", [1, 4], ids=["spread", "all on one shard"])
def test_a_batch_has_the_images_that_it_names(shards, stride, monkeypatch):
    monkeypatch.setattr(resident, "_BLOCK_BYTES", 20 * 12)
    store, seen = resident.ResidentImages(len(PIXELS), (2, 2), shards), []
    images = store.load(jax.devices(), PIXELS.__getitem__, lambda *done: seen.append(done))
    assert (images.nbytes, seen[-1]) == (4 * store.device_bytes, (store.rows[0],) * 2)

    rng = np.random.default_rng(1)
    examples = rng.choice(np.arange(0, len(PIXELS), stride), SHAPE).astype(np.int32)
    examples[-1, :, :, -1] = -1
    flips = rng.random(SHAPE) < 0.5
    crops = Crops(examples, np.zeros((*SHAPE, 4), np.float32), flips, examples)
    batches = jax.pmap(lambda *given: store.batches(None, True, *given), AXIS)(images, crops)
    expected = np.where(examples[..., None, None, None] < 0, 0, PIXELS[examples])
    expected = np.where(flips[..., None, None, None], expected[..., ::-1, :], expected)
    np.testing.assert_array_equal(np.stack([batch.images for batch in batches], 1), expected)
    np.testing.assert_array_equal(np.stack([batch.ids for batch in batches], 1), examples)


def imagenet_on(devices):
    layout = Layout(256 * devices, 32, 1, devices)
    return Footprint(DataConfig(), layout, resident.ResidentImages(1_281_167, (256, 256)), 50_000)


def test_imagenets_squares_take_32_gb_of_each_of_8_cards_and_too_few_are_told_how_many():
    room = 65 * 10**9
    store = imagenet_on(8).store_in(room)
    assert (store.shards, store.device_bytes) == (8, pytest.approx(31.5e9, rel=0.01))
    imagenet_on(8).require_fit(room)
    with pytest.raises(InputError, match=r"259\.\d GB.*use 5 devices or more.*decoded_side=176"):
        imagenet_on(2).require_fit(room)
    imagenet_on(5).require_fit(room)
