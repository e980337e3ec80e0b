"""A data-parallel JAX trainer for ResNet-50 on ImageNet."""

import importlib
from typing import TYPE_CHECKING, Any

from rn50.version import VERSION

if TYPE_CHECKING:
    from rn50.api.runs import evaluate, load_config, read_metrics, train
    from rn50.api.weights import embed, export, load_weights, predict

__version__ = VERSION
__all__ = [
    "embed",
    "evaluate",
    "export",
    "load_config",
    "load_weights",
    "predict",
    "read_metrics",
    "train",
]


def __getattr__(name: str) -> Any:
    """The API is imported when it is first used, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'rn50' has no attribute {name!r}")
    module = "runs" if name in ("evaluate", "load_config", "read_metrics", "train") else "weights"
    return getattr(importlib.import_module(f"rn50.api.{module}"), name)
