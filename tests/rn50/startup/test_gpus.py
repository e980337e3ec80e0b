"""GPU-only logic, against stand-ins for NVIDIA's two libraries that answer in their formats."""

import importlib.metadata
import json
import resource
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest

from rn50.cluster import cuda, host
from rn50.cluster.launchers import Launch
from rn50.config import Config, NetworkConfig
from rn50.errors import InputError
from rn50.startup import checks, devices, environment, transport
from rn50.startup.devices import Devices
from rn50.supervision import job
from tests.support import jobs


@pytest.fixture
def choose(monkeypatch):
    def choose(views, capability=(9, 0), local_ranks=(None,) * 4, **settings):
        """For tasks on one host. Each one's view of the GPUs is a string of their ids."""

        def gather(topic, value):
            values[job.launch.process] = value
            return [values.get(process, value) for process in range(job.launch.count)]

        values, chosen = {}, []
        monkeypatch.setattr(job, "gather", gather)
        for _ in range(2):  # In the first round, each only says what it sees.
            chosen, errors = [], []
            for process, view in enumerate(views):
                gpus = [cuda.Gpu("H100", uuid, capability) for uuid in view]
                monkeypatch.setattr(cuda, "visible_gpus", lambda gpus=gpus: gpus)
                launch = Launch(
                    process, len(views), "node1", "srun", local_rank=local_ranks[process]
                )
                monkeypatch.setattr(job, "launch", launch)
                try:
                    chosen.append(devices.choose(Config(**settings)))
                except InputError as error:
                    errors.append(error)
        if errors:
            raise errors[0]
        return chosen

    monkeypatch.setattr(cuda, "jax_has_cuda", lambda: True)
    return choose


@pytest.mark.parametrize(
    ("views", "wanted", "positions"),
    [
        (["2357"], None, [(0, 1, 2, 3)]),  # One task a node takes them all, gaps or not.
        (["2357"], 3, [(0, 1, 2)]),
        (["0123"] * 4, 4, [(0,), (1,), (2,), (3,)]),
        (["0123"] * 2, None, [(0, 1), (2, 3)]),
        (["0", "1", "2", "3"], 4, [(0,)] * 4),  # --gpus-per-task=1.
        (["01", "01", "23", "23"], 4, [(0,), (1,), (0,), (1,)]),
    ],
)
def test_gpus_are_picked_by_position_and_shared_among_a_hosts_tasks(
    choose, views, wanted, positions
):
    chosen = choose(views, devices=wanted)
    assert [(d.platform, d.positions, d.precision) for d in chosen] == [
        ("gpu", own, "bfloat16") for own in positions
    ]


@pytest.mark.parametrize(
    ("views", "settings", "message"),
    [
        (["0123"], {"devices": 8}, "wants 8 GPUs on each host, and this one shows 4"),
        (["01"] * 4, {}, "4 tasks on this host cannot share 2 devices"),
        (["", "0"], {}, "this host shows none"),
        (["0"], {"capability": (5, 2)}, r"compute capability 5\.2, and JAX needs 6\.0"),
    ],
)
def test_too_few_or_too_old_gpus_are_refused_and_never_replaced_by_the_cpu(
    choose, views, settings, message
):
    with pytest.raises(InputError, match=message):
        choose(views, **settings)


def test_a_card_without_bfloat16_trains_in_float16(choose):
    assert choose(["0"], capability=(7, 5))[0].precision == "float16"


@pytest.mark.parametrize("capability", [(6, 0), (7, 0)], ids=["P100", "V100"])
def test_an_old_card_trains_with_a_cudnn_that_has_it(choose, capability, monkeypatch):
    def version(name):
        if name not in installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    for installed in ({"nvidia-cudnn-cu12": "9.10.2.21"}, {}):  # noqa: B007 - or the system's own.
        assert choose(["0"], capability)[0].precision == "float16"
    for name, newer in (("nvidia-cudnn-cu12", "9.11.0.98"), ("jax-cuda13-plugin", "0.12.1")):
        installed = {name: newer}
        with pytest.raises(InputError, match=f"{name} {newer} .*pip install .*==9.10.2.21"):
            choose(["0"], capability)
        assert choose(["0"], (7, 5))


@pytest.mark.parametrize(
    ("installed", "unsafe"),
    [
        ({"jax-cuda12-plugin": "0.10.2", "nvidia-cublas-cu12": "12.9.1.4"}, "12.9.1.4"),
        ({"jax-cuda12-plugin": "0.10.2", "nvidia-cublas-cu12": "12.8.3.14"}, "12.8.3.14"),
        ({"jax-cuda13-plugin": "0.10.2", "nvidia-cublas": "13.1.0.3"}, "13.1.0.3"),
        ({"jax-cuda13-plugin": "0.10.2", "nvidia-cublas": "13.2.0.9"}, None),
        # The other one is PyTorch's.
        (
            {
                "jax-cuda13-plugin": "0.10.2",
                "nvidia-cublas": "13.10.0",
                "nvidia-cublas-cu12": "12.9.1",
            },
            None,
        ),
    ],
)
def test_a_b200_is_refused_a_cublas_that_corrupts_data(choose, installed, unsafe, monkeypatch):
    monkeypatch.setattr(cuda, "_installed", installed.get)
    for capability in ((9, 0), (12, 0), *[(10, 0)] * (not unsafe)):
        assert choose(["0"], capability)[0].precision == "bfloat16"
    if unsafe:
        with pytest.raises(InputError, match=f"cuBLAS {unsafe} can silently.*make setup CUDA=13"):
            choose(["0"], (10, 0))


@pytest.mark.cuda
def test_the_version_of_a_systems_cublas_is_asked_of_the_library():
    wheel = importlib.metadata.distribution("nvidia-cublas-cu12")
    code = "from rn50.cluster import cuda; print(cuda._systems_cublas(12))"
    env = {"LD_LIBRARY_PATH": wheel.locate_file("nvidia/cublas/lib")}
    found = jobs.Task([sys.executable, "-c", code], env).expect().out
    assert found.split(".") == ["12", wheel.version.split(".")[1] + "\n"]


@pytest.mark.cuda
def test_a_config_that_starts_jax_leaves_the_cuda_plugin_rn50s_memory_fraction():
    code = """
import jax
from jax._src import xla_bridge
from rn50.startup import environment
with environment.jax_on_the_side():
    jax.numpy.ones(1)
print(xla_bridge._backend_factories["cuda"].factory.keywords["options"]["memory_fraction"])"""
    assert jobs.Task([sys.executable, "-c", code]).expect().out == "0.9\n"


def test_a_launchers_local_rank_picks_the_gpu(choose):
    chosen = choose(["012"] * 3, local_ranks=(2, 0, 1))
    assert [own.positions for own in chosen] == [(2,), (0,), (1,)]


@pytest.mark.parametrize(
    ("masks", "cores"),
    [([0xFF] * 4, 2), ([0xFF, 0xFF00], 8), ([0xFF, 0xFF, 0xFF00, 0xFF00], 4), ([0xFF, 0xF0], 6)],
    ids=["all share a part", "each its own", "in pairs", "overlapping"],
)
def test_tasks_divide_the_cores_that_they_share(masks, cores, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 8)
    assert host.share_of_cores(masks[0], masks) == cores


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_driver.c")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        try:
            subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / name], check=True)
        except FileNotFoundError:
            pytest.skip("needs a C compiler, to build a stand-in for NVIDIA's driver")
    return {"LD_LIBRARY_PATH": folder}


def test_a_failing_driver_or_a_jax_without_cuda_is_exit_2(fake_driver, tmp_path):
    task = jobs.train(
        "synthetic", tmp_path, platform="auto", env=fake_driver | {"FAKE_STATUS": 803}
    )
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)" in task.expect(2).err
    task = jobs.train("synthetic", tmp_path, platform="auto", env=fake_driver, fault="lack_cuda()")
    assert "(NVIDIA H100 80GB HBM3), but JAX is installed without CUDA" in task.expect(2).err


def test_a_failing_driver_does_not_stop_a_run_on_the_cpu(fake_driver, tmp_path):
    env = fake_driver | {"FAKE_STATUS": 803}
    jobs.train("synthetic", tmp_path, config=jobs.ONE_LAYER, stop_at_step=1, env=env).expect()


def test_doctor_names_the_one_process_whose_driver_fails(fake_driver):
    port, envs = jobs.free_port(), [{}, fake_driver | {"FAKE_STATUS": 803}]
    tasks = [
        jobs.rn50("doctor", "--json", *jobs.launch_flags(port, 2, n), env=env)
        for n, env in enumerate(envs)
    ]
    findings = json.loads(jobs.expect_all(tasks, 2)[0].out)["findings"]
    assert [row["processes"] for row in findings if "DRIVER_MISMATCH" in row["found"]] == [[1]]


def test_errors_throttling_and_peer_access_are_read_through_nvml(fake_driver):
    code = """
from rn50.cluster import nvml
from rn50.startup import checks
from rn50.startup.devices import Devices
from rn50.config import Config
print(nvml.driver_version(), list(nvml.slowed_gpus()))
for finding in checks.of_host(Config(), Devices("gpu", (0, 1, 2, 3), "", "")):
    print(finding.level, finding.found)"""
    shown = jobs.Task([sys.executable, "-c", code], env=fake_driver).expect().out
    name = "(NVIDIA H100 80GB HBM3)"
    for line in (
        f"550.54.15 ['GPU 2 {name}']",
        f"ok GPU 0 {name} reports no errors and no throttling.",  # It is at its power cap.
        f"warning GPU 1 {name} has faulty memory (3 uncorrected errors).",
        f"warning GPU 2 {name} is throttled (hardware slowdown, far too hot)",
        f"warning GPU 3 {name} already has 50% of its memory in use.",
        "warning Peer access, by rows: yynn yynn nnyy nnyy.",
    ):
        assert line in shown


@pytest.fixture
def warnings_on(monkeypatch, tmp_path):
    def warnings_on(interfaces=("lo", "eth0"), platform="gpu", **network):
        address, up = types.SimpleNamespace(family=2, address=""), types.SimpleNamespace(isup=True)
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: {n: [address] for n in interfaces})
        monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(interfaces, up))
        config, chosen = (
            Config(network=NetworkConfig(**network)),
            Devices(platform, (0, 1), "", "", 2, cores=4),
        )
        return "\n".join(checks.before_training(config, chosen))

    (tmp_path / "class/infiniband/mlx5_0").mkdir(parents=True)
    monkeypatch.setattr(checks, "_SYS", tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=2**26))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**16, 2**16))
    return warnings_on


def test_a_default_container_gets_warnings_with_the_measured_value_and_the_remedy(warnings_on):
    shown = warnings_on()
    for part in ("64 MiB free", "--shm-size", "64 KiB", "memlock", "number 2."):
        assert part in shown
    assert "memlock" not in warnings_on(tcp=True)
    assert warnings_on(platform="cpu") == ""


def test_an_absent_interface_or_adapter_is_named(warnings_on, monkeypatch):
    with pytest.raises(InputError, match=r"network.interface=ib0 matches nothing.* lo, eth0"):
        warnings_on(interface="ib0")
    with pytest.raises(InputError, match=r"mlx5_1, which is absent.* mlx5_0"):
        warnings_on(ib_adapter="mlx5_0:1,mlx5_1")
    for wanted, matches in {"eth": 1, "=eth": 0, "ib,eth": 1, "^lo,eth": 0, "^=eth": 1}.items():
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", wanted)
        assert ("matches nothing" not in warnings_on()) == matches


def test_the_users_own_nccl_and_xla_settings_win(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "bond")
    assert transport.configured(NetworkConfig(interface="eth0", ib_adapter="mlx5_1", tcp=True)) == {
        "NCCL_IB_HCA": "=mlx5_1",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET": "Socket",
    }
    own = "--xla_gpu_enable_latency_hiding_scheduler=false"
    env = {"XLA_FLAGS": own, "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}
    environment.set_gpu_defaults(env)
    assert [flag for flag in env["XLA_FLAGS"].split() if "latency" in flag] == [own]
    assert "--xla_gpu_all_reduce_combine_threshold_bytes=" in env["XLA_FLAGS"]
    for timer in (
        "first_collective_call_terminate_timeout_seconds",
        "executable_terminate_timeout",
    ):
        assert f"--xla_gpu_{timer}=604800" in env["XLA_FLAGS"].split()
    assert "XLA_CLIENT_MEM_FRACTION" not in env


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": "8000", "job/memory.stat": "anon 500\nshmem 100",
                          "job/step/memory.max": "max", "job/step/memory.stat": "anon 1"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "8000",
                           "memory/job/memory.stat": "total_cache 7\ntotal_rss 600"}),
    ],
)  # fmt: skip
def test_memory_is_read_against_the_jobs_own_limit(tmp_path, line, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": line}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.read_memory(tmp_path) == (600, 8000)
