import flax.linen as nn
import pytest

from rn50 import config_file, paths
from rn50.config import Config, advice, settings


@pytest.mark.parametrize("name", paths.bundled_configs())
def test_no_bundled_config_gets_a_warning(name):
    assert advice.warnings(config_file.load(name), has_head=True) == []


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"optimizer.power": 1.0}, "power=1.0 has no effect with optimizer.schedule=cosine"),
        ({"optimizer.beta2": 0.9}, "beta2=0.9 has no effect with optimizer.name=sgd"),
        ({"model.norm_momentum": 0.5, "model.module": nn.Dense}, "with model.module=Dense"),
        ({"optimizer.head_rate_factor": 10.0}, "no layer called head"),
        ({"optimizer.name": "adamw"}, "0.256 suits SGD"),
    ],
)
def test_a_setting_that_cannot_work_as_meant_is_named(values, words):
    config = Config()
    for key, value in values.items():
        settings.assign(config, key, value)
    [warning] = advice.warnings(config, has_head=False)
    assert words in warning
