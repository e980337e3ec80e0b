"""The one way from stored images to their pixels.

Plain JPEGs and PNGs go to TensorFlow's decoders, which run without the GIL, and the rest to Pillow.
A resident run gives them all to Pillow, so that it needs no TensorFlow.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from input_pipeline.errors import BadImageError
from input_pipeline.images import pictures
from input_pipeline.images.colors import DEFAULT, Colors
from input_pipeline.images.pictures import Decoder, Picture, Pixels

Windows = NDArray[np.int32]  # A row of top, left, height and width for each picture.

# A call into TensorFlow costs a tenth as much as decoding a photo, and holds the GIL for it.
_IMAGES_A_CALL, _PIXELS_A_CALL = 32, 2**23


def decode(
    found: Sequence[Picture], upright: bool, windows: Windows, colors: Colors = DEFAULT
) -> Iterator[tuple[int, Pixels | BadImageError]]:
    """Each picture's number with its window, or with what is wrong with it, in any order.

    Of a JPEG, little but the window is decoded. Most of that time is Huffman decoding, down to the
    window's last row. So a lossy shortcut would gain little: the fast inverse DCT saves about 5%,
    and only 1% of ImageNet's crops are large enough to decode at a reduced scale.
    """

    def of_group(numbers: list[int]) -> list[Pixels | BadImageError]:
        try:
            return [*_decode_group([found[n] for n in numbers], upright, windows[numbers], colors)]
        except BadImageError as error:  # It does not say which, so each is tried alone.
            return [error] if len(numbers) == 1 else [of_group([n])[0] for n in numbers]

    for numbers in _groups(found):
        yield from zip(numbers, of_group(numbers), strict=True)


def whole(
    contents: Sequence[bytes | BadImageError],
    upright: bool,
    colors: Colors = DEFAULT,
    with_tensorflow: bool = True,
) -> Iterator[tuple[int, Pixels | BadImageError]]:
    """Each image file's number with all its pixels, or with what is wrong with it, in any order."""
    found, bad = pictures.look_at_all(contents, upright)
    yield from bad.items()
    numbers, good = list(found), list(found.values())
    if not with_tensorflow:
        good = [picture._replace(decoder=Decoder.PILLOW) for picture in good]
    windows = np.array([(0, 0, picture.height, picture.width) for picture in good], np.int32)
    yield from ((numbers[n], pixels) for n, pixels in decode(good, upright, windows, colors))


@functools.cache
def tensorflow() -> Any:
    """TensorFlow, kept off the GPUs. It is slow to import, and a resident run may lack it."""
    import tensorflow as tf  # noqa: PLC0415

    tf.config.set_visible_devices([], "GPU")
    return tf


def _groups(found: Sequence[Picture]) -> Iterator[list[int]]:
    """The numbers of pictures that have one decoder, and are few and small enough for one call."""
    for decoder in Decoder:
        group, pixels = list[int](), 0
        for number in (n for n, picture in enumerate(found) if picture.decoder == decoder):
            group.append(number)
            pixels += found[number].height * found[number].width
            if len(group) == _IMAGES_A_CALL or pixels >= _PIXELS_A_CALL:
                yield group
                group, pixels = [], 0
        if group:
            yield group


def _decode_group(
    group: list[Picture], upright: bool, windows: Windows, colors: Colors
) -> list[Pixels]:
    decoder, contents = group[0].decoder, [picture.content for picture in group]
    if decoder == Decoder.PILLOW:
        decoded = [np.asarray(pictures.as_rgb(content, upright, colors)) for content in contents]
    else:
        tf = tensorflow()
        arguments = tf.constant(contents, tf.string), tf.constant(windows)
        try:
            with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
                decoded = list(map(_view, _program(decoder, len(group))(*arguments)))
        except tf.errors.InvalidArgumentError as error:
            raise BadImageError(pictures.DAMAGED) from error
    if decoder == Decoder.JPEG:
        return decoded
    return [
        pixels[top : top + height, left : left + width]
        for pixels, (top, left, height, width) in zip(decoded, windows.tolist(), strict=True)
    ]


@functools.cache
def _program(decoder: Decoder, count: int) -> Any:
    """From that many files and windows to a tensor for each: a JPEG's window, or a whole PNG."""
    tf = tensorflow()

    def one(content: Any, window: Any) -> Any:
        if decoder == Decoder.PNG:
            return tf.io.decode_png(content, channels=3)
        return tf.io.decode_and_crop_jpeg(content, window, 3, dct_method="INTEGER_ACCURATE")

    def each(contents: Any, windows: Any) -> list[Any]:
        return list(map(one, tf.unstack(contents), tf.unstack(windows)))

    specs = tf.TensorSpec([count], tf.string), tf.TensorSpec([count, 4], tf.int32)
    return tf.function(each, autograph=False).get_concrete_function(*specs)


def _view(tensor: Any) -> NDArray:
    """`tensor.numpy()` would copy, and hold the GIL meanwhile."""
    return np.asarray(memoryview(tensor))
