"""Every choice that differs by platform. None changes the mathematics, or the name of a weight.

`docs/performance.md` gives what each is worth, and `rn50 bench --tune` times them.
"""

from typing import NamedTuple


class Tuning(NamedTuple):
    """Which of the hand-written speed-ups a model uses. With none, it is plain Flax.

    Most save passes over the activations, which XLA cannot fuse into a library's convolution.
    `space_to_depth` and `prompt_gradients` save no bytes: one gives the stem a shape that tensor
    cores take, and the other has each gradient ready early for its all-reduce.
    """

    fused_norm: bool = False  # One hand-written gradient for a norm, its shortcut and its ReLU.
    folded_norm: bool = False  # The norm after a widening 1x1 convolution goes into its weights.
    indexed_pool: bool = False  # A max-pool gradient that keeps one byte, and scatters nothing.
    pool_first: bool = False  # The stem's max-pool goes before its norm, which then has less to do.
    sliced_shortcuts: bool = False  # A strided 1x1 convolution slices first, and so can fold.
    space_to_depth: bool = False  # The stem as a 4x4 convolution on 2x2 blocks of pixels.
    prompt_gradients: bool = False  # XLA may not put off weight gradients, which holds memory.
    matrix_convs: bool = False  # 1x1 convolutions, and every weight gradient, as matmuls.
    stored_layers: bool = False  # XLA may not compute a layer's result again where it is used.
    winograd: bool = False  # Large 3x3 convolutions in fewer multiplications.
    fourier: bool = False  # 3x3 convolutions of many small images, as products of their spectra.

    @property
    def names(self) -> list[str]:
        """The speed-ups that are switched on."""
        return [name for name, is_on in self._asdict().items() if is_on]

    def __str__(self) -> str:
        """As `model.tuning` takes it."""
        return ",".join(self.names) or "plain"


PLAIN = Tuning()
GPU = Tuning(
    fused_norm=True,
    folded_norm=True,
    indexed_pool=True,
    pool_first=True,
    sliced_shortcuts=True,
    space_to_depth=True,
    prompt_gradients=True,
)
CPU = Tuning(
    fused_norm=True,
    folded_norm=True,
    indexed_pool=True,
    matrix_convs=True,
    stored_layers=True,
    winograd=True,
    fourier=True,
)


def choose(choice: str, platform: str) -> Tuning:
    """The speed-ups that a value of `model.tuning` means on that platform."""
    if choice == "auto":
        return GPU if platform == "gpu" else CPU
    return Tuning(**dict.fromkeys(_names(choice), True))


def is_choice(choice: str) -> bool:
    """Whether that is a value of `model.tuning`."""
    return choice == "auto" or set(_names(choice)) <= set(Tuning._fields)


def _names(choice: str) -> list[str]:
    return [] if choice == "plain" else [name.strip() for name in choice.split(",")]
