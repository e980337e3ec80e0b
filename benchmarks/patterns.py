"""Makes a dataset of one image size that a model can learn: noisy stripes, by their spacing."""

from pathlib import Path

import numpy as np
from PIL import Image


def write(root: Path, train: int, test: int, side: int, classes: int, distinct: int = 0) -> Path:
    """Writes that many images in class folders, in `root/train` and `root/test`.

    With `distinct`, all but that many of a class are links to those, which is quick.
    """
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("test", test)):
        for number in range(count):
            place, label = divmod(number, classes)
            path = root / split / f"{label:04}" / f"{place}.bmp"
            path.parent.mkdir(parents=True, exist_ok=True)
            if distinct and place >= distinct:
                path.hardlink_to(path.with_stem(str(place % distinct)))
            else:
                Image.fromarray(_stripes(rng, side, label)).save(path)
    return root


def _stripes(rng: np.random.Generator, side: int, label: int) -> np.ndarray:
    """No mirroring or shift changes the class. Odd classes run across, and even ones down."""
    waves = np.sin(np.arange(side) * (0.5 + label // 2 % 5 / 2) + rng.uniform(0, 2 * np.pi))
    stripes = waves[:, None, None] if label % 2 else waves[None, :, None]
    return (128 + 60 * stripes + rng.uniform(-60, 60, (side, side, 3))).astype(np.uint8)
