"""The TensorFlow operations that turn one stored image into one uint8 square."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from input_pipeline import pictures
from input_pipeline.crops import CenterCrop, RandomCrop
from input_pipeline.errors import BadImageError
from input_pipeline.pictures import Decoder, Picture

tf.config.set_visible_devices([], "GPU")


class Example(NamedTuple):
    """A `pictures.Picture`, the (top, left, height, width) to decode of it, and its label."""

    content: tf.Tensor
    decoder: tf.Tensor
    window: tf.Tensor
    flip: tf.Tensor
    label: tf.Tensor


EXAMPLES_SPEC = Example(
    content=tf.TensorSpec([None], tf.string),
    decoder=tf.TensorSpec([None], tf.int32),
    window=tf.TensorSpec([None, 4], tf.int32),
    flip=tf.TensorSpec([None], tf.bool),
    label=tf.TensorSpec([None], tf.int32),
)


def training_image(example: Example, crop: RandomCrop) -> tf.Tensor:
    def resized(pixels: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(pixels, [crop.size, crop.size], antialias=crop.antialias)

    window = _decode_window(example, crop.upright)
    # The resize converts each of the four pixels that it reads, and slowly. The result is the same.
    is_small = tf.size(window) <= 4 * crop.size**2 * 3
    image = tf.cond(is_small, lambda: resized(tf.cast(window, tf.float32)), lambda: resized(window))
    image = tf.cast(image + 0.5, tf.uint8)  # Bilinear weights cannot leave 0..255.
    return tf.cond(example.flip, lambda: tf.reverse(image, [1]), lambda: image)


def evaluation_image(example: Example, crop: CenterCrop) -> tf.Tensor:
    """Follows torchvision's `Resize` and `CenterCrop`, but computes only the pixels that stay."""
    size = tf.cast(example.window[2:], tf.float64)
    resized = tf.floor(size * crop.resize / tf.reduce_min(size))
    images = tf.raw_ops.ScaleAndTranslate(
        images=_decode_window(example, crop.upright)[None],
        size=[crop.size, crop.size],
        scale=tf.cast(resized / size, tf.float32),
        translation=tf.cast(-tf.round((resized - crop.size) / 2), tf.float32),
        kernel_type="keyscubic" if crop.bicubic else "triangle",
        antialias=True,
    )
    return tf.saturate_cast(images[0] + 0.5, tf.uint8)


def try_out(picture: Picture, upright: bool, window: np.ndarray | None = None) -> None:
    """Raises `BadImageError` if that window, or else the whole picture, does not decode."""
    window = np.array([0, 0, picture.height, picture.width]) if window is None else window
    fields = picture.content, int(picture.decoder), window.astype(np.int32), False, 0
    try:
        _decode_window(Example(*map(tf.constant, fields)), upright)
    except (tf.errors.InvalidArgumentError, tf.errors.UnknownError) as error:
        raise BadImageError("it is cut short or damaged") from error


def _decode_window(example: Example, upright: bool) -> tf.Tensor:
    def window_of(pixels: tf.Tensor) -> tf.Tensor:
        top, left, *extent = tf.unstack(example.window)
        return tf.slice(tf.ensure_shape(pixels, [None, None, 3]), [top, left, 0], [*extent, 3])

    def with_pillow(content: bytes | np.ndarray) -> np.ndarray:
        """Outside a graph, TensorFlow wraps the bytes in an array."""
        return pictures.decode(content if isinstance(content, bytes) else content.item(), upright)

    decoders = {
        Decoder.JPEG: lambda: tf.io.decode_and_crop_jpeg(
            example.content, example.window, channels=3, dct_method="INTEGER_ACCURATE"
        ),
        Decoder.PNG: lambda: window_of(tf.io.decode_png(example.content, channels=3)),
        Decoder.PILLOW: lambda: window_of(
            tf.numpy_function(with_pillow, [example.content], tf.uint8, stateful=False)
        ),
    }
    return tf.switch_case(example.decoder, [decoders[decoder] for decoder in Decoder])
