"""A pretrained ResNet-18 with a new head for your own classes, on one GPU or on the CPU.

rn50 train --config=finetune --config.data.path=DIR
"""

from rn50.config import Config


def get_config() -> Config:
    config = Config(devices=1, batch_size=16, group_size=16, epochs=10, log_every=10)
    config.init_from = "hf:timm/resnet18.a1_in1k"
    config.calibrate = True
    config.label_smoothing = 0.0  # Against the sure head of a probe, it would wreck the features.
    config.model.name = "resnet18"  # Other weights bring their own.
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 0.008  # 0.0005 at this batch size.
    config.optimizer.head_rate_factor = 40  # It starts from nothing, and has few steps.
    config.optimizer.vit_rate_factors = (0.004, 5)  # 0.000002, and 0.0004 for the head.
    config.optimizer.warmup_epochs = 0.5
    config.optimizer.momentum = 0.9
    config.optimizer.weight_decay = 0.01
    config.data.path = "./my_images"
    config.data.crop_min_area = 0.35
    config.data.flip = False  # Left and right may be what tells the classes apart.
    config.data.antialias = True  # People's own photos are large.
    return config
