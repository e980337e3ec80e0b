"""A first look at stored bytes: is this a JPEG for the fast decoder, and how large is it?"""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

_JPEG_START = b"\xff\xd8"
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
_JPEG_SCAN = 0xDA


class Picture(NamedTuple):
    """Either a JPEG file that is still to be decoded, or rows of RGB bytes."""

    content: bytes
    is_jpeg: bool
    height: int
    width: int


BLANK = Picture(bytes(3), is_jpeg=False, height=1, width=1)


def open_picture(content: bytes) -> Picture:
    """Goes by content, never by name. Raises `ValueError` for what is no image."""
    if size := _jpeg_size(content):
        return Picture(content, True, *size)
    try:
        with Image.open(io.BytesIO(content)) as image:
            return Picture(_to_rgb(image).tobytes(), False, image.height, image.width)
    except Image.UnidentifiedImageError as error:
        raise ValueError("it is not an image" if content else "it is empty") from error
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from error


def _jpeg_size(content: bytes) -> tuple[int, int] | None:
    """The size of an ordinary 8-bit JPEG. Anything unusual is left to Pillow."""
    if not content.startswith(_JPEG_START):
        return None
    position = len(_JPEG_START)
    while position + 9 <= len(content) and content[position] == 0xFF:
        marker = content[position + 1]
        if marker in _JPEG_FRAMES:
            bits = content[position + 4]
            height = int.from_bytes(content[position + 5 : position + 7])
            width = int.from_bytes(content[position + 7 : position + 9])
            return (height, width) if bits == 8 and height and width else None
        if marker in (_JPEG_SCAN, 0xFF):
            break
        position += 2 + int.from_bytes(content[position + 2 : position + 4])
    return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P":  # It may have transparency, which only converts by way of RGBA.
        image = image.convert("RGBA")
    return image.convert("RGB")
