"""Which part of an image the model sees. Sizes are (height, width) throughout."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from input_pipeline.images.colors import DEFAULT, Colors
from input_pipeline.images.resizing import Filter, resize

_ATTEMPTS = 10
_TRIMMED = 0.1  # The most that training takes off a side of an image that is seen whole.


@dataclasses.dataclass(frozen=True)
class RandomCrop:
    """The training view, distributed as torchvision's `RandomResizedCrop` and a horizontal flip."""

    size: int
    min_area: float = 0.08
    max_aspect: float = 4 / 3
    flip: bool = True
    antialias: bool = False
    upright: bool = True  # Whether to apply EXIF's orientation first.
    colors: Colors = DEFAULT
    whole_above_aspect: float | None = None

    DRAWS = 2 * _ATTEMPTS + 3

    def choose(
        self, image_sizes: NDArray[np.int64], draws: NDArray[np.float64]
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Each image's (top, left, height, width) and flip, from `DRAWS` uniform numbers each."""
        area, aspect, corner, _ = np.split(draws, np.cumsum([_ATTEMPTS, _ATTEMPTS, 2]), axis=1)
        area = image_sizes.prod(axis=1, keepdims=True) * (1 - area * (1 - self.min_area))
        aspect = self.max_aspect ** (2 * aspect - 1)
        attempts = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], axis=-1)))
        fits = ((attempts >= 1) & (attempts <= image_sizes[:, None])).all(axis=-1)
        sizes = attempts[np.arange(len(draws)), fits.argmax(axis=1)]
        corners = np.floor(corner * (image_sizes - sizes + 1))

        # Where no attempt fits, take the largest centred crop of an allowed aspect.
        largest = np.minimum(image_sizes, np.rint(image_sizes[:, ::-1] * self.max_aspect))
        windows = np.where(
            fits.any(axis=1, keepdims=True),
            np.hstack([corners, sizes]),
            np.hstack([(image_sizes - largest) // 2, largest]),
        )
        nearly_all = np.rint(image_sizes * (1 - _TRIMMED * draws[:, :2]))
        windows = np.where(
            _is_elongated(image_sizes, self.whole_above_aspect)[:, None],
            np.hstack([np.floor(corner * (image_sizes - nearly_all + 1)), nearly_all]),
            windows,
        )
        return windows.astype(np.int64), self.flips(draws)

    def flips(self, draws: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether each image is mirrored."""
        return (draws[:, -1] < 0.5) & self.flip


@dataclasses.dataclass(frozen=True)
class CenterCrop:
    """The evaluation view: resize the short side to `resize`, then keep the middle `size`."""

    size: int
    resize: int
    upright: bool = True
    bicubic: bool = False
    colors: Colors = DEFAULT
    whole_above_aspect: float | None = None

    def of(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Follows torchvision's `Resize` and `CenterCrop`, computing only the pixels that stay."""
        sides = np.array(pixels.shape[:2])
        if (sides == self.size).all() and self.resize == self.size:
            return pixels
        resized = sides * self.resize // sides.min()
        corner = np.rint((resized - self.size) / 2)
        (top, left), (bottom, right) = np.array([corner, corner + self.size]) * sides / resized
        if _is_elongated(sides, self.whole_above_aspect):
            top, left, bottom, right = 0, 0, *sides
        crop = np.empty((self.size, self.size, 3), np.uint8)
        filter = Filter.EXACT_BICUBIC if self.bicubic else Filter.EXACT_BILINEAR
        resize(pixels, crop, filter, box=(left, top, right, bottom))
        return crop


def _is_elongated(sizes: NDArray[np.int64], aspect: float | None) -> NDArray[np.bool_]:
    return np.asarray(sizes.max(-1) > (aspect or np.inf) * sizes.min(-1))
