"""Compiles a per-device step with XLA's GPU compiler, for cards that this machine need not have."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rn50.errors import InputError
from rn50.planning import program
from rn50.planning.cards import Card
from rn50.training.recipe import Tree
from rn50.training.reduction import AXIS


class Compiled(NamedTuple):
    """For one device. The memory leaves out cuDNN's workspace, since nothing is autotuned."""

    kernels: list[program.Kernel]
    temporary_bytes: int
    peak_bytes: int
    text: str

    @property
    def bytes_moved(self) -> int:
        return sum(kernel.bytes_moved * kernel.runs for kernel in self.kernels)

    def launches(self, kind: str | None = None) -> int:
        return sum(kernel.runs for kernel in self.kernels if kind in (None, kernel.kind))


def require_cuda_wheels() -> None:
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise InputError(
            "Planning needs XLA's GPU compiler, though no GPU. Install it with "
            "`make setup CUDA=1` or `pip install 'jax[cuda12]'` (about 6 GB)."
        )


def compile_for(
    card: Card,
    devices: int,
    step: Callable[[Any, Any], Any],
    state: Tree,
    batch: Tree,
    donate: bool = True,
) -> Compiled:
    """Maps `step` as pmap would. `state` and `batch` are one device's shapes."""
    topology = topologies.get_topology_desc(
        "gpu", "cuda", target_config=card.target_config(), topology=f"1x1x{devices}"
    )
    mesh = Mesh(np.array(topology.devices), (AXIS,))
    whole, split = PartitionSpec(), PartitionSpec(AXIS)

    def placed(leaf: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        shape = (devices,) * len(spec) + leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    mapped = jax.shard_map(
        lambda state, batch: step(state, jax.tree.map(lambda leaf: leaf[0], batch)),
        mesh=mesh,
        in_specs=(whole, split),
        out_specs=whole,
        check_vma=False,
    )
    lowered = jax.jit(mapped, donate_argnums=(0,) if donate else ()).lower(
        jax.tree.map(lambda leaf: placed(leaf, whole), state),
        jax.tree.map(lambda leaf: placed(leaf, split), batch),
    )
    compiled = lowered.compile()
    memory, text = compiled.memory_analysis(), compiled.as_text() or ""
    assert memory is not None
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    temporary = memory.temp_size_in_bytes
    return Compiled(program.kernels(text), temporary, peak + temporary, text)
