import os
import shutil
import tempfile

import pytest

# Before JAX or TensorFlow is imported. The tests share one cache, and never the user's.
_CACHE = tempfile.mkdtemp(prefix="rn50-tests-")
os.environ.update(
    RN50_CACHE=_CACHE,
    TFDS_DATA_DIR=f"{_CACHE}/no-datasets",
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="4",
    CUDA_VISIBLE_DEVICES="",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
)
for _name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "NCCL_"))]:
    del os.environ[_name]

pytest.register_assert_rewrite("tests.support")

from tests.support import data, jobs  # noqa: E402


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def _end_leftover_processes():
    yield
    while jobs.started:
        jobs.started.pop().end()


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """70 training and 37 validation images in 3 class folders. Do not change it."""
    return data.write_folders(tmp_path_factory.mktemp("folders"))


@pytest.fixture(scope="session")
def reference(folders, tmp_path_factory):
    """The run folder of the tiny run, undisturbed, on one device. Do not change it."""
    workdir = tmp_path_factory.mktemp("reference")
    jobs.train(folders, workdir, checkpoint__keep=10).expect()
    return workdir


@pytest.fixture(scope="session")
def reference_of_two(folders, tmp_path_factory):
    """The same from two processes."""
    workdir = tmp_path_factory.mktemp("reference_of_two")
    jobs.expect_all(jobs.train_together(folders, workdir))
    return workdir
