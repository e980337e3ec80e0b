import jax
import jax.numpy as jnp
import pytest

from rn50.config import Config
from rn50.errors import InputError
from rn50.models import convnext, vit
from rn50.models.resnet import ARCHITECTURES, ResNet

PYTORCH_PARAMETERS = {
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet152": 60_192_808,
}


@pytest.mark.parametrize(("name", "count"), PYTORCH_PARAMETERS.items())
def test_parameter_counts_are_pytorchs(name, count):
    model = ResNet(ARCHITECTURES[name], classes=1000)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros((1, 64, 64, 3)), False))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == count


def test_the_config_offers_exactly_the_networks_that_exist():
    config = Config()
    config.model.name = "resnet49"
    names = *ARCHITECTURES, "inception_resnet_v2", *vit.TORCH.models, *convnext.ARCHITECTURES
    with pytest.raises(InputError, match=f"one of {', '.join(names)}\\.$"):
        config.validate()
