"""A linear head on a frozen DINOv2-small: the first thing to try on your own images.

rn50 train --config=probe --config.data.path=DIR
"""

from rn50.config import Config


def get_config() -> Config:
    config = Config(devices=1, batch_size=1, group_size=1, probe=True, calibrate=True)
    config.init_from = "hf:facebook/dinov2-small"
    config.model.name = "vit_small_patch14_dinov2"  # Other weights bring their own.
    config.class_weights = "balanced"  # A rare class counts as much as a common one.
    config.data.path = "./my_images"
    config.data.eval_interpolation = "bicubic"
    return config
