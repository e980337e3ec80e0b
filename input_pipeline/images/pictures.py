"""An image file's bytes: what they are, going by content and never by name, and their pixels."""

import contextlib
import enum
import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from input_pipeline.errors import BadImageError
from input_pipeline.images.colors import Colors, is_deep

MAX_PIXELS = 150_000_000
DAMAGED = "it is cut short or damaged"

Pixels = NDArray[np.uint8]  # Height, width, and red, green and blue.

_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF")  # None runs a program.
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
_JPEG_SCAN, _JPEG_EXIF = 0xDA, 0xE1
_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"IEND\xaeB`\x82"
_PLAIN_PNGS = (b"\x08\x00", b"\x08\x02")  # 8 bits, grey or RGB.
_TURNED, _TRANSPOSED = range(2, 9), range(5, 9)  # EXIF orientations.


class Decoder(enum.IntEnum):
    """Which library decodes an image. TensorFlow's two are quick, and Pillow takes the rest."""

    JPEG = 0
    PNG = 1
    PILLOW = 2


class Picture(NamedTuple):
    """An image file's bytes, with its size and the decoder that suits it."""

    content: bytes
    decoder: Decoder
    height: int
    width: int


def look(content: bytes | BadImageError, upright: bool) -> Picture:
    """The picture in those bytes, from its header alone. Raises `BadImageError` for a bad one.

    With `upright`, the size is that after EXIF's orientation.
    """
    if isinstance(content, BadImageError):
        raise content
    picture = _plain_jpeg(content, upright) or _plain_png(content)
    if picture is None:
        with opened(content) as image:
            width, height = image.size
            # Pillow turns a TIFF by itself, and reports the turned size.
            if upright and image.format != "TIFF" and orientation(image) in _TRANSPOSED:
                width, height = height, width
        picture = Picture(content, Decoder.PILLOW, height, width)
    _require_size(picture.height, picture.width)
    return picture


def look_at_all(
    contents: Iterable[bytes | BadImageError], upright: bool
) -> tuple[dict[int, Picture], dict[int, BadImageError]]:
    """Looks at each file. Returns the sound pictures and the others' errors, by their numbers."""
    found, bad = {}, {}
    for number, content in enumerate(contents):
        try:
            found[number] = look(content, upright)
        except BadImageError as error:
            bad[number] = error
    return found, bad


def as_rgb(content: bytes, upright: bool, colors: Colors) -> Image.Image:
    """The image in those bytes, in 8-bit RGB."""
    with opened(content) as image:
        own: Image.Image = image
        if colors.pixel_range != "full" and (values := _deep_colors(image, content)) is not None:
            own = colors.scaled(values)
            if image.mode == "RGBA":
                own.putalpha(image.getchannel("A"))
            own.getexif()[ExifTags.Base.Orientation] = orientation(image)
        return colors.to_rgb(ImageOps.exif_transpose(own) if upright else own)


def deep_values(content: bytes) -> NDArray | None:
    """An image file's values as they are stored, if they have over 8 bits."""
    with opened(content) as image:
        return np.asarray(image) if is_deep(image) else _deep_colors(image, content)


@contextlib.contextmanager
def opened(content: bytes) -> Iterator[ImageFile.ImageFile]:
    """Opens an image with Pillow. Any failure to decode in the block is a `BadImageError`."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            _require_size(image.height, image.width)
            yield image
    except Image.UnidentifiedImageError as error:
        raise BadImageError("it is not an image" if content else "it is empty") from error
    except Image.DecompressionBombError as error:
        raise BadImageError(f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except (BadImageError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders fail in a dozen ways.
        raise BadImageError(DAMAGED) from error


def orientation(image: Image.Image) -> int:
    """An image's EXIF orientation, which is 1 if it is upright or does not say."""
    return int(image.getexif().get(ExifTags.Base.Orientation, 1))


def encode(image: Image.Image, kind: str, **options: object) -> bytes:
    """The bytes of the image as a file of that kind, such as `PNG`."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _deep_colors(image: ImageFile.ImageFile, content: bytes) -> NDArray | None:
    """The values of a 16-bit colour image, of which Pillow keeps only the high bytes."""
    if not any(
        re.search(r"(RGB[AX]?|LA);16[BLN]|'RGB', \d{4,5}\)", str(tile.args)) for tile in image.tile
    ):
        return None
    import cv2  # noqa: PLC0415 - A resident run needs it for nothing else.

    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise BadImageError(DAMAGED)
    return values[..., 2::-1]


def _require_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise BadImageError(f"it is {width} x {height}, and the limit is {MAX_PIXELS:,} pixels")


def _plain_jpeg(content: bytes, upright: bool) -> Picture | None:
    """An 8-bit JPEG that has its end, and needs no turning."""
    if not content.startswith(_JPEG_START):
        return None
    position = len(_JPEG_START)
    while position + 9 <= len(content) and content[position] == 0xFF:
        marker = content[position + 1]
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4])
        if marker in _JPEG_FRAMES:
            if content.rfind(_JPEG_END, end) < 0:
                # A crop from the top would decode, and the damage would show only now and then.
                with opened(content) as image:
                    image.load()
                return None
            height = int.from_bytes(content[position + 5 : position + 7])
            width = int.from_bytes(content[position + 7 : position + 9])
            plain = content[position + 4] == 8 and height and width
            return Picture(content, Decoder.JPEG, height, width) if plain else None
        if marker in (_JPEG_SCAN, 0xFF):
            break
        if upright and marker == _JPEG_EXIF and _turns(content[position + 4 : end]):
            break
        position = end
    return None


def _turns(segment: bytes) -> bool:
    exif = Image.Exif()
    with contextlib.suppress(Exception):  # Damaged metadata does not spoil an image.
        exif.load(segment)
        return exif.get(ExifTags.Base.Orientation) in _TURNED
    return False


def _plain_png(content: bytes) -> Picture | None:
    whole = content.startswith(_PNG_START) and content.endswith(_PNG_END)
    if not whole or content[24:26] not in _PLAIN_PNGS or b"eXIf" in content or b"tRNS" in content:
        return None
    width, height = int.from_bytes(content[16:20]), int.from_bytes(content[20:24])
    return Picture(content, Decoder.PNG, height, width)
