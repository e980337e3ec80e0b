"""The demo with an augmentation of your own: noise, of another strength for each image.

rn50 train --config=examples/augmentation.py
"""

import jax

import rn50
from rn50.config import Config


def add_noise(key: jax.Array, images: jax.Array) -> jax.Array:
    """One group's floats from 0 to 255. Take all randomness from `key`, and a resume is exact."""
    strength_key, noise_key = jax.random.split(key)
    strength = jax.random.uniform(strength_key, (len(images), 1, 1, 1), maxval=20)
    return (images + strength * jax.random.normal(noise_key, images.shape)).clip(0, 255)


def get_config() -> Config:
    """The demo's model and data."""
    return rn50.load_config("demo", augment__custom=add_noise)
