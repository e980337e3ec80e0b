"""`rn50 doctor`: a check that fails becomes a finding, and the others still run."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import platform
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rn50 import files, paths
from rn50.buckets.paths import is_in_bucket
from rn50.cli.options import Options
from rn50.cluster import nvml
from rn50.config import Config, settings
from rn50.data.dataset import SYNTHETIC
from rn50.diagnostics import storage_check
from rn50.errors import InputError, RunError, StorageError
from rn50.parallel.layout import Layout
from rn50.resolve import Resolved, require_same_setup, resolve
from rn50.run_folder.folder import RunFolder
from rn50.startup import checks, connection, environment
from rn50.startup.checks import Finding
from rn50.startup.devices import Devices, assumed, choose
from rn50.store import naming_errors
from rn50.supervision import job
from rn50.trainer import update_for
from rn50.training import preparation
from rn50.version import VERSION

_PACKAGES = {
    "jax": ("jax",),
    "jaxlib": ("jaxlib",),
    "jax_cuda12_plugin": ("jax-cuda12-plugin",),
    "nvidia.nccl": ("nvidia-nccl-cu12",),
    "nvidia.cudnn": ("nvidia-cudnn-cu12",),
    "flax": ("flax",),
    "optax": ("optax",),
    "orbax.checkpoint": ("orbax-checkpoint",),
    "tensorflow": ("tensorflow-cpu", "tensorflow"),
}


def run(options: Options, config: Config, bad_settings: list[InputError]) -> None:
    """Examines the hosts, and prints the findings. `bad_settings` were left out of the config."""
    values = options.values
    folder = options.run_folder() if values.config or values.workdir else None
    with_data = bool(values.config) or config.data.path != Config().data.path
    report = examine(config, folder, with_data, bad_settings)
    if job.is_leader() and values.json:
        print(json.dumps(report))
    elif job.is_leader():
        for row in report["findings"]:
            where = (
                f" [{', '.join(row['hosts'])}]" if len(row["processes"]) < job.launch.count else ""
            )
            print(f"{row['level']:<8} {row['check']:<14} {row['found']}{where}")
            if row["remedy"]:
                print(f"{'':<23} {row['remedy']}")
    job.barrier("reported")  # Another process's error would end the leader before it has printed.
    if errors := sum(row["level"] == "error" for row in report["findings"]):
        raise InputError(f"Not fit to train: {errors} of the findings must be fixed first.")


def examine(
    config: Config,
    folder: Path | None,
    with_data: bool,
    bad_settings: Sequence[InputError],
) -> files.Json:
    """The report of `rn50 doctor --json`, over all processes. Every process must call it."""
    own = [_as_finding("config", error) for error in bad_settings]
    own += _findings(config, folder, with_data, not bad_settings)
    processes: dict[Finding, list[int]] = {}  # Each distinct finding, and who made it.
    gathered = job.gather("findings", (job.launch.host, own))
    for process, (_, findings) in enumerate(gathered):
        for finding in findings:
            processes.setdefault(Finding(*finding), []).append(process)
    rows = [
        {"check": f.check, "level": f.level, "found": f.found, "remedy": f.remedy}
        | {"processes": numbers, "hosts": sorted({gathered[n][0] for n in numbers})}
        for f, numbers in processes.items()
    ]
    return {"fit": not any(finding.fatal for finding in processes), "findings": rows}


def _findings(
    config: Config, folder: Path | None, with_data: bool, with_recipe: bool
) -> list[Finding]:
    findings = list(_versions())

    @contextlib.contextmanager
    def checking(check: str) -> Iterator[None]:
        job.phase(f"checking the {check}")
        try:
            with naming_errors(InputError):
                yield
        except (InputError, StorageError) as error:
            findings.append(_as_finding(check, error))

    with checking("hosts"):
        require_same_setup(config, together=True)
    devices = None
    with checking("devices"):
        devices = choose(config)
        findings.append(Finding("devices", f"{devices.describe()}."))
        findings.extend(checks.of_host(config, devices))

    on_host = devices or assumed(config)
    # What a failed check leaves unknown is taken from the defaults, for the checks that follow.
    noise: dict[str, object] = {"data.path": SYNTHETIC}
    untaught: dict[str, object] = {"teacher": None}
    update, run = update_for(_resolved(Config(), on_host, noise)), None
    if with_data:
        with checking("data"):
            run = _resolved(config, on_host, untaught)
            data = run.record["data"]
            counts = f"{data['train']:,} training and {data['validation']:,} validation images"
            findings.append(Finding("data", f"{config.data.path} ({data['format']}): {counts}."))
            findings.extend(storage_check.findings(run.config, run.dataset.squares, on_host))
    sound = {} if run else noise
    if not run:
        with checking("config"):
            run = _resolved(config, on_host, noise | untaught)
    if run and config.teacher:
        with checking("teacher"):
            run = _resolved(config, on_host, sound)
    if run and with_recipe:
        with checking("config"), environment.jax_on_the_side():
            preparation.check_shapes(own := update_for(run))
            update = own
            if devices:
                Layout.of(config, devices.processes, devices.count)
    if folder is not None:
        with checking("run folder"):
            shapes = update.rule.stored_shapes(update.state_shapes, on_host.total)
            RunFolder(folder).require_room(config, shapes)
            found = "can be listed" if is_in_bucket(folder) else "is writable, with room"
            findings.append(Finding("run folder", f"{folder.absolute()} {found}."))

    if all(job.gather("devices found", devices is not None)) and devices:
        with checking("all-reduce"):
            job.require_same({"The number of devices": devices.count}, together=True)
            elements = job.from_leader("gradient size", update.parameter_count)
            findings.append(_all_reduce(config, devices, elements))
    return findings


def _resolved(config: Config, like: Devices, changes: dict[str, object]) -> Resolved:
    """A changed copy of the config, resolved for one such device. It waits for no other process."""
    one = dataclasses.replace(like, positions=like.positions[:1], processes=1)
    whole_batch = {"device_batch_limit": None}  # The layout is checked apart.
    with job.alone():
        return resolve(settings.copied(config, changes | whole_batch), devices=one)


def _as_finding(check: str, error: RunError) -> Finding:
    """An error's message says what is wrong, and then what to do."""
    found, _, remedy = " ".join(str(error).split()).partition(". ")
    return Finding(check, f"{found.rstrip('.')}.", remedy or "Correct it.", fatal=True)


def _versions() -> Iterator[Finding]:
    yield Finding("version", f"Python {platform.python_version()} from {sys.executable}")
    yield Finding("version", f"rn50 {VERSION} from {paths.PACKAGE}")
    for module, names in _PACKAGES.items():
        for name in names:
            with contextlib.suppress(ModuleNotFoundError):
                version, spec = importlib.metadata.version(name), importlib.util.find_spec(module)
                folder = next(iter(spec.submodule_search_locations or ()), None) if spec else None
                yield Finding("version", f"{name} {version} from {folder}")
    if driver := nvml.driver_version():
        yield Finding("version", f"NVIDIA driver {driver}")


def _all_reduce(config: Config, devices: Devices, elements: int) -> Finding:
    _, trial = connection.connect(devices, config.network, elements)
    if trial is None:
        return Finding("all-reduce", "There is one device, so none is needed.")
    size, count = 4 * elements, devices.total
    seconds = max(job.gather("all-reduce time", trial.seconds))
    found = (
        f"{size / 1e6:,.1f} MB over {count} devices gave the right sum in {seconds * 1e3:,.1f} ms: "
        f"a bus bandwidth of {2 * (count - 1) / count * size / seconds / 1e9:.2f} GB/s."
    )
    return Finding("all-reduce", found, trial.warning)
