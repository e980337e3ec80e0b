"""A small ResNet on the bundled slice of Fashion-MNIST. It needs no GPU and no download."""

from rn50 import paths
from rn50.config import Config


def get_config() -> Config:
    config = Config(
        platform="cpu", devices=2, batch_size=64, group_size=16, epochs=10, log_every=50
    )
    config.model.name = "resnet8"
    config.optimizer.learning_rate = 0.6
    config.optimizer.warmup_epochs = 1
    config.optimizer.weight_decay = 5e-4

    config.data.path = str(paths.DEMO_DATA)
    config.data.train_size = config.data.eval_size = 28
    # The garments are centred and fill the picture, so a crop takes little away.
    config.data.eval_crop_fraction = 1.0
    config.data.crop_min_area = 0.9
    config.data.crop_max_aspect = 1.1
    return config
