import contextlib
import fcntl
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# pytest-xdist's workers inherit the scratch folder, so the whole suite shares one compile cache.
_OWNS_SCRATCH = "PYTEST_XDIST_WORKER" not in os.environ
if _OWNS_SCRATCH:
    os.environ["RN50_TESTS_SCRATCH"] = tempfile.mkdtemp(prefix="rn50-tests-")
_SCRATCH = Path(os.environ["RN50_TESTS_SCRATCH"])

_FOREIGN = "SLURM_", "OMPI_", "NCCL_", "SKYPILOT_", "AWS_", "RN50_JOB_SECRET"
for _name in [name for name in os.environ if name.startswith(_FOREIGN)]:
    del os.environ[_name]
os.environ.update(  # Before JAX or TensorFlow is imported.
    RN50_CACHE=str(_SCRATCH / "cache"),
    TFDS_DATA_DIR=str(_SCRATCH / "no-datasets"),
    JAX_PLATFORMS="cpu",
    CUDA_VISIBLE_DEVICES="",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    TF_ENABLE_ONEDNN_OPTS="0",
    TF_CPP_MIN_LOG_LEVEL="1",
)

pytest.register_assert_rewrite("tests.support")

import jax  # noqa: E402

from benchmarks.faults.network import Network, lacks  # noqa: E402
from benchmarks.faults.storage import Storage  # noqa: E402
from tests.support import data, jobs  # noqa: E402

# Runs of a few steps take far longer to compile than to run. Without LLVM's optimiser, that is six
# times as quick. XLA aborts on a flag that it no longer knows.
_QUICK_TO_COMPILE = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    _QUICK_TO_COMPILE += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK_TO_COMPILE)

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", str(_SCRATCH / "compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def pytest_collection_finish():
    gc.freeze()  # Tracing sets off many collections, which need not walk the libraries each time.
    gc.set_threshold(100_000)


def pytest_unconfigure():
    if _OWNS_SCRATCH:
        shutil.rmtree(_SCRATCH, ignore_errors=True)


@pytest.fixture(autouse=True)
def _compile_as_users_do_where_marked(request, monkeypatch):
    if any(map(request.node.get_closest_marker, ("optimised", "cuda", "recipes"))):
        monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture(autouse=True)
def _end_leftover_processes():
    yield
    while jobs.started:
        jobs.started.pop().end()


@pytest.fixture
def storage(tmp_path_factory):
    """Storage that can be made to fail, for the jobs that are given it."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, to build the library that makes storage fail")
    return Storage(tmp_path_factory.mktemp("storage") / "rule")


@pytest.fixture
def network(tmp_path_factory):
    """Three hosts on a private network."""
    if reason := lacks():
        pytest.skip(f"cannot give hosts a network of their own: {reason}")
    with contextlib.closing(Network(tmp_path_factory.mktemp("network"))) as own:
        yield own


@pytest.fixture(scope="session")
def made_once():
    """Gives the folder of that name, which `make` fills for the first worker that asks for it."""

    def folder(name, make):
        path, done = _SCRATCH / name, _SCRATCH / f"{name}.done"
        with (_SCRATCH / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                make(path)
                done.touch()
        return path

    return folder


@pytest.fixture(scope="session")
def folders(made_once):
    """70 training and 37 validation images in 3 class folders. Do not change it."""
    return made_once("folders", data.write_folders)


@pytest.fixture(scope="session")
def prepared(folders, made_once):
    """The same images as a prepared dataset, with decoded squares of 24 px. Do not change it."""

    def make(output):
        flags = f"--data={folders}", f"--output={output}", "--decoded_side=24"
        assert "70 squares of 24 px take 0.1 MB" in jobs.rn50("prepare", *flags).expect().out

    return made_once("prepared with squares", make)


@pytest.fixture(scope="session")
def reference(folders, made_once):
    """The run folder of the tiny run, undisturbed, on one device. Do not change it."""
    return made_once(
        "reference", lambda workdir: jobs.train(folders, workdir, checkpoint__keep=10).expect()
    )


@pytest.fixture(scope="session")
def reference_of_two(folders, made_once):
    """The same from two processes."""
    return made_once(
        "reference_of_two", lambda workdir: jobs.expect_all(jobs.train_together(folders, workdir))
    )
