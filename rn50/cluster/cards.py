"""The GPUs that a step can be compiled for. The figures are from NVIDIA's data sheets."""

from typing import NamedTuple

_MIB = 2**20


class Card(NamedTuple):
    """A kind of GPU: what XLA needs to compile for it, and what the estimates rest on."""

    title: str
    capability: tuple[int, int]
    memory_bytes: int  # What CUDA reports, which is a little under the name's figure.
    bandwidth: float  # Of that memory, in bytes a second.
    flops: float  # Dense, in 16 bits with float32 sums.
    link_bandwidth: float  # To another card in the host, in one direction.
    network_bandwidth: float  # Of one adapter, as usually fitted for each card.
    cores: int
    fpus_per_core: int
    threads_per_core: int
    clock_ghz: float
    shared_memory_kib: int  # For each core.
    l2_mib: int

    def target_config(self) -> str:
        """The card as XLA's `GpuTargetConfigProto`, in text form."""
        major, minor = self.capability
        shared = self.shared_memory_kib * 1024
        device = {
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "threads_per_core_limit": self.threads_per_core,
            "shared_memory_per_block": 48 * 1024,
            "shared_memory_per_block_optin": shared - 1024 * (major >= 8)
            if major > 6
            else 48 * 1024,
            "shared_memory_per_core": shared,
            "core_count": self.cores,
            "fpus_per_core": self.fpus_per_core,
            "clock_rate_ghz": self.clock_ghz,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "memory_bandwidth": int(self.bandwidth),
            "l2_cache_size": self.l2_mib * _MIB,
            "device_memory_size": self.memory_bytes,
            "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        }
        fields = " ".join(f"{name}: {value}" for name, value in device.items())
        return (
            f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
            f'dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{self.title}"'
        )


# fmt: off
CARDS = {
    "h100": Card("H100 SXM 80 GB", (9, 0), 81008 * _MIB, 3352e9, 989e12, 450e9, 50e9,
                 132, 128, 2048, 1.98, 228, 50),
    "h200": Card("H200 SXM 141 GB", (9, 0), 143000 * _MIB, 4800e9, 989e12, 450e9, 50e9,
                 132, 128, 2048, 1.98, 228, 50),
    "a100": Card("A100 SXM 80 GB", (8, 0), 81000 * _MIB, 2039e9, 312e12, 300e9, 25e9,
                 108, 64, 2048, 1.41, 164, 40),
    "a100-40gb": Card("A100 SXM 40 GB", (8, 0), 40300 * _MIB, 1555e9, 312e12, 300e9, 25e9,
                      108, 64, 2048, 1.41, 164, 40),
    "a4000": Card("RTX A4000 16 GB", (8, 6), 16000 * _MIB, 448e9, 77e12, 25e9, 1.25e9,
                  48, 128, 1536, 1.56, 100, 4),
    "t4": Card("T4 16 GB", (7, 5), 14900 * _MIB, 320e9, 65e12, 12e9, 1.25e9,
               40, 64, 1024, 1.59, 64, 4),
    "v100": Card("V100 SXM2 16 GB", (7, 0), 16100 * _MIB, 900e9, 125e12, 150e9, 12.5e9,
                 80, 64, 2048, 1.53, 96, 6),
    "v100-32gb": Card("V100 SXM2 32 GB", (7, 0), 32400 * _MIB, 900e9, 125e12, 150e9, 12.5e9,
                      80, 64, 2048, 1.53, 96, 6),
    "p100": Card("P100 SXM2 16 GB", (6, 0), 16200 * _MIB, 732e9, 10.6e12, 80e9, 12.5e9,
                 56, 64, 2048, 1.48, 64, 4),
}
# fmt: on
