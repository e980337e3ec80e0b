"""The plain ViT-S/16 of Beyer et al. (2022), who report 76.5% top-1 after 90 epochs."""

from rn50.config import Config

_STEPS_PER_EPOCH = 1_281_167 // 1024


def get_config() -> Config:
    config = Config(platform="gpu", devices=4, batch_size=1024, group_size=128, epochs=90)
    config.label_smoothing = 0.0
    config.model.name = "vit_small_patch16_plain"
    config.optimizer.name = "adamw"
    config.optimizer.absolute_learning_rate = 1e-3
    config.optimizer.weight_decay = 0.1  # Theirs is 1e-4, which the learning rate does not scale.
    config.optimizer.momentum = 0.9
    config.optimizer.clip_norm = 1.0
    config.optimizer.warmup_epochs = 10_000 / _STEPS_PER_EPOCH
    config.augment.mixup_alpha = 0.2
    config.augment.rand_operations = 2
    config.augment.rand_magnitude = 10.0
    config.augment.rand_deviation = 0.0
    config.data.crop_min_area = 0.05
    config.data.mean = config.data.std = (0.5, 0.5, 0.5)
    config.data.as_published()
    return config
