import dataclasses
import shutil
import signal

import numpy as np
import psutil
import pytest

from input_pipeline.errors import DataError, DecoderLostError
from input_pipeline.images.crops import CenterCrop, RandomCrop
from input_pipeline.loading import batches, decoder_processes, loaders
from input_pipeline.sampling import Part
from tests.support import data, layouts


@pytest.fixture
def decoders(monkeypatch):
    """Two cores then get one process. It gives a function that finds that process."""

    def running():
        children = psutil.Process().children()
        return [child for child in children if decoder_processes.__name__ in child.cmdline()]

    started = decoder_processes.Decoders(2)
    monkeypatch.setattr(decoder_processes, "shared", lambda _: started)
    monkeypatch.setattr(decoder_processes, "CORES_A_PROCESS", 1)
    monkeypatch.setattr(loaders, "_WORTH_PROCESSES", 0)
    yield running
    for process in running():
        process.kill()


def test_they_give_the_threads_batches_and_errors_and_outlast_a_stop(decoders, folders, tmp_path):
    root = shutil.copytree(folders, tmp_path / "data")
    for path, content in zip(sorted(root.glob("train/*/*")), data.bad_images(), strict=False):
        path.write_bytes(content)
    split = layouts.index_of(root).train

    def everything(cores):
        told = set()
        part = Part(np.r_[0:66, [-1] * 64], 66, cores, lambda *bad: told.add(bad))
        streams = (
            batches.training_batches(split, RandomCrop(8), part, 0, range(3)),
            batches.training_batches(split, RandomCrop(40, antialias=True), part, 0, range(3, 5)),
            batches.evaluation_batches(split, CenterCrop(16, 18), part),
        )
        return [array.tobytes() for stream in streams for batch in stream for array in batch], told

    (process,) = decoders()
    process.send_signal(signal.SIGTERM)
    expected = everything(cores=1)
    assert len(expected[1]) == len(data.bad_images())
    assert everything(cores=2) == expected

    part = Part(np.arange(4), 4, cores=2)
    shards = dataclasses.replace(split, root=tmp_path / "gone", lengths=np.full(70, 9, np.int32))
    with pytest.raises(DataError, match=f"Cannot read {tmp_path}/gone"):
        next(batches.training_batches(shards, RandomCrop(8), part, 0, range(1)))
    process.kill()
    with pytest.raises(DecoderLostError, match="killed by SIGKILL"):
        next(batches.training_batches(split, RandomCrop(8), part, 0, range(9)))
