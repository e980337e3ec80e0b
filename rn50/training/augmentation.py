"""What is done to a group on the device, with torchvision's distributions or else timm's.

Choosing is kept apart from doing, so that each operation can be checked for fixed parameters.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, random

from rn50 import seams
from rn50.config import AugmentConfig, Config
from rn50.models.classifier import Classifier
from rn50.parallel.state import DeviceBatch
from rn50.training import pixels, rand_augment, trivial_augment
from rn50.user_code import error_context, require_shape

_ERASED_AREA = (0.02, 0.33)
_ERASED_ASPECT = (0.3, 3.3)
_ATTEMPTS = 10
_PAST_ANY_STEP = 2**31  # Each step folds its own number into the seed's key.
_JITTERS = ("brightness", "contrast", "color")


def inputs(
    run: Config, classifier: Classifier, group: DeviceBatch, key: Array, epoch: Array | int = 0
) -> tuple[Array, Array]:
    """Augments and normalises a group. Returns the model's input, and its soft targets."""
    config, images = run.augment, group.images
    count, size = images.shape[:2]
    trivial_key, erase_key, mix_key = random.split(key, 3)
    if most := config.translate:
        shifts = random.randint(random.fold_in(key, 7), (count, 2), -most, most + 1)
        images = translate(images, shifts, config.translate_padding)
    if config.trivial:
        choices = jax.vmap(trivial_augment.choose)(random.split(trivial_key, count))
        images = jax.vmap(trivial_augment.apply)(images, *choices)
    rand_key, jitter_key, flip_key, custom_key = (random.fold_in(key, n) for n in range(3, 7))
    if config.vertical_flip:
        images = jnp.where(
            random.bernoulli(flip_key, 0.5, (count, 1, 1, 1)), images[:, ::-1], images
        )
    if config.rand_operations:
        augment = functools.partial(rand_augment.augmented, config, run.data.mean)
        images = jax.vmap(augment)(images, random.split(rand_key, count))
    if config.color_jitter:
        choose_one = functools.partial(choose_jitter, config.color_jitter)
        jitters = jax.vmap(choose_one)(random.split(jitter_key, count))
        images = jax.vmap(jittered)(images, *jitters)
    if config.custom:
        told = [_examples(run.seed, group, epoch)] if config.needs_examples else []
        with error_context("augment.custom", config.custom):
            changed = config.custom(custom_key, images.astype(jnp.float32), *told)
        images = require_shape("augment.custom", config.custom, changed, images.shape, "images")
    images = classifier.normalize(images)
    targets = classifier.one_hot(group.labels)
    if config.erase_probability:
        choose = functools.partial(choose_erased, size, config.erase_probability)
        images = jax.vmap(erase)(images, jax.vmap(choose)(random.split(erase_key, count)))
    if config.mixup_alpha or config.cutmix_alpha:
        images, targets = mix(images, targets, *choose_mix(config, size, mix_key))
    return images, targets


def translate(images: Array, shifts: Array, padding: str) -> Array:
    """Pads and crops: each image as seen from its (down, right) shift further on."""
    count, size = images.shape[:2]
    places = jnp.arange(size) + shifts[:, :, None]
    mirrored = size - 1 - jnp.abs(size - 1 - jnp.abs(places))
    image = jnp.arange(count)[:, None, None]
    moved = images[image, mirrored[:, 0, :, None], mirrored[:, 1, None]]
    if padding == "reflect":
        return moved
    inside = places == mirrored
    return jnp.where((inside[:, 0, :, None] & inside[:, 1, None])[..., None], moved, 0)


def choose_erased(size: int, probability: float, key: Array) -> Array:
    """Draws the (top, left, bottom, right) to erase.

    It is empty for an image that is left alone.
    """
    chance, area, aspect, corner = random.split(key, 4)
    area = size**2 * random.uniform(area, (_ATTEMPTS,), float, *_ERASED_AREA)
    aspect = jnp.exp(random.uniform(aspect, (_ATTEMPTS,), float, *map(math.log, _ERASED_ASPECT)))
    attempts = jnp.rint(jnp.sqrt(jnp.stack([area * aspect, area / aspect], axis=1))).astype(int)
    fits = (attempts < size).all(axis=1)
    extent = attempts[fits.argmax()] * (fits.any() & random.bernoulli(chance, probability))
    start = random.randint(corner, (2,), 0, size - extent + 1)
    return jnp.concatenate([start, start + extent])


def erase(image: Array, box: Array) -> Array:
    """The normalised image with zeros in that box."""
    return jnp.where(_inside(box, image), 0, image)


def choose_mix(config: AugmentConfig, size: int, key: Array) -> tuple[Array, Array]:
    """Draws the last two arguments of `mix`. With Mixup and CutMix both on, it picks one evenly."""
    which, blend, cut, centre = random.split(key, 4)
    own, box = jnp.float32(1), jnp.zeros(4, int)
    if config.mixup_alpha:
        own = random.beta(blend, config.mixup_alpha, config.mixup_alpha)
    if config.cutmix_alpha:
        kept = random.beta(cut, config.cutmix_alpha, config.cutmix_alpha)
        half = (size * jnp.sqrt(1 - kept) / 2).astype(int)
        middle = random.randint(centre, (2,), 0, size)
        box = jnp.clip(jnp.concatenate([middle - half, middle + half]), 0, size)
    if config.mixup_alpha and config.cutmix_alpha:
        blends = random.bernoulli(which)
        own, box = jnp.where(blends, own, 1), jnp.where(blends, 0, box)
    return own, box


def mix(images: Array, targets: Array, own: Array, box: Array) -> tuple[Array, Array]:
    """Mixup and CutMix: blends each image and target with the one before it in the group.

    An image keeps the fraction `own` of itself, and inside `box` none.
    """
    kept = jnp.where(_inside(box, images[0]), 0, own)

    def blend(values: Array, fraction: Array) -> Array:
        return (fraction * values + (1 - fraction) * jnp.roll(values, 1, axis=0)).astype(
            values.dtype
        )

    return blend(images, kept), blend(targets, kept.mean())


def choose_jitter(most: float, key: Array) -> tuple[Array, Array]:
    """Colour jitter: draws an order for brightness, contrast and colour, and each factor less 1."""
    order, changes = random.split(key)
    count = len(_JITTERS)
    return random.permutation(order, count), random.uniform(changes, (count,), float, -most, most)


def jittered(image: Array, order: Array, changes: Array) -> Array:
    """One uint8 image after the changes that `choose_jitter` drew."""
    for operation in order:
        on = {name: operation == number for number, name in enumerate(_JITTERS)}
        image = pixels.enhanced(image.astype(jnp.float32), on, changes[operation])
    return image


def _examples(seed: int, group: DeviceBatch, epoch: Array | int) -> seams.Examples:
    assert group.ids is not None
    key = random.fold_in(random.key(jnp.uint32(seed)), _PAST_ANY_STEP)
    keys = jax.vmap(functools.partial(random.fold_in, key))(group.ids)
    return seams.Examples(group.ids, keys, jnp.asarray(epoch))


def _inside(box: Array, image: Array) -> Array:
    top, left, bottom, right = box
    rows, columns = jnp.arange(image.shape[0])[:, None, None], jnp.arange(image.shape[1])[:, None]
    return (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)
