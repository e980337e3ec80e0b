"""ResNet-50 on ImageNet for 90 epochs, on one GPU of 16 GB. The recipe is the default one."""

from rn50.config import Config


def get_config() -> Config:
    # The batch of 1024 is accumulated in 8 passes. They fit even in float32.
    config = Config(platform="gpu", devices=1, device_batch_limit=128)
    config.data.exif_orientation = False
    return config
