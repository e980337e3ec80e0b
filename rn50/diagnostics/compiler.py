"""Compiles a per-device step with XLA's GPU compiler, for cards that this machine need not have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rn50.cluster.cards import Card
from rn50.config.sections import WITH_LAYER_NORMS
from rn50.diagnostics import hlo
from rn50.models.spec import Tree
from rn50.parallel.layout import Layout
from rn50.parallel.reduction import AXIS
from rn50.parallel.replicas import Packing, mapped_over
from rn50.parallel.sync import device_shapes
from rn50.training.step import TrainStep


class Compiled(NamedTuple):
    """A program compiled for one device. Its memory leaves out cuDNN's workspace."""

    kernels: list[hlo.Kernel]
    temporary_bytes: int
    peak_bytes: int
    text: str

    @property
    def bytes_moved(self) -> int:
        """The bytes that its kernels read and write in one run."""
        return sum(kernel.bytes_moved * kernel.runs for kernel in self.kernels)

    def launches(self, kind: str | None = None) -> int:
        """How many kernels one run launches: of that kind, or of all."""
        return sum(kernel.runs for kernel in self.kernels if kind in (None, kernel.kind))


def compile_step(
    card: Card, update: TrainStep, layout: Layout, size: int | None = None
) -> Compiled:
    """Compiles the very step that training runs, at that image size or else at the last."""
    slots, size = layout.slots(0).shape[1:], size or update.config.data.train_size
    packing = Packing(device_shapes(update.rule, update.state_shapes, layout.devices))
    step = packing.around(update)
    # With no card to tune on, XLA finds no tiles for a transformer's matmuls. cuBLAS takes them.
    by_cublas = update.config.model.family in WITH_LAYER_NORMS
    options = {"xla_gpu_enable_triton_gemm": False} if by_cublas else None
    batch = update.batch_shapes(slots, size)
    return compile_for(card, layout.devices, step, packing.shapes, batch, options=options)


def compile_for(
    card: Card,
    devices: int,
    step: Callable[[Any, Any], Any],
    state: Tree,
    batch: Tree,
    donate: bool = True,
    options: dict[str, Any] | None = None,
) -> Compiled:
    """Compiles `step` for that many cards, mapped as pmap would map it.

    `state` and `batch` are one device's shapes.
    """
    topology = topologies.get_topology_desc(
        "gpu", "cuda", target_config=card.target_config(), topology=f"1x1x{devices}"
    )
    mesh = Mesh(np.array(topology.devices), (AXIS,))
    whole, split = PartitionSpec(), PartitionSpec(AXIS)

    def placed(leaf: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        shape = (devices,) * len(spec) + leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    lowered = mapped_over(mesh, step, donate).lower(
        jax.tree.map(lambda leaf: placed(leaf, whole), state),
        jax.tree.map(lambda leaf: placed(leaf, split), batch),
    )
    compiled = lowered.compile(options)
    memory, text = compiled.memory_analysis(), compiled.as_text() or ""
    assert memory is not None
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    temporary = memory.temp_size_in_bytes
    return Compiled(hlo.kernels(text), temporary, peak + temporary, text)
