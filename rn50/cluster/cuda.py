"""The GPUs that this process may use, asked of the CUDA driver before JAX takes hold of them."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
from typing import NamedTuple

from rn50.errors import InputError

PASCAL, TURING = (6, 0), (7, 5)
LEGACY_CUDNN = "nvidia-cudnn-cu12==9.10.2.21"  # The last for cards before Turing.
SAFE_CUBLAS = "nvidia-cublas>=13.2"

# The first version of each that has no code for those cards. CUDA 13 has none at all.
_NEED_TURING = {"nvidia-cudnn-cu12": (9, 11), "jax-cuda13-plugin": (0,)}
# With these, a cuBLAS kernel frees tensor memory twice, under any kernel that runs beside it.
_UNSAFE_CUBLAS, _WITH_TENSOR_MEMORY = ((12, 8), (13, 1)), (10, 11)
_CUBLAS_WHEELS = {12: "nvidia-cublas-cu12", 13: "nvidia-cublas"}
_FIRST_WITH_BFLOAT16 = 8  # Ampere.
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE.
_STUB_LIBRARY = 34  # CUDA_ERROR_STUB_LIBRARY: the toolkit without a driver, as on a login node.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # Of `CUdevice_attribute`.
_MINOR_VERSION = 1  # Of `libraryPropertyType`.


class Gpu(NamedTuple):
    """A GPU as the CUDA driver describes it. `capability` is its compute capability."""

    name: str
    uuid: str
    capability: tuple[int, int]


def best_precision(generation: int) -> str:
    """The 16-bit type to train in, on a GPU of that major compute capability."""
    return "bfloat16" if generation >= _FIRST_WITH_BFLOAT16 else "float16"


def jax_has_cuda() -> bool:
    """Whether JAX's CUDA plugin is installed. It imports nothing."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def package_that_needs_turing() -> str | None:
    """The name and version of an installed package that has dropped P100 and V100, if any."""
    for name, first in _NEED_TURING.items():
        if (version := _installed(name)) and _numbers(version) >= first:
            return f"{name} {version}"
    return None


def has_tensor_memory(gpu: Gpu) -> bool:
    """Whether it is a card such as the B200 or the GB200, which needs cuBLAS 13.2."""
    return gpu.capability[0] in _WITH_TENSOR_MEMORY


def unsafe_cublas() -> str | None:
    """The version of the cuBLAS that JAX would load, if it corrupts data on such a card."""
    plugins = [cuda for cuda in _CUBLAS_WHEELS if _installed(f"jax-cuda{cuda}-plugin")]
    for cuda in plugins or _CUBLAS_WHEELS:
        version = _installed(_CUBLAS_WHEELS[cuda]) or _systems_cublas(cuda)
        if version and _UNSAFE_CUBLAS[0] <= _numbers(version) <= _UNSAFE_CUBLAS[1]:
            return version
    return None


def visible_gpus() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` leaves visible, in CUDA's order.

    None without a driver.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []

    def check(status: int) -> None:
        if status:
            name = ctypes.c_char_p()
            driver.cuGetErrorName(status, ctypes.byref(name))
            raise InputError(
                f"CUDA does not start: {(name.value or b'error').decode()} ({status}). Check that "
                "nvidia-smi works and shows driver 525 or later, or pass --config.platform=cpu."
            )

    def number(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        check(getattr(driver, function)(ctypes.byref(result), *arguments))
        return result.value

    if (status := driver.cuInit(0)) in (_NO_DEVICE, _STUB_LIBRARY):
        return []
    check(status)
    gpus = []
    for position in range(number("cuDeviceGetCount")):
        device = number("cuDeviceGet", position)
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        check(driver.cuDeviceGetName(name, len(name), device))
        check(driver.cuDeviceGetUuid_v2(uuid, device))
        major = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        gpus.append(Gpu(name.value.decode(), uuid.raw.hex(), (major, minor)))
    return gpus


def _installed(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _systems_cublas(cuda: int) -> str | None:
    """Without the wheel, as in NVIDIA's containers, JAX takes the one on the library path."""
    try:
        library, minor = ctypes.CDLL(f"libcublas.so.{cuda}"), ctypes.c_int()
    except OSError:
        return None
    library.cublasGetProperty(_MINOR_VERSION, ctypes.byref(minor))
    return f"{cuda}.{minor.value}"
