"""The health of the visible GPUs, from NVIDIA's management library. Empty without a driver."""

import functools
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from rn50.cluster import cuda
from rn50.errors import InputError

# A power cap is left out: every busy GPU meets it.
_SLOWDOWNS = {
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "hardware slowdown",
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown: "too hot",
    pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "far too hot",
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "power brake",
}
_PEER_READS = 0  # NVML_P2P_CAPS_INDEX_READ, which pynvml defines as a tuple by mistake.


class GpuHealth(NamedTuple):
    """What NVML reports of one GPU. A field is None where the card or the driver cannot tell."""

    name: str
    bus_id: str | None  # As in /sys/bus/pci/devices.
    uncorrected_errors: int | None  # Since the driver was loaded.
    needs_reset: bool | None  # A bad memory row is still to be replaced, or could not be.
    slowdowns: str
    memory_in_use: float | None  # As a fraction.
    reaches: list[bool | None]  # Whether it can read each visible GPU's memory directly.


def driver_version() -> str | None:
    """The NVIDIA driver's version, or None if no GPU is visible."""
    return _ask(pynvml.nvmlSystemGetDriverVersion) if _handles() else None


def inspect() -> list[GpuHealth]:
    """The health of each visible GPU, in CUDA's order."""
    return [_inspect(name, handle) for name, handle in _handles().items()]


def slowed_gpus() -> dict[str, str]:
    """The throttled GPUs, each with the reasons. It is quick enough for every log step."""
    return {name: reasons for name, handle in _handles().items() if (reasons := _slowdowns(handle))}


def _inspect(name: str, handle: Any) -> GpuHealth:
    pci = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
    rows = _ask(pynvml.nvmlDeviceGetRemappedRows, handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC

    def reaches(other: Any) -> bool | None:
        status = _ask(pynvml.nvmlDeviceGetP2PStatus, handle, other, _PEER_READS)
        return None if status is None else bool(status == pynvml.NVML_P2P_STATUS_OK)

    return GpuHealth(
        name,
        bus_id=pci.busId[-12:].lower() if pci else None,  # NVML pads the domain to 8 digits.
        uncorrected_errors=_ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
        needs_reset=any(rows[2:]) if rows else None,  # (corrected, uncorrected, pending, failed)
        slowdowns=_slowdowns(handle),
        memory_in_use=memory.used / memory.total if memory else None,
        reaches=[other is handle or reaches(other) for other in _handles().values()],
    )


def _slowdowns(handle: Any) -> str:
    # Its newer name, with "Event" for "Throttle", is missing from driver 525.
    reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    return ", ".join(text for bit, text in _SLOWDOWNS.items() if reasons & bit)


@functools.cache
def _handles() -> dict[str, Any]:
    """By UUID, since NVML ignores `CUDA_VISIBLE_DEVICES` and numbers the cards its own way."""
    try:
        pynvml.nvmlInit()
        gpus = cuda.visible_gpus()
    except (pynvml.NVMLError, InputError):  # A run on the CPU needs no working driver.
        return {}
    handles = {
        f"GPU {position} ({gpu.name})": _ask(
            pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid.UUID(gpu.uuid)}"
        )
        for position, gpu in enumerate(gpus)
    }
    return {name: handle for name, handle in handles.items() if handle is not None}


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError:  # Consumer cards and virtual machines support only some queries.
        return None
