"""Environment variables for XLA and TensorFlow. Each is only a default: the user's own wins."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, MutableMapping

_DEFAULTS = {
    "NO_GCE_CHECK": "true",  # These two keep TensorFlow and JAX off cloud metadata servers.
    "TPU_SKIP_MDS_QUERY": "1",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_CPP_MIN_LOG_LEVEL": "1",
}
NEVER = 7 * 24 * 3600  # For JAX's and XLA's own deadlines, which abort without naming the cause.
CPU_FLAGS = {"xla_cpu_collective_call_terminate_timeout_seconds": str(NEVER)}
GPU_FLAGS = {
    # Starts each all-reduce as soon as its gradients exist, under the rest of the backward pass.
    "xla_gpu_enable_latency_hiding_scheduler": "true",
    # Merges small all-reduces, but not the step's buckets, which would then wait for each other.
    "xla_gpu_all_reduce_combine_threshold_bytes": str(2**22),
    # Sharing out the autotuning would wait for ever on a host that took the step from its cache.
    "xla_gpu_shard_autotuning": "false",
    "xla_gpu_first_collective_call_terminate_timeout_seconds": str(NEVER),
    "xla_gpu_executable_terminate_timeout": str(NEVER),
}
MEMORY_FRACTION = 0.9  # JAX takes 0.75. The rest is for NCCL and the CUDA context.
_MEMORY_FRACTION = "XLA_CLIENT_MEM_FRACTION"


def set_defaults() -> None:
    """Sets what JAX and TensorFlow read as they are imported. Call it before either is."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def set_gpu_defaults(env: MutableMapping[str, str]) -> None:
    """Adds `GPU_FLAGS` and the memory fraction to `env`, except those that it already sets."""
    add_xla_flags(env, GPU_FLAGS)
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in env:  # Its older name. Both at once are an error.
        env.setdefault(_MEMORY_FRACTION, str(MEMORY_FRACTION))


def add_xla_flags(env: MutableMapping[str, str], flags: Mapping[str, str]) -> None:
    """Adds those flags to `XLA_FLAGS` in `env`, except any that it already sets."""
    own = env.get("XLA_FLAGS", "")
    named = {flag.lstrip("-").partition("=")[0] for flag in own.split()}
    if not own or own.lstrip().startswith("-"):  # Anything else is the name of a file of flags.
        defaults = [f"--{name}={value}" for name, value in flags.items() if name not in named]
        env["XLA_FLAGS"] = " ".join([*defaults, own]).strip()


@contextlib.contextmanager
def jax_on_the_side() -> Iterator[None]:
    """Lets a user's code make JAX arrays before the job's devices have been chosen.

    That starts JAX, so it is kept on the CPU and shut down afterwards. The arrays stay readable.
    XLA reads its flags only once, and the CUDA plugin its memory fraction, even on the CPU. So
    they are given the defaults of both platforms.
    """
    names = "JAX_PLATFORMS", "XLA_FLAGS", _MEMORY_FRACTION
    before = {name: os.environ.get(name) for name in names}
    os.environ["JAX_PLATFORMS"] = "cpu"
    add_xla_flags(os.environ, CPU_FLAGS)
    set_gpu_defaults(os.environ)
    if jax := sys.modules.get("jax"):  # Otherwise bad input need not wait for its import.
        jax.config.update("jax_platforms", "cpu")
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        if jax := sys.modules.get("jax"):
            from jax.extend.backend import clear_backends  # noqa: PLC0415

            clear_backends()
            jax.config.update("jax_platforms", before["JAX_PLATFORMS"])
