"""The one resize on the host. `rn50.parallel.cropping` has the one on the devices.

Each filter comes from the library that is quickest for it, or that rounds as evaluation must. Two
of those are imported at first use, since a resident run needs only Pillow.
"""

import enum
import functools
import threading
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.images.pictures import Pixels

_of_thread = threading.local()
Box = tuple[float, float, float, float]  # Left, top, right and bottom.


class Filter(enum.Enum):
    """How pixels are weighed. All but `PLAIN` widen as the image shrinks, which antialiases."""

    PLAIN = enum.auto()  # Bilinear, from four pixels for each that it writes.
    ANTIALIASED = enum.auto()  # Bilinear.
    LANCZOS = enum.auto()  # The sharpest, for squares, whose every crop is resized once more.
    EXACT_BILINEAR = enum.auto()  # These two work in floats, and so round only once.
    EXACT_BICUBIC = enum.auto()


def resize(
    pixels: Pixels, out: Pixels, filter: Filter, flip: bool = False, box: Box | None = None
) -> None:
    """Fills the square `out`, mirrored if `flip`. Only the exact filters take a `box`."""
    if filter == Filter.PLAIN:
        return _warp(pixels, out, flip)
    if filter in (Filter.ANTIALIASED, Filter.LANCZOS):
        resized = _convolved(pixels, len(out), filter)
    else:
        resized = _in_floats(pixels, len(out), filter, box)
    if flip:
        _opencv().flip(resized, 1, out)  # NumPy would move three bytes at a time.
    else:
        out[:] = resized
    return None


def _warp(pixels: Pixels, out: Pixels, flip: bool) -> None:
    """Unlike `cv2.resize`, a warp rounds once, and flips for free."""
    (height, width), size, cv2 = pixels.shape[:2], len(out), _opencv()
    down, across = height / size, width / size * (-1 if flip else 1)
    to_source = [[across, 0, width * flip + (across - 1) / 2], [0, down, (down - 1) / 2]]
    how = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cv2.warpAffine(pixels, np.array(to_source), (size, size), out, how, cv2.BORDER_REPLICATE)


def _convolved(pixels: Pixels, size: int, filter: Filter) -> Pixels:
    import cykooz_resizer as fir  # noqa: PLC0415

    kernel = fir.FilterType.lanczos3 if filter == Filter.LANCZOS else fir.FilterType.bilinear
    source = fir.ImageData(pixels.shape[1], pixels.shape[0], fir.PixelType.U8x3, pixels.tobytes())
    target = fir.ImageData(size, size, fir.PixelType.U8x3)
    if not hasattr(_of_thread, "resizer"):  # It keeps its buffers, so each thread has its own.
        _of_thread.resizer = fir.Resizer()
    _of_thread.resizer.resize(source, target, fir.ResizeOptions(fir.ResizeAlg.convolution(kernel)))
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(size, size, 3)


def _in_floats(pixels: Pixels, size: int, filter: Filter, box: Box | None) -> Pixels:
    is_bicubic = filter == Filter.EXACT_BICUBIC
    kernel = Image.Resampling.BICUBIC if is_bicubic else Image.Resampling.BILINEAR
    planes = (
        p.convert("F").resize((size, size), kernel, box) for p in Image.fromarray(pixels).split()
    )
    return (np.dstack(list(map(np.asarray, planes))) + 0.5).clip(0, 255).astype(np.uint8)


@functools.cache
def _opencv() -> Any:
    import cv2  # noqa: PLC0415

    cv2.setNumThreads(0)  # The pipeline has a thread for each core already.
    return cv2
