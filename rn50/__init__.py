"""A data-parallel JAX trainer for ResNet-50 on ImageNet."""

__version__ = "0.1.0"
