"""The tiny run with a model of one layer, for tests in which the model plays no part."""

from benchmarks.faults.config import OneLayer
from rn50.config import ModelConfig
from tests.support import tiny_config


def get_config():
    config = tiny_config.get_config()
    config.model = ModelConfig(module=OneLayer)
    return config
