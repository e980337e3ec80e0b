"""Every choice that differs by platform. None changes the mathematics, or the name of a weight.

`docs/performance.md` gives what each is worth, and `benchmarks/gpu_check.py` times them.
"""

from typing import NamedTuple


class Tuning(NamedTuple):
    fused_norm: bool = False  # One hand-written gradient for a norm, its shortcut and its ReLU.
    folded_norm: bool = False  # The norm after a widening 1x1 convolution goes into its kernel.
    indexed_pool: bool = False  # A max-pool gradient that keeps one byte, and scatters nothing.
    space_to_depth: bool = False  # The stem as a 4x4 convolution on 2x2 blocks of pixels.
    prompt_gradients: bool = False  # XLA may not put off a kernel's gradient, which holds memory.
    matrix_convs: bool = False  # 1x1 convolutions, and every kernel's gradient, as products.
    stored_layers: bool = False  # XLA may not compute a layer's result again where it is used.
    winograd: bool = False  # Large 3x3 convolutions in fewer multiplications.


PLAIN = Tuning()
GPU = Tuning(
    fused_norm=True, folded_norm=True, indexed_pool=True, space_to_depth=True, prompt_gradients=True
)
CPU = Tuning(
    fused_norm=True,
    folded_norm=True,
    indexed_pool=True,
    matrix_convs=True,
    stored_layers=True,
    winograd=True,
)


def for_platform(platform: str) -> Tuning:
    return GPU if platform == "gpu" else CPU
