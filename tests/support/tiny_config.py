"""A run of seconds. On the tests' 70 images it has 4 steps an epoch, and evaluates at 8 and 12."""

from rn50.config import Config


def get_config():
    config = Config(platform="cpu", devices=1, batch_size=16, group_size=4, steps=12, log_every=1)
    config.eval_every_epochs = 2
    config.checkpoint.every_steps = 3
    config.model.name = "resnet8"
    config.model.zero_init_residual = False  # So that every weight has a gradient from the start.
    config.data.train_size = config.data.eval_size = 16
    config.optimizer.learning_rate = 0.08  # 0.005 at this batch size.
    config.optimizer.warmup_epochs = 0
    return config
