"""The TensorFlow operations that turn one stored image into one uint8 square."""

from typing import NamedTuple

import tensorflow as tf

from input_pipeline.crops import CenterCrop, RandomCrop


class Example(NamedTuple):
    """A `headers.Picture`, the (top, left, height, width) to decode of it, and its label."""

    content: tf.Tensor
    is_jpeg: tf.Tensor
    size: tf.Tensor
    window: tf.Tensor
    flip: tf.Tensor
    label: tf.Tensor


EXAMPLES_SPEC = Example(
    content=tf.TensorSpec([None], tf.string),
    is_jpeg=tf.TensorSpec([None], tf.bool),
    size=tf.TensorSpec([None, 2], tf.int32),
    window=tf.TensorSpec([None, 4], tf.int32),
    flip=tf.TensorSpec([None], tf.bool),
    label=tf.TensorSpec([None], tf.int32),
)


def training_image(example: Example, crop: RandomCrop) -> tf.Tensor:
    image = _decode_window(example)
    image = _to_uint8(tf.image.resize(image, [crop.size, crop.size], antialias=crop.antialias))
    return tf.reverse(image, tf.ones([tf.cast(example.flip, tf.int32)], tf.int32))  # [1] or [].


def evaluation_image(example: Example, crop: CenterCrop) -> tf.Tensor:
    """Follows torchvision's `Resize` and `CenterCrop`, but computes only the pixels that stay."""
    size = tf.cast(example.size, tf.float64)
    resized = tf.floor(size * crop.resize / tf.reduce_min(size))
    images = tf.raw_ops.ScaleAndTranslate(
        images=_decode_window(example)[None],
        size=[crop.size, crop.size],
        scale=tf.cast(resized / size, tf.float32),
        translation=tf.cast(-tf.round((resized - crop.size) / 2), tf.float32),
        kernel_type="triangle",
        antialias=True,
    )
    return _to_uint8(images[0])


def _decode_window(example: Example) -> tf.Tensor:
    def from_jpeg() -> tf.Tensor:
        return tf.io.decode_and_crop_jpeg(
            example.content, example.window, channels=3, dct_method="INTEGER_ACCURATE"
        )

    def from_pixels() -> tf.Tensor:
        height, width = tf.unstack(example.size)
        top, left, *extent = tf.unstack(example.window)
        pixels = tf.reshape(tf.io.decode_raw(example.content, tf.uint8), [height, width, 3])
        return tf.slice(pixels, [top, left, 0], [*extent, 3])

    return tf.cond(example.is_jpeg, from_jpeg, from_pixels)


def _to_uint8(image: tf.Tensor) -> tf.Tensor:
    return tf.cast(image + 0.5, tf.uint8)  # Bilinear weights cannot leave 0..255.
